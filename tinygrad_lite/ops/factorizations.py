"""Cholesky, eigenvalue, singular value and QR factorizations."""

import functools
import operator
from typing import Any

import numpy as np

from tinygrad_lite.ops import reductions
from tinygrad_lite.ops.arithmetic import as_inexact, select, stop_gradient
from tinygrad_lite.ops.chain_rule import chain, chain_over
from tinygrad_lite.ops.matrices import diagonal_matrices, symmetrize, tril
from tinygrad_lite.ops.primitive import ArrayType, ByPosition, Primitive, Shape, Value, implements
from tinygrad_lite.ops.shape_rules import probed_dtype
from tinygrad_lite.ops.shapes import concatenate

# NumPy returns these types but does not export them.
EighResult: Any = type(np.linalg.eigh(np.empty((0, 1, 1))))
QRResult: Any = type(np.linalg.qr(np.empty((0, 1, 1))))
SVDResult: Any = type(np.linalg.svd(np.empty((0, 1, 1))))
SlogdetResult: Any = type(np.linalg.slogdet(np.empty((0, 1, 1))))
# Eigenvalues and singular values are known to within this many rounding errors of the largest one.
_ROUNDING_ERRORS = 16


def as_matrices(a: Value, name: str, *, square: bool = False) -> Value:
    """`a` as floats, if its last two axes are matrices."""
    a = as_inexact(a)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise np.linalg.LinAlgError(f"{name} needs {'square ' * square}matrices, but got shape {a.shape}")
    return a


def lapack_dtype(*matrices: Value) -> np.dtype[Any]:
    """The dtype of a result of LAPACK's, or NumPy's error for a dtype that it lacks."""
    return np.result_type(*[probed_dtype(np.linalg.det, np.empty((0, 0), each.dtype)) for each in matrices])


def factor_types(a: Value, *shapes: Shape) -> list[ArrayType]:
    """The types of results that have the given shapes for each matrix of `a`."""
    return [(a.shape[:-2] + shape, lapack_dtype(a)) for shape in shapes]


def square_type(a: Value) -> ArrayType:
    """The shape rule for a function from square matrices to square matrices."""
    return a.shape, lapack_dtype(a)


def _eigh_types(a: Value, UPLO: str) -> list[ArrayType]:
    return factor_types(a, a.shape[-1:], a.shape[-2:])


def _svd_types(a: Value, full_matrices: bool, hermitian: bool) -> list[ArrayType]:
    (m, n), k = a.shape[-2:], min(a.shape[-2:])
    return factor_types(a, (m, m if full_matrices else k), (k,), (n if full_matrices else k, n))


def _qr_types(a: Value, mode: str) -> list[ArrayType]:
    m, n = a.shape[-2:]
    k = m if mode == "complete" else min(m, n)
    return factor_types(a, (m, k), (k, n))


def with_zeros(g: ByPosition, y: ByPosition) -> list[Value]:
    """The cotangent of each result, with zeros for those that have none."""
    return [g[position] if position in g else np.zeros_like(result) for position, result in y.items()]


def _resolution(values: Value) -> Value:
    """The distance below which two eigenvalues or singular values may differ by rounding alone."""
    largest = reductions.max(abs(stop_gradient(values)), -1, keepdims=True, initial=0)
    return largest[..., None] * float(_ROUNDING_ERRORS * np.finfo(values.dtype).eps)


def _divide_by_gaps(numerators: Value, values: Value, *g_vectors: Value) -> Value:
    """numerators[i, j] / (values[j] - values[i]), with 0 on the diagonal.

    The vectors of a repeated value have no derivative. If one is used this gives NaN, although the numerator may be 0.
    """
    gaps = select(np.eye(values.shape[-1], dtype=bool), np.inf, values[..., None, :] - values[..., None])
    used = functools.reduce(operator.or_, [reductions.any(g, -2, keepdims=True) for g in g_vectors])
    undefined = (abs(gaps) <= _resolution(values)) & (used | used.mT)
    return chain_over(numerators, gaps) * select(undefined, gaps.dtype.type(np.nan), gaps.dtype.type(1))


def _leading_columns(basis: Value, g: Value, count: int) -> tuple[Value, Value]:
    """The leading columns of an orthogonal matrix and their cotangent, with that of the other columns folded in.

    The other columns change only as needed to stay orthogonal to the leading ones.
    """
    if basis.shape[-1] == count:
        return basis, g
    leading = basis[..., :count]
    return leading, g[..., :count] - basis[..., count:] @ (g[..., count:].mT @ leading)


