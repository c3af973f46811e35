"""Keeps the scalars that a joint rule's tensors share the same in all of them. Each has its own copy."""

from collections.abc import Sequence
from typing import Any

from ..abi.job import Clock
from ..state.parameter import Parameter


def after_step(parameters: Sequence[Parameter], grads: Sequence[Any]) -> None:
    """Those that had no gradient catch up."""
    resting = [parameter for parameter, grad in zip(parameters, grads, strict=True) if grad is None]
    if 0 < len(resting) < len(parameters):
        _copy(next(x for x, grad in zip(parameters, grads, strict=True) if grad is not None), resting)


def welcome(parameters: Sequence[Parameter]) -> None:
    """Those that are new catch up."""
    steps = [parameter.read_clock()[Clock.STEP] for parameter in parameters]
    if any(steps):
        new = [parameter for parameter, step in zip(parameters, steps, strict=True) if not step]
        _copy(parameters[steps.index(max(steps))], new)


def _copy(source: Parameter, targets: Sequence[Parameter]) -> None:
    layout, values = source.first_layout, source.read_clock()
    for target in targets:
        clock = target.read_clock()
        for name in set(layout.shared) & set(target.first_layout.shared):
            clock[target.first_layout.scalar_word(name)] = values[layout.scalar_word(name)]
        target.device.write(target.clock, clock)
