"""The forward pass and the loss for one batch."""

import functools
import inspect
import operator
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tinygrad_lite import losses, trees
from tinygrad_lite.autograd.tensor import Tensor, as_tensor, logits_of
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops.chain_rule import chain
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.state import Cell, peek, read
from tinygrad_lite.training.data import ArrayData, Data
from tinygrad_lite.training.ranges import TargetCheck, TargetRange

type Loss = Callable[..., Any]
BINARY = (losses.binary_cross_entropy, losses.binary_cross_entropy_with_logits)
CATEGORICAL = (losses.cross_entropy, losses.kl_divergence)
_cached_signature = functools.cache(inspect.signature)


def forward(model: Callable[..., Any], x: Any) -> Any:
    """The model's output. A tuple is its several inputs."""
    return model(*x) if isinstance(x, tuple) else model(x)


def values_of(output: Any) -> Any:
    """An output with plain arrays in place of Tensors."""
    return trees.map_leaves(lambda leaf: read(as_tensor(leaf)), output)


class Objective:
    """A loss function, and what is known about it: whether it is built in, and which label it ignores."""

    def __init__(self, loss: Loss | str) -> None:
        self.loss: Loss = _loss_by_name(loss) if isinstance(loss, str) else loss
        if not callable(self.loss):
            raise TypeError(f"loss must be a function such as losses.mse, not {loss!r}.")
        is_partial = isinstance(self.loss, functools.partial)
        self.function = getattr(self.loss, "func", None) if is_partial else self.loss
        settings = getattr(self.loss, "keywords", {}) if is_partial else {}
        is_labelled = self.function is losses.cross_entropy
        self.ignored_label = settings.get("ignore_index", losses.IGNORED) if is_labelled else None
        self.is_built_in = getattr(self.function, "__module__", None) == losses.__name__
        self._supports_unreduced = settings.get("reduction", "mean") == "mean" and _has_argument(self.loss, "reduction")
        # In a cell, which guards pass over, so that new targets need no new trace unless they fail the check.
        self._check_targets, self._refusals = Cell(TargetCheck(is_labelled)), 0

    @property
    def key(self) -> Hashable:
        """Equal for objectives that can share a compiled step, while both live."""
        identity = self.loss if isinstance(self.loss, types.MethodType) else id(self.loss)
        return identity, self.ignored_label, self._supports_unreduced

    def expect(self, *data: Data | None) -> None:
        """Have the first batch raise if any row of these data sets has a target that the loss would refuse."""
        if self.function in (*BINARY, *CATEGORICAL):
            tables = [each.targets[0] for each in data if isinstance(each, ArrayData) and len(each.targets) == 1]
            check = peek(self._check_targets)
            check.ranges = [TargetRange(table, self.ignored_label) for table in tables]
            if not check.passes_as_before():
                self._refusals += 1  # Guards see this, so the step is traced again and makes the check itself.

    def __call__(self, prediction: Any, target: Any, weights: Tensor | tuple[()]) -> Tensor:
        """The batch's loss: the mean over rows, each times its weight or its labels' if there are weights."""
        if self.is_built_in and isinstance(prediction, (tuple, list, dict)):
            return functools.reduce(operator.add, [self(*pair, weights) for pair in _pair_outputs(prediction, target)])
        if self.function in (*BINARY, *CATEGORICAL):
            peek(self._check_targets)(getattr(prediction, "shape", ()))
        is_weighted = isinstance(weights, Tensor)
        options = {"reduction": "none"} if is_weighted and self._supports_unreduced else {}
        loss = self.loss(prediction, target, **options)
        if not isinstance(loss, Tensor):
            raise TypeError(f"The loss must return a Tensor computed from the prediction, not {type(loss).__name__}.")
        if loss.ndim == 0 and not is_weighted:
            return loss
        _check_rows(loss, prediction, is_weighted)
        if isinstance(weights, Tensor):
            if loss.shape[: weights.ndim] != weights.shape:
                raise ShapeError(
                    f"The loss must return one value a label, of shape {weights.shape}, so that class weights can "
                    f"apply. It returned shape {loss.shape}."
                )
            loss = chain(loss, weights.astype(loss.dtype).reshape(*weights.shape, *[1] * (loss.ndim - weights.ndim)))
        count = self.count_labels(prediction, target)
        return loss.mean() if count is None else loss.sum() / np.maximum(count, 1)  # type: ignore[no-any-return]

    def count_labels(self, prediction: Any, target: Any) -> Value:
        """How many labels the loss is a mean of, where it may ignore some. Otherwise None."""
        if self.ignored_label is None or not isinstance(target, Tensor) or target.shape == prediction.shape:
            return None
        return (target != self.ignored_label).sum()

    def report(self, loss: Tensor, prediction: Any, target: Any, with_prediction: bool) -> dict[str, Any]:
        """The values that `MetricTracker` needs from a batch."""
        report = {"loss": loss}
        if (count := self.count_labels(prediction, target)) is not None:
            report["count"] = count
        if with_prediction:
            is_sigmoid = isinstance(prediction, Tensor) and logits_of(prediction, "sigmoid") is not None
            report["sigmoid" if is_sigmoid else "prediction"] = prediction
        return values_of(report)  # type: ignore[no-any-return]


def _pair_outputs(outputs: Any, targets: Any) -> list[tuple[Any, Any]]:
    """Each of a model's several outputs with its target."""
    if isinstance(outputs, dict) and isinstance(targets, dict) and outputs.keys() == targets.keys():
        return [(outputs[name], targets[name]) for name in outputs]
    if not isinstance(outputs, dict) and isinstance(targets, tuple) and len(outputs) == len(targets):
        return list(zip(outputs, targets, strict=True))
    wanted = f"a dict with the keys {list(outputs)}" if isinstance(outputs, dict) else f"a tuple of {len(outputs)}"
    raise ShapeError(f"The model has several outputs, so y must be {wanted}. Or pass a loss of your own.")


def _loss_by_name(name: str) -> Loss:
    if name not in losses.__all__:
        raise ValueError(f"Unknown loss {name!r}. Pass a function, or one of: {', '.join(losses.__all__)}.")
    return getattr(losses, name)  # type: ignore[no-any-return]


def _has_argument(function: Callable[..., Any], name: str) -> bool:
    is_built_in = type(function) is types.FunctionType and function.__module__ == losses.__name__
    signature = _cached_signature if is_built_in else inspect.signature
    return name in signature(getattr(function, "forward", function)).parameters


def _check_rows(loss: Tensor, prediction: Any, is_weighted: bool) -> None:
    """Catch a loss that broadcast a column against a row, or that has nothing to apply weights to."""
    shapes = [leaf.shape for leaf in trees.flatten(prediction)[0] if getattr(leaf, "shape", ())]
    significant = loss.shape[:-1] if loss.ndim > 1 and loss.shape[-1] == 1 else loss.shape
    if loss.ndim == 0 or not any(shape[: len(significant)] == significant for shape in shapes):
        wanted = "one value a row, so that weights can apply" if is_weighted else "a scalar or one value a row"
        raise ShapeError(f"The loss must return {wanted}. It returned shape {loss.shape} for outputs of {shapes}.")
