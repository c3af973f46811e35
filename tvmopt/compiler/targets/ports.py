"""The targets that get the C library and no bundle, since tvmopt's runtime doesn't run on them."""

from collections.abc import Iterator
from dataclasses import replace

from ...runtime.devices.machine import Requirements
from . import platforms
from .presets import PRESETS, Target

# TVM warns about an architecture whose vector width it doesn't know.
_LLVM = {"kind": "llvm", "vector-width": 128}


def _cortex_m(core: str, arch: str, fpu: str, zig_cpu: str, lanes: int = 1) -> Iterator[Target]:
    """One for each calling convention, since a linker refuses to mix them. Both use the FPU."""
    # Wider loops only cost flash, and there is seldom a cache to prefetch into.
    knobs = {"lanes": lanes, "prefetch": 0}
    for name, abi, ending in ((core, "hard", "eabihf"), (f"{core}-softfp", "softfp", "eabi")):
        config = {**_LLVM, "mtriple": f"{arch}-unknown-none-{ending}", "mcpu": core}
        config["mfloat-abi"] = abi.removesuffix("fp")
        platform = platforms.cortex_m(core, fpu, zig_cpu, abi)
        yield Target(name, config, Requirements(arch, ()), lanes, True, platform, lanes > 1, knobs)


def _ported(name: str, linux: Target, platform: platforms.Platform, **config: str) -> Target:
    return replace(linux, name=name, config=linux.config | config, platform=platform, tuned_as=linux.name)


def _musl(linux: Target) -> Target:
    triple = linux.config["mtriple"].replace("-gnu", "-musl")
    return _ported(f"{linux.name}-musl", linux, platforms.with_musl(linux.platform), mtriple=triple)


def _windows(linux: Target) -> Target:
    return _ported(f"windows-{linux.name}", linux, platforms.WINDOWS, mtriple="x86_64-w64-windows-gnu")


_ARM64 = PRESETS["aarch64"]
_WASM = {**_LLVM, "mtriple": "wasm32-unknown-unknown", "mattr": ["+simd128"]}

PORTS = {
    target.name: target
    for target in (
        *_cortex_m("cortex-m4", "thumbv7em", "fpv4-sp-d16", "cortex_m4+vfp4d16sp"),
        *_cortex_m("cortex-m7", "thumbv7em", "fpv5-d16", "cortex_m7+fp_armv8d16"),
        *_cortex_m("cortex-m33", "thumbv8m.main", "fpv5-sp-d16", "cortex_m33+dsp+fp_armv8d16sp"),
        *_cortex_m("cortex-m55", "thumbv8.1m.main", "auto", "cortex_m55+fp_armv8d16", lanes=4),
        _ported("android-arm64", _ARM64, platforms.ANDROID, mtriple="aarch64-unknown-linux-android24"),
        _ported("macos-arm64", _ARM64, platforms.MACOS, mtriple="arm64-apple-macosx11.0.0", mcpu="apple-m1"),
        Target("wasm32", _WASM, Requirements("wasm32", ()), 4, False, platforms.WASM, knobs={"prefetch": 0}),
        *(_windows(linux) for linux in PRESETS.values() if linux.requires.arch == "x86_64"),
        *map(_musl, PRESETS.values()),
    )
}
