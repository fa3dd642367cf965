"""np.einsum, decomposed into diagonals, sums and matmuls.

The decomposition depends only on the subscripts and shapes, so it is planned once and cached.
"""

import functools
import itertools
import math
import operator
import string
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops.arithmetic import astype
from tinygrad_lite.ops.matrices import diagonal
from tinygrad_lite.ops.primitive import Shape, Value, implements
from tinygrad_lite.ops.products import matmul_p
from tinygrad_lite.ops.reductions import sum_p
from tinygrad_lite.ops.shapes import as_arrays, reshape_p, squeeze, transpose_p

# Labels are integers. The axes that an ellipsis stands for are negative, and count from its right end.
type Labels = list[int]
# Labels as they were written, with any ellipsis still among them.
type Subscripts = tuple[Any, ...]
# Computes a value from the operands.
type Plan = Callable[[Sequence[Value]], Value]


class Term(NamedTuple):
    """An operand or a partial result, with a label and an extent for each axis."""

    plan: Plan
    labels: Labels
    shape: Shape


@implements(np.einsum)
def einsum(*operands: Any, dtype: DTypeLike | None = None, optimize: Any = False) -> Value:
    """Operands are always multiplied in a cheap order, which is all that `optimize` could ask for."""
    if isinstance(operands[0], str):
        values, (inputs, output) = operands[1:], _parse(operands[0], len(operands) - 1)
    else:
        values, (inputs, output) = operands[:-1:2], _parse_interleaved(operands)
    arrays = as_arrays(*values)
    dtype = np.result_type(*[array.dtype for array in arrays]) if dtype is None else dtype
    plan = _plan(inputs, output, tuple([array.shape for array in arrays]))
    return astype(plan([astype(array, dtype) for array in arrays]), dtype)


@functools.lru_cache(maxsize=1024)
def _plan(inputs: tuple[Subscripts, ...], output: Subscripts | None, shapes: tuple[Shape, ...]) -> Plan:
    terms = [_operand(position, inputs[position], shape) for position, shape in enumerate(shapes)]
    wanted = _output_labels(output, terms)
    terms = [_take_diagonals(term) for term in terms]
    extents = _extents(terms)
    terms = [_squeeze_broadcast_axes(term, extents) for term in terms]
    while len(terms) > 1:
        terms = _contract_cheapest(terms, wanted, extents)
    result = _transpose_to(_sum_to(terms[0], wanted), wanted)
    # With nothing to do, the result is still a value of its own, which does not follow updates of a parameter.
    return _compose(result.plan, reshape_p, shape=result.shape) if len(inputs) == 1 else result.plan


def _compose(plan: Plan, function: Callable[..., Value], **options: Any) -> Plan:
    return lambda operands: function(plan(operands), **options)


@functools.lru_cache(maxsize=1024)
def _parse(subscripts: str, count: int) -> tuple[tuple[Subscripts, ...], Subscripts | None]:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    inputs = tuple([_parse_term(term) for term in left.split(",")])
    if len(inputs) != count:
        raise ValueError(f"einsum {subscripts!r} is for {len(inputs)} operands, but got {count}.")
    return inputs, _parse_term(right) if arrow else None


def _parse_term(term: str) -> Subscripts:
    if not set(term.replace("...", "", 1)) <= set(string.ascii_letters):
        raise ValueError(f"einsum subscripts are letters and at most one '...', but got {term!r}.")
    return tuple([... if letter == "." else ord(letter) for letter in term.replace("...", ".")])


def _parse_interleaved(operands: Sequence[Any]) -> tuple[tuple[Subscripts, ...], Subscripts | None]:
    def labels(given: Any) -> Subscripts:
        if any(label is not ... and label < 0 for label in given):
            raise ValueError(f"einsum subscripts cannot be negative, but got {given}.")
        return tuple([label if label is ... else operator.index(label) for label in given])

    output = labels(operands[-1]) if len(operands) % 2 else None
    return tuple([labels(given) for given in operands[1::2]]), output


def _expand_ellipsis(labels: Subscripts, count: int) -> Labels:
    """The labels with `count` axes in place of the ellipsis."""
    return [each for label in labels for each in (range(-count, 0) if label is ... else [label])]


def _operand(position: int, given: Subscripts, shape: Shape) -> Term:
    labels = _expand_ellipsis(given, len(shape) - len(given) + 1)
    if len(labels) != len(shape):
        raise ShapeError(f"einsum has {len(labels)} subscripts for an operand of shape {shape}")
    return Term(operator.itemgetter(position), labels, shape)


