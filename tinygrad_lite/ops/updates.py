"""`x.at[key].set(value)` and `x.at[key].add(value)`: assignment that returns a new array.

Both primitives take `(x, values, *indices, key, axes)`. They write to the view `x[key]`, at the `indices`
along its `axes`, if there are any. The indices have at most one axis, which gives the writes an order. The values have
the shape of what `select` would read.
"""

from typing import Any

import numpy as np

from tinygrad_lite.ops.arithmetic import astype, where
from tinygrad_lite.ops.indexing import (
    Key,
    add_at,
    as_key,
    gather,
    index_axis,
    index_shape,
    is_basic,
    select,
    separate,
    view_for_indices,
)
from tinygrad_lite.ops.primitive import Primitive, Shape, Value, as_array
from tinygrad_lite.ops.shape_rules import like_first
from tinygrad_lite.ops.shapes import broadcast_to, moveaxis, reshape, shape_only


def _set(x: Value, values: Value, *indices: Value, key: Key, axes: Shape) -> Value:
    result = np.array(x)
    view_for_indices(result, key, axes)[indices] = values
    return result


def _add(x: Value, values: Value, *indices: Value, key: Key, axes: Shape) -> Value:
    result = np.array(x)
    add_at(view_for_indices(result, key, axes), indices, values)
    return result


def _set_vjp_x(g: Value, y: Value, x: Value, values: Value, *indices: Value, key: Key, axes: Shape) -> Value:
    return update_set(g, np.broadcast_to(g.dtype.type(0), values.shape), *indices, key=key, axes=axes)


def _set_vjp_values(g: Value, y: Value, x: Value, values: Value, *indices: Value, key: Key, axes: Shape) -> Value:
    selected, batch = select(g, indices, key, axes), index_shape(indices)
    if not batch:
        return selected
    # Of repeated indices only the last has an effect. Writing their numbers in the same way shows which that is.
    extents, numbers = view_for_indices(shape_only(x.shape), key, axes).shape[: len(axes)], np.arange(batch[0])
    writers = update_set(np.broadcast_to(0, extents), numbers, *indices, key=(...,), axes=tuple(range(len(axes))))
    is_last = gather(writers, *indices) == numbers
    return where(reshape(is_last, batch + (1,) * (selected.ndim - 1)), selected, g.dtype.type(0))


update_set: Primitive = Primitive("update_set", _set, _set_vjp_x, _set_vjp_values, shape_rule=like_first)
update_add = Primitive(
    "update_add",
    _add,
    lambda g, y, x, values, *indices, key, axes: g,
    lambda g, y, x, values, *indices, key, axes: select(g, indices, key, axes),
    shape_rule=like_first,
)


class Updater:
    """What `x.at` and `x.at[key]` are."""

    def __init__(self, array: Value, key: Any = ...) -> None:
        self._array = array
        self._key = as_key(key)

    def __getitem__(self, key: Any) -> Updater:
        return Updater(self._array, key)

    def set(self, value: Value) -> Value:
        """A copy with `value` at the key. Of repeated indices the last one wins, as in NumPy."""
        if (masked := self._mask_and_values(value)) is not None:
            return where(*masked, self._array)
        return self._updated(update_set, value)

    def add(self, value: Value) -> Value:
        """A copy with `value` added at the key. Repeated indices all count, as in `np.add.at`."""
        if (masked := self._mask_and_values(value)) is not None:
            return self._array + where(*masked, self._array.dtype.type(0))
        return self._updated(update_add, value)

    def _mask_and_values(self, value: Value) -> tuple[Value, Value] | None:
        """The operands of `where`, if the key is a mask and all its places get the same value. That can be compiled."""
        shape, key = self._array.shape, self._key
        is_mask = len(key) == 2 and getattr(key[0], "dtype", None) == np.bool_
        if is_mask and key[0].shape == shape[: key[0].ndim] and as_array(value).ndim <= len(shape) - key[0].ndim:
            rest = shape[key[0].ndim :]
            return reshape(key[0], key[0].shape + (1,) * len(rest)), self._conformed(value, rest)
        return None

    def _updated(self, primitive: Primitive, value: Value) -> Value:
        x = self._array
        if is_basic(self._key):
            return primitive(x, self._conformed(value, shape_only(x.shape)[self._key].shape), key=self._key, axes=())
        key, axes, indices = separate(self._key, x.shape)
        batch, rest = index_shape(indices), view_for_indices(shape_only(x.shape), key, axes).shape[len(axes) :]
        start = index_axis(self._key, axes)
        values = self._conformed(value, rest[:start] + batch + rest[start:])
        if start and batch:
            values = moveaxis(values, range(start, start + len(batch)), range(len(batch)))
        if len(batch) > 1:
            indices = [broadcast_to(index, batch).ravel() for index in indices]
            values = reshape(values, indices[0].shape + rest)
        return primitive(x, values, *indices, key=key, axes=axes)

    def _conformed(self, value: Value, shape: Shape) -> Value:
        """`value` in the array's dtype, broadcast to a shape as NumPy's assignment would."""
        value, dtype = as_array(value), self._array.dtype
        if value.dtype.kind == "f" and dtype.kind != "f":
            raise TypeError(f"Putting {value.dtype} values into {dtype} would round them. Convert one with .astype().")
        while value.ndim > len(shape) and value.shape[0] == 1:
            value = value[0]
        return broadcast_to(astype(value, dtype), shape)
