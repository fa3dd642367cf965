"""Batched inference: chooses a batch size that fits the caches, and compiles where that pays."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from tinygrad_lite.nn.module import Module
from tinygrad_lite.training.data import ArrayData, Chunk, Data
from tinygrad_lite.training.runner import Runner
from tinygrad_lite.training.tiering import guess_for

# Up to this many rows run eagerly, without measuring the model.
_FEW_ROWS = 256
# Data with this many rows, or this many bytes to compute, is compiled at once.
_MANY_ROWS, _MANY_BYTES = 8192, 1 << 29
# A batch's largest array should be about this large, or as large as the weights, which each batch reads anew.
_ARRAY_BYTES, _FEWEST_ROWS, _USUAL_ROWS, _MOST_ROWS = 512 * 1024, 16, 512, 2048


class InferencePass:
    """Runs a model's `step` on each batch. It expects to go through the data about `passes` times.

    `safe_rows` are known to fit in memory. A batch has more only if the step has been measured, and is small.
    """

    def __init__(
        self,
        model: Module,
        step: Callable[..., Any],
        batch_size: int | None,
        compile: bool | None,
        passes: int = 1,
        safe_rows: int | None = None,
    ) -> None:
        self.runner, self._passes = Runner(step, compile, guess_for(model)), passes
        self._safe_rows = min(safe_rows or _FEW_ROWS, _FEW_ROWS)
        self._batch_size = None if batch_size is None else checked_count(batch_size, "batch_size")
        self._tuned: dict[Hashable, tuple[int, float]] = {}

    def run(self, data: Data, overlap: bool = False, avoids_blas: bool = False) -> Iterator[tuple[int, Chunk, Any]]:
        """Parts of the data, each with the number of its first row and its results.

        With `overlap`, a short last batch is filled up with earlier rows, so that it needs no code of its own.
        With `avoids_blas`, even a few rows are compiled: after an eager matmul the BLAS threads spin for a tenth
        of a second, on the cores that ours need next.
        """
        self.runner.expect(data)
        start = 0
        for chunk, is_regular, expected, overlapping in self._chunks(data, overlap, avoids_blas):
            start -= overlapping
            for part, result in self.runner.run(chunk, is_regular, expected):
                yield start, part, result
                start += part.batches * part.batch_size

    def _chunks(self, data: Data, overlap: bool, avoids_blas: bool) -> Iterator[tuple[Chunk, bool | None, int, int]]:
        """Each chunk, with what `Runner.run` needs to know of it, and how many of its rows the one before had."""
        if not isinstance(data, ArrayData):
            for chunk in data.chunks(1):
                if data.is_lazy:
                    self.runner.retrace(at_each_batch=True)
                yield chunk, avoids_blas and self._passes > 1 and data.is_regular, 0, 0
            return
        size, row_bytes = self._tune_batch_size(data)
        size, left, last = self._batch_size or size, len(data), None

        def is_bulk(rows: int) -> bool:
            visits = rows * self._passes
            return (avoids_blas and self._passes > 1) or visits >= _MANY_ROWS or visits * row_bytes >= _MANY_BYTES

        for chunk in data.chunks(size):
            left -= chunk.batches * chunk.batch_size
            if overlap and chunk.batch_size < size and last and self.runner.is_compiled_for(last):
                yield data.last(size), True, 0, size - chunk.batch_size
            else:
                yield chunk, is_bulk(len(data) if chunk.batch_size == size else min(size, len(data))), left // size, 0
            last = chunk

    def _tune_batch_size(self, data: ArrayData) -> tuple[int, float]:
        """The batch size, and the bytes that the step computes for each row."""
        if len(data) <= _FEW_ROWS and self._passes == 1:
            return self._safe_rows, 0
        if (shapes := tuple([table.shape[1:] for table in data.inputs])) not in self._tuned:
            rows = min(len(data), _FEW_ROWS)
            if (workload := self.runner.workload(data.last(rows))) is None:
                return self._safe_rows, 0
            cached, amortizing = (rows * size // max(workload.largest, 1) for size in (_ARRAY_BYTES, workload.state))
            size = max(min(_FEWEST_ROWS, self._safe_rows), min(cached, _USUAL_ROWS), min(amortizing, _MOST_ROWS))
            self._tuned[shapes] = 1 << size.bit_length() - 1, workload.total / rows
        return self._tuned[shapes]


def checked_count(count: int, name: str, least: int = 1) -> int:
    """The count, if it is a whole number and large enough."""
    if not isinstance(count, (int, np.integer)) or count < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {count!r}.")
    return int(count)
