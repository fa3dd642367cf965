"""Products of vectors, matrices and tensors, all reduced to one matmul primitive."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops.blas import multiply_matrices
from tinygrad_lite.ops.foreign import refuse_foreign
from tinygrad_lite.ops.primitive import ArrayType, DeferredGradient, Operand, Primitive, Shape, Value, implements
from tinygrad_lite.ops.reductions import sum_p
from tinygrad_lite.ops.shape_rules import common_dtype
from tinygrad_lite.ops.shapes import (
    as_arrays,
    concatenate_p,
    moveaxis,
    ravel,
    reshape_p,
    squeeze,
    stack,
    transpose_p,
    with_rank,
)


def _matmul_rhs_vjp(g: Value, y: Value, a: Value, b: Value) -> Value:
    return DeferredGradient(_assemble_matmuls, g, a) if _should_defer(g, a, b) else matmul_p(a.mT, g)


def _affine_weight_vjp(g: Value, y: Value, x: Value, weight: Value, bias: Value) -> Value:
    return DeferredGradient(_assemble_transposed, g, x) if _should_defer(g, x, weight) else matmul_p(x.T, g).T


def _should_defer(g: Value, rows: Value, matrix: Value) -> bool:
    """Whether to defer a matrix's gradient: a loop that applies it to a few rows a step then needs one matmul."""
    return bool(rows.size + g.size < matrix.size and g.ndim == 2 and g.dtype == rows.dtype == matrix.dtype)


def _assemble_matmuls(parts: Sequence[DeferredGradient], shape: Shape) -> Value:
    g, a = [each[0] if len(each) == 1 else concatenate_p(*each, axis=0) for each in list(zip(*parts, strict=True))[1:]]
    return matmul_p(a.mT, g)


def _assemble_transposed(parts: Sequence[DeferredGradient], shape: Shape) -> Value:
    return _assemble_matmuls(parts, shape[::-1]).T


def _affine(x: Value, weight: Value, bias: Value) -> Value:
    result = multiply_matrices(x, weight.T)
    return np.add(result, bias, out=result) if result.dtype is bias.dtype else result + bias


def _matmul_type(a: Value, b: Value) -> ArrayType:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError("the inner extents must be equal")
    return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), common_dtype(a, b)


# Both operands have at least two axes.
matmul_p: Primitive = Primitive(
    "matmul", multiply_matrices, lambda g, y, a, b: matmul_p(g, b.mT), _matmul_rhs_vjp, shape_rule=_matmul_type
)
# x @ weight.T + bias, with one bias for all rows or one for each. As one node, it makes small networks a third faster.
affine_p = Primitive(
    "affine",
    _affine,
    lambda g, y, x, weight, bias: matmul_p(g, weight),
    _affine_weight_vjp,
    lambda g, y, x, weight, bias: g if bias.ndim == 2 else sum_p(g, axes=(0,), keepdims=False),
    definition=lambda x, weight, bias: matmul_p(x, weight.T) + bias,
)


def affine(x: Value, weight: Value, bias: Value | None) -> Value:
    """`x @ weight.T`, plus the bias if there is one."""
    if bias is None:
        return x @ weight.T
    shape, outputs = x.shape, weight.shape[0]
    if len(shape) == 2 and bias.shape in ((outputs,), (shape[0], outputs)):
        return affine_p(x, weight, bias)
    if bias.shape != (outputs,):
        return x @ weight.T + bias
    rows = reshape_p(x, shape=(math.prod(shape[:-1]), shape[-1]))
    return reshape_p(affine_p(rows, weight, bias), shape=(*shape[:-1], outputs))


