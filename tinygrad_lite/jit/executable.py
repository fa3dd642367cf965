"""A compiled trace, bound to the cells that it reads and writes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.graph import UNRECORDED
from tinygrad_lite.autograd.tensor import Logits, wrap
from tinygrad_lite.compiler.cores import shard_count
from tinygrad_lite.compiler.ir.buffers import Array, Slot
from tinygrad_lite.compiler.pipeline import stage_texts
from tinygrad_lite.compiler.runtime.executor import Executor
from tinygrad_lite.compiler.runtime.profile import timed_plan
from tinygrad_lite.compiler.runtime.program import Program
from tinygrad_lite.compiler.runtime.threads import get_num_threads
from tinygrad_lite.compiler.trace.tapes import has_tape
from tinygrad_lite.errors import RangeError
from tinygrad_lite.jit.arguments import Call, recognizer
from tinygrad_lite.jit.binding import SharedMemory, StateBinding, bind_new, copy_for
from tinygrad_lite.jit.guard import Guard
from tinygrad_lite.jit.trace import Result, Trace
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.state import revision

# Copying an array of up to this size costs less than finding its address.
_SMALL = 32 * 1024
_NODES = {"tensor": None, "tensor without its graph": UNRECORDED}
_UNMADE = object()


class Executable:
    """One version of a compiled function. Call `is_current` before each use, from one thread at a time."""

    def __init__(
        self, trace: Trace, guard: Guard, program: Program, memory: SharedMemory, argument_count: int, is_streamed: bool
    ) -> None:
        self.trace, self.guard, self._shards = trace, guard, shard_count()
        self.is_reusable = guard.lasts(is_streamed)
        self._streamed = argument_count * is_streamed
        self.program = program
        slots, first_output = self.program.slots, len(trace.graph.inputs)
        self._arguments = range(argument_count)
        self._outputs = range(first_output, len(slots) - len(trace.created) - len(trace.optional))
        self._run = Executor(self.program, [*self._arguments, *self._outputs], memory.workspace)
        self._stages: list[Any] = []
        self._large_outputs = [slot for slot in self._outputs if slots[slot].bytes > _SMALL]
        self._large = [slot for slot in (*self._arguments, *self._outputs) if slots[slot].bytes > _SMALL]
        self._recognizer: Any = _UNMADE
        # The usual result, one small Tensor, is put together without a walk over a tree.
        is_usual = trace.structure is None and trace.results[0].detail is None and not self._large_outputs
        self._only_node: Any = _NODES.get(trace.results[0].kind, _UNMADE) if is_usual else _UNMADE
        for slot, constant in trace.constants.items():
            self._run.bind(slot, copy_for(slots[slot], constant) if slots[slot].shape else constant)
        self.constant_bytes = sum(each.nbytes for each in trace.constants.values())
        trace.constants = {}  # They would be held twice.
        self._may_overflow = has_tape(trace.graph)
        self.state = StateBinding(trace, guard, self._run, memory)
        self.state.bind()

    def is_current(self) -> bool:
        """Whether the trace still describes the function. If so, its state is bound."""
        is_valid = self.is_reusable and self._shards == shard_count() and self.guard.holds()
        return is_valid and (self.state.revision is revision.latest or self.state.bind())

    def recognizer(self, call: Call) -> Callable[..., Any] | None:
        """A quick test for calls of this version that also does the work of `is_current`. See `arguments`."""
        if self._recognizer is _UNMADE:
            is_bound = "({}.revision is {}.latest or {}.bind())", self.state, revision, self.state
            is_sharded_alike = "{}() == {}", shard_count, self._shards
            self._recognizer = recognizer(
                call, [("{}()", self.guard.holds), is_sharded_alike, is_bound], self.state.written
            )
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
            bind_new(self._run, slot)
        self._run.once()
        if self.state.pending or self.state.flags:
            self.state.commit()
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
        if not self.is_reusable or (self.state.written and self._may_overflow):
            count = 1  # After an overflow the call is made again, so no earlier row may have changed state.
        is_independent = not self.state.written and not trace.cleared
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
        self.state.commit()
        return trees.unflatten(trace.structure, outputs)

    def plan(self, inputs: Sequence[Value]) -> str:
        """The program's steps, with their times for these inputs."""
        self._stages = []
        for slot, value in enumerate(inputs):
            self._run.bind(slot, copy_for(self.program.slots[slot], value))
        for slot in self._outputs:
            bind_new(self._run, slot)
        return timed_plan(self._run)

    def stages(self) -> dict[str, str]:
        """The program as text, after each pass."""
        return stage_texts(self.trace.graph, self._streamed)

    def _repeat_once(self, stacks: Sequence[Array]) -> Any:
        stages = self._stages or self._stage()
        for slot, stack in enumerate(stacks):
            stages[slot][...] = stack
        self._run.once()
        self.state.commit()
        return trees.unflatten(self.trace.structure, [stages[slot][None].copy("K") for slot in self._outputs])

    def _stage(self) -> list[Any]:
        """For each small argument and result, by slot, an array that stays bound and is copied to or from."""
        stages: list[Any] = [None] * len(self.program.slots)
        for slot in (*self._arguments, *self._outputs):
            if self.program.slots[slot].bytes <= _SMALL:
                stages[slot] = bind_new(self._run, slot)
        self._stages = stages  # Not before it is whole, in case of Ctrl-C.
        return stages

    def _bind_stack(self, slot: int, count: int) -> Array:
        shape, dtype, order = self.program.slots[slot]
        stack = np.empty((count, *(shape if order == "C" else shape[::-1])), dtype)
        self._run.bind(slot, stack)
        return stack if order == "C" else stack.transpose(0, *range(len(shape), 0, -1))


def _laid_out(argument: Value, slot: Slot) -> Array:
    array: Array = np.asarray(argument, slot.dtype, "C")
    return array if array.flags.aligned else array.copy()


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
