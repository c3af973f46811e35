"""Compiles a kernel's PrimFuncs to an object file with plain C symbols."""

import re
import threading
from collections.abc import Container
from pathlib import Path
from typing import Any

import tvm

from ...schedules.cpu import Knobs
from ..front.kernel import Kernel
from ..targets import Target
from .loops import functions

_llvm = threading.Lock()  # TVM's LLVM target scope is global


def lower(kernel: Kernel, knobs: Knobs, target: Target, symbol: str, without: Container[str] = ()) -> Any:
    """A TVM module with the functions `<symbol>_<part>`.

    The code is already flat and vectorised, so it skips TVM's standard pipeline, whose simplifier changes
    floating-point results and whose index narrowing would break arrays past 2^31 elements.
    """
    machine = tvm.target.Target(target.config)
    named = {
        f"{symbol}_{part}": function.with_attr({"global_symbol": f"{symbol}_{part}", "target": machine})
        for part, function in functions(kernel, knobs, target).items()
        if part not in without
    }
    return generate(tvm.IRModule(named), machine)


def generate(lowered: Any, machine: Any) -> Any:
    with _llvm:
        return tvm.get_global_func("target.build.llvm")(lowered, machine)


def save(module: Any, path: Path) -> None:
    with _llvm:
        module.write_to_file(str(path))


def write_object(kernel: Kernel, knobs: Knobs, target: Target, symbol: str, path: Path) -> None:
    save(lower(kernel, knobs, target, symbol), path)


def write_bare_object(module: Any, path: Path) -> None:
    """For a static library: with hidden functions, and without two things that TVM always adds.

    Debug records are three quarters of the file. The weak float16 helpers, which kernels never call, would
    stand in for libgcc's throughout the user's program.
    """
    listing = path.with_suffix(".ll")
    with _llvm:
        text = re.sub(r"(?ms)^define weak .*?^}\n", "", module.inspect_source("ll"))
        text = re.sub(r"(?m),? !dbg !\d+|^ *#dbg_.*\n|^!llvm\.dbg\.cu.*\n", "", text)
        listing.write_text(text.replace("define dllexport", "define hidden"))
        tvm.runtime.load_module(str(listing)).write_to_file(str(path))
