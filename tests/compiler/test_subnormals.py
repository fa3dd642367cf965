import numpy as np
import pytest

import tinygrad_lite as tl
from tinygrad_lite import losses, nn, optim

X = np.array([0, 1e-40, 1e-21, 1e-3, 1], np.float32)
MAGNIFYING = {
    "epsilon": lambda x, eps: x / (x + 1e-38),
    "epsilon as an argument": lambda x, eps: x / (x + eps),
    "logarithm": lambda x, eps: np.log(x * x + 1e-44),
    "underflowing exponential": lambda x, eps: np.log(np.exp(x - 90)),
    "ratio": lambda x, eps: np.exp(x - 89) / np.exp(x - 90),
    "norm": lambda x, eps: x / np.linalg.norm(x[:3] * 50),
    "matmul": lambda x, eps: np.log(np.exp(x - 45)[:, None] @ np.exp(x - 45)[None]).sum(axis=0),
    "long sum": lambda x, eps: x + np.log((x[:, None] * np.full(20_000, 1e-40, np.float32)).sum()),
    "scan": lambda x, eps: np.log(tl.scan(lambda c, _: (c * 0.01, None), x + 1, length=20)[0]),
}


@pytest.mark.parametrize("function", MAGNIFYING.values(), ids=MAGNIFYING)
def test_a_subnormal_that_is_magnified_is_kept_even_in_a_step_that_updates_state(function):
    state = tl.Tensor(np.ones_like(X))
    step = tl.jit(lambda x, eps: state.assign(state * function(x, eps)))
    step(X, 1e-38)
    np.testing.assert_allclose(state.numpy(), np.asarray(function(X, 1e-38)), rtol=1e-4, equal_nan=False)


def test_a_pure_function_returns_subnormals():
    np.testing.assert_array_equal(tl.jit(lambda x: x * 1e-20 + x * x)(X), X * 1e-20 + X * X)


def test_the_gradient_through_a_subnormal_epsilon_is_the_eager_one():
    gradient = tl.grad(lambda x: (x / (x + 1e-38)).sum())
    np.testing.assert_allclose(tl.jit(gradient)(X[:2]), gradient(X[:2]), rtol=1e-6, equal_nan=False)


def test_the_moments_of_a_dead_unit_decay_to_zero():
    weight = nn.Parameter(np.ones(3, np.float32))
    optimizer = optim.Adam([weight])

    @tl.jit
    def step(x):
        optimizer.zero_grad()
        (weight * x).sum().backward()
        optimizer.step()

    for number in range(1000):
        step(np.float32(number == 0))
    assert not optimizer.state_dict()["0.mean"].any()  # With gradual underflow they would stay subnormal for ever.


MODELS = {
    "convolutional": lambda: nn.Sequential(nn.Conv1d(4, 4, 1), tl.silu, nn.BatchNorm1d(4), nn.MaxPool1d(2)),
    "recurrent": lambda: nn.Sequential(nn.LSTM(8, 4), lambda result: result[0]),
    "transformer": lambda: nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8, 0.1, "gelu"), nn.Dense(8, 4)),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_ordinary_training_flushes_everywhere(make):
    model = make()
    optimizer = optim.AdamW(model.parameters(), clip_norm=1)

    def step(x, y):
        optimizer.zero_grad()
        (loss := losses.cross_entropy(model(x).reshape(-1, 4), y)).backward()
        optimizer.step()
        return loss

    assert "subnormals" not in tl.jit(step).plan(np.ones((2, 4, 8), np.float32), np.zeros(8, int))
