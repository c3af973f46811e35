"""Builds the static C library."""

from collections.abc import Sequence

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
    *("run_on", "cpu_fits", "shape_fits", "in_domain", "items", "workspace", "step"),
    *("state_bytes", "workspace_bytes", "init", "array", "update"),
)


def build_library(
    kernels: Sequence[tuple[Kernel, Knobs]], target: Target, prefix: str, openmp: bool
) -> bytes:
    """An archive in which each kernel has members of its own, so that a program links only what it calls.

    Private symbols carry a digest of what they were built from, so that any two libraries link together.
    """
    toolchain, tag = Toolchain.find(target), fingerprint(target.requires, target.platform, openmp)[:8]
    flags = [
        *_SMALL,
        *forms.glue_flags(target),
        *(f"-Dtvmopt_{name}=tvmopt_{name}_{tag}" for name in _SHARED),
    ]
    flags += ["-DTVMOPT_OPENMP"] if openmp else []
    with scratch_folder() as folder:
        members = [toolchain.cached_object(forms.GLUE / name, flags, folder) for name in _SOURCES]
        for kernel, knobs in kernels:
            symbol = f"tvmopt_{fingerprint(kernel.trace.digest, kernel.layout, knobs, target)[:12]}"
            members += [folder / kernel.spec.file_name(suffix) for suffix in (".o", ".tvm.o")]
            source = folder / kernel.spec.file_name(".c")
            source.write_text(
                '#include <math.h>\n#include <stdbool.h>\n#include "single.h"\n'
                + header.hyper_struct(kernel.rule.signature, prefix)
                + forms.descriptor(kernel, symbol, Phase.STEP)
                + forms.form(kernel, knobs, symbol)
                + header.definitions(kernel, prefix, f"{symbol}_form")
            )
            toolchain.compile(source, flags, members[-2])
            write_bare_object(lower(kernel, knobs, target, symbol, _CLIPPING), members[-1])
        toolchain.static_library(members, folder / "library.a")
        return (folder / "library.a").read_bytes()
