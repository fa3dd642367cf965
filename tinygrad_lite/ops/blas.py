"""Eager matmul through BLAS, with fast paths for a few rows times a large matrix, as in an RNN step."""

import functools

import numpy as np

from tinygrad_lite.ops.primitive import Value

_FEW_ROWS, _LARGE_MATRIX = 32, 1 << 15
_BLOCK_ROWS = 8
_AVX512_CORES = "SkylakeX", "Cooperlake", "SapphireRapids"  # As OpenBLAS names them.


@functools.cache
def _has_small_matrix_kernels() -> bool:
    """Whether BLAS runs small matmuls on one thread and without packing, as OpenBLAS does with AVX-512."""
    import threadpoolctl  # noqa: PLC0415

    libraries = [each for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"]
    return bool(libraries) and all(each.get("architecture") in _AVX512_CORES for each in libraries)


def multiply_matrices(a: Value, b: Value) -> Value:
    """`a @ b`, for arrays with at least two axes."""
    if a.shape[-1] == 1 == b.shape[-2]:  # NumPy does not hand outer products to BLAS, and its own loop is slow.
        return a * b
    if a.ndim != 2 or b.ndim != 2:
        return np.matmul(a, b)
    if len(a) <= _FEW_ROWS and b.size >= _LARGE_MATRIX:
        if _suits_small_matrix_kernels(a, b):  # They neither pack `b` nor split the rows over cores.
            return np.matmul(a.reshape(-1, _BLOCK_ROWS, a.shape[1]), b).reshape(len(a), -1)
        if b.flags.f_contiguous:  # The other way round, BLAS need not transpose it.
            return np.ascontiguousarray(np.matmul(b.T, a.T).T)
    return a.dot(b) if a.size < 4096 else np.matmul(a, b)  # `dot` starts up more quickly.


def _suits_small_matrix_kernels(a: Value, b: Value) -> bool:
    """Whether OpenBLAS uses those kernels for each block of rows. A transposed `b` must also be narrow."""
    fits = b.nbytes <= 1 << 18 and (b.flags.c_contiguous or b.shape[1] <= 128)
    return fits and len(a) > _BLOCK_ROWS and len(a) % _BLOCK_ROWS == 0 and _has_small_matrix_kernels()
