import contextlib
import itertools
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

import tvmopt
from tests.harness import STATE_FORMATS, WEIGHT_FORMATS, Checked, bfloat16, normal, snapshot
from tests.reference import RULES

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA GPU")

# Every rule and every format. 9 and 4 share no factor, so every pair of formats comes.
SAMPLE = list(zip(RULES, itertools.cycle(WEIGHT_FORMATS), itertools.cycle(STATE_FORMATS)))

# Tests share these so as to share compiled kernels.
EIGHT_BIT = {"weights": "stochastic", "state": "8bit"}
KERNELS = {
    "float32": ("adamw", np.float32, {}),
    "8bit": ("adamw", bfloat16, EIGHT_BIT),
    "lamb": ("lamb", np.float32, {}),
}
each_kernel = pytest.mark.parametrize(("rule", "dtype", "storage"), KERNELS.values(), ids=KERNELS)

_BUSY_CYCLES = 2_000_000_000


class Hardware:
    environment = {}

    @staticmethod
    @contextlib.contextmanager
    def busy():
        """The block's work is queued behind earlier work."""
        torch.cuda._sleep(_BUSY_CYCLES)
        yield

    @staticmethod
    @contextlib.contextmanager
    def never_allocating():
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        yield
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before

    @staticmethod
    @contextlib.contextmanager
    def never_waiting():
        """The block must end while earlier work still runs."""
        torch.cuda._sleep(_BUSY_CYCLES)
        earlier = torch.cuda.current_stream().record_event()
        yield
        assert not earlier.query()

    @staticmethod
    @contextlib.contextmanager
    def other_stream():
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(_BUSY_CYCLES)
            yield

    @staticmethod
    @contextlib.contextmanager
    def captured():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph.replay

    @staticmethod
    def pinned(values):
        return torch.from_numpy(values).pin_memory().numpy()

    @staticmethod
    def put(values):
        if values.dtype == bfloat16:
            return torch.from_numpy(values.view(np.int16).copy()).cuda().view(torch.bfloat16)
        return torch.from_numpy(np.array(values, order="C")).cuda()

    tensor = put

    @staticmethod
    def get(tensor):
        torch.cuda.synchronize()
        if tensor.dtype == torch.bfloat16:
            return tensor.cpu().view(torch.int16).numpy().view(bfloat16)
        return tensor.cpu().numpy()


def moved(gpu, grad):
    if isinstance(grad, tvmopt.Rows):
        return tvmopt.Rows(gpu.put(np.asarray(grad.indices)), gpu.put(grad.values))
    return None if grad is None else gpu.put(grad)


class Mirrored:
    """An optimizer on the GPU that takes NumPy gradients, and keeps NumPy weights up to date."""

    def __init__(self, gpu, create, rule, params, **options):
        self._gpu, self._params, self._copies = gpu, params, [gpu.put(weight) for weight in params]
        self._opt = create(rule, self._copies, **options)

    def __getattr__(self, name):
        return getattr(self._opt, name)

    def step(self, grads, **options):
        taken = bool(self._opt.step([moved(self._gpu, grad) for grad in grads], **options))
        self._copy_back()
        return taken

    def eval(self):
        self._opt.eval()
        self._copy_back()

    def train(self):
        self._opt.train()
        self._copy_back()

    def _copy_back(self):
        for weight, copy in zip(self._params, self._copies, strict=True):
            weight[...] = self._gpu.get(copy)


def mirrored(gpu, rule, params, **options):
    return Mirrored(gpu, tvmopt.create, rule, params, **options)


def problem(rng, shapes, dtype=np.float32, steps=2):
    """Weights, and a list of gradients for each step."""
    params, *grads = ([normal(rng, shape, dtype) for shape in shapes] for _ in range(1 + steps))
    return params, grads


def run(gpu, rule, params, steps, create=tvmopt.create, **options):
    """The harness's `run`, on the GPU."""
    params = [weight.copy() for weight in params]
    opt = Mirrored(gpu, create, rule, params, **options)
    for grads in steps:
        opt.step(grads)
    return snapshot(opt, params)


def bits(gpu, opt, params):
    return snapshot(opt, list(map(gpu.get, params)))


def checked(gpu, *arguments, **storage):
    """The harness's comparison with float64, for an optimizer on the GPU."""
    create = tvmopt.create
    with mock.patch("tvmopt.create", lambda *given, **options: Mirrored(gpu, create, *given, **options)):
        return Checked(*arguments, **storage)


def ones(gpu, size=300):
    return [gpu.put(np.ones(size, np.float32))]
