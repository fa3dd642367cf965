"""`fit` on a large table, of which each step uses a few rows."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_equal

import tinygrad_lite as tl
from tinygrad_lite import nn, optim
from tinygrad_lite.errors import CheckpointError, DivergenceError

ROWS = 40_000
WORDS = np.random.default_rng(0).integers(ROWS, size=(4, 64))
TARGETS = np.ones((64, 1), np.float32)
each_way = pytest.mark.parametrize("compile", [False, True])


def set_up(kind=optim.Adam):
    tl.seed(0)
    model = nn.Sequential(nn.Embedding(ROWS, 16, sparse=kind is optim.Adam), nn.Dense(16, 1))
    return model, kind(model.parameters())


def fit(model, optimizer, words, targets=TARGETS, **options):
    return tl.fit(model, words, targets, loss="mse", optimizer=optimizer, verbose=False, **options)


def state_of(model, optimizer):
    return model.state_dict(), optimizer.state_dict()


@each_way
@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam])
def test_a_further_fit_allocates_nothing_like_the_table(compile, kind):
    model, optimizer = set_up(kind)

    def train_and_use():
        fit(model, optimizer, WORDS[0], epochs=2, validation_data=(WORDS[1], TARGETS), compile=compile)
        tl.predict(model, WORDS[2])

    train_and_use()
    model.state_dict()
    tracemalloc.start()
    train_and_use()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ROWS * 16  # The size of a boolean for each element.


def step_outside_fit(model, optimizer):
    model(WORDS[2]).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def train_with_another_optimizer(model, optimizer):
    fit(model, optim.SGD(model.parameters()), WORDS[2], epochs=2, compile=False)


def scale_in_place(model, optimizer):
    tl.jit(lambda: model[0].weight.assign(model[0].weight * 0.5).shape)()


@each_way
@pytest.mark.parametrize("meanwhile", [step_outside_fit, train_with_another_optimizer, scale_in_place])
def test_divergence_restores_every_row(compile, meanwhile):
    model, optimizer = set_up()
    fit(model, optimizer, WORDS[0], epochs=2, compile=compile)
    meanwhile(model, optimizer)
    fit(model, optimizer, WORDS[1], compile=compile)
    meanwhile(model, optimizer)
    before = state_of(model, optimizer)
    with pytest.raises(DivergenceError):
        fit(model, optimizer, WORDS[3], TARGETS * 3e38, compile=compile)
    assert_equal(state_of(model, optimizer), before)


@each_way
def test_a_row_that_overflows_in_the_last_step_is_noticed(compile):
    model, _ = set_up(optim.SGD)
    optimizer = optim.SGD(model[0].parameters())
    fit(model, optimizer, WORDS[0], epochs=2, batch_size=64, compile=compile)
    optimizer.lr = 1e38
    with pytest.raises(DivergenceError, match="a weight"):
        fit(model, optimizer, WORDS[1], TARGETS * 1e9, batch_size=64, compile=compile)


def test_a_resumed_run_ends_with_the_same_bits(tmp_path):
    whole, first, second = set_up(), set_up(), set_up()
    for run, epochs, path in (whole, 3, None), (first, 1, tmp_path / "run"), (second, 3, tmp_path / "run"):
        tl.seed(0)
        fit(*run, WORDS[0], epochs=epochs, checkpoint=path, resume=run is second or None, compile=True)
    assert_equal(state_of(*second), state_of(*whole))


def test_a_sparse_run_does_not_resume_as_a_dense_one(tmp_path):
    fit(*set_up(), WORDS[0], checkpoint=tmp_path / "run", compile=False)
    model, optimizer = set_up()
    model[0].sparse = False
    with pytest.raises(CheckpointError, match="sparse"):
        fit(model, optimizer, WORDS[0], epochs=2, checkpoint=tmp_path / "run", resume=True, compile=False)


def test_a_frozen_table_is_left_alone():
    model, optimizer = set_up()
    fit(model, optimizer, WORDS[0], compile=False)
    before = model[0].freeze().weight.numpy()
    fit(model, optimizer, WORDS[0], compile=True)
    assert_equal(model[0].weight.numpy(), before)