def _output_labels(given: Subscripts | None, terms: Sequence[Term]) -> Labels:
    counts = Counter(label for term in terms for label in term.labels)
    if given is None:
        return sorted(label for label, count in counts.items() if label < 0 or count == 1)
    unnamed = sum(label < 0 for label in counts)
    if unnamed and ... not in given:
        raise ValueError("The output of einsum needs a '...' for the axes that the inputs leave unnamed.")
    labels = _expand_ellipsis(given, unnamed)
    if len(set(labels)) < len(labels) or not counts.keys() >= set(labels):
        raise ValueError("Each output subscript of einsum must appear once, and also in an input.")
    return labels


def _take_diagonals(term: Term) -> Term:
    plan, labels, shape = term
    for first, second in itertools.combinations(range(len(labels)), 2):
        if labels[first] == labels[second]:
            if shape[first] != shape[second]:
                raise ShapeError(f"einsum repeats a subscript on axes of unequal length in shape {shape}")
            axes = [*_other_axes(term, (first, second)), first]
            return _take_diagonals(_with_axes(term, axes, _compose(plan, diagonal, axis1=first, axis2=second)))
    return term


def _extents(terms: Sequence[Term]) -> dict[int, int]:
    extents: dict[int, int] = {}
    for _, labels, shape in terms:
        for label, extent in zip(labels, shape, strict=True):
            if extents.get(label, 1) == 1:
                extents[label] = extent
            elif extent not in (1, extents[label]):
                shapes = " and ".join(str(term.shape) for term in terms)
                raise ShapeError(f"einsum got lengths {extents[label]} and {extent} for one subscript, in {shapes}")
    return extents


def _squeeze_broadcast_axes(term: Term, extents: dict[int, int]) -> Term:
    axes = tuple([axis for axis, label in enumerate(term.labels) if term.shape[axis] != extents[label]])
    return _with_axes(term, _other_axes(term, axes), _compose(term.plan, squeeze, axis=axes)) if axes else term


def _sum_to(term: Term, needed: Collection[int]) -> Term:
    axes = tuple([axis for axis, label in enumerate(term.labels) if label not in needed])
    plan = _compose(term.plan, sum_p, axes=axes, keepdims=False)
    return _with_axes(term, _other_axes(term, axes), plan) if axes else term


def _transpose_to(term: Term, labels: Labels) -> Term:
    axes = tuple([term.labels.index(label) for label in labels])
    return term if labels == term.labels else _with_axes(term, axes, _compose(term.plan, transpose_p, axes=axes))


def _other_axes(term: Term, axes: Collection[int]) -> list[int]:
    return [axis for axis in range(len(term.labels)) if axis not in axes]


def _with_axes(term: Term, axes: Sequence[int], plan: Plan) -> Term:
    """The term for a plan that leaves these axes of `term`, in this order."""
    return Term(plan, [term.labels[axis] for axis in axes], tuple([term.shape[axis] for axis in axes]))


def _contract_cheapest(terms: list[Term], wanted: Labels, extents: dict[int, int]) -> list[Term]:
    """Contract the pair of terms whose result is smallest: one step of a greedy contraction path."""

    def others(pair: tuple[int, int]) -> list[Term]:
        return [term for position, term in enumerate(terms) if position not in pair]

    def needed(pair: tuple[int, int]) -> set[int]:
        return set(wanted).union(*[term.labels for term in others(pair)])

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        left, right = [set(terms[position].labels) for position in pair]
        return left.isdisjoint(right), math.prod(extents[label] for label in (left | right) & needed(pair))

    pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
    return [*others(pair), _contract(terms[pair[0]], terms[pair[1]], needed(pair), extents)]


def _contract(left: Term, right: Term, needed: set[int], extents: dict[int, int]) -> Term:
    left, right = _sum_to(left, needed.union(right.labels)), _sum_to(right, needed.union(left.labels))
    batch = [label for label in left.labels if label in right.labels and label in needed]
    inner = [label for label in left.labels if label in right.labels and label not in needed]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]

    def matrices(term: Term, first: Labels, second: Labels) -> Plan:
        groups = [*[[label] for label in batch], first, second]
        shape = tuple([math.prod(extents[label] for label in group) for group in groups])
        plan = _transpose_to(term, batch + first + second).plan
        return plan if len(first) == len(second) == 1 else _compose(plan, reshape_p, shape=shape)

    a, b = matrices(left, rows, inner), matrices(right, inner, columns)

    def multiply(operands: Sequence[Value]) -> Value:
        return matmul_p(a(operands), b(operands)) if inner else a(operands) * b(operands)

    labels = batch + rows + columns
    shape = tuple([extents[label] for label in labels])
    return Term(
        multiply if len(rows) == len(columns) == 1 else _compose(multiply, reshape_p, shape=shape), labels, shape
    )