@implements(np.matmul, np.linalg.matmul)
def matmul(a: Value, b: Value, /) -> Value:
    if not (isinstance(a, (Operand, np.ndarray)) and isinstance(b, (Operand, np.ndarray))):
        refuse_foreign(a, b)
        a, b = as_arrays(a, b)
    left, right = a.shape, b.shape
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ShapeError(f"matmul cannot multiply shapes {left} and {right}: the inner extents must be equal")
    if len(right) == 1:
        return squeeze(matmul(a, reshape_p(b, shape=(*right, 1))), -1)
    if len(right) == 2 and len(left) != 2:
        # One tall matmul is faster than a batched one, and the gradient of `b` then needs no sum over the batch.
        rows = reshape_p(a, shape=(math.prod(left[:-1]), left[-1]))
        return reshape_p(matmul_p(rows, b), shape=(*left[:-1], right[1]))
    if len(left) == 1:
        return squeeze(matmul_p(reshape_p(a, shape=(1, *left)), b), -2)
    return matmul_p(a, b)


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Value, b: Value, axes: Any = 2) -> Value:
    a, b = as_arrays(a, b)
    left, right = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    shared = [a.shape[axis] for axis in left]
    if shared != [b.shape[axis] for axis in right]:
        raise ShapeError(f"Cannot multiply axes {left} of shape {a.shape} with axes {right} of shape {b.shape}")
    a = transpose_p(a, axes=(*[axis for axis in range(a.ndim) if axis not in left], *left))
    b = transpose_p(b, axes=(*right, *[axis for axis in range(b.ndim) if axis not in right]))
    rows, columns = a.shape[: a.ndim - len(shared)], b.shape[len(shared) :]
    a = reshape_p(a, shape=(math.prod(rows), math.prod(shared)))
    b = reshape_p(b, shape=(math.prod(shared), math.prod(columns)))
    return reshape_p(matmul_p(a, b), shape=rows + columns)


@implements(np.dot)
def dot(a: Value, b: Value) -> Value:
    a, b = as_arrays(a, b)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements(np.inner)
def inner(a: Value, b: Value, /) -> Value:
    a, b = as_arrays(a, b)
    return a * b if a.ndim == 0 or b.ndim == 0 else tensordot(a, b, (-1, -1))


@implements(np.vdot)
def vdot(a: Value, b: Value, /) -> Value:
    return matmul(*map(ravel, as_arrays(a, b)))


@implements(np.outer, np.linalg.outer)
def outer(a: Value, b: Value) -> Value:
    a, b = as_arrays(a, b)
    return reshape_p(a, shape=(a.size, 1)) * ravel(b)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(a: Value, b: Value, /, *, axis: int = -1) -> Value:
    refuse_foreign(a, b)
    a, b = [moveaxis(each, axis, -1) for each in as_arrays(a, b)]
    return matmul(a[..., None, :], b[..., None])[..., 0, 0]


@implements(np.matvec)
def matvec(matrix: Value, vector: Value, /) -> Value:
    refuse_foreign(matrix, vector)
    matrix, vector = as_arrays(matrix, vector)
    return matmul(matrix, vector[..., None])[..., 0]


@implements(np.vecmat)
def vecmat(vector: Value, matrix: Value, /) -> Value:
    refuse_foreign(vector, matrix)
    vector, matrix = as_arrays(vector, matrix)
    return matmul(vector[..., None, :], matrix)[..., 0, :]


@implements(np.kron)
def kron(a: Value, b: Value) -> Value:
    a, b = as_arrays(a, b)
    a, b = with_rank(a, b.ndim), with_rank(b, a.ndim)
    blocks = reshape_p(a, shape=tuple([each for extent in a.shape for each in (extent, 1)]))
    within = reshape_p(b, shape=tuple([each for extent in b.shape for each in (1, extent)]))
    return reshape_p(blocks * within, shape=tuple([m * n for m, n in zip(a.shape, b.shape, strict=True)]))


@implements(np.cross, np.linalg.cross)
def cross(a: Value, b: Value, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Value:
    a, b = as_arrays(a, b)
    if axis is not None:
        axisa = axisb = axisc = axis
    if a.shape[axisa] != 3 or b.shape[axisb] != 3:
        raise ShapeError(f"cross needs vectors of three elements, but got shapes {a.shape} and {b.shape}")
    (ax, ay, az), (bx, by, bz) = moveaxis(a, axisa, 0), moveaxis(b, axisb, 0)
    return stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], axisc)
