"""What is kept between calls, and the shortcuts through epochs and sources. None may change a result."""

import copy
import functools
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tinygrad_lite as tl
from tests.training.runs import AMOUNTS, LABELS, X, busy_network, fit, seeded_network
from tinygrad_lite import losses, nn, optim
from tinygrad_lite.training import cache, tables
from tinygrad_lite.training.callbacks import Callback
from tinygrad_lite.training.trainer import Trainer


def with_optimizer(model, kind=optim.SGD):
    optimizer = kind(model.parameters(), lr=0.1)
    return optimizer, functools.partial(fit, model, optimizer=optimizer)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def gathering(monkeypatch):
    """Has steps gather their own rows, as they do from large arrays."""
    monkeypatch.setattr(tables, "_LARGE_TABLE", 0)
    monkeypatch.setattr(tables, "_LARGE_BATCH", 0)


def test_further_calls_on_new_data_trace_nothing(compilations):
    _, train = with_optimizer(model := seeded_network())

    def calls(x, y):
        train(x, y, validation_data=(x, y), metrics=["accuracy"], compile=True)
        tl.evaluate(model, x, y, loss="cross_entropy", compile=True)
        return len(compilations)

    assert calls(X, LABELS) == calls(-X, LABELS % 2)


def test_two_fits_equal_one_of_both_their_epochs():
    def outcome(*epochs):
        tl.seed(0)
        _, train = with_optimizer(model := busy_network())
        return [loss for each in epochs for loss in train(epochs=each, compile=True)["loss"]], model.state_dict()

    assert_equal(outcome(1, 2), outcome(3))


class Scaled(nn.Module):
    def __init__(self):
        self.layers, self.factor, self.offset = [nn.Dense(3, 3)], 1.0, tl.Tensor(np.zeros(3, np.float32))
        self.file = np.array([1.0], object)  # No guard can watch an array of objects.

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x * self.factor * float(self.file[0]) + self.offset


def train_offset(model, optimizer):
    model.offset.requires_grad = True
    optimizer.add_param_group({"params": [model.offset]})


@pytest.mark.parametrize(
    "change",
    [
        lambda model, optimizer: setattr(model, "factor", 2.0),
        lambda model, optimizer: model.file.fill(2.0),
        lambda model, optimizer: model.layers.append(nn.Dropout(0.5)),
        lambda model, optimizer: model.layers[0].bias.assign(1.0),
        lambda model, optimizer: setattr(model.layers[0].bias, "requires_grad", False),
        lambda model, optimizer: setattr(optimizer, "clip_norm", 0.01),
        lambda model, optimizer: setattr(optimizer, "lr", 1.0),
        train_offset,
    ],
)
@pytest.mark.parametrize("is_opaque", [False, True])
def test_a_change_between_calls_takes_effect(change, is_opaque):
    def outcome(compile):
        tl.seed(0)
        optimizer, train = with_optimizer(model := Scaled())
        model.file = model.file if is_opaque else model.file.astype(float)
        for each in (change, lambda *_: None):
            results = train(compile=compile)["loss"][0], tl.evaluate(model, X, X, loss="mse", compile=compile)["loss"]
            each(model, optimizer)
        return results

    assert_allclose(outcome(True), outcome(False), rtol=1e-5)


def test_a_further_call_checks_its_labels_before_any_step():
    _, train = with_optimizer(model := seeded_network())
    labels = np.where(np.arange(48) == 47, 3, LABELS)
    for call in (train, functools.partial(tl.evaluate, model, loss="cross_entropy")):
        call(X, LABELS, compile=True)
        before = model.state_dict()
        with pytest.raises(tl.RangeError, match="Label 3 in row 47"):
            call(X, labels, compile=True)
        assert_equal(model.state_dict(), before)


def test_a_step_that_is_mended_is_compiled_again():
    _, train = with_optimizer(model := nn.Sequential(nn.Dense(3, 3), lambda x: x * float(x.max() > 0)))
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert not train().compiled
    model.steps = model.steps[:1]
    assert train().compiled


