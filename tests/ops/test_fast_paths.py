"""Fused primitives and fast paths must agree with their plain formulas everywhere."""

import os
import platform
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import tinygrad_lite as tl
from tinygrad_lite import nn
from tinygrad_lite.autograd.tensor import as_tensor
from tinygrad_lite.ops import blas, temporaries
from tinygrad_lite.ops.chain_rule import chain, chain_over
from tinygrad_lite.ops.labels import take_labeled
from tinygrad_lite.ops.lstm import lstm_scan, lstm_step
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


@pytest.mark.parametrize("reverse", [False, True])
def test_an_lstm_over_a_whole_sequence_is_its_steps_to_second_order(reverse):
    shapes = (3, 2, 8), (2, 2), (2, 2), (8, 2)
    operands = [np.random.default_rng(0).normal(size=shape) for shape in shapes]

    def by_steps(inputs, hidden, cell, weight, reverse):
        def step(state, x):
            state = lstm_step(state[0] @ weight.T + x, state[1])
            return state, state[0]

        return tl.scan(step, (hidden, cell), inputs, reverse=reverse)

    def joined(scan, *operands):
        state, outputs = scan(*map(as_tensor, operands), reverse)
        return np.concatenate([np.stack(state), outputs])

    np.testing.assert_allclose(joined(lstm_scan, *operands).numpy(), joined(by_steps, *operands).numpy())
    gradcheck(partial(joined, lstm_scan), *operands, order=2)


def test_a_discarded_sequence_of_nan_stays_out_of_the_gradients_of_an_lstm():
    layer, x = nn.LSTM(2, 3), np.ones((2, 4, 2), np.float32)
    layer(x[:1])[0].sum().backward()
    expected = [each.grad.numpy() for each in layer.parameters()]
    layer.zero_grad()
    x[1] = np.nan
    np.where([[[True]], [[False]]], layer(x)[0], 0).sum().backward()
    for parameter, gradient in zip(layer.parameters(), expected, strict=True):
        np.testing.assert_allclose(parameter.grad.numpy(), gradient, atol=1e-6)


@pytest.mark.parametrize("wrap", [lambda f: f, tl.jit], ids=["eager", "compiled"])
def test_a_label_takes_its_element_and_minus_one_takes_none(wrap):
    x, labels = np.array([[[1.0, -np.inf, 3.0], [4.0, 5.0, np.nan]]]), np.array([[2, -1]], np.int32)
    np.testing.assert_array_equal(wrap(take_labeled)(x, labels), [[3, 0]])
    gradient = wrap(tl.grad(lambda x: (take_labeled(x, labels) * np.array([2.0, 7.0])).sum()))(x)
    np.testing.assert_array_equal(gradient, [[[0, 0, 2], [0, 0, 0]]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", "CF")
def test_blocks_change_no_bit(dtype, order, monkeypatch):
    def results():
        tl.seed(0)
        x = tl.Tensor(np.array(tl.random.standard_normal((5, 7), dtype).numpy(), order=order), requires_grad=True)
        (tl.gelu(x) * tl.erf(x)).sum().backward()
        return np.stack([x.numpy(), x.grad.numpy()])

    expected = results()
    monkeypatch.setattr(temporaries, "_SMALLEST_BLOCKED", 1)
    monkeypatch.setattr(temporaries, "_BLOCK", 8)
    np.testing.assert_array_equal(results(), expected, strict=True)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It tunes glibc's allocator.")
@pytest.mark.parametrize("is_set_by_user", [False, True])
def test_freed_memory_is_used_again_unless_the_user_says_otherwise(is_set_by_user):
    script = """
import resource, numpy as np, tinygrad_lite.ops
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [np.ones(100_000) for _ in range(20)]
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    environment = os.environ | ({"MALLOC_TRIM_THRESHOLD_": "0"} if is_set_by_user else {})
    faults = int(subprocess.check_output([sys.executable, "-c", script], env=environment))
    assert (faults > 10) == is_set_by_user
