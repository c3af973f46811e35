"""Thread counts, callers' threads, and forks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvmopt
from tests.harness import STORAGES, WITHOUT_TORCH, normal, python, run, snapshot
from tvmopt import Rows


@pytest.mark.parametrize(
    ("rule", "storage"),
    [*(("adamw", name) for name in STORAGES), ("lamb", "float32"), ("rowwise_adagrad", "float32")],
)
def test_dense_results_do_not_depend_on_the_thread_count(rule, storage, rng):
    dtype, options = STORAGES[storage]
    shapes = [(3001, 101), (7,), *[(1000,)] * 40, (100_003,)]
    weights, *steps = ([normal(rng, shape, dtype) for shape in shapes] for _ in range(3))
    first, *others = (run(rule, weights, steps, max_grad_norm=1, threads=n, **options) for n in (1, 2, 3, 8))
    assert all(other == first for other in others)


@pytest.mark.parametrize(
    ("storage", "duplicates"), [("float32", "sum"), ("float32", "sequential"), ("stochastic-8bit", "sum")]
)
def test_row_results_do_not_depend_on_the_thread_count(storage, duplicates, rng):
    dtype, options = STORAGES[storage]
    weights = [normal(rng, (3000, 70), dtype)]
    steps = [[Rows(rng.integers(3000, size=9000), normal(rng, (9000, 70), dtype))] for _ in range(2)]
    options = {**options, "duplicates": duplicates, "max_grad_norm": 1}
    first, *others = (run("adamw", weights, steps, threads=n, **options) for n in (1, 2, 3, 8))
    assert all(other == first for other in others)


def test_many_threads_create_and_step_their_own_optimizers(rng):
    weights, steps = [normal(rng, 200_000, np.float64)], [[normal(rng, 200_000, np.float64)]] * 5
    rules = ["adamax", "sgd", "adamw"] * 3  # some of these kernels are compiled here for the first time
    with ThreadPoolExecutor(len(rules)) as pool:
        results = list(pool.map(lambda rule: run(rule, weights, steps, threads=2), rules))
    assert all(result == run(rule, weights, steps) for rule, result in zip(rules, results, strict=True))


def test_threads_that_share_an_optimizer_take_turns(rng):
    weights, grads = [normal(rng, 200_000)], [normal(rng, 200_000)]
    expected = run("adamw", weights, [grads] * 40)
    opt = tvmopt.create("adamw", weights)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(opt.step, [grads] * 40))
    assert snapshot(opt, weights) == expected


FORK = """
import os, signal
import numpy as np
import tvmopt

weight, grad = np.zeros(1 << 21, np.float32), np.ones(1 << 21, np.float32)
opt = tvmopt.create("sgd", [weight], lr=1, threads=2)
opt.step([grad])
child = os.fork()
signal.alarm(120)
opt.step([grad])
if child:
    assert os.waitpid(child, 0)[1] == 0
print(np.unique(weight))
"""


def test_a_forked_child_steps_and_exits():
    assert python("-c", WITHOUT_TORCH + FORK).split() == ["[-2.]", "[-2.]"]
