"""`predict` and `evaluate`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.modes import detecting_anomalies
from tinygrad_lite.autograd.tensor import Tensor, as_tensor
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.nn.module import Module
from tinygrad_lite.ops.checks import require
from tinygrad_lite.random import stream
from tinygrad_lite.state import read, write
from tinygrad_lite.training.cache import borrowed
from tinygrad_lite.training.data import ArrayData, Chunk, Data, Precision, as_data
from tinygrad_lite.training.inventory import Inventory
from tinygrad_lite.training.metrics import Metric, Metrics, MetricTracker, merge_batch_axes, named_metrics
from tinygrad_lite.training.modes import evaluating
from tinygrad_lite.training.objective import Loss, Objective, forward, values_of
from tinygrad_lite.training.passes import InferencePass


def predict(model: Module, x: Any, *, batch_size: int | None = None, compile: bool | None = None) -> Any:
    """The model's output for each row of `x`, in evaluation mode: an array, or a tuple or dict if the model's is.

    Rows go through in batches, by default of a size that suits the caches, so memory beyond the input and the result
    is bounded. By default the model is compiled once the work, over all calls, repays that. `compile` is as in `fit`.
    """
    data, modules = ArrayData(x, precision=None), _modules_of(checked_model(model))
    data.check_columns(model.fitted_columns)
    precision = precision_of(modules) if any(table.dtype == np.float64 for table in data.inputs) else np.float64
    with evaluating(modules), _predictor(model, data, batch_size, precision, compile) as predictor:
        try:
            return _concatenate_results(predictor.run(data, overlap=batch_size is None), len(data))
        except Exception:
            for table in data.inputs:  # If the data is at fault, this says where.
                table.check_finite(precision)
            raise


def _modules_of(model: Module) -> Sequence[Module]:
    """From a cached inventory: walking a model can take as long as its compiled pass over one row."""
    with borrowed(model, "inventory", (), partial(Inventory, model)) as inventory:
        inventory.refresh()
        return inventory.state.modules


@contextmanager
def _predictor(
    model: Module, data: ArrayData, batch_size: int | None, precision: Precision, compile: bool | None
) -> Iterator[InferencePass]:
    """Borrow the model's cached pass, or make one: tracing can take longer than the work. Callers never share one."""

    def step(x: Any, *_: Any) -> Any:
        outputs = values_of(forward(model, x))
        # Checked here, while the rows are in the cache, the data is read only once.
        for rows in trees.flatten(x)[0]:
            if rows.size and rows.dtype.kind == "f":
                finite = np.isfinite(rows.astype(precision) if rows.dtype == np.float64 else rows).min()
                require(finite, finite, "x has NaN or infinity.")
        return outputs

    key = batch_size, precision, compile, [(len(table.shape), table.dtype) for table in data.inputs]
    with borrowed(model, "predict", key, lambda: InferencePass(model, step, batch_size, compile)) as predictor:
        predictor.runner.retrace()
        yield predictor


def _concatenate_results(results: Iterator[tuple[int, Chunk, Any]], rows: int) -> Any:
    outputs: list[Any] = []
    for start, chunk, result in results:
        leaves, structure = trees.flatten(result)
        if any(leaf.shape[1:2] != (chunk.batch_size,) for leaf in leaves):
            shapes = [leaf.shape[1:] for leaf in leaves]
            raise ShapeError(
                f"predict needs a row of output for each row, but got {shapes} for {chunk.batch_size}. "
                "For a single example, pass [x]."
            )
        outputs = outputs or [np.empty((rows, *leaf.shape[2:]), leaf.dtype) for leaf in leaves]
        for output, leaf in zip(outputs, leaves, strict=True):
            output[start : start + chunk.batches * chunk.batch_size] = merge_batch_axes(leaf)
    return trees.unflatten(structure, outputs)


