"""Normalization layers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_lite.autograd.tensor import Tensor, as_tensor
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.nn import init
from tinygrad_lite.nn.batch import Batch, current_batch
from tinygrad_lite.nn.module import Module, Parameter
from tinygrad_lite.ops import reductions
from tinygrad_lite.ops.activations import as_floating
from tinygrad_lite.ops.primitive import Shape, Value
from tinygrad_lite.ops.shapes import as_shape
from tinygrad_lite.ops.squares import mean_square


class _Normalization(Module):
    """The base of the normalization layers: an optional scale and shift after normalising."""

    def __init__(self, shape: Shape, has_weight: bool, has_bias: bool) -> None:
        if not shape or min(shape) < 1:
            raise ValueError(f"{type(self).__name__} needs positive whole sizes, but got {shape}.")
        self.normalized_shape = shape
        self.weight = Parameter(init.ones(shape)) if has_weight else None
        self.bias = Parameter(init.zeros(shape)) if has_weight and has_bias else None

    def _input(self, x: Value, axes: slice) -> Any:
        x = as_floating(as_tensor(x, None if self.weight is None else self.weight.dtype))
        if x.shape[axes] != self.normalized_shape:
            place = "axis 1" if axes.start == 1 else "the last axes"
            raise ShapeError(f"normalisation expects {self.normalized_shape} on {place}, but got shape {x.shape}.")
        return x

    def _affine(self, x: Any, shape: Shape) -> Any:
        x = x if self.weight is None else x * self.weight.reshape(shape)
        return x if self.bias is None else x + self.bias.reshape(shape)

    def _describe(self) -> str:
        return ", ".join(map(str, self.normalized_shape))


class LayerNorm(_Normalization):
    """(x − mean) / √(variance + eps) · weight + bias, over the last axes, which have `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(as_shape(normalized_shape), elementwise_affine, bias)
        self.eps = _checked_eps(eps)

    def forward(self, x: Value) -> Any:
        rank = len(self.normalized_shape)
        _, centered, variance = _moments(self._input(x, slice(-rank, None)), tuple(range(-rank, 0)), Batch())
        return self._affine(centered * (1 / np.sqrt(variance + self.eps)), self.normalized_shape)


class RMSNorm(_Normalization):
    """x / √(mean(x²) + eps) · weight, over the last axes. `eps` is by default the precision of the dtype."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        super().__init__(as_shape(normalized_shape), elementwise_affine, has_bias=False)
        self.eps = None if eps is None else _checked_eps(eps)

    def forward(self, x: Value) -> Any:
        rank = len(self.normalized_shape)
        x = self._input(x, slice(-rank, None))
        eps = float(np.finfo(x.dtype).eps) if self.eps is None else self.eps
        return self._affine(x * (1 / np.sqrt(_mean_square(x, tuple(range(-rank, 0))) + eps)), self.normalized_shape)


class BatchNorm(_Normalization):
    """Normalise each feature or channel (axis 1) over all other axes, by the batch's statistics in training.

    The running statistics are used instead in evaluation, when frozen, and for a batch with one value a channel.
    They move by `momentum` toward each batch's, or with None are the mean over all batches.
    """

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True) -> None:
        super().__init__((num_features,), affine, has_bias=True)
        if momentum is not None and not 0 <= momentum <= 1:
            raise ValueError(f"momentum is the share of each new batch, from 0 to 1, not {momentum}.")
        self.eps, self.momentum = _checked_eps(eps), momentum
        self.running_mean, self.running_var = init.zeros((num_features,)), init.ones((num_features,))
        self.num_batches_tracked = Tensor(0)

    def forward(self, x: Value) -> Any:
        x = as_tensor(self._input(x, slice(1, 2)), self.running_mean.dtype)
        shape = (-1, *[1] * (x.ndim - 2))
        batch = current_batch.get()
        count = batch.count(x.shape[0] * math.prod(x.shape[2:]))
        if self.training and not self.frozen and count > 1:
            mean, centered, variance = _moments(x, (0, *range(2, x.ndim)), batch)
            self._update_running_statistics(mean.detach().ravel(), variance.detach().ravel() * (count / (count - 1)))
        else:
            centered, variance = x - self.running_mean.reshape(shape), self.running_var.reshape(shape)
        return self._affine(centered * (1 / np.sqrt(variance + self.eps)), shape)

    def _update_running_statistics(self, mean: Tensor, variance: Tensor) -> None:
        self.num_batches_tracked.assign(self.num_batches_tracked + 1)
        momentum = 1 / self.num_batches_tracked.astype(mean.dtype) if self.momentum is None else self.momentum
        for running, latest in ((self.running_mean, mean), (self.running_var, variance)):
            running.assign((1 - momentum) * running + momentum * latest)


# PyTorch has a class for each number of axes.
BatchNorm1d = BatchNorm2d = BatchNorm3d = BatchNorm


def _checked_eps(eps: float) -> float:
    # Also catches LayerNorm(4, 8), which was meant to be LayerNorm((4, 8)).
    if not 0 <= eps < 1:
        raise ValueError(f"eps must be at least 0 and less than 1, not {eps}. Pass several sizes as one tuple.")
    return eps


def _moments(x: Tensor, axes: Shape, batch: Batch) -> tuple[Any, Any, Any]:
    """The mean, the deviations and their mean square. Two passes, because E[x²] − E[x]² cancels far from zero."""
    mean = batch.mean(x.mean(axis=axes, keepdims=True))
    centered = x - mean
    return mean, centered, batch.mean(_mean_square(centered, axes))


def _mean_square(x: Tensor, axes: Shape) -> Any:
    terms = reductions.count(x, axes, keepdims=True, where=True)
    return mean_square(x, terms, axes=reductions.as_axes(axes, x.ndim), keepdims=True)
