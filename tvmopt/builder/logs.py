"""Chooses a kernel's schedule from the folders of logs. It imports neither tvm nor xgboost."""

import json
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from .. import tuning_logs
from ..compiler.targets import Target
from ..compiler.targets.store import cache_folder
from ..runtime.abi.formats import FORMATS
from ..runtime.abi.spec import Layout, Spec
from ..runtime.errors import FileError, FormatError
from ..runtime.files import reported
from ..schedules.cpu import ProductKnobs
from .log import Log
from .space import Space
from .tile_log import TileLog

Read = TypeVar("Read")

SHIPPED = Path(tuning_logs.__file__).parent


@dataclass(frozen=True)
class Schedule:
    knobs: Any
    source: str


def user_folder() -> Path:
    """Where tuning writes unless it is told otherwise."""
    return cache_folder() / "tuning_logs"


def log_path(folder: Path, target: Target, spec: Spec) -> Path:
    """`folder` holds a folder for each target, or is this target's."""
    name = target.tuned_as or target.name
    return (folder if folder.name == name else folder / name) / spec.file_name(".json")


def tile_log_path(folder: Path, target: Target, dtype: str) -> Path:
    """In a folder of its own, where older releases don't take it for a kernel's log."""
    return log_path(folder, target, Spec("any")).parent / "products" / f"{FORMATS[dtype].short}.json"


def _folders(logs: Path | None) -> list[tuple[Path, str]]:
    given = [] if logs is None else [logs]
    if given and not given[0].is_dir():
        raise FileError(f"{logs} is not a folder of tuning logs")
    return [*((folder, "user's log") for folder in (*given, user_folder())), (SHIPPED, "shipped log")]


def tile_trace(target: Target, dtype: str, logs: Path | None) -> tuple[str | None, str]:
    """The trace that schedules the products' tile, as JSON or None for the default, and where it is from."""
    for folder, origin in _folders(logs):
        if (log := _read(tile_log_path(folder, target, dtype), TileLog.read)) and log.winner:
            if log.winner["kept"]:
                return json.dumps(log.winner["trace"]), f"tuned ({origin})"
            return None, f"tuned ({origin}), default kept"
    return None, "default"


def schedule_for(spec: Spec, target: Target, logs: Path | None, layout: Layout | None = None) -> Schedule:
    """The kernel's own winner, else that of a twin that runs the same loop, else the default.

    With the `layout` of a kernel that has matrix products, it is the tile's winner.
    """
    if layout and layout.workspace and target.backend == "cpu":
        trace, source = tile_trace(target, spec.compute_dtype, logs)
        return Schedule(ProductKnobs(**asdict(Space(target).default), trace=trace), source)
    folders = _folders(logs)
    # Walking rows has too little in common with walking an array, so a row kernel's twin walks rows too.
    in_place = replace(spec, mode="dense") if spec.mode == "out" else spec
    for twin in dict.fromkeys([spec, in_place, replace(in_place, grad_dtype=spec.dtype)]):
        for folder, origin in folders:
            if (log := _read(log_path(folder, target, twin), Log.read)) and log.winner:
                source = f"tuned ({origin})" if twin == spec else f"nearest: {twin.name} ({origin})"
                if log.winner["kept"]:
                    return Schedule(Space(target).knobs(log.winner["knobs"]), source)
                return Schedule(Space(target).default, f"{source}, default kept")
    return Schedule(Space(target).default, "default")


def _read(path: Path, read: Callable[[Path], Read]) -> Read | None:
    try:
        with reported("read", path):
            return read(path) if path.is_file() else None
    except (FileError, FormatError) as error:
        if not path.is_relative_to(user_folder()):
            raise
        # Nothing in the cache may stop training, but measurements are not ours to delete.
        warnings.warn(f"passing over a tuning log in the cache: {error}", stacklevel=1)
        return None
