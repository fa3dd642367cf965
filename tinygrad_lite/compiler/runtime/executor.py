"""Runs a program, and makes the host calls that it asks for."""

import ctypes
import time
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from tinygrad_lite.compiler.codegen.opcodes import NEXT, POOL, START, STOP
from tinygrad_lite.compiler.ir.buffers import Access, Array, Binding
from tinygrad_lite.compiler.ir.extents import Sizes
from tinygrad_lite.compiler.parallel.costs import batch_threads
from tinygrad_lite.compiler.runtime import threads
from tinygrad_lite.compiler.runtime.autotuning import ThreadTuner
from tinygrad_lite.compiler.runtime.commands import CommandBuffer, fork_join
from tinygrad_lite.compiler.runtime.program import Program
from tinygrad_lite.compiler.runtime.workspace import Workspace
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops.primitive import Shape
from tinygrad_lite.ops.quiet import quietly


class Executor:
    """A program with its memory. Bind an array to each slot, then run it, from one thread at a time.

    When it is repeated, each `streamed` slot moves on to the next array of a contiguous stack.
    """

    def __init__(
        self,
        program: Program,
        streamed: Iterable[int] = (),
        workspace: Workspace | None = None,
        *,
        is_timed: bool = False,
    ) -> None:
        self.program, self._streamed = program, list(streamed)
        self._tuner = ThreadTuner()
        self._replicas: list[Executor] = []
        self._commands = CommandBuffer(program, self._streamed, is_timed)
        self._words = (ctypes.c_int64 * len(self._commands.words))()
        self._drive = program.driver.run
        self.bound: dict[Binding, Array] = {}
        # The workspace knows its user by a token, since a reference to the executor would make a cycle.
        self._workspace, self._token, self._arena_address = workspace or Workspace(), object(), 0
        zeroed = [(buffer, start) for buffer, starts in program.offsets.items() if buffer.is_zeroed for start in starts]
        self._zeroed = [slice(start, start + program.sizes(buffer.bytes)) for buffer, start in zeroed]
        # An error or Ctrl-C can leave the command buffer in the middle of a run. It is then reset.
        self._is_clean = False
        self.completed = 0  # The repetitions that the latest `repeat` has finished, which an error cuts short.

    def bind(self, slot: Binding, array: Array) -> None:
        """Use an array, which must have the slot's dtype and layout, until another is bound."""
        was_clean, self._is_clean = self._is_clean, False
        self.bound[slot] = array
        self._point(slot, array.ctypes.data)
        self._is_clean = was_clean

    def release(self, slots: Iterable[Binding]) -> None:
        """Let go of some arrays. They must be bound again before the next run."""
        for slot in slots:
            self.bound.pop(slot, None)
            for run in self._replicas:
                run.bound.pop(slot, None)

    def once(self) -> None:
        """Run the program."""
        if self.program.is_parallel or not self._is_clean or self._workspace.user is not self._token:
            self.repeat(1)
            return
        self._is_clean = False
        self._finish()
        self._is_clean = True

    def repeat(self, count: int) -> None:
        """Run the program on each of the first `count` arrays of the stacks."""
        self.completed = 0
        self._begin(needs_workers=self.program.is_parallel)
        if count > 1 and self._commands.upcoming:
            self._shift_prefetches(1)
            self._run_autotuned(count - 1, START)
            self._shift_prefetches(-1)  # Beyond the last array there is none.
            self._run_autotuned(1, self._commands.onward)
        else:
            self._run_autotuned(count, START)
        self._is_clean = True

    def _shift_prefetches(self, steps: int) -> None:
        for position, distance in self._commands.upcoming:
            self._words[position] += steps * distance

    def _run_autotuned(self, count: int, position: int) -> None:
        words, tuner = self._words, self._tuner
        while count:
            words[NEXT] = position
            words[self._commands.repetitions] = steps = min(count, tuner.steps)
            words[POOL] = threads.NO_POOL if tuner.phase.is_serial else threads.POOL
            start = time.perf_counter()
            try:
                self._finish()
            except Exception:
                self.completed += steps - words[self._commands.repetitions]
                raise
            self.completed += steps
            tuner.record(steps, time.perf_counter() - start)
            count, position = count - steps, self._commands.onward

    def repeat_in_parallel(self, count: int) -> None:
        """`repeat`, for a program that changes no state. Each thread takes whole batches, in memory of its own."""
        shards = batch_threads(count * self.program.cycles, min(count, threads.get_num_threads()))
        if shards == 1:
            self.repeat(count)
            return
        while len(self._replicas) < shards - 1:
            self._replicas.append(Executor(self.program, self._streamed, [self, *self._replicas][-1]._workspace.next()))
        runs = [self, *self._replicas[: shards - 1]]
        for shard, run in enumerate(runs):
            run._assign_batches(self.bound, count * shard // shards, count * (shard + 1) // shards)
        words = fork_join(threads.POOL, self.program.driver.run_each, [ctypes.addressof(run._words) for run in runs])
        self._drive((ctypes.c_int64 * len(words))(*words))
        for run in runs:
            if position := run._words[STOP]:  # It needs NumPy, or has an error to raise.
                run._host_call(position)
                run._finish()
            run._is_clean = True

    def timings(self) -> dict[int, float]:
        """Run once, and return the seconds spent in each step, by its id."""
        seconds: dict[int, float] = defaultdict(float)
        self._begin(needs_workers=True)
        start = time.perf_counter()
        while position := self._drive(self._words):
            if position in self._commands.pauses:
                seconds[id(self._commands.pauses[position])] += time.perf_counter() - start
                start = time.perf_counter()
            else:
                self._host_call(position)
        self._is_clean = True
        return seconds

    def _assign_batches(self, arrays: dict[Binding, Array], start: int, stop: int) -> None:
        for slot in arrays if start else ():
            self.bind(slot, arrays[slot][start:] if slot in self._streamed else arrays[slot])
        self._begin(needs_workers=True)
        self._words[self._commands.repetitions] = stop - start

    def _begin(self, needs_workers: bool) -> None:
        if needs_workers and not threads.ThreadCount.is_running:
            threads.start(self.program.driver.worker, self.program.driver)
        if not self._is_clean:
            self._reset()
        self._is_clean = False
        if self._workspace.user is not self._token:
            self._claim_workspace()

    def _claim_workspace(self) -> None:
        workspace = self._workspace
        workspace.reserve(self.program.arena_bytes)
        if workspace.arena.ctypes.data != self._arena_address:
            self._point(None, workspace.arena.ctypes.data)
            self._arena_address = workspace.arena.ctypes.data
        for part in self._zeroed:
            workspace.arena[part] = 0
        workspace.user = self._token

    def _point(self, slot: Binding, start: int) -> None:
        words, offsets = self._words, self._commands.words
        for position in self._commands.addresses[slot]:
            words[position] = start + offsets[position]

    def _finish(self) -> None:
        try:
            while position := self._drive(self._words):
                self._host_call(position)
        except BaseException:
            self._roll_back()
            raise

    def _roll_back(self) -> None:
        """Put back the elements of slots that this run has overwritten, the latest first."""
        arena, offsets, sizes = self._workspace.arena, self.program.offsets, self.program.sizes
        for slot, log in {b.slot: b.undo_log for step in self.program.steps for b in step.writes if b.undo_log}.items():
            length, addresses, values = (np.frombuffer(arena, b.dtype, sizes(b.size), offsets[b][0]) for b in log)
            array, count = self.bound[slot].ravel("K"), length[0]
            array[(addresses[:count][::-1] - array.ctypes.data) // array.itemsize] = values[:count][::-1]
            length[0] = 0

    def _reset(self) -> None:
        self._words[:] = [threads.POOL, *self._commands.words[1:]]
        for position, origin in self._commands.shards.items():
            self._words[position] = ctypes.addressof(self._words) + 8 * origin
        self._point(None, self._arena_address)
        for slot, array in self.bound.items():
            self.bind(slot, array)

    @quietly
    def _host_call(self, position: int) -> None:
        if (call := self._commands.host_calls.get(position)) is None:
            return  # A long loop has only come back for Python to see Ctrl-C.
        addresses, primitive = self._words[self._commands.arguments(position)], call.node.primitive
        sizes, workspace = self.program.sizes, self._workspace
        places = zip(
            addresses, [*call.operands, *call.results.values()], [*call.node.operands, *call.results], strict=True
        )
        arrays = [_array_at(address, place, node.shape, sizes) for address, place, node in places]
        operands, targets = arrays[: len(call.operands)], arrays[len(call.operands) :]
        for operand in operands:
            operand.flags.writeable = False
        lent = workspace.lend()  # The user's code in a `custom_gradient` may call another version of this function.
        try:
            returned = primitive.forward(*operands, **self.program.options.get(call, call.node.options))
        finally:
            workspace.arena, workspace.user = lent
        for node, target in zip(call.results, targets, strict=True):
            result = np.asarray(returned[node.options["index"]] if primitive.multiple_results else returned)
            if (result.shape, result.dtype) != (target.shape, target.dtype):
                raise ShapeError(
                    f"{primitive} gave {result.dtype}{list(result.shape)}, but {target.dtype}{list(target.shape)} "
                    "when it was traced. Compiled code needs shapes that do not depend on values."
                )
            target[...] = result


def _array_at(address: int, access: Access, shape: Shape, sizes: Sizes) -> Array:
    dtype, shape = access.buffer.dtype, tuple(map(sizes, shape))
    if not all(shape):
        return np.empty(shape, dtype)
    contents = memoryview((ctypes.c_char * sizes(access.buffer.bytes)).from_address(address))
    strides = [sizes(stride) * dtype.itemsize for stride in access.strides]
    return np.ndarray(shape, dtype, contents, sizes(access.offset) * dtype.itemsize, strides)
