"""Paths, atomic writes and the version check that every stored format shares."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import FileError, FormatError, InvalidTypeError, InvalidValueError


def parse_path(name: str, value: object) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise InvalidTypeError(f"{name} is a {type(value).__name__}, expected a path")
    # An unset variable must not come to mean the current folder.
    if not text.strip() or "\0" in text:
        raise InvalidValueError(f"{name} is {text!r}, expected a path")
    return Path(os.path.expanduser(text))


@contextmanager
def reported(action: str, path: Path | str) -> Iterator[None]:
    """Turn an OSError into a FileError that says what was being done."""
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"cannot {action} {path}: {error.strerror or error}") from error


def read_up_to(path: Path, limit: int) -> bytes:
    """All of a file, or more than `limit` bytes of it."""
    with path.open("rb") as file:
        # Python sets aside all that it is asked for. A pipe has no size.
        return file.read(min(os.fstat(file.fileno()).st_size or limit, limit) + 1)


def resolved(path: Path) -> Path:
    """`Path.resolve`, for which a loop of links is a RuntimeError or nothing, by Python's version."""
    with suppress(FileNotFoundError):
        path.stat()
    return path.resolve()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with reported("write", "temporary files (TMPDIR moves them)"), tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextmanager
def replacing(path: Path, follow: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` whole if the block succeeds.

    With `follow`, a symbolic link at `path` keeps pointing at the result.
    """
    with reported("write", path):
        path = resolved(path) if follow else path
        existing = path.exists() and not path.is_symlink()
        if existing and not path.is_file():
            raise FileError(f"cannot write {path}: it is a folder or a device, expected a file")
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.parent / f".{uuid.uuid4().hex}.partial"
        try:
            yield temporary
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
            if existing:
                with suppress(OSError):  # not every file system has modes
                    shutil.copymode(path, temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def check_format(found: object, newest: int, what: str) -> None:
    if type(found) is not int or found < 1:
        raise FormatError(f"{what} is damaged: its format version is {found!r}, expected {newest}")
    if found > newest:
        raise FormatError(f"{what} has format {found}, newer than this release's {newest}; upgrade tvmopt")
