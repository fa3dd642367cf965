"""Privatization: a temporary that is always sharded in the same way becomes a smaller, private buffer for each shard.

Shards then share no cache line, and reuse their memory within a region, whose common buffers stay live until the join.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tinygrad_lite.compiler.ir.buffers import Access, Buffer
from tinygrad_lite.compiler.ir.kernels import Kernel
from tinygrad_lite.compiler.ir.steps import Conditional, Parallel, Region, Step

# The shard stride and the number of shards, or None for a use that is not in disjoint shards.
type Sharding = tuple[int, int] | None


def privatize(steps: list[Step]) -> list[Step]:
    """The steps on private buffers, wherever every use of a buffer allows it."""
    uses: dict[Buffer, set[Sharding]] = defaultdict(set)
    for buffer, sharding in _uses(steps):
        uses[buffer].add(sharding)
    private: dict[Buffer, tuple[Buffer, int]] = {}
    for buffer, (sharding, *others) in uses.items():
        if sharding and not others and not buffer.is_external and buffer.copies == 1:
            stride, count = sharding
            size = -(-buffer.size // (stride * count)) * stride
            private[buffer] = replace(buffer, size=size, copies=count), stride

    def moved(access: Access) -> Access:
        if access.buffer not in private:
            return access
        buffer, stride = private[access.buffer]  # It lacks the blocks of elements that belong to other shards.
        period = stride * buffer.copies
        strides = tuple([step if step % period else step // buffer.copies for step in access.strides])
        offset = access.offset // period * stride + access.offset % period
        return Access(buffer, offset, strides, access.loop_stride // buffer.copies)

    def rewritten(step: Step) -> Step:
        if isinstance(step, Parallel):
            step = replace(step, shard_strides={b: n for b, n in step.shard_strides.items() if b not in private})
        if isinstance(step, Region):
            return step.with_body(list(map(rewritten, step.body)))
        return step.with_accesses(moved) if isinstance(step, Kernel) else step

    return list(map(rewritten, steps)) if private else steps


def _uses(steps: list[Step]) -> Iterator[tuple[Buffer, Sharding]]:
    for step in steps:
        if isinstance(step, Parallel):
            yield from [(b, None if b in step.shared else (n, step.shards)) for b, n in step.shard_strides.items()]
        elif isinstance(step, Region):
            yield from [(step.condition.buffer, None)] if isinstance(step, Conditional) else []
            yield from _uses(step.body)
        else:
            yield from [(buffer, None) for buffer in step.reads + step.writes]
