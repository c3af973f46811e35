"""What this machine can run."""

import ctypes
import functools
import importlib
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..arrays.views import CPU, DeviceId

_AT_HWCAPS = (16, 26)


class Feature(NamedTuple):
    """Words 0 to 2 are CPUID's 1:ecx, 7:ebx and 0x80000001:ecx on x86; elsewhere 0 and 1 are the HWCAPs."""

    word: int
    bit: int
    llvm: str
    numpy: str = ""


# Every optional instruction set that kernels may use, by its name in /proc/cpuinfo.
FEATURES = {
    "x86_64": {
        "pni": Feature(0, 0, "sse3", "SSE3"),
        "ssse3": Feature(0, 9, "ssse3", "SSSE3"),
        "cx16": Feature(0, 13, "cx16", "CX16"),
        "sse4_1": Feature(0, 19, "sse4.1", "SSE41"),
        "sse4_2": Feature(0, 20, "sse4.2", "SSE42"),
        "popcnt": Feature(0, 23, "popcnt", "POPCNT"),
        "avx": Feature(0, 28, "avx", "AVX"),
        "avx2": Feature(1, 5, "avx2", "AVX2"),
        "fma": Feature(0, 12, "fma", "FMA3"),
        "f16c": Feature(0, 29, "f16c", "F16C"),
        "movbe": Feature(0, 22, "movbe", "MOVBE"),
        "bmi1": Feature(1, 3, "bmi", "BMI"),
        "bmi2": Feature(1, 8, "bmi2", "BMI2"),
        "abm": Feature(2, 5, "lzcnt", "LZCNT"),
        "avx512f": Feature(1, 16, "avx512f", "AVX512F"),
        "avx512dq": Feature(1, 17, "avx512dq", "AVX512DQ"),
        "avx512cd": Feature(1, 28, "avx512cd", "AVX512CD"),
        "avx512bw": Feature(1, 30, "avx512bw", "AVX512BW"),
        "avx512vl": Feature(1, 31, "avx512vl", "AVX512VL"),
    },
    "aarch64": {
        "atomics": Feature(0, 8, "lse"),
        "asimdhp": Feature(0, 10, "fullfp16"),
        "asimdrdm": Feature(0, 12, "rdm"),
        "lrcpc": Feature(0, 15, "rcpc"),
        "asimddp": Feature(0, 20, "dotprod"),
        "sve": Feature(0, 22, "sve"),
        "i8mm": Feature(1, 13, "i8mm"),
        "bf16": Feature(1, 14, "bf16"),
        "sha3": Feature(0, 17, "sha3"),
        "sve2": Feature(1, 1, "sve2"),
    },
    "armv7l": {"neon": Feature(0, 12, "neon")},
    "riscv64": {"v": Feature(0, 21, "v")},
}


@dataclass(frozen=True)
class Requirements:
    arch: str  # as in `uname -m`
    features: tuple[str, ...]  # keys of FEATURES
    cuda: int | None = None  # the compute capability, such as 90, of a module for GPUs
    core: int | None = None  # the "CPU part" of the Arm core that the code is scheduled for

    @property
    def suits_core(self) -> bool:
        return self.core is None or self.core in _cores()

    @property
    def rank(self) -> tuple[int, ...]:
        """Higher for the better of two modules that both run."""
        return self.cuda or 0, len(self.features), self.suits_core, self.core is not None

    def missing(self, device: DeviceId = CPU) -> list[str]:
        """What stands in the way of updating arrays on `device`."""
        if platform.system() != "Linux" or architecture() != self.arch:
            return [f"Linux on {self.arch}"]
        if (device == CPU) != (self.cuda is None):
            return ["CPU arrays" if self.cuda is None else "CUDA arrays"]
        if self.cuda is not None:
            from .cuda import driver

            return driver.missing(self.cuda, device)
        return [feature for feature in self.features if feature not in _features()]


def architecture() -> str:
    """That of this process, which may be a 32-bit one under a 64-bit kernel."""
    name = platform.machine()
    if sys.maxsize > 1 << 32:
        return name
    return {"aarch64": "armv7l", "armv8l": "armv7l", "x86_64": "i686"}.get(name, name)


@functools.cache
def _cpuinfo(field: str) -> list[str]:
    with Path("/proc/cpuinfo").open() as file:
        return [found[1] for line in file if (found := re.match(rf"{field}\s*:(.*)", line))]


def _cores() -> set[int]:
    return {int(part, 16) for part in _cpuinfo("CPU part")} if architecture() == "aarch64" else set()


@functools.cache
def _features() -> frozenset[str]:
    """Asked of the CPU itself: under an emulator, /proc/cpuinfo describes the machine underneath."""
    table = FEATURES.get(architecture(), {})
    if architecture() == "x86_64":
        # NumPy has run CPUID and XGETBV. Its older releases skip a few sets, which all came with AVX2.
        probed = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
        return frozenset(
            name
            for name, feature in table.items()
            if (probed[feature.numpy] if feature.numpy in probed else name in _cpuinfo("flags")[0].split())
        )
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    words = [getauxval(key) for key in _AT_HWCAPS]
    return frozenset(name for name, feature in table.items() if words[feature.word] >> feature.bit & 1)
