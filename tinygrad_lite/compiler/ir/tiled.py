"""A kernel with its schedule: the register tile, the axis of the SIMD lanes, and how threads share it."""

import itertools
from typing import Literal, NamedTuple

from tinygrad_lite.compiler.ir.buffers import Access, Buffer
from tinygrad_lite.compiler.ir.extents import hint
from tinygrad_lite.compiler.ir.kernels import Kernel
from tinygrad_lite.ops.primitive import Shape


class Lookahead(NamedTuple):
    """What a matmul prefetches at each step of its reduction: an address in the operand of the `term`th load."""

    term: int
    offset: int
    strides: Shape


class Tiled(NamedTuple):
    """A kernel whose last two axes are divided into register tiles of `rows` × `columns`. It takes about `cycles`.

    The SIMD lanes of the body lie along the columns. The `style` says more:

    - "along": so do those of the reduction
    - "across": those of the reduction lie along its last axis, and end in a horizontal reduction
    - "transpose": a copy that loads along the rows, and transposes each tile in registers
    - "scalar": there is one lane, since those of a scatter could collide

    The body works on `interleave` vectors at a time. Up to `parts` threads may share the tiles along the axis `split`.
    Before each tile, a matmul runs a part of its `prefetch`, and within the tile it follows its `lookahead`.
    """

    kernel: Kernel
    rows: int
    columns: int
    style: Literal["along", "across", "transpose", "scalar"] = "along"
    columns_outermost: bool = False
    interleave: int = 1
    cycles: float = 0
    split: int | None = None
    parts: int = 1
    prefetch: Tiled | None = None
    lookahead: Lookahead | None = None

    @property
    def reads(self) -> list[Buffer]:
        return self.kernel.reads

    @property
    def writes(self) -> list[Buffer]:
        return self.kernel.writes

    def step(self, axis: int) -> int:
        """The extent of a tile along an axis."""
        return {-2: self.rows, -1: self.columns}.get(axis - len(self.kernel.shape), 1)

    def strips(self, axis: int) -> int:
        """The number of tiles along an axis."""
        return (self.kernel.shape[axis] + self.step(axis) - 1) // self.step(axis)

    def span(self, access: Access) -> int:
        """The length of memory that the threads divide between them. It is 0 if none has a part of its own."""
        return 0 if self.split is None else hint(abs(access.strides[self.split]) * self.kernel.shape[self.split])

    def largest_share(self, threads: int) -> float:
        """The fraction of the work that the busiest of some threads gets."""
        if self.split is None:
            return 1
        extent, strips, step = hint(self.kernel.shape[self.split]), hint(self.strips(self.split)), self.step(self.split)
        bounds = [min(extent, number * strips // threads * step) for number in range(threads + 1)]
        return max(stop - start for start, stop in itertools.pairwise(bounds)) / extent

    def __str__(self) -> str:
        shared = "" if self.split is None else f"; shared along axis {self.split}"
        return f"{self.kernel}{'; keeps subnormals' * self.kernel.keeps_subnormals}{shared}"
