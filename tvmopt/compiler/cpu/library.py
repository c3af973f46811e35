"""Builds the static C library, or writes its parts for a toolchain of the user's."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...runtime.abi.passes import Phase
from ...runtime.files import scratch_folder
from ...schedules.cpu import Knobs
from ..front.kernel import Kernel
from ..targets import Target
from ..targets.store import fingerprint
from ..targets.toolchain import Toolchain
from . import forms, header
from .lowering import lower, write_bare_object

_SOURCES = ("steps.c", "single.c", "library.c", "cpu.c")
_CLIPPING = ("measure", "total")  # the functions that only a norm over several tensors needs
_SMALL = ("-Os", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables", "-fno-ident")
_SHARED = (
    *(
        "run_on",
        "cpu_fits",
        "shape_fits",
        "in_domain",
        "items",
        "workspace",
        "partial_bytes",
        "write_job",
        "step",
    ),
    *("state_bytes", "workspace_bytes", "init", "array", "update"),
)


Kernels = Sequence[tuple[Kernel, Knobs]]


def build_library(kernels: Kernels, target: Target, prefix: str, openmp: bool) -> bytes:
    """An archive in which each kernel has members of its own, so that a program links only what it calls."""
    toolchain, flags = Toolchain.find(target), [*_SMALL, *_settings(target, openmp)]
    with scratch_folder() as folder:
        members = [toolchain.cached_object(forms.GLUE / name, flags, folder) for name in _SOURCES]
        for source, compiled in _written(kernels, target, prefix, folder):
            members += [source.with_suffix(".o"), compiled]
            toolchain.compile(source, flags, members[-2])
        toolchain.static_library(members, folder / "library.a")
        return (folder / "library.a").read_bytes()


def library_parts(kernels: Kernels, target: Target, prefix: str, openmp: bool) -> dict[str, bytes]:
    """The same library as TVM's objects and C files, which need no flags and no header of tvmopt's."""
    settings = (flag[2:].partition("=") for flag in _settings(target, openmp) if flag.startswith("-D"))
    top = f"{header.MARK} */\n" + "".join(f"#define {name} {value or 1}\n" for name, _, value in settings)
    with scratch_folder() as folder:
        sources, objects = zip(*_written(kernels, target, prefix, folder), strict=True)
        glue = [forms.GLUE / name for name in _SOURCES]
        texts = {path.name: (top + _with_headers(path)).encode() for path in (*glue, *sources)}
        return texts | {path.name: path.read_bytes() for path in objects}


def _with_headers(path: Path) -> str:
    def included(line: re.Match[str]) -> str:
        beside = path.parent / line[1]
        return _with_headers(beside if beside.exists() else forms.GLUE / line[1])

    return re.sub(r'(?m)^#include "(.+)"$', included, path.read_text())


def _settings(target: Target, openmp: bool) -> list[str]:
    """Private symbols carry a digest of what they were built from, so that any libraries link together."""
    tag = fingerprint(target.requires, target.platform, openmp)[:8]
    renames = [f"-Dtvmopt_{name}=tvmopt_{name}_{tag}" for name in _SHARED]
    return [*forms.glue_flags(target), *renames, *(["-DTVMOPT_OPENMP"] if openmp else [])]


def _written(kernels: Kernels, target: Target, prefix: str, folder: Path) -> Iterator[tuple[Path, Path]]:
    """Each kernel's C, and the object that TVM compiled."""
    for kernel, knobs in kernels:
        symbol = f"tvmopt_{fingerprint(kernel.trace.digest, kernel.layout, knobs, target)[:12]}"
        source, compiled = (folder / kernel.spec.file_name(suffix) for suffix in (".c", ".tvm.o"))
        source.write_text(
            '#include <math.h>\n#include <stdbool.h>\n#include "single.h"\n'
            + header.hyper_struct(kernel.rule.signature, prefix)
            + forms.descriptor(kernel, symbol, Phase.STEP)
            + forms.form(kernel, knobs, symbol)
            + header.definitions(kernel, prefix, f"{symbol}_form")
        )
        write_bare_object(lower(kernel, knobs, target, symbol, _CLIPPING), compiled)
        yield source, compiled
