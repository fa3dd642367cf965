"""Linear systems, inverses and determinants."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops import reductions
from tinygrad_lite.ops.arithmetic import as_inexact, astype, select, stop_gradient
from tinygrad_lite.ops.chain_rule import chain
from tinygrad_lite.ops.einsum import einsum
from tinygrad_lite.ops.factorizations import (
    SlogdetResult,
    as_matrices,
    factor_types,
    lapack_dtype,
    square_type,
    svdvals,
    with_zeros,
)
from tinygrad_lite.ops.matrices import symmetrize
from tinygrad_lite.ops.primitive import ArrayType, ByPosition, Primitive, Value, implements
from tinygrad_lite.ops.scans import product_of_others
from tinygrad_lite.ops.shapes import as_arrays, moveaxis, ravel, reshape, shape_only


def _solve_vjp(g: Value, x: Value, a: Value, b: Value) -> list[Value]:
    g_b = solve_p(a.mT, g)
    return [-g_b @ x.mT, g_b]


def _cofactors(a: Value) -> Value:
    determinants = np.linalg.det(a)[..., None, None]
    singular = abs(determinants) < np.sqrt(np.finfo(a.dtype).tiny)
    result = determinants * np.linalg.inv(np.where(singular, np.eye(a.shape[-1], dtype=a.dtype), a)).mT
    if singular.any():  # There is no inverse to scale, but the singular values give the same without dividing.
        u, s, vh = np.linalg.svd(a[singular[..., 0, 0]])
        orientation = np.sign(np.linalg.det(u @ vh))[..., None, None]
        result[singular[..., 0, 0]] = orientation * (u * product_of_others(s)[..., None, :]) @ vh
    return result


def _cofactors_vjp(g: Value, y: Value, a: Value) -> Value:
    # sum(g * cofactors(a)) is the sum over i of the determinant of `a` with row i taken from g.
    replaced = np.eye(a.shape[-1], dtype=bool)[:, :, None]
    variants = select(replaced, g[..., None, :, :], a[..., None, :, :])
    return reductions.sum(select(replaced, 0, cofactors(variants)), -3)


def _slogdet_vjp(g: ByPosition, y: ByPosition, a: Value) -> Value:
    singular = y[0][..., None, None] == 0  # One singular matrix must not stop the gradient of the others.
    inverses = inv_p(select(singular, np.eye(a.shape[-1], dtype=a.dtype), a))
    return chain(with_zeros(g, y)[1][..., None, None], select(singular, np.nan, inverses.mT))


def _pinv_vjp(g: Value, p: Value, a: Value, cutoff: Value) -> Value:
    """Golub and Pereyra's formula, which holds while the rank stays the same."""
    columns, rows = g.mT @ p @ p.mT, p.mT @ (p @ g.mT)
    return columns - a @ (p @ columns) + rows - rows @ p @ a - p.mT @ (g @ p.mT)


def _solve_type(a: Value, b: Value) -> ArrayType:
    return np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:], lapack_dtype(a, b)


def _pinv_type(a: Value, cutoff: Value) -> ArrayType:
    np.broadcast_to(shape_only(cutoff.shape), a.shape[:-2])  # This raises unless there is one for each matrix.
    return shape_only(a.shape).mT.shape, lapack_dtype(a)


solve_p: Primitive = Primitive("solve", np.linalg.solve, joint_vjp=_solve_vjp, shape_rule=_solve_type)
inv_p = Primitive("inv", np.linalg.inv, lambda g, y, a: -y.mT @ g @ y.mT, shape_rule=square_type)
pinv_p = Primitive("pinv", np.linalg.pinv, _pinv_vjp, shape_rule=_pinv_type)
cofactors: Primitive = Primitive("cofactors", _cofactors, _cofactors_vjp, shape_rule=square_type)
det_p = Primitive(
    "det",
    np.linalg.det,
    lambda g, y, a: chain(g[..., None, None], cofactors(a)),
    shape_rule=lambda a: (a.shape[:-2], lapack_dtype(a)),
)
slogdet_p = Primitive(
    "slogdet", np.linalg.slogdet, _slogdet_vjp, multiple_results=True, shape_rule=lambda a: factor_types(a, (), ())
)


@implements(np.linalg.solve)
def solve(a: Value, b: Value) -> Value:
    a, b = as_arrays(a, b)
    a, b = as_matrices(a, "solve", square=True), as_inexact(b)
    if b.ndim == 0 or b.shape[-2 if b.ndim > 1 else 0] != a.shape[-1]:
        raise ShapeError(f"solve cannot use a right-hand side of shape {b.shape} with matrices of shape {a.shape}")
    return solve_p(a, b[:, None])[..., 0] if b.ndim == 1 else solve_p(a, b)


