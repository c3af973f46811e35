"""What tuning is worth on this CPU: `python -m benchmarks.search`. Markdown tables go to standard output.

"families" re-times the schedule that a build would use against the default. "model" runs the search that
XGBoost guides and a random one at equal trials. For each seed both start from the same random round. A
candidate is measured once and that time is shared by every search that proposes it; each search's best is
then timed afresh, so that a lucky measurement earns nothing.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from tvmopt.builder.logs import schedule_for
from tvmopt.compiler import targets
from tvmopt.rules import registry
from tvmopt.runtime.abi.spec import Spec
from tvmopt.runtime.tools.rounds import FINAL_TURNS, fastest
from tvmopt.tuning import session
from tvmopt.tuning.search import Search
from tvmopt.tuning.task import Builder, Task

BF16 = {"dtype": "bfloat16", "grad_dtype": "bfloat16"}
FAMILIES = [
    Spec("sgd", ("momentum",)),
    *map(Spec, ["adamw", "adagrad", "adadelta", "rmsprop", "lion", "lamb"]),
    Spec("sgd", **BF16, weights="nearest"),
    Spec("adamw", **BF16, weights="split"),
    Spec("adamw", **BF16, weights="stochastic", state="bfloat16"),
    Spec("adamw", **BF16, weights="stochastic", state="8bit"),
    Spec("sparse_adam", mode="rows"),
]
SEARCHED = ["adamw_f32", "adamw_bf16_stochastic_state_bf16"]
METHODS = {"XGBoost": Search.propose, "Random": Search.sample}


@contextmanager
def bench(spec: Spec, threads: int | None) -> Iterator[tuple[Task, Builder, session.LocalRunner]]:
    target = targets.host()
    with tempfile.TemporaryDirectory() as folder, closing(session.LocalRunner(target, threads)) as runner:
        task = Task(registry.find(spec.rule), spec, target, Path(folder))
        builder = Builder(task, Path(folder))
        session.set_up(task, builder, runner)
        yield task, builder, runner


def against_default(spec: Spec, logs: Path | None, threads: int | None) -> list[str]:
    with bench(spec, threads) as (task, builder, runner):
        schedule = schedule_for(spec, task.target, logs)
        _, found = runner.retime([builder.module(schedule.knobs)])
    low, high = found["quartiles"]
    parts = [found["default_seconds"][name] / found["seconds"][name] for name in ("large", "small")]
    return [schedule.source, f"{found['speedup']:.2f}× ({low:.2f}–{high:.2f})", *(f"{x:.2f}×" for x in parts)]


def against_random(spec: Spec, trials: int, seeds: int, threads: int | None) -> list[str]:
    with bench(spec, threads) as (task, builder, runner):
        space, known = task.space, {}
        best, typical = ({method: [] for method in METHODS} for _ in range(2))
        for seed in range(seeds):
            for method, propose in METHODS.items():
                search, tried = Search(space, seed), []
                while left := trials - len(tried):
                    candidates = propose(search, tried, min(left, session.ROUND_SIZE))
                    if new := [knobs for knobs in candidates if knobs not in known]:
                        known |= zip(new, session.try_out(new, builder, runner), strict=True)
                    tried += [known[knobs] for knobs in candidates]
                best[method].append(space.knobs(tried[fastest(tried)[0]]["knobs"]))
                typical[method] += [1 / trial["cost"] for trial in tried[-session.ROUND_SIZE :]]
        winners = list(dict.fromkeys(knobs for found in best.values() for knobs in found))
        fresh = runner.measure([builder.module(knobs) for knobs in winners], FINAL_TURNS)
    speedups = [[1 / fresh[winners.index(knobs)]["cost"] for knobs in found] for found in best.values()]
    pairs = list(zip(*speedups, strict=True))
    return [
        f"{trials} of {space.size}",
        *(f"{statistics.mean(found):.3f}× ({min(found):.3f}–{max(found):.3f})" for found in speedups),
        f"{sum(ours > other for ours, other in pairs)}–{sum(ours < other for ours, other in pairs)}",
        *(f"{statistics.median(found):.3f}×" for found in typical.values()),
    ]


def _row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    _row(*columns)
    _row(*["---"] * len(columns))


def main(arguments: list[str] | None = None) -> None:
    specs = {spec.name: spec for spec in FAMILIES}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    parser.add_argument("--only", choices=["families", "model"])
    parser.add_argument("--kernel", action="append", choices=specs, metavar="NAME", help="repeatable")
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--logs", type=Path, help="tuning logs that come before the shipped ones")
    options = parser.parse_args(arguments)
    if not (0 < options.trials <= 256 and options.seeds > 0):
        parser.error("--trials must be 1 to 256, and --seeds at least 1")
    target = targets.host()
    print(f"{session.LocalRunner(target, options.threads).hardware[0]}, {target.name}")
    if options.only != "model":
        columns = ["Kernel", "Schedule", "All workloads (quartiles)", "One large array", "500 small"]
        _heading("Speed over the default schedule", *columns)
        for name in options.kernel or specs:
            _row(f"`{name}`", *against_default(specs[name], options.logs, options.threads))
    if options.only != "families":
        _heading(
            f"Speed over the default schedule, for {options.seeds} seeds",
            "Kernel",
            "Trials",
            *(f"{method}: best, mean (range)" for method in METHODS),
            "Seeds won–lost",
            *(f"{method}: last round's median" for method in METHODS),
        )
        for name in options.kernel or SEARCHED:
            _row(f"`{name}`", *against_random(specs[name], options.trials, options.seeds, options.threads))


if __name__ == "__main__":
    main()
