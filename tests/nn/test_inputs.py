"""Every way to run a model gives it its inputs in the same dtypes."""

from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_lite as tl
from tests.export.drawing import Function
from tests.export.running import run
from tinygrad_lite import nn

PIXELS = np.array([[0, 64], [128, 255]], np.uint8)
CENTERED = [[-1, -0.5], [0, 127 / 128]]
Pair = namedtuple("Pair", "first second")


def centered(z):
    return (z - 128) / 128


@pytest.fixture(params=["array", "Tensor", "jit", "predict", "ONNX"])
def call(request, tmp_path):
    def exported(model, x):
        tl.export_onnx(tmp_path / "model.onnx", model, x)
        return run(tmp_path / "model.onnx", x)[0]

    return {
        "array": lambda model, x: model(x),
        "Tensor": lambda model, x: model(tl.Tensor(x)),
        "jit": lambda model, x: tl.jit(model)(x),
        "predict": tl.predict,
        "ONNX": exported,
    }[request.param]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
def test_unsigned_pixels_do_not_wrap_around(call, dtype):
    assert_array_equal(call(nn.Sequential(centered), PIXELS.astype(dtype)), CENTERED)


@pytest.mark.parametrize(
    ("dtype", "value"), [(np.uint8, 255), (np.int8, -128), (np.int16, 30_000), (np.int32, 50_000), (np.float16, 256)]
)
def test_powers_do_not_overflow(call, dtype, value):
    assert_array_equal(call(Function(lambda z: z * z * z * z), np.full((1, 1), value, dtype)), [[value**4]])


def test_an_embedding_takes_narrow_integers(call):
    embedding = nn.Embedding(256, 3).freeze()
    assert_allclose(call(embedding, PIXELS), embedding.weight.numpy()[PIXELS])


@pytest.mark.parametrize("wrapper", [lambda model: model, tl.jit], ids=["eager", "compiled"])
def test_inputs_are_promoted_in_any_position(wrapper):
    model = Function(lambda x, parts, key: [centered(z) for z in (x, parts["pair"].second, parts["tuple"][0], key)])
    parts = {"pair": Pair(None, PIXELS), "tuple": (PIXELS,)}
    assert_array_equal(wrapper(model)(PIXELS, parts, key=PIXELS), [CENTERED] * 4)


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame])
def test_frames_are_promoted(kind):
    assert_array_equal(nn.Sequential(centered)(kind(PIXELS)), CENTERED)


def test_other_inputs_are_passed_unchanged():
    cache = {"keys": np.ones(2), "steps": [PIXELS]}
    for value in (PIXELS > 0, np.arange(3), cache, pd.DataFrame(CENTERED), "text", 3):
        assert Function(lambda x: x)(value) is value


def test_integers_beyond_int64_are_refused():
    with pytest.raises(tl.RangeError, match=rf"cannot hold {2**63}.*astype"):
        nn.Sequential(centered)(np.array([1, 2**63], np.uint64))
