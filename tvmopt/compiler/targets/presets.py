"""What a target is, and the CPUs that have names."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ...runtime.devices.machine import FEATURES, Requirements, architecture
from ...runtime.errors import DeviceError
from .platforms import LINUX, Platform

HOSTS = ("x86_64", "aarch64")

# The least that each architecture is taken to have. armv7 stops short of VFPv4, with which LLVM would fuse
# a scalar multiply-add but not a vector one, so that an element's result would depend on its place.
BASELINES: dict[str, dict[str, Any]] = {
    "x86_64": {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "x86-64"},
    "aarch64": {"kind": "llvm", "mtriple": "aarch64-linux-gnu"},
    "armv7l": {
        "kind": "llvm",
        # With no vendor LLVM misreads the ABI, and calls libgcc's conversions with the wrong registers.
        "mtriple": "armv7a-unknown-linux-gnueabihf",
        "mfloat-abi": "hard",
        "mattr": ["-neon", "-d32", "+vfp3d16"],
    },
    "riscv64": {
        "kind": "llvm",
        "mtriple": "riscv64-linux-gnu",
        "mcpu": "generic-rv64",
        "mabi": "lp64d",
        "mattr": ["+m", "+a", "+f", "+d", "+c"],
    },
}


@dataclass(frozen=True)
class Target:
    name: str
    config: dict[str, Any]  # for tvm.target.Target
    requires: Requirements
    lanes: int  # float32 values in a vector register
    native_half: bool  # whether it converts float16 in hardware
    platform: Platform
    flushes: bool = False  # whether its vector instructions take subnormal numbers for zero
    knobs: dict[str, int] = field(default_factory=dict)  # where its default schedule differs from the usual
    tuned_as: str = ""  # the target whose tuning logs it takes, if not its own

    @property
    def backend(self) -> str:
        """The name of its package under compiler/, and of its module under schedules/."""
        return "cpu" if self.requires.cuda is None else "cuda"


def cpu_target(name: str, config: dict[str, Any], requires: Requirements) -> Target:
    has = set(requires.features)
    vectors = requires.arch in HOSTS or has & {"neon", "v"}
    lanes = 16 if "avx512f" in has else 8 if "avx" in has else 4 if vectors else 1
    native_half = "f16c" in has or requires.arch == "aarch64"
    return Target(name, config, requires, lanes, native_half, LINUX[requires.arch], flushes="neon" in has)


def baseline_with(arch: str, features: tuple[str, ...]) -> dict[str, Any]:
    added = [f"+{FEATURES[arch][name].llvm}" for name in features]
    return {**BASELINES[arch], "mattr": [*BASELINES[arch].get("mattr", []), *added]}


def _model(name: str, arch: str, features: tuple[str, ...] = (), core: int | None = None) -> Target:
    return cpu_target(name, {**BASELINES[arch], "mcpu": name}, Requirements(arch, features, core=core))


def _generic(name: str, arch: str, *features: str) -> Target:
    return cpu_target(name, baseline_with(arch, features), Requirements(arch, features))


_V2 = ("pni", "ssse3", "cx16", "sse4_1", "sse4_2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "movbe", "bmi1", "bmi2", "abm")
_V4 = (*_V3, "avx512f", "avx512dq", "avx512cd", "avx512bw", "avx512vl")
_ARMV8_2 = ("atomics", "asimdhp", "asimdrdm", "lrcpc", "asimddp")
_SVE = (*_ARMV8_2, "sve", "i8mm", "bf16")

PRESETS = {
    target.name: target
    for target in (
        _model("x86-64", "x86_64"),
        _model("x86-64-v2", "x86_64", _V2),
        _model("x86-64-v3", "x86_64", _V3),
        _model("x86-64-v4", "x86_64", _V4),
        _generic("aarch64", "aarch64"),
        _model("cortex-a53", "aarch64", (), 0xD03),
        _model("cortex-a72", "aarch64", (), 0xD08),
        _model("cortex-a76", "aarch64", _ARMV8_2, 0xD0B),
        _model("neoverse-n1", "aarch64", _ARMV8_2, 0xD0C),
        _model("neoverse-v1", "aarch64", (*_SVE, "sha3"), 0xD40),
        _model("neoverse-n2", "aarch64", (*_SVE, "sve2"), 0xD49),
        _model("neoverse-v2", "aarch64", (*_SVE, "sve2"), 0xD4F),
        _generic("armv7", "armv7l"),
        _generic("armv7-neon", "armv7l", "neon"),
        _generic("riscv64", "riscv64"),
        _generic("riscv64-v", "riscv64", "v"),
    )
}


def host() -> Target:
    """The best preset that this CPU runs. LLVM's name for it may promise more than a VM exposes."""
    usable = [t for t in PRESETS.values() if not t.requires.missing() and t.requires.suits_core]
    if not usable or architecture() not in HOSTS:
        raise DeviceError("tvmopt compiles on Linux, on x86-64 or aarch64")
    return max(usable, key=lambda target: target.requires.rank)


def distinct(targets: Iterable[Target]) -> list[Target]:
    return list({target.name: target for target in targets}.values())
