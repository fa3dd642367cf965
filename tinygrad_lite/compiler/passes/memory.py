"""Places every temporary buffer in one arena, reusing the space of those that are no longer needed."""

import bisect
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set

from tinygrad_lite.compiler.ir.buffers import Buffer
from tinygrad_lite.compiler.ir.extents import Sizes, hint
from tinygrad_lite.compiler.ir.steps import MemoryPlan, Parallel, Region, Step, walk
from tinygrad_lite.compiler.ir.tiled import Tiled
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.ops.aligned import ALIGNMENT

PAGE = 4096


def plan(steps: list[Step[Tiled]], sizes: Sizes = hint) -> MemoryPlan:
    """The places of the temporary buffers, for some values of the symbolic extents."""
    uses = [[buffer for buffer in buffers if buffer.slot is None] for buffers in _uses(steps)]
    zeroed = [buffer for buffers in uses for buffer in buffers if buffer.is_zeroed]
    uses = [zeroed, *uses, zeroed]
    common, size = _by_span([[b for b in buffers if b.copies == 1] for buffers in uses], _spans(steps), sizes)
    own, length = _packed([[b for b in buffers if b.copies > 1] for buffers in uses], sizes)
    # Processors read ahead within a page, so each shard's buffers lie a page away from all others.
    start, pitch = size + PAGE, length + PAGE
    offsets = {buffer: [offset] for buffer, offset in common.items()}
    for buffer, offset in own.items():
        offsets[buffer] = [start + copy * pitch + offset for copy in range(buffer.copies)]
    if own:
        size = start + pitch * max(buffer.copies for buffer in own)
    return MemoryPlan(steps, offsets, size, sizes)


def _spans(steps: Sequence[Step[Tiled]]) -> dict[Buffer, int]:
    """How worksharing divides each buffer that several threads write."""
    split = [step for step in walk(steps) if isinstance(step, Tiled) and step.split is not None]
    return {a.buffer: step.span(a) for step in split for a in step.kernel.accesses if a.buffer in step.writes}


def _by_span(uses: list[list[Buffer]], spans: Mapping[Buffer, int], sizes: Sizes) -> tuple[dict[Buffer, int], int]:
    """Memory that one thread has written is slow for another to write.

    So a buffer that is divided among threads reuses only the space of those that are divided alike, unless that would
    make the arena much larger.
    """
    kinds = {b: (b.bytes, spans[b]) if b in spans else None for buffers in uses for b in buffers}
    offsets: dict[Buffer, int] = {}
    size = 0
    for kind in dict.fromkeys(kinds.values()):
        own, length = _packed([[buffer for buffer in buffers if kinds[buffer] == kind] for buffers in uses], sizes)
        offsets |= {buffer: size + offset for buffer, offset in own.items()}
        size += length
    if size < TUNING.small_arena_bytes:
        return offsets, size
    tight = _packed(uses, sizes)
    return tight if size > TUNING.arena_growth * tight[1] else (offsets, size)


def _packed(uses: list[list[Buffer]], sizes: Sizes) -> tuple[dict[Buffer, int], int]:
    last_use = {buffer: number for number, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []  # Start, end and last use, in order of address.
    size = 0
    for number, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in offsets:
                live = [block for block in live if block[2] >= number]
                length = math.ceil(sizes(buffer.bytes) / ALIGNMENT) * ALIGNMENT
                offsets[buffer] = start = _first_gap(live, length)
                bisect.insort(live, (start, start + length, last_use[buffer]))
                size = max(size, start + length)
    return offsets, size


def _uses(steps: Sequence[Step[Tiled]], outside: Set[Buffer] = frozenset()) -> Iterator[list[Buffer]]:
    """The buffers in use at each moment. Those in `outside` are also used before or after these steps."""
    users = Counter(buffer for step in steps for buffer in {*step.reads, *step.writes})
    for step in steps:
        if not isinstance(step, Region):
            yield step.reads + step.writes
            continue
        buffers = dict.fromkeys(step.reads + step.writes)
        captured = {buffer for buffer in buffers if users[buffer] > 1 or buffer in outside}
        held = [buffer for buffer in buffers if _is_held(buffer, step, buffer in captured)]
        yield from [held, *_uses(step.body, captured), held]


def _is_held(buffer: Buffer, region: Region[Tiled], is_captured: bool) -> bool:
    """Whether a buffer is live all through a region: for the next iteration, or for a shard that lags behind."""
    return buffer.copies == 1 or buffer in region.shared if isinstance(region, Parallel) else is_captured


def _first_gap(live: list[tuple[int, int, int]], length: int) -> int:
    position = 0
    for start, end, _ in live:
        if start - position >= length:
            break
        position = max(position, end)
    return position
