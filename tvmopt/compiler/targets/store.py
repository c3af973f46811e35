"""Where compiled code is cached, and the keys that keep it from going stale."""

import functools
import glob
import hashlib
import os
from importlib import metadata
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).parents[2]


def cache_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("TVMOPT_CACHE") or platformdirs.user_cache_dir("tvmopt")))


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
