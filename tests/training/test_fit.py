"""The loop: batches, weights, validation, divergence, and compiled against eager."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tinygrad_lite as tl
from tests.training.runs import AMOUNTS, LABELS, Identity, X, busy_network, fit, is_finite, seeded_network
from tinygrad_lite import losses, nn, optim

ROWS = np.arange(120.0)


def rows_used(y=ROWS, **options):
    """The numbers of the rows that each epoch trained on, in order, and then of those that it validated on."""
    seen = []

    def record(y_true, y_pred):
        seen.append(y_pred.astype(int).tolist())
        return 0

    fit(Identity(), ROWS, y, loss=lambda prediction, _: prediction, lr=0, metrics=[record], **options)
    return seen


def test_each_row_is_used_once_an_epoch_in_a_fresh_order(compile):
    first, second = rows_used(epochs=2, compile=compile)
    assert sorted(first) == sorted(second) == list(ROWS)
    assert list(ROWS) != first != second
    assert rows_used(shuffle=False, compile=compile) == [list(ROWS)]


def test_a_short_batch_counts_by_its_rows(compile):
    history = fit(Identity(), [1, 1, 1, 1, 6], [0] * 5, loss=losses.mae, lr=0, batch_size=4, compile=compile)
    assert history["loss"] == [2]


@pytest.mark.parametrize(("kind", "steps"), [(optim.SGD, 2), (optim.GradientDescent, 1)])
def test_the_default_batch_is_32_rows_or_all(kind, steps):
    model = seeded_network()
    fit(model, optimizer=(optimizer := kind(model.parameters())), batch_size=None, compile=False)
    assert optimizer.state_dict()["steps"] == steps


@pytest.mark.parametrize("y", [ROWS // 30, np.eye(4).repeat(30, axis=0)], ids=["labels", "one-hot"])
def test_a_split_is_random_and_stratified(compile, y):
    training, validation = map(np.array, rows_used(y, validation_split=0.25, compile=compile))
    assert sorted([*training, *validation]) == list(ROWS)
    assert sorted(np.bincount(validation // 30)) == [7, 7, 8, 8]
    assert len(set(np.diff(validation))) > 3


def test_without_shuffling_the_tail_is_held_out(compile):
    expected = [list(range(90)), list(range(90, 120))]
    assert rows_used(ROWS // 30, validation_split=0.25, shuffle=False, compile=compile) == expected


@pytest.mark.parametrize("y", [ROWS // 30, ROWS, ROWS / 7], ids=["classes", "counts", "amounts"])
def test_a_new_models_split_follows_the_seed(y):
    splits = []
    for seed in (1, None, 2, 1):
        if seed:
            tl.seed(seed)
        splits.append(rows_used(y, validation_split=0.25, compile=False)[1])
    assert splits[0] == splits[1] == splits[3] != splits[2]
    assert len(splits[0]) == len(splits[2]) == 30


def test_batch_norm_survives_a_last_batch_of_one_row(compile):
    model = busy_network()
    history = fit(model, X[:33], LABELS[:33], batch_size=32, epochs=2, compile=compile)
    assert is_finite(model) and np.isfinite(history["loss"]).all()


@pytest.mark.parametrize("kind", [list, lambda layers: dict(enumerate(layers))], ids=["list", "dict"])
def test_layers_in_a_plain_container_are_trained_and_saved(compile, tmp_path, kind):
    class Pair(nn.Module):
        def __init__(self):
            self.layers = kind([nn.Dense(2, 2), nn.Dense(2, 2)])

        def forward(self, x):
            return self.layers[1](self.layers[0](x))

    def numbers(model):
        return np.concatenate([parameter.numpy().ravel() for parameter in model.parameters()])

    model, other = Pair(), Pair()
    before = numbers(model)
    fit(model, X[:, :2], X[:, 1:], loss=losses.mse, compile=compile)
    tl.save(tmp_path / "pair", model)
    tl.load(tmp_path / "pair", other)
    assert np.count_nonzero(numbers(model) != before) == len(before) == 12
    assert_equal(numbers(other), numbers(model))


def test_a_frozen_layer_keeps_its_weights_and_statistics(compile):
    model = busy_network()
    before = model.state_dict()
    model[:2].freeze()
    fit(model, optimizer=optim.AdamW(model.parameters()), compile=compile)
    assert [name for name, value in model.state_dict().items() if (value != before[name]).any()] == [
        "3.weight",
        "3.bias",
    ]


def test_old_gradients_modes_and_no_grad_make_no_difference(compile):
    plain = seeded_network()
    fit(plain, compile=compile)
    model = seeded_network().eval()
    model(X).sum().backward()
    with tl.no_grad():
        fit(model, compile=compile)
    assert_equal(model.state_dict(), plain.state_dict())
    assert not model.training


@pytest.mark.parametrize("loss", [losses.mae, lambda prediction, target: abs(prediction - target)])
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"sample_weight": [1, 2, 0, 4]}, [1, 2, 0, 4]),
        ({"class_weight": {1: 3}}, [1, 1, 1, 3]),
        ({"class_weight": "balanced"}, [2 / 3, 2 / 3, 2 / 3, 2]),
        ({"class_weight": {1: 3}, "sample_weight": [1, 2, 0, 4]}, [1, 2, 0, 12]),
    ],
)
def test_training_is_weighted_and_validation_is_not(compile, loss, options, weights):
    x, y, costs = [1.0, 2, 3, 11], [0, 0, 0, 1], np.array([1, 2, 3, 10])
    model = Identity()
    history = fit(model, x, y, loss=loss, validation_data=(x, y), compile=compile, **options)
    assert history["loss"] == [pytest.approx(costs @ weights / 4)]
    assert model.offset.item() == pytest.approx(-0.1 * sum(weights) / 4)
    assert history["val_loss"] == [pytest.approx(4 + model.offset.item())]


STEPS = np.eye(4, dtype=int)[[0, 1, 2, 3, 3, 1]]


@pytest.mark.parametrize("labels", [STEPS, STEPS[..., None], np.eye(2)[STEPS]], ids=["labels", "column", "one-hot"])
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"class_weight": {1: 5}}, 1 + 4 * STEPS),
        ({"class_weight": "balanced"}, np.where(STEPS, 2, 2 / 3)),
        ({"class_weight": {1: 5}, "sample_weight": np.arange(6)}, (1 + 4 * STEPS) * np.arange(6)[:, None]),
    ],
)
def test_class_weights_apply_to_each_step_of_a_sequence(compile, labels, options, weights):
    logits = X.ravel()[:48].reshape(6, 4, 2)
    costs = losses.cross_entropy(logits, STEPS, reduction="none").numpy()
    history = fit(Identity(), logits, labels, lr=0, compile=compile, **options)
    assert history["loss"] == [pytest.approx((costs * weights).mean())]


@pytest.mark.parametrize(
    ("loss", "shape", "class_weight", "weights"),
    [
        (losses.binary_cross_entropy_with_logits, (6, 4), {1: 5}, 1 + 4 * STEPS),
        (losses.binary_cross_entropy_with_logits, (6, 4, 1), {1: 5}, 1 + 4 * STEPS),
        (losses.binary_cross_entropy_with_logits, (6, 4), {3: 5}, 1 + 4 * STEPS[:, 3:]),
        (losses.cross_entropy, (6, 4), {1: 5}, 1 + 4 * STEPS[:, 1]),
    ],
)
@pytest.mark.parametrize("is_source", [False, True])
def test_the_output_and_the_loss_say_whether_rows_are_one_hot(is_source, loss, shape, class_weight, weights):
    logits = X.ravel()[:24].reshape(shape)
    costs = loss(logits, STEPS, reduction="none").numpy().squeeze()
    data = ([(logits, STEPS)], None) if is_source else (logits, STEPS)
    history = fit(Identity(), *data, loss=loss, lr=0, class_weight=class_weight, compile=False)
    assert history["loss"] == [pytest.approx((costs * weights).mean())]


def test_ignored_labels_count_neither_in_the_loss_nor_in_the_accuracy(compile):
    labels = np.where(np.arange(48) < 20, -1, np.roll(LABELS, 1))
    loss = partial(losses.cross_entropy, ignore_index=-1)
    history = fit(Identity(), X, labels, loss=loss, lr=0, shuffle=False, metrics="accuracy", compile=compile)
    assert history["loss"] == [pytest.approx(losses.cross_entropy(X[20:], labels[20:]).item())]
    assert history["accuracy"] == [(labels == LABELS)[20:].mean()]


class TwoWays(nn.Module):
    def __init__(self):
        self.embedding, self.layer = nn.Embedding(3, 3), nn.Dense(3, 4)

    def forward(self, x, category):
        output = self.layer(x + self.embedding(category))
        return {"amount": output[:, 0], "class": output[:, 1:]}


def test_several_inputs_and_outputs(compile):
    def loss(output, target):
        return losses.mse(output["amount"], target["amount"]) + losses.cross_entropy(output["class"], target["class"])

    model, targets = TwoWays(), {"class": LABELS, "amount": AMOUNTS}
    history = fit(model, (X, LABELS), targets, loss=loss, epochs=60, validation_split=0.25, compile=compile)
    assert history["val_loss"][-1] < 0.2
    assert_allclose(tl.predict(model, (X, LABELS))["amount"], model(X, LABELS)["amount"].numpy(), atol=1e-6)


def test_a_built_in_loss_is_summed_over_outputs(compile):
    model = nn.Sequential(Identity(), lambda x: (x, 2 * x))
    assert fit(model, [1.0], ([0], [0]), loss=losses.mse, compile=compile)["loss"] == [5]


FEATURES = {
    "plain": lambda model: {},
    "weights": lambda model: {"class_weight": "balanced", "sample_weight": abs(AMOUNTS)},
    "smoothing": lambda model: {"loss": partial(losses.cross_entropy, label_smoothing=0.1)},
    "huber": lambda model: {"loss": losses.huber, "y": X, "metrics": ["mae", "r2"]},
    "kl_divergence": lambda model: {"loss": losses.kl_divergence, "y": tl.softmax(X)},
    "AdamW": lambda model: {"optimizer": optim.AdamW(model.parameters(), optim.schedules.one_cycle(0.1, 9))},
    "Nesterov": lambda model: {"optimizer": optim.MomentumSGD(model.parameters(), nesterov=True, clip_norm=0.1)},
    "plateau": lambda model: {"callbacks": tl.callbacks.ReduceLROnPlateau(patience=1, min_delta=10)},
}


@pytest.mark.parametrize("feature", FEATURES.values(), ids=FEATURES)
def test_compiled_training_equals_eager_training(feature):
    outcomes = []
    for compile in (False, True):
        tl.seed(1)
        model = busy_network().astype(np.float64)
        options = {"epochs": 3, "validation_split": 0.25, "metrics": ["accuracy"], "compile": compile}
        outcomes.append(fit(model, **options | feature(model)) | model.state_dict() | {"next": tl.random.random(2)})
    for name, expected in outcomes[0].items():
        assert_allclose(outcomes[1][name], expected, rtol=1e-9, atol=1e-12, err_msg=name)


def test_more_epochs_need_no_more_compiling(compilations):
    callbacks = [tl.callbacks.EarlyStopping(), tl.callbacks.ReduceLROnPlateau(patience=1, min_delta=10)]
    fit(busy_network(), epochs=5, callbacks=callbacks, compile=True)
    assert len(compilations) == 1


class Skipping(nn.Module):
    def forward(self, x):
        return x if np.random.rand() < 0.1 else np.tanh(x)


class Counting(nn.Module):
    def __init__(self):
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x / self.calls


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize("layer", [Skipping, Counting, Branching])
def test_what_cannot_be_compiled_runs_eagerly_and_says_why_once(layer):
    def trained(compile):
        np.random.seed(0)
        model = nn.Sequential(seeded_network(), layer())
        return fit(model, epochs=3, compile=compile), model.state_dict()

    with pytest.warns(UserWarning, match="runs eagerly") as warned:
        history, weights = trained(None)
    assert len(warned) == 1 and not history.compiled
    assert_equal((history, weights), trained(False))
    with pytest.raises(tl.TraceError):
        trained(True)


def test_divergence_is_reported_and_leaves_finite_weights(compile):
    model = seeded_network(1)
    with pytest.raises(tl.DivergenceError, match=r"diverged in epoch \d.*learning rate of 1e\+06"):
        fit(model, X, AMOUNTS, loss=losses.mse, lr=1e6, epochs=20, compile=compile)
    assert is_finite(model)


def test_a_weight_that_overflows_in_the_last_step_is_caught(compile):
    model = seeded_network(1)
    before = model.state_dict()
    with pytest.raises(tl.DivergenceError, match="a weight"):
        fit(model, X[:16], 1e6 * AMOUNTS[:16], loss=losses.mse, lr=1e37, compile=compile)
    assert_equal(model.state_dict(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": optim.SGD([nn.Parameter(1.0)])}, "none of this model's parameters"),
        ({"optimizer": optim.Adam}, r"optim.Adam\(model.parameters\(\)\)"),
        ({"loss": "crossentropy"}, "Unknown loss.*cross_entropy"),
        ({"loss": lambda prediction, target: prediction.mean().item()}, "must return a Tensor"),
        ({"loss": lambda prediction, target: tl.Tensor(1.0, requires_grad=True)}, "nothing would be learned"),
        ({"loss": lambda prediction, target: prediction[:, :1] - target}, "one value a row"),
        ({"loss": lambda prediction, target: prediction.mean(), "sample_weight": LABELS}, "so that weights can apply"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"metrics": ["acuracy"]}, "Unknown metric 'acuracy'"),
        ({"validation_split": 20}, "a fraction"),
        ({"validation_split": 0.001}, "leaves none"),
        ({"validation_split": 0.2, "validation_data": (X, LABELS)}, "not both"),
        ({"validation_data": (X[:, :2], LABELS)}, r"validation x has shape \(48, 2\), but x has \(48, 3\)"),
        ({"validation_data": (X, LABELS + 1)}, "Label 3 in row .* of validation y"),
        ({"validation_data": (X, X[:, :2] > 0)}, r"validation y has shape \(48, 2\)"),
        ({"validation_data": X}, "validation"),
        ({"sample_weight": AMOUNTS}, "at least 0"),
        ({"class_weight": {"cat": 2}}, "whole-number labels"),
        ({"class_weight": np.ones(3)}, "'balanced' or a dict"),
        ({"y": 5 * X, "loss": "mse", "metrics": "accuracy"}, "use 'mae' or 'r2'"),
        ({"class_weight": "auto"}, "'balanced' or a dict"),
        ({"callbacks": [tl.callbacks.EarlyStopping]}, r"EarlyStopping\(\)"),
        ({"callbacks": [lambda logs: None]}, r"\(epoch, logs\)"),
        ({"callbacks": [tl.callbacks.EarlyStopping("val_loss")]}, "Cannot monitor 'val_loss'"),
        ({"resume": True}, "needs checkpoint"),
    ],
)
def test_mistakes_are_named_before_anything_is_learned(options, message):
    model = seeded_network()
    before = model.state_dict()
    with pytest.raises((ValueError, TypeError), match=message):
        fit(model, **options)
    assert_equal(model.state_dict(), before)
