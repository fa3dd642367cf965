"""Rearranging, joining and splitting arrays."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops.arithmetic import astype
from tinygrad_lite.ops.primitive import ArrayType, Operand, Primitive, Shape, Value, as_array, implements
from tinygrad_lite.ops.shape_rules import common_dtype

type Axes = int | Sequence[int] | None


def _broadcast(x: Value, shape: Shape) -> Value:
    if not x.flags.c_contiguous:
        return np.broadcast_to(x, shape)
    # The gradient of every sum comes here, and np.broadcast_to takes five times as long.
    return np.ndarray(shape, x.dtype, np.asarray(x), 0, _broadcast_strides(x.shape, x.dtype, shape))


@functools.lru_cache(maxsize=1024)
def _broadcast_strides(own: Shape, dtype: np.dtype[Any], shape: Shape) -> Shape:
    return np.broadcast_to(np.empty(own, dtype), shape).strides


@functools.cache
def _inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def _concatenate_vjp(g: Value, y: Value, *arrays: Value, axis: int) -> list[Value]:
    offsets = itertools.accumulate([array.shape[axis] for array in arrays], initial=0)
    return [g[along(axis, start, stop)] for start, stop in itertools.pairwise(offsets)]


def _concatenate_type(*arrays: Value, axis: int) -> ArrayType:
    if len({(array.shape[:axis], array.shape[axis + 1 :], array.ndim) for array in arrays}) > 1:
        raise ValueError(f"the shapes must be equal except along axis {axis}")
    shape = arrays[0].shape
    return (*shape[:axis], sum(array.shape[axis] for array in arrays), *shape[axis + 1 :]), common_dtype(*arrays)


reshape_p: Primitive = Primitive(
    "reshape", lambda x, shape: x.reshape(shape), lambda g, y, x, shape: reshape_p(g, shape=x.shape), kind="view"
)
transpose_p: Primitive = Primitive(
    "transpose",
    lambda x, axes: x.transpose(axes),
    lambda g, y, x, axes: transpose_p(g, axes=_inverse(axes)),
    kind="view",
)
broadcast_p = Primitive("broadcast_to", _broadcast, lambda g, y, x, shape: g, kind="view")
concatenate_p = Primitive(
    "concatenate",
    lambda *arrays, axis: np.concatenate(arrays, axis),
    joint_vjp=_concatenate_vjp,
    shape_rule=_concatenate_type,
)


def as_shape(shape: Any) -> Shape:
    """An integer or a sequence of them as a tuple."""
    return tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)


def as_arrays(*values: Value) -> list[Value]:
    """The operands of one function as arrays, such that scalars, lists and integers do not widen float32."""
    dtypes = {value.dtype if _is_array(value) else None for value in values}
    if len(dtypes) == 1 and None not in dtypes:
        return list(values)
    values = tuple([stack(value) if _contains_operand(value) else value for value in values])
    arrays = [as_array(value) for value in values]
    strong = {array.dtype for value, array in zip(values, arrays, strict=True) if _is_strongly_typed(value, array)}
    if np.dtype(np.float32) not in strong or np.dtype(np.float64) in strong:
        return arrays
    if max(getattr(value, "_priority", 0) for value in values) == 1 and np.result_type(*strong) != np.float32:
        return arrays  # Traced arrays without a Tensor stand for NumPy's, which integer arrays do widen.
    return [astype(array, np.float32) if array.dtype.kind in "iuf" else array for array in arrays]


def _is_array(value: Value) -> bool:
    return isinstance(value, (Operand, np.ndarray))


def _is_strongly_typed(value: Value, array: Value) -> bool:
    # A Tensor is strongly typed at any rank. Other 0-d values are scalars, and promote weakly.
    return bool(getattr(value, "_priority", 0) > 1 or (hasattr(value, "__array__") and array.ndim))


def _contains_operand(value: Value) -> bool:
    is_list = isinstance(value, (list, tuple))
    return is_list and any(isinstance(item, Operand) or _contains_operand(item) for item in value)


@implements(np.reshape)
def reshape(a: Value, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Value:
    """The same elements in another shape. No view can be written to, so `copy` makes no difference."""
    a, shape = as_array(a), as_shape(shape)
    if order == "F":
        return transpose(reshape(transpose(a), shape[::-1]))
    if order != "C":
        raise ValueError(f"order={order!r} depends on the layout in memory, which Tensors hide. Use 'C' or 'F'.")
    return reshape_p(a, shape=shape)


@implements(np.ravel)
def ravel(a: Value, order: str = "C") -> Value:
    """The same elements along one axis."""
    return reshape(a, -1, order)


@implements(np.transpose)
def transpose(a: Value, axes: Sequence[int] | None = None) -> Value:
    a = as_array(a)
    return transpose_p(a, axes=tuple(range(a.ndim))[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim))


@implements(np.swapaxes)
def swapaxes(a: Value, axis1: int, axis2: int) -> Value:
    """The same elements with two axes exchanged."""
    axes = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes[first], axes[second] = second, first
    return transpose_p(a, axes=tuple(axes))


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Value, /) -> Value:
    return swapaxes(x, -1, -2)


@implements(np.rollaxis)
def rollaxis(a: Value, axis: int, start: int = 0) -> Value:
    return transpose_p(a, axes=np.rollaxis(np.empty(range(a.ndim)), axis, start).shape)


@implements(np.moveaxis)
def moveaxis(a: Value, source: int | Sequence[int], destination: int | Sequence[int]) -> Value:
    # An array whose extents are its axis numbers shows where NumPy puts each axis.
    return transpose_p(a, axes=np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


@implements(np.expand_dims)
def expand_dims(a: Value, axis: int | Sequence[int]) -> Value:
    a = as_array(a)
    return reshape_p(a, shape=np.expand_dims(shape_only(a.shape), as_shape(axis)).shape)


@implements(np.squeeze)
def squeeze(a: Value, axis: Axes = None) -> Value:
    """The same elements without the given axes of extent 1, by default without all such."""
    return reshape_p(a, shape=np.squeeze(shape_only(a.shape), axis).shape)


@implements(np.broadcast_to)
def broadcast_to(array: Value, shape: Any) -> Value:
    return broadcast_p(as_array(array), shape=as_shape(shape))


def shape_only(shape: Shape) -> Any:
    """An array that takes no memory, for asking NumPy what shape a result would have."""
    return _broadcast(np.False_, shape)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Whether an array of `shape` can be broadcast to `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(extent in (1, wanted) for extent, wanted in pairs)


def with_rank(a: Value, rank: int) -> Value:
    """`a` with leading axes of length 1 added until it has at least `rank`."""
    a = as_array(a)
    return a if a.ndim >= rank else reshape_p(a, shape=(1,) * (rank - a.ndim) + a.shape)


def along(axis: int, start: int | None = None, stop: int | None = None, step: int | None = None) -> tuple[slice, ...]:
    """The key that slices one (non-negative) axis."""
    return (*[slice(None)] * axis, slice(start, stop, step))


def vector_along(values: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along `axis` of an array of `rank` axes."""
    return reshape_p(values, shape=(values.size, *[1] * (rank - 1 - axis)))


