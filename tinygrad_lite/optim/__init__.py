"""Optimizers and learning-rate schedules."""

from typing import TYPE_CHECKING

from tinygrad_lite.ops import hints
from tinygrad_lite.optim import schedules
from tinygrad_lite.optim.base import Optimizer
from tinygrad_lite.optim.rules import SGD, AdaGrad, Adam, AdamW, GradientDescent, MomentumSGD, RMSprop

__all__ = ["SGD", "AdaGrad", "Adam", "AdamW", "GradientDescent", "MomentumSGD", "Optimizer", "RMSprop", "schedules"]

if not TYPE_CHECKING:  # A type checker would take every name to exist.
    __getattr__ = hints.missing_attribute(__name__, hints.OPTIMIZERS)
