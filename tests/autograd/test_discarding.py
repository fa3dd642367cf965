"""NaN and infinity have no effect where they are discarded or hidden."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_lite as tl
from tinygrad_lite import nn

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # NumPy's own, from the forward pass.
KEEP = np.array([[True, True, True, True], [True, True, False, False]])
CLEAN = np.random.default_rng(0).normal(size=(2, 4, 4)).astype(np.float32)
FLAWED = np.where(KEEP[..., None], CLEAN, np.float32([[1], [1], [np.nan], [np.inf]]))
BIAS = np.where(KEEP, 0, -np.inf)


def kept(y):
    return np.where(KEEP[..., None], y, 0)


def recurrence(dense, x):
    def step(state, row):
        return np.where(row[1], np.tanh(dense(row[0] + state)), state), None

    return tl.scan(step, np.zeros((2, 4), np.float32), (x.swapaxes(0, 1), KEEP.T[..., None]))[0]


def dense():
    return nn.Dense(4, 4)


def heads():
    return nn.MultiheadAttention(4, 2)


USES = {
    "matmul": (dense, lambda m, x: kept(x @ m.weight)),
    "right factor": (dense, lambda m, x: kept((m.weight @ x.mT).mT)),
    "einsum": (dense, lambda m, x: np.einsum("bti,oi->bto", x, m.weight)[KEEP]),
    "layers": (lambda: nn.Sequential(dense(), nn.LayerNorm(4), tl.gelu, dense(), tl.softmax), lambda m, x: kept(m(x))),
    "masked sum": (dense, lambda m, x: np.sum(m(x), 1, where=KEEP[..., None])),
    "convolution": (lambda: nn.Conv1d(4, 2, 2), lambda m, x: np.where(KEEP[:, None, 1:], m(x.mT), 0)),
    "solve": (dense, lambda m, x: np.where(KEEP[:, 3:, None], np.linalg.solve(x + m.weight, m.weight), 0)),
    "LSTM": (lambda: nn.LSTM(4, 3), lambda m, x: m(x)[0][np.arange(2), KEEP.sum(1) - 1]),
    "masked steps": (dense, recurrence),
    "attention": (dense, lambda m, x: nn.attention(m(CLEAN), x, x, KEEP[:, None])),
    "float mask": (dense, lambda m, x: nn.attention(m(CLEAN), x, x, BIAS[:, None])),
    "hidden queries": (dense, lambda m, x: nn.attention(x, m(CLEAN), CLEAN, KEEP[..., None])),
    "causal": (dense, lambda m, x: kept(nn.attention(m(x), m(x), x, causal=True))),
    "later keys": (heads, lambda m, x: m(CLEAN[:, :2], x, x, is_causal=True)[0]),
    "hidden keys": (heads, lambda m, x: m(CLEAN, x, x, attn_mask=np.tile(~KEEP[1], (4, 1)))[0]),
    "padded keys": (heads, lambda m, x: m(x, x, x, ~KEEP)[0] * KEEP[..., None]),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0), lambda m, x: m(x, None, ~KEEP) * KEEP[..., None]),
}


@pytest.mark.parametrize("name", USES)
def test_values_and_gradients_are_those_of_clean_data(name, run):
    model, use = USES[name][0](), USES[name][1]

    def results(x):
        y = use(model, x)
        np.sin(y).sum().backward()
        return y

    def outcome(call, data):
        x = tl.Tensor(data, requires_grad=True)
        model.zero_grad()
        y = call(results, x)
        return [each.numpy() for each in (y, x.grad, *[p.grad for p in model.parameters()]) if each is not None]

    for actual, expected in zip(outcome(run, FLAWED), outcome(lambda f, x: f(x), CLEAN), strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=False)


def test_a_nan_that_is_not_discarded_still_shows(run):
    weights = run(
        tl.grad(lambda w, x: np.where([[True], [True], [True], [False]], x @ w, 0).sum()), CLEAN[0], FLAWED[1]
    )
    assert np.isnan(weights).all()
    outputs = run(lambda v: nn.attention(CLEAN, CLEAN, v, causal=True), FLAWED)
    assert np.array_equal(np.isnan(outputs.numpy()).any(-1), ~KEEP)


def test_forward_mode_and_second_derivatives_pass_discarded_rows_by(run):
    def derivatives(x):
        def f(w):
            return np.sin(kept(x @ w)).sum()

        return tl.jvp(f, (CLEAN[0],), (CLEAN[1],))[1], tl.jvp(tl.grad(f), (CLEAN[0],), (CLEAN[1],))[1]

    for actual, expected in zip(run(derivatives, FLAWED), derivatives(CLEAN), strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=False)
