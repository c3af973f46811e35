"""A rule's compute definition under stock MetaSchedule: what TVM gives without this package's emitter.

The schedule rules, postprocessors, mutators, evolutionary search and XGBoost model are TVM's own for LLVM.
Candidates are built and timed in this process, since each stock worker first spends a minute on imports.
"""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.analysis import estimate_tir_flops

import tvmopt.te
from tvmopt.compiler import targets
from tvmopt.compiler.targets.store import cache_folder
from tvmopt.tuning.search import tune_context

TRIALS = 64
_ROUND = 16  # the model ranks candidates from the second round on, where stock waits for 100 trials
_POPULATION = 128  # a quarter of stock, whose search alone would take minutes
_TIMED = 0.1  # seconds for each candidate
_MOST_WORK = 100  # times the definition's operations


def _target(threads: int) -> Any:
    return tvm.target.Target({**targets.host().config, "num-cores": threads})


def use_threads(count: int) -> None:
    """TVM's pool takes half the CPUs, pins the caller to one, and spins for long enough to slow the next."""
    os.environ.update(TVM_NUM_THREADS=str(count), TVM_BIND_THREADS="0", TVM_THREAD_POOL_SPIN_COUNT="10000")
    tvm.get_global_func("runtime.config_threadpool")(1, count)
    if tvm.runtime.num_threads() != count:
        raise RuntimeError(f"TVM's pool already has {tvm.runtime.num_threads()} threads, expected {count}")


@derived_object
class _Builder(ms.builder.PyBuilder):
    def __init__(self, built: list[Any], definition: Any) -> None:
        self._built, self._most = built, _MOST_WORK * estimate_tir_flops(definition)

    def build(self, inputs: Sequence[Any]) -> list[Any]:
        self._built.clear()
        return [self._build(x) for x in inputs]

    def _build(self, candidate: Any) -> Any:
        # Some candidates repeat a whole sum for each element. Stock times them out, which needs a worker.
        if estimate_tir_flops(candidate.mod) > self._most:
            return ms.builder.BuilderResult(None, f"over {_MOST_WORK} times the definition's operations")
        self._built.append(tvm.compile(candidate.mod, candidate.target).jit()["main"])
        return ms.builder.BuilderResult(str(len(self._built) - 1), None)


@derived_object
class _Timed(ms.runner.PyRunnerFuture):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def done(self) -> bool:
        return True

    def result(self) -> Any:
        return ms.runner.RunnerResult([self._seconds], None)


@derived_object
class _Runner(ms.runner.PyRunner):
    def __init__(self, built: list[Any], arguments: Sequence[Any]) -> None:
        self._built, self._arguments = built, arguments

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        return [_Timed(self._seconds(self._built[int(x.artifact_path)])) for x in inputs]

    def _seconds(self, function: Any) -> float:
        marks = [perf_counter()]
        while len(marks) < 3 or (marks[-1] - marks[0] < _TIMED and len(marks) < 100):
            function(*self._arguments)
            marks.append(perf_counter())
        return float(np.diff(marks).min())


def tune(func: Any, threads: int, trials: int = TRIALS, population: int = _POPULATION) -> tuple[Any, int]:
    """The best schedule, and how many were measured: fewer than `trials` if some were refused or none left.

    The records are kept in tvmopt's cache, so the same request is tuned once.
    """
    use_threads(threads)
    mod, target = tvm.IRModule({"main": func}), _target(threads)
    request = repr((func.script(), str(target), trials, population, tvm.__version__))
    folder = cache_folder() / "metaschedule" / hashlib.sha256(request.encode()).hexdigest()[:32]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        unfinished = tempfile.mkdtemp(dir=folder.parent)
        _search(mod, target, trials, population, unfinished)
        os.rename(unfinished, folder)
    database = ms.database.JSONDatabase(work_dir=str(folder))
    measured = database.get_top_k(database.commit_workload(mod), trials)  # leaves out the refused ones
    return database.query_schedule(mod, target, "main"), len(measured)


def _search(mod: Any, target: Any, trials: int, population: int, folder: str) -> None:
    # Named, because the set for AVX-512 adds only a rule for int8 products, which needs that slow import.
    space = ms.space_generator.PostOrderApply(sch_rules="llvm", postprocs="llvm", mutator_probs="llvm")
    strategy = ms.search_strategy.EvolutionarySearch(
        population_size=population, init_min_unmeasured=min(population, 50)
    )
    # A half is a fair value for every array and hyperparameter, and makes no slow subnormal number.
    types = [ms.arg_info.TensorInfo.as_json(info) for info in ms.arg_info.ArgInfo.from_prim_func(mod["main"])]
    arguments = [tvm.runtime.tensor(np.full(shape, 0.5, dtype)) for _, dtype, shape in types]
    built: list[Any] = []
    ms.tune_tasks(
        tasks=[tune_context(mod, target, space, strategy, seed=1)],
        task_weights=[1.0],
        work_dir=folder,
        max_trials_global=trials,
        num_trials_per_iter=min(trials, _ROUND),
        builder=_Builder(built, mod),
        runner=_Runner(built, arguments),
        cost_model=ms.cost_model.XGBModel(num_warmup_samples=_ROUND, num_tuning_cores=1),
        measure_callbacks=[ms.measure_callback.AddToDatabase(), ms.measure_callback.UpdateCostModel()],
    )


class Optimizer:
    """Steps a copy of one float32 array. A definition is not in place, so two sets of arrays alternate."""

    def __init__(
        self,
        rule: str,
        weight: np.ndarray,
        grad: np.ndarray,
        threads: int,
        trials: int = TRIALS,
        **options: Any,
    ) -> None:
        func = tvmopt.te.prim_func(rule, weight.shape, **tvmopt.te.switches(rule, **options))
        self.schedule, self.measured = tune(func, threads, trials)
        self._function = tvm.compile(self.schedule.mod, _target(threads)).jit()["main"]
        start = [weight, *tvmopt.te.initial_states(rule, weight.shape, **options).values()]
        self._now, self._next = ([tvm.runtime.tensor(array) for array in start] for _ in range(2))
        self._grad, self._hyper = map(tvm.runtime.tensor, (grad, tvmopt.te.hyper(rule, **options)))
        self._step = tvm.runtime.tensor(np.zeros(1))
        self._count = np.from_dlpack(self._step)

    def step(self) -> None:
        self._count += 1
        self._function(self._now[0], self._grad, *self._now[1:], self._hyper, self._step, *self._next)
        self._now, self._next = self._next, self._now

    @property
    def weight(self) -> np.ndarray:
        return self._now[0].numpy()
