"""`predict`, `evaluate`, the metrics and the history."""

import copy
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from sklearn import metrics

import tinygrad_lite as tl
from tests.training.runs import AMOUNTS, LABELS, Identity, X, busy_network, fit
from tinygrad_lite import losses, nn
from tinygrad_lite.training.runner import Runner

NOISY = X + np.random.default_rng(1).standard_normal(X.shape).astype(np.float32)


@pytest.mark.parametrize("rows", [1, 300, 9000])
def test_predict_runs_in_evaluation_mode_and_puts_each_mode_back(rows):
    model, x = busy_network(), np.resize(X, (rows, 3))
    model[1].eval()
    before, prediction = model.state_dict(), tl.predict(model, x)
    assert [module.training for module in model] == [True, False, True, True]
    assert_equal(model.state_dict(), before)
    assert_allclose(prediction, model.eval()(x).numpy(), atol=1e-6)


def test_predict_needs_a_row_for_each_row():
    with pytest.raises(tl.ShapeError, match="a row of output for each row"):
        tl.predict(nn.Sequential(np.mean), X)


@pytest.mark.parametrize("batch_size", [1, 7, 48])
def test_metrics_are_scikit_learns_at_any_batch_size(compile, batch_size):
    chosen = ["mae", "r2", metrics.median_absolute_error]
    expected = {
        "loss": metrics.mean_squared_error(X, NOISY),
        "mae": metrics.mean_absolute_error(X, NOISY),
        "r2": metrics.r2_score(X.astype(float), NOISY.astype(float)),
        "median_absolute_error": metrics.median_absolute_error(X, NOISY),
    }
    options = {"loss": losses.mse, "metrics": chosen, "batch_size": batch_size}
    history = fit(Identity(), NOISY, X, lr=0, compile=compile, **options)
    assert {name: values[0] for name, values in history.items()} == pytest.approx(expected)
    assert tl.evaluate(Identity(), NOISY, X, **options) == pytest.approx(expected)


def test_metrics_over_sequences_of_several_lengths():
    source = [(NOISY[:8].reshape(2, 4, 3), X[:8].reshape(2, 4, 3)), (NOISY[None, 8:], X[None, 8:])]
    scores = tl.evaluate(Identity(), source, loss="mse", metrics=["mae", "r2"])
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(X, NOISY))
    assert scores["r2"] == pytest.approx(metrics.r2_score(X.astype(float), NOISY.astype(float)))
    with pytest.raises(tl.ShapeError, match="pad the batches"):
        tl.evaluate(Identity(), source, loss="mse", metrics=metrics.max_error)


def test_r_squared_does_not_cancel_far_from_zero():
    y, prediction = 1e9 + X[:, 0].astype(float), 1e9 + NOISY[:, 0].astype(float)
    scores = tl.evaluate(Identity(), prediction, y, loss="mse", metrics="r2", batch_size=5)
    assert scores["r2"] == pytest.approx(metrics.r2_score(y, prediction))


@pytest.mark.parametrize("batch_size", [1, 48])
@pytest.mark.parametrize("y", [LABELS, LABELS[:, None], np.eye(3)[LABELS]], ids=["labels", "column", "one-hot"])
def test_accuracy_over_classes(y, batch_size):
    scores = tl.evaluate(Identity(), NOISY, y, loss="cross_entropy", metrics="accuracy", batch_size=batch_size)
    assert scores["accuracy"] == (NOISY.argmax(axis=1) == LABELS).mean()


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(
    ("last_step", "loss", "x"),
    [
        (Identity(), losses.binary_cross_entropy, [0.1, 0.4, 0.6, 0.9]),
        (Identity(), losses.binary_cross_entropy_with_logits, [-1, -0.2, 0.2, 0.9]),
        (tl.sigmoid, losses.binary_cross_entropy_with_logits, [-1, -0.2, 0.2, 0.9]),
        (Identity(), losses.mse, [-0.1, 0.4, 0.6, 1.1]),
        (Identity(), lambda z, y: losses.binary_cross_entropy_with_logits(z, y), [-1, -0.2, 0.2, 0.9]),
    ],
)
def test_accuracy_thresholds_probabilities_at_a_half_and_logits_at_zero(last_step, loss, x, batch_size):
    model, column = nn.Sequential(last_step), np.array(x)[:, None]
    scores = tl.evaluate(model, column, [1, 0, 1, 1], loss=loss, metrics="accuracy", batch_size=batch_size)
    assert scores["accuracy"] == 0.75


def test_a_function_gets_the_whole_set_with_a_column_aligned():
    def worst(y_true, y_pred):
        assert type(y_true) is type(y_pred) is np.ndarray
        return abs(y_true - y_pred).max()

    scores = tl.evaluate(Identity(), AMOUNTS[:, None], AMOUNTS, loss="mse", metrics=[worst], batch_size=5)
    assert scores == {"loss": 0, "worst": 0}


