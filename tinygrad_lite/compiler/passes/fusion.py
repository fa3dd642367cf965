"""Merges kernels that visit the same elements, so that values pass in registers and not through memory.

This is what puts a bias and an activation, or an optimizer's whole update, into the epilogue of a matmul.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TypeGuard

from tinygrad_lite.compiler.ir.buffers import Access, Buffer
from tinygrad_lite.compiler.ir.kernels import WRITES, Axis, Instruction, Kernel, needed_for
from tinygrad_lite.compiler.ir.steps import Region, Step
from tinygrad_lite.compiler.passes.liveness import changed
from tinygrad_lite.compiler.tuning import TUNING


@dataclass(eq=False)
class _Group:
    """The steps with some `numbers`, merged into one. `members` and `ancestors` are sets of step numbers, as bits."""

    step: Step
    numbers: list[int]
    members: int
    ancestors: int = 0
    predecessors: set[_Group] = field(default_factory=set)
    successors: set[_Group] = field(default_factory=set)

    def follow(self, earlier: _Group) -> None:
        self.predecessors.add(earlier)
        earlier.successors.add(self)

    def descendants(self) -> set[_Group]:
        found, latest = set[_Group](), self.successors
        while latest:
            found |= latest
            latest = {later for group in latest for later in group.successors} - found
        return found


def fuse(steps: list[Step]) -> list[Step]:
    """Fewer steps with the same effect."""
    steps = _merged(steps)
    return _without_dead_stores(steps, {buffer for step in steps for buffer in step.reads})


def _merged(steps: list[Step]) -> list[Step]:
    steps = [
        step.with_body(_with_scalars_merged(_merged(step.body))) if isinstance(step, Region) else step for step in steps
    ]
    homes: dict[int, _Group] = {}
    for number, (step, earlier) in enumerate(zip(steps, dependencies(steps), strict=True)):
        group = _Group(step, [number], 1 << number)
        for predecessor in {homes[each] for each in earlier}:
            group.follow(predecessor)
            group.ancestors |= predecessor.ancestors | predecessor.members
        for producer in sorted(group.predecessors, key=lambda each: -each.members):
            if (merged := _try_merge(producer, group)) is not None:
                _absorb(group, producer, merged)
        homes |= dict.fromkeys(group.numbers, group)
    return _schedule(set(homes.values()))


def _with_scalars_merged(steps: list[Step]) -> list[Step]:
    """Horizontal fusion of adjacent kernels on scalars, such as a loop's counters, which cost less than their calls."""

    def is_scalar(step: Step) -> TypeGuard[Kernel]:
        if not isinstance(step, Kernel) or step.shape or step.reduction:
            return False
        return all(each.computed_offset is None and not each.may_collide for each in step.body)

    merged = steps[:1]
    for step in steps[1:]:
        if is_scalar(last := merged[-1]) and is_scalar(step) and len(last.body + step.body) <= TUNING.longest_fused:
            keeps_subnormals = last.keeps_subnormals or step.keeps_subnormals
            merged[-1] = Kernel((), _joined(last.body, step.body), keeps_subnormals=keeps_subnormals)
        else:
            merged.append(step)
    return merged


def dependencies(steps: list[Step]) -> list[set[int]]:
    """For each step, the earlier ones that it must follow.

    Steps that may raise keep their order, so that errors come as in eager code. No external write moves past one.
    """
    writers: dict[Buffer, list[int]] = defaultdict(list)
    readers: dict[Buffer, list[int]] = defaultdict(list)
    barrier: list[int] = []  # The latest step that may raise, and the external writes since.
    external: list[int] = []
    needs = []
    for number, step in enumerate(steps):
        touched = step.reads + [buffer for buffer in step.writes if not buffer.has_disjoint_writes]
        # The latest writer follows all earlier ones, except among the writers of pieces.
        earlier = {each for b in touched for each in (writers[b] if b.has_disjoint_writes else writers[b][-1:])}
        for buffer in changed(step):
            earlier.update(readers[buffer] if buffer.has_disjoint_writes else readers.pop(buffer, ()))
        if not isinstance(step, Kernel):
            earlier.update(barrier, external)
            barrier, external = [number], []
        elif any(buffer.is_external for buffer in step.writes):
            earlier.update(barrier)
            external.append(number)
        needs.append(earlier)
        for buffer in step.reads:
            readers[buffer].append(number)
        for buffer in step.writes:
            writers[buffer].append(number)
    return needs


def _try_merge(producer: _Group, consumer: _Group) -> Kernel | None:
    if any(other.ancestors & producer.members for other in consumer.predecessors):
        return None  # Something else has to run between the two.
    if not isinstance(producer.step, Kernel) or not isinstance(consumer.step, Kernel):
        return None
    if (
        producer.step.reduction
        and not producer.step.shape
        and consumer.ancestors & ~producer.ancestors & ~producer.members
    ):
        return None  # A single number saves nothing, and whatever else needs it would have to wait longer.
    return merge(producer.step, consumer.step)


