"""Tunes the tile of matrix products with MetaSchedule's own rules, mutators, features and XGBoost model."""

import ctypes
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.cost_model.xgb_model import XGBConfig

from ..builder.logs import tile_log_path, tile_trace
from ..builder.tile_log import TileLog
from ..compiler.cpu.lowering import generate, save
from ..compiler.ir.emit import Code, Lowering
from ..compiler.products import tile
from ..compiler.targets import Target
from ..compiler.targets.toolchain import Toolchain
from ..runtime.abi.formats import FORMATS, ITEMSIZE
from ..runtime.abi.matrices import TILE
from ..runtime.devices.host import HOST, bytes_of
from ..runtime.errors import BuildError, DeviceError
from ..runtime.files import scratch_folder
from ..runtime.tools.rounds import WRONG, Progress, Station
from ..schedules import products
from .search import FAILED, tune_context

ROUND_SIZE = 8
GROUP = 3  # blocks to a side of what is timed, so that they come from the second-level cache as in a step
FLOPS = 2 * GROUP**2 * TILE**3
_SAMPLE_SECONDS, _TRIAL_TURNS, _FINAL_TURNS = 5e-4, 9, 99
_FINALISTS = 4
_PATIENCE = 10  # rounds with nothing new
_FORMS = [False], [False, True]  # whether the left side is transposed: for a trial, and for a finalist

Trial = dict[str, Any]
Run = Callable[[int], None]  # multiplies the group that many times


class TileSearch:
    """Proposes schedules of the tile, a round at a time. Without `guided` they are random."""

    def __init__(self, target: Target, dtype: str, seed: int, guided: bool = True) -> None:
        self._dtype, self._lanes = dtype, tile.lanes_of(target, dtype)
        module, self._database = tile.definition(dtype, False), ms.database.MemoryDatabase()
        self._workload = self._database.commit_workload(module)
        self._model = guided and ms.cost_model.XGBModel(
            config=XGBConfig(nthread=1, seed=seed), num_warmup_samples=ROUND_SIZE, adaptive_training=False
        )
        strategy = (
            ms.search_strategy.EvolutionarySearch(
                population_size=64, init_min_unmeasured=32, genetic_num_iters=2, eps_greedy=0.125
            )
            if guided
            else ms.search_strategy.ReplayTrace()
        )
        machine = self._machine = tvm.target.Target({**target.config, "num-cores": 1})
        self._context = tune_context(module, machine, products.space(self._lanes), strategy, seed + 1)
        sketches = products.sketches(self._context.generate_design_space())
        self._context.pre_tuning(1 << 30, ROUND_SIZE, sketches, self._database, self._model or None)

    def propose(self) -> list[str]:
        """Traces, as JSON."""
        # On its own thread: Ctrl-C inside a callback would come out of TVM as an internal error.
        with ThreadPoolExecutor(1) as pool:
            candidates = pool.submit(self._context.generate_measure_candidates).result() or []
        return [tile.trace_of(each.sch) for each in candidates]

    def code(self, trace: str) -> int:
        """The same for traces that unroll to the same code, which are worth one trial between them."""
        schedule = tile.scheduled(self._dtype, False, trace, self._lanes)
        return tvm_ffi.structural_hash(tile.in_place(schedule.mod, self._machine))

    def learn(self, trials: Sequence[Trial]) -> None:
        schedules = [tile.scheduled(self._dtype, False, json.dumps(x["trace"]), self._lanes) for x in trials]
        seconds = [[FLOPS / 1e9 / x["gflops"] if "gflops" in x else FAILED] for x in trials]
        for schedule, cost in zip(schedules, seconds, strict=True):
            self._database.commit_tuning_record(
                ms.database.TuningRecord(schedule.trace, self._workload, cost)
            )
        if self._model and trials:
            candidates = [ms.MeasureCandidate(schedule, []) for schedule in schedules]
            self._model.update(self._context, candidates, [ms.runner.RunnerResult(x, None) for x in seconds])


