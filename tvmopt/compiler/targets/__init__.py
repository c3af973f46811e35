"""The machines that kernels are built for, by any name that users give them."""

import json
import re
from typing import Any

from ...runtime.errors import InvalidValueError, unknown
from . import gpu
from .ports import PORTS
from .presets import BASELINES, PRESETS, Target, distinct, host

__all__ = ["BASELINES", "PORTS", "PRESETS", "Target", "distinct", "find", "given_as", "host"]

_NAMED = PRESETS | PORTS
_SPELLINGS = {
    "arm64": "aarch64",
    "amd64": "x86-64",
    "neoverse": "neoverse-n1",
    "native": "host",
    "wasm": "wasm32",
    "android": "android-arm64",
    "macos": "macos-arm64",
    "windows": "windows-x86-64",
    "cortex-m4f": "cortex-m4",
    "cortex-m7f": "cortex-m7",
    "cortex-m33f": "cortex-m33",
}


def find(name: Any) -> Target:
    """A preset by name, or a TVM target: a tag, a dict, JSON text, "llvm -mcpu=..." or the object itself."""
    if isinstance(name, Target):
        return name
    if isinstance(name, str):
        name = name.removeprefix("\ufeff").strip()  # as from "$(cat target.json)"
    if not isinstance(name, str) or re.match(r"(?i)llvm\b|cuda\s|\{|.*/", name):
        from .tvm_targets import from_tvm

        return from_tvm(name)
    key = name.lower()
    if key.startswith(("sm", "cuda", "jetson")):
        return gpu.find(key)
    key = key.replace("_", "-")
    key = _SPELLINGS.get(key, key)
    if key == "host":
        return host()
    if key == "musl":
        key = f"{host().name}-musl"
    if re.fullmatch(r"cortex-m(0\+?|0plus|1|3|23)", key):  # whose nearest names would mislead
        raise InvalidValueError(f"{key} has no floating-point unit, which tvmopt's kernels need")
    if key not in _NAMED:
        raise InvalidValueError(unknown("target", name, ["host", *_NAMED]))
    return _NAMED[key]


def given_as(target: Target) -> str:
    """The text from which `find` gives the target back."""
    return target.name if target.backend == "cuda" or target.name in _NAMED else json.dumps(target.config)
