"""Proposes candidates with MetaSchedule's evolutionary search, ranked by its XGBoost cost model.

Kernels are emitted already scheduled, so the module that MetaSchedule transforms is one empty block, and a
trace samples each knob and notes it there. The search keeps nothing between rounds: the trials are its state.
"""

import itertools
import logging
import math
import random
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api
from tvm.s_tir.meta_schedule.cost_model.xgb_model import XGBConfig
from tvm.s_tir.meta_schedule.logging import get_logging_func

from ..builder.space import Space

WARM_UP = 8  # measured trials that the model needs; until then candidates are random
_EXPLORED = 8  # one candidate in this many stays random, lest the model never learn of what it dislikes
_POPULATION = 96
_FAILED = 1e10  # MetaSchedule's cost for a trial that failed
# Costs differ by a few percent, which the default `gamma` would refuse to split on.
_TREES = XGBConfig(max_depth=3, gamma=1e-5, eta=0.2, nthread=1)

Trials = Sequence[Mapping[str, Any]]


def tune_context(module: Any, target: Any, generator: Any, strategy: Any, seed: int) -> Any:
    """Not TuneContext(...), which spends most of a minute importing tensor intrinsics that go unused."""
    log = get_logging_func(logging.getLogger(ms.__name__))
    context = _ffi_api.TuneContext(module, target, generator, strategy, "main", 1, seed, log)
    _ffi_api.TuneContextInitialize(context)
    return context


def _samples(trace: Any) -> list[Any]:
    return [inst for inst in trace.insts if inst.kind.name == "SampleCategorical"]


def _noted(schedule: Any) -> dict[str, int]:
    notes = schedule.mod["main"].body.block.annotations
    return {str(name): int(value) for name, value in notes.items()}


@derived_object
class _KnobFeatures(ms.feature_extractor.PyFeatureExtractor):
    """The logarithm of each knob and of each product of two. The stock features can't see the knobs."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def extract_from(self, context: Any, candidates: Sequence[Any]) -> list[Any]:
        features = []
        for candidate in candidates:
            knobs = _noted(candidate.sch)
            sizes = [math.log2(max(knobs[name], 0.5)) for name in self._names]
            row = sizes + [a + b for a, b in itertools.combinations(sizes, 2)]
            features.append(tvm.runtime.tensor(np.array([row], np.float32)))
        return features


@derived_object
class _ChangeOneKnob(ms.mutator.PyMutator):
    """The stock mutators know only TVM's own annotations."""

    def __init__(self, counts: Sequence[int], chance: random.Random) -> None:
        self._counts, self._chance = counts, chance

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, trace: Any, _: Any = None) -> Any:
        sample, count = self._chance.choice(list(zip(_samples(trace), self._counts, strict=True)))
        if count == 1:
            return None
        decision = (int(trace.get_decision(sample)) + self._chance.randrange(1, count)) % count
        return trace.with_decision(sample, decision, remove_postproc=True)

    def clone(self) -> Any:
        return _ChangeOneKnob(self._counts, self._chance)


class Search:
    def __init__(self, space: Space, seed: int = 0) -> None:
        self._space, self._seed = space, seed
        block = s_tir.SBlock([], [], [], "root", tirx.Evaluate(0))
        function = tirx.PrimFunc([], s_tir.SBlockRealize([], True, block))
        self._module = tvm.IRModule({"main": function.with_attr({"global_symbol": "main", "s_tir": True})})
        self._workload = ms.database.Workload(self._module)

    @property
    def workload(self) -> Any:
        return self._workload.as_json()

    def record(self, trial: Mapping[str, Any]) -> Any:
        """MetaSchedule's JSON record of a trial."""
        return self._record(trial, self._replayed(trial)).as_json()

    def propose(self, trials: Trials, count: int) -> list[Any]:
        """Knobs that no trial has tried. There are fewer than `count` only if the space runs out."""
        chosen: list[Any] = []
        if sum("cost" in trial for trial in trials) >= WARM_UP:
            # On its own thread: Ctrl-C inside a callback would come out of TVM as an internal error.
            with ThreadPoolExecutor(1) as pool:
                ranked = pool.submit(self._evolve, trials, count).result()
            chosen = ranked[: count - count // _EXPLORED]
        pending = [{"knobs": asdict(knobs)} for knobs in chosen]
        return chosen + self.sample([*trials, *pending], count - len(chosen))

    def sample(self, trials: Trials, count: int) -> list[Any]:
        """Untried knobs, at random."""
        tried = {self._space.knobs(trial["knobs"]) for trial in trials}
        chance = self._chance(trials)
        chosen: list[Any] = []
        while len(chosen) < count and len(tried) < self._space.size:
            schedule = Schedule(self._module, seed=chance.randrange(1, 1 << 30))
            knobs = self._space.knobs(_noted(self._decide(schedule)))
            if knobs not in tried:
                tried.add(knobs)
                chosen.append(knobs)
        return chosen

    def _chance(self, trials: Trials) -> random.Random:
        return random.Random(f"{self._seed} {len(trials)}")

    def _decide(self, schedule: Any, knobs: Any = None) -> Any:
        block = schedule.get_sblock("root")
        for name, values in self._space.values.items():
            decision = None if knobs is None else values.index(getattr(knobs, name))
            value = schedule.sample_categorical(values, [1.0] * len(values), decision)
            schedule.annotate(block, name, value)
        return schedule

    def _replayed(self, trial: Mapping[str, Any]) -> Any:
        """From the knobs, not the stored trace, which is tied to the space as it was."""
        return self._decide(Schedule(self._module), self._space.knobs(trial["knobs"]))

    def _record(self, trial: Mapping[str, Any], schedule: Any) -> Any:
        return ms.database.TuningRecord(schedule.trace, self._workload, [float(trial.get("cost", _FAILED))])

    def _evolve(self, trials: Trials, count: int) -> list[Any]:
        """Untried knobs, the model's favourite first."""
        context, database = self._context(self._chance(trials)), ms.database.MemoryDatabase()
        database.commit_workload(self._module)
        schedules = [self._replayed(trial) for trial in trials]
        records = [self._record(*pair) for pair in zip(trials, schedules, strict=True)]
        for record in records:
            database.commit_tuning_record(record)
        model = ms.cost_model.XGBModel(
            extractor=_KnobFeatures(list(self._space.values)),
            config=_TREES,
            num_warmup_samples=WARM_UP,
            early_stopping_rounds=3,
        )
        model.update(
            context,
            [ms.MeasureCandidate(schedule, []) for schedule in schedules],
            [ms.runner.RunnerResult(record.run_secs, None) for record in records],
        )
        asked = count + len(trials)  # the search takes tried candidates for new ones
        context.pre_tuning(asked, asked, database=database, cost_model=model)
        found = [self._space.knobs(_noted(each.sch)) for each in context.generate_measure_candidates()]
        context.post_tuning()
        tried = {self._space.knobs(trial["knobs"]) for trial in trials}
        return [knobs for knobs in found if knobs not in tried]

    def _context(self, chance: random.Random) -> Any:
        mutator = _ChangeOneKnob([len(values) for values in self._space.values.values()], chance)
        generator = ms.space_generator.ScheduleFn(
            self._decide, sch_rules=[], postprocs=[], mutator_probs={mutator: 1.0}
        )
        strategy = ms.search_strategy.EvolutionarySearch(
            population_size=_POPULATION, init_min_unmeasured=1, genetic_num_iters=3, eps_greedy=0
        )
        return tune_context(self._module, None, generator, strategy, chance.randrange(1, 1 << 30))
