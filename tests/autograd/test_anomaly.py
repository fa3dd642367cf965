import numpy as np
import pytest

import tinygrad_lite as tl
from tinygrad_lite import losses


@pytest.mark.parametrize(("start", "flaw"), [(-1, "NaN"), (0, "infinity")])
def test_forward_names_the_first_op_and_its_line(run, start, flaw):
    def f(x):
        first = np.log(x)
        return np.sqrt(first - 1) * 2

    message = rf"log produced {flaw} in the forward pass, at .*test_anomaly.py, line \d+: first = np.log"
    with pytest.raises(FloatingPointError, match=message), tl.detect_anomaly():
        run(f, tl.Tensor([start, 9.0]))


def test_backward_names_the_op_and_its_line(differentiate):
    def f(x):
        root = np.sqrt(2 * x)
        return root + 1

    message = r"gradient of sqrt produced infinity in the backward pass, at .*: root = np.sqrt"
    with pytest.raises(FloatingPointError, match=message), tl.detect_anomaly():
        differentiate(f, [0, 1])
    with pytest.raises(FloatingPointError, match=message), tl.detect_anomaly():
        tl.grad(f)(0.0)


def test_backward_stops_before_any_gradient_is_stored():
    x = tl.Tensor(-1.0, requires_grad=True)
    with tl.detect_anomaly(), pytest.raises(FloatingPointError, match="log produced NaN"):
        np.log(x).backward()
    assert x.grad is None


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x + np.nan, "add was given NaN"),
        (lambda x: 1 / np.exp(1000 * x), "exp produced infinity"),
        (lambda x: np.where(x < 0, np.sqrt(x), 0), "sqrt produced NaN"),
        (lambda x: int(np.log(x).sum()), "log produced NaN"),
    ],
)
def test_anomalies_that_are_not_discarded(f, message):
    with pytest.raises(FloatingPointError, match=message), tl.detect_anomaly():
        f(tl.Tensor([-1.0, 1.0]))


@pytest.mark.parametrize(
    "f",
    [
        pytest.param(lambda x: np.where(x > 0, 2 * np.sqrt(x), x), id="where"),
        pytest.param(lambda x: tl.softmax(np.where(x > 0, np.log(x), -np.inf)), id="where with a mask"),
        pytest.param(lambda x: tl.softmax(x + np.array([0, -np.inf, 0])), id="softmax"),
        pytest.param(lambda x: tl.softmax(x - np.inf), id="softmax of nothing"),
        pytest.param(lambda x: tl.logsumexp(x - np.inf), id="logsumexp of nothing"),
        pytest.param(lambda x: tl.elu(1000 * x) + tl.sigmoid(1000 * x) + tl.softplus(1000 * x), id="activations"),
        pytest.param(lambda x: losses.binary_cross_entropy(tl.relu(x) / 4, 1.0), id="binary cross-entropy"),
        pytest.param(lambda x: losses.cross_entropy(x + np.array([0, -np.inf, 0]), 0), id="cross-entropy"),
        pytest.param(lambda x: np.linalg.norm(0 * x) + np.std(0 * x), id="norm and std"),
        pytest.param(tl.grad(lambda x: np.where(x > 0, np.sqrt(x), x).sum()), id="second derivative"),
    ],
)
def test_no_false_alarm(differentiate, f):
    expected = differentiate(f, [-9, 0, 4])[1]
    with tl.detect_anomaly():
        np.testing.assert_allclose(differentiate(f, [-9, 0, 4])[1], expected, rtol=1e-5)


def test_it_ends_with_its_block():
    with pytest.raises(FloatingPointError), tl.detect_anomaly():
        np.log(tl.Tensor(-1.0))
    assert np.isnan(np.log(tl.Tensor(-1.0)).item())