def evaluate(
    model: Module,
    x: Any,
    y: Any = None,
    *,
    loss: Loss | str,
    metrics: Metrics = (),
    batch_size: int | None = None,
    compile: bool | None = None,
) -> dict[str, float]:
    """The loss and the metrics over all rows, in evaluation mode. The other arguments are as in `fit`."""
    objective, named = Objective(loss), named_metrics(metrics)
    key = objective.key, batch_size, compile, detecting_anomalies.get()
    make = partial(Evaluator, model, objective, named, batch_size, compile=compile)
    with cached_evaluator(checked_model(model), "evaluate", key, make, named) as evaluator:
        data = as_data(x, y, precision=precision_of(evaluator.modules))
        evaluator.objective.expect(data)
        return evaluator(data)


@contextmanager
def cached_evaluator(
    model: Module,
    purpose: str,
    key: object,
    make: Callable[[], Evaluator],
    metrics: dict[str, Metric],
    owners: Iterable[object] = (),
) -> Iterator[Evaluator]:
    """The model's last evaluator for a purpose if it has an equal key, or else a new one. See `borrowed`."""
    with borrowed(model, purpose, (key, bool(metrics)), make, owners) as evaluator:
        evaluator.metrics = metrics
        evaluator.refresh()
        yield evaluator


class Evaluator:
    """Evaluates a model on the data that it is called with. It expects about `passes` calls."""

    def __init__(
        self,
        model: Module,
        objective: Objective,
        metrics: dict[str, Metric],
        batch_size: int | None = None,
        passes: int = 1,
        safe_rows: int | None = None,
        compile: bool | None = None,
    ) -> None:
        with_prediction = bool(metrics)

        def step(x: Any, y: Any, weights: Any) -> dict[str, Any]:
            prediction = forward(model, x)
            return objective.report(objective(prediction, y, ()), prediction, y, with_prediction)

        self._model, self.objective, self.metrics = model, objective, metrics
        self._pass = InferencePass(model, step, batch_size, compile, passes, safe_rows)
        self._inventory, self.runner = Inventory(model), self._pass.runner

    @property
    def modules(self) -> list[Module]:
        return self._inventory.state.modules

    def refresh(self) -> None:
        """Find the modules again and drop stale traces, because user code may have changed the model."""
        self._inventory.refresh()
        self.runner.retrace()

    def __call__(self, data: Data, avoids_blas: bool = False) -> dict[str, float]:
        tracker = MetricTracker(self.objective, self.metrics)
        data.check_columns(self._model.fitted_columns)
        with evaluating(self.modules):
            for _, chunk, report in self._pass.run(data, avoids_blas=avoids_blas):
                tracker.add(chunk, report)
        return tracker.results()


def output_rank(model: Module, x: Any) -> int:
    """How many axes the model's output has for a batch. Finding out draws nothing from the random stream."""
    position = read(stream.counter)
    with evaluating(model.modules()):
        output = forward(model, trees.map_leaves(as_tensor, x))
    write(stream.counter, position)
    return len(trees.flatten(output)[0][0].shape)


def precision_of(modules: Sequence[Module]) -> Precision:
    """The dtype of the model's first weight, to which its layers round the data."""
    for tensor in _tensors(modules):
        if tensor.dtype.kind == "f":
            return np.float32 if tensor.dtype == np.float32 else np.float64
    return np.float64


def _tensors(modules: Sequence[Module]) -> Iterator[Tensor]:
    """The model's Tensors, direct attributes first: listing all would slow a small `predict` by a tenth."""
    for module in modules:
        yield from (member for member in vars(module).values() if isinstance(member, Tensor))
    yield from (tensor for _, tensor in modules[0].named_tensors())


def checked_model(model: Module) -> Module:
    """The model, if it is a Module."""
    if not isinstance(model, Module):
        raise TypeError(f"The model must be an nn.Module, not {type(model).__name__}. Pass it without tl.jit.")
    return model
