"""Merges a model's translations at several batch sizes into one with a free batch axis.

The translations are walked in step from their outputs. The terms that meet form a family, which must agree in all but
constants. Comparing lists of nodes instead would fail whenever two values happen to coincide at one size.
"""

from collections.abc import Sequence

import numpy as np

from tinygrad_lite.compiler.ir.graph import hashable
from tinygrad_lite.compiler.trace.recorder import Array
from tinygrad_lite.errors import Line, TraceError
from tinygrad_lite.export.constants import Constants, NoPattern
from tinygrad_lite.export.terms import Extent, Term, apply, inputs_first

type Family = tuple[Term, ...]
BATCH_AXIS = "batch"


def merge(graphs: Sequence[Term], sizes: Sequence[int]) -> Term:
    """The graph that equals each of `graphs` at its batch size. The sizes ascend."""
    return _Merger(tuple(graphs), sizes).run()


class _Merger:
    def __init__(self, graphs: Family, sizes: Sequence[int]) -> None:
        self._graphs, self._sizes = graphs, sizes
        self._aligned: dict[Family, Family] = {}
        self._lines: dict[Family, Line | None] = {graphs: None}
        first = tuple([graph.inputs[0] for graph in graphs])
        self._merged = {first: self._like(first, ())}
        self._constants = Constants(sizes, apply("Gather", apply("Shape", self._merged[first]), 0))

    def run(self) -> Term:
        for family in inputs_first(self._graphs, self._open):
            try:
                self._merged[family] = self._merged.get(family) or self._combine(self._aligned[family])
            except NoPattern:
                reason = "a shape or a constant changes with it in a way that has no simple formula"
                raise _varying(reason, self._lines[family]) from None
        return self._merged[self._graphs]

    def _open(self, family: Family) -> list[Family]:
        """Check that a family agrees, and return the families that it is computed from."""
        line = self._lines[family] = family[-1].line or self._lines[family]
        aligned = self._aligned[family] = _with_same_views(family)
        for size, term in zip(self._sizes, aligned, strict=True):
            if _form(term) != _form(aligned[-1]):
                raise _varying(f"it does different things for batches of {size} and {self._sizes[-1]}", line)
        inputs = _inputs(aligned)
        self._lines |= {each: line for each in inputs if each not in self._lines}
        return inputs

    def _combine(self, family: Family) -> Term:
        first, inputs = family[0], tuple([self._merged[each] for each in _inputs(family)])
        if first.operator == "Constant":
            return first if first.attributes["name"] else self._constants.term([t.attributes["value"] for t in family])
        if _is_view(first) and all(term.inputs[0].shape == _target(term) for term in family):
            return inputs[0]
        if first.operator == "Reshape" and _is_view(first) and (shape := _with_open_extent(family)) is not None:
            return self._like(family, (inputs[0], self._constants.term([shape])))
        if first.operator == "Expand" and first.dtype is not None and all(0 in _target(term) for term in family):
            # ONNX Runtime's optimizer takes an Expand from one element to none for an identity.
            return self._constants.term([np.zeros(_target(term), first.dtype) for term in family])
        if first.operator == "ReduceSum" and first.dtype == np.float32 and _is_long_sum(family[-1]):
            total = apply("ReduceSum", apply("Cast", inputs[0], to=np.dtype(np.float64)), inputs[1], **first.attributes)
            return apply("Cast", total, to=first.dtype)
        return self._like(family, inputs)

    def _like(self, family: Family, inputs: Family) -> Term:
        term, shapes = family[0], [each.shape or () for each in family]
        shape = tuple(map(self._extent, zip(*shapes, strict=False)))
        return Term(term.operator, inputs, term.attributes, shape, term.dtype)

    def _extent(self, extents: tuple[Extent, ...]) -> Extent:
        return extents[0] if len(set(extents)) == 1 else BATCH_AXIS if list(extents) == list(self._sizes) else None


def _inputs(family: Family) -> list[Family]:
    return list(zip(*[term.inputs for term in family], strict=True))


def _form(term: Term) -> object:
    """What the members of a family have in common."""
    if term.operator == "Constant":
        return term.attributes["name"], len(term.shape or ()), term.dtype
    rank = len(_target(term) if _is_view(term) else term.shape or ())
    return term.operator, len(term.inputs), hashable(term.attributes), rank


def _is_long_sum(term: Term) -> bool:
    """Runtimes add one term after another, which in float32 loses digits that NumPy's pairwise sum keeps."""
    return term.inputs[0].size > 4096 * term.size


def _is_view(term: Term) -> bool:
    return term.operator in ("Reshape", "Expand") and term.inputs[1].operator == "Constant"


def _target(view: Term) -> tuple[int, ...]:
    return tuple(view.inputs[1].attributes["value"].tolist())


def _with_open_extent(reshapes: Family) -> Array | None:
    """The shape with -1 for the one extent that varies, which runtimes see through more easily than a formula."""
    shapes = np.array([_target(term) for term in reshapes], np.int64)
    varies = (shapes != shapes[0]).any(axis=0)
    return np.where(varies, -1, shapes[0]) if varies.sum() == 1 and shapes.all() else None


def _with_same_views(family: Family) -> Family:
    """Ops skip a view that changes nothing, which may be so at one size only. This puts such views back."""
    view = next((term for term in family if _is_view(term)), None)
    if view is None or any(term.shape is None for term in family if term.operator != view.operator):
        return family
    return tuple(
        term if term.operator == view.operator else apply(view.operator, term, term.shape, **view.attributes)
        for term in family
    )


def _varying(reason: str, line: Line | None) -> TraceError:
    return TraceError(
        f"The model cannot be exported, because it is not the same graph at every batch size: {reason}. Work on whole "
        "arrays, with no branch or loop on the number of rows, and give squeeze an axis."
        + (f"\n  at {line}" if line else "")
    )
