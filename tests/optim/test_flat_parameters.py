"""Small parameters are updated as one array. Nothing that a user does between steps may show that."""

import copy
import pickle

import numpy as np
import pytest

import tinygrad_lite as tl
from tinygrad_lite import nn, optim
from tinygrad_lite.optim import flat_parameters

KINDS = [
    optim.SGD,
    lambda parameters: optim.SGD(parameters, 0.1, 0.9, 0.5, weight_decay=0.1),
    lambda parameters: optim.AdaGrad(parameters, lr_decay=0.1, maximize=True),
    lambda parameters: optim.RMSprop(parameters, momentum=0.5, centered=True),
    lambda parameters: optim.AdamW(parameters, 0.1, amsgrad=True, clip_norm=1),
]


class Training:
    def __init__(self, kind):
        tl.seed(0)
        self.model = nn.MLP([3, 4, 100, 100, 2])
        self.scale = nn.Parameter(1.5)
        self.optimizer = kind([*self.model.parameters(), self.scale])

    def step(self, layers=None):
        self.optimizer.zero_grad()
        (self.scale * np.sin(self.model[:layers](np.eye(3, dtype=np.float32)))).sum().backward()
        self.optimizer.step()

    def everything(self):
        return self.model.state_dict() | self.optimizer.state_dict()


def go_back(training):
    saved = training.optimizer.state_dict()
    training.step()
    training.optimizer.load_state_dict(saved)


INTERRUPTIONS = {
    "nothing": lambda training: None,
    "a weight is assigned": lambda training: training.model[0].bias.assign(0.5),
    "some parameters sit a step out": lambda training: training.step(1),
    "state is loaded": go_back,
    "a compiled step": lambda training: tl.jit(training.step)(),
    "the model is converted": lambda training: training.model.astype(np.float64),
    "a setting is a float64": lambda training: setattr(training.optimizer.param_groups[0], "eps", np.float64(0.1)),
    "a copy": copy.deepcopy,
    "a pickle": lambda training: pickle.loads(pickle.dumps(training)),
}


def outcome(kind, interrupt):
    training = Training(kind)
    for _ in range(2):
        training.step()
        training.step()
        result = interrupt(training)
        training = result if isinstance(result, Training) else training
    training.step()
    return training.everything()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", INTERRUPTIONS)
def test_the_results_are_those_of_updating_each_parameter_alone(kind, name, monkeypatch):
    together = outcome(kind, INTERRUPTIONS[name])
    monkeypatch.setattr(flat_parameters, "_LARGEST_MEMBER", -1)
    for key, alone in outcome(kind, INTERRUPTIONS[name]).items():
        np.testing.assert_allclose(together[key], alone, rtol=1e-6 * ("float64" in name), strict=True)


def test_an_update_of_your_own_gets_each_parameter_by_itself():
    shapes = []

    class Watching(optim.Adam):
        def update(self, weight, gradient, state, group):
            shapes.append(weight.shape)
            return super().update(weight, gradient, state, group)

    training = Training(Watching)
    training.step()
    assert shapes == [parameter.shape for parameter in training.optimizer.parameters]


def test_eager_steps_do_not_make_a_compiled_step_trace_again(monkeypatch):
    training = Training(optim.Adam)
    compiled = tl.jit(training.step)
    for _ in range(2):
        compiled()
    monkeypatch.setattr("tinygrad_lite.compiler.trace.recorder.Recorder.__init__", None)
    for _ in range(2):
        training.step()
        compiled()
    assert training.optimizer.state_dict()["steps"] == 6
