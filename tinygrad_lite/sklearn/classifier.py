"""`MLPClassifier`."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.base import ClassifierMixin
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if

from tinygrad_lite.ops.activations import log_softmax, softplus
from tinygrad_lite.sklearn.base import BaseMLP
from tinygrad_lite.sklearn.heads import HEADS
from tinygrad_lite.training.tables import Array


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, BaseMLP):
    """A multilayer perceptron with the parameters and attributes of `sklearn.neural_network.MLPClassifier`.

    Beyond those:
        activation: Also "gelu", "silu", "elu", "leaky_relu", "softplus" and the other names that `nn.Dense` takes.
        dropout: The probability of dropping each hidden unit in training.
        precision: The dtype of training. "auto" takes float32 where mini-batches hide its rounding.
        class_weight: A dict from label to weight, or "balanced". It multiplies `sample_weight`.
    """

    hidden_layer_sizes: int | Sequence[int] = (100,)
    activation: str = "relu"
    _: KW_ONLY
    class_weight: Mapping[Any, float] | Literal["balanced"] | None = None

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **BaseMLP._parameter_constraints,
        "class_weight": [dict, StrOptions({"balanced"}), None],
    }

    @available_if(BaseMLP._check_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: ArrayLike | None = None, classes: Any = None) -> Self:
        """Train for one epoch on these rows. The first call needs `classes`: every label that will ever come."""
        if self.class_weight == "balanced":
            raise ValueError("class_weight='balanced' needs all labels at once. For partial_fit, pass a dict.")
        if not self.__sklearn_is_fitted__():
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit: every label that will come.")
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes={classes!r} is not the same as on the first call: {self.classes_!r}.")
        return self._partial_fit(X, y, sample_weight, self.classes_ if classes is None else classes)

    def predict(self, X: Any) -> Any:
        """The likeliest label of each row or, for multi-label targets, a 0 or a 1 for each label."""
        outputs = self._outputs(X)
        return self._binarizer.inverse_transform(outputs, threshold=0)

    def predict_proba(self, X: Any) -> Array:
        """The probability of each of `classes_`, for each row."""
        outputs = self._outputs_by_class(X)
        return HEADS[self.out_activation_].activation(outputs)  # type: ignore[no-any-return]

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithms of `predict_proba`, which stay finite where that rounds to 0."""
        outputs = self._outputs_by_class(X)
        return log_softmax(outputs) if self.out_activation_ == "softmax" else -softplus(-outputs)  # type: ignore[no-any-return]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _outputs_by_class(self, X: Any) -> Array:
        outputs = self._outputs(X)
        return np.hstack([-outputs, outputs]) if outputs.shape[1] == 1 else outputs

    def _encode(self, y: Any, weights: Array | None, is_first: bool, classes: Any) -> tuple[Array, Array | None]:
        if is_first:
            self._binarizer = LabelBinarizer().fit(y if classes is None or y.ndim == 2 else classes)
            self.classes_: Array = self._binarizer.classes_
        if (y.ndim == 2) != self._binarizer.y_type_.startswith("multilabel"):
            raise ValueError(f"Training began on {self._binarizer.y_type_} targets, but y now has shape {y.shape}.")
        if y.ndim == 2:
            return self._binarize(y), weights
        labels = self._label_indices(y, needs_all=classes is None)
        if self.class_weight is not None:
            by_class = compute_class_weight(self.class_weight, classes=self.classes_, y=y, sample_weight=weights)
            weights = self._weighted(labels, by_class, weights)
        return labels if len(self.classes_) > 2 else labels[:, None], weights

    def _binarize(self, y: Any) -> Array:
        if self.class_weight is not None:
            raise ValueError("class_weight needs one label a row. For multi-label targets, use sample_weight.")
        indicators = self._binarizer.transform(y)
        return np.asarray(indicators.toarray() if issparse(indicators) else indicators, np.int8)

    def _label_indices(self, y: Array, needs_all: bool) -> Array:
        """The place of each label in `classes_`."""
        found, known = set(np.unique(y).tolist()), set(self.classes_.tolist())
        if found - known or (needs_all and known - found):
            raise ValueError(
                f"y has the classes {sorted(found)}, but training began with {sorted(known)}. "
                "Call fit with warm_start=False, or give the first partial_fit all classes."
            )
        return np.searchsorted(self.classes_, y).astype(np.int32)

    def _weighted(self, labels: Array, by_class: Array, weights: Array | None) -> Array:
        if not (by_class >= 0).all():
            raise ValueError(f"class_weight must hold numbers of at least 0, not {self.class_weight}.")
        # "balanced" is infinite for a class whose rows all weigh nothing.
        by_row: Array = np.where(np.isfinite(by_class), by_class, 0)[labels]
        return by_row if weights is None else by_row * weights

    def _describe_outputs(self, y: Array) -> tuple[str, int]:
        return ("softmax", len(self.classes_)) if y.ndim == 1 else ("logistic", y.shape[1])
