"""A compiled trace, bound to the cells that it reads and writes."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.graph import UNRECORDED
from tinygrad_lite.autograd.tensor import Logits, wrap
from tinygrad_lite.compiler.cores import shard_count
from tinygrad_lite.compiler.ir.buffers import Packing, Slot
from tinygrad_lite.compiler.pipeline import stage_texts
from tinygrad_lite.compiler.runtime.executor import Array, Executor
from tinygrad_lite.compiler.runtime.prepacked import Prepacked, prepacked
from tinygrad_lite.compiler.runtime.profile import timed_plan
from tinygrad_lite.compiler.runtime.program import Program
from tinygrad_lite.compiler.runtime.threads import get_num_threads
from tinygrad_lite.compiler.runtime.workspace import Workspace
from tinygrad_lite.compiler.trace.tapes import has_tape
from tinygrad_lite.errors import RangeError
from tinygrad_lite.jit.arguments import Call, recognizer
from tinygrad_lite.jit.guard import Guard
from tinygrad_lite.jit.trace import Result, Trace
from tinygrad_lite.ops.aligned import ALIGNMENT, allocate
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.state import Cell, is_private, peek, read, revision, store

# Copying an array of up to this size costs less than finding its address.
_SMALL = 32 * 1024
# State of up to this size is copied for the sake of alignment. What is larger is data, and read where it lies.
_WORTH_ALIGNING = 16 * 1024 * 1024
_NODES = {"tensor": None, "tensor without its graph": UNRECORDED}
_UNMADE = object()


class SharedMemory:
    """What the versions of a function share, so that memory follows the largest of them and not their number."""

    def __init__(self) -> None:
        self.workspace = Workspace()
        self._ids: dict[Cell, int] = {}
        self._holders: weakref.WeakSet[Executable] = weakref.WeakSet()

    def note_bound(self, cell: Cell, array: Value, holder: Executable) -> None:
        """When a cell has a new array, the other versions let go of their state, which would keep the old one alive."""
        if self._ids.setdefault(cell, id(array)) != id(array):
            for other in self._holders:
                if other is not holder:
                    other.release_state()
            self._holders.clear()
            self._ids[cell] = id(array)
        self._holders.add(holder)


class Executable:
    """One version of a compiled function. Call `is_current` before each use, from one thread at a time."""

    def __init__(
        self, trace: Trace, guard: Guard, program: Program, memory: SharedMemory, argument_count: int, is_streamed: bool
    ) -> None:
        self.trace, self.guard, self._shards = trace, guard, shard_count()
        self.is_reusable = guard.lasts(is_streamed)
        self._streamed = argument_count * is_streamed
        self.program, self._memory = program, memory
        slots, first_output = self.program.slots, len(trace.graph.inputs)
        self._arguments = range(argument_count)
        self._outputs = range(first_output, len(slots) - len(trace.created) - len(trace.optional))
        self._run = Executor(self.program, [*self._arguments, *self._outputs], memory.workspace)
        self._stages: list[Any] = []
        self._large_outputs = [slot for slot in self._outputs if slots[slot].bytes > _SMALL]
        self._large = [slot for slot in (*self._arguments, *self._outputs) if slots[slot].bytes > _SMALL]
        self._recognizer: Any = _UNMADE
        self._proxy = weakref.proxy(self)  # The recognizer must not keep its owner, and so the arena, alive.
        # The usual result, one small Tensor, is put together without a walk over a tree.
        is_usual = trace.structure is None and trace.results[0].detail is None and not self._large_outputs
        self._only_node: Any = _NODES.get(trace.results[0].kind, _UNMADE) if is_usual else _UNMADE
        for slot, constant in trace.constants.items():
            self._run.bind(slot, _copy(constant, slots[slot]) if slots[slot].shape else constant)
        trace.constants = {}  # They would be held twice.
        self._flags = {cell: self._bind_new(slot) for cell, slot in trace.optional.items()}
        self._sources: dict[int, Value] = {}
        self._prepacked: dict[Packing, Prepacked] = {}
        self._pending: list[tuple[Cell, Array | None]] = []
        self._revision: object = None
        # The function may have asked a Tensor for its dtype without reading it.
        self._unread = {tensor: tensor.dtype for tensor in guard.tensors if tensor not in trace.read}
        self._may_overflow = has_tape(trace.graph)
        self.written = {*trace.updated, *trace.created}
        self._bind_state()

    def is_current(self) -> bool:
        """Whether the trace still describes the function. If so, its state is bound."""
        is_valid = self.is_reusable and self._shards == shard_count() and self.guard.holds()
        return is_valid and (self._revision is revision.latest or self._bind_state())

    def recognizer(self, call: Call) -> Callable[..., Any] | None:
        """A quick test for calls of this version that also does the work of `is_current`. See `arguments`."""
        if self._recognizer is _UNMADE:
            is_bound = "({}._revision is {}.latest or {}._bind_state())", self._proxy, revision, self._proxy
            is_sharded_alike = "{}() == {}", shard_count, self._shards
            self._recognizer = recognizer(call, [*self.guard.conditions, is_sharded_alike, is_bound], self.written)
        return self._recognizer  # type: ignore[no-any-return]

    def run(self, inputs: Sequence[Value]) -> Any:
        """Run once, and return what the function would. Small calls spend most of their time here."""
        stages = self._stages or self._stage()
        for slot, value in enumerate(inputs):
            if (stage := stages[slot]) is not None:
                stage[...] = value
            else:
                self._run.bind(slot, _laid_out(value, self.program.slots[slot]))
        for slot in self._large_outputs:
            self._bind_new(slot)
        self._run.once()
        if self._pending or self._flags:
            self._commit()
        if self._only_node is not _UNMADE:
            if self._large:
                self._run.release(self._large)
            return wrap(stages[self._outputs.start].copy(), self._only_node)
        bound = self._run.bound
        outputs = iter([bound[slot] if stages[slot] is None else bound[slot].copy() for slot in self._outputs])
        self._run.release(self._large)
        return trees.unflatten(self.trace.structure, [_rebuild(result, outputs) for result in self.trace.results])

    def repeat(self, stacks: Sequence[Array]) -> Any:
        """Run for as many rows of the stacks as one native call can, and return the results as stacked arrays."""
        trace, count = self.trace, len(stacks[0])
        if count == 1 and not self._large:
            return self._repeat_once(stacks)
        replaced = {*trace.created, *trace.cleared, *trace.optional}
        if not replaced.isdisjoint(trace.read) or trace.created.keys() & trace.found_empty:
            count = 1  # It leaves a cell in another form than it found it in, so the next row needs another trace.
        if not self.is_reusable or (self.written and self._may_overflow):
            count = 1  # After an overflow the call is made again, so no earlier row may have changed state.
        is_independent = not self.written and not trace.cleared
        if is_independent and count > (threads := get_num_threads()):
            count -= count % threads
        self._stages = []
        for slot, stack in enumerate(stacks):
            self._run.bind(slot, _laid_out(stack, self.program.slots[slot]))
        outputs = [self._bind_stack(slot, count) for slot in self._outputs]
        try:
            (self._run.repeat_in_parallel if is_independent else self._run.repeat)(count)
        except RangeError, IndexError:
            if is_independent or not self._run.completed:
                raise
            # The rows before a failed check have had their effect. The next call starts with it, and so raises.
            outputs = [output[: self._run.completed] for output in outputs]
        self._run.release([*self._arguments, *self._outputs])
        self._commit()
        return trees.unflatten(trace.structure, outputs)

    def release(self, cell: Cell) -> None:
        """Let go of the array that a cell held before its latest change."""
        if (slot := self.trace.read.get(cell)) is not None:
            self._sources.pop(slot, None)
            self._prepacked = {packing: each for packing, each in self._prepacked.items() if packing.slot != slot}
            self._run.release([slot])

    def plan(self, inputs: Sequence[Value]) -> str:
        """The program's steps, with their times for these inputs."""
        self._stages = []
        for slot, value in enumerate(inputs):
            self._run.bind(slot, _copy(value, self.program.slots[slot]))
        for slot in self._outputs:
            self._bind_new(slot)
        return timed_plan(self._run)

    def stages(self) -> dict[str, str]:
        """The program as text, after each pass."""
        return stage_texts(self.trace.graph, self._streamed)

    def release_state(self) -> None:
        """Let go of the cells' arrays, until the next call."""
        self._revision, self._sources, self._pending, self._prepacked = None, {}, [], {}
        self._run.release([*self.trace.read.values(), *self.trace.created.values(), *self.program.packings])

    def _repeat_once(self, stacks: Sequence[Array]) -> Any:
        stages = self._stages or self._stage()
        for slot, stack in enumerate(stacks):
            stages[slot][...] = stack
        self._run.once()
        self._commit()
        return trees.unflatten(self.trace.structure, [stages[slot][None].copy("K") for slot in self._outputs])

    def _stage(self) -> list[Any]:
        """For each small argument and result, by slot, an array that stays bound and is copied to or from."""
        stages: list[Any] = [None] * len(self.program.slots)
        for slot in (*self._arguments, *self._outputs):
            if self.program.slots[slot].bytes <= _SMALL:
                stages[slot] = self._bind_new(slot)
        self._stages = stages  # Not before it is whole, in case of Ctrl-C.
        return stages

    def _bind_new(self, slot: int) -> Array:
        array = allocate(*self.program.slots[slot])
        self._run.bind(slot, array)
        return array

    def _bind_stack(self, slot: int, count: int) -> Array:
        shape, dtype, order = self.program.slots[slot]
        stack = np.empty((count, *(shape if order == "C" else shape[::-1])), dtype)
        self._run.bind(slot, stack)
        return stack if order == "C" else stack.transpose(0, *range(len(shape), 0, -1))

    def _bind_state(self) -> bool:
        trace, slots, seen = self.trace, self.program.slots, revision.latest
        if any(peek(cell) is not None for cell in trace.found_empty):
            return False
        if any(tensor.dtype != dtype for tensor, dtype in self._unread.items()):
            return False
        changed = [
            (cell, slot)
            for cell, slot in trace.read.items()
            if self._sources.get(slot, _UNMADE) is not peek(cell) or not (is_private(cell) or cell not in trace.updated)
        ]
        if not all(_has_type(peek(cell), slots[slot]) for cell, slot in changed):
            return False
        for cell, slot in changed:
            if cell in trace.updated and not self._can_overwrite(cell, slot):
                store(cell, _copy(peek(cell), slots[slot]), private=True)
            self._bind_cell(cell, slot)
        self._pending = [(cell, None) for cell in trace.cleared if peek(cell) is not None]
        for cell, slot in trace.created.items():
            if self._can_overwrite(cell, slot):
                self._bind_cell(cell, slot)
            else:
                self._sources.pop(slot, None)
                self._pending.append((cell, self._bind_new(slot)))
                self._memory.note_bound(cell, self._run.bound[slot], self)
        self._revision = seen
        return True

    def _can_overwrite(self, cell: Cell, slot: int) -> bool:
        return is_private(cell) and _has_layout(peek(cell), self.program.slots[slot])

    def _bind_cell(self, cell: Cell, slot: int) -> None:
        value, wanted = peek(cell), self.program.slots[slot]
        if self._sources.get(slot) is value:
            return
        self._sources.pop(slot, None)  # Ctrl-C or a lack of memory must not leave it noted as bound.
        self._memory.note_bound(cell, value, self)
        for packing in [each for each in self.program.packings if each.slot == slot]:
            # Once it has been read an array never changes, so what is packed from it cannot go stale.
            packed = prepacked(read(cell), packing)
            self._run.bind(packing, packed.array)
            self._prepacked[packing] = packed
        if cell in self.written or slot not in self.program.bindings or _can_read_in_place(value, wanted):
            self._run.bind(slot, np.asarray(value))
        else:  # All versions share one aligned copy.
            plain = Packing(slot, wanted.order)
            packed = self._prepacked[plain] = prepacked(read(cell), plain)
            self._run.bind(slot, packed.array.reshape(wanted.shape, order=wanted.order))
        self._sources[slot] = value

    def _commit(self) -> None:
        for cell, array in self._pending:
            store(cell, array, private=array is not None)
        self._pending = []
        for cell, is_present in self._flags.items():
            if not is_present:
                store(cell, None)


def _has_type(value: Value, slot: Slot) -> bool:
    return value is not None and value.shape == slot.shape and value.dtype == slot.dtype


def _has_layout(value: Value, slot: Slot) -> bool:
    return isinstance(value, np.ndarray) and _has_type(value, slot) and value.flags[slot.order] and value.flags.aligned


def _can_read_in_place(value: Value, slot: Slot) -> bool:
    return _has_layout(value, slot) and (value.nbytes > _WORTH_ALIGNING or value.ctypes.data % ALIGNMENT == 0)


def _laid_out(argument: Value, slot: Slot) -> Array:
    array: Array = np.asarray(argument, slot.dtype, "C")
    return array if array.flags.aligned else array.copy()


def _copy(value: Value, slot: Slot) -> Array:
    array = allocate(*slot)
    array[...] = value
    return array


def _rebuild(result: Result, outputs: Iterator[Array]) -> Any:
    kind, detail = result
    if kind == "python":
        return detail
    array = next(outputs)
    if kind not in _NODES:
        return array if kind == "array" else array[()] if kind == "scalar" else array.item()
    tensor = wrap(array, _NODES[kind])
    if detail is not None:
        tensor._logits = Logits(detail, wrap(next(outputs), tensor._node))
    return tensor
