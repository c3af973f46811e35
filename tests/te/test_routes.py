"""Every rule's definition under each of TVM's ways to schedule it. The default run takes a seeded sample."""

import random
import re
import subprocess

import numpy as np
import pytest
import tvm

import tvmopt.te
from benchmarks import metaschedule
from tests.cuda.support import needs_nvcc
from tests.harness import bfloat16
from tests.reference import CASES, RULES
from tests.te import routes

SHAPE = (6, 4, 10)
A100 = tvm.target.Target("nvidia/nvidia-a100", host="llvm")


def cases(sampled, always=("lamb",)):
    """All cases. The first of some rules are in the default run."""
    quick = {*always, *random.Random(sampled).sample(RULES, sampled)}
    every = [
        pytest.param(
            rule, options, id=f"{rule}-{i}", marks=() if rule in quick and not i else pytest.mark.slow
        )
        for rule in RULES
        for i, options in enumerate(CASES[rule])
    ]
    return pytest.mark.parametrize(("rule", "options"), every)


def definition(rule, options, shape=SHAPE, *args, **keywords):
    return tvmopt.te.prim_func(rule, shape, *args, **keywords, **tvmopt.te.switches(rule, **options))


@cases(8, always=("lamb", "nadam", "rowwise_adagrad", "sgd", "adagrad", "adafactor"))
def test_under_a_hand_schedule(rule, options):
    routes.check_steps(routes.compiled(routes.by_hand(definition(rule, options))), rule, options, SHAPE)


@cases(1, always=("adamw",))
@pytest.mark.parametrize(("dtype", "state"), [(bfloat16, "float32"), (bfloat16, "bf16"), (np.float16, "f16")])
def test_16_bit_arrays(rule, options, dtype, state):
    call = routes.compiled(routes.by_hand(definition(rule, options, SHAPE, dtype, state=state)))
    routes.check_steps(call, rule, options, SHAPE, dtype, state, steps=2)


@pytest.mark.parametrize("shape", [(), (1,), (13,), (1, 5), (5, 1), (0,), (0, 3)], ids=str)
@pytest.mark.parametrize("rule", ["lamb", "nadam", "rowwise_adagrad"])
def test_any_shape(rule, shape):
    options = CASES[rule][0]
    func = definition(rule, options, shape)
    routes.check_steps(routes.compiled(func), rule, options, shape, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (13,), (1, 5), (5, 1), (2, 1, 3, 1)], ids=str)
@pytest.mark.parametrize("rule", ["adafactor", "transformers.adafactor"])
def test_columns_of_any_shape(rule, shape):
    options = CASES[rule][0]
    routes.check_steps(routes.compiled(definition(rule, options, shape)), rule, options, shape, steps=2)


@cases(1, always=())
def test_under_stock_metaschedule(rule, options):
    best, measured = metaschedule.tune(definition(rule, options), threads=1, trials=2, population=8)
    assert measured > 0 and best.trace.insts
    routes.check_steps(routes.compiled(best.mod), rule, options, SHAPE)


@pytest.mark.slow
def test_candidates_that_repeat_a_sum_for_each_element_are_not_timed():
    _, measured = metaschedule.tune(definition("lamb", {}, (2**14,)), threads=1, trials=16, population=32)
    assert 0 < measured < 16


@cases(1, always=("lamb", "rowwise_adagrad"))
def test_under_dlight(rule, options):
    mod = routes.under_dlight(definition(rule, options), A100)
    assert "threadIdx.x" in mod.script()
    routes.check_steps(routes.compiled(routes.without_threads(mod)), rule, options, SHAPE, steps=2)


@needs_nvcc
@cases(1, always=())
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_nvcc_compiles_what_dlight_schedules(rule, options, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")  # source, even where there is a driver
    built = tvm.tirx.build(routes.under_dlight(definition(rule, options, SHAPE, dtype), A100), A100)
    (tmp_path / "step.cu").write_text(built.imports[0].inspect_source("cuda"))
    subprocess.run(["nvcc", "-w", "-arch=sm_80", "-cubin", "step.cu"], cwd=tmp_path, check=True)
    assert (tmp_path / "step.cubin").read_bytes().startswith(b"\x7fELF")


@cases(1, always=("adamw", "nadam", "lamb"))
def test_fused_in_relax(rule, options):
    weight, states = np.zeros(SHAPE, np.float32), tvmopt.te.initial_states(rule, SHAPE, **options)
    inputs = [weight, weight, *states.values(), tvmopt.te.hyper(rule, **options), np.ones(1)]
    mod, call = routes.fused_in_relax(rule, inputs, tvmopt.te.switches(rule, **options), list(states))
    kernels = [function for function in mod.functions.values() if isinstance(function, tvm.tirx.PrimFunc)]
    assert len(kernels) == 1 + any(re.search("(tensor|global)_sum|row_mean", x.script()) for x in kernels)
    routes.check_steps(call, rule, options, SHAPE)
