"""Encodes a program as a command buffer, in the format of `codegen.opcodes`."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tinygrad_lite.compiler.codegen.opcodes import BRANCH, END, MOVE, PYTHON, REPEAT, START
from tinygrad_lite.compiler.ir.buffers import Access, Binding, Buffer
from tinygrad_lite.compiler.ir.extents import Extent
from tinygrad_lite.compiler.ir.steps import HostCall, If, Loop, Parallel, PrefixScan, Region, Step, While
from tinygrad_lite.compiler.ir.tiled import Tiled
from tinygrad_lite.compiler.runtime.program import Program, estimated_cycles
from tinygrad_lite.compiler.tuning import TUNING

# Threads write to their command buffers, so these lie a page apart.
_GAP = [0] * 512


def fork_join(pool: int, run_each: int, buffers: Sequence[int]) -> list[int]:
    """The words of a command buffer that only runs others, each on one thread."""
    arguments = [len(buffers), len(buffers), *buffers]
    return [pool, START, 0, run_each, 2 + len(arguments), *arguments, END, 3, 0]


@dataclass(frozen=True)
class _Scope:
    """What the regions around a step mean for its commands."""

    origin: int = 0  # Of the command buffer that it is in, from which positions count.
    shard: int = 0
    shard_strides: Mapping[Buffer, int] = field(default_factory=dict)
    moves: list[tuple[int, int]] = field(default_factory=list)  # Those after each iteration of the innermost loop.


class CommandBuffer:
    """Between repetitions of the whole, each `streamed` slot moves on to the next array of a stack.

    With `pauses`, the driver returns after every step, so that each can be timed.
    """

    def __init__(self, program: Program, streamed: Iterable[int], pauses: bool) -> None:
        self.words = array("q", [0, START, 0])
        self.host_calls: dict[int, HostCall] = {}
        self.pauses: dict[int, Step[Tiled]] = {}
        # For each array that is bound: the words that hold addresses in it. Here they hold offsets from its start.
        self.addresses: dict[Binding, array[int]] = defaultdict(lambda: array("i"))
        # The words that hold the address of a shard's command buffer, and its position.
        self.shards: dict[int, int] = {}
        # The words that are to point into the next batch, if there is one, and how far on that is.
        self.upcoming: list[tuple[int, int]] = []
        self._program, self._size, self._has_pauses = program, program.sizes, pauses
        self._add_steps(program.steps, _Scope())
        self._add_ending([(at, program.slots[slot].bytes) for slot in streamed for at in self.addresses[slot]])

    def arguments(self, position: int) -> slice:
        """Where the arguments of a command are."""
        return slice(position + 2, position + self.words[position + 1])

    def _add_ending(self, moves: list[tuple[int, int]]) -> None:
        again = self._add(REPEAT, 1, 1, 0)
        self._add(END, 0)
        self.repetitions = again + 2  # This word is set to ask for several repetitions.
        self.words[again + 4] = self.onward = len(self.words)  # Starting here takes up the stacks where they were left.
        self._move(moves)
        self._jump(START)

    def _add_steps(self, steps: Sequence[Step[Tiled]], scope: _Scope) -> None:
        for step in steps:
            match step:
                case Tiled():
                    self._add_kernel(step, scope)
                case PrefixScan():
                    function = self._program.functions[id(step)].address
                    self._extend(self._add(self._program.driver.with_subnormals, 1, function), [step.array], scope)
                case HostCall():
                    self._add_host_call(step, scope)
                case Loop():
                    self._add_loop(step, scope)
                case While():
                    self._add_while(step, scope)
                case If():
                    self._add_if(step, scope)
                case Parallel():
                    self._add_parallel(step, scope)
            if self._has_pauses and not isinstance(step, Region):
                self.pauses[self._add(PYTHON, 0)] = step

    def _add_kernel(self, tiled: Tiled, scope: _Scope) -> None:
        wrapper = [self._program.driver.with_subnormals] * tiled.kernel.keeps_subnormals
        code, *arguments = [*wrapper, self._program.functions[id(tiled)].address]
        position = self._add(code, tiled.parts, *arguments)
        self._extend(position, tiled.kernel.arguments, scope)
        if tiled.prefetch:
            function = self._program.functions[id(tiled.prefetch)].address
            self._extend(position, [function, *tiled.prefetch.kernel.arguments], scope)

    def _add_host_call(self, call: HostCall, scope: _Scope) -> None:
        branch = call.passed and self._branch(call.passed, 0, scope)
        position = self._add(PYTHON)
        self._extend(position, [each._replace(offset=0) for each in (*call.operands, *call.results.values())], scope)
        self.host_calls[position] = call
        if branch:
            self._land(branch, scope)

    def _add_loop(self, loop: Loop[Tiled], scope: _Scope) -> None:
        start, scope = len(self.words) - scope.origin, replace(scope, moves=[])
        self._add_steps(loop.body, scope)
        self._move(scope.moves)
        self._add(REPEAT, count := self._size(loop.count), count, start)
        self._move([(position, -count * distance) for position, distance in scope.moves])

    def _add_while(self, loop: While[Tiled], scope: _Scope) -> None:
        test = len(self.words) - scope.origin
        leave = self._jump_unless(loop.condition, scope)
        self._add_steps(loop.body, scope)
        period = max(1, int(TUNING.cycles_between_polls / (estimated_cycles(loop.body) + 1)))
        self._add(REPEAT, period, period, test)
        self._add(PYTHON, 0)
        self._jump(test)
        self._land(leave, scope)

    def _add_if(self, branch: If[Tiled], scope: _Scope) -> None:
        skip = self._jump_unless(branch.condition, scope)
        self._add_steps(branch.body, scope)
        self._land(skip, scope)

    def _add_parallel(self, region: Parallel[Tiled], scope: _Scope) -> None:
        scopes = [replace(scope, shard=n, shard_strides=region.shard_strides) for n in range(region.shards)]
        if self._has_pauses:
            for each in scopes:
                self._add_steps(region.body, each)
            return
        position = self._add(self._program.driver.run_each, region.shards, region.shards, *[0] * region.shards)
        for each in scopes:
            self.words.extend(_GAP)
            self.shards[position + 4 + each.shard] = origin = len(self.words)
            self.words.extend([0, START, 0])
            moves: list[tuple[int, int]] = []
            self._add_steps(region.body, replace(each, origin=origin, moves=moves))
            self._add(END, 0)
            scope.moves.extend((at + origin - scope.origin, distance) for at, distance in moves)
        self.words[position + 1] = len(self.words) - position

    def _branch(self, condition: Access, target: int, scope: _Scope) -> int:
        position = self._add(BRANCH)
        self._extend(position, [condition, target], scope)
        return position

    def _jump(self, target: int) -> int:
        return self._add(REPEAT, 0, 0, target)  # Counting down from zero never ends.

    def _jump_unless(self, condition: Access, scope: _Scope) -> int:
        branch, jump = self._branch(condition, 0, scope), self._jump(0)
        self._land(branch, scope)
        return jump

    def _land(self, jump: int, scope: _Scope) -> None:
        """Make an earlier jump or branch lead to the next command."""
        self.words[jump + self.words[jump + 1] - 1] = len(self.words) - scope.origin

    def _move(self, pairs: Sequence[tuple[int, int]]) -> None:
        if pairs:
            self._add(MOVE, *[word for pair in pairs for word in pair])

    def _add(self, code: int, *arguments: int) -> int:
        position = len(self.words)
        self.words.extend([code, 2 + len(arguments), *arguments])
        return position

    def _extend(self, position: int, arguments: Sequence[int | Extent | Access], scope: _Scope) -> None:
        """Give the last command more arguments. The executor adds the address of its array to each access."""
        for argument in arguments:
            self.words.append(self._offset(argument, scope) if isinstance(argument, Access) else self._size(argument))
        self.words[position + 1] += len(arguments)

    def _offset(self, access: Access, scope: _Scope) -> int:
        """The distance of an access from the start of its array, for the next word."""
        position, buffer, size = len(self.words), access.buffer, access.buffer.dtype.itemsize
        copy = scope.shard % buffer.copies if access.copy is None else access.copy
        start = 0 if buffer.slot is not None else self._program.offsets[buffer][copy]
        offset = self._size(access.offset) + scope.shard * self._size(scope.shard_strides.get(buffer, 0))
        self.addresses[buffer.binding].append(position)
        if buffer.is_upcoming:
            self.upcoming.append((position, self._size(buffer.bytes)))
        if access.loop_stride:
            scope.moves.append((position - scope.origin, self._size(access.loop_stride) * size))
        return start + offset * size