@implements(np.linalg.inv)
def inv(a: Value) -> Value:
    return inv_p(as_matrices(a, "inv", square=True))


@implements(np.linalg.det)
def det(a: Value) -> Value:
    return det_p(as_matrices(a, "det", square=True))


@implements(np.linalg.slogdet)
def slogdet(a: Value) -> Any:
    return SlogdetResult(*slogdet_p(as_matrices(a, "slogdet", square=True)))


def _default_rtol(a: Value) -> float:
    """The fraction of the largest singular value below which the others may be mere rounding."""
    return float(max(a.shape[-2:]) * np.finfo(a.dtype).eps)


@implements(np.linalg.pinv)
def pinv(a: Value, rcond: Value = None, hermitian: bool = False, *, rtol: Value = ...) -> Value:
    a = as_matrices(a, "pinv", square=hermitian)
    if rcond is None:
        rcond = 1e-15 if rtol is ... else _default_rtol(a) if rtol is None else rtol
    elif rtol is not ...:
        raise ValueError("rcond and rtol mean the same. Give only one.")
    return pinv_p(symmetrize(a) if hermitian else a, stop_gradient(rcond))


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Value, tol: Value = None, hermitian: bool = False, *, rtol: Value = None) -> Value:
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank takes tol or rtol, but not both.")
    if np.ndim(A) < 2:
        return astype(reductions.any(A), np.intp)
    values = np.linalg.svd(A, compute_uv=False, hermitian=hermitian)
    if tol is None:
        tol = reductions.max(values, -1, initial=0) * (_default_rtol(as_inexact(A)) if rtol is None else rtol)
    return reductions.count_nonzero(values > np.expand_dims(tol, -1), -1)


@implements(np.linalg.lstsq)
def lstsq(a: Value, b: Value, rcond: Value = None) -> tuple[Value, Value, Value, Value]:
    """As NumPy's, except that a tall matrix has residuals at any rank: shapes must not depend on values."""
    a, b = map(as_inexact, as_arrays(a, b))
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(f"lstsq cannot fit a matrix of shape {a.shape} to targets of shape {b.shape}")
    cutoff = _default_rtol(a) if rcond is None else select(rcond < 0, np.finfo(a.dtype).eps, rcond)
    solution, values = pinv(a, cutoff) @ b, svdvals(a)
    residuals = ravel(reductions.sum((b - a @ solution) ** 2, 0))
    rank = astype(reductions.count_nonzero(values > cutoff * values[:1]), np.int32)
    return solution, residuals if a.shape[0] > a.shape[1] else residuals[:0], rank, values


@implements(np.linalg.matrix_power)
def matrix_power(a: Value, n: int) -> Value:
    as_matrices(a, "matrix_power", square=True)
    if not isinstance(n, (int, np.integer)):
        raise TypeError(f"matrix_power needs an integer exponent, not {type(n).__name__}.")
    if n < 0:
        return matrix_power(inv(a), -n)
    if n < 2:
        return a if n else select(np.eye(a.shape[-1], dtype=bool), 1, np.zeros_like(a))
    even = matrix_power(a @ a, n // 2)
    return even @ a if n % 2 else even


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[Value]) -> Value:
    arrays = as_arrays(*arrays)
    shapes = [array.shape for array in arrays]
    if len(arrays) == 2:
        return np.dot(*arrays)
    if len(arrays) < 2 or any(left[-1:] != right[:1] for left, right in itertools.pairwise(shapes)):
        raise ShapeError(f"multi_dot needs at least two matrices whose inner extents are equal, but got {shapes}")
    labels = [[place, place + 1] for place in range(len(arrays))]
    labels[0], labels[-1] = labels[0][-len(shapes[0]) :], labels[-1][: len(shapes[-1])]
    return einsum(*[each for pair in zip(arrays, labels, strict=True) for each in pair])


@implements(np.linalg.tensorinv)
def tensorinv(a: Value, ind: int = 2) -> Value:
    if ind <= 0:
        raise ValueError(f"tensorinv needs a positive ind, not {ind}.")
    return reshape(inv(reshape(a, (math.prod(a.shape[:ind]), math.prod(a.shape[ind:])))), a.shape[ind:] + a.shape[:ind])


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Value, b: Value, axes: Sequence[int] | None = None) -> Value:
    a, b = as_arrays(a, b)
    if axes is not None:
        a = moveaxis(a, axes, range(-len(axes), 0))
    unknown = a.shape[b.ndim :]
    return reshape(solve(reshape(a, (b.size, math.prod(unknown))), ravel(b)), unknown)
