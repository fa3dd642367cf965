"""`x.at[key].set(value)` and `x.at[key].add(value)`: assignment that returns a new array."""

from typing import Any

import numpy as np

from tinygrad_lite.ops.arithmetic import astype, where
from tinygrad_lite.ops.indexing import as_key, gather, index, is_basic, scatter_add, slice_scatter
from tinygrad_lite.ops.primitive import Primitive, Shape, Value, as_array
from tinygrad_lite.ops.shapes import broadcast_to, ravel, reshape, shape_only


def _last_writer(positions: Value, size: int) -> Value:
    writers = np.full(size, -1)
    writers[positions] = np.arange(positions.size)
    return writers


# For each of `size` elements, the last place in `positions` that names it, or -1.
last_writer = Primitive("last_writer", _last_writer)


class Updater:
    """What `x.at` and `x.at[key]` are."""

    def __init__(self, array: Value, key: Any = ...) -> None:
        self._array = array
        self._key = as_key(key)

    def __getitem__(self, key: Any) -> Updater:
        return Updater(self._array, key)

    def set(self, value: Value) -> Value:
        """A copy with `value` at the key. Of repeated indices the last one wins, as in NumPy."""
        x = self._array
        if (simple := self._mask_and_values(value)) is not None:
            return where(*simple, x)
        positions, values = self._positions_and_values(value)
        if positions.size == 0:
            return +x
        writers = reshape(last_writer(positions, size=x.size), x.shape)
        return where(writers >= 0, gather(values, writers), x)

    def add(self, value: Value) -> Value:
        """A copy with `value` added at the key. Repeated indices all count, as in `np.add.at`."""
        x = self._array
        if (simple := self._mask_and_values(value)) is not None:
            return x + where(*simple, x.dtype.type(0))
        positions, values = self._positions_and_values(value)
        return x + reshape(scatter_add(values, positions, shape=(x.size,)), x.shape)

    def _mask_and_values(self, value: Value) -> tuple[Value, Value] | None:
        """The update as a mask, where it needs no positions. So a mask that is computed can still be compiled."""
        shape, key = self._array.shape, self._key
        if is_basic(key):
            mask = np.zeros(shape, bool)
            mask[key] = True
            return mask, slice_scatter(self._fitted(value, shape_only(shape)[key].shape), keys=(key,), shape=shape)
        is_mask = len(key) == 2 and getattr(key[0], "dtype", None) == np.bool_
        if is_mask and key[0].shape == shape[: key[0].ndim] and as_array(value).ndim <= len(shape) - key[0].ndim:
            rest = shape[key[0].ndim :]
            return reshape(key[0], key[0].shape + (1,) * len(rest)), self._fitted(value, rest)
        return None

    def _positions_and_values(self, value: Value) -> tuple[Value, Value]:
        positions = index(np.arange(self._array.size).reshape(self._array.shape), self._key)
        return ravel(positions), ravel(self._fitted(value, positions.shape))

    def _fitted(self, value: Value, shape: Shape) -> Value:
        value, dtype = as_array(value), self._array.dtype
        if value.dtype.kind == "f" and dtype.kind != "f":
            raise TypeError(f"Putting {value.dtype} values into {dtype} would round them. Convert one with .astype().")
        while value.ndim > len(shape) and value.shape[0] == 1:
            value = value[0]
        return broadcast_to(astype(value, dtype), shape)