def _cholesky_vjp(g: Value, lower: Value, a: Value) -> Value:
    inner = tril(lower.mT @ g) * (1 - np.eye(a.shape[-1], dtype=a.dtype) / 2)
    return np.linalg.solve(lower.mT, np.linalg.solve(lower.mT, inner).mT)


def _eigh_vjp(g: ByPosition, y: ByPosition, a: Value, UPLO: str) -> Value:
    (values, vectors), (g_values, g_vectors) = y.values(), with_zeros(g, y)
    scaled = vectors * g_values[..., None, :]
    if 1 in g:  # The eigenvectors are used.
        projected = vectors.mT @ g_vectors
        scaled = scaled + vectors @ _divide_by_gaps((projected - projected.mT) / 2, values, g_vectors)
    return scaled @ vectors.mT


def _svd_vjp(g: ByPosition, y: ByPosition, a: Value, full_matrices: bool, hermitian: bool) -> Value:
    (u, s, vh), (g_u, g_s, g_vh) = y.values(), with_zeros(g, y)
    (u, g_u), (v, g_v) = _leading_columns(u, g_u, s.shape[-1]), _leading_columns(vh.mT, g_vh.mT, s.shape[-1])
    left, right, row = u.mT @ g_u, v.mT @ g_v, s[..., None, :]
    rotation = chain_over((left - left.mT) * row + row.mT * (right - right.mT), row + row.mT)
    rotation = _divide_by_gaps(rotation, s, g_u, g_v)
    result = u @ (diagonal_matrices(g_s) + rotation) @ v.mT
    # A rectangular matrix adds a term outside the span of its longer singular vectors. That term is undefined for a
    # singular value of 0.
    if a.shape[-2] == a.shape[-1]:
        return result
    inverses = select(row <= _resolution(s), np.nan, 1 / row)
    if a.shape[-2] > a.shape[-1]:
        return result + chain(g_u - u @ left, inverses) @ v.mT
    return result + u @ chain(g_v - v @ right, inverses).mT


def _qr_vjp(g: ByPosition, y: ByPosition, a: Value, mode: str) -> Value:
    (q, r), (g_q, g_r), k = y.values(), with_zeros(g, y), min(a.shape[-2:])
    q, g_q = _leading_columns(q, g_q, k)
    # Columns of a wide matrix beyond the first k do not affect q. They are just multiplied by its transpose.
    square, g_square, g_rest = r[..., :k, :k], g_r[..., :k, :k], g_r[..., :k, k:]
    g_q = g_q + a[..., k:] @ g_rest.mT
    scaled = g_q + q @ symmetrize(square @ g_square.mT - g_q.mT @ q)
    return concatenate([np.linalg.solve(square, scaled.mT).mT, q @ g_rest], -1)


# The first two take symmetric matrices. The signs of the eigenvectors depend on the triangle that LAPACK reads.
cholesky_p = Primitive("cholesky", np.linalg.cholesky, _cholesky_vjp, shape_rule=square_type)
eigh_p = Primitive("eigh", np.linalg.eigh, _eigh_vjp, multiple_results=True, shape_rule=_eigh_types)
svd_p = Primitive("svd", np.linalg.svd, _svd_vjp, multiple_results=True, shape_rule=_svd_types)
qr_p = Primitive("qr", np.linalg.qr, _qr_vjp, multiple_results=True, shape_rule=_qr_types)


@implements(np.linalg.cholesky)
def cholesky(a: Value, /, *, upper: bool = False) -> Value:
    lower = cholesky_p(symmetrize(as_matrices(a, "cholesky", square=True), upper))
    return lower.mT if upper else lower


@implements(np.linalg.eigh)
def eigh(a: Value, UPLO: str = "L") -> Any:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f"UPLO must be 'L' or 'U', not {UPLO!r}.")
    a = symmetrize(as_matrices(a, "eigh", square=True), UPLO.upper() == "U")
    return EighResult(*eigh_p(a, UPLO=UPLO.upper()))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Value, UPLO: str = "L") -> Value:
    return eigh(a, UPLO).eigenvalues


@implements(np.linalg.svd)
def svd(a: Value, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    a = as_matrices(a, "svd", square=hermitian)
    a = symmetrize(a) if hermitian else a
    factors = SVDResult(*svd_p(a, full_matrices=full_matrices and compute_uv, hermitian=hermitian))
    return factors if compute_uv else factors.S


@implements(np.linalg.svdvals)
def svdvals(x: Value, /) -> Value:
    return svd(x, compute_uv=False)


@implements(np.linalg.qr)
def qr(a: Value, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr on Tensors has the modes 'reduced', 'complete' and 'r', but not {mode!r}.")
    factors = QRResult(*qr_p(as_matrices(a, "qr"), mode="reduced" if mode == "r" else mode))
    return factors.R if mode == "r" else factors
