"""What a rule takes: its hyperparameters, their domains and its switches. Bundles store this."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ..errors import InvalidTypeError, InvalidValueError


@dataclass(frozen=True)
class Hyper:
    """A run-time hyperparameter. A bool default makes it a flag, and a tuple default a tuple.

    `low` and `high` are inclusive bounds; `above` and `below` are exclusive. An `optional` one, or any part
    of it, may be None, which the rule sees as NaN.
    With `switch`, its being "nonzero" or "given" selects another kernel, and the
    rule sees None for one that is not given. With `skips`, a zero, infinite or NaN value skips the step.
    A `whole` one is an integer. One with `choices` takes one of those names, and the rule sees its place
    among them; None stands for the first. A `shared` one must be the same for all parameters.
    """

    default: float | bool | str | tuple[float | None, ...] | None
    _: KW_ONLY
    low: float | None = None
    above: float | None = None
    high: float | None = None
    below: float | None = None
    optional: bool = False
    switch: Literal["nonzero", "given"] | None = None
    skips: bool = False
    whole: bool = False
    choices: tuple[str, ...] = ()
    shared: bool = False

    @property
    def size(self) -> int:
        return len(self.default) if isinstance(self.default, tuple) else 1

    @property
    def domain(self) -> str:
        if isinstance(self.default, bool):
            return "True or False"
        if self.choices:
            return " or ".join(map(repr, self.choices))
        bounds = {">=": self.low, ">": self.above, "<=": self.high, "<": self.below}
        limits = " and ".join(f"{sign} {bound:g}" for sign, bound in bounds.items() if bound is not None)
        kind = (
            f"{self.size} numbers" if isinstance(self.default, tuple) else f"a {'whole ' * self.whole}number"
        )
        return f"{kind} {limits}".strip() + (" or None" if self.optional else "")

    def parse(self, name: str, value: Any) -> list[float]:
        """The numbers that the kernel gets for `value`."""
        if isinstance(self.default, bool):
            return [float(parse_flag(name, value))]
        if self.choices:
            word = (
                self.choices[0]
                if value is None
                else value.strip().lower()
                if isinstance(value, str)
                else None
            )
            if word not in self.choices:
                raise InvalidValueError(f"{name} is {value!r}, expected {self.domain}")
            return [float(self.choices.index(word))]
        if value is None and self.optional:
            return [math.nan] * self.size
        if not isinstance(self.default, tuple):
            return [self._number(name, value, value)]
        several = isinstance(value, Sequence) or len(getattr(value, "shape", ())) == 1
        if not several or isinstance(value, str | bytes):
            raise InvalidTypeError(f"{name} is {value!r}, expected {self.domain}")
        if len(value) != self.size:
            raise InvalidValueError(f"{name} is {value!r}, expected {self.domain}")
        return [self._number(name, part, value) for part in value]

    def _number(self, name: str, value: Any, whole: Any) -> float:
        if value is None and self.optional:
            return math.nan
        number = value if type(value) is float else parse_number(name, value)
        if self.skips:
            return number
        if not math.isfinite(number) and not (self.optional and number == math.inf and not self.switch):
            raise InvalidValueError(f"{name} is {whole!r}, expected {self.domain}, and finite")
        if (
            (self.low is not None and number < self.low)
            or (self.above is not None and number <= self.above)
            or (self.high is not None and number > self.high)
            or (self.below is not None and number >= self.below)
            or (self.whole and number % 1)
        ):
            raise InvalidValueError(f"{name} is {whole!r}, expected {self.domain}")
        return number


@dataclass(frozen=True)
class Switch:
    """A structural choice, fixed when an optimizer is created. The rule sees a Python bool.

    While it is on, the hyperparameters in `needs` must be nonzero and those in `excludes` zero. `needs` may
    name other switches too. The hyperparameters that it `replaces` are None while it is on, and only then.
    """

    default: bool = False
    _: KW_ONLY
    needs: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()
    replaces: tuple[str, ...] = ()


@dataclass(frozen=True)
class Rank:
    """A switch that is on for the tensors with at least this many dimensions. Nobody passes it."""

    at_least: int


def parse_flag(name: str, value: Any) -> bool:
    if isinstance(value, numbers.Integral | np.bool_) and value in (0, 1):
        return bool(value)
    raise InvalidTypeError(f"{name} is {value!r}, expected True or False")


def parse_number(name: str, value: Any) -> float:
    """A real number, or the element of a one-element array or tensor."""
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "item"):
            value = np.from_dlpack(value)
        if hasattr(value, "shape") and hasattr(value, "item"):
            if math.prod(value.shape) != 1:
                raise InvalidValueError(f"{name} has shape {tuple(value.shape)}, expected one element")
            value = value.item()
    except (BufferError, RuntimeError) as error:
        raise InvalidValueError(f"{name} can't be read: {error}") from error
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{name} is {value!r}, expected a number")
    try:
        return float(value)
    except OverflowError:
        raise InvalidValueError(f"{name} is too large for a float") from None


@dataclass(frozen=True)
class Signature:
    name: str
    summary: str
    options: Mapping[str, Hyper | Switch]  # in the order of torch's positional arguments
    aliases: tuple[str, ...] = ()
    duplicates: str = "sum"
    ranks: Mapping[str, int] = field(default_factory=dict)  # see Rank
    keepdims: bool = False  # whether a state for each row or column has the weight's rank
    joint: bool = False  # whether its tensors share sums or scalars, and so must step together
    swaps: bool = False  # whether it has other weights for evaluation

    @cached_property
    def hypers(self) -> dict[str, Hyper]:
        return {name: option for name, option in self.options.items() if isinstance(option, Hyper)}

    @cached_property
    def switches(self) -> dict[str, Switch]:
        return {name: option for name, option in self.options.items() if isinstance(option, Switch)}

    @cached_property
    def structural(self) -> list[str]:
        """Everything that selects a kernel."""
        chosen = [name for name in self.options if name in self.switches or self.hypers[name].switch]
        return [*chosen, *self.ranks]

    def ranked(self, rank: int) -> frozenset[str]:
        """The switches that a tensor of this rank turns on."""
        return frozenset(name for name, least in self.ranks.items() if rank >= least)

    @cached_property
    def columns(self) -> dict[str, int]:
        """Where each hyperparameter starts in the row of float64 values that a kernel reads."""
        columns, width = {}, 0
        for name, hyper in self.hypers.items():
            columns[name] = width
            width += hyper.size
        return columns

    @cached_property
    def width(self) -> int:
        return sum(hyper.size for hyper in self.hypers.values())

    def to_json(self) -> dict[str, Any]:
        options = [
            {"name": name, "kind": type(option).__name__, **dataclasses.asdict(option)}
            for name, option in self.options.items()
        ]
        return {
            **{each.name: getattr(self, each.name) for each in dataclasses.fields(self)},
            "options": options,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Signature":
        options = {}
        for entry in data["options"]:
            fields = tupled(entry)
            name, kind = fields.pop("name"), fields.pop("kind")
            options[name] = {"Hyper": Hyper, "Switch": Switch}[kind](**fields)
        return cls(**{**tupled(data), "options": options})


def tupled(record: Mapping[str, Any]) -> dict[str, Any]:
    """A JSON record with its lists back as tuples."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in record.items()}
