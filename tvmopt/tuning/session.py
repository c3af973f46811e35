"""Tunes a kernel in rounds: propose, build, check, time, save. The winner is then re-timed."""

import functools
import tempfile
from collections.abc import Callable, Sequence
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
AT_THE_LIMIT = 0.97  # of a bare loop's speed; what is left is no more than the noise of a timing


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

    def set_up(self, spec: Spec, yardsticks: Sequence[Module]) -> None:
        self.close()
        self.rig = Rig(self._station, spec, *yardsticks)

    def measure(self, modules: Sequence[Module], turns: int = TRIAL_TURNS) -> list[dict[str, Any]]:
        return self.rig.measure(modules, turns)

    def share(self, module: Module) -> float:
        return self.rig.share(module)

    def retime(self, finalists: Sequence[Module]) -> dict[str, Any]:
        return self.rig.retime(finalists)

    def close(self) -> None:
        vars(self).pop("rig", None)


Runner = LocalRunner | RemoteRunner


def runner_for(target: Target, threads: int | None, rpc: str | None) -> Runner:
    return LocalRunner(target, threads) if rpc is None else RemoteRunner(target, threads, rpc)


def try_out(candidates: Sequence[Any], builder: Builder, runner: Runner) -> list[dict[str, Any]]:
    built = builder.modules(candidates)
    results = iter(runner.measure([module for module in built if isinstance(module, Module)]))
    return [
        {"knobs": asdict(knobs), **(next(results) if isinstance(module, Module) else {"error": str(module)})}
        for knobs, module in zip(candidates, built, strict=True)
    ]


def tune(task: Task, runner: Runner, trials: int, early_stop: bool, progress: Progress) -> None:
    task.run_on(runner.hardware)
    log = task.log
    total = max(len(log.trials), min(trials, task.space.builds))
    progress(task.spec.name, len(log.trials), total)
    if log.settled and (len(log.trials) == total or early_stop and log.stopped):
        return
    with tempfile.TemporaryDirectory() as folder:
        builder, stopped = Builder(task, Path(folder)), None
        runner.set_up(task.spec, builder.yardsticks())
        share_of = functools.cache(lambda knobs: runner.share(builder.module(knobs)))
        while not stopped and (left := total - len(log.trials)):
            count = min(left, max(ROUND_SIZE, len(runner.hardware)))
            task.add(try_out(task.search.propose(log.trials, count), builder, runner))
            if fastest(log.trials):  # failures alone must not replace a log, or look like one
                task.save()
                if early_stop and count < left:
                    stopped = _reason_to_stop(task, share_of)
            progress(task.spec.name, len(log.trials), total)
        if not (best := _leaders(task)):
            last = log.trials[-1]["error"]
            raise BuildError(f"no candidate for {task.spec.name} was measured; the last: {last}")
        finalists = [builder.module(knobs) for knobs in dict.fromkeys([*best, *task.incumbents])]
        task.settle(runner.retime(finalists), stopped)
        task.save()


def _leaders(task: Task) -> list[Any]:
    return [task.space.knobs(task.log.trials[place]["knobs"]) for place in fastest(task.log.trials)]


def _reason_to_stop(task: Task, share_of: Callable[[Any], float]) -> str | None:
    """From fresh timings, since the best of many trials owes some of its lead to luck.

    The default counts too: the leader may have gained its place on small tensors.
    """
    for share in map(share_of, (task.space.default, _leaders(task)[0])):
        if share >= AT_THE_LIMIT:
            reached = f"it reached {share:.0%} of a bare loop over the same bytes"
            return f"memory is the limit: on a large tensor {reached}"
    return None
