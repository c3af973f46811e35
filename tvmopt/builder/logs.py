"""Chooses a kernel's schedule from the folders of logs. It imports neither tvm nor xgboost."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import tuning_logs
from ..compiler.targets import Target
from ..compiler.targets.store import cache_folder
from ..rules import Rule, State
from ..runtime.abi.spec import ITEMSIZE, Spec
from ..runtime.errors import FileError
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
    return (folder if folder.name == target.name else folder / target.name) / f"{spec.name}.json"


def state_count(rule: Rule, spec: Spec) -> int:
    declared = rule.states(set(spec.switches)).values()
    return sum(isinstance(state, State) and not state.per_row for state in declared)


def schedule_for(rule: Rule, spec: Spec, target: Target, logs: Path | None) -> Schedule:
    """The kernel's own winner, else that of the most similar kernel on this target, else the default."""
    given = [] if logs is None else [logs]
    if given and not given[0].is_dir():
        raise FileError(f"{logs} is not a folder of tuning logs")
    folders = [*((folder, "user's log") for folder in (*given, user_folder())), (SHIPPED, "shipped log")]
    places = [(log_path(folder, target, spec), origin) for folder, origin in folders]
    for path, origin in places:
        if (log := _read(path)) and log.winner:
            return _schedule(log, target, f"tuned ({origin})")
    others = [
        (log, origin)
        for path, origin in places
        for other in sorted(path.parent.glob("[!.]*.json"))
        # Walking rows and walking an array have too little in common.
        if (log := _read(other)) and log.winner and (log.spec.mode == "rows") == (spec.mode == "rows")
    ]
    if not others:
        return Schedule(Space(target).default, "default")
    states = state_count(rule, spec)
    log, origin = min(others, key=lambda other: _distance(spec, states, other[0]))
    return _schedule(log, target, f"nearest: {log.spec.name} ({origin})")


def _schedule(log: Log, target: Target, source: str) -> Schedule:
    assert log.winner
    if log.winner["kept"]:
        return Schedule(Space(target).knobs(log.winner["knobs"]), source)
    return Schedule(Space(target).default, f"{source}, default kept")


def _distance(spec: Spec, states: int, log: Log) -> tuple[int, ...]:
    """Storage decides whether memory or arithmetic is the limit, so it counts for more than the rule."""
    other = log.spec
    return (
        (spec.state == "8bit") != (other.state == "8bit"),
        4 * (ITEMSIZE[spec.dtype] != ITEMSIZE[other.dtype])
        + 3 * (spec.state != other.state)
        + 2 * (spec.weights != other.weights)
        + 2 * abs(states - log.states),
        spec.rule != other.rule,
        (spec.dtype != other.dtype) + (spec.grad_dtype != other.grad_dtype),
        len(set(spec.switches) ^ set(other.switches)),
    )


def _read(path: Path) -> Log | None:
    with reported("read", path):
        if not path.is_file():
            return None
        status = path.stat()
    return _read_version(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@functools.lru_cache(maxsize=512)
def _read_version(path: Path, version: tuple[int, ...]) -> Log:
    return Log.read(path)
