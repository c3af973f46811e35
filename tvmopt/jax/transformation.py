"""The optimizer that JAX users hold."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..lists import Filled, Options, Weight, new_clocks
from ..rules import Rule
from ..runtime.abi.job import Clock
from ..runtime.errors import InvalidTypeError, InvalidValueError
from . import call
from .hyper import Hyperparameters, pairs


class State(NamedTuple):
    count: jax.Array  # int32: the steps taken, which schedules are given
    clocks: jax.Array  # for each leaf, its step count and the rule's scalars: float64 bits in pairs of uint32
    arrays: dict[
        str, Any
    ]  # for each of the rule's states, a tree like the parameters, with None for no array


class Optimizer(optax.GradientTransformationExtraArgs):
    """An optax transformation, with `step(params, grads, state)`, which returns new parameters and state."""

    step: Callable[[Any, Any, State], tuple[Any, State]]


def optimizer(rule: str | os.PathLike[str] | Rule, **options: Any) -> Optimizer:
    """`options` are those of `tvmopt.create`. A hyperparameter may also be a schedule or a JAX array."""
    parsed = Options(rule, options)
    Hyperparameters(parsed)  # refuses a bad one now

    def init(params: Any) -> State:
        return _Leaves(parsed, params).new_state()

    def update(grads: Any, state: State, params: Any = None, **_: Any) -> tuple[Any, State]:
        if params is None and jax.tree.leaves(grads):
            raise InvalidValueError("update needs the parameters: call update(grads, state, params)")
        return _Leaves(parsed, grads if params is None else params, grads, "out").updates(state)

    def step(params: Any, grads: Any, state: State) -> tuple[Any, State]:
        return _Leaves(parsed, params, grads).step(state)

    made = Optimizer(init, update)
    made.step = step
    return made


def _array(leaf: Any, label: str) -> Any:
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return leaf
    if not isinstance(leaf, np.ndarray | np.generic | float | int):
        raise InvalidTypeError(f"{label} is a {type(leaf).__name__}, expected an array")
    return jnp.asarray(leaf)


def _gradient(leaf: Any, weight: Any, label: str) -> Any:
    """In a dtype that the weight has a kernel for."""
    grad = _array(leaf, label)
    if grad.shape != weight.shape:
        raise InvalidValueError(f"{label} has shape {grad.shape}, expected {weight.shape}")
    if grad.dtype == weight.dtype or (grad.dtype == np.float32 and _is_narrow(weight)):
        return grad
    if not jnp.issubdtype(grad.dtype, jnp.floating) or grad.dtype.itemsize >= weight.dtype.itemsize:
        raise InvalidTypeError(f"{label} has dtype {grad.dtype}, expected {weight.dtype}")
    return grad.astype(weight.dtype)


def _is_narrow(weight: Any) -> bool:
    return weight.dtype.itemsize == 2


class _Leaves:
    """A tree's weights and gradients, with their kernels. It lasts for one trace.

    A 16-bit weight is always stepped, even for its update alone, so that its hidden bits and rounding apply.
    """

    def __init__(self, options: Options, params: Any, grads: Any = ..., mode: str = "dense") -> None:
        flat, self._tree = jax.tree.flatten_with_path(params)
        self._options, paths = options, [jax.tree_util.keystr(path) for path, _ in flat]
        self._weights = [_array(leaf, f"params{path}") for path, (_, leaf) in zip(paths, flat, strict=True)]
        self._grads = self._weights
        if grads is not ...:
            given = zip(self._like_params(grads, "grads"), self._weights, paths, strict=True)
            self._grads = [_gradient(leaf, weight, f"grads{path}") for leaf, weight, path in given]
        self._described = [
            Weight(
                f"params{path}", x.shape, x.dtype.name, grad.dtype.name, "dense" if _is_narrow(x) else mode
            )
            for path, x, grad in zip(paths, self._weights, self._grads, strict=True)
        ]
        self._layouts = []
        if flat:
            self._hyper = Hyperparameters(options, self._tree, paths)
            specs, self._choices = options.specs(self._described, self._hyper.settings)
            self._target, layouts = call.load(options.rule, specs)
            self._layouts = [layouts[choice] for choice in self._choices]

    def _like_params(self, tree: Any, what: str) -> list[Any]:
        try:
            return self._tree.flatten_up_to(tree)
        except ValueError as error:
            raise InvalidValueError(f"{what} does not have the structure of params: {error}") from None

    def _new_states(self, starts: set[str]) -> list[dict[str, Filled]]:
        values = self._hyper.first_values(starts) if self._layouts else np.empty(0)
        return [
            self._options.new_states(layout, weight, values[index % len(values)])
            for index, (layout, weight) in enumerate(zip(self._layouts, self._described, strict=True))
        ]

    def _trees(self, held: Sequence[dict[str, Any]]) -> dict[str, Any]:
        names = dict.fromkeys(name for own in held for name in own)
        return {name: self._tree.unflatten([own.get(name) for own in held]) for name in names}

    def new_state(self) -> State:
        starts = {x.initial for layout in self._layouts for x in layout.states if isinstance(x.initial, str)}
        held = [
            {name: jnp.full(x.shape, x.item) for name, x in own.items()} for own in self._new_states(starts)
        ]
        return State(
            jnp.zeros((), np.int32), jnp.asarray(pairs(new_clocks(self._layouts))), self._trees(held)
        )

    def _held(self, state: State) -> list[dict[str, Any]]:
        """Each leaf's state arrays, in the entry's order."""
        if not isinstance(state, State):
            raise InvalidTypeError(f"state is a {type(state).__name__}, expected the State that init returns")
        expected = self._new_states(set())
        names = {name for own in expected for name in own}
        if names != state.arrays.keys():
            raise InvalidValueError(
                f"state holds {sorted(state.arrays)}, expected {sorted(names)} for these params"
            )
        _expect(state.clocks, pairs(new_clocks(self._layouts)).shape, np.dtype(np.uint32), "state.clocks")
        leaves = {name: self._like_params(state.arrays[name], f"the state {name}") for name in names}
        for index, (own, weight) in enumerate(zip(expected, self._described, strict=True)):
            for name, filled in own.items():
                _expect(leaves[name][index], filled.shape, filled.item.dtype, f"{name} of {weight.label}")
        return [{name: leaves[name][index] for name in own} for index, own in enumerate(expected)]

    def _run(self, state: State) -> tuple[list[Any], Any, State]:
        """Each leaf's new weight or amounts, whether the step went ahead, and the new state."""
        held = self._held(state)
        if not held:
            return [], True, state._replace(count=optax.safe_increment(state.count))
        operands, written = [self._choices], []
        for described, weight, grad, own in zip(
            self._described, self._weights, self._grads, held, strict=True
        ):
            first = len(operands)
            written += [first + (described.mode == "out"), *range(first + 2, first + 2 + len(own))]
            operands += [weight, grad, *own.values()]
        scalars = self._options.scalars
        results = iter(
            call.run(
                call.Call(self._target, (*written, len(operands)), tuple(scalars.values())),
                [*operands, state.clocks, self._hyper.table(state.count)],
            )
        )
        new = [(next(results), {name: next(results) for name in own}) for own in held]
        clocks, count, stepped = next(results), optax.safe_increment(state.count), True
        if scalars["skip_nonfinite"] or any(x.skips for x in self._options.rule.signature.hypers.values()):
            stepped = (clocks[0, Clock.STEP] != state.clocks[0, Clock.STEP]).any()
            count = jnp.where(stepped, count, state.count)
        return [x for x, _ in new], stepped, State(count, clocks, self._trees([own for _, own in new]))

    def step(self, state: State) -> tuple[Any, State]:
        weights, _, state = self._run(state)
        return self._tree.unflatten(weights), state

    def updates(self, state: State) -> tuple[Any, State]:
        results, stepped, state = self._run(state)
        updates = [
            new.astype(np.float32) - old.astype(np.float32) if _is_narrow(old) else -new
            for new, old in zip(results, self._weights, strict=True)
        ]
        # A skipped step leaves the gradients where the amounts would be.
        return self._tree.unflatten(
            updates if stepped is True else [jnp.where(stepped, x, 0) for x in updates]
        ), state


def _expect(array: Any, shape: tuple[int, ...], dtype: np.dtype, label: str) -> None:
    if (getattr(array, "shape", None), getattr(array, "dtype", None)) != (shape, dtype):
        found = f"{array.dtype} {array.shape}" if hasattr(array, "dtype") else f"a {type(array).__name__}"
        raise InvalidValueError(f"{label} is {found}, expected {dtype} {shape}")
