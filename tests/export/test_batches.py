"""Whatever depends on the batch size is recovered, or else refused."""

import numpy as np
import pytest

import tinygrad_lite as tl
from tests.export.drawing import Function, floats, operators, tensors
from tests.export.running import onnxruntime, run
from tinygrad_lite import nn
from tinygrad_lite.export import dynamic_batch

GENERAL = {
    "mean": lambda x: x - x.mean(axis=0),
    "mean of all": lambda x: x.mean(),
    "mean of pairs": lambda x: (x @ x.T).mean(),
    "standard deviation": lambda x: x.std(axis=0),
    "reciprocal": lambda x: x.sum(axis=0) * (1 / len(x)),
    "roots": lambda x: (x / len(x) ** 0.5, x * (len(x) + 1) ** -0.5),
    "zeros": lambda x: np.concatenate([x, np.zeros((len(x), 2), np.float32), np.ones_like(x)], 1),
    "repeated row": lambda x: x + np.tile(np.arange(3), (len(x), 1)),
    "filled with the size": lambda x: np.full((len(x), len(x)), len(x)),
    "row numbers": lambda x: x * np.arange(1, len(x) + 1)[:, None],
    "two axes": lambda x: (x[:, None] - x).reshape(len(x) ** 2, 1, 3) + np.zeros((2 * len(x), 1))[:1],
    "first row replaced": lambda x: np.concatenate([np.ones((1, 3), np.float32), x[1:]]),
    "halves": lambda x: np.split(np.concatenate([x, -x]), 2)[1],
    "softmax over the batch": lambda x: tl.softmax(x, axis=0),
    "triplets": lambda x: (x[:, None, None, 0] * x[:, None, 1] * x[:, 2]).max(axis=(1, 2)),
    "einsum": lambda x: np.einsum("bi,bj->bij", x, x),
    "jit": tl.jit(lambda x: x * len(x)),
}
VARYING = {
    "branch on one row": lambda x: x if len(x) == 1 else x - x.mean(axis=0),
    "branch on many rows": lambda x: x * (2 if len(x) > 1000 else 3),
    "branch on one size": lambda x: x * (2 if len(x) == 64 else 3),
    "branch on a setting": lambda x, size=500: x * (2 if len(x) == size else 3),
    "branch on a range": lambda x: x * (2 if 64 < len(x) < 70 else 3),
    "capped size": lambda x: x / min(len(x), 2000),
    "branch on millions of rows": lambda x: x * (2 if len(x) > 10_000_000 else 3),
    "mean of the first rows": lambda x: x - x[:5000].mean(),
    "large chunks": lambda x: np.concatenate([x[start : start + 2000] for start in range(0, len(x), 2000)]),
    "parity": lambda x: x + len(x) % 2,
    "loop over rows": lambda x: np.stack([row * 2 for row in x]),
    "scan over rows": lambda x: tl.scan(lambda total, row: (total + row, None), x[0], x)[0],
    "chunks": lambda x: np.concatenate([x[start : start + 256] for start in range(0, len(x), 256)]),
    "squeeze": lambda x: x[:, :1].squeeze(),
    "identity matrix": lambda x: np.eye(len(x)) @ x,
    "logarithm": lambda x: x * np.log(len(x)),
    "fixed size": lambda x: x.reshape(4, 3),
    "outputs": lambda x: {f"of {len(x)}": x},
    "dtype": lambda x: x.astype(np.float64 if len(x) > 8 else np.float32),
}


@pytest.mark.parametrize("name", GENERAL)
def test_the_batch_size_is_recovered(check, name):
    check(Function(GENERAL[name]), tensors(3), example_size=1, sizes=(1, 4, 50))


def test_formulas_hold_far_beyond_the_traced_sizes(check):
    check(Function(lambda x: (x + 3).max() * (1 / len(x)) * (len(x) / 7)), tensors(1), sizes=[1_000_000])


def test_the_file_refuses_more_rows_than_were_traced(path):
    model = Function(lambda x: (x / min(len(x), 2**25), x.max()))
    tl.export_onnx(path, model, np.ones(2, np.uint8))
    assert run(path, np.ones(2**24, np.uint8))[0].sum() == 1
    with pytest.raises(Exception, match="at most 16777216 rows" if onnxruntime else "reshape"):
        run(path, np.ones(2**24 + 1, np.uint8))


def test_a_constant_that_grows_lowers_the_limit_and_a_large_example_raises_it(path, monkeypatch):
    monkeypatch.setattr(dynamic_batch, "_CONSTANT_BYTES", 2**15)
    model, x = Function(lambda x: x + np.arange(len(x))), np.ones(5000, np.int64)
    tl.export_onnx(path, model, x[:1])
    np.testing.assert_array_equal(run(path, x[:4096])[0], model(x[:4096]))
    with pytest.raises(Exception, match="reshape"):
        run(path, x)
    tl.export_onnx(path, model, x)
    np.testing.assert_array_equal(run(path, x)[0], model(x))


def test_a_long_sum_keeps_its_digits(path):
    x = np.full((1_000_000, 2), 0.1, np.float32)
    tl.export_onnx(path, Function(lambda x: (x.mean(), x.mean(axis=0))), tl.Tensor(x[:2]))
    np.testing.assert_allclose(np.hstack(run(path, x)), 0.1, rtol=1e-6)


def test_a_long_matmul_over_the_batch(check):
    check(Function(lambda x: x.T @ x / len(x)), tensors(2), example_size=5000, sizes=(1, 9000))


@pytest.mark.parametrize("name", VARYING)
def test_a_model_that_varies_with_the_batch_is_refused(path, name):
    with pytest.raises(tl.TraceError, match="not the same graph at every batch size"):
        tl.export_onnx(path, Function(VARYING[name]), floats(3)(4))
    assert not path.exists()


def test_the_error_names_the_sizes_and_the_line(path):
    with pytest.raises(tl.TraceError, match=r"batches of 1 and 1031.*\n.*branch on one row"):
        tl.export_onnx(path, Function(VARYING["branch on one row"]), floats(3)(4))


def decaying(x):
    return tl.scan(lambda total, row: (0.5 * total + row / len(x), total), x[:, 0], x.swapaxes(0, 1), reverse=True)


def nested(x):
    def step(total, rows):
        return tl.scan(lambda part, row: (np.tanh(part + row), None), total, rows)[0], total

    return tl.scan(step, x[:, 0, 0], x.T)


LOOPS = {
    "reversed": decaying,
    "from a number": lambda x: tl.scan(lambda total, row: (total + row, total + row), 0.0, x.T),
    "without rows": lambda x: tl.scan(lambda y, _: (np.tanh(y), y.mean()), x, length=7),
    "without a carry": lambda x: tl.scan(lambda _, row: (None, (row, row.max(), x)), None, x.T),
    "swapping": lambda x: tl.scan(lambda pair, _: ((pair[1], pair[0], -x), None), (x, 2 * x, x), length=5),
    "sorting": lambda x: tl.scan(lambda y, _: (np.sort(-y) + 1, None), x, length=3),
    "nested": nested,
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_scan_stays_a_loop(check, name):
    assert operators(check(Function(LOOPS[name]), tensors(4, 5)).graph).count("Scan") == 1


def test_a_gradient_through_a_loop(check):
    layer = nn.GRU(5, 2)
    assert "Scan" in operators(check(Function(tl.grad(lambda x: layer(x)[0].sum())), tensors(4, 5)).graph)
