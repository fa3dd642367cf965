"""Nodes with several results. Each result has a projection node of its own, and their cotangents meet in a dict."""

from collections.abc import Hashable, Sequence

import numpy as np

from tinygrad_lite.autograd.graph import UNRECORDED, Node
from tinygrad_lite.ops.primitive import DeferredGradient, Primitive, Shape, Value, sum_by_key

# The operand of a projection, whose VJP needs none.
NO_VALUE = np.zeros(())


class Results(dict[Hashable, Value]):
    """The value of such a node: the results that its VJP needs, by key. To other code it looks like a scalar."""

    shape, dtype = NO_VALUE.shape, NO_VALUE.dtype


def project(node: Node | None, name: Hashable, value: Value) -> Node | None:
    """The node of one result, or None if it can have no gradient."""
    if node is None or not hasattr(value, "dtype") or value.dtype.kind != "f":
        return None
    return node if node is UNRECORDED else Node(project_p, [NO_VALUE], {"name": name}, [node], value)


def _by_name(parts: Sequence[DeferredGradient], shape: Shape) -> dict[Hashable, Value]:
    return sum_by_key((part.location, part.value) for part in parts)


project_p = Primitive("result", id, lambda g, y, whole, name: DeferredGradient(_by_name, g, name), listed=False)