def with_axis(a: Value, axis: int | None) -> tuple[Value, int]:
    """`a` and a non-negative axis of it, for functions that flatten their input when `axis` is None."""
    a = ravel(a) if axis is None else with_rank(a, 1)
    return a, normalize_axis_index(axis or 0, a.ndim)


@implements(np.concatenate)
def concatenate(arrays: Sequence[Value], /, axis: int | None = 0, *, dtype: DTypeLike | None = None) -> Value:
    arrays = as_arrays(*arrays) if dtype is None else [astype(array, dtype) for array in arrays]
    if axis is None:
        arrays, axis = [ravel(array) for array in arrays], 0
    return concatenate_p(*arrays, axis=normalize_axis_index(axis, arrays[0].ndim))


@implements(np.stack)
def stack(arrays: Sequence[Value], axis: int = 0, *, dtype: DTypeLike | None = None) -> Value:
    arrays = as_arrays(*arrays)
    if len(shapes := {array.shape for array in arrays}) != 1:
        raise ShapeError(f"stack needs arrays of one shape, but got {sorted(shapes)}")
    shape = np.expand_dims(shape_only(arrays[0].shape), axis).shape
    if axis == 0 and len(shape) > 1:  # One reshape in all, and not one for each array.
        return reshape_p(concatenate(arrays, dtype=dtype), shape=(len(arrays), *shape[1:]))
    return concatenate([reshape_p(array, shape=shape) for array in arrays], axis, dtype=dtype)


@implements(np.vstack)
def vstack(tup: Sequence[Value], *, dtype: DTypeLike | None = None) -> Value:
    return concatenate([with_rank(array, 2) for array in as_arrays(*tup)], dtype=dtype)


@implements(np.hstack)
def hstack(tup: Sequence[Value], *, dtype: DTypeLike | None = None) -> Value:
    arrays = [with_rank(array, 1) for array in as_arrays(*tup)]
    return concatenate(arrays, 0 if arrays[0].ndim == 1 else 1, dtype=dtype)


@implements(np.array_split)
def array_split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    axis = normalize_axis_index(axis, ary.ndim)
    if np.iterable(indices_or_sections):
        offsets = list(as_shape(indices_or_sections))
    else:
        sections = np.array_split(shape_only((ary.shape[axis],)), indices_or_sections)
        offsets = list(itertools.accumulate(map(len, sections[:-1])))
    return [ary[along(axis, start, stop)] for start, stop in zip([0, *offsets], [*offsets, None], strict=True)]


@implements(np.split)
def split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    if not np.iterable(indices_or_sections) and ary.shape[axis] % indices_or_sections:
        raise ShapeError(
            f"split cannot cut axis {axis} of shape {ary.shape} into {indices_or_sections} equal parts. "
            "Use array_split for unequal ones."
        )
    return array_split(ary, indices_or_sections, axis)


@implements(np.vsplit)
def vsplit(ary: Value, indices_or_sections: Any) -> list[Value]:
    if ary.ndim < 2:
        raise ShapeError(f"vsplit needs at least two axes, but got shape {ary.shape}")
    return split(ary, indices_or_sections, 0)


@implements(np.hsplit)
def hsplit(ary: Value, indices_or_sections: Any) -> list[Value]:
    return split(ary, indices_or_sections, 0 if ary.ndim == 1 else 1)


@implements(np.dsplit)
def dsplit(ary: Value, indices_or_sections: Any) -> list[Value]:
    if ary.ndim < 3:
        raise ShapeError(f"dsplit needs at least three axes, but got shape {ary.shape}")
    return split(ary, indices_or_sections, 2)


@implements(np.unstack)
def unstack(x: Value, /, *, axis: int = 0) -> tuple[Value, ...]:
    return tuple(moveaxis(x, axis, 0))
