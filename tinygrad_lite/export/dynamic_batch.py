"""Infers a graph with a dynamic batch axis, valid up to a limit, from traces at a few batch sizes."""

import math
from collections.abc import Callable
from dataclasses import replace

from tinygrad_lite.errors import TraceError
from tinygrad_lite.export.merging import merge
from tinygrad_lite.export.terms import Term, apply, checked, topological_order, with_depth
from tinygrad_lite.export.tracing import Example, graph_at
from tinygrad_lite.nn.module import Module

# At most three of these fix a formula, and the rest check it.
BATCH_SIZES = 1, 2, 3, 8, 37, 1031
# These reveal a threshold, as in `min(len(x), 2000)`. They rise gradually, so that a loop over chunks stays short.
_LARGE_SIZES = 2**15, 2**20, 2**24
# A trace computes nothing but its constants, which must fit in memory, while its shapes need only fit in an integer.
_CONSTANT_BYTES, _ELEMENTS = 2**26, 2**40


def dynamic_batch_graph(model: Module, example: Example) -> Term:
    """The model's graph, with each size and constant that depends on the batch size as a formula.

    It refuses a batch beyond the largest that was traced, since nothing is known of what the model does there.
    """
    # The example's own size goes first, so that a fault that has nothing to do with the batch is reported as it is.
    graphs = {example.batch_size: graph_at(model, example, example.batch_size)}

    def merged_with(*sizes: int) -> Term:
        graphs.update({size: _graph_at_other_size(model, example, size) for size in sizes if size not in graphs})
        return merge([graphs[size] for size in sorted(graphs)], sorted(graphs))

    graph = merged_with(*BATCH_SIZES)
    limit = min(
        _max_batch_size(graphs, _constant_bytes, _CONSTANT_BYTES),
        _max_batch_size(graphs, lambda term: term.size, _ELEMENTS),
    )
    for size in sorted({min(size, limit) for size in _LARGE_SIZES}):
        graph = merged_with(size)
    if suspects := [size for size in example.branch_points - graphs.keys() if size < max(graphs)]:
        graph = merged_with(*suspects)
    return _with_batch_limit(graph, max(graphs))


def _graph_at_other_size(model: Module, example: Example, size: int) -> Term:
    try:
        return graph_at(model, example, size)
    except Exception as error:
        raise TraceError(
            "The model cannot be exported, because it is not the same graph at every batch size: it takes a "
            f"batch of {example.batch_size} but fails on one of {size}. Read the size from x.shape.\n  {error}"
        ) from error


def _max_batch_size(graphs: dict[int, Term], measure: Callable[[Term], int], budget: int) -> int:
    """The largest power of two at which the part of a measure that grows with the batch should stay within budget."""
    sizes = BATCH_SIZES[0], *BATCH_SIZES[-2:]
    base, small, large = [
        sum(map(measure, topological_order(graphs[size], lambda term: term.inputs))) for size in sizes
    ]
    if not base < small < large:
        return _LARGE_SIZES[-1]
    degree = math.ceil(math.log((large - base) / (small - base), (sizes[2] - 1) / (sizes[1] - 1)) - 0.01)
    return 1 << max(0, int(math.log2(sizes[2]) + math.log2(budget / (large - base)) / max(degree, 1)))


def _constant_bytes(term: Term) -> int:
    return term.attributes["value"].nbytes if term.operator == "Constant" else 0


def _with_batch_limit(graph: Term, limit: int) -> Term:
    """The graph, with outputs that fail for more than `limit` rows."""
    excess = apply("Div", apply("Shape", graph.inputs[0], end=1), limit + 1)
    message = f"This file takes at most {limit} rows. Run it in batches, or export it with a larger example"
    ends = [
        replace(end, inputs=(checked(end.inputs[0], excess, message),), depth=None) if end.operator == "Output" else end
        for end in graph.inputs
    ]
    return with_depth(apply("Graph", *ends), 0)
