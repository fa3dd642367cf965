"""Continuous distributions, reparameterized from uniform samples so that gradients reach every parameter."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_lite.autograd.tensor import Tensor, as_tensor, wrap
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops.checks import require
from tinygrad_lite.ops.primitive import Shape, Value
from tinygrad_lite.random.stream import exponentials, gumbels, sample_shape, uniforms


def random(size: Any = None, dtype: DTypeLike = np.float32) -> Tensor:
    """Uniform numbers in [0, 1)."""
    return wrap(uniforms(sample_shape(size), dtype))


def uniform(low: Value = 0.0, high: Value = 1.0, size: Any = None) -> Tensor:
    """Uniform numbers between `low` and `high`."""
    high = as_tensor(high) if isinstance(high, (list, tuple)) else high
    return as_tensor(low + random(sample_shape(size, low, high)) * (high - low), np.float32)


def standard_normal(size: Any = None, dtype: DTypeLike = np.float32) -> Tensor:
    """Normal numbers with mean 0 and standard deviation 1, by the Box-Muller transform."""
    shape = sample_shape(size)
    radius = np.sqrt(2 * exponentials(shape, dtype))
    return wrap(radius * np.cos(2 * math.pi * uniforms(shape, dtype)))


def normal(loc: Value = 0.0, scale: Value = 1.0, size: Any = None) -> Tensor:
    """Normal numbers with mean `loc` and standard deviation `scale`."""
    return location_scale(standard_normal, loc, scale, size)


def lognormal(mean: Value = 0.0, sigma: Value = 1.0, size: Any = None) -> Tensor:
    """Numbers whose logarithm is normal."""
    return as_tensor(np.exp(normal(mean, sigma, size)))


def multivariate_normal(mean: Value, cov: Value, size: Any = None) -> Tensor:
    """Normal vectors with a positive definite covariance matrix."""
    mean, factor = as_tensor(mean, np.float32), np.linalg.cholesky(as_tensor(cov, np.float64)).astype(np.float32)
    if mean.ndim != 1 or factor.shape != mean.shape * 2:
        raise ShapeError(f"A mean of shape {mean.shape} does not go with a covariance of shape {factor.shape}")
    return as_tensor(mean + standard_normal(sample_shape(size) + mean.shape) @ factor.T)


def standard_exponential(size: Any = None, dtype: DTypeLike = np.float32) -> Tensor:
    """Exponential numbers with mean 1."""
    return wrap(exponentials(sample_shape(size), dtype))


def exponential(scale: Value = 1.0, size: Any = None) -> Tensor:
    """Exponential numbers with mean `scale`."""
    return location_scale(standard_exponential, 0.0, scale, size)


def laplace(loc: Value = 0.0, scale: Value = 1.0, size: Any = None) -> Tensor:
    """Samples from the Laplace (double exponential) distribution."""
    return location_scale(lambda shape: standard_exponential(shape) - standard_exponential(shape), loc, scale, size)


def gumbel(loc: Value = 0.0, scale: Value = 1.0, size: Any = None) -> Tensor:
    """Samples from the Gumbel (type I extreme value) distribution."""
    return location_scale(lambda shape: wrap(gumbels(shape, np.float32)), loc, scale, size)


def logistic(loc: Value = 0.0, scale: Value = 1.0, size: Any = None) -> Tensor:
    """Samples from the logistic distribution, whose CDF is the sigmoid."""
    return location_scale(lambda shape: gumbel(size=shape) - gumbel(size=shape), loc, scale, size)


def rayleigh(scale: Value = 1.0, size: Any = None) -> Tensor:
    """Samples from the Rayleigh distribution: the norm of two normal samples with standard deviation `scale`."""
    return location_scale(lambda shape: np.sqrt(2 * standard_exponential(shape)), 0.0, scale, size)


def location_scale(standard: Callable[[Shape], Value], loc: Value, scale: Value, size: Any) -> Tensor:
    """A draw of `standard(shape)`, scaled and shifted."""
    scale = as_tensor(scale, np.float32)
    scale = require(scale, ~(scale < 0), "A scale cannot be negative, but got {value}")
    return as_tensor(standard(sample_shape(size, loc, scale)) * scale + loc, np.float32)
