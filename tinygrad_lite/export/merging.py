"""Merges a model's translations at several batch sizes into one with a free batch axis.

The graphs are walked in lockstep from their outputs. Corresponding terms must agree in all but constants. Comparing
lists of nodes instead would fail whenever two values happen to coincide at one size.
"""

from collections.abc import Sequence

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Array
from tinygrad_lite.compiler.ir.graph import hashable
from tinygrad_lite.errors import Line, TraceError
from tinygrad_lite.export.constants import Constants, NoPattern
from tinygrad_lite.export.terms import Extent, Term, apply, topological_order, with_depth

type Counterparts = tuple[Term, ...]
BATCH_AXIS = "batch"


def merge(graphs: Sequence[Term], sizes: Sequence[int]) -> Term:
    """The graph that equals each of `graphs` at its batch size. The sizes ascend."""
    return _Merger(tuple(graphs), sizes).run()


class _Merger:
    def __init__(self, graphs: Counterparts, sizes: Sequence[int]) -> None:
        self._graphs, self._sizes = graphs, sizes
        self._aligned: dict[Counterparts, Counterparts] = {}
        self._lines: dict[Counterparts, Line | None] = {graphs: None}
        first = tuple([graph.inputs[0] for graph in graphs])
        self._merged = {first: with_depth(self._like(first, ()), 0)}
        self._constants = Constants(sizes, apply("Gather", apply("Shape", self._merged[first]), 0))

    def run(self) -> Term:
        for terms in topological_order(self._graphs, self._match):
            try:
                merged = self._merged.get(terms) or self._combine(self._aligned[terms])
                self._merged[terms] = with_depth(merged, max(term.depth or 0 for term in terms))
            except NoPattern:
                reason = "a shape or a constant changes with it in a way that has no simple formula"
                raise _export_error(reason, self._lines[terms]) from None
        return self._merged[self._graphs]

    def _match(self, terms: Counterparts) -> list[Counterparts]:
        """Check that corresponding terms agree, and return their corresponding inputs."""
        line = self._lines[terms] = terms[-1].line or self._lines[terms]
        aligned = self._aligned[terms] = _align_views(terms)
        for size, term in zip(self._sizes, aligned, strict=True):
            if _signature(term) != _signature(aligned[-1]):
                raise _export_error(f"it does different things for batches of {size} and {self._sizes[-1]}", line)
        inputs = _inputs(aligned)
        self._lines |= {each: line for each in inputs if each not in self._lines}
        return inputs

    def _combine(self, terms: Counterparts) -> Term:
        first, inputs = terms[0], tuple([self._merged[each] for each in _inputs(terms)])
        if first.operator == "Constant":
            return first if first.attributes["name"] else self._constants.term([t.attributes["value"] for t in terms])
        if _is_view(first) and all(term.inputs[0].shape == _target(term) for term in terms):
            return inputs[0]
        if first.operator == "Reshape" and _is_view(first) and (shape := _shape_with_inferred_axis(terms)) is not None:
            return self._like(terms, (inputs[0], self._constants.term([shape])))
        if first.operator == "Expand" and first.dtype is not None and all(0 in _target(term) for term in terms):
            # ONNX Runtime's optimizer takes an Expand from one element to none for an identity.
            return self._constants.term([np.zeros(_target(term), first.dtype) for term in terms])
        if first.operator == "ReduceSum" and first.dtype == np.float32 and _is_long_sum(terms[-1]):
            total = apply("ReduceSum", apply("Cast", inputs[0], to=np.dtype(np.float64)), inputs[1], **first.attributes)
            return apply("Cast", total, to=first.dtype)
        return self._like(terms, inputs)

    def _like(self, terms: Counterparts, inputs: Counterparts) -> Term:
        term, shapes = terms[0], [each.shape or () for each in terms]
        shape = tuple(map(self._extent, zip(*shapes, strict=False)))
        return Term(term.operator, inputs, term.attributes, shape, term.dtype)

    def _extent(self, extents: tuple[Extent, ...]) -> Extent:
        return extents[0] if len(set(extents)) == 1 else BATCH_AXIS if list(extents) == list(self._sizes) else None


def _inputs(terms: Counterparts) -> list[Counterparts]:
    return list(zip(*[term.inputs for term in terms], strict=True))


def _signature(term: Term) -> object:
    """What corresponding terms must have in common."""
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


def _shape_with_inferred_axis(reshapes: Counterparts) -> Array | None:
    """The shape with -1 for the one extent that varies, which runtimes see through more easily than a formula."""
    shapes = np.array([_target(term) for term in reshapes], np.int64)
    varies = (shapes != shapes[0]).any(axis=0)
    return np.where(varies, -1, shapes[0]) if varies.sum() == 1 and shapes.all() else None


def _align_views(terms: Counterparts) -> Counterparts:
    """Ops skip a view that changes nothing, which may be so at one size only. This puts such views back."""
    view = next((term for term in terms if _is_view(term)), None)
    if view is None or any(term.shape is None for term in terms if term.operator != view.operator):
        return terms
    return tuple(
        term if term.operator == view.operator else apply(view.operator, term, term.shape, **view.attributes)
        for term in terms
    )


def _export_error(reason: str, line: Line | None) -> TraceError:
    return TraceError(
        f"The model cannot be exported, because it is not the same graph at every batch size: {reason}. Work on whole "
        "arrays, with no branch or loop on the number of rows, and give squeeze an axis."
        + (f"\n  at {line}" if line else "")
    )
