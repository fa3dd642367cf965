"""Activation functions that NumPy lacks. All are stable at any magnitude."""

import math

import numpy as np

from tinygrad_lite.ops import reductions
from tinygrad_lite.ops.arithmetic import astype, select, stop_gradient
from tinygrad_lite.ops.chain_rule import chain
from tinygrad_lite.ops.exponentials import exp, expm1, log, log1p
from tinygrad_lite.ops.primitive import Operand, Primitive, Shape, Value, as_array
from tinygrad_lite.ops.quiet import quietly
from tinygrad_lite.ops.shapes import Axes, squeeze
from tinygrad_lite.ops.special import normal_cdf, normal_density
from tinygrad_lite.ops.temporaries import blocked


def _relu(x: Value) -> Value:
    return np.maximum(x, 0)


@quietly
def _sigmoid(x: Value) -> Value:
    return 1 / (1 + np.exp(-x))


def _softplus(x: Value) -> Value:
    return np.maximum(x, 0) + log1p(exp(-abs(x)))


# These are primitives because differentiating their formulas would overflow, or go wrong at the kink at 0.
relu_p = Primitive("relu", _relu, lambda g, y, x: chain(g, y > 0), definition=_relu)
sigmoid_p = Primitive("sigmoid", _sigmoid, lambda g, y, x: chain(g, y * (1 - y)), definition=_sigmoid)
softplus_p = Primitive("softplus", _softplus, lambda g, y, x: chain(g, sigmoid_p(x)), definition=_softplus)


def as_floating(x: Value) -> Value:
    """`x` itself if it holds floats, else `x` as float32."""
    x = as_array(x)
    return x if x.dtype.kind == "f" else astype(x, np.float32)


def linear(x: Value) -> Value:
    """`x`, unchanged."""
    return x


def relu(x: Value) -> Value:
    """max(x, 0), with a gradient of 0 at 0."""
    return relu_p(as_array(x))


def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    """`x` where it is positive, else `negative_slope * x`."""
    x = as_floating(x)
    return select(x > 0, x, x * negative_slope)


def elu(x: Value, alpha: float = 1.0) -> Value:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    x = as_floating(x)
    return select(x > 0, x, alpha * expm1(x))


def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x)). The result carries `x`, so that a cross-entropy can work from it."""
    x = as_floating(x)
    probabilities = sigmoid_p(x)
    if isinstance(probabilities, Operand):
        probabilities._remember_logits("sigmoid", x)
    return probabilities


def silu(x: Value) -> Value:
    """x * sigmoid(x)."""
    x = as_floating(x)
    return _gated(x, sigmoid_p(x))


def gelu(x: Value, approximate: str = "none") -> Value:
    """`x` times the standard normal CDF of `x`, or with "tanh" the usual approximation of that."""
    x = as_floating(x)
    if approximate == "none":
        return gelu_p(x, normal_cdf(x))
    if approximate != "tanh":
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}.")
    clipped = np.clip(x, -100, 100)  # Its cube must not overflow.
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    return _gated(x, sigmoid_p(math.sqrt(8 / math.pi) * clipped * (1 + 0.044715 * clipped**2)))


@quietly
def _gated(x: Value, gate: Value) -> Value:
    return chain(x, gate)  # The gate is closed at -inf, and 0 times infinity would be NaN.


@blocked
def _gelu_vjp(g: Value, y: Value, x: Value, gate: Value) -> Value:
    return chain(g, gate + chain(x, normal_density(x)))


# The gate is an operand only so that it is computed once. One VJP covers both operands, so compiled code saves one
# array less for the backward pass.
gelu_p = Primitive("gelu", _gated, _gelu_vjp, definition=_gated)


def softplus(x: Value) -> Value:
    """log(1 + exp(x))."""
    return softplus_p(as_floating(x))


def logsumexp(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """log(sum(exp(x))) over `axis`."""
    x = as_floating(x)
    shift = _finite_maximum(x, axis)
    result = log(reductions.sum(exp(x - shift), axis, keepdims=True)) + shift
    return result if keepdims else squeeze(result, reductions.as_axes(axis, x.ndim))


def softmax(x: Value, axis: Axes = -1) -> Value:
    """exp(x) / sum(exp(x)) over `axis`; zeros where all of `x` is -inf.

    The result carries its logarithm, so that a cross-entropy can work from it.
    """
    probabilities = softmax_without_logits(x, axis)
    if isinstance(probabilities, Operand):
        probabilities._remember_logits("softmax", log_softmax(x, axis))
    return probabilities


def softmax_without_logits(x: Value, axis: Axes) -> Value:
    """`softmax` without attached logits, for results that never reach a loss."""
    x = as_floating(x)
    return softmax_p(x, axes=reductions.as_axes(axis, x.ndim))


def log_softmax(x: Value, axis: Axes = -1) -> Value:
    """log(softmax(x)) over `axis`."""
    x = as_floating(x)
    return log_softmax_p(x, axes=reductions.as_axes(axis, x.ndim))


def _softmax(x: Value, axes: Shape) -> Value:
    _, exponentials, total = _softmax_terms(x, axes)
    return exponentials / total


def _log_softmax(x: Value, axes: Shape) -> Value:
    shifted, _, total = _softmax_terms(x, axes)
    return shifted - log(total)


def _softmax_vjp(g: Value, y: Value, x: Value, axes: Shape) -> Value:
    return chain(g - reductions.sum_p(chain(g, y), axes=axes, keepdims=True), y)


def _log_softmax_vjp(g: Value, y: Value, x: Value, axes: Shape) -> Value:
    return g - chain(reductions.sum_p(g, axes=axes, keepdims=True), exp(y))


# These are primitives because their VJPs need only the result, which saves half the passes over memory.
softmax_p = Primitive("softmax", _softmax, _softmax_vjp, definition=_softmax)
log_softmax_p = Primitive("log_softmax", _log_softmax, _log_softmax_vjp, definition=_log_softmax)


def _softmax_terms(x: Value, axes: Shape) -> tuple[Value, Value, Value]:
    shifted = x - _finite_maximum(x, axes)
    exponentials = exp(shifted)
    total = reductions.sum_p(exponentials, axes=axes, keepdims=True)
    return shifted, exponentials, total + (total == 0)


def _finite_maximum(x: Value, axis: Axes) -> Value:
    """A shift that keeps `exp` from overflowing. Results do not depend on it, so it needs no gradient."""
    if x.size == 0:
        return 0
    largest = reductions.max(stop_gradient(x), axis, keepdims=True)
    return select(np.isfinite(largest), largest, 0)
