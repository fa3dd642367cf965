"""Recovers how a constant depends on the batch size, from its values at several sizes."""

import bisect
import math
from collections.abc import Sequence

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Array
from tinygrad_lite.compiler.ir.graph import hashable
from tinygrad_lite.export.terms import Term, apply, constant, reshape, with_depth
from tinygrad_lite.ops.quiet import quietly

_FLOAT = np.dtype(np.float64)
# Besides a polynomial p, a float may be 1 / p, as in a mean, or √p or 1 / √p, as in a scale.
_EXPONENTS = 1, -1, 0.5, -0.5
_MODERATE_SIZE = 2000


class NoPattern(Exception):
    """The values follow none of the known patterns."""


class Constants:
    """Makes terms for arrays of one rank and dtype, given at each of `sizes`. `batch` is the size at run time."""

    def __init__(self, sizes: Sequence[int], batch: Term) -> None:
        self._sizes, self._batch = sizes, batch
        self._known: dict[object, Term] = {}

    def term(self, arrays: Sequence[Array]) -> Term:
        """A term that gives each of the arrays at its batch size."""
        is_fixed = all(_equal(array, arrays[0]) for array in arrays)
        key = hashable(arrays[0] if is_fixed else arrays)
        if key not in self._known:
            self._known[key] = with_depth(constant(arrays[0]) if is_fixed else self._batch_dependent(arrays), 0)
        return self._known[key]

    def _batch_dependent(self, arrays: Sequence[Array]) -> Term:
        return self._variable_shape(arrays) if len({array.shape for array in arrays}) > 1 else self._formula(arrays)

    def _variable_shape(self, arrays: Sequence[Array]) -> Term:
        """An array that repeats along the axes that grow, like `np.zeros`, or that counts, like `np.arange`."""
        shapes = np.array([array.shape for array in arrays], np.int64)
        grows = (shapes != shapes[0]).any(axis=0)
        slices = [np.asarray(array[tuple([slice(1 if each else None) for each in grows])]) for array in arrays]
        if all(_equal(np.broadcast_to(first, array.shape), array) for first, array in zip(slices, arrays, strict=True)):
            return apply("Expand", self.term(slices), self.term(list(shapes)))
        return reshape(self._arithmetic_progression(arrays, int(grows.argmax())), self.term(list(shapes)))

    def _arithmetic_progression(self, arrays: Sequence[Array], axis: int) -> Term:
        """An array with a block for each row of the batch, where each block is the one before plus a step."""
        pairs, dtype = list(zip(self._sizes, arrays, strict=True)), arrays[0].dtype
        if dtype.kind == "b" or any(array.shape[axis] % size or not array.size for size, array in pairs):
            raise NoPattern
        blocks = [array.reshape(math.prod(array.shape[:axis]), size, -1) for size, array in pairs]
        step = blocks[-1][:, 1:2] - blocks[-1][:, :1]
        for each in blocks:
            rows = np.arange(each.shape[1]).astype(dtype)[:, None]
            if each.shape[::2] != step.shape[::2] or not _equal(each[:, :1] + rows * step, each):
                raise NoPattern
        column = apply("Cast", reshape(apply("Range", 0, self._batch, 1), (-1, 1)), to=dtype)
        return apply("Add", self.term([each[:, :1] for each in blocks]), apply("Mul", column, step))

    def _formula(self, arrays: Sequence[Array]) -> Term:
        """An array of a fixed shape, whose values are a power of a polynomial in the batch size."""
        values, is_float = np.stack(arrays), arrays[0].dtype.kind == "f"
        for degree in (1, 2):
            for exponent in _EXPONENTS if is_float else (1,):
                if (coefficients := _fit_polynomial(self._sizes, values, degree, exponent)) is not None:
                    term = self._polynomial(coefficients)
                    term = term if exponent == 1 else apply("Pow", term, _FLOAT.type(exponent))
                    return term if coefficients.dtype == values.dtype else apply("Cast", term, to=values.dtype)
        raise NoPattern

    def _polynomial(self, coefficients: Array) -> Term:
        batch = apply("Cast", self._batch, to=_FLOAT) if coefficients.dtype == _FLOAT else self._batch
        term = constant(coefficients[0])
        for coefficient in coefficients[1:]:
            term = apply("Add", apply("Mul", term, batch), coefficient)
        return term


@quietly
def _fit_polynomial(sizes: Sequence[int], values: Array, degree: int, exponent: float) -> Array | None:
    """Coefficients, highest first, that are found from a few sizes and hold at all the others too."""
    powers, flat = np.vander(sizes, degree + 1), values.reshape(len(sizes), -1)
    # Far apart, so that rounding in the values is not magnified, yet not so large that it hides the lower powers.
    moderate = bisect.bisect(sizes, _MODERATE_SIZE)
    chosen = [0, *range(moderate - degree, moderate)]
    coefficients = np.linalg.solve(powers[chosen], flat[chosen].astype(_FLOAT) ** (1 / exponent))
    if values.dtype.kind == "f":
        fits = np.allclose((powers @ coefficients) ** exponent, flat, rtol=16 * np.finfo(values.dtype).eps, atol=0)
    else:
        coefficients = np.rint(coefficients).astype(np.int64)
        fits = np.array_equal(powers @ coefficients, flat)
    return coefficients.reshape(degree + 1, *values.shape[1:]) if fits else None


def _equal(a: Array, b: Array) -> bool:
    return a is b or np.array_equal(a, b, equal_nan=True)
