"""Forking while other threads work."""

import pytest

from tests.harness import WITHOUT_TORCH, python

FORKS = """
import os, signal, sys, threading
import numpy as np, tvmopt

{start}
stop = threading.Event()

def train():
    while not stop.is_set():
        step()

step()
(trainer := threading.Thread(target=train, daemon=True)).start()
for _ in range(5):
    if not os.fork():
        signal.alarm(60)
        counts = [int(entry["step"]) for entry in opt.state_dict()["state"].values()]
        whole = counts[0] == counts[1] and all((weight == weight[0]).all() for weight in params)
        step()
        os._exit(not whole)
    assert os.wait()[1] == 0
stop.set()
trainer.join()
"""
NUMPY = """
params = [np.zeros(1 << 20, np.float32)[::2], np.zeros(1 << 19, np.float32)]
grads = [np.ones(1 << 19, np.float32)] * 2
opt = tvmopt.load(sys.argv[1]).create("adamw", params)
step = lambda: opt.step(grads)
"""
TORCH = """
import torch, tvmopt.torch
torch.set_num_threads(1)
params = [torch.zeros(1 << 20)[::2], torch.zeros(1 << 19)]
for weight in params:
    weight.grad = torch.ones(1 << 19)
opt = tvmopt.torch.AdamW(params, bundle=sys.argv[1])
step = opt.step
"""


def test_a_child_forked_during_a_step_has_a_whole_state(adamw_bundle):
    python("-c", WITHOUT_TORCH + FORKS.format(start=NUMPY), adamw_bundle)


@pytest.mark.slow
def test_the_same_under_torch(adamw_bundle):
    python("-c", FORKS.format(start=TORCH), adamw_bundle)


COMPILING = """
import os, signal, threading
import numpy as np, tvmopt
from tvmopt.builder import cache

def step():
    weight = np.zeros(3, np.float32)
    tvmopt.create("sgd", [weight], lr=2).step([np.ones(3, np.float32)])
    assert (weight == -2).all()

begun = threading.Event()
cache._announce = begun.set
threading.Thread(target=step).start()
begun.wait()
if not os.fork():
    signal.alarm(200)
    step()
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.slow
def test_a_child_forked_during_a_compilation_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("TVMOPT_CACHE", str(tmp_path))
    python("-c", WITHOUT_TORCH + COMPILING)
