import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize, rosen_der, rosen_hess

import tinygrad_lite as tl
from tinygrad_lite import losses, trees
from tinygrad_lite.errors import ShapeError

POINT = np.array([-1.2, 1.0, 0.5])


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def as_lists(tree):
    return trees.map_leaves(lambda each: each.tolist(), tree)


def test_gradient_and_hessian(run):
    assert_allclose(run(tl.grad(rosenbrock), POINT), rosen_der(POINT), rtol=1e-13)
    assert_allclose(run(tl.hessian(rosenbrock), POINT), rosen_hess(POINT), rtol=1e-13)


@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "SLSQP"])
def test_scipy_minimizes(method):
    result = minimize(tl.value_and_grad(rosenbrock), POINT, jac=True, method=method, tol=1e-10)
    assert_allclose(result.x, 1, atol=1e-4)


def test_any_order(run):
    f, found = (lambda x: x**5), []
    for _ in range(6):
        f = tl.grad(f)
        found.append(run(f, 2.0).item())
    assert found == [80, 160, 240, 240, 120, 0]


def test_levels_stay_apart(run):
    assert run(tl.grad(lambda x: x * tl.grad(lambda y: x + y)(x)), 3.0) == 1
    assert run(tl.grad(lambda x: x * tl.grad(lambda y: x * y)(x)), 3.0) == 6
    assert run(tl.grad(lambda x: x * tl.jvp(lambda y: x * y * y, (x,), (x,))[1]), 3.0) == 8 * 27


def test_python_numbers_are_float64_and_arrays_keep_their_dtype(run):
    for x, dtype in [(3, np.float64), (0.1, np.float64), (np.array(0.1, np.float32), np.float32)]:
        value, gradient = run(tl.value_and_grad(lambda x: x * x * tl.Tensor(1.0)), x)
        assert (value.dtype, gradient.dtype, gradient.item()) == (dtype, dtype, 2 * x)


def test_argnums_trees_and_aux(run):
    def f(weights, label, scale, *, offset=0):
        total = (weights["a"] * weights["b"][0]).sum() * scale + offset
        return total, {"twice": 2 * total}

    weights = {"a": np.array([1.0, 2.0]), "b": [3.0, np.ones(1)]}
    result = run(lambda w, s: tl.value_and_grad(f, (-1, 0), has_aux=True)(w, "text", s, offset=1), weights, 2.0)
    assert as_lists(result) == ((19, {"twice": 38}), (9, {"a": [6, 6], "b": [6, [0]]}))
    assert as_lists(tl.grad(f, 2, has_aux=True)(weights, None, 2.0)) == (9, {"twice": 36})


def test_results_are_arrays_that_the_caller_owns():
    x = np.ones(2)
    value, pullback = tl.vjp(np.exp, x)
    assert type(value) is np.ndarray
    value[:] = x[:] = 0
    assert_array_equal(pullback(np.ones(2))[0], np.exp([1, 1]))
    a, b = tl.grad(lambda a, b: (a + b).sum(), (0, 1))(x, x)
    a *= 2
    assert b.tolist() == [1, 1]


def test_tensors_give_tensors():
    gradient = tl.grad(np.sum)(tl.Tensor([1.0]))
    assert isinstance(gradient, tl.Tensor) and not gradient.requires_grad


@pytest.mark.parametrize(
    "derivative",
    [tl.grad, tl.jacobian, lambda f: lambda x: tl.jvp(f, (x,), (1.0,))[1], lambda f: lambda x: tl.vjp(f, x)[1](1.0)[0]],
    ids=["grad", "jacobian", "jvp", "vjp"],
)
def test_results_stay_differentiable_and_grad_is_left_alone(differentiate, derivative):
    def slope(w):
        result = derivative(lambda x: (w * x) ** 2)(5.0)
        return result if w.grad is None else np.nan * result

    assert differentiate(slope, 3) == (90, 60)
    assert differentiate(derivative(lambda x: x**3), 2) == (12, 12)


def test_aux_stays_differentiable(differentiate):
    assert differentiate(lambda w: tl.grad(lambda x: (x, w * x), has_aux=True)(5.0)[1], 3) == (15, 5)


def test_under_no_grad():
    w = tl.Tensor(3.0, requires_grad=True)
    with tl.no_grad():
        curvature = tl.hessian(lambda x: w * x**3)(2.0)
        assert not (2 * w).requires_grad
    assert type(curvature) is np.ndarray and curvature == 36


def test_an_earlier_freed_graph_is_a_constant():
    square = tl.Tensor(3.0, requires_grad=True) ** 2
    square.backward()
    assert tl.grad(lambda x: x * square)(1.0).item() == 9


def test_a_graph_freed_inside_is_an_error():
    def f(x):
        square = x * x
        square.backward()
        return square

    with pytest.raises(RuntimeError, match="retain_graph"):
        tl.grad(f)(1.0)


def test_constant_and_identity_functions():
    assert tl.grad(lambda x: 0)(np.ones(2)).tolist() == [0, 0]
    assert as_lists(tl.jvp(lambda x: (x, x, 1.0), (2.0,), (3.0,))[1]) == (3, 3, 0)
    assert as_lists(tl.vjp(lambda x: (x, x), 2.0)[1]((3, 4))) == (7,)


