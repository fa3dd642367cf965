"""Cholesky, eigenvalue, singular value and QR factorizations.

A primitive has one result, so the factors of each matrix are packed into one vector and then cut apart.
"""

import functools
import math
import operator
from typing import Any

import numpy as np

from tinygrad_lite.ops import reductions
from tinygrad_lite.ops.arithmetic import as_inexact, select, stop_gradient
from tinygrad_lite.ops.chain_rule import chain, chain_over
from tinygrad_lite.ops.indexing import slice_p
from tinygrad_lite.ops.matrices import diagonal_matrices, symmetrize, tril
from tinygrad_lite.ops.primitive import Primitive, Shape, Value, implements
from tinygrad_lite.ops.shapes import concatenate, reshape_p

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


def pack(factors: Any, batch: Shape) -> Value:
    """Several results for each matrix of a batch, as one vector for each."""
    return np.concatenate([each.reshape(*batch, math.prod(each.shape[len(batch) :])) for each in factors], -1)


def _unpack(packed: Value, *shapes: Shape) -> list[Value]:
    factors, start = [], 0
    for shape in shapes:
        stop = start + math.prod(shape)
        piece = slice_p(packed, key=(..., slice(start, stop)))
        factors.append(piece if len(shape) == 1 else reshape_p(piece, shape=packed.shape[:-1] + shape))
        start = stop
    return factors


def _svd_factors(packed: Value, a: Value, full: bool) -> list[Value]:
    m, n = a.shape[-2:]
    k = min(m, n)
    return _unpack(packed, (m, m if full else k), (k,), (n if full else k, n))


def _qr_factors(packed: Value, a: Value, full: bool) -> list[Value]:
    m, n = a.shape[-2:]
    k = m if full else min(m, n)
    return _unpack(packed, (m, k), (k, n))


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


def _eigh_vjp(g: Value, y: Value, a: Value, triangle: str) -> Value:
    """The VJP for the eigenvectors. The eigenvalues are read through `eigenvalues`, which has its own."""
    vectors, g_vectors = _eigenvectors(y, a), _eigenvectors(g, a)
    projected = vectors.mT @ g_vectors
    return vectors @ _divide_by_gaps((projected - projected.mT) / 2, eigenvalues(a, y), g_vectors) @ vectors.mT


def _eigenvalues(a: Value, packed: Value) -> Value:
    return packed[..., : a.shape[-1]]


def _eigenvectors(packed: Value, a: Value) -> Value:
    return reshape_p(slice_p(packed, key=(..., slice(a.shape[-1], None))), shape=a.shape)


def _eigenvalues_vjp(g: Value, y: Value, a: Value, packed: Value) -> Value:
    vectors = _eigenvectors(packed, a)
    return (vectors * g[..., None, :]) @ vectors.mT


def _svd_vjp(g: Value, y: Value, a: Value, full: bool, hermitian: bool) -> Value:
    (u, s, vh), (g_u, g_s, g_vh) = _svd_factors(y, a, full), _svd_factors(g, a, full)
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


def _qr_vjp(g: Value, y: Value, a: Value, full: bool) -> Value:
    (q, r), (g_q, g_r), k = _qr_factors(y, a, full), _qr_factors(g, a, full), min(a.shape[-2:])
    q, g_q = _leading_columns(q, g_q, k)
    # Columns of a wide matrix beyond the first k do not affect q. They are just multiplied by its transpose.
    square, g_square, g_rest = r[..., :k, :k], g_r[..., :k, :k], g_r[..., :k, k:]
    g_q = g_q + a[..., k:] @ g_rest.mT
    scaled = g_q + q @ symmetrize(square @ g_square.mT - g_q.mT @ q)
    return concatenate([np.linalg.solve(square, scaled.mT).mT, q @ g_rest], -1)


# The first two take symmetric matrices. The signs of the eigenvectors depend on the triangle that LAPACK reads.
cholesky_p = Primitive("cholesky", np.linalg.cholesky, _cholesky_vjp)
packed_eigh = Primitive("eigh", lambda a, triangle: pack(np.linalg.eigh(a, triangle), a.shape[:-2]), _eigh_vjp)
# Their VJP bypasses that of `packed_eigh`, which saves most of the work unless the vectors are used too.
eigenvalues = Primitive("eigenvalues", _eigenvalues, _eigenvalues_vjp, definition=_eigenvalues)
packed_svd = Primitive(
    "svd", lambda a, full, hermitian: pack(np.linalg.svd(a, full, True, hermitian), a.shape[:-2]), _svd_vjp
)
packed_qr = Primitive(
    "qr", lambda a, full: pack(np.linalg.qr(a, "complete" if full else "reduced"), a.shape[:-2]), _qr_vjp
)


@implements(np.linalg.cholesky)
def cholesky(a: Value, /, *, upper: bool = False) -> Value:
    lower = cholesky_p(symmetrize(as_matrices(a, "cholesky", square=True), upper))
    return lower.mT if upper else lower


@implements(np.linalg.eigh)
def eigh(a: Value, UPLO: str = "L") -> Any:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f"UPLO must be 'L' or 'U', not {UPLO!r}.")
    a = symmetrize(as_matrices(a, "eigh", square=True), UPLO.upper() == "U")
    packed = packed_eigh(a, triangle=UPLO.upper())
    return EighResult(eigenvalues(a, packed), _eigenvectors(packed, a))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Value, UPLO: str = "L") -> Value:
    return eigh(a, UPLO).eigenvalues


@implements(np.linalg.svd)
def svd(a: Value, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    a = as_matrices(a, "svd", square=hermitian)
    full = full_matrices and compute_uv
    packed = packed_svd(symmetrize(a) if hermitian else a, full=full, hermitian=hermitian)
    factors = SVDResult(*_svd_factors(packed, a, full))
    return factors if compute_uv else factors.S


@implements(np.linalg.svdvals)
def svdvals(x: Value, /) -> Value:
    return svd(x, compute_uv=False)


@implements(np.linalg.qr)
def qr(a: Value, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr on Tensors has the modes 'reduced', 'complete' and 'r', but not {mode!r}.")
    a, full = as_matrices(a, "qr"), mode == "complete"
    factors = QRResult(*_qr_factors(packed_qr(a, full=full), a, full))
    return factors.R if mode == "r" else factors
