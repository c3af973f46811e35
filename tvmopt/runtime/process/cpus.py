"""How many threads are worth running."""

import contextlib
import functools
import math
import os
import sys
from pathlib import Path


def default_threads() -> int:
    # Its OpenMP threads are ours too, and a team of another size would churn them.
    if torch := sys.modules.get("torch"):
        count = torch.get_num_threads()
        return count if count <= _quota() or _asked() else _quota()
    return _asked() or usable_cpus()


def usable_cpus() -> int:
    return min(len(os.sched_getaffinity(0)), _quota())


def _asked() -> int | None:
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, int(text)) if text.isdecimal() else None


@functools.cache
def _quota() -> int:
    return quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))


def quota(memberships: Path, mounts: Path) -> int:
    """The CPUs' worth of time that the tightest control group around this process allows, rounded up."""
    limits = [sys.maxsize]
    with contextlib.suppress(OSError):
        for line in os.fsdecode(memberships.read_bytes()).splitlines():
            controllers, _, group = line.partition(":")[2].partition(":")
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # v1, v2
            # A container may see its own group as the root, under the name that the host gives it.
            own = Path(group.lstrip("/"))
            for folder in (mounts / controllers / path for path in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):  # no limit is "max" or -1
                    time, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                    limits += [math.ceil(time / period)] if time > 0 else []
    return min(limits)