def test_a_metric_must_return_one_number():
    with pytest.raises(TypeError, match="'errors' must return one number"):
        tl.evaluate(Identity(), X, X, loss="mse", metrics={"errors": np.subtract})


def test_the_history_has_a_value_an_epoch_and_draws_them(compile, tmp_path):
    model = busy_network()
    history = fit(model, epochs=3, validation_data=(NOISY, LABELS), metrics=["accuracy"], compile=compile)
    last = tl.evaluate(model, NOISY, LABELS, loss=losses.cross_entropy, metrics=["accuracy"])
    assert last == pytest.approx({"loss": history["val_loss"][2], "accuracy": history["val_accuracy"][2]})
    panels = history.plot(tmp_path / "curves.png").axes
    drawn = [list(line.get_ydata()) for panel in panels for line in panel.lines]
    assert drawn == [history[name] for name in ("loss", "val_loss", "accuracy", "val_accuracy")]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_predict_follows_every_change_to_a_model_whose_code_it_has_kept():
    model = nn.MLP([3, 300, 2])
    x = np.random.default_rng(0).normal(size=(20_001, 3)).astype(np.float32)
    changes = [
        lambda: None,
        lambda: model[0].weight.assign(model[0].weight * 2),
        lambda: setattr(model[0], "activation", np.tanh),
        lambda: model.append(tl.softmax),
        lambda: model.astype(np.float64),
    ]
    for change in changes:
        change()
        expected = model(x).numpy()
        for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            np.testing.assert_allclose(tl.predict(each, x), expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("row", [0, 12_345, 19_000, 20_000])
def test_a_large_predict_names_a_bad_row_and_keeps_no_hold_on_the_data(row):
    model, x = nn.MLP([3, 300, 2]), np.zeros((20_001, 3), np.float32)
    tl.predict(model, x)
    x[row, 1] = np.nan
    with pytest.raises(ValueError, match=f"NaN in row {row}, column 1"):
        tl.predict(model, x)
    x = np.ones((20_001, 3), np.float32)
    assert len(np.unique(tl.predict(model, x), axis=0)) == 1
    reference = weakref.ref(x)
    del x
    assert reference() is None


def test_a_predict_that_ends_leaves_another_in_evaluation_mode():
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def wait(x):
        began, awaited = (second_began, first_ended) if first_began.is_set() else (first_began, second_began)
        began.set()
        assert awaited.wait(60)
        return x

    model, x = nn.Sequential(wait, nn.Dropout()), np.ones((2, 50), np.float32)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(tl.predict, model, x)
        first.add_done_callback(lambda _: first_ended.set())
        assert first_began.wait(60)
        np.testing.assert_array_equal(pool.submit(tl.predict, model, x).result(), x)
    assert all(module.training for module in model.modules())


def test_threads_share_a_model_whose_code_is_kept():
    model = nn.Sequential(nn.Dense(3, 20), nn.Dropout(), nn.Dense(20, 2))
    inputs = np.random.default_rng(0).normal(size=(12, 9000, 3)).astype(np.float32)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda x: tl.predict(model, x), inputs))
    np.testing.assert_array_equal(results, [tl.predict(model, x) for x in inputs])


def test_kept_code_hides_nothing_from_a_trace_or_a_search_for_anomalies():
    model, x = nn.Sequential(nn.Dense(1, 1), np.log), np.array([[1e6], [-1e6]] * 5000, np.float32)
    tl.predict(model, x)
    with pytest.raises(tl.TraceError):
        tl.jit(lambda: tl.predict(model, x))()
    with pytest.raises(FloatingPointError, match="log"), tl.detect_anomaly():
        tl.predict(model, x)


@pytest.mark.parametrize(("width", "is_eager"), [(2, True), (256, False)])
def test_a_small_validation_set_is_compiled_if_blas_would_disturb_the_threads_of_training(width, is_eager, monkeypatch):
    eager_runs, run_eagerly = [], Runner._run_eagerly
    monkeypatch.setattr(Runner, "_run_eagerly", lambda *both: eager_runs.append(both) or run_eagerly(*both))
    model, x = nn.MLP([3, width, width, 3]), np.resize(X, (256, 3))
    options = {"epochs": 2, "batch_size": 128, "validation_data": (X, NOISY), "verbose": False}
    history = tl.fit(model, x, x, loss="mse", optimizer=tl.optim.SGD(model.parameters()), **options)
    assert bool(eager_runs) == is_eager
    assert_allclose(history["val_loss"][-1], losses.mse(model(X), NOISY).item(), rtol=1e-5)
