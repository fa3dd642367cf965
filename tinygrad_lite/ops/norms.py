"""Vector and matrix norms. Where a norm is 0, so is its gradient."""

from typing import Any

import numpy as np

from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops import reductions
from tinygrad_lite.ops.arithmetic import as_inexact, astype, select
from tinygrad_lite.ops.factorizations import as_matrices, svdvals
from tinygrad_lite.ops.linalg import inv
from tinygrad_lite.ops.primitive import Value, implements
from tinygrad_lite.ops.shapes import Axes, as_shape, moveaxis, reshape
from tinygrad_lite.ops.squares import root_of_squares


@implements(np.linalg.norm)
def norm(x: Value, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Value:
    axes = tuple(range(x.ndim)) if axis is None else as_shape(axis)
    if len(axes) == 1 or (axis is None and ord is None):
        return vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ShapeError(f"norm works on one axis or two, but got axis={axis} and ord={ord} for shape {x.shape}")
    norms = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return reshape(norms, reductions.reduced_shape(x.shape, axes, keepdims))


@implements(np.linalg.vector_norm)
def vector_norm(x: Value, /, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Value:
    x = as_inexact(x)
    if isinstance(ord, str):
        raise ValueError(f"ord={ord!r} is a norm of matrices, not of vectors.")
    if ord == np.inf:
        return reductions.max(abs(x), axis, keepdims=keepdims, initial=None if x.size else 0)
    if ord == -np.inf:
        return reductions.min(abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return astype(reductions.count_nonzero(x, axis, keepdims=keepdims), x.dtype)
    if ord == 1:
        return reductions.sum(abs(x), axis, keepdims=keepdims)
    if ord == 2:
        return root_of_squares(x, 1, axes=reductions.as_axes(axis, x.ndim), keepdims=keepdims)
    total = reductions.sum(abs(x) ** ord, axis, keepdims=keepdims)
    return select(total == 0, 0, total ** (1 / ord))


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Value, /, *, keepdims: bool = False, ord: Any = "fro") -> Value:
    x = as_matrices(x, "matrix_norm")
    if ord in (None, "fro", "f"):
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        sizes = svdvals(x)
    elif ord in (1, -1, np.inf, -np.inf):
        sizes = reductions.sum(abs(x), -2 if abs(ord) == 1 else -1)
    else:
        raise ValueError(f"A matrix norm is 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}.")
    return vector_norm(sizes, axis=-1, ord=1 if ord == "nuc" else ord * np.inf)[(..., None, None) if keepdims else ...]


@implements(np.linalg.cond)
def cond(x: Value, p: Any = None) -> Value:
    if p in (None, 2, -2):
        values = svdvals(x)
        return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    return matrix_norm(x, ord=p) * matrix_norm(inv(x), ord=p)
