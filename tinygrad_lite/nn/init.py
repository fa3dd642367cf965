"""Initial weights. An initialiser is any function from a shape, `(out, in, ...)`, to a Tensor or an array."""

import math
from collections.abc import Callable

import numpy as np

from tinygrad_lite import random
from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.ops.primitive import Shape, Value

type Initializer = Callable[[Shape], Value]


def zeros(shape: Shape) -> Tensor:
    """All zeros."""
    return Tensor(np.zeros(shape, np.float32))


def ones(shape: Shape) -> Tensor:
    """All ones."""
    return Tensor(np.ones(shape, np.float32))


def normal(shape: Shape, std: float = 1.0) -> Tensor:
    """Normally distributed values. Set the standard deviation with `functools.partial(init.normal, std=0.02)`."""
    return random.normal(0.0, std, shape)


def glorot_uniform(shape: Shape) -> Tensor:
    """Variance 2 / (fan in + fan out), which preserves the scale of signals in linear, tanh and sigmoid layers."""
    return _uniform(shape, 2 / sum(_fans(shape)))


def he_uniform(shape: Shape) -> Tensor:
    """Variance 2 / fan in, which makes up for the half of its input that a rectifier discards."""
    return _uniform(shape, 2 / _fans(shape)[0])


def glorot_normal(shape: Shape) -> Tensor:
    """Normal numbers with the variance of `glorot_uniform`."""
    return normal(shape, math.sqrt(2 / sum(_fans(shape))))


def he_normal(shape: Shape) -> Tensor:
    """Normal numbers with the variance of `he_uniform`."""
    return normal(shape, math.sqrt(2 / _fans(shape)[0]))


def orthogonal(shape: Shape) -> Tensor:
    """Orthonormal rows, or columns if there are fewer of those."""
    draws = normal((shape[0], math.prod(shape[1:]))).numpy().astype(np.float64)
    left, _, right = np.linalg.svd(draws, full_matrices=False)
    return Tensor((left @ right).reshape(shape), dtype=np.float32)


def _fans(shape: Shape) -> tuple[int, int]:
    return max(1, math.prod(shape[1:])), shape[0] * math.prod(shape[2:])


def _uniform(shape: Shape, variance: float) -> Tensor:
    bound = math.sqrt(3 * variance)
    return random.uniform(-bound, bound, shape)