def test_a_kept_step_holds_neither_the_data_nor_a_dropped_optimizer(no_collector, gathering):
    model, x = seeded_network(), X.copy()
    optimizer = optim.Adam(model.parameters())
    fit(model, x, optimizer=optimizer, validation_data=(x, LABELS), compile=True)
    data, network = weakref.ref(x), weakref.ref(model)
    del x
    assert data() is None
    del model, optimizer
    assert network() is None


def test_models_that_are_dropped_with_their_steps_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(cache, "_BYTES_BETWEEN_COLLECTIONS", 0)
    tl.evaluate(model := seeded_network(), X, LABELS, loss="cross_entropy")
    first, model = weakref.ref(model), seeded_network()
    tl.predict(model, X)
    assert first() is None


def test_a_step_that_gathers_rows_follows_the_data(gathering, compilations):
    def outcome(compile):
        x, (_, train) = X.copy(), with_optimizer(seeded_network())
        return [train(each, compile=compile)["loss"] + [x.__imul__(-2).sum()] for each in (x, x, X)]

    assert_allclose(outcome(True), outcome(False), rtol=1e-4)
    assert len(compilations) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_trains_on_its_own(duplicate):
    optimizer, train = with_optimizer(model := seeded_network())
    train(compile=True)
    other, its_optimizer = duplicate((model, optimizer))
    assert fit(other, optimizer=its_optimizer, shuffle=False, compile=True) == train(shuffle=False, compile=True)


def test_threads_evaluate_one_model_on_their_own_data():
    evaluate = functools.partial(tl.evaluate, seeded_network(), y=LABELS, loss="cross_entropy", compile=True)
    inputs = [X * scale for scale in range(12)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(evaluate, inputs)) == list(map(evaluate, inputs))


def test_an_idle_callback_has_the_model_neither_searched_nor_traced(monkeypatch, compilations):
    model = seeded_network()
    train = functools.partial(tl.fit, model, X, LABELS, loss="cross_entropy", optimizer=optim.SGD(model.parameters()))
    train(epochs=2, callbacks=lambda epoch, logs: None, compile=True, batch_size=16)
    monkeypatch.setattr(nn.Module, "named_tensors", None)
    monkeypatch.setattr(nn.Module, "named_modules", None)
    assert train(epochs=3, callbacks=lambda epoch, logs: None, compile=True, batch_size=16).epochs == 3
    assert len(compilations) == 1


@pytest.fixture
def single_epochs(monkeypatch):
    """The numbers of the epochs that run on their own."""
    numbers, run_epoch = [], Trainer.run_epoch
    monkeypatch.setattr(
        Trainer, "run_epoch", lambda self, epoch, *rest: numbers.append(epoch) or run_epoch(self, epoch, *rest)
    )
    monkeypatch.setattr("tinygrad_lite.training.loop._SECONDS", 1e3)
    return numbers


@pytest.mark.parametrize(
    ("make", "options", "is_merged"),
    [
        (seeded_network, {"metrics": ["accuracy"]}, True),
        (seeded_network, {"batch_size": 100}, True),
        (busy_network, {"shuffle": False}, True),
        (busy_network, {}, False),
        (seeded_network, {"batch_size": 32}, False),
    ],
)
def test_epochs_in_one_call_equal_epochs_one_by_one(single_epochs, capsys, make, options, is_merged):
    def outcome(callbacks):
        tl.seed(0)
        history = fit(model := make(), epochs=9, callbacks=callbacks, verbose=True, compile=True, **options)
        return history, model.state_dict(), tl.random.random().item(), capsys.readouterr().out

    merged = outcome([])
    assert (len(single_epochs) < 9) == is_merged
    assert_equal(merged, outcome([Callback()]))


def test_divergence_among_many_epochs_is_reported_as_one_by_one(single_epochs):
    def outcome(callbacks):
        optimizer, train = with_optimizer(model := seeded_network(1))
        optimizer.lr = lambda step: np.where(step < 20, 0.01, step * 1e9)
        with pytest.raises(tl.DivergenceError, match=r"in epoch [78]") as caught:
            train(X, AMOUNTS, loss=losses.mse, epochs=30, callbacks=callbacks, compile=True)
        return str(caught.value), model.state_dict(), optimizer.state_dict()

    assert_equal(outcome([]), outcome([Callback()]))


