"""A program as the 64-bit words that the native driver walks.

Word 0 is the address of the thread pool, word 1 the position of the next step, and word 2 that of the step at which
the driver last returned, or 0 at the end. Each step is a code, its length, and its arguments:

- a kernel's address: the most threads that may share it, the addresses of its accesses, and those of
  any errand and of its accesses. One that keeps subnormals is the first argument of the driver's `with_subnormals`
- MOVE: pairs of a position in the table and a distance, which is added to the address there
- REPEAT: the repetitions left, their number for next time, and the position to go back to
- PYTHON: return to the caller. The arguments are the addresses that it needs
- CHECK: the same, but only if the flag at the first address is false

The strands of a loop are tables of their own, which lie within the step that runs them.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tinygrad_lite.compiler.kernels import Access, Buffer, HostCall, Repeat

if TYPE_CHECKING:
    from tinygrad_lite.compiler.program import Program

END, MOVE, REPEAT, CHECK, PYTHON = range(5)
POOL, NEXT, STOP, START = range(4)
# Threads write to their tables, so these lie a page apart.
_GAP = [0] * 512


def side_by_side(pool: int, run_each: int, tables: Sequence[int]) -> list[int]:
    """The words of a table that only runs other tables, each on one thread."""
    arguments = [len(tables), len(tables), *tables]
    return [pool, START, 0, run_each, 2 + len(arguments), *arguments, END, 3, 0]


class Table:
    """Between repetitions of the whole, each `streamed` slot moves on to the next array of a stack.

    With `pauses`, the driver returns after every step, so that each can be timed.
    """

    def __init__(self, program: Program, streamed: Iterable[int], pauses: bool) -> None:
        self.words = [0, START, 0]
        self.host_calls: dict[int, HostCall] = {}
        self.pauses: dict[int, Any] = {}
        # For each slot, and for the arena under None: the words that hold addresses in it, and their offsets.
        self.addresses: dict[int | None, list[tuple[int, int]]] = defaultdict(list)
        # The words that hold the address of a strand's table, and its position.
        self.strands: dict[int, int] = {}
        # The words that are to point into the next step's arrays, if there is a next step, and how far on that is.
        self.upcoming: list[tuple[int, int]] = []
        self._program, self._has_pauses = program, pauses
        self._drifting: list[tuple[int, int]] = []
        self._part = 0
        self._add_steps(program.steps, {})
        self._add_ending([(at, program.slots[slot].bytes) for slot in streamed for at, _ in self.addresses[slot]])

    def arguments(self, position: int) -> slice:
        """Where the arguments of a step are."""
        return slice(position + 2, position + self.words[position + 1])

    def _add_ending(self, moves: list[tuple[int, int]]) -> None:
        again = self._add(REPEAT, [1, 1, 0])
        self._add(END, [0])
        self.repetitions = again + 2  # This word is set to ask for several repetitions.
        self.words[again + 4] = self.onward = len(self.words)  # Starting here takes up the stacks where they were left.
        self._move(moves)
        self._add(REPEAT, [0, 0, START])  # Counting down from zero never ends, so this is a plain jump.

    def _add_steps(self, steps: Sequence[Any], shifts: Mapping[Buffer, int]) -> None:
        for step in steps:
            if isinstance(step, Repeat) and step.parts > 1 and not self._has_pauses:
                self._add_strands(step)
            elif isinstance(step, Repeat):
                for part in range(step.parts):
                    self._add_repeat(step, part, origin=0)
            else:
                self._add_call(step, shifts)

    def _add_call(self, step: Any, shifts: Mapping[Buffer, int]) -> None:
        if isinstance(step, HostCall):
            arguments = [each._replace(offset=0) if each else 0 for each in (step.passed, *step.operands, step.result)]
            self.host_calls[self._add(PYTHON if step.passed is None else CHECK, arguments)] = step
        else:
            wrapper = [self._program.driver.with_subnormals] * step.kernel.keeps_subnormals
            function, *accesses = wrapper + self._call(step, shifts)
            self._add(function, [step.parts, *accesses, *(self._call(step.errand, shifts) if step.errand else ())])
        if self._has_pauses:
            self.pauses[self._add(PYTHON, [0])] = step

    def _call(self, tiled: Any, shifts: Mapping[Buffer, int]) -> list[Any]:
        accesses = [each._replace(offset=each.offset + shifts.get(each.buffer, 0)) for each in tiled.kernel.accesses]
        return [self._program.functions[id(tiled)].address, *accesses]

    def _add_strands(self, repeat: Repeat) -> None:
        position = self._add(self._program.driver.run_each, [repeat.parts, repeat.parts, *[0] * repeat.parts])
        for part in range(repeat.parts):
            self.words += _GAP
            self.strands[position + 4 + part] = origin = len(self.words)
            self.words += [0, START, 0]
            self._add_repeat(repeat, part, origin)
            self._add(END, [0])
        self.words[position + 1] = len(self.words) - position

    def _add_repeat(self, repeat: Repeat, part: int, origin: int) -> None:
        """Positions count from the `origin` of the table that the loop is in."""
        start, self._drifting, self._part = len(self.words), [], part
        self._add_steps(repeat.steps, {buffer: part * shift for buffer, shift in repeat.shifts.items()})
        self._move((position - origin, distance) for position, distance in self._drifting)
        self._add(REPEAT, [repeat.count, repeat.count, start - origin])
        self._move((position - origin, -repeat.count * distance) for position, distance in self._drifting)

    def _move(self, pairs: Iterable[tuple[int, int]]) -> None:
        self._add(MOVE, [word for pair in pairs for word in pair])

    def _add(self, code: int, arguments: Sequence[int | Access]) -> int:
        position = len(self.words)
        self.words += [code, 2 + len(arguments)]
        for argument in arguments:
            if isinstance(argument, Access):
                self._note_address(argument)
            self.words.append(0 if isinstance(argument, Access) else argument)
        return position

    def _note_address(self, access: Access) -> None:
        position, buffer, size = len(self.words), access.buffer, access.buffer.dtype.itemsize
        copy = self._part % buffer.copies if access.copy is None else access.copy
        start = 0 if buffer.slot is not None else self._program.offsets[buffer][copy]
        self.addresses[buffer.slot].append((position, start + access.offset * size))
        if buffer.is_upcoming:
            self.upcoming.append((position, buffer.bytes))
        if access.drift:
            self._drifting.append((position, access.drift * size))
