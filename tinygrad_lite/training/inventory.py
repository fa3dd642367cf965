"""A cached list of what a model holds. Finding it takes far longer than checking that it is still right."""

import itertools
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tinygrad_lite.autograd.tensor import Tensor, is_leaf
from tinygrad_lite.nn.module import Module, Parameter
from tinygrad_lite.optim.base import Optimizer
from tinygrad_lite.training.snapshot import TrainingState


class Inventory:
    """The `parameters` of a model, and the `state` of it and its optimizer. Call `refresh` after user code has run."""

    def __init__(self, model: Module, optimizer: Optimizer | None = None) -> None:
        self._model, self._optimizer = model, optimizer
        self.parameters: list[Tensor] = []  # Always the same list, which a compiled step's guard watches.
        self._search()

    def refresh(self) -> None:
        """Search again if anything has been added, removed or replaced."""
        items = list(itertools.chain.from_iterable(self._containers))
        is_same = len(items) == len(self._items) and all(map(operator.is_, items, self._items))
        if not is_same or self._roles != _roles(self._plain_tensors):
            self._search()

    def _search(self) -> None:
        self.state = TrainingState(self._model, self._optimizer)
        self.parameters[:] = self._model.parameters()
        self._containers = _containers([self._model])
        if self._optimizer is not None:  # Its cells change only with its groups.
            self._containers += [vars(self._optimizer).values(), self._optimizer.param_groups]
        self._items = list(itertools.chain.from_iterable(self._containers))
        self._plain_tensors = [it for it in self._items if isinstance(it, Tensor) and not isinstance(it, Parameter)]
        self._roles = _roles(self._plain_tensors)


def _roles(tensors: Iterable[Tensor]) -> list[tuple[bool, bool]]:
    """What decides whether each Tensor is saved and whether it is trained."""
    return [(is_leaf(tensor), tensor.requires_grad) for tensor in tensors]


def _containers(roots: list[Any]) -> list[Collection[Any]]:
    """A live view of the items of each Module and container within the roots."""
    views: dict[int, Collection[Any]] = {}
    while roots:
        value = roots.pop()
        if isinstance(value, (Module, Mapping, list, tuple, set)) and id(value) not in views:
            container = vars(value) if isinstance(value, Module) else value
            views[id(value)] = container.values() if isinstance(container, Mapping) else container
            roots += views[id(value)]
    return list(views.values())
