"""Keeps the scalars that a joint rule's tensors share the same in all of them. Each has its own copy."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..abi.job import Clock
from ..state.parameter import Parameter

Scalars = dict[str, float]
# Takes this process's scalars, or none if it does not know them, and gives those of a process that does.
Exchange = Callable[[Scalars], Scalars]


def after_step(
    parameters: Sequence[Parameter], grads: Sequence[Any], exchange: Exchange | None = None
) -> Scalars:
    """Those that had no gradient catch up. Gives the scalars, if it had to read them."""
    resting = [parameter for parameter, grad in zip(parameters, grads, strict=True) if grad is None]
    if not resting and not exchange:
        return {}  # a read would wait for a GPU
    known = _of_first(x for x, grad in zip(parameters, grads, strict=True) if grad is not None)
    known = exchange(known) if exchange else known
    _give(known, resting)
    return known


def welcome(parameters: Sequence[Parameter]) -> None:
    """Those that are new catch up."""
    _give(current(parameters), (x for x in parameters if not _has_stepped(x)))


def before_step(parameters: Sequence[Parameter], exchange: Exchange) -> None:
    """A process whose parameters are all new catches up."""
    own = current(parameters)
    known = exchange(own)
    if not own:
        _give(known, parameters)


def current(parameters: Sequence[Parameter]) -> Scalars:
    return _of_first(filter(_has_stepped, parameters))


def _has_stepped(parameter: Parameter) -> bool:
    return bool(parameter.read_clock()[Clock.STEP])


def _of_first(parameters: Iterable[Parameter]) -> Scalars:
    for parameter in parameters:
        layout, clock = parameter.first_layout, parameter.read_clock()
        return {name: float(clock[layout.scalar_word(name)]) for name in layout.shared}
    return {}


def _give(scalars: Scalars, targets: Iterable[Parameter]) -> None:
    for target in targets if scalars else ():
        clock = target.read_clock()
        for name in scalars.keys() & target.first_layout.shared:
            clock[target.first_layout.scalar_word(name)] = scalars[name]
        target.device.write(target.clock, clock)