class TileRig:
    """Builds tiles for this machine, checks their bits and times them on one thread."""

    def __init__(self, target: Target, dtype: str) -> None:
        try:
            self.hardware = Station(target.requires, 1).hardware
        except DeviceError as error:
            raise DeviceError(f"cannot tune matrix products for {target.name}: {error}") from None
        self._target, self._dtype, self._lanes = target, dtype, tile.lanes_of(target, dtype)
        random, block = np.random.default_rng(0), (TILE, TILE)
        self.left, self.right, self.result = (
            bytes_of(HOST.allocate(math.prod(shape) * ITEMSIZE[dtype])).view(dtype).reshape(shape)
            for shape in [(GROUP, 1, *block), (1, GROUP, *block), (GROUP, GROUP, *block)]
        )
        for operand in (self.left, self.right):
            operand[...] = random.standard_normal(operand.shape)
        plain = [self._built([tile.definition(dtype, form) for form in forms]) for forms in _FORMS]
        self.unscheduled, self._expected = plain[-1], [*map(self._results, plain)]

    def build(self, trace: Any, both: bool = True) -> Run:
        """The untuned tile for None. The tile's two forms run alike, so one is enough for a trial."""
        text = None if trace is None else json.dumps(trace)
        run = self._built([tile.scheduled(self._dtype, form, text, self._lanes).mod for form in _FORMS[both]])
        if self._results(run) != self._expected[both]:
            raise BuildError(WRONG)
        return run

    def _built(self, forms: Sequence[Any]) -> Run:
        """The forms take turns by the group's rows."""
        machine, size = tvm.target.Target(self._target.config), self.left[0].nbytes
        parts = {f"tile{place}": tile.in_place(form, machine) for place, form in enumerate(forms)}
        code = Code(Lowering())
        left, right, result, count = code.parameters("left", "right", "result", "count")
        with code.loop(0, count), code.loop(0, GROUP) as i, code.loop(0, GROUP) as j:
            blocks = left + i * size, right + j * size, result + (i * GROUP + j) * size
            for form, name in enumerate(parts):
                with code.when((i & len(forms) - 1).equals(form)):
                    code.add(tirx.Evaluate(tirx.call_extern("void", name, *(x.expr for x in blocks))))
        parts["run"] = code.function()
        named = {
            name: part.with_attr({"global_symbol": name, "target": machine}) for name, part in parts.items()
        }
        with scratch_folder() as folder:
            save(generate(tvm.IRModule(named), machine), folder / "tile.o")
            Toolchain.find(self._target).shared_library([folder / "tile.o"], [], folder / "tile.so")
            function = ctypes.CDLL(str(folder / "tile.so")).run
        function.argtypes, function.restype = [ctypes.c_int64] * 4, None
        addresses = [array.ctypes.data for array in (self.left, self.right, self.result)]
        return lambda count: function(*addresses, count)

    def _results(self, run: Run) -> bytes:
        self.result[...] = 0
        run(2)
        return self.result.tobytes()

    def speeds(self, runs: Sequence[Run], turns: int = _TRIAL_TURNS) -> list[float]:
        """GFLOP/s, from each one's fastest turn: nothing but a disturbance makes the same code slower."""

        def seconds(run: Run, count: int) -> float:
            start = time.perf_counter()
            run(count)
            return (time.perf_counter() - start) / count

        counts = [math.ceil(_SAMPLE_SECONDS / min(seconds(run, 1), seconds(run, 1))) for run in runs]
        timings = [list(map(seconds, runs, counts)) for _ in range(turns)]
        return [float(f"{FLOPS / 1e9 / fastest:.4g}") for fastest in np.min(timings, axis=0)]

    def measure(self, traces: Sequence[Any]) -> list[Trial]:
        trials, runs = [{"trace": trace} for trace in traces], {}
        for place, trace in enumerate(traces):
            try:
                runs[place] = self.build(trace, both=False)
            except BuildError as error:
                trials[place]["error"] = str(error)
        for place, speed in zip(runs, self.speeds(list(runs.values())), strict=True):
            trials[place]["gflops"] = speed
        return trials


