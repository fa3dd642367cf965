import functools
import itertools
import math
import numbers
import operator
from collections.abc import Iterable, Sized

import numpy as np
import pytest

import tinygrad_lite as tl
from tinygrad_lite import losses, nn, optim

BINARY = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift eq ne lt le gt ge ipow iadd"
OPERATORS = [*[getattr(operator, name) for name in BINARY.split()], divmod]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e200, -1e200, 5e-324, math.inf, -math.inf, math.nan]
# Each makes a number of one type from a float argument.
MAKERS = {
    "float": (lambda k: k, FLOATS),
    "bool": (lambda k: k > 0, [0.0, 1.0]),
    "natural": (lambda k: (k > 0) + 6 * (k > 1), [0.0, 1.0, 2.0]),
    "int": (lambda k: 3 * (k > 0) - 2 * (k < 0), [-1.0, 0.0, 1.0]),
}


def outcome(function, *arguments):
    try:
        result = function(*arguments)
    except (ArithmeticError, TypeError, ValueError) as error:
        return type(error)
    return ValueError if type(result) is complex else result


def assert_alike(function, samples, is_type_known=True):
    compiled = tl.jit(function)
    for arguments in samples:
        found, expected = outcome(compiled, *arguments), outcome(function, *arguments)
        if isinstance(expected, type) and expected is OverflowError and found is ValueError:
            assert arguments[0] < 0  # Python finds that the complex power overflows.
        elif type(found) is type(expected) is float and math.isfinite(expected) and expected:
            assert found == pytest.approx(expected, rel=3e-16, abs=0), arguments
        elif is_type_known or isinstance(expected, type):
            assert repr(found) == repr(expected), arguments
        else:
            assert found == expected, arguments


@pytest.mark.parametrize("operation", OPERATORS, ids=lambda each: each.__name__)
def test_traced_numbers_keep_pythons_arithmetic(operation):
    for left, right in [("float", "float"), ("bool", "bool"), ("int", "natural"), ("natural", "int"), ("int", "float")]:
        (first, firsts), (second, seconds) = MAKERS[left], MAKERS[right]
        is_type_known = "pow" not in operation.__name__ or right != "int"
        function = functools.partial(lambda f, g, a, b: operation(f(a), g(b)), first, second)
        assert_alike(function, itertools.product(firsts, seconds), is_type_known)


@pytest.mark.parametrize("constant", [True, 0, 2, -1, -2, 0.5, -0.5])
@pytest.mark.parametrize("kind", ["float", "bool"])
def test_arithmetic_with_a_constant(kind, constant):
    make, values = MAKERS[kind]
    for operation in (operator.pow, operator.truediv, operator.sub):
        for function in (lambda k, f=operation: f(make(k), constant), lambda k, f=operation: f(constant, make(k))):
            assert_alike(function, zip(values))


@pytest.mark.parametrize("kind", MAKERS)
def test_unary_operators(kind):
    make, values = MAKERS[kind]
    assert_alike(lambda k: (-make(k), +make(k), abs(make(k)), ~((make(k) > 0) + 1)), zip(values))


def test_a_float_is_compared_exactly_with_a_large_integer():
    assert_alike(lambda k: (k == 2**53 + 1, k < 2**53 + 1, k >= 10**30), [(2.0**53,), (1e30,), (0.0,)])


def test_an_integer_that_outgrows_its_register_is_refused():
    power = tl.jit(lambda k: 10 ** (20 * (k > 0)))
    assert power(0.0) == 1
    with pytest.raises(OverflowError, match="Use floats"):
        power(1.0)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.uint64, np.float32])
