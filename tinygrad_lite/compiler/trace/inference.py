"""The shape and dtype of a primitive's result, worked out without computing it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_lite.compiler.ir.graph import DType
from tinygrad_lite.compiler.trace.number import sample
from tinygrad_lite.compiler.trace.symbolic import Symbolic
from tinygrad_lite.ops import logic
from tinygrad_lite.ops.arithmetic import cast, select
from tinygrad_lite.ops.checks import require_p
from tinygrad_lite.ops.convolution import output_extents, valid_correlation
from tinygrad_lite.ops.indexing import gather, index_shape, scatter_add, slice_scatter
from tinygrad_lite.ops.primitive import Primitive, Shape, Value
from tinygrad_lite.ops.products import matmul_p
from tinygrad_lite.ops.reductions import max_p, min_p, sum_p
from tinygrad_lite.ops.scans import cumprod_p, cumsum_p, prod_p
from tinygrad_lite.ops.shapes import concatenate_p, shape_only
from tinygrad_lite.ops.sorting import argsort_p, searchsorted_p
from tinygrad_lite.ops.updates import update_add, update_set

type Type = tuple[Shape, DType]
_BOOL = np.dtype(bool)
COMPARISONS = {logic.equal, logic.not_equal, logic.less, logic.less_equal, logic.greater, logic.greater_equal}


def is_weak(value: Value) -> bool:
    """Whether a value is a Python number, or stands for one."""
    return value.weak if isinstance(value, Symbolic) else type(value) in (int, float)


def is_typed_elementwise(primitive: Primitive) -> bool:
    """Whether `elementwise_dtypes` applies. The result of any other function is learned by running it."""
    return primitive in (cast, select) or (primitive.kind == "elementwise" and isinstance(_ufunc(primitive), np.ufunc))


def _ufunc(primitive: Primitive) -> Any:
    return getattr(primitive.forward, "__wrapped__", primitive.forward)


def elementwise_dtypes(primitive: Primitive, operands: Sequence[Value], options: dict[str, Any]) -> Sequence[DType]:
    """The dtypes that NumPy would cast the operands to, and last that of the result."""
    samples = [each.dtype if type(each) is Symbolic else sample(each) for each in operands]
    if primitive is cast:
        return np.result_type(samples[0]), options["dtype"]
    if primitive is select:
        dtype = np.result_type(*samples[1:])
        return _BOOL, dtype, dtype, dtype
    kinds = [type(each) if is_weak(each) else np.result_type(each) for each in samples]
    return _ufunc(primitive).resolve_dtypes((*kinds, None))  # type: ignore[no-any-return]


def comparable(a: Value, b: Value) -> tuple[Value, Value]:
    """The operands of a comparison. NumPy compares exactly with a Python integer that the other's dtype cannot hold."""
    return _comparable(a, b), _comparable(b, a)


def _comparable(value: Value, other: Value) -> Value:
    if type(sample(value)) is not int or not hasattr(other, "dtype") or other.dtype.kind not in "iu":
        return value
    if type(value) is not int:
        return value._as_number()  # A float holds any traced integer.
    limits = np.iinfo(other.dtype)
    return -math.inf if value < limits.min else math.inf if value > limits.max else value


def has_rule(primitive: Primitive) -> bool:
    """Whether `infer` knows the type of the result."""
    return primitive.kind == "view" or primitive in _RULES


def infer(primitive: Primitive, operands: Sequence[Symbolic], options: dict[str, Any]) -> Type | None:
    """The result's shape and dtype, or None if only running the primitive can tell."""
    if primitive.kind == "view":
        return primitive.forward(shape_only(operands[0].shape), **options).shape, operands[0].dtype
    rule = _RULES.get(primitive)
    return None if rule is None else rule(*operands, **options)


def _reduction(ufunc: np.ufunc) -> Callable[..., Type]:
    def rule(x: Symbolic, axes: Shape, keepdims: bool) -> Type:
        # Reducing a sample with the same empty axes gives NumPy's dtype, and NumPy's error.
        dtype = ufunc.reduce(np.zeros([min(extent, 1) for extent in x.shape], x.dtype), axes).dtype
        kept = [1 if axis in axes else extent for axis, extent in enumerate(x.shape) if keepdims or axis not in axes]
        return tuple(kept), dtype

    return rule


def _matmul(a: Symbolic, b: Symbolic) -> Type:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError("the inner extents must be equal")
    return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype


def _concatenate(*arrays: Symbolic, axis: int) -> Type:
    if len({(array.shape[:axis], array.shape[axis + 1 :], array.ndim) for array in arrays}) > 1:
        raise ValueError(f"the shapes must be equal except along axis {axis}")
    first = arrays[0]
    return (*first.shape[:axis], sum(array.shape[axis] for array in arrays), *first.shape[axis + 1 :]), first.dtype


def _valid_correlation(x: Symbolic, kernel: Symbolic, stride: Shape, dilation: Shape) -> Type:
    return (*x.shape[:2], kernel.shape[1], *output_extents(x.shape[3:], kernel.shape[3:], stride, dilation)), x.dtype


def _shaped(shape: Callable[..., Shape], primitive: Primitive) -> Callable[..., Type]:
    """A rule with the given shape. NumPy finds the dtype, or raises its error, on arrays of one element."""

    def rule(*operands: Symbolic, **options: Any) -> Type:
        samples = [np.zeros((1,) * each.ndim, each.dtype) for each in operands]
        dtype = np.asarray(primitive.forward(*samples, **options)).dtype
        return shape(*operands), dtype

    return rule


def _unchanged(x: Symbolic, *others: Symbolic, **options: Any) -> Type:
    return x.shape, x.dtype


_RULES: dict[Primitive, Callable[..., Type]] = {
    sum_p: _reduction(np.add),
    max_p: _reduction(np.maximum),
    min_p: _reduction(np.minimum),
    matmul_p: _matmul,
    concatenate_p: _concatenate,
    gather: lambda x, *indices: (index_shape(indices) + x.shape[len(indices) :], x.dtype),
    slice_scatter: lambda *values, keys, shape: (shape, values[0].dtype),
    scatter_add: lambda values, *indices, shape: (shape, values.dtype),
    **dict.fromkeys([update_set, update_add], _unchanged),
    **{primitive: _shaped(lambda x: x.shape, primitive) for primitive in (cumsum_p, cumprod_p, argsort_p)},
    prod_p: _shaped(lambda x: x.shape[:-1], prod_p),
    searchsorted_p: _shaped(lambda table, values: values.shape, searchsorted_p),
    valid_correlation: _valid_correlation,
    require_p: _unchanged,
}
