"""Shape polymorphism: one graph with symbolic extents, generalized from traces at a few shapes.

Nothing rests on the guess. Each further shape is traced as usual, and uses the graph only if that trace is an instance
of it. So a function may do anything with an extent: what it computes from one becomes a constant of that shape's trace,
and a branch on one gives a trace that does not match.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tinygrad_lite.compiler.ir.buffers import Array
from tinygrad_lite.compiler.ir.constants import is_sizable
from tinygrad_lite.compiler.ir.extents import Extent, Sizes, Symbol, sizes_for, symbolic
from tinygrad_lite.compiler.ir.graph import INPUT, LITERAL, Graph, Node, Region, Statement, hashable
from tinygrad_lite.compiler.ir.views import Range, ResolvedKey, resolved
from tinygrad_lite.compiler.trace.matching import Counterparts, Sample, match
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.ops.checks import require_p
from tinygrad_lite.ops.indexing import slice_p, slice_scatter
from tinygrad_lite.ops.primitive import Shape
from tinygrad_lite.ops.shapes import broadcast_p
from tinygrad_lite.ops.updates import update_add, update_set

# The values that one integer has in each of the samples.
type Values = tuple[int, ...]


class Form(NamedTuple):
    """What a statement and its counterparts may differ in, beside the value of a constant."""

    shape: Shape
    options: dict[str, Any]


class Instance(NamedTuple):
    """How a polymorphic graph does the work of one trace.

    `slots` has the new number of each of the trace's arguments and state, and `nodes` its node for each of the graph's.
    """

    sizes: Sizes
    constants: dict[int, Array]
    slots: dict[int, int]
    nodes: dict[Node, Node]


class PolymorphicGraph:
    """A `graph` that generalizes some samples, given their counterparts of the `template`'s statements.

    It is tuned for the shapes of the first sample.
    """

    def __init__(self, template: Sample, samples: Sequence[tuple[Sample, Counterparts]]) -> None:
        self._template = template
        forms = {each: [_form(found[each]) for _, found in samples] for each in samples[0][1]}
        self._symbols = _Symbols(forms)
        self._forms = {each: self._symbols.generalized(group) for each, group in forms.items()}
        leaves = [node for node in template.graph.nodes if node in forms and template.is_constant(node)]
        values = {node: [sample.value_of(found[node]) for sample, found in samples] for node in leaves}
        # A literal that differs between samples, such as a length, is supplied at run time like any constant.
        self._literals = {n: hashable(v[0]) for n, v in values.items() if n.primitive is LITERAL and _are_equal(v)}
        self._constants = {n: all(map(is_sizable, v)) for n, v in values.items() if n not in self._literals}
        self._copies: dict[Any, Any] = {None: None} | {each: copy.copy(each) for each in forms}
        self.graph = self._linked()

    def instance(self, sample: Sample) -> Instance | None:
        """How `graph` computes what a sample does. None if it cannot, or is tuned for very different shapes."""
        if (found := match(self._template, sample)) is None:
            return None
        if (sizes := self._symbols.solve(found)) is None:
            return None
        arrays = {node: sample.value_of(found[node]) for node in (*self._literals, *self._constants)}
        if not (
            all(_has_form(found[each], form, sizes) for each, form in self._forms.items())
            and all(hashable(arrays[node]) == value for node, value in self._literals.items())
            and all(is_sizable(arrays[node]) for node, must_be in self._constants.items() if must_be)
            and not any(arrays[node].ndim for node in self._constants if node.primitive is LITERAL)
        ):
            return None
        return Instance(
            sizes,
            {slot: arrays[node] for slot, node in enumerate(self._constants, len(sample.variables))},
            {node.options["number"]: slot for slot, node in enumerate(sample.variables)},
            {self._copies[ours]: theirs for ours, theirs in found.items() if isinstance(theirs, Node)},
        )

    def _linked(self) -> Graph:
        """The copies of the template's statements, with symbolic forms, as a graph. Constants are its last inputs."""
        graph, copies = self._template.graph, self._copies
        for each, form in self._forms.items():
            _link(copies[each], form, copies)
        inputs = self._all(self._template.variables)
        inputs += [_as_input(copies[node], is_large) for node, is_large in self._constants.items()]
        for number, node in enumerate(inputs):
            node.options = node.options | {"number": number}
        listed = set(inputs)
        body = [*inputs, *[each for each in self._all(graph.body) if each not in listed]]
        updates = {copies[old]: copies[new] for old, new in graph.updates.items()}
        return Graph(body, inputs, self._all(graph.outputs), updates, self._all(graph.weights))

    def _all(self, statements: Iterable[Statement]) -> list[Any]:
        """The copies of statements, without the constants that nothing uses."""
        return [self._copies[each] for each in statements if each in self._copies]


