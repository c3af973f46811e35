"""Optimizers under a schedule and target of the test's choosing."""

import dataclasses

import tvmopt
from tvmopt.builder import bundle
from tvmopt.builder.logs import Schedule
from tvmopt.compiler import targets
from tvmopt.compiler.front.kernel import describe
from tvmopt.rules import registry
from tvmopt.schedules import cpu


def scheduled(folder, specs, target=None, **knobs):
    target = target or targets.host()
    schedule = Schedule(dataclasses.replace(cpu.default(target.lanes), **knobs), "test")
    bundle.write([(target, [(describe(registry.find(spec.rule), spec), schedule) for spec in specs])], folder)
    return tvmopt.load(folder)
