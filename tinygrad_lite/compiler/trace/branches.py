"""Turns the `select` that joins the two branches of a `cond` into carries, which can be updated in place."""

from tinygrad_lite.compiler.ir.graph import CARRY, FINAL, YIELD, Cond, Node, walk
from tinygrad_lite.compiler.trace.symbolic import Symbolic
from tinygrad_lite.ops.updates import update_add, update_set


def select_as_carry(predicate: Symbolic, a: Symbolic, b: Symbolic) -> Symbolic | None:
    """`where(predicate, a, b)`, if one is the result of a branch on that predicate and the other is there before it."""
    if a.shape != b.shape or YIELD not in (a.node.primitive, b.node.primitive):
        return None
    recorder, x, y = predicate.recorder, a.node, b.node
    first, second = _branch_of(x, predicate), _branch_of(y, ~predicate)

    def precedes(node: Node, branch: Cond) -> bool:
        scope = recorder.body_of(branch.parent)
        return node not in walk(scope[scope.index(branch) :])

    if second and precedes(x, second):
        if first and (base := _updated_array(x, first) or _updated_array(y, second)) and precedes(base, first):
            # Where the second branch runs, the first has left the array as it was, so one buffer can serve both.
            x = _carried(first, base, x)
            for each in walk(second.body):
                if isinstance(each, Node):
                    each.operands = tuple([x if operand is base else operand for operand in each.operands])
        return recorder.handle(_carried(second, x, y))
    return recorder.handle(_carried(first, y, x)) if first and precedes(y, first) else None


def _branch_of(node: Node, predicate: Symbolic) -> Cond | None:
    """The branch on this predicate, in the current scope, of which a node is a result."""
    branch = node.operands[0].region if node.primitive is YIELD else None
    is_match = isinstance(branch, Cond) and branch.predicate is predicate.node
    return branch if isinstance(branch, Cond) and is_match and branch.parent is predicate.recorder.region else None


def _carried(branch: Cond, otherwise: Node, result: Node) -> Node:
    """A node that equals a branch's result if the branch has run."""
    carry = branch.carry(otherwise)
    branch.carries[carry] = result.operands[0]
    return branch.result(FINAL, carry)


def _updated_array(result: Node, branch: Cond) -> Node | None:
    """The array from before a branch of which its result is an updated version, if there is one."""
    node, inside = result.operands[0], set(walk([branch]))
    while node in inside and node.primitive in (update_set, update_add, FINAL, CARRY):
        node = node.operands[0]
    return None if node in inside else node
