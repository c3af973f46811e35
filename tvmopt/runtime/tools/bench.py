"""Times a kernel as users call it: whole steps of an optimizer."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..abi.spec import Spec
from ..arrays.views import DeviceId, Rows, numpy_dtype
from ..bundles.contents import moved_bytes
from ..devices import device_for
from ..devices.base import KernelSource
from ..optimizer import Optimizer
from ..process.cpus import default_threads
from .scratch import ForAnyRank, Placed, options_for

ROW_WIDTH, LISTED_ROWS = 64, 4096
_INDEX_SETS = 64  # so that a step does not find its rows in the cache
_SAMPLES, _SAMPLE_SECONDS = 15, 0.01


@dataclass(frozen=True)
class Subject:
    target: str
    kernels: KernelSource
    spec: Spec
    device: DeviceId


def measure(subject: Subject, size: int, threads: int | None) -> dict[str, Any]:
    """One tensor of `size` elements, rounded up to whole rows."""
    spec, rng, height = subject.spec, np.random.default_rng(0), -(-size // ROW_WIDTH)
    rows = min(height, LISTED_ROWS) if spec.mode == "rows" else height

    def filled(count: int, dtype: str) -> Any:
        some = rng.standard_normal(1 << 16).astype(numpy_dtype(dtype))
        return Placed(np.resize(some, (count, ROW_WIDTH)), dtype, subject.device).array

    weight, values = filled(height, spec.dtype), filled(rows, spec.grad_dtype)
    grads = [values]
    if spec.mode == "rows":
        indices = [rng.choice(height, rows, replace=False) for _ in range(_INDEX_SETS)]
        grads = [Rows(Placed(listed, "int64", subject.device).array, values) for listed in indices]
    options = options_for(subject.kernels.signature, spec, {})
    optimizer = Optimizer(ForAnyRank(subject.kernels, spec), [weight], threads=threads, **options)
    device, turns = device_for(subject.device), itertools.cycle(grads)
    marker = device.allocate(1)

    def steps(count: int) -> float:
        start = time.perf_counter()
        for grad in itertools.islice(turns, count):
            optimizer.step([grad])
        device.read(marker)  # waits for a GPU
        return (time.perf_counter() - start) / count

    steps(1 + len(grads))  # the first write to each page of state is slow
    low, median, high = _quartiles(steps)
    traffic = moved_bytes(subject.kernels.layout(spec.dense, subject.device))
    return {
        "target": subject.target,
        "kernel": spec.name,
        "elements": rows * ROW_WIDTH,
        "threads": threads or default_threads(),
        "seconds": median,
        "spread": (high - low) / median,
        "bytes_per_second": traffic * rows * ROW_WIDTH / median,
    }


def _quartiles(steps: Callable[[int], float]) -> list[float]:
    count = max(1, round(_SAMPLE_SECONDS / steps(1)))
    return statistics.quantiles(steps(count) for _ in range(_SAMPLES))
