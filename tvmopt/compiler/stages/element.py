"""The element stage: load, widen, apply the rule, round and store. It knows nothing of loops."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from ...runtime.abi.job import Column
from ...runtime.abi.spec import HIDDEN, LOW, MASTER, StoredState
from ..formats import storage
from ..formats.minifloat import Coding, Minifloat
from ..formats.noise import Noise, next_key
from ..front.graph import Node
from ..ir.emit import Array, Value
from ..ir.evaluate import Evaluation
from .coefficients import Job


@dataclass
class Place:
    """`lanes` neighbouring elements, and all that the iteration knows about them."""

    index: Value  # in the state arrays
    weight_index: Value
    lanes: int
    gradient: Callable[[], Value]
    key: Value
    row_values: Mapping[Node | str, Value] = field(default_factory=dict)  # row means, per-row states by name
    scales: Mapping[str, Value] = field(default_factory=dict)  # of the 8-bit states in this block

    @cached_property
    def noise(self) -> Noise:
        return Noise(self.key, self.index, self.lanes)


class Element:
    """Make one for each job, outside the loops: it loads the addresses and coefficients."""

    def __init__(self, job: Job) -> None:
        self.code, self.trace, self.spec = job.code, job.kernel.trace, job.kernel.spec
        layout = job.kernel.layout
        self._declared = job.kernel.states
        self.states = {state.name: state for state in layout.states}
        self.blocked = {s.name: Minifloat(s.nonnegative) for s in layout.states if s.format == "8bit"}
        self.weight = job.array(Column.WEIGHT, storage.container(self.spec.dtype))
        self.gradient = job.array(Column.GRAD, storage.container(self.spec.grad_dtype))
        self.out = job.array(Column.OUT, storage.container(self.spec.grad_dtype))
        self.slots: dict[str, Array] = {
            slot.name: job.array(Column.SLOTS + place, storage.container(slot.dtype))
            for place, slot in enumerate(layout.slots)
        }
        self.element_slots = [slot.name for slot in layout.slots if slot.per == "element"]
        self._coefficients = {node: job.coefficient(node) for node in self.trace.coefficients}
        # When all inputs are this narrow, no NaN has low bits, and rounding to bfloat16 needs no guard.
        formats = {self.spec.dtype, self.spec.grad_dtype, *(state.format for state in layout.states)}
        narrow = formats <= {"bfloat16", "8bit"} and self.spec.weights not in HIDDEN
        self._tidy = narrow and self.code.tidy_nans
        self.code.evens_first = narrow

    def load_gradient(self, index: Value, lanes: int) -> Value:
        return storage.widen(self.gradient.load(index, lanes), self.spec.grad_dtype).to(
            self.spec.compute_dtype
        )

    def evaluation(self, place: Place) -> Evaluation:
        """Evaluates nodes at `place`, loading what they need. Results may be scalars."""

        def given(node: Node) -> Value | None:
            match node.op, node.key:
                case "weight", _:
                    return self._load_weight(place)
                case "gradient", _:
                    return place.gradient()
                case "state", str(name):
                    return self._load_state(self.states[name], place)
                case "row_mean", _:
                    return place.row_values[node]
            return self._coefficients.get(node)

        return Evaluation(self.code, self.spec.compute_dtype, given)

    def update(self, place: Place) -> dict[str, Value]:
        """Update all but the 8-bit states. Their new values are returned, to wait for their block's scale."""
        evaluate = self.evaluation(place)
        # Every load comes before the first store: `out` may be the gradient.
        result = evaluate(self.trace.amount if self.spec.mode == "out" else self.trace.weight).spread(
            place.lanes
        )
        new = {
            name: evaluate(node) for name, node in self.trace.states.items() if not self.states[name].per_row
        }
        if self.spec.mode == "out":
            narrowed = result if self.spec.grad_dtype == "float64" else result.to("float32")
            self.out.store(place.index, storage.nearest(narrowed, self.spec.grad_dtype))
        else:
            self._store_weight(place, result)
        for name, value in new.items():
            if name not in self.blocked:
                self.slots[name].store(place.index, self._rounded(name, place, value.spread(place.lanes)))
        return {
            name: form.rounded(new[name].to("float32").spread(place.lanes), self._random(name, place))
            for name, form in self.blocked.items()
        }

    def block_coding(self, name: str, scale_byte: Value, first: Place) -> Coding:
        """How to encode the block that starts at `first`."""
        drawn = self._random(name, replace(first, lanes=1, key=next_key(first.key ^ -1)))
        return self.blocked[name].coding(scale_byte, drawn)

    def store_blocked(self, name: str, place: Place, rounded: Value, coding: Coding) -> None:
        self.slots[name].store(place.index, self.blocked[name].encode(rounded, coding))

    def store_row_states(self, place: Place, row: Value) -> None:
        evaluate = self.evaluation(place)
        for name, state in self.states.items():
            if state.per_row:
                self.slots[name].store(row, storage.flushed(evaluate(self.trace.states[name])))

    def _random(self, name: str, place: Place) -> storage.Random | None:
        """None for a state that rounds to nearest."""
        if self._declared[name].maximum:
            return None
        return partial(place.noise.bits, list(self.states).index(name))

    def _load_weight(self, place: Place) -> Value:
        stored = self.weight.load(place.weight_index, place.lanes)
        if self.spec.weights == "split":
            return storage.join(stored, self.slots[LOW].load(place.index, place.lanes))
        if self.spec.weights == "master":
            return storage.followed(
                stored, self.slots[MASTER].load(place.index, place.lanes), self.spec.dtype
            )
        return storage.widen(stored, self.spec.dtype)

    def _store_weight(self, place: Place, value: Value) -> None:
        if self.spec.weights == "split":
            stored, low = storage.split(value)
            self.slots[LOW].store(place.index, low)
        elif self.spec.weights == "stochastic":
            stored = storage.stochastic(
                value, self.spec.dtype, partial(place.noise.bits, len(self.states)), self._tidy
            )
        else:
            stored = storage.nearest(value, self.spec.dtype, self._tidy)
        if self.spec.weights == "master":
            self.slots[MASTER].store(place.index, value)
        self.weight.store(place.weight_index, stored)

    def _load_state(self, state: StoredState, place: Place) -> Value:
        if state.per_row:
            return place.row_values[state.name]
        stored = self.slots[state.name].load(place.index, place.lanes)
        if state.name in self.blocked:
            return (
                self.blocked[state.name].decode(stored, place.scales[state.name]).to(self.spec.compute_dtype)
            )
        return storage.widen(stored, state.format).to(self.spec.compute_dtype)

    def _rounded(self, name: str, place: Place, value: Value) -> Value:
        dtype, declared = self.states[name].format, self._declared[name]
        if dtype == value.dtype:
            return storage.flushed(value)
        value = value.to("float32")
        if dtype == "float16" and declared.plain_half:
            return storage.nearest(value, dtype)
        if dtype == "float16":
            value = storage.within_half_range(value, declared.nonnegative)
        if random := self._random(name, place):
            stored = storage.stochastic(value, dtype, random, self._tidy)
        else:
            stored = storage.nearest(value, dtype, self._tidy)
        return storage.flushed(stored) if dtype == "bfloat16" else stored
