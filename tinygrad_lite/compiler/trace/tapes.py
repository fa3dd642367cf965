"""How many iterations of a `While` its tape holds, for the backward pass.

Memory is planned when a function is compiled, so a tape has a fixed capacity. A run that needs more raises
`TapeOverflow`, which like any error changes no state. The caller then grows the tape, traces again and reruns.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from tinygrad_lite.compiler.ir.graph import Graph, Node, Region, Scan, While, depth_of
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.errors import TapeOverflow, user_line


class Tape(NamedTuple):
    """The capacity of one loop's tape. Called with a trip count, it makes the error for a run that exceeds it."""

    loop: Hashable
    capacity: int

    def __call__(self, count: str) -> TapeOverflow:
        return TapeOverflow(self.loop, int(count))


def tape_for(loop: Region, capacities: Mapping[Hashable, int]) -> Tape:
    """The tape of a loop whose body has been traced. `capacities` are those that earlier runs have asked for."""
    depth = depth_of(loop.parent)
    rows = 0 if depth else min(TUNING.first_tape_bytes // (_row_bytes(loop) + 1), TUNING.most_first_tape_rows)
    name = user_line(), depth
    return Tape(name, max(capacities.get(name, 0), rows, TUNING.fewest_tape_rows))


def _row_bytes(region: Region) -> int:
    """An estimate of what one iteration records, with the iterations of the loops within it."""
    total = 0
    for each in (*region.carries, *region.body):
        if isinstance(each, Node):
            total += each.size * each.dtype.itemsize
        else:
            rows = each.length if isinstance(each, Scan) else TUNING.fewest_tape_rows if isinstance(each, While) else 1
            total += rows * _row_bytes(each)
    return total


def has_tape(graph: Graph) -> bool:
    """Whether a graph may raise `TapeOverflow`."""
    return any(isinstance(node.options.get("error"), Tape) for node in graph.nodes)
