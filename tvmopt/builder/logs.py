"""Chooses a kernel's schedule from the folders of logs. It imports neither tvm nor xgboost."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .. import tuning_logs
from ..compiler.targets import Target
from ..compiler.targets.store import cache_folder
from ..runtime.abi.spec import Spec
from ..runtime.errors import FileError, FormatError
from ..runtime.files import reported
from .log import Log
from .space import Space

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


def schedule_for(spec: Spec, target: Target, logs: Path | None) -> Schedule:
    """The kernel's own winner, else that of a twin that runs the same loop, else the default."""
    given = [] if logs is None else [logs]
    if given and not given[0].is_dir():
        raise FileError(f"{logs} is not a folder of tuning logs")
    folders = [*((folder, "user's log") for folder in (*given, user_folder())), (SHIPPED, "shipped log")]
    # Walking rows has too little in common with walking an array, so a row kernel's twin walks rows too.
    in_place = replace(spec, mode="dense") if spec.mode == "out" else spec
    for twin in dict.fromkeys([spec, in_place, replace(in_place, grad_dtype=spec.dtype)]):
        for folder, origin in folders:
            if (log := _read(log_path(folder, target, twin))) and log.winner:
                source = f"tuned ({origin})" if twin == spec else f"nearest: {twin.name} ({origin})"
                if log.winner["kept"]:
                    return Schedule(Space(target).knobs(log.winner["knobs"]), source)
                return Schedule(Space(target).default, f"{source}, default kept")
    return Schedule(Space(target).default, "default")


def _read(path: Path) -> Log | None:
    try:
        with reported("read", path):
            return Log.read(path) if path.is_file() else None
    except (FileError, FormatError) as error:
        if not path.is_relative_to(user_folder()):
            raise
        # Nothing in the cache may stop training, but measurements are not ours to delete.
        warnings.warn(f"passing over a tuning log in the cache: {error}", stacklevel=1)
        return None
