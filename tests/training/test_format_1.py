"""Files of format 1 open for ever."""

import json
import shutil

import pytest
from numpy.testing import assert_allclose

import tinygrad_lite as tl
from tests.training.format_1.written import FOLDER, X, start, train
from tinygrad_lite import losses, nn, optim

EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))


def test_a_checkpoint_resumes_with_its_own_validation_rows(compile, tmp_path):
    path = shutil.copy(FOLDER / "checkpoint.safetensors", tmp_path)
    for epochs in (4, 6):  # The second time, the file is in today's format.
        model, optimizer = start(seed=epochs)
        history = train(model, optimizer, epochs, checkpoint=path, resume=True, compile=compile)
    for name, expected in (EXPECTED["history"] | EXPECTED["weights"]).items():
        assert_allclose((history | model.state_dict())[name], expected, rtol=1e-9, atol=1e-12, err_msg=name)


@pytest.mark.parametrize(("name", "seed"), [("model", 7), ("with_optimizer", 0)])
def test_a_model_loads_whole_and_keeps_its_validation_rows(name, seed):
    """A file of the model alone does not have the seed, so that must be as it was."""
    model, optimizer = start(seed)
    tl.load(FOLDER / f"{name}.safetensors", model, optimizer if name == "with_optimizer" else None)
    assert_allclose(tl.predict(model, X[:4]), EXPECTED["prediction"], rtol=1e-12)
    model.freeze()[3].unfreeze()
    history = train(model, optim.SGD(model.parameters(), lr=0), 1, compile=False)
    assert history["val_loss"] == [pytest.approx(min(EXPECTED["history"]["val_loss"][:3]))]


def test_a_checkpoint_whose_numbers_can_be_worked_out(tmp_path):
    """It holds two epochs of this very call, from a weight of 0 and a bias of 0."""
    path, model = shutil.copy(FOLDER / "two_epochs.safetensors", tmp_path), nn.Dense(1, 1)
    tl.load(path, model)
    assert (model.weight.item(), model.bias.item()) == (1.25, 0.625)
    history = tl.fit(
        model,
        [[2.0]],
        [100.0],
        loss=losses.mae,
        optimizer=optim.MomentumSGD(model.parameters(), lr=0.25, momentum=0.5),
        epochs=3,
        callbacks=[tl.callbacks.EarlyStopping()],
        checkpoint=path,
        resume=True,
    )
    assert history["loss"] == [100, 98.75, 96.875]
    assert (model.weight.item(), model.bias.item()) == (2.125, 1.0625)
