"""A run that is cut off continues to the result of one that was not."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal

import tinygrad_lite as tl
from tests.training.resumable import run
from tests.training.runs import LABELS, X, fit, seeded_network
from tinygrad_lite import losses, nn, optim

ROOT = Path(__file__).parents[2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "run.safetensors"


@pytest.fixture(scope="module")
def unbroken():
    outcome = run(0, None, resume=None)
    assert 8 < outcome[0].epochs < 60  # It stops early, and after the last kill.
    return outcome


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL")
@pytest.mark.parametrize(
    "kills",
    [
        [("within an epoch", 2)],
        [("while writing", 1)],
        [("before renaming", 4), ("within an epoch", 5), ("while writing", 3)],
    ],
    ids=["in the first epoch", "in the first save", "again and again"],
)
def test_it_survives_kill_9(path, unbroken, kills):
    for moment, number in kills:
        command = [sys.executable, "-m", "tests.training.resumable", path, moment, str(number)]
        assert subprocess.run(command, cwd=ROOT).returncode == -signal.SIGKILL
    # Once there is a file, nothing may depend on the seed.
    assert_equal(run(1 if path.exists() else 0, path), unbroken)
    assert list(path.parent.iterdir()) == [path]


def test_it_may_be_cut_after_every_epoch(compile, path):
    expected = run(0, None, resume=None, compile=compile)
    for epochs in range(1, expected[0].epochs + 2):
        outcome = run(epochs - 1, path, epochs, compile=compile)
    assert_equal(outcome, expected)


def test_an_existing_file_needs_a_decision(path):
    first = fit(seeded_network(), checkpoint=path, epochs=2, compile=False)
    with pytest.raises(FileExistsError, match=r"resume=True.*resume=False"):
        fit(seeded_network(), checkpoint=path)
    assert fit(seeded_network(), checkpoint=path, resume=False, compile=False)["loss"] == first["loss"][:1]


def test_starting_over_keeps_the_file_until_an_epoch_is_saved(path):
    def interrupt(epoch, logs):
        raise KeyboardInterrupt

    fit(seeded_network(), checkpoint=path, epochs=2, compile=False)
    contents = path.read_bytes()
    for options in ({"y": LABELS + 1}, {"callbacks": interrupt}, {"lr": 1e38}):
        with pytest.raises((tl.RangeError, KeyboardInterrupt, tl.DivergenceError)):
            fit(seeded_network(), checkpoint=path, resume=False, compile=False, **options)
        assert path.read_bytes() == contents


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: nn.MLP([3, 9, 3]), lambda model: {}, "different model"),
        (lambda: nn.MLP([3, 8, 3], "tanh"), lambda model: {}, "different model.*relu.*tanh"),
        (seeded_network, lambda model: {"optimizer": optim.Adam(model.parameters())}, "of SGD, not of Adam"),
        (seeded_network, lambda model: {"callbacks": tl.callbacks.EarlyStopping()}, "its callbacks"),
        (seeded_network, lambda model: {"metrics": "accuracy"}, "its logs"),
        (seeded_network, lambda model: {"x": -X}, "its data: 48 rows with checksum"),
        (seeded_network, lambda model: {"y": np.append(LABELS[:-1], (LABELS[-1] + 1) % 3)}, "its data"),
        (seeded_network, lambda model: {"sample_weight": LABELS}, "its data"),
        (seeded_network, lambda model: {"class_weight": {np.int64(1): 2}}, "its class_weight: None, not {'1': 2.0}"),
        (seeded_network, lambda model: {"validation_data": (X, LABELS)}, "its validation_data"),
        (seeded_network, lambda model: {"validation_split": 0.5}, "its validation_split: 0.0, not 0.5"),
        (seeded_network, lambda model: {"batch_size": 8}, "its batch_size: 16, not 8"),
        (seeded_network, lambda model: {"shuffle": False}, "its shuffle"),
        (seeded_network, lambda model: {"loss": partial(losses.cross_entropy, label_smoothing=0.1)}, "loss was cross"),
        (seeded_network, lambda model: {"lr": 0.2}, "lr was 0.1, but is 0.2"),
        (seeded_network, lambda model: {"lr": optim.schedules.cosine(0.1, 9)}, r"but is cosine\(0.1, 9, 0.0\)"),
        (seeded_network, lambda model: {"optimizer": optim.SGD(model.parameters(), 0.1, clip_norm=1)}, "clip_norm"),
        (seeded_network, lambda model: {"optimizer": optim.SGD(model.parameters(), 0.1, weight_decay=1)}, "decay"),
        (seeded_network, lambda model: {"optimizer": optim.SGD(model.parameters()[::-1], 0.1)}, "parameter groups"),
        (seeded_network, lambda model: model[0].freeze() and {}, "model.0.frozen was False"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused_and_kept(path, make, options, message):
    fit(seeded_network(), checkpoint=path, compile=False)
    model, contents = make(), path.read_bytes()
    before = model.state_dict()
    with pytest.raises(tl.CheckpointError, match=message):
        fit(model, checkpoint=path, resume=True, epochs=2, **options(model))
    assert_equal((model.state_dict(), path.read_bytes()), (before, contents))


def test_a_saved_model_is_not_a_checkpoint(path):
    tl.save(path, seeded_network())
    with pytest.raises(tl.CheckpointError, match=r"written by tl\.save"):
        fit(seeded_network(), checkpoint=path, resume=True)


def test_a_folder_is_refused_before_training(tmp_path):
    with pytest.raises(OSError, match="path of a file"):
        fit(seeded_network(), checkpoint=tmp_path)


def test_divergence_leaves_the_last_good_epoch_in_the_file(path):
    model = seeded_network()
    optimizer, loaded = optim.SGD(model.parameters()), seeded_network()
    with pytest.raises(tl.DivergenceError, match="epoch 2"):
        fit(model, optimizer=optimizer, epochs=3, checkpoint=path, callbacks=lambda *_: setattr(optimizer, "lr", 1e38))
    tl.load(path, loaded)
    assert_equal(loaded.state_dict(), model.state_dict())


def decay(first):
    return lambda count: first / (count + 1)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"lr": decay(0.1)}, {"lr": decay(0.2)}, "lr.first was 0.1, but is 0.2"),
        ({"loss": lambda p, t: (p**2).mean()}, {"loss": lambda p, t: (p**4).mean()}, "loss.code"),
        ({"x": [(X, LABELS)], "y": None}, {"x": [(X, 2 - LABELS)], "y": None}, "its data: 1 batches"),
        (
            {"callbacks": tl.callbacks.EarlyStopping()},
            {"callbacks": tl.callbacks.EarlyStopping(mode="max")},
            "min loss.*max loss",
        ),
    ],
)
def test_things_of_the_same_name_are_told_apart(path, first, second, message):
    fit(seeded_network(), checkpoint=path, compile=False, **first)
    with pytest.raises(tl.CheckpointError, match=message):
        fit(seeded_network(), checkpoint=path, resume=True, **second)
    assert fit(seeded_network(), checkpoint=path, resume=True, epochs=2, compile=False, **first).epochs == 2


def test_a_finished_run_loads_as_it_ended_and_goes_on_from_its_last_epoch(path):
    def train(epochs, **options):
        model = seeded_network()
        stopping = tl.callbacks.EarlyStopping(min_delta=10)  # So the first epoch is the best.
        return fit(model, epochs=epochs, callbacks=stopping, compile=False, **options), model.state_dict()

    for epochs in (3, 3, 5):
        assert_equal(train(epochs, checkpoint=path, resume=True), expected := train(epochs))
        tl.load(path, loaded := seeded_network())
        assert_equal(loaded.state_dict(), expected[1])
        assert_equal(loaded.state_dict(), train(1)[1])


SHARDED = """
import sys, numpy as np, tinygrad_lite as tl
from tests.training.runs import fit
from tinygrad_lite.compiler.cores import sharding

def train(epochs, **options):
    tl.seed(0)
    x, model = np.random.default_rng(0).normal(size=(512, 64)).astype("f"), tl.nn.MLP([64, 256, 3])
    fit(model, x, x[:, :3].argmax(axis=1), batch_size=256, epochs=epochs, compile=True, **options)
    return model[0].weight.tolist()

with sharding(4):
    unbroken = train(2)
    train(1, checkpoint=sys.argv[1])
print(train(2) == unbroken, train(2, checkpoint=sys.argv[1], resume=True) == unbroken)
"""


def test_a_run_repeats_to_the_bit_on_another_number_of_cpus(path):
    environment = os.environ | {"PYTHON_CPU_COUNT": "2"}
    output = subprocess.check_output([sys.executable, "-c", SHARDED, path], cwd=ROOT, env=environment, text=True)
    assert output == "False True\n"