def _absorb(group: _Group, producer: _Group, merged: Kernel) -> None:
    group.step = merged
    group.numbers += producer.numbers
    group.members |= producer.members
    group.ancestors &= ~group.members
    for earlier in producer.predecessors:
        earlier.successors.remove(producer)
        group.follow(earlier)
    for later in producer.successors:
        later.predecessors.remove(producer)
        if later is not group:
            later.follow(group)
    for later in group.descendants():
        later.ancestors |= group.ancestors | group.members


def merge(first: Kernel, second: Kernel) -> Kernel | None:
    """One kernel for both, if the second reads each element just where the first writes it."""
    code = first.body + second.body
    if (first.reduction and second.reduction) or len(code) > TUNING.longest_fused:
        return None
    stores = {each.argument.start: each.argument for each in first.body if each.operation == "store"}
    loads = [each.argument for each in second.body if each.operation == "load" and each.argument.start in stores]
    if not loads or any(each.may_collide for each in code):
        return None
    axes = _common_axes(first, stores[loads[0].start], second, loads[0])
    if axes is None:
        return None
    first, second = first.with_axes(axes[0]), second.with_axes(axes[1])
    if _conflicts(first, second) or _conflicts(second, first):
        return None
    body, keeps_subnormals = _joined(first.body, second.body), first.keeps_subnormals or second.keeps_subnormals
    return replace(second if second.reduction else first, body=body, keeps_subnormals=keeps_subnormals)


def _common_axes(first: Kernel, store: Access, second: Kernel, load: Access) -> tuple[list[Axis], list[Axis]] | None:
    """Loops for both kernels that go through the stored array in step. An axis is split where a reshape split it."""
    ours, theirs = (
        sorted([Axis(*each) for each in enumerate(kernel.shape)], key=lambda axis: -access.strides[axis.source])
        for kernel, access in ((first, store), (second, load))
    )
    paired: tuple[list[Axis], list[Axis]] = [], []
    while ours and theirs:
        extent = min(ours[-1].extent, theirs[-1].extent)
        for remaining, chosen in zip((ours, theirs), paired, strict=True):
            axis = remaining.pop()
            if axis.extent % extent:
                return None
            chosen.insert(0, axis._replace(extent=extent))
            if axis.extent > extent:
                remaining.append(Axis(axis.source, axis.extent // extent, axis.scale * extent))
    return None if ours or theirs else paired


def _conflicts(writer: Kernel, other: Kernel) -> bool:
    """Whether `other` touches what `writer` writes anywhere but at the current element."""
    written = [each.argument for each in writer.body if each.operation in WRITES]
    buffers = {access.buffer for access in written}
    if any(each.touches_memory and each.argument.buffer in buffers for each in other.terms):
        return True
    shared = [each for each in other.body if each.touches_memory and each.argument.buffer in buffers]
    shared = [each for each in shared if each.operation == "load" or not each.argument.buffer.has_disjoint_writes]
    return any(each.computed_offset is not None or _overlaps(each.argument, written) for each in shared)


def _overlaps(access: Access, written: list[Access]) -> bool:
    """Whether an access meets a write at another element."""
    return access not in written and any(w.buffer is access.buffer and not _is_next_row(w, access) for w in written)


def _is_next_row(one: Access, other: Access) -> bool:
    """Whether two accesses are a step of a loop apart, as those to a carry and to its next value are."""
    return (
        one.loop_stride != 0 and one.strides == other.strides and abs(one.offset - other.offset) == abs(one.loop_stride)
    )


def _joined(*bodies: tuple[Instruction, ...]) -> tuple[Instruction, ...]:
    """The bodies in turn, with repeats dropped and with loads of what was just stored replaced by that value."""
    code: list[Instruction] = []
    known: dict[Instruction, int] = {}
    for body in bodies:
        places: list[int] = []
        for each in body:
            each = each._replace(operands=tuple([places[operand] for operand in each.operands]))
            if each.operation == "store":
                known[Instruction("load", each.dtype, (), each.argument)] = each.operands[0]
            if each not in known or each.operation == "store":
                known[each] = len(code)
                code.append(each)
            places.append(known[each])
    return tuple(code)


def _schedule(groups: set[_Group]) -> list[Step]:
    """Each group as early as its first step stood, after whatever it depends on."""

    def latest_first(some: Iterable[_Group]) -> list[_Group]:
        return sorted(some, key=lambda group: -min(group.numbers))

    done: dict[_Group, Step] = {}
    stack = latest_first(groups)
    while stack:
        if waiting := [each for each in stack[-1].predecessors if each not in done]:
            stack += latest_first(waiting)
        else:
            group = stack.pop()
            done.setdefault(group, group.step)
    return list(done.values())


def _without_dead_stores(steps: list[Step], read: set[Buffer]) -> list[Step]:
    steps = [s.with_body(_without_dead_stores(s.body, read)) if isinstance(s, Region) else s for s in steps]
    steps = [_pruned(step, read) if isinstance(step, Kernel) else step for step in steps]
    return [step for step in steps if step.writes]


def _pruned(kernel: Kernel, read: set[Buffer]) -> Kernel:
    def is_dead(each: Instruction) -> bool:
        return each.operation in WRITES and each.argument.buffer not in read and not each.argument.buffer.is_external

    return replace(kernel, body=needed_for(kernel.body, [n for n, each in enumerate(kernel.body) if not is_dead(each)]))