def test_traced_numbers_promote_with_arrays_as_python_numbers_do(dtype):
    def function(x, k):
        flag, count = k > 0, 300 * (k > 0) - 1
        made = [x + flag, x * (flag + flag), x * k, x < count, np.where(flag, x, 2 * flag), np.add(flag, flag)]
        return [
            *made,
            x * np.sqrt(k),
            x * np.where(flag, k, 0.0),
            x * tl.relu(k),
            x * (np.float64(2) * k),
        ]

    x, compiled = np.array([0, 1, 200]).astype(dtype), tl.jit(function)
    for k in (0.0, 4.0):
        for found, expected in zip(compiled(x, k), function(x, k), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


def test_a_traced_integer_must_fit_the_array_that_it_meets():
    with pytest.raises(OverflowError, match="300 out of bounds for uint8"):
        tl.jit(lambda x, k: x + 300 * (k > 0))(np.ones(2, np.uint8), 1.0)


@pytest.mark.parametrize(
    "schedule",
    [lambda t: 0.1 ** ((t >= 1) + (t >= 2)), lambda t: 10 ** -sum(t >= milestone for milestone in (1, 2))],
)
def test_a_schedule_counts_the_milestones_that_it_has_passed(schedule):
    model = nn.Dense(1, 1, bias=False).astype(np.float64)
    model.weight.assign(0.0)
    options = {"loss": lambda output, y: output.sum(), "epochs": 4, "verbose": False, "compile": True}
    tl.fit(model, np.ones((1, 1)), np.ones((1, 1)), optimizer=optim.SGD(model.parameters(), schedule), **options)
    assert model.weight.item() == pytest.approx(-1.12)


def test_a_division_by_zero_changes_no_weight():
    model, x = nn.Dense(2, 1), np.ones((3, 2), np.float32)
    optimizer, before = optim.Adam(model.parameters(), lambda t: 1 / t), model.weight.numpy().copy()
    with pytest.raises(ZeroDivisionError):
        tl.jit(lambda x: (losses.mse(model(x), x[:, 0]).backward(), optimizer.step()))(x)
    np.testing.assert_array_equal(model.weight.numpy(), before)


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdaGrad])
def test_our_own_optimizers_pay_for_no_checks(kind):
    weight = nn.Parameter(np.ones(3))
    optimizer = kind([weight], optim.schedules.warmup(optim.schedules.cosine(0.1, 10), 3))
    assert "check" not in tl.jit(lambda: (weight.sum().backward(), optimizer.step())).plan()


def answers(value):
    kinds = float, int, bool, numbers.Number, numbers.Real, numbers.Integral, np.ndarray, np.generic, tl.Tensor
    matches = [isinstance(value, kind) for kind in kinds]
    return np.isscalar(value), np.ndim(value), np.iterable(value), str(np.result_type(value, np.float32)), matches


@pytest.mark.parametrize(
    "make", [lambda k: k, lambda k: k > 0, lambda k: (k > 0) + 1, np.exp, lambda k: k * np.ones(2)]
)
def test_a_test_of_type_has_its_eager_answer(make):
    assert tl.jit(lambda k: answers(make(k)))(0.5) == answers(make(0.5))


def test_type_sees_the_float_itself():
    scaled = tl.jit(lambda x, k: x * k if type(k) is float else x)
    with pytest.warns(RuntimeWarning, match="isinstance"):
        assert [scaled(np.ones(1), k)[0] for k in (0.5, 3.0, 0.5)] == [0.5, 3, 0.5]


def test_type_is_refused_for_a_number_that_only_compiled_code_has():
    weight = nn.Parameter(np.ones(1))
    optimizer = optim.SGD([weight], lambda t: 0.1 if type(t) is float else 1.0)
    with pytest.raises(tl.TraceError, match="Use isinstance"):
        tl.jit(lambda: (weight.sum().backward(), optimizer.step()))()


def test_an_array_without_axes_is_no_scalar():
    compiled = tl.jit(lambda x: answers(x))
    for x in (np.array(0.5), np.float64(0.5)):
        assert compiled(x) == answers(x)


def test_a_float_does_not_pass_for_an_array():
    def function(k):
        found = [hasattr(k, name) for name in ("shape", "dtype", "ndim", "__len__", "__iter__", "real", "is_integer")]
        return found, isinstance(k, (Iterable, Sized)), np.iscomplexobj(k), k == [0.5]

    assert tl.jit(function)(0.5) == function(0.5)


@pytest.mark.parametrize("use", [lambda k: k in {0.5, 2.0}, round, math.floor, math.trunc, lambda k: k.is_integer()])
def test_what_needs_the_value_of_a_number_is_refused(use):
    with pytest.raises(tl.TraceError, match="only has at run time"):
        tl.jit(lambda k: use(k))(0.5)


def test_a_while_on_a_value_names_remedies_that_work():
    def halved(x):
        while x.sum() > 1:
            x = x / 2
        return x

    x = np.array([3.0, 4.0])
    with pytest.raises(tl.TraceError, match=r"(?s)`while`.*tl\.while_loop.*while x\.sum"):
        tl.jit(halved)(x)
    looped = tl.jit(lambda x: tl.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x))
    np.testing.assert_array_equal(looped(x).numpy(), halved(x))


@pytest.mark.parametrize("wrap", [np.asarray, tl.Tensor])
def test_an_argument_can_be_detached(wrap):
    np.testing.assert_array_equal(tl.jit(lambda x: x.detach() * 2)(wrap([1.0, 2.0])), [2, 4])