def rounds(search: TileSearch, rig: TileRig, earlier: Sequence[Trial], total: int) -> Iterator[list[Trial]]:
    """New trials, until there are `total` or the search offers nothing new."""
    seen, newest = {search.code(json.dumps(trial["trace"])) for trial in earlier}, list(earlier)
    left, fruitless = total - len(earlier), 0
    while left > 0 and fruitless < _PATIENCE:
        search.learn(newest)
        by_code = {search.code(text): text for text in search.propose()}
        fresh = [code for code in by_code if code not in seen][:left]
        left, fruitless = left - len(fresh), 0 if fresh else fruitless + 1
        seen.update(fresh)
        yield (newest := rig.measure([json.loads(by_code[code]) for code in fresh]))


def leaders(trials: Sequence[Trial]) -> list[Any]:
    timed = sorted((trial for trial in trials if "gflops" in trial), key=lambda trial: -trial["gflops"])
    return [trial["trace"] for trial in timed[:_FINALISTS]]


def tune(target: Target, dtype: str, folder: Path, trials: int, progress: Progress) -> dict[str, Any]:
    """Bring the tile's log to `trials`, and return a summary like a kernel's."""
    rig, path = TileRig(target, dtype), tile_log_path(folder, target, dtype)
    name, log = f"products_{FORMATS[dtype].short}", TileLog(target.name, dtype, rig.hardware)
    if path.is_file() and (old := TileLog.read(path)).hardware == log.hardware:
        log = old
    resumed, in_use = len(log.trials), tile_trace(target, dtype, folder if folder.is_dir() else None)[0]
    progress(name, resumed, max(resumed, trials))
    for new in (
        rounds(TileSearch(target, dtype, resumed), rig, log.trials, trials) if resumed < trials else ()
    ):
        log.trials, log.settled = log.trials + new, False
        if leaders(log.trials):  # failures alone must not replace a log, or look like one
            log.write(path)
        progress(name, len(log.trials), trials)
    if not (finalists := leaders(log.trials)):
        raise BuildError(f"no candidate for {name} was measured; the last: {log.trials[-1]['error']}")
    if not (log.settled and log.winner):
        # Only a candidate that beats what builds took before replaces it.
        log.winner, log.settled = _verdict(rig, finalists + ([json.loads(in_use)] if in_use else [])), True
        log.write(path)
    return {
        "kernel": name,
        "target": target.name,
        "trials": len(log.trials),
        "resumed": resumed,
        "failed": sum("error" in trial for trial in log.trials),
        "knobs": products.decisions(log.winner["trace"]) if log.winner["kept"] else {},
        **{key: log.winner.get(key) for key in ("kept", "speedup", "over_unscheduled", "gflops")},
        "share": None,
        "stopped": None,
        "log": str(path),
    }


def _verdict(rig: TileRig, finalists: Sequence[Any]) -> dict[str, Any]:
    """From fresh timings: the best of many trials owes some of its lead to luck."""
    runs = [rig.build(trace) for trace in finalists]
    best = int(np.argmax(rig.speeds(runs, _FINAL_TURNS)))
    tuned, default = rig.speeds([runs[best], rig.build(None)], _FINAL_TURNS)
    [unscheduled] = rig.speeds([rig.unscheduled])
    return {
        "trace": finalists[best],
        "kept": tuned > 1.01 * default,
        "speedup": round(tuned / default, 3),
        "over_unscheduled": round(max(tuned, default) / unscheduled, 1),
        "gflops": {"unscheduled": unscheduled, "default": default, "tuned": tuned},
    }
