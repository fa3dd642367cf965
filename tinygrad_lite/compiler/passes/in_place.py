"""Makes updates in place, by copy coalescing.

Lowering gives `x.at[i].set(v)` a copy of all of `x`, followed by a write of `v`. Further copies carry the result to the
next iteration of a loop, or back to state. The two ends of a copy can be one buffer unless they interfere: unless one
is written while the other is live. The copy then goes away.
"""

import heapq
from collections import defaultdict
from collections.abc import Set
from dataclasses import replace

from tinygrad_lite.compiler.ir.buffers import Access, Buffer, dense
from tinygrad_lite.compiler.ir.costs import footprint
from tinygrad_lite.compiler.ir.kernels import Instruction, Kernel, copy
from tinygrad_lite.compiler.ir.layouts import memory_order
from tinygrad_lite.compiler.ir.steps import Conditional, If, Region, Step, walk
from tinygrad_lite.compiler.passes import undo
from tinygrad_lite.compiler.passes.fusion import dependencies
from tinygrad_lite.compiler.passes.liveness import interference, overwritten, whole_copy
from tinygrad_lite.compiler.tuning import TUNING


def update_in_place(steps: list[Step]) -> list[Step]:
    """The steps without the copies that updates do not need. A step that raises still leaves state as it was."""
    buffers = _updated_buffers(steps)
    if not buffers:
        return steps
    steps = _with_early_reads(steps, buffers)
    return undo.with_undo_logs(_renamed(steps, _coalesced(steps, buffers)))


def _copies(steps: list[Step]) -> list[tuple[Buffer, Buffer]]:
    """The source and target of each copy that could go away. Buffers with disjoint writes must keep them."""
    copies = filter(None, map(whole_copy, walk(steps)))
    return [ends for ends in copies if not any(buffer.has_disjoint_writes for buffer in ends)]


def _updated_buffers(steps: list[Step]) -> set[Buffer]:
    """The copies that are written in part or in a branch, and all buffers that further copies link them to.

    Other copies are left to fusion, which stores a value wherever it is needed while it is still in a register.
    """
    copies, linked = _copies(steps), defaultdict[Buffer, set[Buffer]](set)
    for source, target in copies:
        linked[source].add(target)
        linked[target].add(source)
    in_part = {b for step in walk(steps) if isinstance(step, Kernel) for b in set(step.writes) - overwritten(step)}
    in_branch = {buffer for step in walk(steps) if isinstance(step, If) for buffer in step.writes}
    found, latest = set[Buffer](), (in_part | in_branch) & {target for _, target in copies}
    while latest:
        found |= latest
        latest = {other for buffer in latest for other in linked[buffer]} - found
    return found


def _with_early_reads(steps: list[Step], buffers: Set[Buffer]) -> list[Step]:
    """The steps rearranged so that, where possible, nothing reads a buffer after it has been copied."""
    steps = [s.with_body(_with_early_reads(s.body, buffers)) if isinstance(s, Region) else s for s in steps]
    sources = {id(step): ends[0] for step in steps if (ends := whole_copy(step)) and ends[0] in buffers}
    return _with_saved_reads(_postponed(steps, sources.keys()), sources) if sources else steps


def _postponed(steps: list[Step], late: Set[int]) -> list[Step]:
    """The steps in order, except that those whose ids are in `late` run only when no other can."""
    needs, followers = dependencies(steps), defaultdict(list)
    for number, earlier in enumerate(needs):
        for each in earlier:
            followers[each].append(number)
    ready = sorted((id(step) in late, number) for number, step in enumerate(steps) if not needs[number])
    ordered = []
    while ready:
        _, number = heapq.heappop(ready)
        ordered.append(steps[number])
        for follower in followers[number]:
            needs[follower].remove(number)
            if not needs[follower]:
                heapq.heappush(ready, (id(steps[follower]) in late, follower))
    return ordered


def _with_saved_reads(steps: list[Step], sources: dict[int, Buffer]) -> list[Step]:
    """A small part of a buffer that is read after its copy, as a row is in a swap, is saved before that copy."""
    groups: list[list[Step]] = []
    copied: dict[Buffer, list[Step]] = {}  # The group that ends in a buffer's copy, while that buffer is unchanged.
    for step in steps:
        is_affected = isinstance(step, Kernel) and not copied.keys().isdisjoint(step.reads)
        groups.append([_reading_saved(step, copied) if isinstance(step, Kernel) and is_affected else step])
        for buffer in step.writes:
            copied.pop(buffer, None)
        if id(step) in sources:
            copied.setdefault(sources[id(step)], groups[-1])
    return [step for group in groups for step in group]


def _reading_saved(kernel: Kernel, copied: dict[Buffer, list[Step]]) -> Kernel:
    def saved(each: Instruction) -> Instruction:
        if each.operation != "load" or each.operands or (access := each.argument).buffer not in copied:
            return each
        if footprint(access, kernel.extents) > access.buffer.size * TUNING.largest_saved_fraction:
            return each
        shape = tuple([extent if stride else 1 for extent, stride in zip(kernel.extents, access.strides, strict=False)])
        part = dense(shape, each.dtype, memory_order(access.strides))
        copied[access.buffer].insert(0, copy(shape, access, part).without_unit_axes())
        return each._replace(argument=part.with_strides(map(lambda a, b: a and b, access.strides, part.strides)))

    return replace(kernel, terms=tuple(map(saved, kernel.terms)), body=tuple(map(saved, kernel.body)))


def _coalesced(steps: list[Step], buffers: Set[Buffer]) -> dict[Buffer, Buffer]:
    """The buffer that is to stand for each of `buffers`."""
    conflicts, exposed = interference(steps, buffers), undo.exposed_writes(steps)
    groups = {buffer: {buffer} for buffer in buffers}
    names = {buffer: buffer for buffer in buffers}
    copies = [ends for ends in _copies(steps) if set(ends) <= buffers]
    # Copies among temporaries come first, since they are the ones that loops repeat.
    for source, target in sorted(copies, key=lambda ends: ends[0].is_external or ends[1].is_external):
        kept, gone = sorted([names[source], names[target]], key=lambda b: (b.is_external, len(groups[b])), reverse=True)
        if kept is gone or gone.is_external or any(conflicts[each] & groups[kept] for each in groups[gone]):
            continue
        if not kept.is_external or undo.is_cheap_to_undo(groups[kept] | groups[gone], exposed):
            groups[kept] |= groups[gone]
            names |= dict.fromkeys(groups[gone], kept)
    return names


def _renamed(steps: list[Step], names: dict[Buffer, Buffer]) -> list[Step]:
    """The steps on the buffers that stand for theirs, without the copies from a buffer to itself."""

    def rename(access: Access) -> Access:
        return access._replace(buffer=names.get(access.buffer, access.buffer))

    def is_needed(step: Step) -> bool:
        return (ends := whole_copy(step)) is None or ends[0] is not ends[1]

    def renamed(step: Step) -> Step:
        match step:
            case Conditional():
                return replace(step, body=_renamed(step.body, names), condition=rename(step.condition))
            case Region():
                return step.with_body(_renamed(step.body, names))
        return step.with_accesses(rename)

    return list(filter(is_needed, map(renamed, steps)))
