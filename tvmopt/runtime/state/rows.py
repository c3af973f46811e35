"""Checks row gradients and keyed tables."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..arrays.views import Rows, View, is_torch, view_of
from ..devices import device_for
from ..devices.base import KeyIndex
from ..errors import InvalidTypeError, InvalidValueError, RowIndexError

_MOST_INDICES = 1 << 31  # what the kernels' hash table can address


@dataclass(frozen=True, eq=False, kw_only=True)
class Cells(Rows):
    """A gradient that is sparse in several leading axes. It lists rows of the parameter seen as `table`."""

    coordinates: np.ndarray  # a line for each of those axes
    table: tuple[int, ...]

    @classmethod
    def of(cls, gradient: Any, label: str) -> "Cells":
        coordinates = gradient._indices().cpu().numpy()
        sizes, rest = tuple(gradient.shape[: len(coordinates)]), gradient.shape[len(coordinates) :]
        outside = ((coordinates < 0) | (coordinates >= np.array(sizes)[:, None])).any(axis=0)
        if outside.any():
            named = tuple(coordinates[:, outside.argmax()].tolist())
            raise RowIndexError(f"{label} names the element {named}, expected one within {sizes}")
        steps = np.array([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))], np.int64)
        table = (math.prod(sizes), *rest)
        return cls(steps @ coordinates, gradient._values(), coordinates=coordinates, table=table)

    def within(self, weight: View) -> tuple[View, np.ndarray]:
        """A table with a row at each item of a strided weight, and the rows at which the cells lie."""
        depth, (low, high) = len(self.coordinates), weight.extent
        offsets = np.array(weight.strides[:depth], np.int64) @ self.coordinates + (weight.address - low)
        unit = int(np.gcd.reduce(offsets, initial=weight.itemsize))
        shape, strides = ((high - low) // unit, *weight.shape[depth:]), (unit, *weight.strides[depth:])
        return replace(weight, address=low, shape=shape, strides=strides), offsets // unit


def as_rows(gradient: Any, shape: tuple[int, ...], label: str) -> Rows | None:
    """The gradient as `Rows`, or None if it is dense."""
    if isinstance(gradient, Rows):
        return gradient
    if not (is_torch(gradient) and gradient.is_sparse):
        return None
    if tuple(gradient.shape) != shape:
        raise InvalidValueError(f"{label} has shape {tuple(gradient.shape)}, expected {shape}")
    if gradient.sparse_dim() != 1:
        return Cells.of(gradient, label)
    return Rows(gradient._indices(), gradient._values())


def index_view(indices: Any, label: str) -> View:
    if isinstance(indices, list | tuple | range | int):
        try:
            indices = np.asarray(indices)
        except ValueError as error:
            raise InvalidValueError(f"{label} are ragged: {error}") from None
    view = view_of(indices, label)
    if not view.size:  # an array made from an empty list is a float array
        view = replace(view, dtype="int64", itemsize=8)
    if view.dtype not in ("int32", "int64"):
        raise InvalidTypeError(f"{label} have dtype {view.dtype}, expected int32 or int64")
    if view.size > _MOST_INDICES:
        raise InvalidValueError(f"{label} number {view.size}, more than the limit of 2^31")
    return view


def check_values_shape(values: View, listed: tuple[int, ...], shape: tuple[int, ...], label: str) -> None:
    """`listed` is the shape of what has a row of values each: the indices, or the bags."""
    if not shape:
        raise InvalidValueError(f"{label} is Rows, but the parameter is a scalar and has none")
    expected, count = listed + shape[1:], math.prod(listed)
    if values.shape not in (expected, (count, *shape[1:])) and (count or values.size):
        raise InvalidValueError(f"{label} has values of shape {values.shape}, expected {expected}")


def bag_sizes(offsets: Any, values: View, indices: View, label: str) -> np.ndarray:
    """How many indices each bag has. The number of values tells whether the offsets end with the total."""
    view, bags = index_view(offsets, label := f"the offsets of {label}"), math.prod(values.shape[:1])
    if view.shape not in ((bags,), (bags + 1,)):
        raise InvalidValueError(
            f"{label} have shape {view.shape}, expected {bags} or {bags + 1} for {bags} bags"
        )
    if bags >= _MOST_INDICES:
        raise InvalidValueError(f"{label} name {bags} bags, expected fewer than 2^31")
    bounds = np.full(bags + 1, indices.size)
    bounds[: view.size] = device_for(view.device).to_host(view)
    if bounds[0] != 0 or bounds[-1] != indices.size:
        raise InvalidValueError(
            f"{label} cover indices {bounds[0]} to {bounds[-1]}, expected all of them, 0 to {indices.size}"
        )
    if (falls := bounds[1:] < bounds[:-1]).any():
        bag = falls.argmax()
        raise InvalidValueError(
            f"{label} make bag {bag} run from {bounds[bag]} to {bounds[bag + 1]}, expected them never to fall"
        )
    return np.diff(bounds)


def key_index(rows: Rows, table: View, label: str) -> KeyIndex:
    if rows.offsets is not None:
        raise InvalidValueError(f"{label} has offsets, which only a gradient can have")
    view = index_view(rows.indices, f"the keys of {label}")
    if len(view.shape) != 1 or view.shape != table.shape[:1]:
        raise InvalidValueError(
            f"the keys of {label} have shape {view.shape}, expected {table.shape[:1]}, one a row"
        )
    keys = device_for(view.device).to_host(view).astype(np.int64)
    order = np.argsort(keys)
    keys = keys[order]
    repeated = keys[1:][keys[1:] == keys[:-1]]
    if repeated.size:
        raise InvalidValueError(f"{label} has the key {repeated[0]} twice, expected distinct keys")
    return KeyIndex(keys, order)
