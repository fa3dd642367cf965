"""`save` and `load`."""

import os
import pickle
import stat

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from safetensors.numpy import load_file, save_file

import tinygrad_lite as tl
from tests.training.runs import LABELS, X, busy_network, fit, seeded_network
from tinygrad_lite import nn, optim


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", ["GradientDescent", "SGD", "MomentumSGD", "AdaGrad", "RMSprop", "Adam", "AdamW"])
def test_saving_and_loading_midway_changes_no_bit(compile, path, name):
    def start(seed):
        tl.seed(seed)
        model = busy_network()
        return model, getattr(optim, name)(model.parameters(), lr=optim.schedules.cosine(0.05, 8))

    def take_steps(count, model, optimizer):
        fit(model, optimizer=optimizer, epochs=count, batch_size=48, compile=compile)
        return model, optimizer

    unbroken, _ = take_steps(8, *start(0))
    tl.save(path, *take_steps(5, *start(0)))
    tl.load(path, *(second := start(1)))
    assert_equal(take_steps(3, *second)[0].state_dict(), unbroken.state_dict())


def test_loading_only_a_model_leaves_the_random_stream_alone(path):
    model = seeded_network()
    tl.save(path, model, optim.Adam(model.parameters()))
    tl.seed(5)
    expected = tl.random.random().item()
    tl.seed(5)
    tl.load(path, model)
    assert tl.random.random().item() == expected


def test_a_compiled_function_sees_loaded_weights(path):
    saved, model = nn.Dense(3, 2), nn.Dense(3, 2)
    compiled = tl.jit(model)
    compiled(X)
    tl.save(path, saved)
    tl.load(path, model)
    assert_allclose(compiled(X).numpy(), saved(X).numpy(), atol=1e-6)


class Trap:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, folder):
        self._folder = folder

    def __reduce__(self):
        return os.mkdir, (self._folder,)


def rewrite(path, change=lambda arrays: arrays, format="1"):
    save_file(change(load_file(path)), path, {"tinygrad_lite/format": format, "tinygrad_lite/optimizer": '"Adam"'})


def without(ending):
    return lambda arrays: {name: array for name, array in arrays.items() if not name.endswith(ending)}


DAMAGE = {
    "pickle": lambda path: path.write_bytes(pickle.dumps(Trap(path.with_name("executed")))),
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "not safetensors": lambda path: path.write_text("weight,bias\n1,2\n"),
    r"different model: 1.weight has shape \(4, 8\)": lambda path: tl.save(path, nn.MLP([3, 8, 4])),
    "state of no optimizer, not of Adam": lambda path: tl.save(path, nn.MLP([3, 8, 3])),
    "format 3.*Upgrade": lambda path: rewrite(path, format="3"),
    "checksum": lambda path: rewrite(path, format="2"),
    "3.mean is missing": lambda path: rewrite(path, without("3.mean")),
    "damaged": lambda path: rewrite(path, without("origin")),
    "stored as C64": lambda path: rewrite(path, lambda arrays: {"0.bias": np.zeros(8, np.complex64)}),
}


@pytest.mark.parametrize(("cause", "damage"), DAMAGE.items(), ids=DAMAGE)
def test_a_bad_file_is_named_and_changes_nothing(path, cause, damage):
    other, model = nn.MLP([3, 8, 3]), nn.MLP([3, 8, 3])
    tl.save(path, other, optim.Adam(other.parameters(), lr=0.5))
    damage(path)
    optimizer = optim.Adam(model.parameters())
    before = model.state_dict(), optimizer.state_dict()
    with pytest.raises(tl.CheckpointError, match=f"model.safetensors.*{cause}"):
        tl.load(path, model, optimizer)
    assert_equal((model.state_dict(), optimizer.state_dict()), before)
    assert list(path.parent.iterdir()) == [path]


def test_a_save_that_fails_leaves_the_good_file(path, monkeypatch):
    def full_disk(descriptor):
        os.ftruncate(descriptor, 100)
        raise OSError("No space left on device")

    good, model = busy_network(), busy_network()
    tl.save(path, good)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        tl.save(path, model)
    tl.load(path, model)
    assert_equal(model.state_dict(), good.state_dict())
    assert list(path.parent.iterdir()) == [path]


def test_saving_clears_abandoned_partial_files_but_not_a_save_under_way(path):
    abandoned, busy = (path.with_name(f".{path.name}.{mark * 8}.partial") for mark in "ab")
    abandoned.touch()
    busy.touch()
    os.utime(abandoned, (0, 0))
    tl.save(path, seeded_network())
    assert set(path.parent.iterdir()) == {path, busy}


def test_the_path_comes_first(path):
    for function in (tl.save, tl.load):
        with pytest.raises(TypeError, match="path comes first"):
            function(seeded_network(), path)


def pytorch_twin(torch):
    layers = torch.nn
    return layers.Sequential(layers.Linear(3, 8), layers.ReLU(), layers.BatchNorm1d(8), layers.Linear(8, 2))


def our_twin():
    return nn.Sequential(nn.Dense(3, 8), tl.relu, nn.BatchNorm(8), nn.Dense(8, 2))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_pytorchs_weights_load_in_any_precision(path, dtype):
    torch = pytest.importorskip("torch")
    theirs, ours = pytorch_twin(torch), our_twin()
    theirs(torch.tensor(X))
    pytest.importorskip("safetensors.torch").save_model(theirs.to(getattr(torch, dtype)), path)
    tl.load(path, ours)
    assert_equal(ours.state_dict(), {name: value.numpy() for name, value in theirs.float().state_dict().items()})
    assert_allclose(tl.predict(ours, X), theirs.eval()(torch.tensor(X)).detach(), atol=1e-6)


def test_pytorch_loads_our_weights(path):
    torch = pytest.importorskip("torch")
    theirs, ours = pytorch_twin(torch), our_twin()
    fit(ours, X, LABELS % 2)
    tl.save(path, ours)
    pytest.importorskip("safetensors.torch").load_model(theirs, path)
    assert_allclose(theirs.eval()(torch.tensor(X)).detach(), tl.predict(ours, X), atol=1e-6)


def test_no_damaged_byte_changes_what_is_loaded(path):
    model = nn.Dense(2, 1)
    fit(model, X[:, :2], X[:, 2], loss="mse", compile=False)
    tl.save(path, model)
    data, refused = path.read_bytes(), 0
    for place in range(len(data)):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :])
        try:
            tl.load(path, loaded := nn.Dense(2, 1))
        except tl.CheckpointError:
            refused += 1
        else:  # Without the key of the metadata, it is a file of plain weights.
            assert_equal(loaded.state_dict(), model.state_dict())
    assert refused >= len(data) - len('"__metadata__"')


@pytest.mark.skipif(os.name != "posix", reason="Windows has no such modes")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_mode(path, mode):
    tl.save(path, model := seeded_network())
    path.chmod(mode)
    tl.save(path, model)
    fit(model, checkpoint=path, resume=False, compile=False)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_an_optimizers_parameters_outside_the_model_are_saved_with_it(path):
    model, saved, loaded = seeded_network(), nn.Parameter(2.0), nn.Parameter(0.0)
    tl.save(path, model, optim.SGD([*model.parameters(), saved]))
    tl.load(path, model, optim.SGD([*model.parameters(), loaded]))
    assert loaded.item() == 2
