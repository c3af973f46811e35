"""Checks and times a round of candidate schedules on scratch buffers, with the runtime alone."""

import itertools
import json
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..abi.formats import ITEMSIZE
from ..abi.passes import Phase
from ..abi.signature import Signature
from ..abi.spec import Layout, Spec
from ..arrays.views import CPU, CUDA
from ..bundles import contents
from ..bundles.bundle import Bundle, BundledRule, Module
from ..devices import device_for
from ..devices.base import LoadedKernel
from ..devices.machine import Requirements
from ..errors import BuildError, DeviceError, FormatError
from ..files import replacing
from ..process.cpus import default_threads
from .workload import CACHE_LINE, SPREAD, Scratch, Shapes

TIMES, TIMES_KIND, TIMES_FORMAT = "times.json", "tvmopt times", 1
ROUND = "tuning round of "  # starts the `source` of each schedule in a round's bundle; a digest follows
BARE = "bare loop"  # the `source` of the rest
WRONG = "its results differ from the unscheduled kernel's"

FOOTPRINT = 256 << 20  # bytes of the large workload's arrays, several times most caches
SHARES = {"large": 6, "small": 3, "24k": 1, "48k": 1, "96k": 1}  # of each workload in a candidate's time
FEW_TURNS, TRIAL_TURNS, SHARE_TURNS, FINAL_TURNS = 3, 5, 21, 49
_SHORTEST = 5e-4  # seconds that a timing must last
_AWKWARD = [(1, 1), (1, 7), (3, 21), (1, 257), (5, 200), (3, 1367), (29, 565), (1021, 131)]

Progress = Callable[[str, int, int], None]


class Station:
    """This machine's CPU or first GPU, whichever the target is for."""

    def __init__(self, requires: Requirements, threads: int | None) -> None:
        device_id = CPU if requires.cuda is None else (CUDA, 0)
        if missing := requires.missing(device_id):
            raise DeviceError(f"this machine can't run the target, which needs {', '.join(missing)}")
        self.device, self.threads = device_for(device_id), threads or default_threads()
        if requires.cuda is None:
            self.hardware, self.footprint = f"{cpu_name()}, threads: {self.threads}", FOOTPRINT
        else:
            from ..devices.cuda import driver

            self.hardware, self.footprint = driver.description(0), 4 * FOOTPRINT
        # A small board must hold this twice: for the kernel and for its bare loop.
        self.footprint = min(self.footprint, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8)

    def run(self, kernel: LoadedKernel, scratch: Scratch, phases: int, threads: int, calls: int) -> float:
        """The seconds that one of `calls` steps takes."""
        launcher = self.device.launcher(kernel, scratch.table)
        gate = scratch.gate.address if phases & Phase.NORM else 0
        self.device.read(scratch.gate)  # a read waits for a GPU
        start = time.perf_counter()
        for _ in range(calls):
            launcher.run(phases, gate, threads)
        self.device.read(scratch.gate)
        return (time.perf_counter() - start) / calls


def cpu_name() -> str:
    """With its family and model, since a virtual machine often hides the name."""
    first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    pairs = (line.partition(":")[::2] for line in first_core.splitlines())
    fields = {name.strip(): value.strip() for name, value in pairs}
    words = [fields[x] for x in ("model name", "CPU implementer", "CPU part", "uarch") if x in fields]
    words += [f"(family {fields['cpu family']}, model {fields['model']})"] if "cpu family" in fields else []
    return " ".join(words) or "unnamed CPU"


