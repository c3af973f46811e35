"""The state of a tree. All its leaves share one flat array for each of the rule's states.

JAX's dispatch takes time for each array, and XLA's time to compile grows with the cube of a call's results.
"""

import itertools
import json
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..lists import Filled
from ..runtime.abi.spec import PACKING
from ..runtime.errors import InvalidTypeError, InvalidValueError


class State(NamedTuple):
    # int32: the steps taken, which schedules are given. The name is optax's, and hides a tuple's method.
    count: jax.Array  # type: ignore[assignment]
    clocks: jax.Array  # for each leaf, its step count and the rule's scalars: float64 bits in pairs of uint32
    arrays: dict[str, jax.Array]  # for each of the rule's states, those of all leaves end to end
    shapes: jax.Array  # uint32: a checksum of the shapes that those are made of


def _padded(filled: Filled) -> int:
    return -(-math.prod(filled.shape) // PACKING) * PACKING


class Packing:
    """`leaves` has each leaf's new states by name, and `clocks` their new clocks."""

    def __init__(self, leaves: Sequence[dict[str, Filled]], clocks: np.ndarray) -> None:
        self._leaves, self._clocks = leaves, clocks
        kinds = dict.fromkeys((name, x.item.dtype) for own in leaves for name, x in own.items())
        names = [name for name, _ in kinds]
        self._keys = {
            (name, dtype): f"{name}_{dtype}" if names.count(name) > 1 else name for name, dtype in kinds
        }
        self._members: dict[str, list[Filled]] = {key: [] for key in self._keys.values()}
        for own in leaves:
            for name, filled in own.items():
                self._members[self._keys[name, filled.item.dtype]].append(filled)

    @property
    def keys(self) -> list[str]:
        return list(self._members)

    @property
    def holders(self) -> list[list[int]]:
        """For each leaf, the places among `keys` of the arrays that hold its states."""
        places = {kind: place for place, kind in enumerate(self._keys)}
        return [[places[name, x.item.dtype] for name, x in own.items()] for own in self._leaves]

    @property
    def shapes(self) -> np.uint32:
        """Flat arrays of the right length may still be for other leaves, or for another order of them."""
        each = [[x.shape for x in own.values()] for own in self._leaves]
        return np.uint32(zlib.crc32(json.dumps(each).encode()))

    def new(self) -> State:
        arrays = {}
        for key, members in self._members.items():
            runs = [list(run) for _, run in itertools.groupby(members, lambda x: x.item.tobytes())]
            arrays[key] = jnp.concatenate([jnp.full(sum(map(_padded, run)), run[0].item) for run in runs])
        return State(jnp.zeros((), np.int32), jnp.asarray(self._clocks), arrays, jnp.asarray(self.shapes))

    def check(self, state: State) -> None:
        if not isinstance(state, State):
            raise InvalidTypeError(f"state is a {type(state).__name__}, expected the State that init returns")
        if state.arrays.keys() != self._members.keys():
            raise InvalidValueError(f"state holds {sorted(state.arrays)}, expected {sorted(self._members)}")
        _expect(state.clocks, self._clocks.shape, self._clocks.dtype, "clocks")
        for key, members in self._members.items():
            _expect(state.arrays[key], (sum(map(_padded, members)),), members[0].item.dtype, key)

    def unpacked(self, state: State) -> list[dict[str, jax.Array]]:
        offsets, found = dict.fromkeys(self._members, 0), list[dict[str, jax.Array]]()
        for own in self._leaves:
            found.append(arrays := {})
            for name, filled in own.items():
                key = self._keys[name, filled.item.dtype]
                flat = state.arrays[key][offsets[key] : offsets[key] + math.prod(filled.shape)]
                arrays[name], offsets[key] = flat.reshape(filled.shape), offsets[key] + _padded(filled)
        return found


def _expect(array: Any, shape: tuple[int, ...], dtype: np.dtype, name: str) -> None:
    if (getattr(array, "shape", None), getattr(array, "dtype", None)) != (shape, dtype):
        found = f"{array.dtype} {array.shape}" if hasattr(array, "dtype") else f"a {type(array).__name__}"
        raise InvalidValueError(f"the state's {name} is {found}, expected {dtype} {shape} for these params")
