"""Finds out whether a model's output for one row depends on other rows, which another rank might hold."""

from typing import Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.modes import no_grad, set_mode
from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.nn.batch import Batch, current_batch
from tinygrad_lite.nn.module import Module, in_mode
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.training.objective import forward, values_of
from tinygrad_lite.training.snapshot import Snapshot, TrainingState


class _FixedStatistics(Batch):
    """Hides the mixing of `BatchNorm`, whose statistics the ranks do share."""

    def mean(self, local_mean: Value) -> Value:
        return np.ones_like(local_mean)


def mixes_rows(model: Module, x: Any) -> bool:
    """Whether the outputs for either half of the batch `x` change when the other half does."""
    snapshot, rows = Snapshot(TrainingState(model, None)), np.arange(len(trees.flatten(x)[0][0]))

    def outputs(indices: Any) -> list[Any]:
        try:
            with set_mode(current_batch, _FixedStatistics()), no_grad(), in_mode(model.modules(), training=True):
                return trees.flatten(values_of(forward(model, trees.map_leaves(lambda a: Tensor(a[indices]), x))))[0]
        finally:
            snapshot.restore()  # With the random stream, so that each run draws the same numbers.

    def changes(kept: Any) -> bool:
        pairs = zip(usual, outputs(np.where(kept, rows, kept.argmax())), strict=True)
        return any(a.shape[:1] == rows.shape and not _agree(a[kept], b[kept]) for a, b in pairs)

    usual, is_early = outputs(rows), rows < len(rows) // 2
    # A model that does not even repeat itself draws from some other generator, and nothing can be told of it.
    return not changes(rows >= 0) and (changes(is_early) or changes(~is_early))


def _agree(a: Any, b: Any) -> bool:
    return np.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)
