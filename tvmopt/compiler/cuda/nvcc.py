"""Finds and runs nvcc, which compiles device code alone."""

import functools
import os
import re
import shutil
from pathlib import Path

from ...runtime.errors import BuildError
from ..targets import Target
from ..targets.gpu import wants_fast_math
from ..targets.toolchain import run


def find() -> str:
    chosen = os.environ.get("CUDA_HOME")
    home = Path(chosen or "/usr/local/cuda") / "bin"
    for folder in (home, None) if chosen else (None, home):
        if found := shutil.which("nvcc", path=folder):
            return os.path.abspath(found)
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
    added = (os.environ.get(f"NVCC_{x}_FLAGS", "") for x in ("PREPEND", "APPEND"))
    return "\n".join([_ask(path, "--version"), *added])


def _ask(path: str, flag: str) -> str:
    status = os.stat(path)
    return _answer(path, flag, status.st_ino, status.st_mtime_ns)


@functools.cache
def _answer(path: str, flag: str, *file_identity: int) -> str:
    return run([path, flag])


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


def _fitted_flags(program: str, target: Target) -> list[str]:
    """A GPU that this nvcc does not know gets the PTX of the newest one before it."""
    wanted = target.requires.cuda or 0
    known = sorted(map(int, re.findall(r"compute_(\d+)", _ask(program, "--list-gpu-arch"))))
    if wanted in known or not known:
        return image_flags(target)
    if wanted < known[0]:
        raise BuildError(
            f"{program} compiles for sm_{known[0]} and later, but the target is sm_{wanted}; "
            "set CUDA_HOME to an older toolkit, such as CUDA 12"
        )
    older = max(number for number in known if number < wanted)
    return ["-fatbin", f"-gencode=arch=compute_{older},code=compute_{older}", *flags(target)]


def write_image(source: Path, target: Target, path: Path) -> None:
    program = find()
    run([program, *_fitted_flags(program, target), source.name, "-o", path.name], source.parent)
