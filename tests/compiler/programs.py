"""Random programs, with branches, loops, updates and state.

Their arithmetic is exact, so that the order of a sum makes no difference, and no comparison can magnify a rounding
error. A statement that would come close to rounding is drawn again.
"""

from typing import NamedTuple

import numpy as np

import tinygrad_lite as tl
from tests.compiler.operations import fitted, pick, random_operation, random_update, rounded

LARGEST = 20_000
# The most times that a body runs in one call, and the most iterations that a call asks of a while loop.
MOST_ITERATIONS, MOST_TRIPS = 80, 20


class IllConditioned(Exception):
    """A result may depend on how the arithmetic is rounded."""


class Context(NamedTuple):
    """What a statement can use beside the values before it."""

    state: list  # Tensors to assign to.
    index: tl.Tensor  # An integer. Within a loop it counts the iterations.
    trips: tl.Tensor  # How often a long while loop runs.
    risky: tl.Tensor  # An index that is zero, or else out of bounds.
    is_checked: bool  # Whether to make sure that values are exact, which only eager code can do.


def is_exact(array):
    """Whether the numbers all fit one fixed-point format, with bits to spare for the partial sums that gave them."""
    if array.dtype.kind != "f":
        return abs(array.astype(float)).max(initial=0) < 2**15
    finite = array[np.isfinite(array)].astype(float)
    exponent = np.frexp(abs(finite).max(initial=1))[1]
    return exponent < 16 and not (np.ldexp(finite, np.finfo(array.dtype).nmant - 6 - exponent) % 1).any()


def run(block, values, context):
    """The values, followed by those that the statements of a block add."""
    for statement in block:
        values = values + checked(statement(values, context), context)
    return values


def checked(values, context):
    if context.is_checked and not all(is_exact(value.numpy()) for value in values):
        raise IllConditioned
    return values


class Generator:
    """Draws statements: functions from the values in scope and a `Context` to a list of new values.

    Each is drawn to suit example values. `budget` is how many times a body within it may run.
    """

    def __init__(self, rng, extents, floats):
        self.rng, self.extents, self.floats = rng, extents, floats

    def block(self, values, context, length, depth=0, budget=MOST_ITERATIONS):
        """Up to `length` statements, and the values after them."""
        kinds = [self.operation] * 12 + [self.update] * 3 + [self.assignment, self.lookup]
        kinds += [self.cond, self.scan, self.while_loop] * (depth < 3 and budget > 2)
        block = []
        for _ in range(length):
            try:
                statement = pick(self.rng, kinds)(values, context, depth + 1, budget)
                added = checked(statement(values, context), context)
            except IllConditioned, ValueError, TypeError, IndexError, OverflowError:
                continue  # The operands do not suit this statement.
            if all(value.size <= LARGEST and value.ndim <= 5 for value in added):
                block.append(statement)
                values = values + added
        return block, values

    def places(self, values, count):
        """The places of some values, mostly recent ones."""
        return [len(values) - 1 - int(len(values) * self.rng.random() ** 2.5) for _ in range(count)]

    def operation(self, values, *_):
        a, b = self.places(values, 2)
        operation = random_operation(self.rng, values[a], self.extents, self.floats)
        return lambda values, _: [operation(values[a], values[b])]

    def update(self, values, *_):
        a, b = self.places(values, 2)
        update = random_update(self.rng, values[a])
        return lambda values, context: [update(values[a], values[b], context.index)]

    def assignment(self, values, context, *_):
        """Changes state, and gives its old value, its new one, or neither."""
        number, shown = self.rng.integers(len(context.state)), self.rng.integers(4)
        following = self.next_value(context.state[number], values)

        def statement(values, context):
            tensor = context.state[number]
            old = tensor.detach()
            tensor.assign(following(old, values, context).detach())
            return [old, tensor.detach()][shown : shown + 1]

        return statement

    def lookup(self, values, context, *_):
        """Reads a row of a value or of state. It may refuse the whole call."""
        place, is_risky = pick(self.rng, [*self.places(values, 1), None]), self.rng.random() < 0.7

        def statement(values, context):
            array = context.state[0].detach() if place is None else values[place]
            return [array[context.risky if is_risky else context.index % max(len(array), 1)]]

        return statement

    def next_value(self, example, values):
        """A function that gives a carry or state a new value of the same type, from the old one and those in scope."""
        (place,), update = self.places(values, 1), random_update(self.rng, example)
        form = pick(
            self.rng,
            [
                lambda old, new, index: fitted(new, old),
                lambda old, new, index: rounded(fitted(new, old)),
                lambda old, new, index: rounded(old + fitted(new, old)),
                lambda old, new, index: update(old, new, index),
                lambda old, new, index: update(old, rounded(new), index),
                lambda old, new, index: update(update(old, rounded(new), index), old, index + 1),
            ],
        )
        return lambda old, values, context: checked([form(old, values[place], context.index)], context)[0]

    def body(self, values, carries, context, depth, budget):
        """A function from the values in scope and the carries to the next carries, and one more value."""
        block, inside = self.block(values + carries, context, self.rng.integers(4), depth, budget)
        following, (shown,) = [self.next_value(carry, inside) for carry in carries], self.places(inside, 1)
        if self.rng.random() < 0.1:
            following[0] = lambda old, *_: old

        def body(values, carries, context):
            inside = run(block, values + carries, context)
            return [each(old, inside, context) for each, old in zip(following, carries, strict=True)], inside[shown]

        return body

    def cond(self, values, context, depth, budget):
        tested, *carried = self.places(values, self.rng.integers(2, 4))
        first, second = (self.body(values, [values[n] for n in carried], context, depth, budget) for _ in range(2))

        def statement(values, context):
            return tl.cond(
                ((values[tested] > 0).sum() + context.index) % 2 == 0,
                lambda carries: first(values, carries, context)[0],
                lambda carries: second(values, carries, context)[0],
                [values[place] for place in carried],
            )

        return statement

    def while_loop(self, values, context, depth, budget):
        tested, *carried = self.places(values, self.rng.integers(2, 4))
        is_long, ends_early = budget >= MOST_TRIPS and self.rng.random() < 0.4, self.rng.random() < 0.3
        budget //= MOST_TRIPS if is_long else 3
        body = self.body(values, [values[place] for place in carried], context, depth, budget)

        def statement(values, context):
            count = context.trips if is_long else ((values[tested] > 0).sum() + context.index) % 4
            return tl.while_loop(
                lambda pair: (pair[0] < count) & ((pair[1][0] > 0).sum() % 5 != 4 if ends_early else True),
                lambda pair: (pair[0] + 1, body(values, pair[1], context._replace(index=pair[0]))[0]),
                (0, [values[place] for place in carried]),
            )[1]

        return statement

    def scan(self, values, context, depth, budget):
        source, *carried = self.places(values, self.rng.integers(2, 4))
        has_rows, reverse = values[source].ndim and 0 < len(values[source]) <= budget, bool(self.rng.integers(2))
        length = len(values[source]) if has_rows else int(self.rng.integers(1, min(budget, 5) + 1))
        row = [values[source][0]] if has_rows else []
        body = self.body(values + row, [values[place] for place in carried], context, depth, budget // length)

        def statement(values, context):
            carries, stack = tl.scan(
                lambda carries, xs: body(values + xs[1], carries, context._replace(index=xs[0])),
                [values[place] for place in carried],
                (np.arange(length), [values[source]] if has_rows else []),
                reverse=reverse,
            )
            return [stack, *carries]

        return statement
