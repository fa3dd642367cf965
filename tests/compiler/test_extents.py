"""Symbolic extents follow the arithmetic of integers."""

import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tinygrad_lite.compiler.ir.extents import (
    StaticExtentError,
    Symbol,
    hint,
    is_at_most,
    minimum,
    sizes_for,
    symbolic,
)

SYMBOLS = Symbol(0, hint=12, least=2), Symbol(1, hint=12, least=2)
n, m = map(symbolic, SYMBOLS)
OPERATIONS = [operator.add, operator.sub, operator.mul, minimum]
DIVISIONS = [operator.floordiv, operator.mod]
positive = st.sampled_from([1, 2, 6, n, m, 4 * n, n * m, n + 1])
expressions = st.recursive(
    positive,
    lambda parts: (
        st.tuples(st.sampled_from(OPERATIONS), parts, parts) | st.tuples(st.sampled_from(DIVISIONS), parts, positive)
    ),
    max_leaves=6,
)


def computed(expression, leaf):
    if not isinstance(expression, tuple):
        return leaf(expression)
    operation, left, right = expression
    return operation(computed(left, leaf), computed(right, leaf))


@settings(max_examples=200)
@given(expressions, expressions, st.tuples(st.integers(2, 30), st.integers(2, 30)))
def test_what_is_derived_for_symbols_holds_for_their_values(first, second, values):
    sizes = sizes_for(dict(zip(SYMBOLS, values, strict=True)))
    a, b = (computed(each, lambda leaf: leaf) for each in (first, second))
    assert (sizes(a), sizes(b)) == (computed(first, sizes), computed(second, sizes))
    assert a != b or sizes(a) == sizes(b)
    assert not is_at_most(a, b) or sizes(a) <= sizes(b)


def test_exact_quotients_stay_polynomials():
    assert divmod(32 * n * m + 8 * n, 8 * n) == (4 * m + 1, 0)
    assert is_at_most((n - 1) * 64 + 63, 64 * n)


def test_equal_hints_do_not_make_extents_equal():
    assert hint(n) == hint(m) and n != m and n % m and not is_at_most(n, m)


@pytest.mark.parametrize("use", [range, int, np.int64, lambda extent: math.ceil(extent / 2), float])
def test_a_hint_cannot_pass_for_the_value(use):
    with pytest.raises(StaticExtentError):
        use(n)
