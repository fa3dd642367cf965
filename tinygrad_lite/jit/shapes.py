"""The shapes that a function has been called with, and which of them its programs are made from."""

import math
from dataclasses import dataclass, field
from typing import Any

from tinygrad_lite.ops.primitive import Shape

type Shapes = tuple[Shape, ...]  # Of each run-time input of a call.

# Data of one shape comes in this many, with its short last batch. Each gets code of its own, which is a little quicker.
REGULAR_SHAPES = 2
# Shapes that differ by more than this factor along some axis want differently tuned code.
_SIMILAR = 8
_MOST_SEEN = 1024


@dataclass
class ShapeHistory:
    """Each program is listed by its `samples`: one for a static program, and several for a polymorphic one.

    With the function itself, this decides which program runs a call, and so how it rounds.
    """

    seen: list[Shapes] = field(default_factory=list)
    samples: list[tuple[Shapes, ...]] = field(default_factory=list)

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> ShapeHistory:
        """The history whose `vars` these were."""
        return cls(**{name: list(_as_tuples(items)) for name, items in state.items()})

    @property
    def has_polymorphic_program(self) -> bool:
        return any(len(each) > 1 for each in self.samples)

    def note(self, shapes: Shapes) -> None:
        """Record that a call had these shapes, whether or not it was compiled."""
        if shapes not in self.seen:
            self.seen = [*self.seen[1 - _MOST_SEEN :], shapes]

    def companions(self, shapes: Shapes) -> list[Shapes]:
        """A few similar shapes that between them show which axes vary, and which vary together. None may be needed."""
        similar = [each for each in self.seen if each != shapes and _is_similar(each, shapes)]
        # Another number of rows may be a short last batch, but a second length is seldom the last.
        if len(similar) < REGULAR_SHAPES and all(_row_shapes(each) == _row_shapes(shapes) for each in similar):
            return []
        # The nearest is the likeliest to give a like graph, and the code is tuned for the largest.
        nearest = min(similar, key=lambda each: abs(count_elements(each) - count_elements(shapes)))
        # If the graphs are of a few kinds, as for multiples of 4 and the rest, its kind is among those left out so far.
        left_out = [each[0] for each in self.samples if len(each) == 1 and each[0] in similar][-REGULAR_SHAPES:]
        chosen = list(
            dict.fromkeys([nearest, max(similar, key=count_elements), min(similar, key=count_elements), *left_out])
        )
        for each in similar:
            if _distinct_axes([shapes, *chosen, each]) > _distinct_axes([shapes, *chosen]):
                chosen.append(each)
        return chosen


def _extents(shapes: Shapes) -> list[int]:
    return [extent for shape in shapes for extent in shape]


def _row_shapes(shapes: Shapes) -> list[Shape]:
    return [shape[1:] for shape in shapes]


def count_elements(shapes: Shapes) -> int:
    """How many elements arrays of these shapes have in all."""
    return sum(map(math.prod, shapes))


def _is_similar(one: Shapes, other: Shapes) -> bool:
    """An axis of one element broadcasts, so code for it serves no other extent."""
    pairs = map(sorted, zip(_extents(one), _extents(other), strict=False))
    are_near = all(low == high or 1 < low >= high / _SIMILAR for low, high in pairs)
    return are_near and list(map(len, one)) == list(map(len, other))


def _distinct_axes(group: list[Shapes]) -> int:
    """The number of varying axes, where those that are always equal count once."""
    return len({values for values in zip(*map(_extents, group), strict=True) if len(set(values)) > 1})


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, (list, tuple)) else value
