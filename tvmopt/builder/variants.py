"""Expands the variants that a user asks for into kernel specs."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..compiler.front.kernel import describe
from ..rules import Rule
from ..runtime.abi.formats import DTYPES, STATES
from ..runtime.abi.signature import Signature, parse_flag, parse_number
from ..runtime.abi.spec import WEIGHTS, Spec, choice, weight_format
from ..runtime.errors import InvalidTypeError, InvalidValueError, unknown

MOST_KERNELS = 4096
MOST_SWITCHES = 12


def listed(value: Any, what: str) -> list[Any]:
    """One value or several, as a list."""
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | type)
    values = list(value) if several else [value]
    if not values:
        raise InvalidValueError(f"{what} is empty, expected at least one")
    return values


def _choices(option: str, value: Any, choices: tuple[str, ...]) -> tuple[str, ...]:
    return (
        ()
        if value is None
        else tuple(dict.fromkeys(choice(option, x, choices) for x in listed(value, option)))
    )


@dataclass(frozen=True)
class Variants:
    dtypes: tuple[str, ...]
    grad_dtypes: tuple[str, ...]  # empty for each weight's own
    weights: tuple[str, ...]  # empty for each dtype's default
    states: tuple[str, ...]
    rows: bool
    switches: Mapping[str, bool]

    @classmethod
    def parse(
        cls,
        dtypes: Any,
        grad_dtypes: Any,
        weights: Any,
        state: Any,
        rows: bool,
        switches: Mapping[str, Any] | None,
    ) -> "Variants":
        if not isinstance(switches or {}, Mapping):
            raise InvalidTypeError(f"switches is {switches!r}, expected a dict such as {{'momentum': True}}")
        return cls(
            _choices("dtype", dtypes, DTYPES) or ("float32",),
            _choices("grad_dtype", grad_dtypes, DTYPES),
            _choices("weights", weights, WEIGHTS),
            _choices("state", state, STATES) or ("float32",),
            parse_flag("rows", rows),
            {name: _is_on(name, value) for name, value in (switches or {}).items()},
        )

    def expand(self, rules: Sequence[Rule]) -> list[tuple[Rule, Spec]]:
        """Every meaningful combination. A choice that no combination can use is an error."""
        known = list(dict.fromkeys(name for rule in rules for name in rule.signature.structural))
        for name in self.switches:
            if name not in known:
                raise InvalidValueError(
                    unknown("switch", name, known) if known else f"these rules have no switch {name!r}"
                )
        formats, modes = self._formats(), ("dense", "out", "rows") if self.rows else ("dense", "out")
        wanted: dict[str, tuple[Rule, Spec]] = {}
        for rule in rules:
            for on, form, state, mode in itertools.product(
                self._switch_sets(rule.signature), formats, self.states, modes
            ):
                spec = Spec(rule.name, on, *form, state, mode)
                if mode == "rows" and not describe(rule, spec.dense).layout.takes_rows:
                    continue
                other, other_spec = wanted.setdefault(spec.name, (rule, spec))
                if other is not rule or other_spec != spec:
                    raise InvalidValueError(
                        f"the rules {other.name} and {rule.name} both have a kernel {spec.name}"
                    )
                if len(wanted) > MOST_KERNELS:
                    raise InvalidValueError(
                        f"these variants make more than {MOST_KERNELS} kernels, the limit for a bundle"
                    )
        if self.rows and not any(spec.mode == "rows" for _, spec in wanted.values()):
            describe(*next(iter(wanted.values()))).layout.check_takes_rows()
        return list(wanted.values())

    def _formats(self) -> list[tuple[str, str, str | None]]:
        formats = []
        for dtype in self.dtypes:
            grads = [grad for grad in self.grad_dtypes or (dtype,) if grad in (dtype, "float32")]
            if not grads:
                raise InvalidValueError(
                    f"{dtype} weights take {dtype} or float32 gradients, not {self.grad_dtypes[0]}"
                )
            # "split" beside other choices is meant for the bfloat16 kernels alone.
            asked: list[str | None] = [
                w for w in self.weights if w != "split" or dtype != "float16" or "bfloat16" not in self.dtypes
            ]
            roundings = dict.fromkeys(weight_format(dtype, weights) for weights in asked or [None])
            formats += [(dtype, grad, rounding) for grad in grads for rounding in roundings]
        for grad in set(self.grad_dtypes) - {grad for _, grad, _ in formats}:
            raise InvalidValueError(f"{grad} gradients need {grad} weights; add that dtype")
        if self.weights and not any(rounding for _, _, rounding in formats):
            raise InvalidValueError(
                f"weights={self.weights[0]!r} is for 16-bit weights; add the dtype bfloat16 or float16"
            )
        return formats

    def _switch_sets(self, rule: Signature) -> list[tuple[str, ...]]:
        names = sorted(rule.structural)
        if len(names) > MOST_SWITCHES:
            raise InvalidValueError(
                f"{rule.name} has {len(names)} switches, more than the limit of {MOST_SWITCHES}"
            )
        options = [[self.switches[name]] if name in self.switches else [False, True] for name in names]
        every = [tuple(itertools.compress(names, flags)) for flags in itertools.product(*options)]
        if sets := [on for on in every if not _conflict(rule, on)]:
            return sets
        raise InvalidValueError(f"{rule.name}: {_conflict(rule, every[0])}")


def _conflict(rule: Signature, on: tuple[str, ...]) -> str | None:
    """Why no optimizer can have just these switches on, if that is so."""
    for name, other in itertools.permutations(rule.ranks, 2):
        if name in on and other not in on and rule.ranks[name] >= rule.ranks[other]:
            return f"{name} needs {other}"
    for name, switch in rule.switches.items():
        if name not in on:
            continue
        for other in switch.needs:
            if other in rule.structural and other not in on:
                return f"{name} needs {other}"
        for other in switch.excludes:
            if other in on and rule.hypers[other].switch == "nonzero":
                return f"{name} needs {other}=0"
    return None


def _is_on(name: str, value: Any) -> bool:
    """A switch may be fixed by a value of its hyperparameter, as in momentum=0.9."""
    return (
        bool(value) if value is None or isinstance(value, bool | np.bool_) else parse_number(name, value) != 0
    )
