"""The rules of the graph IR: scopes and types."""

import numpy as np

from tinygrad_lite.compiler.ir.extents import hint
from tinygrad_lite.compiler.ir.graph import (
    CARRY,
    FINAL,
    INPUT,
    PROJECT,
    ROW,
    STACK,
    TOTAL,
    TUPLE,
    YIELD,
    Cond,
    DType,
    Graph,
    Node,
    Region,
    Scan,
    Statement,
    While,
)
from tinygrad_lite.compiler.ir.operations import OPCODES, is_well_typed
from tinygrad_lite.ops.primitive import Shape

_RESULTS = {Scan: (FINAL, STACK, TOTAL), While: (FINAL, STACK), Cond: (FINAL, YIELD)}


def verify_graph(graph: Graph) -> None:
    """Each node is defined once, before its uses and in their scope, and has the type that its operands give it."""
    scope = _verify_body(graph.body, None, set())
    assert len(set(graph.nodes)) == len(graph.nodes), "a node is defined twice"
    assert {node for node in graph.nodes if node.primitive is INPUT} == set(graph.inputs), "an input is not listed"
    assert scope >= {*graph.inputs, *graph.outputs, *graph.updates.values()}, "an output is out of scope"
    for old, new in graph.updates.items():
        assert old.primitive is INPUT, "an update is not of an input"
        assert _type(old) == _type(new), "an update changes the type of its input"


def _verify_body(body: list[Statement], region: Region | None, outside: set[Node]) -> set[Node]:
    """Returns the nodes that are in scope at its end."""
    scope = set(outside)
    for each in body:
        assert (each.parent if isinstance(each, Region) else each.region) is region, "a statement has the wrong parent"
        if isinstance(each, Region):
            _verify_region(each, scope)
            scope.update(each.results.values())
            continue
        assert scope.issuperset(each.operands), f"an operand of {each.primitive} is out of scope"
        assert each.primitive not in (CARRY, FINAL, STACK, TOTAL, YIELD), f"{each.primitive} is in a body"
        for operand in each.operands:
            assert (operand.dtype == TUPLE) == (each.primitive is PROJECT), "only a projection takes multiple results"
            assert operand.dtype != TUPLE or operand.region is region, "a projection is apart from its operand"
        if each.primitive is ROW:
            assert isinstance(region, (Scan, While)), "a row is not in a loop"
            assert each.operands[0].region is not region, "a row's stack is made within its loop"
            _verify_rows(region, each.operands[0], each, each.operands[1:])
        elif each.primitive in OPCODES:
            _verify_elementwise(each)
        scope.add(each)
    return scope


def _verify_region(region: Region, outside: set[Node]) -> None:
    inside = _verify_body(region.body, region, outside | region.carries.keys())
    for predicate in region.operands:
        assert predicate in (region.carries if isinstance(region, While) else outside), "a predicate is out of scope"
        assert _type(predicate) == ((), np.dtype(bool)), "a predicate is not a boolean scalar"
    for carry, following in region.carries.items():
        assert carry.operands[0] in outside, "a carry's initial value is out of scope"
        assert following in inside, "a carry's next value is out of scope"
        assert _type(carry.operands[0]) == _type(carry) == _type(following), "a carry changes its type"
    for result in region.results.values():
        value, *index = result.operands
        assert result.primitive in _RESULTS[type(region)], f"a {type(region).__name__} has no {result.primitive}"
        assert result.region is region.parent, "a result has the wrong parent"
        assert inside.issuperset(result.operands), "a result's value is out of scope"
        assert result.primitive is not FINAL or value in region.carries, "a final value is not of a carry"
        if result.primitive is STACK:
            _verify_rows(region, result, value, tuple(index))
        else:
            assert _type(result) == _type(value), "a result differs in type from its value"


def _verify_rows(loop: Region, stack: Node, row: Node, index: tuple[Node, ...]) -> None:
    length = (loop.length,) if isinstance(loop, Scan) else stack.shape[:1]
    assert _type(stack) == (length + row.shape, row.dtype), "a stack does not fit its rows"
    wanted = [((), np.dtype(np.int64))] * isinstance(loop, While)
    assert list(map(_type, index)) == wanted, "rows take an int64 index in a While, and none in a Scan"


def _verify_elementwise(node: Node) -> None:
    """Promotion is explicit, by casts. Broadcasting is not."""
    name, dtypes = OPCODES[node.primitive], [operand.dtype for operand in node.operands]
    shape, *shapes = [tuple(map(hint, each.shape)) for each in (node, *node.operands)]
    assert np.broadcast_shapes(*shapes) == shape, f"{name} has the wrong shape"
    assert is_well_typed(name, dtypes, node.dtype), f"{name} of {dtypes} cannot give {node.dtype}"


def _type(node: Node) -> tuple[Shape, DType]:
    return node.shape, node.dtype