def test_dicts_are_matched_by_key():
    _, tangent = tl.jvp(lambda d: d["a"] - d["b"], ({"a": 1.0, "b": 1.0},), ({"b": 1.0, "a": 5.0},))
    assert tangent == 4


def test_jvp_past_a_branch_not_taken(run):
    def pushed(x):
        return tl.jvp(lambda x: np.where(x > 0, np.sqrt(x), 3 * x), (x,), (np.ones(2),))[1]

    assert_array_equal(run(pushed, np.array([-9.0, 4.0])), [3, 0.25])


def test_gradient_through_a_compiled_function():
    assert_allclose(tl.grad(tl.jit(rosenbrock))(POINT), rosen_der(POINT), rtol=1e-13)


@pytest.mark.parametrize("rows", [0, 1, 12], ids=["empty", "wide", "tall"])
def test_jacobian_of_trees(run, rows):
    matrix = np.arange(rows * 2.0).reshape(rows, 2)
    jacobian = tl.jacobian(lambda x, s: {"y": s * (matrix @ x), "s": s}, (0, 1))
    found = run(jacobian, np.array([1.0, -1.0]), 3.0)
    assert_array_equal(found["y"][0], 3 * matrix, strict=True)
    assert_array_equal(found["y"][1], -np.ones(rows), strict=True)
    assert as_lists(found["s"]) == ([0, 0], 1)


def test_hessian_of_trees_with_aux():
    blocks, aux = tl.hessian(lambda a, b: (a * a * b, "note"), (0, 1), has_aux=True)(2.0, 3.0)
    assert (as_lists(blocks), aux) == (((6, 4), (4, 0)), "note")


@pytest.mark.parametrize(
    ("squash", "loss", "target"),
    [(tl.softmax, losses.cross_entropy, 0), (tl.sigmoid, losses.binary_cross_entropy_with_logits, [1.0, 0.0])],
)
def test_probabilities_are_not_squashed_twice(squash, loss, target):
    probabilities = squash(tl.Tensor(np.array([2.0, -1.0])))
    value, _ = tl.value_and_grad(loss)(probabilities, target)
    assert_allclose(value.item(), loss(probabilities, target).item(), rtol=1e-12)


def test_against_pytorch(run):
    torch = pytest.importorskip("torch")
    x, v, u = np.random.default_rng(0).normal(size=(3, 2, 2))

    def f(x):
        return (x @ x.T).tanh().softmax(-1) * x.exp() / (1 + x * x)

    def ours(x, v, u):
        return tl.vjp(f, x)[1](u)[0], tl.jvp(f, (x,), (v,))[1], tl.jacobian(f)(x), tl.hessian(lambda x: f(x).sum())(x)

    functional, (tx, tv, tu) = torch.autograd.functional, map(torch.tensor, (x, v, u))
    theirs = [functional.vjp(f, tx, tu)[1], functional.jvp(f, tx, tv)[1], functional.jacobian(f, tx)]
    theirs.append(functional.hessian(lambda x: f(x).sum(), tx))
    for found, expected in zip(run(ours, x, v, u), theirs, strict=True):
        assert_allclose(found, expected.numpy(), rtol=1e-10, atol=1e-13, strict=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tl.grad(np.exp)(np.ones(2)), TypeError, r"scalar.*shape \(2,\).*jacobian"),
        (lambda: tl.grad(lambda x: (x, x))(1.0), TypeError, "tuple.*has_aux"),
        (lambda: tl.grad(np.exp, has_aux=True)(1.0), TypeError, "pair"),
        (lambda: tl.grad(np.sum)(np.arange(2)), TypeError, "argument holds int64"),
        (lambda: tl.grad(lambda x: x > 0)(1.0), TypeError, "result holds bool"),
        (lambda: tl.grad(lambda x: None)(1.0), TypeError, "NoneType"),
        (lambda: tl.grad(np.exp, 1)(1.0), TypeError, "argnums"),
        (lambda: tl.grad(np.add, (0, -2))(1.0, 2.0), ValueError, "twice"),
        (lambda: tl.grad(float)(1.0), TypeError, "would drop"),
        (lambda: tl.jvp(np.exp, np.ones(1), np.ones(1)), TypeError, "tuples"),
        (lambda: tl.jvp(np.exp, (np.ones(2),), (1.0,)), ShapeError, r"tangent.*\(\).*\(2,\)"),
        (lambda: tl.vjp(lambda x: (x, x), 1.0)[1](1.0), TypeError, "length 2"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def _nested(x):
    return np.sum((tl.grad(lambda y: np.sum(y * y * x))(np.ones(2)) - 1) ** 2)


def test_nested_transforms_of_arrays_give_arrays_that_scipy_takes(run):
    optimize = pytest.importorskip("scipy.optimize")
    value, gradient = run(tl.value_and_grad(_nested), np.ones(2))
    assert (type(gradient), float(value), gradient.tolist()) == (np.ndarray, 2, [4, 4])
    best = optimize.minimize(lambda x: run(tl.value_and_grad(_nested), x), np.ones(2), jac=True, method="L-BFGS-B")
    np.testing.assert_allclose(best.x, 0.5)


def test_a_weight_made_within_a_transform_still_gets_its_gradient():
    made = []

    def f(x):
        made.append(tl.Tensor(3.0, requires_grad=True))
        return made[0] ** 2 * x

    tl.grad(f)(5.0).backward()
    assert made[0].grad.item() == 6
