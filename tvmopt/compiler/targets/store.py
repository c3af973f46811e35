"""Where compiled code is cached, and the keys that keep it from going stale."""

import contextlib
import fnmatch
import functools
import glob
import hashlib
import os
import shutil
from importlib import metadata
from pathlib import Path

import platformdirs

from ...runtime.files import reported

_PACKAGE = Path(__file__).parents[2]


def cache_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("TVMOPT_CACHE") or platformdirs.user_cache_dir("tvmopt")))


def make_room(folder: Path, pattern: str) -> None:
    """Make a folder in the cache, clearing away anything of the wrong kind there or in its files' places."""
    with reported("write to the cache (TVMOPT_CACHE moves it) at", folder):
        inside = folder.relative_to(cache_folder())
        for path in (cache_folder() / part for part in (*inside.parents[:-1], inside)):
            if not path.is_dir():
                with contextlib.suppress(OSError):  # absent, or just made by another process
                    path.unlink()
        folder.mkdir(parents=True, exist_ok=True)
        for path in (folder / name for name in fnmatch.filter(os.listdir(folder), pattern)):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            elif not path.is_file():
                path.unlink(missing_ok=True)


@functools.cache
def _compiler_digest() -> str:
    digest = hashlib.sha256(metadata.version("apache-tvm").encode())
    # Through links: in a clone, schedules/ is one.
    for path in sorted(glob.glob("**/*", root_dir=_PACKAGE, recursive=True)):
        if path.endswith((".py", ".c", ".h", ".cu")):
            digest.update((_PACKAGE / path).read_bytes())
    return digest.hexdigest()


def fingerprint(*inputs: object) -> str:
    """A key that changes with `inputs`, with this package's source and with TVM's version."""
    return hashlib.sha256(repr((_compiler_digest(), inputs)).encode()).hexdigest()[:24]
