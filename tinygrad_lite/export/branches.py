"""Pairs the one-armed `Cond`s of a graph into if-else statements."""

from collections import deque
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from tinygrad_lite.compiler.ir.graph import Cond, Node, Region, Statement, inputs_of, walk
from tinygrad_lite.ops.logic import invert


class IfElse(NamedTuple):
    """`arms[True]` runs if the predicate is true, and `arms[False]` otherwise. One of them may be missing."""

    predicate: Node
    arms: dict[bool, Cond]
    parent: Region | None


def without_negations(predicate: Node) -> tuple[Node, bool]:
    """The `p` of `~~…p`, and the value that `p` has when the predicate is true."""
    side = True
    while predicate.primitive is invert:
        predicate, side = predicate.operands[0], not side
    return predicate, side


def paired(body: Sequence[Statement]) -> Iterator[Statement | IfElse]:
    """The statements, with an `IfElse` for each `Cond` or for two in succession that have opposite predicates."""
    rest = deque(body)
    while rest:
        if not isinstance(first := rest.popleft(), Cond):
            yield first
            continue
        predicate, side = without_negations(first.predicate)
        arms, dependents = {side: first}, dict.fromkeys(first.results.values())
        # The nodes up to the next region come before the pair, unless they need the first arm's results.
        while rest and isinstance(node := rest[0], Node):
            if _reads(rest.popleft(), dependents):
                dependents[node] = None
            else:
                yield node
        if (
            rest
            and isinstance(second := rest[0], Cond)
            and without_negations(second.predicate) == (predicate, not side)
            and not _reads(second, dependents)
        ):
            arms[not side] = second
            rest.popleft()
        yield IfElse(predicate, arms, first.parent)
        yield from list(dependents)[len(first.results) :]


def _reads(statement: Statement, nodes: Container[Node]) -> bool:
    return any(node in nodes for each in walk([statement]) for node in inputs_of(each))
