"""Arrays of a library that has a stream and an allocator of its own, as JAX does."""

import ctypes
import weakref

import numpy as np
import pytest
import torch

import tvmopt
from tests.cuda.emulator import DeviceArray
from tests.cuda.support import Hardware, needs_gpu, ones
from tvmopt.runtime.arrays.views import CUDA

OWN_STREAM = 3


class Produced:
    """Its values arrive on the library's stream. Its memory is freed as soon as nothing refers to it."""

    def __init__(self, emulator, source):
        self._emulator, self.streams = emulator, []
        emulator.call("cuStreamSynchronize", 0)
        emulator.call("cuMemAlloc_v2", ctypes.byref(address := ctypes.c_uint64()), source.nbytes)
        self.memory = (ctypes.c_char * source.nbytes).from_address(address.value)
        weakref.finalize(self.memory, emulator.call, "cuMemFree_v2", address.value)
        emulator.call("cuMemcpyDtoDAsync_v2", address.value, source.ctypes.data, source.nbytes, OWN_STREAM)
        self._array = np.ndarray.__new__(DeviceArray, source.shape, source.dtype, self.memory)

    def __dlpack_device__(self):
        return CUDA, 0

    def __dlpack__(self, stream=None, **options):
        self.streams.append(stream)
        self._emulator.call("cuEventCreate", ctypes.byref(ready := ctypes.c_void_p()), 0)
        self._emulator.call("cuEventRecord", ready, OWN_STREAM)
        self._emulator.call("cuStreamWaitEvent", 0 if stream in (None, 1) else stream, ready, 0)
        return self._array.__dlpack__()


class Unversioned(Produced):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream)


@pytest.mark.parametrize("kind", [Produced, Unversioned])
def test_the_producer_is_told_which_stream_must_wait(emulator, kind):
    weights, [source] = ones(emulator), ones(emulator)
    opt, grads = tvmopt.create("sgd", weights, lr=0.25), [kind(emulator, source) for _ in range(2)]
    with emulator.other_stream():
        opt.step(grads[:1])
    assert set(emulator.get(weights[0])) == {0.75}
    opt.step(grads[1:])
    assert set(grads[1].streams) == {1} and set(emulator.get(weights[0])) == {0.5}


def test_a_capsule_lasts_until_the_gpu_has_read_it_and_no_longer(emulator):
    weights, [source] = ones(emulator), ones(emulator)
    opt, grads = tvmopt.create("sgd", weights, lr=0.25), [Produced(emulator, source) for _ in range(3)]
    memories = [weakref.ref(grad.memory) for grad in grads]
    with emulator.never_waiting():
        while grads:
            opt.step([grads.pop()])
    assert set(emulator.get(weights[0])) == {0.25}
    opt.step([source])
    assert [memory() for memory in memories] == [None] * 3


@needs_gpu
def test_a_gradient_from_another_stream_is_awaited_and_kept_on_hardware():
    class Foreign:
        def __init__(self, tensor):
            self._tensor, self.__dlpack_device__ = tensor, tensor.__dlpack_device__

        def __dlpack__(self, **options):
            with torch.cuda.stream(side):
                return self._tensor.__dlpack__(**options)

    side, [weight] = torch.cuda.Stream(), ones(Hardware)
    opt = tvmopt.create("sgd", [weight], lr=0.25)
    opt.step([Foreign(torch.zeros_like(weight))])
    torch.cuda.synchronize()
    with torch.cuda.stream(side), Hardware.busy():
        grads = [Foreign(torch.ones_like(weight))]
    with Hardware.busy(), Hardware.busy():
        opt.step([grads.pop()])
    with torch.cuda.stream(side):
        torch.full_like(weight, torch.nan)  # in the gradient's memory, if that is free
    assert set(Hardware.get(weight)) == {0.75}
