"""The data-parallel strategy: what the ranks communicate in each step and after each epoch."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.presence import value_of
from tinygrad_lite.autograd.tensor import Tensor, gradient_cell, gradient_of, is_sparse, set_gradient
from tinygrad_lite.distributed.job import bulk, rank, size, world
from tinygrad_lite.distributed.mixing import mixes_rows
from tinygrad_lite.distributed.rows import all_gather_rows
from tinygrad_lite.distributed.shard import Shard, all_reduce_coalesced
from tinygrad_lite.nn.module import Module
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.optim.base import Optimizer
from tinygrad_lite.state import active_tracer, peek, read, write
from tinygrad_lite.training.data import ArrayData
from tinygrad_lite.training.objective import Objective, forward
from tinygrad_lite.training.passes import checked_count
from tinygrad_lite.training.snapshot import TrainingState
from tinygrad_lite.training.strategy import Strategy

type Report = dict[str, Any]


class DataParallel(Strategy):
    """Each rank computes the loss and the gradients of its shard, and one all-reduce sums them."""

    writes_files = rank == 0

    def __init__(self, model: Module, optimizer: Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._mixes_rows = False

    def probe(self, data: ArrayData, batch_size: int | None) -> None:
        """Try the model on a batch, and shard no batches if it mixes their rows."""
        rows = min(len(data), 32 if batch_size is None else checked_count(batch_size, "batch_size"))
        self._mixes_rows = any(world.allgather(rows >= size and mixes_rows(self._model, data.example(rows))))
        if self._mixes_rows:
            warnings.warn(
                "The model's output for a row depends on other rows, so every rank computes the whole batch and none "
                "saves time. Use nn.BatchNorm for batch statistics, or compare rows in the loss.",
                stacklevel=2,
            )

    def backpropagate(
        self, model: Callable[..., Any], objective: Objective, batch: tuple[Any, Any, Any], with_prediction: bool
    ) -> Report:
        x, y, weights = batch
        rows = len(trees.flatten(x)[0][0])
        if rows < size or self._mixes_rows:  # The batch cannot be sharded, so it is replicated.
            return self._replicated_loss(objective, forward(model, x), y, weights, with_prediction, None)
        shard = Shard(rows)
        with shard.activate():
            prediction = forward(model, shard.of(x))
        if isinstance(prediction, Tensor) and _is_mean_over_rows(objective):
            return self._sharded_loss(objective, prediction, y, weights, with_prediction, shard)
        return self._replicated_loss(
            objective, trees.map_leaves(shard.all_gather, prediction), y, weights, with_prediction, shard
        )

    def broadcast[Decision](self, decision: Decision) -> Decision:
        return world.bcast(decision)  # type: ignore[no-any-return]

    def synchronize(self) -> None:
        cells = TrainingState(self._model, self._optimizer).cells
        values = bulk.bcast([peek(cell) for cell in cells] if rank == 0 else None)
        if rank != 0:
            for cell, value in zip(cells, values, strict=True):
                write(cell, value)

    def _sharded_loss(
        self, objective: Objective, prediction: Tensor, y: Any, weights: Any, with_prediction: bool, shard: Shard
    ) -> Report:
        """The loss of this rank's rows, weighted by their fraction of the batch."""
        local_y, fraction = shard.of(y), shard.fraction
        loss = objective(prediction, local_y, shard.of(weights))
        if (count := objective.count_labels(prediction, local_y)) is not None:
            fraction = (count / np.maximum((y != objective.ignored_label).sum(), 1)).astype(loss.dtype)
        (part := fraction * loss).backward()
        report = objective.report(part, prediction, local_y, with_prediction)
        parts = [value if name in ("loss", "count") else shard.pad_to_global(value) for name, value in report.items()]
        return dict(zip(report, self._all_reduce_gradients(parts, shard), strict=True))

    def _replicated_loss(
        self, objective: Objective, prediction: Any, y: Any, weights: Any, with_prediction: bool, shard: Shard | None
    ) -> Report:
        """The loss of the whole batch, computed on every rank. Each backpropagates 1 / size of it."""
        loss = objective(prediction, y, weights)
        (part := loss / size).backward()
        return objective.report(loss, prediction, y, with_prediction) | {
            "loss": self._all_reduce_gradients([read(part)], shard)[0]
        }

    def _all_reduce_gradients(self, others: list[Value], shard: Shard | None) -> list[Value]:
        """Sum the gradients over the ranks, and with them some other values, which are returned."""
        parameters = [each for each in self._optimizer.parameters if each.requires_grad]
        # An eager model may skip a layer on some ranks only, so every parameter has its place in the message.
        flags = [gradient_cell(each).is_present() for each in parameters]
        dense = {each: _gradient_to_send(each) for each in parameters if not is_sparse(each)}
        counts, *totals = all_reduce_coalesced([np.stack(flags).astype(np.float32), *dense.values(), *others])
        dense = dict(zip(dense, totals, strict=False))
        for place, (parameter, flag) in enumerate(zip(parameters, flags, strict=True)):
            # What a trace knows in advance is the same on every rank.
            is_known = type(flag) is bool and active_tracer.get() is not None
            is_present = flag if is_known else counts[place] > 0
            if parameter in dense:
                set_gradient(parameter, _in_memory_order(dense[parameter], parameter), is_present)
            elif is_present is not False:
                rows = all_gather_rows(parameter, counts[place] > 0, shard)
                gradient_cell(parameter).replace_rows(rows, is_present)
        return totals[len(dense) :]


def _is_mean_over_rows(objective: Objective) -> bool:
    """A user's loss may be anything, such as a root or a contrast between rows, so it has to see the whole batch."""
    return objective.is_built_in and getattr(objective.loss, "keywords", {}).get("reduction") != "sum"


def _gradient_to_send(parameter: Tensor) -> Value:
    gradient = value_of(gradient_of(parameter))
    return _in_memory_order(np.zeros(parameter.shape, parameter.dtype) if gradient is None else gradient, parameter)


def _in_memory_order(gradient: Value, parameter: Tensor) -> Value:
    """Transposed if the parameter is column-major, so that it is packed and unpacked without reordering."""
    return gradient.T if np.asarray(peek(parameter)).flags.fnc else gradient
