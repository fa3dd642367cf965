"""Fused primitives and fast paths must agree with their plain formulas everywhere."""

import numpy as np
import pytest

import tinygrad_lite as tl
from tinygrad_lite.ops import blas
from tinygrad_lite.ops.chain_rule import chain, chain_over
from tinygrad_lite.ops.lstm import lstm_step
from tinygrad_lite.ops.products import affine
from tinygrad_lite.ops.quiet import quietly
from tinygrad_lite.testing import gradcheck


@pytest.mark.parametrize("kept", [0, 1], ids=["hidden", "cell"])
def test_either_result_of_an_lstm_step_alone_is_right_to_third_order(kept):
    gradcheck(lambda x: lstm_step(x[:, :8], x[:, 8:])[kept], np.linspace(-1, 2, 20).reshape(2, 10), order=3)


def test_gelu_is_right_to_third_order():
    gradcheck(tl.gelu, np.linspace(-3, 3, 7), order=3)


def test_a_matrix_that_is_applied_to_one_row_twice_is_right_to_third_order():
    row = np.linspace(-1, 1, 3)[None]
    gradcheck(lambda matrix: np.tanh(row @ matrix) @ matrix, np.linspace(-1, 2, 9).reshape(3, 3), order=3)


@pytest.mark.parametrize("rows", [0, 1, 256, 257, 512, 70000])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_of_a_matrix_keeps_infinity_and_nan_to_their_own_lines(rows, axis):
    x = np.ones((rows, 3), np.float32)
    x[:1, 0], x[-1:, 1] = np.inf, np.nan
    for view in (x, x[::-1, ::-1], x.T):
        np.testing.assert_array_equal(tl.Tensor(view).sum(axis).numpy(), view.sum(axis), strict=True)


def test_a_layer_that_is_applied_to_one_row_twice_is_right_to_third_order():
    def twice(weight, bias):
        return affine(np.tanh(affine(np.linspace(-1, 1, 3)[None], weight, bias)), weight, bias[None])

    gradcheck(twice, np.linspace(-1, 2, 9).reshape(3, 3), np.linspace(0, 1, 3), order=3)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("count", [0, 3, 16, 20, 32])
@pytest.mark.parametrize("is_direct", [False, True])
def test_a_few_rows_times_a_large_matrix(order, count, is_direct, monkeypatch):
    monkeypatch.setattr(blas, "_has_small_matrix_kernels", lambda: is_direct)
    rows = np.array(np.arange(count * 400).reshape(count, 400) % 7, np.float32, order=order)
    matrix = np.arange(40000, dtype=np.float32).reshape(400, 100) % 11
    np.testing.assert_array_equal((tl.Tensor(rows) @ np.array(matrix, order=order)).numpy(), rows @ matrix)


@pytest.mark.parametrize("axis", [0, 1, 2, (0, 1), (1, 2), (0, 2), None])
@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("reduce", [np.sum, np.max])
def test_a_reduction_of_many_rows_keeps_infinity_and_nan_to_their_own_lines(reduce, axis, keepdims):
    x = np.arange(7 * 40 * 5, dtype=np.float32).reshape(7, 40, 5) * 5 % 13
    x[0, 1, 2], x[3, 4, 0], x[5, 6] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        ours, theirs = reduce(tl.Tensor(x), axis, keepdims=keepdims), reduce(x, axis, keepdims=keepdims)
    np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)


def test_a_large_maximum_sends_its_gradient_to_the_maxima_in_any_layout():
    x = np.asfortranarray(np.random.default_rng(0).normal(size=(40, 30, 4)))
    upstream = np.arange(1200.0).reshape(40, 30)
    gradient = tl.grad(lambda x: (x.max(-1) * upstream).sum())(x)
    np.testing.assert_array_equal(gradient, (x == x.max(-1, keepdims=True)) * upstream[..., None])


@pytest.mark.parametrize("rows", [[0, 1, 2], [2, 1, 0], [0, 0, 2], [0, 1, -1], [1, 2]])
def test_a_loop_over_rows_gives_each_its_own_gradient(rows):
    gradcheck(lambda x: sum((n + 1) * x[row] ** 2 for n, row in enumerate(rows)), np.eye(3, 2) + 1, order=2)


def test_dividing_a_gradient_is_multiplying_by_the_reciprocal_at_every_edge():
    edges = np.array([0.0, 0.5, -2.0, np.inf, -np.inf, np.nan])
    g, divisor = np.meshgrid(edges, edges)
    with np.errstate(all="ignore"):
        expected = chain(g, 1 / divisor)
        np.testing.assert_array_equal(chain_over(g, divisor), expected)
        np.testing.assert_array_equal(np.vectorize(chain_over)(g[1:, 1:], divisor[1:, 1:]), expected[1:, 1:])
    np.testing.assert_array_equal(tl.jit(chain_over)(g, divisor), expected)


@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=["values", "vectors", "both"])
def test_the_results_of_eigh_are_right_to_third_order(used):
    def cost(a):
        factors = np.linalg.eigh(a)
        return sum((factors[each] ** 4).sum() for each in used)

    gradcheck(cost, np.array([[2.0, 0.0, 0.0], [0.7, -1.0, 0.0], [0.3, 0.5, 4.0]]), order=3)


def test_quiet_arithmetic_leaves_the_error_state_as_it_was():
    with np.errstate(all="raise"):
        assert quietly(np.log)(0.0) == -np.inf
        with pytest.raises(TypeError):
            quietly(np.log)("text")
        assert set(np.geterr().values()) == {"raise"}


def test_a_deferred_weight_gradient_keeps_its_dtype():
    weight = tl.Tensor(np.ones((9, 9), np.float32), requires_grad=True)
    affine(tl.Tensor(np.ones((2, 9), np.float32)), weight, tl.Tensor(np.zeros(9))).sum().backward()
    np.testing.assert_array_equal(weight.grad.numpy(), np.full((9, 9), 2, np.float32), strict=True)


@pytest.mark.parametrize("cores", [[], [None], ["Haswell"], ["SkylakeX", None], ["SkylakeX"]])
def test_only_openblas_with_avx512_gets_blocks_of_rows(cores, monkeypatch):
    libraries = [{"user_api": "openmp"}, *[{"user_api": "blas", "architecture": core} for core in cores]]
    monkeypatch.setattr("threadpoolctl.threadpool_info", lambda: libraries)
    assert blas._has_small_matrix_kernels.__wrapped__() == (cores == ["SkylakeX"])
