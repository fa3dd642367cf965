"""Early stopping, reducing the rate, and callbacks of one's own."""

import pytest

import tinygrad_lite as tl
from tests.training.runs import Identity, fit, seeded_network
from tinygrad_lite import losses, optim
from tinygrad_lite.training.callbacks import Callback, EarlyStopping, ReduceLROnPlateau
from tinygrad_lite.training.runner import Runner


class Scripted:
    """Validation data that gives a model which climbs by 1 an epoch these losses."""

    def __init__(self, costs):
        self._costs = enumerate(costs, start=1)

    def __iter__(self):
        height, cost = next(self._costs)
        yield [0.0], [float(height + cost)]


def climb(costs, callbacks, **options):
    model = Identity()
    options |= {"epochs": len(costs), "validation_data": Scripted(costs), "callbacks": callbacks}
    return fit(model, [0.0], [1000.0], loss=losses.mae, lr=1, **options), model.offset.item()


def test_the_best_weights_return_even_if_training_never_stops(compile):
    history, height = climb([5, 2, 3, 4], [stopping := EarlyStopping(patience=10)], compile=compile)
    assert (history["val_loss"], height, stopping.best_epoch) == ([5, 2, 3, 4], 2, 1)


@pytest.mark.parametrize(
    ("options", "epochs", "height"),
    [
        ({"patience": 2}, 6, 4),
        ({"patience": 0}, 3, 2),
        ({"patience": 2, "min_delta": 0.75}, 4, 2),
        ({"patience": 2, "restore_best_weights": False}, 6, 6),
        ({"patience": 2, "mode": "max"}, 3, 1),
        ({"patience": 2, "monitor": "loss"}, 7, 7),
    ],
)
def test_when_it_stops(options, epochs, height):
    history, reached = climb([5, 2, 3, 1.5, 1.5, 4, 0], EarlyStopping(**options), compile=False)
    assert (history.epochs, reached) == (epochs, height)


def test_a_callback_starts_afresh_in_each_run():
    stopping = EarlyStopping(patience=1)
    assert [climb(costs, stopping, compile=False)[1] for costs in ([1, 2], [9, 8, 9])] == [1, 2]


def test_the_direction_of_an_unknown_metric_is_not_guessed():
    with pytest.raises(ValueError, match="Is a higher 'gain' better"):
        fit(seeded_network(), metrics={"gain": lambda y_true, y_pred: 0}, callbacks=EarlyStopping("gain"))


@pytest.mark.parametrize("lr", [1, optim.schedules.exponential(1, 1)], ids=["number", "schedule"])
def test_the_rate_falls_on_a_plateau_down_to_its_floor(compile, lr):
    model, callback = Identity(), ReduceLROnPlateau(factor=0.5, patience=2, min_delta=100, min_lr=0.2)
    fit(model, [0.0], [1000.0], loss=losses.mae, lr=lr, epochs=10, callbacks=[callback], compile=compile)
    assert model.offset.item() == pytest.approx(3 * 1 + 2 * 0.5 + 2 * 0.25 + 3 * 0.2)


def test_a_function_sees_the_logs_and_may_stop_the_run(compile):
    seen = []
    history, _ = climb([5, 2, 3], [lambda *call: seen.append(call), lambda epoch, logs: epoch == 1], compile=compile)
    assert seen == [(0, {"loss": 1000, "val_loss": 5}), (1, {"loss": 999, "val_loss": 2})]
    assert history.epochs == 2


def test_what_a_function_changes_takes_effect(compile):
    model, settings = tl.nn.Sequential(Identity(), Identity().freeze()), {"slope": 1}
    optimizer = optim.SGD(model.parameters(), lr=1)

    def change(epoch, logs):
        optimizer.lr, settings["slope"] = 10, 10
        model[1].unfreeze()

    options = {"optimizer": optimizer, "epochs": 2, "callbacks": change, "compile": compile}
    fit(model, [0.0], [0.0], loss=lambda prediction, _: -settings["slope"] * prediction, **options)
    assert [layer.offset.item() for layer in model] == [101, 100]


