"""A model is never validated on rows that it has trained on."""

import numpy as np
import pandas as pd
import pytest

import tinygrad_lite as tl
from tests.training.runs import Identity, fit
from tinygrad_lite import nn, optim

ROWS = np.arange(400)


def sides(model, x, y=None, validation_split=0.25, **options):
    """The values of `x` that were trained on, and those that were validated on."""
    seen = []

    def record(y_true, y_pred):
        seen.append(sorted(y_pred.ravel().astype(int).tolist()))
        return 0

    options |= {"loss": lambda prediction, _: prediction, "metrics": [record], "batch_size": 1000, "compile": False}
    fit(model, x, np.ravel(x) % 3 if y is None else y, lr=0, validation_split=validation_split, **options)
    return seen


def reloaded(model, folder, fresh):
    tl.save(folder / "model", model)
    tl.seed(1)
    tl.load(folder / "model", fresh)
    return fresh


def test_random_labels_stay_unlearnable_after_saving_and_loading(compile, tmp_path):
    rng = np.random.default_rng(0)
    x, y, order = rng.normal(size=(300, 30)), rng.integers(2, size=300), rng.permutation(300)[:280]

    def train(model, x, y, epochs):
        options = {"optimizer": optim.Adam(model.parameters(), 0.01), "metrics": "accuracy", "batch_size": 60}
        return fit(model, x, y, validation_split=0.2, epochs=epochs, compile=compile, **options)

    train(model := nn.MLP([30, 64, 2]), x, y, 40)
    history = train(reloaded(model, tmp_path, nn.MLP([30, 64, 2])), x[order], y[order], 1)
    assert history["accuracy"][0] > 0.95 and history["val_accuracy"][0] < 0.65


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (ROWS[::-1], None),
        (ROWS[100::2], None),
        (np.arange(-200, 600), None),
        (np.tile(ROWS, 3), None),
        (ROWS, ROWS % 7),
        (ROWS, ROWS / 7),
        (pd.DataFrame({"row": ROWS.astype(np.float32)}), None),
    ],
    ids=["reordered", "dropped", "added", "copied", "relabelled", "other targets", "frame"],
)
def test_a_row_keeps_its_side(tmp_path, x, y):
    trained, held = sides(model := Identity(), ROWS)
    assert len(held) == 100
    trained_later, held_later = sides(reloaded(model, tmp_path, Identity()), x, y)
    assert not set(trained) & set(held_later) and not set(held) & set(trained_later)
    assert len(held_later) == pytest.approx(len(x) / 4, rel=0.3)


def test_the_split_of_a_part_counts_for_a_model_built_on_it():
    expected = sides(body := Identity(), ROWS)
    tl.seed(1)
    assert sides(nn.Sequential(body, Identity()), ROWS) == expected


def test_a_common_row_is_on_both_sides():
    trained, held = sides(Identity(), ROWS % 4)
    assert set(trained) == set(held) == {0, 1, 2, 3}


def test_the_fraction_may_shrink_but_grows_only_on_new_rows():
    _, held = sides(model := Identity(), ROWS)
    assert set(sides(model, ROWS, validation_split=0.1)[1]) < set(held)
    with pytest.raises(ValueError, match="rows that it has trained on"):
        sides(model, ROWS)
    assert len(sides(model, ROWS + 400, validation_split=0.5)[1]) == 200


def test_a_call_that_trains_nothing_fixes_no_split():
    model = Identity()
    with pytest.raises(ValueError, match="at least 0"):
        sides(model, ROWS, sample_weight=-ROWS)
    assert len(sides(model, ROWS, validation_split=0.5)[1]) == 200


def test_the_hashes_that_files_rely_on_never_change():
    assert sides(Identity(), ROWS[:20])[1] == [2, 4, 12, 16, 18]