class _Symbols:
    """Explains each integer that differs between samples as a multiple of a product of symbols."""

    def __init__(self, forms: dict[Statement, list[Form]]) -> None:
        self._known: dict[Values, int] = {}
        self._factors: dict[Values, int] = {}  # The symbols for extents.
        self._sources: dict[Symbol, tuple[Statement, int]] = {}  # Where in which form each symbol is read off.
        found = [
            (place >= len(group[0].shape), values, each, place)
            for each, group in forms.items()
            for place, values in enumerate(zip(*map(_integers, group), strict=False))
            if len(set(values)) > 1
        ]
        # Extents come before options, and small numbers before their products.
        for is_option, values, each, place in sorted(found, key=lambda entry: entry[:2]):
            if values not in self._known:
                self._known[values] = self._product(values) or self._new(values, is_option, (each, place))

    def generalized(self, group: list[Form]) -> Form:
        """The first of some counterparts' forms, with symbols where they differ."""
        columns = zip(*map(_integers, group), strict=False)
        return _mapped(group[0], lambda first: self._known.get(next(columns, ()), first))  # type: ignore[no-any-return]

    def solve(self, found: Counterparts) -> Sizes | None:
        """The sizes that another sample implies, if each is in its symbol's range."""
        values = {
            s: dict(enumerate(_integers(_form(found[each])))).get(n, -1) for s, (each, n) in self._sources.items()
        }
        for symbol, value in values.items():
            is_tuned_for = 1 / TUNING.most_shrinkage <= value / max(symbol.hint, 1) <= TUNING.most_growth
            if value < symbol.least or (symbol.least and not is_tuned_for):
                return None
        return sizes_for(values)

    def _product(self, values: Values) -> int | None:
        if len(set(values)) == 1:
            return values[0]
        for divisors, factor in self._factors.items():
            quotients, remainders = zip(*map(divmod, values, divisors), strict=True)
            if not any(remainders) and (rest := self._product(quotients)):
                return factor * rest
        return None

    def _new(self, values: Values, is_option: bool, source: tuple[Statement, int]) -> int:
        symbol = Symbol(len(self._sources), values[0], 0 if is_option else 2)
        self._sources[symbol] = source
        if not is_option:
            self._factors[values] = symbolic(symbol)
        return symbolic(symbol)


def _form(statement: Statement) -> Form:
    """Keys are resolved, since what one selects depends on the extents in ways that no polynomial expresses."""
    if not isinstance(statement, Node):
        return Form((), statement.options)
    primitive, options = statement.primitive, statement.options
    # A check's options only serve the host call, which gets the trace's.
    if not options or primitive in (INPUT, LITERAL, require_p):
        options = {}
    elif primitive in (slice_p, update_set, update_add):
        options = options | {"key": resolved(options["key"], statement.operands[0].shape)}
    elif primitive is slice_scatter:
        options = options | {"keys": [resolved(key, statement.shape) for key in options["keys"]]}
    return Form(statement.shape, options)


def _has_form(statement: Statement, form: Form, sizes: Sizes) -> bool:
    own = _form(statement)
    if own.shape != tuple(map(sizes, form.shape)):
        return False
    return not (own.options or form.options) or hashable(own.options) == hashable(_mapped(form.options, sizes))


def _mapped(value: Any, function: Callable[[int], int]) -> Any:
    """A form or a part of one, with a function applied to each integer."""
    if isinstance(value, (Form, Range)):
        return type(value)(*[_mapped(each, function) for each in value])
    if type(value) in (tuple, list, ResolvedKey):
        return type(value)([_mapped(each, function) for each in value])
    if type(value) is dict:
        return {name: _mapped(each, function) for name, each in value.items()}
    return function(value) if type(value) in (int, Extent) else value


def _integers(form: Form) -> list[int]:
    found: list[Any] = []
    _mapped(form, found.append)  # type: ignore[arg-type]
    return found


def _are_equal(values: Sequence[object]) -> bool:
    return all(hashable(each) == hashable(values[0]) for each in values[1:])


def _link(statement: Statement, form: Form, copies: dict[Any, Any]) -> None:
    """Give the copy of a statement its form, and have it refer to the other copies."""
    if isinstance(statement, Node):
        statement.shape, statement.options = form.shape, statement.options | form.options
        statement.operands, statement.region = (
            tuple(map(copies.__getitem__, statement.operands)),
            copies[statement.region],
        )
        return
    vars(statement).update(form.options)
    vars(statement).update(
        {name: copies[each] for name, each in vars(statement).items() if isinstance(each, (Node, Region))}
    )
    statement.body = [copies[each] for each in statement.body]
    statement.carries = {copies[carry]: copies[following] for carry, following in statement.carries.items()}
    statement.results = {(kind, copies[value]): copies[result] for (kind, value), result in statement.results.items()}


def _as_input(node: Node, is_large: bool) -> Node:
    """The input for a constant. A literal with axes becomes a broadcast of it."""
    options = {"order": node.options.get("order", "C"), "number": 0, "is_sizable": is_large}
    if node.primitive is INPUT or not node.shape:
        node.primitive, node.options = INPUT, options
        return node
    element = Node(INPUT, (), options, (), node.dtype, node.line)
    node.primitive, node.operands, node.options = broadcast_p, (element,), {"shape": node.shape}
    return element
