"""Every case against NumPy, finite differences and its compiled self."""

import functools

import numpy as np
import pytest

import tinygrad_lite as tl
from tests.ops.cases import CASES
from tests.ops.comparing import as_numpy, assert_same, for_calls, gradients, leaves
from tinygrad_lite.ops.primitive import OVERRIDES, PRIMITIVES
from tinygrad_lite.testing import gradcheck


def mixed(inputs, place, as_lists):
    """One Tensor among lists or arrays."""
    others = [each.tolist() if as_lists and each.size else each for each in inputs]
    others[place] = tl.Tensor(inputs[place])
    return others


def has_float_results(function, inputs):
    return any(as_numpy(each).dtype.kind == "f" for each in leaves(function(*map(tl.Tensor, inputs))))


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_value_shape_and_dtype_are_numpys(case):
    @for_calls(case, 0.6)
    def check(call):
        function = case.bound(call.options)
        expected = case.expected(call.grid, call.options)
        actual = function(*[tl.Tensor(each, requires_grad=True) for each in call.grid])
        assert_same(actual, expected, 1e-11)
        assert getattr(actual, "_fields", None) == getattr(expected, "_fields", None)
        if case.reference is None and len(call.grid) > 1:
            for place in (0, -1):
                assert_same(function(*mixed(call.grid, place, case.function is None)), expected, 1e-11)
        if case.integers:
            whole = [each.astype(int) for each in call.grid]
            assert_same(function(*map(tl.Tensor, whole)), case.expected(whole, call.options), 1e-11)
        single = [each.astype(np.float32) for each in call.grid]
        narrow = [as_numpy(each) for each in leaves(case.expected(single, call.options))]
        narrow = [each.astype(np.float32) if each.dtype.kind == "f" else each for each in narrow]
        assert_same(function(*map(tl.Tensor, single)), narrow, 1e-4)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_gradients_match_finite_differences_to_second_order(case):
    @for_calls(case, 0.2)
    def check(call):
        function = case.bound(call.options)
        if has_float_results(function, call.generic):
            gradcheck(function, *call.generic, order=2)
            if case.ties:  # Else the grid is the generic point.
                gradcheck(function, *call.grid, order=2)
        else:
            results = leaves(function(*[tl.Tensor(each, requires_grad=True) for each in call.generic]))
            assert not any(getattr(each, "requires_grad", False) for each in results)


@pytest.mark.parametrize("case", [case for case in CASES if case.static], ids=repr)
def test_compiled_values_and_gradients_equal_eager_ones(case):
    @for_calls(case, 0.05)
    def check(call):
        function = case.bound(call.options)

        def both(*inputs):
            return function(*inputs), gradients(function, *inputs)

        inputs = [tl.Tensor(each) for each in call.generic]
        assert_same(tl.jit(both)(*inputs), both(*inputs), 1e-10)


def test_every_derivative_rule_and_every_numpy_function_has_a_case(monkeypatch):
    unreached = {}

    def watched(function, key, label):
        unreached[key] = label

        def spy(*arguments, **options):
            unreached.pop(key, None)
            return function(*arguments, **options)

        return spy

    for function, override in list(OVERRIDES.items()):
        label = f"{getattr(function, '__self__', 'np')}.{function.__name__}"
        monkeypatch.setitem(OVERRIDES, function, watched(override, function, label))
    for name, primitive in PRIMITIVES.items():
        rules = [rule and watched(rule, (name, n), f"{name}, operand {n}") for n, rule in enumerate(primitive.vjps)]
        monkeypatch.setattr(primitive, "vjps", rules)
        if primitive.joint_vjp is not None:
            monkeypatch.setattr(primitive, "joint_vjp", watched(primitive.joint_vjp, name, name))

    for case in CASES:
        differentiate_twice(case)
    assert not list(unreached.values())


def differentiate_twice(case):
    @for_calls(case, 0)
    def run(call):
        gradients(functools.partial(gradients, case.bound(call.options)), *call.generic)
