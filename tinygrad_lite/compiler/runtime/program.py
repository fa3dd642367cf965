"""A compiled program."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tinygrad_lite.compiler.codegen.native import Driver, Function
from tinygrad_lite.compiler.ir.buffers import Binding, Buffer, Packing, Slot
from tinygrad_lite.compiler.ir.extents import Sizes, hint
from tinygrad_lite.compiler.ir.steps import HostCall, Loop, Parallel, Region, Step, buffers_of, walk
from tinygrad_lite.compiler.ir.tiled import Tiled


@dataclass(eq=False)
class Program:
    """Steps and their machine code. It holds no data, so any number of executors can share it.

    If the steps have symbolic extents, it is for their `sizes` in one trace, whose `options` its host calls take.
    """

    steps: list[Step[Tiled]]
    slots: list[Slot]
    offsets: dict[Buffer, list[int]]  # In the arena, for each copy of a buffer.
    arena_bytes: int
    functions: dict[int, Function]  # By the id of each kernel.
    driver: Driver
    sizes: Sizes = hint
    options: dict[HostCall, dict[str, Any]] = field(default_factory=dict)

    @cached_property
    def cycles(self) -> float:
        return estimated_cycles(self.steps)

    @cached_property
    def bindings(self) -> set[Binding]:
        """The arrays that it uses."""
        return {buffer.binding for buffer in buffers_of(self.steps)}

    @cached_property
    def packings(self) -> list[Packing]:
        """Those of the prepacked weights that it reads."""
        return [binding for binding in self.bindings if isinstance(binding, Packing)]

    @cached_property
    def is_parallel(self) -> bool:
        """Whether any step runs on several threads."""
        return any(isinstance(s, Parallel) or (isinstance(s, Tiled) and s.parts > 1) for s in walk(self.steps))


def estimated_cycles(steps: Sequence[Step[Tiled]]) -> float:
    """The cost model's count for one thread. The body of a `While` or an `If` counts once."""

    def cycles(step: Step[Tiled]) -> float:
        if not isinstance(step, Region):
            return step.cycles if isinstance(step, Tiled) else 0
        times = step.count if isinstance(step, Loop) else step.shards if isinstance(step, Parallel) else 1
        return hint(times) * estimated_cycles(step.body)

    return sum(map(cycles, steps))
