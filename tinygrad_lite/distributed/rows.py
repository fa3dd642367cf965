"""Sums the gradient of a sparse table over the ranks, which exchange only the rows that they have used."""

import numpy as np

from tinygrad_lite.autograd.tensor import Tensor, gradient_cell
from tinygrad_lite.distributed.job import size, world
from tinygrad_lite.distributed.shard import Shard
from tinygrad_lite.ops.primitive import ArrayType, Primitive, Shape, Value
from tinygrad_lite.ops.rows import NO_ROW, Rows, as_masked, padded, total
from tinygrad_lite.state import active_tracer


def all_gather_rows(table: Tensor, is_present: Value, shard: Shard | None) -> Rows:
    """The entries of all ranks, if any has some. Without a `shard`, each rank had the whole batch."""
    found = gradient_cell(table).sparse()
    ours = Rows.none(table.shape, table.dtype) if found is None else found.value
    # Compiled code needs room for the entries of the others before it has heard from them.
    most = len(ours.indices) if shard is None else shard.largest_count(len(ours.indices))
    capacity = None if active_tracer.get() is None else most * size
    return Rows(*_all_gather_p(*ours, is_present, shape=table.shape, capacity=capacity))


def _all_gather(indices: Value, values: Value, is_present: Value, shape: Shape, capacity: int | None) -> Rows:
    is_masked = indices.dtype == np.bool_
    used = np.flatnonzero(indices if is_masked else indices != NO_ROW)
    ours = Rows(used if is_masked else indices[used], values[used])
    rows = total(world.allgather(ours) if is_present else [ours])
    if capacity is None:
        return padded(rows, max(len(rows.indices), 1))
    if is_masked:
        return as_masked(padded(rows, len(rows.indices) + 1), shape)
    if len(rows.indices) > capacity:
        raise ValueError(
            "Over several ranks, the lookups in a sparse Embedding may grow no faster than the batch. "
            "Pass compile=False, or leave out sparse=True."
        )
    return padded(rows, capacity)


def _gathered_types(indices: Value, values: Value, is_present: Value, shape: Shape, capacity: int) -> list[ArrayType]:
    length = shape[0] if indices.dtype == np.bool_ else capacity
    return [((length,), indices.dtype), ((length, *shape[1:]), values.dtype)]


_all_gather_p = Primitive("all_gather", _all_gather, multiple_results=True, shape_rule=_gathered_types, listed=False)
