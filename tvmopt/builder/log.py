"""The tuning log of one kernel on one target, as a JSON file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ..runtime.abi.formats import DTYPES, STATES
from ..runtime.abi.signature import tupled
from ..runtime.abi.spec import Spec
from ..runtime.errors import FormatError
from ..runtime.files import check_format, read_up_to, replacing, reported

FORMAT = 1
_KIND = "tvmopt tuning log"
_LARGEST = 64 << 20


@dataclass
class Log:
    target: str
    spec: Spec
    states: int  # how many the kernel keeps; older releases, which may share the folder, need it
    digest: str  # of the kernel's mathematics
    default: dict[str, int]  # the knobs that costs are relative to
    hardware: list[str] = field(default_factory=list)
    winner: dict[str, Any] | None = None  # knobs, and the re-timing's verdict
    settled: bool = False  # whether the winner was chosen with all the trials known
    stopped: str | None = None  # why the search ended before its trials were spent
    trials: list[dict[str, Any]] = field(default_factory=list)  # knobs, and a cost or an error

    def write(self, path: Path) -> None:
        content = {"kind": _KIND, "format": FORMAT, **vars(self), "spec": vars(self.spec)}
        content["workload"] = None  # older releases look for the field, and never read it
        write_lines(path, content)

    @classmethod
    def read(cls, path: Path) -> "Log":
        with opened(path, _KIND, FORMAT, "delete it, or tune into another folder") as content:
            content.setdefault("stopped", None)
            known = {field.name: content[field.name] for field in fields(cls)}
            log = cls(**{**known, "spec": Spec(**tupled(content["spec"]))})
            expect(log.spec.file_name(path.suffix) == path.name, f"it is the log of {log.spec.name}")
            expect(log.spec.dtype in DTYPES and log.spec.state in STATES, "its dtypes are unknown")
            expect(type(log.states) is int, "states is not an integer")
            expect(isinstance(log.hardware, list) and set(map(type, log.hardware)) <= {str}, "no hardware")
            expect(isinstance(log.stopped, str | None), "stopped is not text")
            _check_knobs(log.default)
            check_results(log.trials, log.winner)
            return log


def write_lines(path: Path, content: dict[str, Any]) -> None:
    """JSON with a line for each field and each trial."""
    trials = ",\n".join(json.dumps(trial, separators=(",", ":")) for trial in content["trials"])
    lines = [f'"{name}": {json.dumps(value)},\n' for name, value in content.items() if name != "trials"]
    with replacing(path) as temporary:
        temporary.write_text(f'{{\n{"".join(lines)}"trials": [\n{trials}\n]}}\n')


@contextmanager
def opened(path: Path, kind: str, newest: int, remedy: str) -> Iterator[dict[str, Any]]:
    """The fields of a JSON file of this kind. What goes wrong in the block is put down to the file."""
    with reported("read", path):
        data = read_up_to(path, _LARGEST)
    try:
        expect(len(data) <= _LARGEST, "it is larger than the limit of 64 MiB")
        content = json.loads(data)
        expect(isinstance(content, dict) and content.pop("kind", None) == kind, f"its kind is not {kind!r}")
        check_format(content.pop("format", None), newest, str(path))
        yield content
    except FormatError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FormatError(f"{path} is damaged ({reason}); {remedy}") from None


def expect(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _check_knobs(knobs: Any) -> None:
    expect(all(isinstance(value, int) for value in knobs.values()), "a knob is not an integer")


def is_positive(number: Any) -> bool:
    return type(number) in (int, float) and 1e-30 < number < 1e30


def check_results(trials: Any, winner: Any) -> None:
    expect(isinstance(trials, list), "trials is not a list")
    for trial in trials:
        _check_knobs(trial["knobs"])
        expect(is_positive(trial["cost"]) if "cost" in trial else "error" in trial, "a trial has no cost")
    if winner is not None:
        _check_knobs(winner["knobs"])
        expect(type(winner["kept"]) is bool and is_positive(winner["speedup"]), "the winner has no verdict")
        for figure in ("share", "over_unscheduled"):  # older logs lack them
            expect(is_positive(winner.get(figure, 1)), f"the winner's {figure} is not a positive number")
