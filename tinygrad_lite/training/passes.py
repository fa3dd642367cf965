"""Batched inference: chooses a batch size that fits the caches, and compiles where that pays."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tinygrad_lite.training.data import ArrayData, Chunk, Data
from tinygrad_lite.training.runner import Runner

# Up to this many rows run eagerly, without measuring the model.
_FEW_ROWS = 256
# With fewer rows than this, and fewer bytes to compute, compiling takes longer than it saves.
_MANY_ROWS, _MANY_BYTES = 8192, 1 << 29
# A batch's largest array should be about this large, or as large as the weights, which each batch reads anew.
_ARRAY_BYTES, _FEWEST_ROWS, _USUAL_ROWS, _MOST_ROWS = 512 * 1024, 16, 512, 2048


class InferencePass:
    """Runs `step` on each batch. It expects to go through the data about `passes` times.

    `safe_rows` are known to fit in memory. A batch has more only if the step has been measured, and is small.
    """

    def __init__(
        self, step: Callable[..., Any], batch_size: int | None, passes: int = 1, safe_rows: int | None = None
    ) -> None:
        self.runner, self._passes = Runner(step, compile=None), passes
        self._safe_rows = min(safe_rows or _FEW_ROWS, _FEW_ROWS)
        self._batch_size = None if batch_size is None else checked_count(batch_size, "batch_size")
        self._tuned: tuple[int, float] | None = None

    def run(self, data: Data, overlap: bool = False, avoids_blas: bool = False) -> Iterator[tuple[int, Chunk, Any]]:
        """Parts of the data, each with the number of its first row and its results.

        With `overlap`, a short last batch is filled up with earlier rows, so that it needs no code of its own.
        With `avoids_blas`, even a few rows are compiled: after an eager matmul the BLAS threads spin for a tenth
        of a second, on the cores that ours need next.
        """
        size, row_bytes = self._tune_batch_size(data) if isinstance(data, ArrayData) else (1, 0)
        size, start = self._batch_size or size, 0

        def is_worth_compiling(rows: int) -> bool:
            visits = rows * self._passes
            return (avoids_blas and self._passes > 1) or visits >= _MANY_ROWS or visits * row_bytes >= _MANY_BYTES

        for chunk in data.chunks(size):
            if not isinstance(data, ArrayData):
                self.runner.retrace(at_each_batch=True)
            is_native = not isinstance(data, ArrayData) or is_worth_compiling(len(data))
            if is_native and isinstance(data, ArrayData) and chunk.batch_size < size:
                if overlap and start:
                    chunk, start = data.last(size), len(data) - size
                else:
                    is_native = is_worth_compiling(size)
            for part, result in self.runner.run(chunk, eagerly=not is_native):
                yield start, part, result
                start += part.batches * part.batch_size

    def _tune_batch_size(self, data: ArrayData) -> tuple[int, float]:
        """The batch size, and the bytes that the step computes for each row."""
        if len(data) <= _FEW_ROWS and self._passes == 1:
            return self._safe_rows, 0
        if self._tuned is None:
            rows = min(len(data), _FEW_ROWS)
            if (workload := self.runner.workload(data.last(rows))) is None:
                return self._safe_rows, 0
            cached, amortizing = (rows * size // max(workload.largest, 1) for size in (_ARRAY_BYTES, workload.state))
            size = max(min(_FEWEST_ROWS, self._safe_rows), min(cached, _USUAL_ROWS), min(amortizing, _MOST_ROWS))
            self._tuned = 1 << size.bit_length() - 1, workload.total / rows
        return self._tuned


def checked_count(count: int, name: str, least: int = 1) -> int:
    """The count, if it is a whole number and large enough."""
    if not isinstance(count, (int, np.integer)) or count < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {count!r}.")
    return int(count)
