import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import tinygrad_lite as tl
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.testing import gradcheck


@tl.custom_gradient
def log_gamma(x):
    return special.gammaln(x), lambda g: g * special.digamma(x)


@tl.custom_gradient
def weighted_picks(x, indices, weight, *, scale=1.0):
    def backward(g):
        return np.bincount(indices, scale * g * weight, len(x)), None, scale * g @ x[indices]

    return scale * weight * x[indices].astype(np.float64), backward


def test_scipy_inside(differentiate):
    x = np.array([0.5, 3.0])
    value, gradient = differentiate(lambda x: 2 * log_gamma(x), x)
    assert_allclose([value, gradient], [2 * special.gammaln(x), 2 * special.digamma(x)], rtol=1e-14)


def test_several_inputs_keep_float32(differentiate):
    value, by_x, by_weight = differentiate(
        lambda x, w: weighted_picks(x, np.array([0, 0, 2]), w, scale=2), [1, 2, 3], 5
    )
    assert_array_equal(value, np.array([10, 10, 30], np.float32), strict=True)
    assert (by_x.tolist(), by_weight) == ([20, 0, 10], 10)
    gradcheck(weighted_picks, np.array([1.0, 2, 3]), np.array([0, 0, 2]), 5.0)


def test_arrays_give_arrays(run):
    assert_array_equal(run(log_gamma, np.array([1.0, 2.0])), np.zeros(2), strict=True)
    assert log_gamma.__name__ == "log_gamma"


def test_compiled_code_calls_it_with_each_new_value():
    gradient = tl.jit(tl.grad(log_gamma))
    assert [gradient(x) for x in (1.0, 2.0, 3.0)] == list(special.digamma([1.0, 2.0, 3.0]))


def test_compiled_code_refuses_a_function_that_draws_its_own_random_numbers():
    @tl.custom_gradient
    def noisy(x):
        factor = np.random.default_rng().random() if x > 0 else 1.0
        return factor * x, lambda g: factor * g

    slope = tl.jit(tl.grad(noisy))
    with pytest.raises(tl.TraceError, match="unseeded generator"):
        slope(1.0)
    assert slope(-1.0) == 1  # This trace meets no draw.
    with pytest.raises(RuntimeError, match="two values for one input"):
        slope(1.0)


def test_it_may_have_the_name_of_one_of_ours(differentiate):
    @tl.custom_gradient
    def sum(x):
        return x.sum(), lambda g: np.full_like(x, g)

    assert differentiate(sum, [1, 2])[1].tolist() == [1, 1]


def test_it_runs_once_eagerly():
    calls = []

    @tl.custom_gradient
    def product(a, b, unused):
        calls.append("forward")
        return (a * b).astype(np.float64), lambda g: calls.append("backward") or (g * b, g * a, None)

    a = tl.Tensor(3.0, requires_grad=True)
    product(a, a, np.arange(2)).backward()
    assert (calls, a.grad.item()) == (["forward", "backward"], 6)


def test_it_cannot_corrupt_recorded_arrays(differentiate):
    @tl.custom_gradient
    def double(x):
        def backward(g):
            x[:] = np.nan
            g *= 2
            return g

        x *= 2
        return x, backward

    value, gradient = differentiate(lambda x: x * x + double(x) ** 2 + double(x), [1, 2])
    assert (value.tolist(), gradient.tolist()) == ([7, 24], [12, 22])


def test_jacobian_of_many_outputs():
    jacobian = tl.jacobian(lambda x: log_gamma(x + np.arange(9.0)))(1.0)
    assert_allclose(jacobian, special.digamma(np.arange(1.0, 10)), rtol=1e-14)


@pytest.mark.parametrize("higher", [tl.hessian(log_gamma), lambda x: tl.jvp(log_gamma, (x,), (1.0,))])
def test_higher_derivatives_are_an_error(run, higher):
    with pytest.raises(NotImplementedError, match=r"log_gamma.*first derivatives"):
        run(higher, 2.0)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: (x, lambda g: g.sum()), ShapeError, r"shape \(\) for input 0.*\(2,\)"),
        (lambda x: (x, lambda g: np.stack([g, g])), ShapeError, r"\(2, 2\)"),
        (lambda x: (x, lambda g: (g, g)), TypeError, "2 gradient.* 1 input"),
        (lambda x: (x, lambda g: None), TypeError, "None for input 0"),
        (lambda x: x, TypeError, "pair"),
        (lambda x: ((x, x), lambda g: g), TypeError, "one array"),
        (lambda x: (x > 0, lambda g: g), TypeError, "Return floats"),
    ],
)
def test_wrong_results_are_errors(differentiate, function, error, message):
    with pytest.raises(error, match=message):
        differentiate(tl.custom_gradient(function), [1, 2])


def test_tensors_that_backward_cannot_serve_are_refused():
    w = tl.Tensor(2.0, requires_grad=True)
    with pytest.raises(TypeError, match="positional"):
        log_gamma(x=w)
    with pytest.raises(TypeError, match="positional"):
        log_gamma([w, w])
    with pytest.raises(TypeError, match="would drop"):
        tl.custom_gradient(lambda x: (w * x, lambda g: g))(tl.Tensor(1.0))


def test_a_compiled_function_may_solve_by_a_loop_and_differentiate_implicitly():
    @tl.custom_gradient
    def root(a):
        x = tl.while_loop(lambda x: abs(x * x - a) > 1e-12, lambda x: (x + a / x) / 2, a)
        return x, lambda g: g / (2 * x)

    assert tl.jit(tl.value_and_grad(root))(np.array(4.0)) == pytest.approx((2, 0.25))
