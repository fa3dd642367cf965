"""`MLPRegressor`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils import check_array
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if

from tinygrad_lite.sklearn.base import BaseMLP
from tinygrad_lite.sklearn.heads import HEADS
from tinygrad_lite.training.tables import Array

_HEAD_OF_LOSS = {"squared_error": "identity", "poisson": "exp"}


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, BaseMLP):
    """A multilayer perceptron with the parameters and attributes of `sklearn.neural_network.MLPRegressor`.

    Beyond those:
        activation: Also "gelu", "silu", "elu", "leaky_relu", "softplus" and the other names that `nn.Dense` takes.
        dropout: The probability of dropping each hidden unit in training.
        precision: The dtype of training. "auto" takes float32 where mini-batches hide its rounding.
    """

    loss: Literal["squared_error", "poisson"] = "squared_error"
    hidden_layer_sizes: int | Sequence[int] = (100,)
    activation: str = "relu"

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **BaseMLP._parameter_constraints,
        "loss": [StrOptions(set(_HEAD_OF_LOSS))],
    }

    @available_if(BaseMLP._check_stochastic)
    def partial_fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train for one epoch on these rows."""
        return self._partial_fit(X, y, sample_weight)

    def predict(self, X: Any) -> Array:
        """A value for each row, or a row of them if there are several targets."""
        outputs = self._outputs(X)
        values: Array = HEADS[self.out_activation_].activation(outputs)
        return values[:, 0] if values.shape[1] == 1 else values

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags

    def _encode(self, y: Any, weights: Array | None, is_first: bool, classes: Any) -> tuple[Array, Array | None]:
        y = check_array(y, ensure_2d=False, dtype=float, input_name="y")
        if self.loss == "poisson" and y.min() < 0:
            raise ValueError(f"loss='poisson' needs targets of at least 0, but y has {y.min()}. Use 'squared_error'.")
        return y.reshape(len(y), -1), weights

    def _describe_outputs(self, y: Array) -> tuple[str, int]:
        return _HEAD_OF_LOSS[self.loss], y.shape[1]
