"""Finds and runs nvcc, which compiles device code alone."""

import functools
import os
import shutil
from pathlib import Path

from ...runtime.errors import BuildError
from ..targets import Target
from ..targets.gpu import wants_fast_math
from ..targets.toolchain import run


def find() -> str:
    home = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda") / "bin"
    if found := shutil.which("nvcc") or shutil.which("nvcc", path=home):
        return found
    raise BuildError(
        f"nvcc is neither on the PATH nor in {home}; install the CUDA toolkit or set CUDA_HOME, "
        "or load a prebuilt bundle"
    )


def version() -> str | None:
    """What nvcc says of itself, with the flags that it takes from the environment. None if it is absent."""
    try:
        path = find()
    except BuildError:
        return None
    status, added = os.stat(path), (os.environ.get(f"NVCC_{x}_FLAGS", "") for x in ("PREPEND", "APPEND"))
    return "\n".join([_version(path, status.st_ino, status.st_mtime_ns), *added])


@functools.cache
def _version(path: str, *file_identity: int) -> str:
    return run([path, "--version"])


def flags(target: Target) -> list[str]:
    """Multiply-adds are written out, so nvcc may fuse no others. Storage code relies on subnormal numbers."""
    precise = str(not wants_fast_math(target)).lower()
    return [
        "-std=c++17",
        "-w",
        "--fmad=false",
        "--ftz=false",
        f"--prec-div={precise}",
        f"--prec-sqrt={precise}",
    ]


def image_flags(target: Target) -> list[str]:
    """For machine code, and for PTX that the driver compiles on a later GPU."""
    number = target.requires.cuda
    return ["-fatbin", f"-gencode=arch=compute_{number},code=[sm_{number},compute_{number}]", *flags(target)]


def write_image(source: Path, target: Target, path: Path) -> None:
    run([find(), *image_flags(target), source.name, "-o", path.name], source.parent)
