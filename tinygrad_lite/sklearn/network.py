"""The network behind an estimator, and the objective that its solvers minimise."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from tinygrad_lite import nn
from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.nn import dense
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.sklearn.heads import HEADS
from tinygrad_lite.sklearn.sparse import SparseInput
from tinygrad_lite.training.tables import Array

ACTIVATIONS = {"identity": dense.ACTIVATIONS["linear"], "logistic": dense.ACTIVATIONS["sigmoid"], **dense.ACTIVATIONS}
# The hidden units of this many rows stay in the cache.
_ROWS_AT_ONCE = 512


class Rows(NamedTuple):
    """Checked data: `x` is an array or a CSR matrix, and `y` is encoded for the head."""

    x: Any
    y: Array
    weights: Array | None

    def select(self, rows: Array) -> Rows:
        return Rows(self.x[rows], self.y[rows], None if self.weights is None else self.weights[rows])

    def magnitude(self) -> float:
        """The largest absolute value."""
        return max(float(max(part.max(), -part.min())) for part in self if part is not None)

    def inputs_and_targets(self, dtype: Any) -> tuple[Array, tuple[Array, ...]]:
        """What a `Network` that computes in `dtype` and its `objective` take."""
        inputs = np.arange(len(self.y)) if issparse(self.x) else np.ascontiguousarray(self.x, dtype)
        y = self.y.astype(dtype) if self.y.ndim == 2 else self.y
        return inputs, (y,) if self.weights is None else (y, self.weights.astype(dtype))


class Weights(NamedTuple):
    """Each layer's matrix, of shape `(in, out)`, and its bias."""

    coefs: list[Array]
    intercepts: list[Array]

    @classmethod
    def draw(cls, sizes: Sequence[int], activation: str, dtype: Any, generator: np.random.RandomState) -> Weights:
        """Glorot's uniform weights and biases, in the order that gives a seed the same start as in scikit-learn."""
        weights = cls([], [])
        for shape in itertools.pairwise(sizes):
            bound = math.sqrt((2 if activation == "logistic" else 6) / sum(shape))
            weights.coefs.append(generator.uniform(-bound, bound, shape).astype(dtype))
            weights.intercepts.append(generator.uniform(-bound, bound, shape[1]).astype(dtype))
        return weights

    def astype(self, dtype: Any) -> Weights:
        return Weights(*[[array.astype(dtype, copy=False) for array in arrays] for arrays in self])

    def outputs(self, x: Any, activation: str) -> Array:
        """The last layer's raw outputs. One pass in NumPy takes far less time than compiling."""
        blocks = []
        for start in range(0, x.shape[0], _ROWS_AT_ONCE):
            block = x[start : start + _ROWS_AT_ONCE]
            for depth, (coef, intercept) in enumerate(zip(self.coefs, self.intercepts, strict=True)):
                block = (ACTIVATIONS[activation](block) if depth else block) @ coef
                block += intercept
            blocks.append(block)
        return np.concatenate(blocks)


class Network(nn.Module):
    """Dense layers with dropout between them. For sparse `x`, the input is row indices."""

    def __init__(self, weights: Weights, x: Any, activation: str, head: str, alpha: float, dropout: float) -> None:
        self.dtype = dtype = weights.coefs[0].dtype
        functions = [*[ACTIVATIONS[activation]] * (len(weights.coefs) - 1), None]
        self.layers = [
            nn.Dense(coef.shape[0], coef.shape[1], function, initializer=nn.init.zeros).astype(dtype)
            for coef, function in zip(weights.coefs, functions, strict=True)
        ]
        self.first = SparseInput(self.layers[0], x) if issparse(x) else self.layers[0]
        self.dropout, self.head = nn.Dropout(float(dropout)), head
        self.alpha = Tensor(alpha, dtype=dtype)  # A Tensor, so that all values of a search share their code.
        self.load(weights)

    def forward(self, x: Value) -> Any:
        x = self.first(x)
        for layer in self.layers[1:]:
            x = layer(self.dropout(x))
        return x

    def objective(self, outputs: Value, targets: Sequence[Value]) -> Any:
        """(Σ wℓ + α/2 · Σ coef²) / Σw over a batch. `targets` is `(y,)` or `(y, w)`."""
        return self._objective(outputs, targets, 1)

    def reported_objective(self, outputs: Value, targets: Sequence[Value]) -> Any:
        """`objective`, except that scikit-learn reports the mean of several squared errors but minimises their sum."""
        objective = self.objective(outputs, targets)
        if self.head != "identity" or outputs.shape[1] == 1:
            return objective
        return objective + (self._objective(outputs, targets, 1 / outputs.shape[1]) - objective).detach()

    def load(self, weights: Weights) -> None:
        for layer, coef, intercept in zip(self.layers, *weights, strict=True):
            for parameter, value in zip(layer.parameters(), (coef.T, intercept), strict=True):
                parameter.assign(value)

    def weights(self) -> Weights:
        """Copies of the present values."""
        coefs = [layer.weight.detach().T.numpy() for layer in self.layers]
        return Weights(coefs, [layer.bias.numpy() for layer in self.layers if layer.bias is not None])

    def _objective(self, outputs: Value, targets: Sequence[Value], loss_scale: float) -> Any:
        y, *weights = targets
        row_losses = HEADS[self.head].row_losses(outputs, y)
        total, count = ((row_losses * weights[0]).sum(), weights[0].sum()) if weights else (row_losses.sum(), len(y))
        penalty = 0.5 * self.alpha * sum((layer.weight**2).sum() for layer in self.layers)
        return (loss_scale * total + penalty) / count
