"""One rank's shard of a batch, and the collective operations on shards."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tinygrad_lite import random, trees
from tinygrad_lite.autograd.modes import set_mode
from tinygrad_lite.autograd.tensor import Tensor, as_tensor
from tinygrad_lite.distributed.job import rank, size, world
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.nn.batch import Batch, current_batch
from tinygrad_lite.ops.primitive import Primitive, Shape, Value
from tinygrad_lite.ops.shape_rules import like_first
from tinygrad_lite.random import stream
from tinygrad_lite.state import active_tracer, read, write
from tinygrad_lite.training.tables import Array

# Added to the random counter, this moves each rank at least 2⁴⁰ numbers away from all others.
_STREAM_OFFSET = rank << 40


def _all_reduce(values: Array) -> Array:
    if active_tracer.get() is not None:  # The compiler only wants an example, and other ranks may not be tracing.
        return values
    total = np.empty(np.shape(values), values.dtype)
    world.Allreduce(np.ascontiguousarray(values), total)
    return total


# The compiler has no code for these, so it calls them between two native parts of the step.
all_reduce: Primitive = Primitive(
    "all_reduce", _all_reduce, lambda g, y, x: all_reduce(g), shape_rule=like_first, listed=False
)
# For a sum after which all ranks compute the same, and so have the same cotangent: its VJP needs no message.
_all_reduce_replicated = Primitive(
    "all_reduce", _all_reduce, lambda g, y, x: size * g, shape_rule=like_first, listed=False
)


class Shard(Batch):
    """This rank's contiguous rows of a batch that has at least one for each rank."""

    def __init__(self, total: int) -> None:
        # Rounding up gives the first rank the most rows, so no rank draws beyond the stream that all go on from.
        self._start, self._stop = (math.ceil(total * each / size) for each in (rank, rank + 1))
        self._total, self._rows = total, self._stop - self._start
        self.fraction = self._rows / total

    def of(self, batch: Any) -> Any:
        """This rank's rows of each array."""
        return trees.map_leaves(lambda array: array[self._start : self._stop], batch)

    def pad_to_global(self, rows: Value) -> Value:
        """This rank's rows of an output, with zeros where those of the others belong."""
        if rows.shape[:1] != (self._rows,):
            raise ShapeError(
                f"Over several ranks, each output needs a row for each row of input, but {self._rows} gave shape "
                f"{rows.shape}. Return a value for each row, and take the mean in the loss."
            )
        return np.pad(rows, [(self._start, self._total - self._stop), *[(0, 0)] * (rows.ndim - 1)])

    def all_gather(self, output: Value) -> Tensor:
        """All rows of an output, for a loss that every rank then computes in full."""
        output = as_tensor(output)
        summable = output if output.dtype.kind == "f" else output.astype(np.int64)
        whole = as_tensor(_all_reduce_replicated(self.pad_to_global(summable)), output.dtype)
        if output._logits is not None:
            whole._remember_logits(output._logits.kind, self.all_gather(output._logits.values))
        return whole

    def count(self, local: int) -> int:
        return local * self._total // self._rows

    def largest_count(self, local: int) -> int:
        """A bound on any rank's count of something that grows no faster than the rows."""
        return math.ceil(local / self._rows) * math.ceil(self._total / size)

    def mean(self, local_mean: Value) -> Value:
        return all_reduce(self.fraction * local_mean)

    def uniform(self, shape: Shape) -> Tensor:
        """The numbers that one process would draw for these rows. Compiled code leaves out those that go unused."""
        width = math.prod(shape) // self._rows
        with _offset_stream(-_STREAM_OFFSET):
            random.random((self._start, width))
            numbers = random.random(shape)
            random.random((self._total - self._stop, width))
        return numbers

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the current batch, and offset the random stream so that ranks draw different numbers."""
        with set_mode(current_batch, self), _offset_stream(_STREAM_OFFSET):
            yield


def all_reduce_coalesced(arrays: list[Value]) -> list[Value]:
    """The sum of each array over the ranks, in one message."""
    # A count of labels must not widen the whole message.
    dtype = np.result_type(*[array.dtype for array in arrays if array.dtype.kind == "f"])
    total = all_reduce(np.concatenate([array.astype(dtype).ravel() for array in arrays]))
    bounds = itertools.pairwise(itertools.accumulate([array.size for array in arrays], initial=0))
    return [
        total[start:stop].reshape(array.shape).astype(array.dtype)
        for array, (start, stop) in zip(arrays, bounds, strict=True)
    ]


@contextmanager
def _offset_stream(distance: int) -> Iterator[None]:
    write(stream.counter, read(stream.counter) + distance % 2**64)
    try:
        yield
    finally:
        write(stream.counter, read(stream.counter) + -distance % 2**64)