def _workloads(layout: Layout, footprint: int) -> dict[str, Shapes]:
    """The sizes in the middle decide when threads pay."""
    spec, width = layout.spec, 64 if layout.spec.mode == "rows" else 256
    arrays = [spec.dtype, spec.grad_dtype, *(slot.dtype for slot in layout.slots if slot.per == "element")]
    height = footprint // sum(ITEMSIZE[dtype] for dtype in arrays) // width
    return {
        "large": [(height // SPREAD if spec.mode == "rows" else height, width)],
        "small": [(1024 // width, width)] * 500,
        **{f"{size}k": [(size * 1024 // width, width)] for size in (24, 48, 96)},
    }


@dataclass(frozen=True)
class _Candidate:
    knobs: dict[str, int]
    kernel: LoadedKernel

    def settings(self, run_time: dict[str, list[int]]) -> list["_Candidate"]:
        """The same code, with every combination of the knobs that each call passes."""
        return [
            _Candidate(self.knobs | dict(zip(run_time, own, strict=True)), replace(self.kernel, knobs=own))
            for own in itertools.product(*run_time.values())
        ]


@dataclass(frozen=True)
class _Work:
    scratch: Scratch
    calls: int  # in one timing


def _signature(module: Module, spec: Spec) -> Signature:
    return BundledRule(Bundle(module.path.parent), spec.rule).signature


class Rig:
    """Compares one kernel's candidates with its default, on one station.

    `others` are searched for builds of its bare loop. A round from an older release has none.
    """

    def __init__(
        self, station: Station, spec: Spec, default: Module, unscheduled: Module, *others: Module
    ) -> None:
        signature, layout, notes = _signature(default, spec), default.layouts[spec], default.schedules[spec]
        self._station, self._spec, self._random = station, spec, np.random.default_rng(0)
        self._default, self._unscheduled = self._candidate(default), unscheduled.kernel(spec)
        self._run_time = notes.get("run_time")
        self._bare = [(x, own) for x in others for own in x.layouts if own.name == notes.get("bare")]
        self._awkward = Scratch(station.device, signature, layout, _AWKWARD)
        self._expected = self._results(self._unscheduled, threads=1)
        if not self._is_right(self._default):
            raise BuildError(f"the default schedule of {spec.name} can't be tuned against: {WRONG}")
        self._shapes = _workloads(layout, station.footprint)
        self._work = [self._prepared(self._default.kernel, signature, x) for x in self._shapes.values()]

    def _candidate(self, module: Module) -> _Candidate:
        return _Candidate(module.schedules[self._spec]["knobs"], module.kernel(self._spec))

    def _prepared(self, kernel: LoadedKernel, signature: Signature, shapes: Shapes) -> _Work:
        single = _Work(Scratch(self._station.device, signature, kernel.layout, shapes), 1)
        return replace(single, calls=math.ceil(_SHORTEST / self._turns([(kernel, single)], 2).min()))

    def _results(self, kernel: LoadedKernel, threads: int) -> bytes:
        self._awkward.reset()
        for _ in range(2):  # the second step reads the first's state
            self._station.run(kernel, self._awkward, Phase.NORM | Phase.STEP, threads, 1)
        return self._awkward.read()

    def _is_right(self, candidate: _Candidate) -> bool:
        return self._results(candidate.kernel, max(2, self._station.threads)) == self._expected

    def _seconds(self, kernel: LoadedKernel, work: _Work) -> float:
        return self._station.run(kernel, work.scratch, Phase.STEP, self._station.threads, work.calls)

    def _turns(self, runs: Sequence[tuple[LoadedKernel, _Work]], turns: int) -> np.ndarray:
        """Seconds by run and turn. Runs take turns, so that noise falls on all alike."""
        seconds = np.empty((len(runs), turns))
        self._seconds(*runs[0])  # fills the caches
        for turn in range(turns):
            for place in self._random.permutation(len(runs)):
                seconds[place, turn] = self._seconds(*runs[place])
        return seconds

    def _race(self, kernels: Sequence[LoadedKernel], turns: int) -> np.ndarray:
        """Seconds by kernel, workload and turn."""
        return np.stack([self._turns([(x, work) for x in kernels], turns) for work in self._work], axis=1)

    def _leaders(self, candidates: Sequence[_Candidate], count: int, turns: int) -> list[_Candidate]:
        seconds = self._race([candidate.kernel for candidate in candidates], turns)
        costs = [_cost(own, np.median(seconds, axis=0)) for own in seconds]
        return [candidates[place] for place in np.argsort(costs)[:count]]

    def measure(self, modules: Sequence[Module], turns: int = TRIAL_TURNS) -> list[dict[str, Any]]:
        """For each candidate, its `seconds` and its `cost` as a share of the default's, or an `error`."""
        right = {
            place: x.kernel for place, x in enumerate(map(self._candidate, modules)) if self._is_right(x)
        }
        # The default runs twice, since an error in its time would touch the whole round.
        seconds = self._race([self._default.kernel] * 2 + [*right.values()], turns)
        usual = seconds[:2].mean(axis=0)
        results: list[dict[str, Any]] = [{"error": WRONG} for _ in modules]
        for place, own in zip(right, seconds[2:], strict=True):
            results[place] = {"cost": _rounded(_cost(own, usual)), "seconds": _by_workload(own)}
        return results

    @cached_property
    def _bare_loop(self) -> tuple[LoadedKernel, _Work, float]:
        """Its fastest build, its arrays, and the large workload's bytes over theirs, which is near 1."""
        kernels = [module.kernel(spec) for module, spec in self._bare]
        own, bare = (contents.moved_bytes(kernel.layout) for kernel in (self._default.kernel, kernels[0]))
        [(height, width)], items = self._shapes["large"], CACHE_LINE // ITEMSIZE[kernels[0].layout.spec.dtype]
        bare_width = items * max(1, round(width * own / bare / items))
        work = self._prepared(kernels[0], _signature(*self._bare[0]), [(height, bare_width)])
        seconds = self._turns([(kernel, work) for kernel in kernels], TRIAL_TURNS)
        best = np.median(seconds / np.median(seconds, axis=0), axis=1).argmin()
        return kernels[best], work, width * own / (bare_width * bare)

    def _share(self, kernel: LoadedKernel) -> float:
        bare, work, scale = self._bare_loop
        least, own = self._turns([(bare, work), (kernel, self._work[0])], SHARE_TURNS)
        return _rounded(scale * np.median(least / own))

    def share(self, module: Module) -> float:
        """A candidate's speed on the large workload, over that of a bare loop over as many bytes."""
        return self._share(module.kernel(self._spec))

    def retime(self, finalists: Sequence[Module]) -> dict[str, Any]:
        """The winner: its knobs, how it fares against the default in fresh timings, and its standing."""
        if not (right := [x for x in map(self._candidate, finalists) if self._is_right(x)]):
            raise BuildError(f"no finalist for {self._spec.name} gives the unscheduled kernel's results")
        [best] = self._leaders([*right, self._default], 1, TRIAL_TURNS)
        settings = best.settings(self._run_time) if self._run_time else []
        leaders = self._leaders(settings, 3, FEW_TURNS) if settings else []
        last = {x.kernel.knobs: x for x in (best, *filter(self._is_right, leaders))}.values()
        challengers = [x for x in last if x.knobs != self._default.knobs] or right
        [winner] = self._leaders(challengers, 1, TRIAL_TURNS)
        outcome = verdict(*self._duel(winner))
        return {
            "knobs": winner.knobs,
            **outcome,
            **self._standing(winner if outcome["kept"] else self._default),
        }

    def report(self, module: Module) -> dict[str, Any]:
        """As `retime`, of one schedule as it is."""
        candidate = self._candidate(module)
        seconds = self._race([self._default.kernel, candidate.kernel], FINAL_TURNS)
        return verdict(*seconds) | self._standing(candidate)

    def _duel(self, challenger: _Candidate) -> np.ndarray:
        """One that loses most of its first turns will not be kept, and is spared the rest."""
        kernels, first = [self._default.kernel, challenger.kernel], math.ceil(FINAL_TURNS / 3)
        seconds = self._race(kernels, first)
        if _cost(seconds[1], seconds[0]) > 1 and not verdict(*seconds)["kept"]:
            return seconds
        return np.concatenate([seconds, self._race(kernels, FINAL_TURNS - first)], axis=2)

    def _standing(self, chosen: _Candidate) -> dict[str, float]:
        own, unscheduled = self._race([chosen.kernel, self._unscheduled], FEW_TURNS)
        share = {"share": self._share(chosen.kernel)} if self._bare else {}
        return {"over_unscheduled": _rounded(_cost(unscheduled, own)), **share}


def _cost(own: np.ndarray, usual: np.ndarray) -> float:
    """From seconds by workload and turn. They are compared turn by turn: a machine's speed drifts."""
    return _blend(np.median(own / usual, axis=1))


def _blend(ratios: np.ndarray) -> Any:
    """The weighted geometric mean over the workloads, which are the first axis."""
    return np.exp(np.average(np.log(ratios), axis=0, weights=list(SHARES.values())))


def _rounded(number: float) -> float:
    return float(f"{number:.4g}")


def _by_workload(seconds: np.ndarray) -> dict[str, float]:
    return dict(zip(SHARES, map(_rounded, np.median(seconds, axis=1)), strict=True))


def verdict(default: np.ndarray, candidate: np.ndarray) -> dict[str, Any]:
    """From seconds by workload and turn. By chance, a kernel wins two thirds of 49 turns one time in 100."""
    speedups = _blend(default / candidate)
    low, middle, high = np.percentile(speedups, [25, 50, 75], method="nearest")
    large = np.median(default[0] / candidate[0])
    return {
        # Large models spend their time on the large workload, so no gain elsewhere may cost them much.
        "kept": bool(np.mean(speedups > 1) >= 2 / 3 and middle > 1.01 and large > 0.98),
        "speedup": _rounded(middle),
        "quartiles": [_rounded(low), _rounded(high)],
        "seconds": _by_workload(candidate),
        "default_seconds": _by_workload(default),
    }


def fastest(results: Sequence[dict[str, Any]]) -> list[int]:
    """The places of the few results that are worth re-timing."""
    timed = [place for place, result in enumerate(results) if "cost" in result]
    return sorted(timed, key=lambda place: results[place]["cost"])[:4]


def time_round(
    folder: Path, output: Path | None = None, threads: int | None = None, progress: Progress = lambda *_: None
) -> Path:
    """Time a round that `tvmopt tune --export` wrote, and return the file to import.

    Its modules are the default, the unscheduled build, and then a candidate for each kernel. The first
    few also hold the bare loops.
    """
    bundle = Bundle(folder)
    modules = contents.modules(bundle)
    if not (specs := [spec for spec, x in modules[0].schedules.items() if x["source"].startswith(ROUND)]):
        raise FormatError(f"{bundle.folder} is not a tuning round; make one with tvmopt tune --export")
    station, path = Station(modules[0].requires, threads), output or bundle.folder / TIMES
    path = path / TIMES if path.is_dir() else path
    with replacing(path) as temporary, temporary.open("w") as file:  # so that a bad path wastes no timing
        kernels = {spec.name: _timed(station, spec, modules, progress) for spec in specs}
        header = {"kind": TIMES_KIND, "format": TIMES_FORMAT, "target": modules[0].target}
        print(json.dumps({**header, "hardware": station.hardware, "kernels": kernels}), file=file)
    return path


def _timed(station: Station, spec: Spec, modules: Sequence[Module], progress: Progress) -> dict[str, Any]:
    default, unscheduled, *candidates = (module for module in modules if spec in module.layouts)
    knobs = [module.schedules[spec]["knobs"] for module in candidates]
    progress(spec.name, 0, len(candidates))
    rig = Rig(station, spec, default, unscheduled, *modules)
    trials = [{"knobs": k, **result} for k, result in zip(knobs, rig.measure(candidates), strict=True)]
    if not (finalists := fastest(trials)):
        raise BuildError(f"no candidate for {spec.name} was measured: {WRONG}")
    winner = rig.retime([candidates[place] for place in finalists])
    progress(spec.name, len(candidates), len(candidates))
    return {
        "digest": default.schedules[spec]["source"].removeprefix(ROUND),
        "trials": trials,
        "winner": winner,
    }
