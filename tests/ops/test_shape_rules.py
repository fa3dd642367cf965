"""Each primitive's shape rule against its forward."""

import functools

import numpy as np
import pytest

import tinygrad_lite as tl
from tests.ops.cases import CASES
from tests.ops.comparing import for_calls, gradients
from tinygrad_lite.compiler.trace.examples import Examples
from tinygrad_lite.ops.primitive import PRIMITIVES

WITH_RULES = [each for each in PRIMITIVES.values() if each.definition is None]


def test_every_shape_rule_agrees_with_its_forward(monkeypatch):
    checked = set()

    def checking(primitive, forward):
        def run(*operands, **options):
            result = forward(*operands, **options)
            if all(isinstance(each, (np.ndarray, np.generic)) for each in operands):
                types = [(each.shape, each.dtype) for each in (result if primitive.multiple_results else [result])]
                expected = types if primitive.multiple_results else types[0]
                assert primitive.shape_rule(*operands, **options) == expected, primitive
                checked.add(primitive)
            return result

        return run

    for primitive in WITH_RULES:
        monkeypatch.setattr(primitive, "forward", checking(primitive, primitive.forward))
    for case in CASES:
        run_in_several_dtypes(case)
    for ufunc in (np.left_shift, np.right_shift, np.bitwise_xor):
        ufunc(tl.Tensor(np.ones((2, 1), np.int8)), np.ones(3, np.uint8))
    np.linalg.pinv(tl.Tensor(np.ones((2, 3, 4), np.float32)), np.array([0.1, 0.2]))
    assert checked == set(WITH_RULES)


def run_in_several_dtypes(case):
    @for_calls(case, 0.05)
    def run(call):
        function = case.bound(call.options)
        gradients(function, *call.generic)
        function(*[tl.Tensor(each, dtype=[np.float32, np.float64][n % 2]) for n, each in enumerate(call.generic)])
        if case.integers:
            function(*[tl.Tensor(each.astype(np.int16)) for each in call.grid])


@pytest.mark.parametrize(
    "function",
    [
        *[getattr(np.linalg, name) for name in ("cholesky", "eigh", "svd", "qr", "inv", "pinv", "det", "slogdet")],
        lambda a: np.linalg.solve(a, a),
        lambda a: np.correlate(a[0], a[1, :2]),
        lambda a: a * tl.random.standard_gamma(np.ones(3), (2, 1, 3)),
        lambda a: a * tl.random.dirichlet(np.ones(3)) * tl.random.multinomial([[4], [5]], np.ones(3) / 3),
        lambda a: a * tl.random.multivariate_hypergeometric([2, 3, 4], 5, 3) * tl.random.poisson(np.ones(3)),
    ],
)
def test_tracing_runs_no_built_in_op(monkeypatch, function):
    monkeypatch.delattr(Examples, "result")
    a = tl.Tensor(np.eye(3) * [2, 3, 4] + 0.5)
    assert tl.jit(functools.partial(gradients, function))(a)[0].shape == a.shape


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda a: np.linalg.solve(a, np.ones((4, 3, 3))), "solve failed on"),
        (lambda a: np.linalg.pinv(a, np.ones(4)), "pinv failed on"),
        (lambda a: np.linalg.svd(a.astype(np.float16)), "float16 is unsupported"),
        (lambda a: a[:, :0].max(1), "zero-size array"),
        (lambda a: np.searchsorted(a, a), "too deep"),
        (lambda a: tl.random.beta(np.ones(2), np.ones(3)), "beta cannot be drawn"),
    ],
)
def test_a_shape_rule_raises_what_eager_code_does(function, error):
    a = tl.Tensor(np.ones((2, 3, 3)))
    with pytest.raises(Exception, match=error) as eager:
        function(a)
    with pytest.raises(eager.type, match=error):
        tl.jit(function)(a)
