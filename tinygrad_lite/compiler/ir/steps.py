"""The steps of a program: kernels, prefix scans, host calls, and regions that own further steps.

`Work` is `Kernel` up to the tiling pass, and `Tiled` from there on.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self

from tinygrad_lite.compiler.ir.buffers import Access, Buffer
from tinygrad_lite.compiler.ir.extents import Sizes, hint
from tinygrad_lite.compiler.ir.graph import Graph, Node
from tinygrad_lite.compiler.ir.kernels import Kernel
from tinygrad_lite.compiler.ir.tiled import Tiled

type Step[Work: (Kernel, Tiled) = Kernel] = Work | PrefixScan | HostCall | Region[Work]
type AnySteps = list[Step] | list[Step[Tiled]]
# A program between two passes.
type Stage = Graph | AnySteps | MemoryPlan


@dataclass(frozen=True)
class PrefixScan:
    """Replaces a dense array by its running sums or products along the middle axis of `shape`, which is at least 2.

    It is no `Kernel`, whose points may be visited in any order. It goes in NumPy's order, and keeps subnormals.
    """

    operation: Literal["add", "multiply"]
    shape: tuple[int, int, int]
    array: Access

    @property
    def reads(self) -> list[Buffer]:
        return [self.array.buffer]

    @property
    def writes(self) -> list[Buffer]:
        return [self.array.buffer]

    def with_accesses(self, function: Callable[[Access], Access]) -> PrefixScan:
        """The scan with `function` applied to its Access."""
        return replace(self, array=function(self.array))

    def __str__(self) -> str:
        return f"prefix scan {list(self.shape)}: {self.operation} along axis 1"


@dataclass(frozen=True, eq=False)
class HostCall:
    """A node that NumPy computes between native steps. `results` has a place for it, or for each of its projections.

    A check has no results. It is called only if native code has found `passed` false, to raise the very error that
    eager code would. It counts as writing the array that it checks, so that readers wait for it.
    """

    node: Node
    operands: tuple[Access, ...]
    results: dict[Node, Access] = field(default_factory=dict)
    passed: Access | None = None

    @property
    def reads(self) -> list[Buffer]:
        return [access.buffer for access in (*self.operands, self.passed) if access is not None]

    @property
    def writes(self) -> list[Buffer]:
        return [access.buffer for access in self.results.values() or self.operands[:1]]

    def with_accesses(self, function: Callable[[Access], Access]) -> HostCall:
        """The call with `function` applied to each Access."""
        results = {node: function(access) for node, access in self.results.items()}
        return HostCall(self.node, tuple(map(function, self.operands)), results, self.passed and function(self.passed))

    def __str__(self) -> str:
        shapes = ", ".join([str(list(node.shape)) for node in self.results])
        return f"NumPy {shapes}: {self.node.primitive}" if self.results else "check"


@dataclass(frozen=True, eq=False)
class Region[Work: (Kernel, Tiled) = Kernel]:
    """A step that owns a `body`. Its subclasses say how often that runs."""

    body: list[Step[Work]]

    @cached_property
    def reads(self) -> list[Buffer]:
        return [buffer for step in self.body for buffer in step.reads]

    @cached_property
    def writes(self) -> list[Buffer]:
        return [buffer for step in self.body for buffer in step.writes]

    def with_body(self, body: list[Step[Work]]) -> Self:
        return replace(self, body=body)


@dataclass(frozen=True, eq=False)
class Loop[Work: (Kernel, Tiled) = Kernel](Region[Work]):
    """Runs `count` times, at least once. After each iteration, accesses advance by their `loop_stride`."""

    count: int

    def __str__(self) -> str:
        return f"repeat {self.count} times"


@dataclass(frozen=True, eq=False)
class Conditional[Work: (Kernel, Tiled) = Kernel](Region[Work]):
    """A region that depends on the boolean at `condition`."""

    condition: Access

    @cached_property
    def reads(self) -> list[Buffer]:
        return [self.condition.buffer, *[buffer for step in self.body for buffer in step.reads]]


class While[Work: (Kernel, Tiled) = Kernel](Conditional[Work]):
    """Runs as long as the condition holds, which is tested before each iteration."""

    def __str__(self) -> str:
        return "while"


class If[Work: (Kernel, Tiled) = Kernel](Conditional[Work]):
    """Runs once if the condition holds."""

    def __str__(self) -> str:
        return "if"


@dataclass(frozen=True, eq=False)
class Parallel[Work: (Kernel, Tiled) = Kernel](Region[Work]):
    """A fork-join region: its body is the first of `shards` that threads run at once, and never returns to Python.

    From one shard to the next, the accesses to a buffer advance by its `shard_strides`. Shards overlap only in the
    `shared` buffers, which are read-only.
    """

    shards: int
    shard_strides: dict[Buffer, int] = field(default_factory=dict)
    shared: set[Buffer] = field(default_factory=set)

    def __str__(self) -> str:
        return f"parallel in {self.shards} shards"


class MemoryPlan(NamedTuple):
    """Steps, and the offset in the arena of each copy of their temporary buffers, in bytes, for some `sizes`."""

    steps: list[Step[Tiled]]
    offsets: dict[Buffer, list[int]]
    arena_bytes: int
    sizes: Sizes = hint


def buffers_of(steps: AnySteps) -> list[Buffer]:
    """The buffers that some steps use, each once."""
    return list(dict.fromkeys(buffer for step in steps for buffer in step.reads + step.writes))


def walk[Work: (Kernel, Tiled)](steps: Sequence[Step[Work]]) -> Iterator[Step[Work]]:
    """All steps at any depth, each region before its body."""
    stack = list(reversed(steps))
    while stack:
        yield (step := stack.pop())
        if isinstance(step, Region):
            stack += reversed(step.body)
