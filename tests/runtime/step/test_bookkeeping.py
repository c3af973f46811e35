"""What an optimizer keeps beside its state."""

import gc
import tracemalloc

import numpy as np
import pytest

import tvmopt
from tvmopt.runtime.devices.host import HOST, bytes_of


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_tensor_costs_under_1500_bytes_and_all_is_given_back(library):
    arrays, count = pytest.importorskip(library), 2000
    params, grads = ([arrays.ones(1024, dtype=arrays.float32) for _ in range(count)] for _ in range(2))
    tvmopt.create("adamw", params[:1]).step(grads[:1])
    tracemalloc.start()
    try:
        opt = tvmopt.create("adamw", params)
        opt.step(grads)
        opt.load_state_dict(opt.state_dict())
        opt.step(grads)
        gc.collect()
        beside = tracemalloc.get_traced_memory()[0] - opt.state_bytes
        del opt
        gc.collect()
        left = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert beside < 1500 * count and left < 300_000


def test_buffers_that_share_a_block_are_zeroed_aligned_and_apart():
    buffers = [HOST.allocate(size) for size in (0, 1, 16, 17, 64, 100, 1 << 14, (1 << 14) + 1) * 40]
    for buffer in buffers:
        memory = bytes_of(buffer)
        assert len(memory) == buffer.nbytes and not memory.any()
        assert buffer.address % (64 if buffer.nbytes > 16 else 16) == 0
        assert not buffer.nbytes or memory.ctypes.data == buffer.address
        memory[:] = np.uint8(1)
