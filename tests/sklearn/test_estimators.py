"""The estimators within scikit-learn's tools, what they add, and what they refuse."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import tinygrad_lite as tl
from tinygrad_lite.compiler import pipeline
from tinygrad_lite.sklearn import MLPClassifier, MLPRegressor
from tinygrad_lite.sklearn.stochastic import StochasticSolver

SMALL = {"hidden_layer_sizes": (8,), "batch_size": 40, "max_iter": 30, "learning_rate_init": 0.02, "random_state": 0}


def classifier(**settings):
    return MLPClassifier(**SMALL | settings)


def regressor(**settings):
    return MLPRegressor(**SMALL | settings)


@pytest.fixture
def programs(monkeypatch):
    """Gets an entry for each program that is compiled."""
    made, make = [], pipeline.Program
    monkeypatch.setattr(pipeline, "Program", lambda *arguments: made.append(arguments) or make(*arguments))
    return made


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_scikit_learns_checks(kind):
    results = check_estimator(kind(max_iter=100), on_skip=None, on_fail=None)
    assert {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"} == {}
    assert sum(each["status"] == "passed" for each in results) > 50


def test_a_search_in_two_processes_finds_what_one_does(data):
    pipeline = make_pipeline(StandardScaler(), classifier())
    frame, grid = pd.DataFrame(100 * data.x, columns=list("abcde")), {"mlpclassifier__alpha": [1e3, 1e-3]}
    serial, parallel = (GridSearchCV(pipeline, grid, cv=3, n_jobs=jobs).fit(frame, data.text) for jobs in (1, 2))
    assert parallel.best_params_ == {"mlpclassifier__alpha": 1e-3} and parallel.best_score_ > 0.85
    assert list(parallel.cv_results_["mean_test_score"]) == list(serial.cv_results_["mean_test_score"])


@pytest.mark.parametrize("dropout", [0, 0.2])
def test_fits_in_threads_do_not_disturb_each_other(data, dropout):
    def curve(seed):
        return classifier(dropout=dropout, random_state=seed).fit(data.x, data.text).loss_curve_

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(curve, range(3))) == list(map(curve, range(3)))


def test_a_pickled_estimator_goes_on_as_the_original_does(data):
    original = classifier(dropout=0.2)
    for _ in range(3):
        original.partial_fit(data.x, data.text, classes=np.unique(data.text))
    copy = pickle.loads(pickle.dumps(original))
    np.testing.assert_array_equal(*[e.partial_fit(data.x, data.text).predict_proba(data.x) for e in (original, copy)])


def test_a_pickle_holds_no_training_data(data):
    few, many = (
        regressor(max_iter=1).fit(sparse.csr_array(np.tile(data.x, (n, 1))), [*data.value] * n) for n in (1, 9)
    )
    assert len(pickle.dumps(many)) < len(pickle.dumps(few)) + 100


@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
def test_another_estimator_of_the_same_shape_compiles_nothing(data, programs, solver):
    first = regressor(solver=solver, hidden_layer_sizes=(11,)).fit(data.x, data.value)
    assert programs
    programs.clear()
    clone(first).set_params(alpha=1.0, learning_rate_init=0.01, random_state=1).fit(-data.x, data.value)
    assert not programs


def test_partial_fit_compiles_only_for_a_size_that_repeats(data, programs):
    estimator = regressor(hidden_layer_sizes=(13,))
    for size in range(1, 9):
        estimator.partial_fit(data.x[:size], data.value[:size])
    assert not programs
    estimator.partial_fit(data.x[:8], data.value[:8])
    assert len(programs) == 1


def test_partial_fit_follows_a_new_rate(data):
    estimator = regressor().partial_fit(data.x, data.value)
    before = estimator.predict(data.x)
    estimator.set_params(learning_rate_init=1e-20).partial_fit(data.x, data.value)
    np.testing.assert_array_equal(estimator.predict(data.x), before)


@pytest.mark.parametrize("dropout", [0, 0.2])
def test_random_state_alone_decides_and_other_streams_are_left_alone(data, dropout):
    expected = tl.random.random(3).numpy()
    tl.seed(0)
    numpy_state = pickle.dumps(np.random.get_state())
    first = classifier(dropout=dropout).fit(data.x, data.text)
    np.testing.assert_array_equal(tl.random.random(3), expected)
    assert pickle.dumps(np.random.get_state()) == numpy_state
    assert clone(first).fit(data.x, data.text).loss_curve_ == first.loss_curve_
    assert clone(first).set_params(random_state=1).fit(data.x, data.text).loss_curve_ != first.loss_curve_


def test_each_epoch_draws_new_dropout_masks_and_predictions_draw_none(data):
    still = {"learning_rate_init": 1e-20, "shuffle": False, "max_iter": 5}
    plain, dropping = (classifier(dropout=share, **still).fit(data.x, data.text) for share in (0, 0.2))
    assert len(set(plain.loss_curve_)) == 1 and len(set(dropping.loss_curve_)) == 5
    np.testing.assert_array_equal(dropping.predict_proba(data.x), plain.predict_proba(data.x))


@pytest.mark.parametrize("activation", ["gelu", "silu", "elu", "leaky_relu", "softplus"])
def test_more_activations(data, activation):
    estimator = regressor(activation=activation).fit(data.x, data.value)
    hidden = getattr(tl, activation)(data.x @ estimator.coefs_[0] + estimator.intercepts_[0])
    np.testing.assert_allclose(estimator.predict(data.x), hidden @ estimator.coefs_[1][:, 0] + estimator.intercepts_[1])
    assert estimator.score(data.x, data.value) > 0.8


def test_class_weights_are_sample_weights(data):
    _, labels, counts = np.unique(data.text, return_inverse=True, return_counts=True)
    for class_weight, weights in [({"ash": 3}, np.where(labels == 0, 3, 1)), ("balanced", 40 / counts[labels])]:
        by_class = classifier(class_weight=class_weight).fit(data.x, data.text)
        assert by_class.loss_curve_ == classifier().fit(data.x, data.text, weights).loss_curve_


def test_a_batch_of_weightless_rows_is_left_out(data):
    weighted = classifier(shuffle=False).fit(data.x, data.text, np.arange(120) >= 40)
    assert weighted.loss_curve_ == pytest.approx(classifier(shuffle=False).fit(data.x[40:], data.text[40:]).loss_curve_)


def test_a_sparse_matrix_too_large_to_be_dense():
    count = 200_000
    x = sparse.eye_array(count, format="csr")
    y = np.arange(count) % 2
    estimator = classifier(hidden_layer_sizes=(), batch_size=count, max_iter=5).fit(x, y)
    assert estimator.score(x, y) == 1


def test_sparse_label_matrices_come_back_sparse(data):
    predicted = classifier().fit(data.x, sparse.csr_array(data.labels)).predict(data.x)
    assert (predicted.toarray() == data.labels).mean() > 0.9


@pytest.mark.parametrize(
    ("settings", "scale", "is_single"),
    [({}, 1, True), ({}, 1e12, False), ({"batch_size": 120}, 1, False), ({"precision": "float64"}, 1, False)],
)
def test_precision(data, settings, scale, is_single):
    estimator = regressor(**settings).fit(scale * data.x, data.value)
    coef = estimator.coefs_[0]
    assert coef.dtype == np.float64 and (coef == coef.astype(np.float32)).all() == is_single
    assert estimator.loss_ < estimator.loss_curve_[0] / 2


def test_log_probabilities_stay_finite(data):
    for y in (data.text, data.binary):
        assert np.isfinite(classifier().fit(data.x, y).predict_log_proba(1e6 * data.x)).all()


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_running_out_of_iterations_warns_also_under_no_grad(data, solver):
    with pytest.warns(ConvergenceWarning, match="max_iter|iterations"), tl.no_grad():
        assert classifier(solver=solver, max_iter=2).fit(data.x, data.text).n_iter_ == 2


def test_verbose_prints_each_epoch(data, capsys):
    curve = classifier(verbose=True, max_iter=2).fit(data.x, data.text).loss_curve_
    assert capsys.readouterr().out == f"Iteration 1, loss = {curve[0]:.8f}\nIteration 2, loss = {curve[1]:.8f}\n"


def test_an_interrupted_fit_keeps_what_it_learned(data, monkeypatch):
    expected = classifier(max_iter=3).fit(data.x, data.text).predict_proba(data.x)
    estimator, run_epoch = classifier(), StochasticSolver.run_epoch

    def interrupted(*arguments):
        if estimator.n_iter_ == 3:
            raise KeyboardInterrupt
        return run_epoch(*arguments)

    monkeypatch.setattr(StochasticSolver, "run_epoch", interrupted)
    with pytest.warns(UserWarning, match="interrupted"):
        estimator.fit(data.x, data.text)
    np.testing.assert_array_equal(estimator.predict_proba(data.x), expected)


def warm(data):
    return classifier(warm_start=True, max_iter=1).fit(data.x, data.text)


REFUSALS = {
    "'activation' parameter": lambda d: classifier(activation="rule").fit(d.x, d.text),
    "'dropout' parameter": lambda d: classifier(dropout=1).fit(d.x, d.text),
    "positive whole sizes": lambda d: classifier(hidden_layer_sizes=(4, 0)).fit(d.x, d.text),
    "not random": lambda d: classifier(solver="lbfgs", dropout=0.1).fit(d.x, d.text),
    "at least 0, but y has": lambda d: regressor(loss="poisson").fit(d.x, d.value),
    "Negative values": lambda d: regressor().fit(d.x, d.value, -d.weights),
    "numbers of at least 0": lambda d: classifier(class_weight={"ash": -1}).fit(d.x, d.text),
    "one label a row": lambda d: classifier(class_weight="balanced").fit(d.x, d.labels),
    "too small": lambda d: regressor(early_stopping=True).fit(d.x[:9], d.value[:9]),
    "non-finite.*Scale X": lambda d: regressor(solver="sgd").fit(1e5 * d.x, 1e5 * d.value),
    "non-finite.*learning_rate_init": lambda d: regressor(solver="lbfgs").fit(1e200 * d.x, d.value),
    "classes must be passed": lambda d: classifier().partial_fit(d.x, d.text),
    "began with .'ash'": lambda d: classifier().partial_fit(d.x, d.text, classes=["ash", "elm"]),
    "not the same": lambda d: warm(d).partial_fit(d.x, d.text, classes=["ash", "elm"]),
    "pass a dict": lambda d: classifier(class_weight="balanced").partial_fit(d.x, d.binary, classes=[0, 1]),
    "early_stopping": lambda d: regressor(early_stopping=True).partial_fit(d.x, d.value),
    "y has the classes": lambda d: warm(d).fit(d.x, d.binary),
    "y now has shape": lambda d: warm(d).fit(d.x, d.labels),
    "cannot go on as": lambda d: warm(d).set_params(hidden_layer_sizes=9).fit(d.x, d.text),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(data, message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message](data)


def test_a_failed_refit_does_not_mix_old_weights_with_new_classes(data):
    estimator = classifier().fit(data.x, data.text)
    with pytest.raises(ValueError, match="zero"):
        estimator.set_params(class_weight={0: 0, 1: 0}).fit(data.x, data.binary)
    with pytest.raises(NotFittedError):
        estimator.predict(data.x)


def test_without_scikit_learn_the_error_says_how_to_install_it():
    script = "import sys; sys.modules['sklearn'] = None; import tinygrad_lite.sklearn"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install" in result.stderr and "[sklearn]" in result.stderr


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("scales", "tol", "error"),
    [((1, 1e-3), 1e-12, 1e-6), ((1, 1e-7), 1e-14, 1e-6), ((1, 1e-3), 1e-4, 0.05), ((1e6, 1), 1e-4, 1e-3)],
    ids=str,
)
def test_lbfgs_finds_the_weights_of_badly_scaled_columns(kind, scales, tol, error):
    x = np.random.default_rng(0).normal(size=(200, 2)) * scales
    estimator = regressor(hidden_layer_sizes=(), solver="lbfgs", alpha=0, tol=tol).fit(kind(x), x @ [1, 2])
    np.testing.assert_allclose(estimator.coefs_[0].ravel(), [1, 2], atol=error)


def test_lbfgs_penalises_the_weights_and_not_their_rescaled_values():
    x = np.random.default_rng(0).normal(size=(200, 3)) * [100, 0.01, 0]
    y, centered = x @ [1, 2, 3], x - x.mean(axis=0)
    estimator = regressor(hidden_layer_sizes=(), solver="lbfgs", alpha=0.02, tol=1e-10, max_iter=99).fit(x, y)
    ridge = np.linalg.solve(centered.T @ centered + 0.02 * np.eye(3), centered.T @ y)
    np.testing.assert_allclose(estimator.coefs_[0].ravel(), ridge, atol=1e-5)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_warm_start_keeps_its_step_and_ends_as_one_that_does_not(data, traces):
    kept = warm(data)
    copy, count = pickle.loads(pickle.dumps(kept)), len(traces)
    kept.set_params(max_iter=2).fit(data.x, data.text)
    assert len(traces) == count
    assert kept.loss_curve_ == copy.set_params(max_iter=2).fit(data.x, data.text).loss_curve_
