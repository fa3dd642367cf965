"""What a callback changes outlasts the process."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_equal

import tinygrad_lite as tl
from tests.training.runs import fit
from tinygrad_lite import losses, nn, optim


@dataclass
class Config:
    epochs: int
    gain: float = 1.0


class Scaled(nn.Module):
    temperature = 1.0

    def __init__(self, config):
        self.config, self.mask, self.activation = config, np.ones(3, np.float32), np.tanh
        self.offset = tl.Tensor(0.0, requires_grad=True)

    def forward(self, x):
        return self.activation(x * self.mask * self.config.gain / self.temperature) + self.offset


class Run:
    """All that a process builds before it calls `fit`."""

    def __init__(self, epochs):
        tl.seed(0)
        self.model = nn.Sequential(nn.Dense(3, 8), nn.Dropout(0.1), nn.Dense(8, 3), Scaled(Config(epochs)))
        self.learned, self.options, self.factors, self.tensor = nn.Parameter(1.0), {"a": 1}, [1.0], tl.Tensor(1.0)
        self.optimizer = optim.SGD([*self.model[2:].parameters(), self.learned], lr=0.1)
        self.group, self.epochs = self.optimizer.param_groups[0], epochs
        learned, options, factors, tensor, beta = self.learned, self.options, self.factors, self.tensor, 1.0

        def loss(prediction, target):
            return losses.cross_entropy(prediction * learned, target) * options["a"] * factors[0] * tensor * beta

        def set_beta(value):
            nonlocal beta
            beta = value

        self.loss, self.set_beta = loss, set_beta

    def train(self, change, **options):
        options.setdefault("callbacks", lambda epoch, logs: epoch == 0 and change(self) and None)
        history = fit(self.model, loss=self.loss, optimizer=self.optimizer, epochs=self.epochs, **options)
        return history, self.model.state_dict(), self.optimizer.state_dict(), self.learned.item()


CHANGES = {
    "dropout": lambda run: setattr(run.model[1], "p", np.float32(0.6)),
    "weight decay": lambda run: setattr(run.group, "weight_decay", 0.5),
    "clipping": lambda run: setattr(run.optimizer, "clip_norm", 0.01),
    "rate": lambda run: setattr(run.optimizer, "lr", 0.5),
    "schedule": lambda run: setattr(run.optimizer, "lr", optim.schedules.warmup(optim.schedules.one_cycle(1, 9), 2)),
    "frozen weight": lambda run: setattr(run.model[2].weight, "requires_grad", False),
    "frozen in the loss": lambda run: setattr(run.learned, "requires_grad", False),
    "frozen but for a layer": lambda run: run.model.freeze()[3].unfreeze(),
    "group": lambda run: run.optimizer.add_param_group({"params": run.model[0].parameters(), "momentum": 0.9}),
    "new attribute": lambda run: setattr(run.model[3], "temperature", 3),
    "mask": lambda run: run.model[3].mask.fill(0.5),
    "configuration": lambda run: setattr(run.model[3].config, "gain", 2.0),
    "dict": lambda run: run.options.update(a=2),
    "list": lambda run: run.factors.insert(0, 2.0),
    "tensor": lambda run: run.tensor.assign(2.0),
    "variable": lambda run: run.set_beta(2.0),
}


@pytest.fixture
def saved(tmp_path):
    return {"checkpoint": tmp_path / "run", "resume": True}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_resumed_run_has_the_change(saved, change):
    for epochs in (1, 2, 3):
        outcome = Run(epochs).train(change, compile=False, **saved)
    assert_equal(outcome, Run(3).train(change, compile=False))
    assert outcome[0] != Run(3).train(lambda run: None, compile=False)[0]


def test_a_compiled_run_has_all_changes(saved):
    def change(run):
        for each in CHANGES.values():
            each(run)

    Run(1).train(change, compile=True, **saved)
    assert_equal(Run(3).train(change, compile=True, **saved), Run(3).train(change, compile=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run: setattr(run.optimizer, "lr", lambda count: 1 / (count + 1)), "lr to <lambda>"),
        (lambda run: setattr(run.model[3], "activation", tl.relu), "model.3.activation to relu"),
        (lambda run: run.optimizer.add_param_group({"params": [nn.Parameter(0.0)]}), "group 1, from outside"),
    ],
)
def test_code_is_refused_until_the_change_is_made_again(saved, change, message):
    def changes(run):
        CHANGES["dropout"](run)
        change(run)

    Run(1).train(changes, compile=False, **saved)
    with pytest.raises(tl.CheckpointError, match=message):
        (run := Run(2)).train(changes, **saved)
    assert run.model[1].p == 0.1
    change(run)
    assert_equal(run.train(changes, compile=False, **saved), Run(2).train(changes, compile=False))


def test_a_loss_is_looked_into_through_a_wrapper_and_past_a_variable_with_no_value(saved):
    def train(factor):
        @tl.jit
        def loss(prediction, target):
            return factor * losses.cross_entropy(prediction, target) if factor else unset

        fit(nn.Dense(3, 3), loss=loss, compile=True, **saved)
        unset = None

    train(1)
    with pytest.raises(tl.CheckpointError, match="factor was 1, but is 2"):
        train(2)


def test_a_refused_run_adds_no_group(saved):
    Run(1).train(lambda run: [CHANGES["group"](run), setattr(run.model[3], "activation", abs)], compile=False, **saved)
    with pytest.raises(tl.CheckpointError, match="activation"):
        (run := Run(2)).train(None, **saved)
    assert_equal(run.optimizer.state_dict(), Run(2).optimizer.state_dict())


def test_after_ctrl_c_the_same_objects_go_on_unless_a_setting_is_changed(saved):
    class Annealing(tl.callbacks.Callback):
        def __init__(self, interrupts):
            self.interrupts = interrupts

        def on_epoch_begin(self, epoch, logs):
            self.model[1].p *= 2
            self.optimizer.lr /= 2
            if epoch == self.interrupts:
                raise KeyboardInterrupt

    run = Run(3)
    with pytest.raises(KeyboardInterrupt):
        run.train(None, callbacks=Annealing(1), compile=False, **saved)
    outcome = run.train(None, callbacks=Annealing(None), compile=False, **saved)
    assert_equal(outcome, Run(3).train(None, callbacks=Annealing(None), compile=False))
    run.optimizer.lr = 0.3
    with pytest.raises(tl.CheckpointError, match=r"lr was 0\.1, but is 0\.3"):
        run.train(None, callbacks=Annealing(None), **saved)
