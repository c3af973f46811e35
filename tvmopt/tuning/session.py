"""Tunes a kernel in rounds: propose, build, check, time, save. The winner is then re-timed."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..compiler.targets import Target
from ..runtime.abi.spec import Spec
from ..runtime.bundles.bundle import Module
from ..runtime.errors import BuildError, DeviceError
from ..runtime.tools.rounds import TRIAL_TURNS, Progress, Rig, Station, fastest
from .rpc import RemoteRunner
from .task import Builder, Task

ROUND_SIZE = 8


class LocalRunner:
    """Measures on this machine."""

    def __init__(self, target: Target, threads: int | None) -> None:
        try:
            self._station = Station(target.requires, threads)
        except DeviceError as error:
            raise DeviceError(
                f"cannot tune for {target.name}: {error}; measure on a device with --rpc or --export"
            ) from None
        self.hardware = [self._station.hardware]

    def set_up(self, spec: Spec, default: Module, unscheduled: Module) -> None:
        self.close()
        self._rig = Rig(self._station, spec, default, unscheduled)

    def measure(self, modules: Sequence[Module], turns: int = TRIAL_TURNS) -> list[dict[str, Any]]:
        return self._rig.measure(modules, turns)

    def retime(self, finalists: Sequence[Module]) -> tuple[int, dict[str, Any]]:
        return self._rig.retime(finalists)

    def close(self) -> None:
        vars(self).pop("_rig", None)


Runner = LocalRunner | RemoteRunner


def runner_for(target: Target, threads: int | None, rpc: str | None) -> Runner:
    return LocalRunner(target, threads) if rpc is None else RemoteRunner(target, threads, rpc)


def set_up(task: Task, builder: Builder, runner: Runner) -> None:
    runner.set_up(task.spec, builder.module(task.space.default), builder.module(task.space.unscheduled))


def try_out(candidates: Sequence[Any], builder: Builder, runner: Runner) -> list[dict[str, Any]]:
    built = builder.modules(candidates)
    results = iter(runner.measure([module for module in built if isinstance(module, Module)]))
    return [
        {"knobs": asdict(knobs), **(next(results) if isinstance(module, Module) else {"error": str(module)})}
        for knobs, module in zip(candidates, built, strict=True)
    ]


def tune(task: Task, runner: Runner, trials: int, progress: Progress) -> None:
    task.run_on(runner.hardware)
    log = task.log
    total = max(len(log.trials), min(trials, task.space.size))
    progress(task.spec.name, len(log.trials), total)
    if log.settled and len(log.trials) == total:
        return
    with tempfile.TemporaryDirectory() as folder:
        builder = Builder(task, Path(folder))
        set_up(task, builder, runner)
        while left := total - len(log.trials):
            count = min(left, max(ROUND_SIZE, len(runner.hardware)))
            task.add(try_out(task.search.propose(log.trials, count), builder, runner))
            if fastest(log.trials):  # failures alone must not replace a log, or look like one
                task.save()
            progress(task.spec.name, len(log.trials), total)
        _choose_winner(task, builder, runner)
        task.save()


def _choose_winner(task: Task, builder: Builder, runner: Runner) -> None:
    trials = task.log.trials
    best = [task.space.knobs(trials[place]["knobs"]) for place in fastest(trials)]
    if not best:
        raise BuildError(f"no candidate for {task.spec.name} was measured; the last: {trials[-1]['error']}")
    finalists = list(dict.fromkeys([*best, *task.incumbents]))
    place, verdict = runner.retime([builder.module(knobs) for knobs in finalists])
    task.settle({"knobs": asdict(finalists[place]), **verdict})
