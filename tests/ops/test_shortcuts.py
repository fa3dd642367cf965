"""Primitives that take a shorter way than their formulas must still agree with them everywhere."""

import numpy as np
import pytest

import tinygrad_lite as tl
from tinygrad_lite.ops.gates import lstm_step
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
