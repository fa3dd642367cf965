"""Random integers, categorical samples, choices and permutations."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_lite.autograd.tensor import Tensor, as_tensor, logits_of, wrap
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops.activations import as_floating
from tinygrad_lite.ops.checks import require
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.random.continuous import random, standard_exponential
from tinygrad_lite.random.delegated import sample_with_numpy
from tinygrad_lite.random.stream import (
    checked_size,
    gumbels,
    next_bits,
    numpy_generator,
    sample_shape,
    uniforms,
)
from tinygrad_lite.state import read

# Up to this many trials are sampled one by one, which compiles to native code.
_FEW_TRIALS = 32


def integers(
    low: Value, high: Value = None, size: Any = None, dtype: DTypeLike = np.int64, endpoint: bool = False
) -> Tensor:
    """Integers from `low` up to `high`, or from 0 up to `low`. The upper end counts only with `endpoint`."""
    low, high = (0, low) if high is None else (low, high)
    first, last = np.broadcast_arrays(as_tensor(low), as_tensor(high if endpoint else np.subtract(high, 1)))
    if first.dtype.kind == "f" or last.dtype.kind == "f" or np.dtype(dtype).kind == "f":
        raise TypeError("integers needs whole bounds and an integer dtype. For fractions, use uniform.")
    least, most = _limits(dtype)
    first, last = first.astype(np.int64), last.astype(np.int64)
    valid = (least <= first) & (first <= last) & (last <= most)
    first = require(first, valid, f"integers got a range from {{value}} that is empty or outside {np.dtype(dtype)}.")
    shape = sample_shape(size, first)
    span = (last - first).astype(np.uint64) + 1
    bits = wrap(next_bits(shape))
    offsets = np.where(span == 0, bits, bits % span)  # The span of all 2⁶⁴ numbers wraps around to 0.
    return as_tensor(first + offsets.astype(np.int64), dtype)


def binomial(n: Value, p: Value, size: Any = None) -> Tensor:
    """The number of successes in `n` trials. With `n=1`, a mask."""
    if type(n) is not int or not 0 <= n <= _FEW_TRIALS:
        return sample_with_numpy("binomial", size, n, p)
    p = as_tensor(p)
    p = require(p, (p >= 0) & (p <= 1), "A probability lies between 0 and 1, but got {value}")
    return as_tensor((random((n, *sample_shape(size, p))) < p).sum(0))


def categorical(logits: Value, size: Any = None) -> Tensor:
    """A class for each row of logits, with the probability that `softmax` gives it. A logit of -inf is never drawn.

    The classes are on the last axis. As in the losses, a result of `softmax` stands for its logits.

    >>> categorical([[0.0, -np.inf], [-np.inf, 0.0]])
    Tensor([0, 1])
    """
    logits = as_tensor(logits)
    carried = logits_of(logits, "softmax")
    scores = as_floating(read(logits if carried is None else carried))
    if not scores.shape or not scores.shape[-1]:
        raise ShapeError(f"categorical needs a logit for each class on the last axis, but got shape {scores.shape}")
    largest = scores.max(-1, keepdims=True)
    message = "categorical needs a finite largest logit in each row, but got {value}. Allow at least one class."
    scores = scores - require(largest, np.isfinite(largest), message)  # Huge logits would round the noise away.
    # The Gumbel-max trick.
    shape = (*checked_size(size, scores.shape[:-1]), scores.shape[-1])
    return wrap((scores + gumbels(shape, np.result_type(scores.dtype, np.float32))).argmax(-1))


def permutation(x: Value, axis: int = 0) -> Tensor:
    """`x` shuffled along an axis, or for an integer the numbers below it in random order."""
    x = _population(x)
    return as_tensor(np.take(x, np.argsort(wrap(next_bits((x.shape[axis],)))), axis))


def permuted(x: Value, *, axis: int | None = None) -> Tensor:
    """`x` with each slice along `axis` shuffled on its own, or with all elements shuffled."""
    x = as_tensor(x)
    return as_tensor(np.take_along_axis(x, np.argsort(wrap(next_bits(x.shape)), axis), axis).reshape(x.shape))


def shuffle(x: Any, axis: int = 0) -> None:
    """Put a leaf Tensor, an array or a list into random order, in place."""
    if isinstance(x, Tensor):
        x.assign(permutation(x, axis))
    else:
        numpy_generator().shuffle(x, axis)


def choice(
    a: Value, size: Any = None, replace: bool = True, p: Value = None, axis: int = 0, shuffle: bool = True
) -> Tensor:
    """A sample of `a` along an axis, or of the numbers below it. It comes in random order, whatever `shuffle` is."""
    items, shape = _population(a), sample_shape(size)
    count, wanted = items.shape[axis], math.prod(shape)
    if wanted > count and not (replace and count):
        raise ValueError(f"choice cannot take {wanted} of {count} items with replace={replace}.")
    if p is None:
        indices = integers(max(count, 1), size=shape) if replace else permutation(count)[:wanted]
    elif replace:
        totals = _probabilities(p, count, 1).cumsum()
        indices = wrap(np.searchsorted(totals / totals[-1], uniforms(shape, np.float64), "right"))
    else:  # Sorting exponentials divided by the weights equals sampling one by one (Efraimidis and Spirakis).
        indices = np.argsort(standard_exponential(count, np.float64) / _probabilities(p, count, wanted))[:wanted]
    indices = indices if indices.shape == shape else indices.reshape(shape)
    return as_tensor(np.take(items, indices, axis) if np.ndim(a) else indices)


def _limits(dtype: Any) -> tuple[int, int]:
    return (0, 1) if np.dtype(dtype) == bool else (np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1))


def _population(a: Value) -> Tensor:
    return wrap(np.arange(operator.index(a))) if np.ndim(a) == 0 else as_tensor(a)


def _probabilities(p: Value, count: int, needed: int) -> Value:
    p = read(as_tensor(p, np.float64))
    if p.shape != (count,):
        raise ShapeError(
            f"choice needs a probability for each of {count} items, but got shape {p.shape}. "
            "To draw a class for each row, use categorical."
        )
    # The tolerance is for probabilities that were computed in float32.
    valid = (p >= 0) & (abs(p.sum() - 1) < 1e-3) & ((p > 0).sum() >= needed)
    return abs(require(p, valid, f"p must add up to 1, with no negative values and at least {needed} above 0."))
