"""One program serves an axis that varies, and versions share their memory."""

import gc
import tracemalloc
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_lite as tl
from tinygrad_lite import losses, nn, optim
from tinygrad_lite.compiler import pipeline
from tinygrad_lite.jit import function

# Among them are the batch size, the width and other extents of the models, with which constants coincide.
LENGTHS = [11, 13, 9, 4, 8, 16, 2, 3, 32, 21]


@pytest.fixture
def programs(monkeypatch):
    """A list that gains an item for each program that is planned."""
    made = []
    monkeypatch.setattr(pipeline, "_programs", type(pipeline._programs)())
    monkeypatch.setattr(pipeline, "observers", [*pipeline.observers, lambda name, _: name == "tile" and made.append(1)])
    return made


class Classifier(nn.Module):
    def __init__(self, body, sparse):
        self.tokens, self.places = nn.Embedding(500, 8, sparse=sparse), nn.Embedding(64, 8)
        self.body, self.head = body, nn.Dense(8, 3)

    def forward(self, x):
        hidden = self.body(self.tokens(x) + self.places(np.arange(x.shape[1])))
        return self.head((hidden[0] if isinstance(hidden, tuple) else hidden).mean(axis=1))


def training_step(body, sparse):
    tl.seed(0)
    model = Classifier(body(), sparse).astype(np.float64)
    optimizer = optim.Adam(model.parameters(), 0.01, eps=1e-3)

    def step(x, y):
        (loss := losses.cross_entropy(model(x), y)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


@pytest.mark.parametrize(
    ("body", "sparse"),
    [(lambda: nn.TransformerEncoderLayer(8, 2, 16), False), (lambda: nn.LSTM(8, 4, bidirectional=True), True)],
    ids=["transformer", "lstm"],
)
def test_training_on_many_lengths_takes_two_programs(body, sparse, programs):
    rng = np.random.default_rng(0)
    batches = [(rng.integers(500, size=(4, length)), rng.integers(3, size=4)) for length in LENGTHS * 2]
    step = training_step(body, sparse)
    expected = [step(*batch).item() for batch in batches]
    step = tl.jit(training_step(body, sparse))
    assert_allclose([step(*batch).item() for batch in batches], expected, rtol=1e-9)
    assert len(programs) == 2


def test_strides_and_pooling_need_no_program_for_each_remainder(programs):
    layers = nn.Conv1d(1, 2, 5, 2, 2), nn.Conv1d(2, 2, 3, 2, 1), nn.MaxPool1d(2), nn.AvgPool1d(2)
    model = nn.Sequential(*layers).astype(np.float64)
    gradient = tl.grad(lambda x: (model(x) ** 2).sum())
    compiled = tl.jit(gradient)
    for x in [tl.Tensor(np.sin(np.arange(length))[None, None]) for length in (35, 64, 81, *range(48, 64))]:
        assert_allclose(compiled(x).numpy(), gradient(x).numpy(), atol=1e-12)
    assert len(programs) <= 4


def test_a_loop_may_stack_the_gradient_of_a_slice_that_is_whole():
    def step(carry, row):
        _, pull = tl.vjp(lambda x: x[:4], np.tile(row, 2))
        return carry, pull(np.concatenate([row, 2 * row, 3 * row])[2:])

    def stacked(x):
        return tl.scan(step, 0.0, x)[1]

    x = tl.Tensor(np.arange(6.0).reshape(3, 2))
    assert_allclose(tl.jit(stacked)(x)[0].numpy(), stacked(x)[0].numpy())


def test_a_mean_counts_only_real_elements(programs):
    mean = tl.jit(lambda x: x.mean())
    assert [mean(np.arange(1.0, length + 1)) for length in LENGTHS] == [(length + 1) / 2 for length in LENGTHS]
    assert len(programs) == 3


@pytest.mark.parametrize(
    "special",
    [
        lambda x: -x if len(x) == 21 else x + 0,
        lambda x: x * (2 if len(x) * 3 == 48 else 1),
        lambda x: x[-10:] * 2,
        lambda x: x[: len(x) // 8 + 1] * 2,
        lambda x: sum(each for each in x[:12]),
        lambda x: x + np.full(len(x), len(x) > 20),
        lambda x: x[:: -1 if len(x) > 15 else 1] * 2,
    ],
)
def test_python_may_do_anything_with_an_extent(special):
    compiled = tl.jit(special)
    for x in [np.arange(1.0, length + 1) for length in (*LENGTHS, 1, 0)]:
        np.testing.assert_array_equal(compiled(x), special(x))


def test_a_rare_kind_of_graph_gets_a_polymorphic_program_too(programs):
    compiled = tl.jit(lambda x: (x + x if len(x) % 4 else -x).sum())
    assert [compiled(np.ones(n)) for n in range(21, 60)] == [2 * n if n % 4 else -n for n in range(21, 60)]
    assert len(programs) == 5


def test_two_axes_may_vary_together_and_then_apart(programs):
    product = tl.jit(lambda a, b: a @ b.T)
    for rows, columns in [(5, 5), (6, 6), (7, 7), (9, 9), (9, 5), (4, 11), (13, 6), (8, 8)]:
        a, b = np.arange(3.0 * rows).reshape(-1, 3), np.arange(3.0 * columns).reshape(-1, 3)
        np.testing.assert_array_equal(product(a, b), a @ b.T)
    assert len(programs) == 4


def test_an_error_names_the_extent_of_its_own_call():
    pick = tl.jit(lambda x, index: x[index])
    for length in LENGTHS:
        assert pick(np.arange(length), np.array(-1)) == length - 1
        with pytest.raises(IndexError, match=f"index {length} .* size {length}"):
            pick(np.arange(length), np.array(length))


def test_a_changed_value_is_seen_at_every_length():
    settings = {"power": 2}
    total = tl.jit(lambda x: (x ** settings["power"]).sum())
    for settings["power"] in 2, 3, 2:
        assert [total(np.full(n, 2.0)) for n in LENGTHS] == [n * 2.0 ** settings["power"] for n in LENGTHS]


def test_a_function_with_opaque_effects_has_them_once_a_call(tmp_path):
    def logged(x):
        with open(tmp_path / "log", "a") as file:
            file.write(f"{len(x)} ")
        return x * 2

    compiled = tl.jit(logged)
    with pytest.warns(RuntimeWarning, match="every call"):
        for length in LENGTHS[:5]:
            compiled(np.ones(length))
    assert (tmp_path / "log").read_text().split() == list(map(str, LENGTHS[:5]))


def test_a_host_call_may_run_another_version():
    @tl.jit
    def doubled_sum(x):
        twice = np.tanh(x[:, None] * np.ones(300)).sum(axis=1)
        return (twice + inner(twice)).sum() + twice.max()

    inner = tl.custom_gradient(lambda x: (x * 0 + (doubled_sum(np.ones(2)) if len(x) > 2 else 0), lambda g: g))
    small = 900 * np.tanh(1)
    assert_allclose(doubled_sum(np.ones(4)), 4 * small + 1500 * np.tanh(1))


def held_bytes(run):
    gc.collect()
    tracemalloc.start()
    try:
        kept = run()
        gc.collect()
        return tracemalloc.get_traced_memory()[0] if kept else 0
    finally:
        tracemalloc.stop()


def test_memory_follows_the_largest_shape():
    def run(lengths):
        weight = nn.Parameter(np.ones((500, 500)))

        @tl.jit
        def step(x):
            (scores := tl.softmax((x @ weight) @ x.T, -1) * 1.0).sum().backward()
            return scores

        for length in lengths:
            step(np.ones((length, 500)))
            weight.assign(weight.numpy() + 1)
            weight.grad = None
        return step

    run(range(398, 401))  # Loads the compiler, and the machine code.
    assert held_bytes(lambda: run(range(391, 401))) < 1.25 * held_bytes(lambda: run(range(398, 401)))


def test_the_constants_of_many_shapes_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(function, "_CONSTANT_BYTES", 1 << 20)

    def run(lengths):
        total = tl.jit(lambda x: (x * np.tri(len(x))).sum())
        assert [total(np.ones(n)) for n in lengths] == [n * (n + 1) / 2 for n in lengths]
        return total

    run(range(300, 303))
    assert held_bytes(lambda: run([*range(300, 330), 300])) < 1.5 * held_bytes(lambda: run(range(320, 330)))


def test_a_position_as_a_python_integer_gets_one_warning():
    cache, look = tl.Tensor(np.arange(30.0)), tl.jit(lambda position: cache[position])
    with pytest.warns(RuntimeWarning, match=r"Python integer.*np\.int64") as caught:
        assert [look(n).item() for n in range(30)] == list(range(30))
    assert len(caught) == 1 and caught[0].filename == __file__


def test_cycling_through_more_versions_than_are_kept_gets_one_warning(monkeypatch):
    monkeypatch.setattr(function, "KEPT_CALLS", 4)
    total = tl.jit(lambda x: x.sum())
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [total(np.ones(n)) for n in [*range(5, 11)] * 4] == [*range(5, 11)] * 4
    assert len(caught) == 1 and "Pad inputs" in str(caught[0].message)


def test_tracing_earlier_shapes_leaves_python_values_as_the_call_did():
    notes = {}

    @tl.jit
    def total(x):
        notes["length"] = len(x)
        return x.sum()

    for length in LENGTHS:
        assert total(np.ones(length)) == notes["length"] == length
