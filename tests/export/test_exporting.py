"""What export leaves alone, and what it refuses."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tinygrad_lite as tl
from tests.export.drawing import Function, floats
from tinygrad_lite import nn

X = floats(3)(4)


def test_the_model_and_the_random_stream_are_unchanged(path):
    model = nn.Sequential(nn.Dense(3, 3), nn.BatchNorm(3), nn.Dropout(0.5))
    model[0].eval()
    state = model.state_dict()
    tl.seed(1)
    tl.export_onnx(path, model, X)
    drawn = tl.random.random(3).numpy()
    tl.seed(1)
    np.testing.assert_equal(drawn, tl.random.random(3).numpy())
    np.testing.assert_equal(model.state_dict(), state)
    assert [module.training for module in model.modules()] == [True, False, True, True]
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_same_model_gives_the_same_bytes(path):
    model, other = nn.LSTM(3, 2), path.parent / "new folder" / "other.onnx"
    tl.export_onnx(path, model, floats(5, 3)(1))
    tl.export_onnx(str(other), model, floats(5, 3)(6).tolist())
    assert path.read_bytes() == other.read_bytes()


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        tl.export_onnx(path, nn.Dense(3, 2), X)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"


@tl.custom_gradient
def exp(x):
    return 2 * x, lambda g: 2 * g


def counting(x):
    COUNT.assign(COUNT + 1)
    return x


COUNT = tl.Tensor(0)
REFUSED = {
    "exp.* cannot be exported": lambda x: exp(x),
    "ufunc nextafter cannot be exported": lambda x: np.nextafter(x, x),
    "random numbers": lambda x: x + tl.random.random(x.shape),
    "changes its state": counting,
    "A branch": lambda x: x if x.sum() > 0 else -x,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_a_file_cannot_repeat_is_refused_with_its_line(path, message):
    model = Function(REFUSED[message])
    with pytest.raises(tl.TraceError, match=rf"(?s){message}.*\n  at .*test_exporting.py"):
        tl.export_onnx(path, model, X)
    assert model.training and COUNT.item() == 0 and not path.exists()


def test_numpy_s_random_numbers_do_not_become_constants(path):
    generator = np.random.default_rng(0)
    with pytest.raises(tl.TraceError, match="generator"):
        tl.export_onnx(path, Function(lambda x: x + generator.normal(size=3)), X)


@pytest.mark.parametrize("example", [X[:0], 1.0, (), (X, X[:2])], ids=["empty", "scalar", "nothing", "unequal"])
def test_an_example_needs_rows(path, example):
    with pytest.raises(tl.ShapeError, match="batch as its first axis"):
        tl.export_onnx(path, nn.Dense(3, 2), example)


def test_other_mistakes(path):
    with pytest.raises(tl.ShapeError, match="needs 5 features"):
        tl.export_onnx(path, nn.Dense(5, 2), X)
    with pytest.raises(TypeError, match="path comes first"):
        tl.export_onnx(nn.Dense(3, 2), path, X)
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        tl.export_onnx(path, tl.jit(nn.Dense(3, 2)), X)
    with pytest.raises(tl.TraceError, match="returns no arrays"):
        tl.export_onnx(path, Function(lambda x: None), X)
    with pytest.raises(tl.TraceError, match="assign to its input"):
        tl.export_onnx(path, Function(lambda x: x.assign(2 * x)), tl.Tensor(X))


def test_weights_beyond_the_format_s_limit(path, monkeypatch):
    monkeypatch.setattr(onnx.checker, "MAXIMUM_PROTOBUF", 10)
    with pytest.raises(ValueError, match="holds 2 GB"):
        tl.export_onnx(path, nn.Dense(3, 2), X)


def test_a_missing_extra_gives_the_install_command(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"pip install .*\[onnx\]"):
        tl.export_onnx(path, nn.Dense(3, 2), X)


def test_importing_the_library_loads_neither_onnx_nor_llvmlite():
    script = "import sys, tinygrad_lite; print({'onnx', 'llvmlite'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
