"""Batches run eagerly until compiling pays, and the choice never depends on time."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_lite as tl
from tinygrad_lite import nn, optim
from tinygrad_lite.jit.repeated import Repeated
from tinygrad_lite.training import tiering
from tinygrad_lite.training.runner import Runner

RNG = np.random.default_rng(0)
BATCHES = [
    (RNG.normal(size=(6, length, 5)).astype(np.float32), RNG.normal(size=(6, 2)).astype(np.float32))
    for length in (9, 30, 14, 21, 5, 17, 26, 11)
]


def make_model():
    tl.seed(0)
    return nn.Sequential(nn.Dense(5, 16, "tanh"), nn.Dropout(0.1), lambda x: x.mean(axis=1), nn.Dense(16, 2))


@pytest.fixture
def is_native(monkeypatch):
    """A list with a boolean for each run of a step. Compiling is taken to be cheap, so that it pays in a short test."""
    monkeypatch.setattr(tiering, "_COMPILER_START", 0)
    monkeypatch.setattr(tiering, "_COMPILED_NODE", 3e-5)
    monkeypatch.setattr(tiering, "_TRACED_NODE", 1e-5)
    monkeypatch.setattr(tiering, "_NATIVE_CALL", 0)
    monkeypatch.setattr(tiering, "_WORTH_ESTIMATING", 0.002)
    runs = []
    for owner, name, value in (Runner, "_run_eagerly", False), (Repeated, "repeat", True):
        run = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *both, run=run, value=value: runs.append(value) or run(*both))
    return runs


def fit(model, source=BATCHES, **options):
    optimizer = optim.Adam(model.parameters(), 0.01)
    return tl.fit(model, source, loss="mse", optimizer=optimizer, verbose=False, **options)


def test_one_epoch_of_many_shapes_compiles_nothing(is_native):
    assert not fit(make_model()).compiled
    assert is_native == [False] * len(BATCHES)


def test_shapes_that_keep_coming_are_compiled(is_native):
    history = fit(make_model(), epochs=12)
    assert history.compiled and all(is_native[-len(BATCHES) :])
    assert_allclose(history["loss"], fit(make_model(), epochs=12, compile=False)["loss"], rtol=1e-4)


def test_a_list_whose_one_pass_pays_is_compiled_from_its_first_batch(is_native):
    fit(make_model(), [(x.repeat(200, 0), y.repeat(200, 0)) for x, y in BATCHES * 2])
    assert is_native == [True] * 2 * len(BATCHES)


def test_a_source_of_one_shape_is_compiled_from_its_second_batch(is_native):
    fit(make_model(), iter([BATCHES[0]] * 3))
    assert is_native == [False, True, True]


def test_no_more_shapes_are_compiled_than_are_kept(is_native, monkeypatch):
    monkeypatch.setattr(tiering, "KEPT_CALLS", 3)
    fit(make_model(), epochs=12)
    assert sum(is_native[-len(BATCHES) :]) == 3


def freeze_late(model):
    return lambda epoch, logs: (model[0].freeze() and False) if epoch == 8 else False


@pytest.mark.parametrize("stops", [[1, 3, 5, 7], [9], [10]])
def test_a_resumed_run_ends_with_the_same_bits(stops, is_native, tmp_path):
    def run(epochs, **options):
        model = make_model()
        history = fit(model, epochs=epochs, validation_data=BATCHES[:4], callbacks=freeze_late(model), **options)
        return history, [each.tobytes() for each in model.state_dict().values()]

    expected = run(12)
    assert not is_native[0] and is_native[-5]
    for epochs in [*stops, 12]:
        resumed = run(epochs, checkpoint=tmp_path / "run", resume=True)
    assert resumed == expected


@pytest.mark.parametrize("call", ["predict", "evaluate"])
@pytest.mark.parametrize(("compile", "first", "last"), [(None, False, True), (True, True, True), (False, False, False)])
def test_inference_counts_its_work_across_calls(call, compile, first, last, is_native):
    model, (x, y) = make_model().eval(), BATCHES[0]
    expected = model(x[:1]).numpy()
    for _ in range(300):
        if call == "predict":
            assert_allclose(tl.predict(model, x[:1], compile=compile), expected, atol=1e-6)
        else:
            loss = tl.evaluate(model, x[:1], y[:1], loss="mse", compile=compile)["loss"]
            assert_allclose(loss, ((expected - y[:1]) ** 2).mean(), atol=1e-6)
    assert (is_native[0], is_native[-1]) == (first, last)


def test_predict_insists_on_compiling_if_asked():
    model = nn.Sequential(lambda x: x if x.sum() > 0 else -x)
    with pytest.raises(tl.TraceError, match="branch"):
        tl.predict(model, np.ones((1, 2)), compile=True)
