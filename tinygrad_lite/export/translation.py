"""Translates a traced graph, with its loops and branches, into ONNX terms for one batch size."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tinygrad_lite.compiler.ir.graph import (
    FINAL,
    INPUT,
    ROW,
    STACK,
    YIELD,
    Cond,
    Graph,
    Node,
    Region,
    Scan,
    Statement,
    depth_of,
    inputs_of,
    walk,
)
from tinygrad_lite.compiler.trace.tapes import Tape
from tinygrad_lite.errors import TraceError
from tinygrad_lite.export import tapes
from tinygrad_lite.export.branches import IfElse, paired, without_negations
from tinygrad_lite.export.loops import Carry, Loop
from tinygrad_lite.export.operators import RULES
from tinygrad_lite.export.terms import Extent, Term, apply, constant, output, result, with_depth
from tinygrad_lite.ops.arithmetic import select, subtract
from tinygrad_lite.ops.shapes import transpose_p

type Extents = tuple[Extent, ...] | None


def translate(graph: Graph, inputs: Sequence[str], outputs: Sequence[str], weights: Mapping[Node, Term]) -> Term:
    """A "Graph" term. `inputs` names the graph's first inputs, and `weights` has the terms for the others."""
    arguments = {node: apply("Input", name=name) for node, name in zip(graph.inputs, inputs, strict=False)}
    translator = _Translator(graph)
    for node, term in {**arguments, **weights}.items():
        translator.define(node, term)
    checks = translator.body(graph.body)
    results = [output(translator.terms[node], name=name) for node, name in zip(graph.outputs, outputs, strict=True)]
    return with_depth(apply("Graph", *arguments.values(), *results, *checks), 0)


