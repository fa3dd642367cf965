"""Optimizers and schedules follow PyTorch's for 100 steps in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tinygrad_lite import nn, optim
from tinygrad_lite.optim import schedules

torch = pytest.importorskip("torch")

STEPS = 100
X, Y, WEIGHT = np.random.default_rng(0).standard_normal((3, 4, 4))
# Our optimizer, PyTorch's, the settings of both, and those that only PyTorch needs to be told.
CASES = [
    ("GradientDescent", "SGD", {}, {"lr": 0.01}),
    ("SGD", "SGD", {"lr": 0.1, "weight_decay": 0.1}, {}),
    ("SGD", "SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3}, {}),
    ("SGD", "SGD", {"lr": 0.001, "maximize": True, "weight_decay": 0.1}, {}),
    ("MomentumSGD", "SGD", {}, {"lr": 0.01, "momentum": 0.9}),
    ("MomentumSGD", "SGD", {"nesterov": True, "weight_decay": 0.01}, {"lr": 0.01, "momentum": 0.9}),
    ("AdaGrad", "Adagrad", {}, {}),
    ("AdaGrad", "Adagrad", {"lr": 0.1, "lr_decay": 0.05, "initial_accumulator_value": 0.2, "weight_decay": 0.1}, {}),
    ("RMSprop", "RMSprop", {}, {}),
    ("RMSprop", "RMSprop", {"lr": 0.001, "alpha": 0.9, "momentum": 0.5, "centered": True, "eps": 1e-3}, {}),
    ("Adam", "Adam", {}, {}),
    ("Adam", "Adam", {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "amsgrad": True, "weight_decay": 0.1}, {}),
    ("AdamW", "AdamW", {}, {}),
    ("AdamW", "AdamW", {"lr": 0.05, "weight_decay": 0.3}, {}),
]


def our_path(make, prepare):
    weight, bias = nn.Parameter(WEIGHT), nn.Parameter(np.zeros(4))
    optimizer = make([weight, bias])

    @prepare
    def step():
        optimizer.zero_grad()
        ((np.tanh(X @ weight) + bias - Y) ** 2).mean().backward()
        optimizer.step()
        return np.vstack([weight, bias])

    return [step().numpy() for _ in range(STEPS)]


def their_path(make, clip_norm=None):
    weight, bias = (torch.tensor(start, requires_grad=True) for start in (WEIGHT, np.zeros(4)))
    optimizer, path = make([weight, bias]), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        ((torch.tanh(torch.tensor(X) @ weight) + bias - torch.tensor(Y)) ** 2).mean().backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_([weight, bias], clip_norm)
        optimizer.step()
        path.append(torch.vstack([weight, bias]).detach().numpy())
    return path


@pytest.mark.parametrize(("name", "their_name", "settings", "their_settings"), CASES)
def test_trajectories(prepare, name, their_name, settings, their_settings):
    ours = our_path(lambda parameters: getattr(optim, name)(parameters, **settings), prepare)
    theirs = their_path(lambda parameters: getattr(torch.optim, their_name)(parameters, **settings, **their_settings))
    assert_allclose(ours, theirs, rtol=0, atol=1e-9)


def test_groups_are_clipped_together(prepare):
    def groups(parameters):
        return [{"params": parameters[:1], "lr": 0.2, "momentum": 0.5}, {"params": parameters[1:], "weight_decay": 1}]

    ours = our_path(lambda parameters: optim.SGD(groups(parameters), lr=0.05, clip_norm=0.3), prepare)
    theirs = their_path(lambda parameters: torch.optim.SGD(groups(parameters), lr=0.05), clip_norm=0.3)
    assert_allclose(ours, theirs, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("schedule", "their_name", "settings"),
    [
        (schedules.step(0.1, 7, 0.5), "StepLR", {"step_size": 7, "gamma": 0.5}),
        (schedules.exponential(0.1, 0.97), "ExponentialLR", {"gamma": 0.97}),
        (schedules.cosine(0.1, STEPS, 0.01), "CosineAnnealingLR", {"T_max": STEPS, "eta_min": 0.01}),
        (schedules.warmup(0.1, 10), "LinearLR", {"start_factor": 0.1, "total_iters": 9}),
        (schedules.one_cycle(0.1, STEPS), "OneCycleLR", {"max_lr": 0.1, "total_steps": STEPS}),
    ],
)
def test_schedules(prepare, schedule, their_name, settings):
    weight = nn.Parameter(np.float64(0))
    ours, theirs = optim.SGD([weight], lr=schedule), torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler = getattr(torch.optim.lr_scheduler, their_name)(theirs, **settings)
    step, total = prepare(ours.step), 0
    weight.backward()
    for _ in range(STEPS):
        (rate,) = scheduler.get_last_lr()
        assert ours.lr == pytest.approx(rate, rel=1e-9)
        total += rate
        step()
        theirs.step()
        scheduler.step()
    assert weight.item() == pytest.approx(-total, rel=1e-9)


def test_sparse_adam(prepare):
    """A row that is looked up moves even if its gradient is zero. The padding row never does."""
    ours = nn.Embedding(12, 3, -1, sparse=True).astype(np.float64)
    theirs = torch.nn.Embedding(12, 3, -1, sparse=True, _weight=torch.tensor(ours.weight.numpy()))
    # SparseAdam, unlike Adam, adds its epsilon before the bias correction.
    optimizer = optim.Adam(ours.parameters(), 0.1, eps=1e-30)
    their_optimizer = torch.optim.SparseAdam(theirs.parameters(), 0.1, eps=1e-30)

    def step(embedding, optimizer, indices):
        optimizer.zero_grad()
        (embedding(indices).relu() ** 2).sum().backward()
        optimizer.step()

    compiled = prepare(step)
    for indices in np.random.default_rng(0).integers(12, size=(STEPS, 5)):
        compiled(ours, optimizer, indices)
        step(theirs, their_optimizer, torch.tensor(indices))
    assert_allclose(ours.weight.numpy(), theirs.weight.detach(), rtol=1e-9)
