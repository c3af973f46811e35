"""Replace the shipped tuning logs of a target that this CPU runs: `python -m benchmarks.retune x86-64-v3`.

Run it on an idle machine whenever the emitted code or the default schedule has changed.
"""

import argparse
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from benchmarks.search import BF16, FAMILIES
from tvmopt.builder import logs
from tvmopt.cli.compiling import show_tuning
from tvmopt.compiler import targets
from tvmopt.rules import registry
from tvmopt.runtime.abi.spec import Spec
from tvmopt.tuning import session
from tvmopt.tuning.task import Task

_EIGHT_BIT = Spec("adamw", **BF16, weights="stochastic", state="8bit")
KERNELS = [
    *FAMILIES,
    Spec("adamw", state="8bit"),
    replace(_EIGHT_BIT, rule="sgd", switches=("momentum",)),
    Spec("adagrad", mode="rows"),
    Spec("rowwise_adagrad", mode="rows"),
]


def main(arguments: list[str] | None = None) -> None:
    specs = {spec.name: spec for spec in KERNELS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.retune", description=__doc__)
    parser.add_argument("target", choices=targets.PRESETS, metavar="TARGET")
    add = parser.add_argument
    add("--kernel", action="append", choices=specs, metavar="NAME", help="replace only this log; repeatable")
    add("--trials", type=int, default=24, choices=range(1, 257), metavar="N", help="default: 24")
    options = parser.parse_args(arguments)
    target = targets.find(options.target)
    shipped = logs.SHIPPED.resolve() / target.name
    with tempfile.TemporaryDirectory() as folder, closing(session.LocalRunner(target, None)) as runner:
        print(runner.hardware[0])
        for old in () if options.kernel else list(shipped.glob("*.json")):
            old.unlink()  # no log may outlive the code that it timed
        summaries = []
        for spec in map(specs.__getitem__, options.kernel or specs):
            task = Task(registry.find(spec.rule), spec, target, Path(folder))
            session.tune(task, runner, options.trials, True, lambda *x: print(*x, file=sys.stderr))
            task.path = shipped / task.path.name
            task.save()
            summaries.append(task.summary())
    show_tuning(summaries)


if __name__ == "__main__":
    main()