class _Translator:
    def __init__(self, graph: Graph) -> None:
        self.terms: dict[Node, Term] = {}
        self._counters: dict[Region | None, Term] = {}
        self._users: dict[Node, list[Statement | None]] = defaultdict(list, {node: [None] for node in graph.outputs})
        for statement in walk(graph.body):
            for node in inputs_of(statement):
                self._users[node].append(statement)

    def define(self, node: Node, term: Term, shape: Extents = None) -> Term:
        """Give a node its term, and the term the node's type and scope. A tape has a `shape` of its own."""
        term.shape, term.dtype, term.line = shape or node.shape, node.dtype, term.line or node.line
        self.terms[node] = with_depth(term, depth_of(node.region))
        return term

    def body(self, statements: Sequence[Statement]) -> list[Term]:
        """Translate statements, and return the terms that are there only for the checks that they make."""
        checks = []
        for each in paired(statements):
            if isinstance(each, IfElse):
                term, is_used = self._if(each), any(arm.results for arm in each.arms.values())
            elif isinstance(each, Region):
                term, is_used = self._loop(each), bool(each.results)
            else:
                term, is_used = self.terms.get(each) or self._node(each), each.primitive is INPUT or each in self._users
            if not is_used:
                checks.append(term)
        return checks

    def _node(self, node: Node) -> Term:
        operands = [self.terms[operand] for operand in node.operands]
        if node.primitive is ROW:
            return self._row(node, *operands)
        if isinstance(node.options.get("error"), Tape):  # In a file, a tape cannot overflow.
            return self.define(node, operands[0])
        if node.primitive not in RULES:
            raise TraceError(
                f"{node.primitive.name} cannot be exported to ONNX. Write it with other operations, or compute it "
                f"outside the model.\n  at {node.line}"
            )
        shape = None
        if any(map(tapes.is_tape, operands)):
            if node.primitive is not transpose_p:
                raise tapes.refusal(node)
            shape = tuple([(operands[0].shape or ())[axis] for axis in node.options["axes"]])
        return self.define(node, RULES[node.primitive](node, *operands, **node.options), shape)

    def _row(self, node: Node, stack: Term, index: Term | None = None) -> Term:
        shape = stack.shape or ()
        if index is None:
            index = self._counters[node.region]
        elif shape[0] is not None:  # What a `While` reads in place of a tape is one row, broadcast to its capacity.
            index = constant(0)
        return self.define(node, apply("Gather", stack, index), shape[1:])

    def _loop(self, region: Region) -> Term:
        counter = self._counters[region] = Term("Input", (), {}, (), np.dtype(np.int64), depth=depth_of(region))
        for carry in region.carries:
            self.define(carry, apply("Input"))
        checks = self.body(region.body)
        carries = [self._carry(carry, following) for carry, following in region.carries.items()]
        length, reverse = (region.length, region.reverse) if isinstance(region, Scan) else (None, False)
        stacks = [node for node in region.results.values() if node.primitive is STACK]
        rows = [self.terms[node.operands[0]] for node in stacks]
        operator = with_depth(Loop(counter, carries, checks, length, reverse).operator(rows), depth_of(region.parent))
        for place, carry in enumerate(region.carries):
            if final := region.results.get((FINAL, carry)):
                self.define(final, result(operator, place))
        for place, (node, row) in enumerate(zip(stacks, rows, strict=True), len(carries)):
            stack = result(operator, place)
            self.define(node, tapes.reversed_rows(stack) if _counts_down(node) else stack, (length, *(row.shape or ())))
        return operator

    def _carry(self, carry: Node, following: Node) -> Carry:
        terms = [self.terms[node] for node in (carry.operands[0], carry, following)]
        if any(map(tapes.is_tape, terms)):
            raise tapes.refusal(following)
        return Carry(*terms)

    def _if(self, statement: IfElse) -> Term:
        arms, depth = statement.arms, depth_of(statement.parent)
        for arm in arms.values():
            self.terms |= {carry: self.terms[carry.operands[0]] for carry in arm.carries}
        checks = {side: self.body(arm.body) for side, arm in arms.items()}
        choices = self._selections(statement)
        for side, arm in arms.items():
            for node in arm.results.values():
                if any(user not in choices for user in self._users[node]):
                    choices[node] = {side: self._inside(node, arm), not side: self._if_skipped(node)}
        predicate, branches = self.terms[statement.predicate], []
        for side in True, False:
            values = [choice[side] for choice in choices.values()] or [predicate]  # An If needs an output.
            branches.append(with_depth(apply("Graph", *map(output, values), *checks.get(side, ())), depth + 1))
        operator = with_depth(apply("If", predicate, *branches), depth)
        for place, (node, choice) in enumerate(choices.items()):
            self.define(node, result(operator, place), _common_shape(node, choice[True], choice[False]))
        return operator

    def _selections(self, statement: IfElse) -> dict[Node, dict[bool, Term]]:
        """The `select`s that merge the arms' results, with their value on each side. They become the If's outputs."""
        users = [user for arm in statement.arms.values() for node in arm.results.values() for user in self._users[node]]
        selections = {}
        for node in users:
            if isinstance(node, Node) and node.primitive is select and node.region is statement.parent:
                predicate, side = without_negations(node.operands[0])
                options = {side: node.operands[1], not side: node.operands[2]}
                if predicate is statement.predicate and all(
                    each.shape == node.shape and (each in self.terms or _is_result(each, statement.arms.get(side)))
                    for side, each in options.items()
                ):
                    selections[node] = {
                        side: self.terms.get(each) or self._inside(each, statement.arms[side])
                        for side, each in options.items()
                    }
        return selections

    def _inside(self, node: Node, arm: Cond) -> Term:
        """A result of a branch that runs."""
        return self.terms[node.operands[0] if node.primitive is YIELD else arm.carries[node.operands[0]]]

    def _if_skipped(self, node: Node) -> Term:
        """A result of a branch that does not run: a carry's initial value, or zeros in place of an undefined one."""
        value = self.terms[node.operands[0]]
        if node.primitive is FINAL:
            return value
        zeros = apply("Expand", np.zeros((), node.dtype), tapes.smallest_shape(value))
        zeros.shape, zeros.dtype = value.shape, value.dtype
        return zeros


def _is_result(node: Node, region: Region | None) -> bool:
    return region is not None and node in region.results.values()


def _common_shape(node: Node, a: Term, b: Term) -> Extents:
    if a.shape != b.shape:  # One of them is a tape.
        raise tapes.refusal(node)
    return a.shape


def _counts_down(stack: Node) -> bool:
    """Whether a `While` fills a tape from its end, as the backward pass of another does."""
    index = stack.operands[-1]
    following = index.region.carries.get(index) if index.region and len(stack.operands) == 2 else None
    return following is not None and following.primitive is subtract
