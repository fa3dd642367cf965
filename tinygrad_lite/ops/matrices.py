"""Diagonals and triangles."""

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops import reductions
from tinygrad_lite.ops.arithmetic import select
from tinygrad_lite.ops.indexing import slice_scatter
from tinygrad_lite.ops.primitive import Value, implements
from tinygrad_lite.ops.shapes import moveaxis, ravel, reshape


def _diagonal_of_flat(rows: int, columns: int, offset: int) -> slice:
    """Where a diagonal lies in a flattened matrix."""
    start = offset if offset >= 0 else -offset * columns
    length = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    return slice(start, start + length * (columns + 1), columns + 1)


@implements(np.diagonal)
def diagonal(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    a = moveaxis(a, (axis1, axis2), (-2, -1))
    *batch, rows, columns = a.shape
    return reshape(a, (*batch, rows * columns))[..., _diagonal_of_flat(rows, columns, offset)]


@implements(np.linalg.diagonal)
def last_diagonal(x: Value, /, *, offset: int = 0) -> Value:
    return diagonal(x, offset, -2, -1)


def diagonal_matrices(vectors: Value, offset: int = 0) -> Value:
    """A matrix for each vector along the last axis, with that vector on a diagonal."""
    batch, side = vectors.shape[:-1], vectors.shape[-1] + abs(offset)
    flat = slice_scatter(vectors, keys=((..., _diagonal_of_flat(side, side, offset)),), shape=(*batch, side * side))
    return reshape(flat, (*batch, side, side))


@implements(np.diag)
def diag(v: Value, k: int = 0) -> Value:
    if v.ndim not in (1, 2):
        raise ShapeError(f"diag needs a vector or a matrix, but got shape {v.shape}")
    return diagonal_matrices(v, k) if v.ndim == 1 else diagonal(v, k)


@implements(np.diagflat)
def diagflat(v: Value, k: int = 0) -> Value:
    return diagonal_matrices(ravel(v), k)


@implements(np.trace)
def trace(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None) -> Value:
    return reductions.sum(diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.linalg.trace)
def last_trace(x: Value, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Value:
    return trace(x, offset, -2, -1, dtype)


def _on_or_below(m: Value, offset: int) -> Value:
    return np.tri(m.shape[-2:][0], m.shape[-1], offset, bool)  # A vector stands for a square of equal rows.


@implements(np.tril)
def tril(m: Value, k: int = 0) -> Value:
    return select(_on_or_below(m, k), m, m.dtype.type(0))


@implements(np.triu)
def triu(m: Value, k: int = 0) -> Value:
    return select(_on_or_below(m, k - 1), m.dtype.type(0), m)


def symmetrize(a: Value, upper: bool = False) -> Value:
    """The symmetric matrices defined by one triangle of `a`."""
    lower = _on_or_below(a, 0)
    return select(lower.T if upper else lower, a, a.mT)
