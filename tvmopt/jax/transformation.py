"""The optimizer that JAX users hold."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..lists import Options, Weight, new_clocks, plan
from ..rules import Rule
from ..runtime.abi.job import Clock
from ..runtime.errors import InvalidTypeError, InvalidValueError
from . import call
from .hyper import Hyperparameters, pairs
from .state import Packing, State


class Optimizer(optax.GradientTransformationExtraArgs):
    """An optax transformation, with four more functions.

    step(params, grads, state): the fused form, which returns new parameters and state.
    eval(params, state), train(params, state): likewise, for a rule with other weights to evaluate.
    unpack(params, state): each of the rule's states by name, as a tree like the parameters.
    """

    step: Callable[[Any, Any, State], tuple[Any, State]]
    eval: Callable[[Any, State], tuple[Any, State]]
    train: Callable[[Any, State], tuple[Any, State]]
    unpack: Callable[[Any, State], dict[str, Any]]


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
        return _Leaves(parsed, params, grads).apply("step", state)

    def swap(action: str, params: Any, state: State) -> tuple[Any, State]:
        return (
            _Leaves(parsed, params).apply(action, state) if parsed.rule.signature.swaps else (params, state)
        )

    made = Optimizer(init, update)
    made.step, made.eval, made.train = step, functools.partial(swap, "eval"), functools.partial(swap, "train")
    made.unpack = lambda params, state: _Leaves(parsed, params).unpacked(state)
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


def _in_order(tree: Any, grads: Any) -> list[Any]:
    try:
        return tree.flatten_up_to(grads)
    except ValueError as error:
        raise InvalidValueError(f"grads does not have the structure of params: {error}") from None


def _is_narrow(weight: Any) -> bool:
    return weight.dtype.itemsize == 2


class _Leaves:
    """A tree's weights and gradients, with their kernels. It lasts for one trace.

    A 16-bit weight is always stepped, even for its update alone, so that its hidden bits and rounding apply.
    """

    def __init__(self, options: Options, params: Any, grads: Any = ..., mode: str = "dense") -> None:
        self._tree: Any
        flat, self._tree = jax.tree.flatten_with_path(params)
        self._options, paths = options, [jax.tree_util.keystr(path) for path, _ in flat]
        self._weights = [_array(leaf, f"params{path}") for path, (_, leaf) in zip(paths, flat, strict=True)]
        self._grads = self._weights
        if grads is not ...:
            given = zip(_in_order(self._tree, grads), self._weights, paths, strict=True)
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

    def _packing(self, starts: set[str]) -> Packing:
        """Its first values are right for the states that start from these hyperparameters."""
        values = self._hyper.first_values(starts) if self._layouts else np.empty(0)
        leaves = [
            self._options.new_states(layout, weight, values[index % len(values)])
            for index, (layout, weight) in enumerate(zip(self._layouts, self._described, strict=True))
        ]
        return Packing(leaves, pairs(new_clocks(self._layouts)))

    def new_state(self) -> State:
        starts = {x.initial for layout in self._layouts for x in layout.states if isinstance(x.initial, str)}
        return self._packing(starts).new()

    def unpacked(self, state: State) -> dict[str, Any]:
        (packing := self._packing(set())).check(state)
        leaves = packing.unpacked(state)
        names = dict.fromkeys(name for own in leaves for name in own)
        return {name: self._tree.unflatten([own.get(name) for own in leaves]) for name in names}

    def _run(self, action: str, state: State) -> tuple[list[Any], Any, State]:
        """Each leaf's new weight or amounts, whether a step went ahead, and the new state."""
        (packing := self._packing(set())).check(state)
        stepping, scalars, keys = action == "step", self._options.scalars, packing.keys
        count = optax.safe_increment(state.count) if stepping else state.count
        if not self._weights:
            return [], True, state._replace(count=count)
        plans = (plan(each, self._choices, packing.holders) for each in (action, "refuse"))
        operands = [jnp.where(state.shapes == packing.shapes, *plans), *(state.arrays[key] for key in keys)]
        written = list(range(1, len(operands)))
        for described, weight, grad in zip(self._described, self._weights, self._grads, strict=True):
            written.append(len(operands) + (described.mode == "out"))
            operands += [weight, grad] if stepping else [weight]
        *results, clocks = call.run(
            call.Call(self._target, (*written, len(operands)), tuple(scalars.values())),
            [*operands, state.clocks, self._hyper.table(state.count)],
        )
        stepped: Any = True
        if scalars["skip_nonfinite"] or any(x.skips for x in self._options.rule.signature.hypers.values()):
            stepped = (clocks[0, Clock.STEP] != state.clocks[0, Clock.STEP]).any()
            count = jnp.where(stepped, count, state.count)
        arrays = dict(zip(keys, results, strict=False))
        return results[len(keys) :], stepped, State(count, clocks, arrays, state.shapes)

    def apply(self, action: str, state: State) -> tuple[Any, State]:
        weights, _, state = self._run(action, state)
        return self._tree.unflatten(weights), state

    def updates(self, state: State) -> tuple[Any, State]:
        results, stepped, state = self._run("step", state)
        updates = [
            new.astype(np.float32) - old.astype(np.float32) if _is_narrow(old) else -new
            for new, old in zip(results, self._weights, strict=True)
        ]
        if stepped is not True:  # a skipped step leaves the gradients where the amounts would be
            updates = [jnp.where(stepped, update, 0) for update in updates]
        return self._tree.unflatten(updates), state