def test_ctrl_c_leaves_the_best_weights():
    def interrupt(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        climb([5, 2, 3, 1], [stopping := EarlyStopping(), interrupt], compile=False)
    assert stopping.model.offset.item() == 2


def test_the_floor_holds_as_the_schedule_falls_further(compile):
    model, callback = Identity(), ReduceLROnPlateau(factor=0.5, patience=1, min_delta=100, min_lr=0.1)
    optimizer = optim.SGD(model.parameters(), lr=optim.schedules.exponential(2, 0.5))
    fit(model, [0.0], [1000.0], loss=losses.mae, optimizer=optimizer, epochs=7, callbacks=callback, compile=compile)
    assert model.offset.item() == pytest.approx(2 + 1 + 0.25 + 4 * 0.1)
    optimizer.lr = 0.01
    assert optimizer.lr == 0.01


def four_steps_an_epoch(callbacks, **options):
    model = Identity()
    options = {"loss": losses.mae, "lr": 1, "batch_size": 1, "callbacks": callbacks} | options
    return fit(model, [0.0] * 4, [100.0] * 4, **options), model.offset.item()


def test_the_methods_of_keras_are_called_in_order(compile):
    calls = []

    class Recorder(Callback):
        def on_train_begin(self, logs=None):
            calls.append(("begin", logs, self.optimizer.lr))

        def on_epoch_begin(self, epoch, logs=None):
            calls.append(("epoch", epoch, logs))

        def on_train_batch_end(self, batch, logs=None):
            calls.append((batch, logs["loss"], logs["mae"], self.model.offset.item()))

        def on_epoch_end(self, epoch, logs=None):
            calls.append(("ended", epoch, logs["val_loss"]))

        def on_train_end(self, logs=None):
            calls.append(("end", logs["loss"], self.model.offset.item()))

    options = {"epochs": 2, "metrics": "mae", "validation_data": ([0.0], [5.0]), "compile": compile}
    four_steps_an_epoch([Recorder(), EarlyStopping()], **options)
    assert calls == [
        ("begin", {}, 1),
        ("epoch", 0, {}),
        *[(batch, 100 - batch / 2, 100 - batch / 2, batch + 1) for batch in range(4)],
        ("ended", 0, 1),
        ("epoch", 1, {}),
        *[(batch, 96 - batch / 2, 96 - batch / 2, batch + 5) for batch in range(4)],
        ("ended", 1, 3),
        ("end", 94.5, 4),
    ]


def test_what_a_method_changes_counts_from_the_next_step(compile):
    settings = {"slope": 1}

    class Changing(Callback):
        def on_epoch_begin(self, epoch, logs):
            self.optimizer.learning_rate = 100**epoch

        def on_train_batch_end(self, batch, logs):
            settings["slope"] = (batch + 1) % 4 + 1

    options = {"loss": lambda prediction, _: -settings["slope"] * prediction, "epochs": 2, "compile": compile}
    assert four_steps_an_epoch(Changing(), **options)[1] == 101 * (1 + 2 + 3 + 4)


@pytest.mark.parametrize(("method", "epochs", "height"), [("on_epoch_end", 2, 8), ("on_train_batch_end", 1, 2)])
def test_stop_training_stops_this_run_only(compile, method, epochs, height):
    stopping = Callback()
    setattr(stopping, method, lambda number, logs: number == 1 and setattr(stopping.model, "stop_training", True))
    history, reached = four_steps_an_epoch(stopping, epochs=5, compile=compile)
    assert (history.epochs, reached) == (epochs, height)
    assert fit(stopping.model, [0.0], [0.0], loss=losses.mae, epochs=3, compile=False).epochs == 3


def test_a_method_that_would_never_be_called_is_refused():
    class Testing(Callback):
        def on_test_end(self, logs): ...

    with pytest.raises(TypeError, match=r"Testing\.on_test_end would never be called.*on_epoch_end"):
        four_steps_an_epoch(Testing())


def test_only_a_callback_for_batches_has_them_run_one_by_one(monkeypatch):
    sizes, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, part, *more: sizes.append(part.batches) or run(self, part, *more))
    four_steps_an_epoch(callback := Callback(), compile=False)
    callback.on_train_batch_end = lambda batch, logs: None
    four_steps_an_epoch(callback, compile=False)
    assert sizes == [4, 1, 1, 1, 1]