def test_ctrl_c_among_many_epochs_keeps_what_was_learned(single_epochs, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    optimizer, train = with_optimizer(model := seeded_network().eval())
    monkeypatch.setattr("tinygrad_lite.training.trainer.concatenated", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(epochs=5, compile=True)
    assert optimizer.state_dict()["steps"] == 15 and not model.training


def test_a_generator_may_change_the_model_between_batches():
    def outcome(compile):
        tl.seed(0)
        (model := Scaled()).file = [1.0]
        batches = (setattr(model, "factor", 1.0 + step // 3) or (X, LABELS) for step in range(5))
        return fit(model, batches, None, compile=compile)["loss"]

    assert_allclose(outcome(True), outcome(False), rtol=1e-5)


class Pair(nn.Module):
    def __init__(self):
        self.layer = nn.Dense(3, 3)

    def forward(self, x, shift):
        return self.layer(x + shift)


def test_lists_and_generators_of_batches_train_as_arrays_do():
    columns = X.astype(np.float64), np.ones((48, 3), np.uint8), LABELS.astype(np.int16), abs(X[:, :1])
    batches = [((x, shift), y, w) for x, shift, y, w in zip(*[np.split(each, 3) for each in columns], strict=True)]

    def outcome(*data, **options):
        tl.seed(0)
        return fit(model := Pair(), *data, metrics=["accuracy"], compile=True, **options), model.state_dict()

    expected = outcome(columns[:2], columns[2], sample_weight=columns[3], shuffle=False)
    assert_equal(outcome(batches, None), expected)
    assert_equal(outcome(iter(batches), None), expected)


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((X * np.nan, LABELS, X[:, 0] ** 2), "batch 5's x has NaN"),
        ((X, LABELS, X[:, 0]), "at least 0"),
    ],
)
def test_a_source_is_trained_on_up_to_a_bad_batch(kind, bad, message):
    optimizer, train = with_optimizer(seeded_network())
    good = [(X, LABELS, X[:, 0] ** 2)] * 5
    with pytest.raises(ValueError, match=message):
        train(kind([*good, bad, *good]), None, compile=True)
    assert optimizer.state_dict()["steps"] == 5


def test_a_generator_sees_each_step_and_may_refill_its_buffer(compile):
    def outcome(is_source):
        _, train = with_optimizer(model := seeded_network())
        x = np.empty_like(X)
        batches = ((np.add(X, model[0].bias.numpy()[:3], out=x), LABELS) for _ in range(4))
        for data in [(batches, None)] if is_source else batches:
            train(*data, batch_size=None if is_source else 48, compile=compile)
        return model.state_dict()

    assert_equal(outcome(True), outcome(False))


def test_a_callback_may_replace_the_next_batch_of_a_list():
    class Replacing(Callback):
        def on_train_batch_end(self, batch, logs):
            batches[-1] = -X, LABELS

    batches = [(X, LABELS)] * 3
    assert fit(seeded_network(), batches, None, callbacks=[Replacing()]) == fit(seeded_network(), batches, None)


def test_data_that_a_callback_changes_in_place_is_read_anew():
    def history(compile):
        tl.seed(0)
        x = np.ones(6000 * 200 + 1, np.float32)[1:].reshape(6000, 200)  # Large enough to be gathered, and unaligned.
        model, triple = nn.Dense(200, 1), lambda epoch, logs: np.multiply(x, 3, out=x) is None
        options = {"epochs": 2, "batch_size": 600, "callbacks": triple, "verbose": False, "compile": compile}
        return tl.fit(model, x, np.zeros(6000), loss="mse", optimizer=optim.SGD(model.parameters(), 0), **options)

    assert_allclose(history(True)["loss"], history(False)["loss"], rtol=1e-4)
