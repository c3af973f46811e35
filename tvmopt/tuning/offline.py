"""Tunes for a machine that has only the runtime: a round goes out as a bundle, and its times come back."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..builder import bundle
from ..builder.log import check_results, expect, opened
from ..builder.publishing import check_destination
from ..runtime.errors import InvalidValueError
from ..runtime.tools.rounds import TIMES, TIMES_FORMAT, TIMES_KIND
from .task import Task


def export_round(tasks: Sequence[Task], count: int, folder: Path) -> None:
    """The tasks share a target. Module i holds every task's i-th schedule, in `time_round`'s order."""
    check_destination(folder)
    columns = [[*map(task.entry, _schedules(task, count))] for task in tasks]
    columns += {task.bare_entries[0][0].spec: task.bare_entries for task in tasks}.values()
    rows = itertools.zip_longest(*columns)
    bundle.write([(tasks[0].target, [entry for entry in row if entry]) for row in rows], folder)


def _schedules(task: Task, count: int) -> list[Any]:
    # With nothing left to try, the default's run-time values are still worth a round.
    new = task.search.propose(task.log.trials, count) or [task.space.default]
    candidates = dict.fromkeys([*task.incumbents, *new])
    return [task.space.default, task.space.unscheduled, *candidates]


def import_times(tasks: Sequence[Task], path: Path) -> None:
    """Nothing is written unless the whole file fits the tasks."""
    path = path / TIMES if path.is_dir() else path
    with opened(path, TIMES_KIND, TIMES_FORMAT, "time the round again") as content:
        target, hardware, kernels = content["target"], content["hardware"], content["kernels"]
        expect(isinstance(hardware, str), "it names no hardware")
        for times in kernels.values():
            expect(bool(times["digest"] and times["trials"] and times["winner"]), "a kernel has no times")
            check_results(times["trials"], times["winner"])
    by_name = {task.spec.name: task for task in tasks}
    if target != tasks[0].target.name or kernels.keys() != by_name.keys():
        raise InvalidValueError(
            f"{path} has times of {', '.join(kernels)} on {target}, expected {', '.join(by_name)} on "
            f"{tasks[0].target.name}; give the rules, variants and target that the round was exported with"
        )
    for name, task in by_name.items():
        fits = all(task.space.offers(trial["knobs"]) for trial in kernels[name]["trials"])
        if kernels[name]["digest"] != task.digest or not fits:
            raise InvalidValueError(f"{path} is out of date: {name} has changed since; export a new round")
    for name, task in by_name.items():
        task.run_on([hardware])
        task.add(kernels[name]["trials"])
        task.settle(kernels[name]["winner"])
        task.save()
