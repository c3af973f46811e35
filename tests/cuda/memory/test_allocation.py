"""Where a GPU's memory comes from, and when it may be used again."""

import gc

import numpy as np
import pytest
import torch

import tvmopt
from tests.cuda.support import ones
from tests.harness import refused, state_of
from tvmopt.runtime.arrays.views import CUDA
from tvmopt.runtime.devices import device_for


@pytest.mark.parametrize("has_pools", [1, 0])
def test_all_memory_is_given_back(emulator, has_pools):
    emulator.variable("has_pools").value = has_pools

    def live():
        gc.collect()
        emulator.get(weights[0])
        return emulator.library.live_allocations()

    weights = ones(emulator)
    before, opt = live(), tvmopt.create("adamw", weights, skip_nonfinite=True)
    opt.step(ones(emulator))
    opt.step([emulator.put(np.ones(600, np.float32))[::2]])
    assert live() > before
    del opt
    assert live() == before


def test_memory_outlives_the_callers_own_work_on_it(emulator):
    """As when torch has yet to copy a state of an optimizer that is gone."""
    gpu = device_for((CUDA, 0))
    state, copy = gpu.allocate(8), gpu.allocate(8)
    gpu.write(state, np.array([1.5]))
    emulator.call("cuMemcpyDtoDAsync_v2", copy.address, state.address, 8, 0)
    del state
    assert gpu.read(copy).view(np.float64) == 1.5


def test_a_capture_is_refused_before_the_cpu_writes(emulator):
    params, grads = ([np.ones(5, np.float32), *ones(emulator)] for _ in range(2))
    opt, spare = tvmopt.create("adamw", params), ones(emulator)
    opt.step(grads)
    state_of(opt, 1)
    before, live = params[0].copy(), emulator.library.live_allocations()
    with emulator.captured():
        with refused(RuntimeError, "CUDA graph", "capturable=True"):
            opt.step(grads)
        del spare
    assert (params[0] == before).all() and emulator.library.live_allocations() == live
    assert state_of(opt, 1)["step"] == 1
    assert emulator.library.live_allocations() == live - 1


def test_no_memory(emulator):
    with refused(RuntimeError, "out of memory"):
        device_for((CUDA, 0)).allocate(1 << 40)


@pytest.mark.parametrize("size", [300, 20_000])
def test_a_checkpoint_in_pinned_memory_may_be_reused_at_once(gpu, size):
    opt = tvmopt.create("adamw", ones(gpu, size))
    entry = {name: gpu.pinned(np.full(size, 3, np.float32)) for name in ("exp_avg", "exp_avg_sq")}
    with gpu.busy():
        opt.load_state_dict({"state": {0: {"step": 1, **entry}}})
        for array in entry.values():
            array[:] = 7
    assert {*state_of(opt)["exp_avg"], *state_of(opt)["exp_avg_sq"]} == {3}


def test_state_counts_as_torchs_memory(torch_gpu):
    weights = [torch_gpu.tensor(np.ones(5000, np.float32))]
    gc.collect()
    before, opt = torch.cuda.memory_allocated(), tvmopt.create("adamw", weights)
    assert torch.cuda.memory_allocated() - before >= opt.state_bytes == 40_000
    del opt
    gc.collect()
    assert torch.cuda.memory_allocated() == before


def test_torchs_stream_is_not_switched_to_itself(emulated_torch, monkeypatch):
    """That would make a context on its current GPU, which need not be the parameters'."""
    monkeypatch.delattr(torch.cuda, "stream")
    before, buffer = torch.cuda.memory_allocated(), device_for((CUDA, 1)).allocate(100)
    assert torch.cuda.memory_allocated() - before == buffer.nbytes


def test_torchs_own_error_says_that_memory_ran_out(torch_gpu):
    torch_gpu.tensor(np.ones(1))
    with pytest.raises(torch.OutOfMemoryError):
        device_for((CUDA, 0)).allocate(1 << 40)


def test_torch_reuses_no_state_that_another_stream_still_needs(torch_gpu):
    weight, grad = (torch_gpu.tensor(np.ones(300, np.float32)) for _ in range(2))
    opt = tvmopt.create("adamw", [weight], lr=0.25, weight_decay=0)
    opt.step([grad])
    with torch_gpu.other_stream():
        opt.step([grad])
        del opt
        gc.collect()
    reusers = [torch_gpu.tensor(np.full(300, np.nan, np.float32)) for _ in range(8)]
    assert all(np.isnan(torch_gpu.get(tensor)).all() for tensor in reusers)
    np.testing.assert_allclose(torch_gpu.get(weight), 0.5, 1e-6)
