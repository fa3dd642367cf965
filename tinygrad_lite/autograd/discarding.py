"""Keeps a NaN or an infinity in discarded rows out of the gradients of matmuls, convolutions and linear systems.

Their VJPs cannot use `chain`, in which a zero cotangent wins over NaN. So such values are replaced in the operands
first. That costs a pass over them, which the engine skips until it has passed an op that discards values.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tinygrad_lite.ops import arithmetic, convolution, factorizations, indexing, linalg, products, rows, updates
from tinygrad_lite.ops.primitive import Primitive, Value
from tinygrad_lite.ops.quiet import quietly
from tinygrad_lite.state import Cell, read

DISCARDING = {arithmetic.discard, indexing.gather, rows.lookup, updates.update_set}


@quietly
def is_known_finite(value: Value) -> bool:
    """Whether a cheap test shows that all elements are finite. False for a traced value."""
    array = read(value) if isinstance(value, Cell) else value
    if type(array) is not np.ndarray:
        return False
    flat = array.ravel("K")
    return math.isfinite(flat.dot(flat))


def _sanitized(x: Value, is_used: Callable[[], Value]) -> Value:
    # Finite values stay even if they are unused, because a higher derivative may depend on them.
    return x if is_known_finite(x) else arithmetic.select(is_used() | np.isfinite(x), x, 0)


def _any(g: Value, *axes: int) -> Value:
    return np.any(g != 0, axes, keepdims=True)


def _for_matmul(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, ...]:
    return g, y, _sanitized(a, partial(_any, g, -1)), _sanitized(b, partial(_any, g, -2))


def _for_affine(g: Value, y: Value, x: Value, weight: Value, bias: Value) -> tuple[Value, ...]:
    return g, y, _sanitized(x, partial(_any, g, -1)), weight, bias


def _for_correlation(g: Value, y: Value, x: Value, kernel: Value, **options: Any) -> tuple[Value, ...]:
    def is_used() -> Value:
        window = np.ones((1, 1, 1, *kernel.shape[3:]), g.dtype)
        return convolution.input_vjp(_any(g, 1, 2).astype(g.dtype), y, x, window, **options) > 0

    return g, y, _sanitized(x, is_used), kernel


def _for_matrices(g: Value, *values: Value) -> tuple[Value, ...]:
    def sanitized(x: Value) -> Value:
        is_kept = _any(g, -2, -1) | np.all(np.isfinite(x), (-2, -1), keepdims=True)
        return arithmetic.select(is_kept, x, np.eye(*x.shape[-2:], dtype=x.dtype))

    return g, *[each if is_known_finite(each) else sanitized(each) for each in values]


# Each maps the arguments of a primitive's VJPs to ones without such values.
SANITIZERS: dict[Primitive, Callable[..., tuple[Value, ...]]] = {
    products.matmul_p: _for_matmul,
    products.affine_p: _for_affine,
    convolution.correlation: _for_correlation,
    **dict.fromkeys([linalg.solve_p, linalg.inv_p, factorizations.cholesky_p], _for_matrices),
}
