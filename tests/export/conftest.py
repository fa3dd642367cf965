import numpy as np
import onnx
import pytest

import tinygrad_lite as tl
from tests.export.running import run
from tinygrad_lite import trees


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def check(path):
    """Exports a model, compares the file with it on `draw(size)` at other batch sizes, and returns the file."""

    def check(model, draw, example_size=4, sizes=(1, 5, 11)):
        tl.export_onnx(path, model, draw(example_size))
        onnx.checker.check_model(path, full_check=True)
        for size in sizes:
            x = draw(size)
            with tl.no_grad(), np.errstate(all="ignore"):
                outputs = model.eval()(*x) if isinstance(x, tuple) else model.eval()(x)
                expected = [np.asarray(each) for each in trees.flatten(outputs)[0] if each is not None]
            for actual, wanted in zip(run(path, *trees.flatten(x)[0]), expected, strict=True):
                np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-4, strict=True)
        return onnx.load(path)

    return check
