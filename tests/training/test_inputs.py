"""Data as people have it, and data that cannot be used."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import sparse

import tinygrad_lite as tl
from tests.training.runs import LABELS, X, fit, seeded_network
from tinygrad_lite import losses, nn, optim

PIXELS = np.random.default_rng(0).integers(256, size=(48, 3)).astype(np.uint8)
NAMES = ["red", "green", "blue"]
INDEX = np.random.default_rng(0).permutation(48)
FRAME = pd.DataFrame(X, columns=NAMES)


def mapped(array, folder):
    np.save(folder / "array.npy", array)
    return np.load(folder / "array.npy", mmap_mode="r")


FORMS = {
    "bytes": lambda folder: (PIXELS.copy(), LABELS.astype(np.uint8)),
    "lists": lambda folder: (PIXELS.tolist(), LABELS.tolist()),
    "a list of rows": lambda folder: (list(PIXELS), list(LABELS)),
    "half precision": lambda folder: (PIXELS.astype(np.float16), LABELS.astype(np.float16)),
    "big-endian": lambda folder: (PIXELS.astype(">f8"), LABELS.astype(">i2")),
    "objects": lambda folder: (PIXELS.astype(object), LABELS.astype(object)),
    "read-only": lambda folder: (np.broadcast_to(PIXELS, PIXELS.shape), np.broadcast_to(LABELS, 48)),
    "strided": lambda folder: (np.asfortranarray(PIXELS[::-1].repeat(2, axis=1))[::-1, ::2], LABELS.repeat(2)[::2]),
    "memory map": lambda folder: (mapped(PIXELS, folder), LABELS),
    "Tensors": lambda folder: (tl.Tensor(PIXELS), tl.Tensor(LABELS)),
    "one-hot": lambda folder: (PIXELS, pd.get_dummies(LABELS)),
    "pandas": lambda folder: (pd.DataFrame(PIXELS, INDEX), pd.Series(LABELS, INDEX)),
    "pandas, mixed": lambda folder: (
        pd.DataFrame(PIXELS).astype({0: "Int64", 1: float, 2: "category"}),
        pd.DataFrame({"label": LABELS}),
    ),
    "Polars": lambda folder: (pl.DataFrame(PIXELS).cast({"column_1": pl.Float64}), pl.Series(LABELS)),
    "Arrow": lambda folder: (pa.table(list(PIXELS.T), NAMES), pa.chunked_array([LABELS[:9], LABELS[9:]])),
    "Arrow records": lambda folder: (pa.record_batch(list(PIXELS.T), NAMES), pa.array(LABELS)),
    "pandas, one name": lambda folder: (pd.DataFrame(PIXELS, INDEX + 99, ["a"] * 3), pd.Series(LABELS)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_form_trains_as_a_plain_float_copy_does(compile, tmp_path, form):
    def outcome(x, y):
        model = nn.Sequential(lambda x: (x - 128) / 128, seeded_network())
        history = fit(model, x, y, validation_split=0.25, compile=compile)
        return [*history["loss"], *history["val_loss"], *tl.predict(model, x).ravel()]

    x, y = form(tmp_path)
    assert_allclose(outcome(x, y), outcome(PIXELS.astype(np.float32), LABELS), atol=1e-6)
    assert_equal(np.asarray(x, float), PIXELS)


def test_booleans_are_inputs_and_labels(compile):
    def outcome(kind):
        model = seeded_network(2)
        return fit(model, (X > 0).astype(kind), (LABELS == 0).astype(kind), metrics="accuracy", compile=compile)

    assert outcome(bool) == outcome(np.float32)


def test_the_largest_unsigned_integers_stay_positive():
    assert tl.predict(nn.Sequential(), np.uint64([2**63, 1])).tolist() == [2**63, 1]


def changed(array, place, value):
    array = array.astype(np.result_type(array, type(value)))
    array[place] = value
    return array


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (changed(X, (41, 2), np.nan), LABELS, "x has NaN in row 41, column 2.*fillna"),
        (X, changed(LABELS, 7, np.inf), "y has infinity in row 7"),
        (FRAME.assign(blue=pd.array([1] * 47 + [None])), LABELS, "NaN in row 47, column 'blue'"),
        (pl.DataFrame({"a": [True, None], "b": [1, 2]}), [0, 1], "NaN in row 1, column 'a'"),
        (pa.table({"a": pa.array([5, None]).dictionary_encode()}), [0, 1], "NaN in row 1, column 'a'"),
        (changed(X.astype(float), (41, 2), -1e39), LABELS, r"-1e\+39 in row 41, column 2.*float32.*astype"),
        (FRAME, pd.Series(LABELS, INDEX), r"x and y have the same labels in different orders.*loc.*to_numpy"),
        (np.ma.masked_equal([[1, 2], [3, 4]], 3), [0, 1], "NaN in row 1, column 0"),
        (FRAME.assign(green="no"), LABELS, "Column 'green' of x holds text.*get_dummies"),
        (pl.DataFrame({"town": ["Ayr"]}), [0], "Column 'town' of x holds text"),
        (pd.DataFrame({"a": ["7.4", "#DIV/0!"]}), [0, 1], "'#DIV/0!' in row 1.*to_numeric"),
        ([[1, 2], [3, "?"]], [0, 1], "text, such as '\\?' in row 1, column 1"),
        (FRAME.assign(red=pd.Timestamp(2020, 1, 1)), LABELS, "Column 'red' of x holds datetime"),
        (X, np.array(NAMES)[LABELS], "y holds text.*return_inverse"),
        (X, LABELS[:40], "x has 48, y has 40"),
        ([[1, 2, 3], [1, 2]], [0, 1], "row 1 has 2 values and row 0 has 3"),
        (X[:0], LABELS[:0], "x has no rows"),
        (X.astype(complex), LABELS, "not real numbers"),
        (sparse.csr_array(X), LABELS, r"toarray\(\)"),
        (pl.LazyFrame(X), LABELS, r"collect\(\)"),
        (pd.DataFrame({"vector": list(X)}), LABELS, "Column 'vector' of x holds arrays"),
        (X, tuple(LABELS), r"pass list\(y\)"),
        (X, None, "y is missing"),
        ("data.csv", LABELS, "must be an array"),
        (X[:, :2], LABELS, r"needs 3 features.*\(16, 2\)"),
        (X, changed(LABELS, 47, 3), "Label 3 in row 47 of y.*0 to 2"),
        (X, changed(LABELS, 47, -1), "Label -1 in row 47 of y.*0 to 2"),
        (X, changed(LABELS, 47, 1.5), "Label 1.5 in row 47"),
        (X, changed(np.eye(3)[LABELS], (47, 0), 2), r"\[0, 1\], but y has 2.0 in row 47"),
    ],
)
def test_unusable_data_is_refused_before_any_step(compile, x, y, message):
    class Forbidden(optim.SGD):
        def step(self):
            pytest.fail("A step was taken.")

    model = seeded_network()
    with pytest.raises((ValueError, TypeError), match=message):
        fit(model, x, y, optimizer=Forbidden(model.parameters()), shuffle=False, compile=compile)


@pytest.mark.parametrize("label", [4, -1])
def test_a_bad_label_late_in_a_source_undoes_the_epoch(compile, label):
    model = seeded_network(4)
    before = model.state_dict()
    with pytest.raises(tl.RangeError, match=f"(?s)Label {label} .*0 to 3.*batch 5"):
        fit(model, [(X, LABELS)] * 5 + [(X, changed(LABELS, 47, label))], None, compile=compile)
    assert_equal(model.state_dict(), before)


def test_nothing_is_learned_from_the_batch_with_a_bad_index(compile):
    model, expected = (nn.Embedding(3, 3, initializer=nn.init.ones) for _ in range(2))
    with pytest.raises(IndexError, match=r"Index 3 .*0 to 2"):
        fit(model, changed(LABELS, 47, 3), shuffle=False, compile=compile)
    fit(expected, LABELS[:32], LABELS[:32], shuffle=False, compile=compile)
    assert_equal(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("convert", [lambda frame: frame, lambda frame: pl.DataFrame(frame.to_dict("list"))])
@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME[NAMES[::-1]], "the order is"),
        (FRAME.rename(columns={"red": "pink"}), r"missing \['red'\], unexpected \['pink'\]"),
    ],
)
def test_other_columns_than_in_fit_are_refused_also_after_loading(tmp_path, convert, frame, message):
    model, loaded = seeded_network(), seeded_network()
    fit(model, convert(FRAME), compile=False)
    tl.save(tmp_path / "model", model)
    tl.load(tmp_path / "model", loaded)
    assert_equal(tl.predict(loaded, FRAME), tl.predict(model, X))
    for attempt in (tl.predict, lambda model, x: tl.evaluate(model, x, LABELS, loss="cross_entropy")):
        with pytest.raises(ValueError, match=message):
            attempt(loaded, convert(frame))
    with pytest.raises(ValueError, match=message):
        fit(model, FRAME, validation_data=(convert(frame), LABELS))


def test_indexes_are_compared_wherever_rows_are_paired():
    model, shuffled = seeded_network(), pd.Series(LABELS).loc[INDEX]
    for attempt in (
        lambda: fit(model, FRAME, sample_weight=shuffled),
        lambda: fit(model, validation_data=(FRAME, shuffled)),
        lambda: fit(model, [(FRAME, shuffled)], None),
        lambda: tl.evaluate(model, FRAME, shuffled, loss="cross_entropy"),
        lambda: tl.predict(model, (FRAME, shuffled)),
    ):
        with pytest.raises(ValueError, match="same labels in different orders"):
            attempt()
    assert fit(model, FRAME, shuffled.loc[FRAME.index], compile=False) == fit(seeded_network(), compile=False)


def test_target_columns_in_another_order_are_refused(tmp_path):
    model, loaded, swapped = seeded_network(), seeded_network(), FRAME[NAMES[::-1]]
    fit(model, X, FRAME, loss="mse", validation_data=(X, FRAME.add_prefix("new ")), compile=False)
    fit(model, X, FRAME, loss="mse", compile=False)
    tl.save(tmp_path / "model", model)
    tl.load(tmp_path / "model", loaded)
    for attempt in (
        lambda: fit(seeded_network(), X, FRAME, loss="mse", validation_data=(X, swapped)),
        lambda: fit(seeded_network(), X, FRAME, loss="mse", validation_data=[(X, swapped)], compile=False),
        lambda: fit(seeded_network(), [(X, FRAME), (X, swapped)], None, loss="mse", compile=False),
        lambda: fit(loaded, X, swapped, loss="mse"),
        lambda: fit(loaded, [(X, swapped)], None, loss="mse"),
        lambda: tl.evaluate(loaded, X, swapped, loss="mse"),
    ):
        with pytest.raises(ValueError, match=r"the order is.*frame\[\['red', 'green', 'blue'\]\].*to_numpy"):
            attempt()


@pytest.mark.parametrize("rows", [48, 9000])
def test_a_number_beyond_float32_is_refused_only_by_such_a_model(rows):
    model, good = seeded_network(), np.resize(X, (rows, 3)).astype(float)
    large = changed(good, (41, 2), 1e39)
    for attempt in (
        lambda: tl.predict(model, large),
        lambda: tl.predict(model, pd.DataFrame(large)),
        lambda: tl.evaluate(model, good, large, loss="mse"),
        lambda: fit(model, good, good, loss="mse", validation_data=(large, good)),
        lambda: fit(model, [(large, good)], None, loss="mse"),
    ):
        with pytest.raises(ValueError, match=r"1e\+39 in row 41, column '?2"):
            attempt()
    assert np.isfinite(tl.predict(model.astype(np.float64), large)).all()


class Refilled:
    """A source that yields the same two arrays each time, with new contents."""

    def __iter__(self):
        x, y = X[:16].copy(), LABELS[:16].copy()
        for start in range(0, 48, 16):
            x[...], y[...] = X[start : start + 16], LABELS[start : start + 16]
            yield x, y


def test_a_source_trains_as_its_rows_do(compile):
    def outcome(x, y, validation):
        model = seeded_network()
        metrics = {"first": lambda y_true, y_pred: y_true[:16].sum() + y_pred[0, 0]}
        options = {"epochs": 2, "shuffle": False, "class_weight": {0: 2}, "metrics": metrics, "compile": compile}
        return list(fit(model, x, y, validation_data=validation, **options).values())

    assert_allclose(outcome(Refilled(), None, Refilled()), outcome(X, LABELS, (X, LABELS)), rtol=1e-6)


@pytest.mark.parametrize(
    "validation", [[X, LABELS], (X.tolist(), LABELS.tolist()), [(X[:24], LABELS[:24]), (X[24:], LABELS[24:])]]
)
def test_validation_data_is_a_pair_or_batches(validation):
    model = seeded_network()
    history = fit(model, validation_data=validation, lr=0, compile=False)
    assert history["val_loss"] == [pytest.approx(losses.cross_entropy(model(X), LABELS).item())]


def test_a_pytorch_data_loader_is_a_source():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(list(zip(X, LABELS, strict=True)), batch_size=16)
    assert fit(seeded_network(), loader, None) == fit(seeded_network(), shuffle=False)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (iter([(X, LABELS)]), {"epochs": 2}, "used up after one epoch"),
        ([], {}, "empty"),
        ([X, X], {}, r"must yield \(x, y\) batches"),
        ([(X, LABELS), (changed(X, (3, 0), np.nan), LABELS)], {}, "batch 1's x has NaN in row 3"),
        ([(X, LABELS)], {"validation_split": 0.5}, "pass validation_data"),
        ([(X, LABELS)], {"batch_size": 8}, "chooses its own rows"),
        ([(X, LABELS)], {"class_weight": "balanced"}, "pass a dict"),
    ],
)
def test_unusable_sources_are_refused(source, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(seeded_network(), source, None, compile=False, **options)


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("wrap", [mapped, lambda array, folder: pd.DataFrame(array)], ids=["memory map", "frame"])
def test_data_is_converted_a_little_at_a_time(tmp_path, wrap):
    x, y = wrap(np.ones((100_000, 100), np.uint8), tmp_path), np.zeros(100_000, np.uint8)
    model, as_floats = nn.MLP([100, 100, 2]), 100_000 * 100 * 4
    options = {"batch_size": 100, "validation_split": 0.1, "checkpoint": tmp_path / "run"}
    for call in (lambda: tl.predict(model, x), lambda: fit(model, x, y, **options)):
        assert peak_bytes(call) < as_floats / 4


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("compile", [True, False])
def test_large_arrays_that_the_step_gathers_from_train_like_any_other(dtype, compile):
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 4, (4500, 1000)).astype(dtype), rng.integers(3, size=4500)
    x.flags.writeable = False

    def train(x):
        tl.seed(0)
        model = nn.Dense(1000, 3)
        options = {"batch_size": 128, "validation_split": 0.1, "metrics": ["accuracy"], "verbose": False}
        optimizer = optim.SGD(model.parameters(), lr=1e-4)
        history = tl.fit(model, x, y, loss=losses.cross_entropy, optimizer=optimizer, compile=compile, **options)
        return model.weight.numpy(), history["accuracy"], history["val_loss"]

    for picked, copied in zip(train(x), train(np.asfortranarray(x)), strict=True):
        np.testing.assert_allclose(picked, copied, rtol=1e-5, atol=1e-7)


@pytest.mark.filterwarnings("ignore:fit runs eagerly")
@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.parametrize("last_step", [tl.relu, lambda x: x if x.sum() > 0 else -x], ids=["traced", "branching"])
def test_eager_validation_needs_no_more_memory_than_training(last_step, epochs):
    model = nn.Sequential(nn.Dense(1, 2), lambda x: tl.softmax(x @ x.mT).mean(axis=1), nn.Dense(256, 3), last_step)
    x, y = np.ones((64, 256, 1), np.float32), np.zeros(64, int)

    def train(**options):
        fit(model, x[:4], y[:4], batch_size=2, epochs=epochs, compile=False, **options)

    train(validation_data=(x[:1], y[:1]))  # This loads what is loaded on first use.
    assert peak_bytes(lambda: train(validation_data=(x, y))) < 1.2 * peak_bytes(train)
