"""Inference on prepacked weights, and Winograd's convolution."""

import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_lite as tl
from tests.compiler import stress
from tinygrad_lite import nn
from tinygrad_lite.compiler.ir.tiled import Tiled
from tinygrad_lite.compiler.runtime import prepacked


def whole_numbers(shape, seed=0):
    """Sums of their products are exact, whatever the algorithm."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def with_whole_numbers(model):
    for number, parameter in enumerate(model.parameters()):
        parameter.assign(whole_numbers(parameter.shape, number))
    return model


@pytest.fixture
def copies(monkeypatch):
    """The prepacked weights that are alive."""
    monkeypatch.setattr(prepacked, "_living", type(prepacked._living)())
    return lambda: [each.array for (_, packing), each in prepacked._living.items() if packing.steps]


def test_any_view_of_weights_gives_the_exact_product(monkeypatch):
    stress.treat_as_large(monkeypatch)

    @settings(max_examples=settings().max_examples // 4)
    @given(st.integers(1, 14), st.integers(2, 20), st.integers(2, 90), st.sampled_from("CF"))
    def check(rows, inner, columns, order):
        weight = nn.Parameter(np.asarray(whole_numbers((2, inner, columns)), order=order))

        def products(x):
            return tl.relu(x @ weight + 1), x[:, 1:] @ weight[1, :0:-1, ::2], weight.mT @ x.T

        x = whole_numbers((rows, inner), 1)
        for found, expected in zip(tl.jit(products)(x), products(x), strict=True):
            np.testing.assert_array_equal(found.numpy(), expected.numpy())

    check()


def test_convolutions_are_exact_at_any_size(monkeypatch):
    stress.treat_as_large(monkeypatch)
    sides, channels, one_or_two = st.integers(3, 9), st.integers(1, 20), st.integers(1, 2)

    @settings(max_examples=settings().max_examples // 4)
    @given(st.tuples(one_or_two, channels, sides, sides), channels, one_or_two, st.integers(0, 2))
    def check(shape, outputs, groups, padding):
        width = groups * outputs
        first = nn.Conv2d(groups * shape[1], width, 3, padding=padding, groups=groups)
        last = nn.ConvTranspose2d(width, 5, 3) if padding else nn.Conv2d(width, 5, 2, stride=2, padding=1)
        model = with_whole_numbers(nn.Sequential(first, tl.relu, last))
        x = whole_numbers((shape[0], groups * shape[1], *shape[2:]))
        np.testing.assert_array_equal(tl.jit(model)(x).numpy(), model(x).numpy())

    check()


def test_winograd_rounds_no_worse_and_keeps_a_nan_to_its_windows(compiled_steps):
    layer, x = nn.Conv2d(32, 32, 3, padding=1), np.random.default_rng(0).random((1, 32, 9, 10), np.float32)
    x[0, 5, 4, 3] = np.nan
    compiled, eager = tl.jit(layer)(x).numpy(), layer(x).numpy()
    assert [step.kernel.reduced for step in compiled_steps() if isinstance(step, Tiled)].count((32,)) == 1
    exact = layer.astype(np.float64)(x).numpy()
    np.testing.assert_array_equal(np.isnan(compiled), np.isnan(exact))
    assert np.nanstd(compiled - exact) < 2 * np.nanstd(eager - exact)


def test_batch_norm_is_in_the_epilogue_of_its_convolution(compiled_steps):
    model = nn.Sequential(nn.Conv2d(32, 32, 1, bias=False), nn.BatchNorm(32), tl.relu).eval()
    tl.jit(model)(whole_numbers((1, 32, 4, 4)))
    kernels = [step.kernel for step in compiled_steps() if isinstance(step, Tiled)]
    assert [kernel.reduction for kernel in kernels if "subtract" in str(kernel)] == ["dot"]


def test_prepacked_weights_follow_every_kind_of_change(copies):
    layer, x = nn.Dense(96, 128, bias=False), whole_numbers((4, 96))
    expected = whole_numbers((128, 96))  # Reading the weights would end the writes in place.
    compiled = tl.jit(layer)

    def add_one():
        layer.weight.assign(layer.weight.detach() + 1)

    in_place = tl.jit(add_one)
    layer.weight.assign(expected)
    for changes in [[], [in_place], [in_place], [in_place, in_place], [], [add_one], [in_place]]:
        for change in changes:
            change()
        expected += len(changes)
        np.testing.assert_array_equal(compiled(x).numpy(), x @ expected.T)
        assert len(copies()) == 1


def test_versions_share_one_copy_which_goes_with_the_last_of_them(copies):
    layer = nn.Dense(96, 128)
    compiled = tl.jit(layer)
    compiled(whole_numbers((4, 96)))
    (first,) = copies()
    compiled(whole_numbers((5, 96)))
    layer.bias.assign(layer.bias + 1)
    compiled(whole_numbers((4, 96)))
    assert [each is first for each in copies()] == [True]
    assert "packed_slot" in compiled.stages(whole_numbers((4, 96)))["prepack"]
    assert "dot over [96]" in compiled.plan(whole_numbers((4, 96)))
    compiled.forget()
    gc.collect()
    assert not copies()


def test_weights_that_are_being_trained_are_not_prepacked(copies):
    layer = nn.Dense(96, 128)
    differentiate = tl.jit(lambda x: (layer(x) ** 2).sum().backward())
    differentiate(whole_numbers((4, 96)))
    assert not copies()


def test_the_tiles_on_one_panel_prefetch_all_of_the_next(compiled_steps):
    layer, x = with_whole_numbers(nn.Dense(300, 256)), whole_numbers((25, 300))
    np.testing.assert_array_equal(tl.predict(layer, x, compile=True), layer(x).numpy())
    (matmul,) = [step for step in compiled_steps() if isinstance(step, Tiled) and step.lookahead]
    _, panel, (*_, by_row, _, by_step) = matmul.lookahead
    fetched = np.add.outer(by_row * np.arange(0, 25, matmul.rows), by_step * np.arange(300))
    assert panel == 300 * matmul.columns
    assert np.diff(np.unique([*fetched.flat, panel])).max() <= matmul.columns
