"""Binds a program's slots to the arrays in the cells that its trace reads and writes."""

import weakref

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Array, Packing, Slot
from tinygrad_lite.compiler.runtime.executor import Executor
from tinygrad_lite.compiler.runtime.prepacked import Prepacked, prepacked
from tinygrad_lite.compiler.runtime.workspace import Workspace
from tinygrad_lite.jit.guard import Guard
from tinygrad_lite.jit.trace import Trace
from tinygrad_lite.ops.aligned import ALIGNMENT, allocate
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.state import Cell, DataCell, is_private, peek, read, revision, store

# State of up to this size is copied for the sake of alignment. What is larger is read where it lies.
_WORTH_ALIGNING = 16 * 1024 * 1024
_UNBOUND = object()


class SharedMemory:
    """What the versions of a function share, so that memory follows the largest of them and not their number."""

    def __init__(self) -> None:
        self.workspace = Workspace()
        self._ids: dict[Cell, int] = {}
        self._holders: weakref.WeakSet[StateBinding] = weakref.WeakSet()

    def note_bound(self, cell: Cell, array: Value, holder: StateBinding) -> None:
        """When a cell has a new array, the other versions let go of their state, which would keep the old one alive."""
        if self._ids.setdefault(cell, id(array)) != id(array):
            for other in self._holders:
                if other is not holder:
                    other.release_all()
            self._holders.clear()
            self._ids[cell] = id(array)
        self._holders.add(holder)


class StateBinding:
    """The state of one version. It is bound as long as its `revision` is the latest."""

    def __init__(self, trace: Trace, guard: Guard, run: Executor, memory: SharedMemory) -> None:
        self._trace, self._run, self._slots, self._memory = trace, run, run.program.slots, memory
        self.revision: object = None
        self.written = {*trace.updated, *trace.created}
        # What `commit` has to do: the cells that get a new array or None, and those that do if their flag is false.
        self.pending: list[tuple[Cell, Array | None]] = []
        self.flags = {cell: bind_new(run, slot) for cell, slot in trace.optional.items()}
        self._sources: dict[int, Value] = {}
        self._prepacked: dict[Packing, Prepacked] = {}
        # The function may have asked a Tensor for its dtype without reading it.
        self._unread = {tensor: tensor.dtype for tensor in guard.tensors if tensor not in trace.read}

    def bind(self) -> bool:
        """Bind the cells that have changed. False if they no longer hold the types of array that were traced."""
        trace, seen = self._trace, revision.latest
        if any(peek(cell) is not None for cell in trace.found_empty):
            return False
        if any(tensor.dtype != dtype for tensor, dtype in self._unread.items()):
            return False
        changed = [
            (cell, slot)
            for cell, slot in trace.read.items()
            if self._sources.get(slot, _UNBOUND) is not peek(cell) or (cell in trace.updated and not is_private(cell))
        ]
        if not all(_has_type(peek(cell), self._slots[slot]) for cell, slot in changed):
            return False
        for cell, slot in changed:
            if cell in trace.updated and not self._can_overwrite(cell, slot):
                store(cell, copy_for(self._slots[slot], peek(cell)), private=True)
            self._bind_cell(cell, slot)
        self._bind_created()
        self.revision = seen
        return True

    def commit(self) -> None:
        """After a run, put its new arrays in their cells."""
        for cell, array in self.pending:
            store(cell, array, private=array is not None)
        self.pending = []
        for cell, is_present in self.flags.items():
            if not is_present:
                store(cell, None)

    def release(self, cell: DataCell) -> None:
        """Let go of the array that a cell held before its latest change."""
        if (slot := self._trace.read.get(cell)) is not None:
            self._sources.pop(slot, None)
            self._run.release([slot])

    def release_all(self) -> None:
        """Let go of all cells' arrays, until the next call."""
        self.revision, self._sources, self.pending, self._prepacked = None, {}, [], {}
        self._run.release([*self._trace.read.values(), *self._trace.created.values(), *self._run.program.packings])

    def _bind_created(self) -> None:
        self.pending = [(cell, None) for cell in self._trace.cleared if peek(cell) is not None]
        for cell, slot in self._trace.created.items():
            if self._can_overwrite(cell, slot):
                self._bind_cell(cell, slot)
            else:
                self._sources.pop(slot, None)
                self.pending.append((cell, array := bind_new(self._run, slot)))
                self._memory.note_bound(cell, array, self)

    def _can_overwrite(self, cell: Cell, slot: int) -> bool:
        return is_private(cell) and _has_layout(peek(cell), self._slots[slot])

    def _bind_cell(self, cell: Cell, slot: int) -> None:
        value, wanted, program = peek(cell), self._slots[slot], self._run.program
        if self._sources.get(slot) is value:
            return
        self._sources.pop(slot, None)  # Ctrl-C or a lack of memory must not leave it noted as bound.
        self._memory.note_bound(cell, value, self)
        for packing in [each for each in program.packings if each.slot == slot]:
            self._run.bind(packing, self._packed(cell, packing))
        if cell in self.written or slot not in program.bindings or _can_read_in_place(cell, wanted):
            self._run.bind(slot, np.asarray(value))
        else:
            aligned = self._packed(cell, Packing(slot, wanted.order))
            self._run.bind(slot, aligned.reshape(wanted.shape, order=wanted.order))
        self._sources[slot] = value

    def _packed(self, cell: Cell, packing: Packing) -> Array:
        """A copy that all versions share. Once it has been read an array never changes, so that cannot go stale."""
        packed = self._prepacked[packing] = prepacked(read(cell), packing)
        return packed.array


def bind_new(run: Executor, slot: int) -> Array:
    """A new array, bound to a slot."""
    run.bind(slot, array := allocate(*run.program.slots[slot]))
    return array


def copy_for(slot: Slot, value: Value) -> Array:
    """An aligned copy, in a slot's layout."""
    array = allocate(*slot)
    array[...] = value
    return array


def _has_type(value: Value, slot: Slot) -> bool:
    return value is not None and value.shape == slot.shape and value.dtype == slot.dtype


def _has_layout(value: Value, slot: Slot) -> bool:
    return isinstance(value, np.ndarray) and _has_type(value, slot) and value.flags[slot.order] and value.flags.aligned


def _can_read_in_place(cell: Cell, slot: Slot) -> bool:
    if not _has_layout(value := peek(cell), slot):
        return False
    return isinstance(cell, DataCell) or value.nbytes > _WORTH_ALIGNING or value.ctypes.data % ALIGNMENT == 0
