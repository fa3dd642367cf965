"""Small parameters laid end to end, so that an eager step makes each NumPy call once and not once for each of them."""

import itertools
import operator
from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.ops.primitive import Shape, Value
from tinygrad_lite.state import Cell, peek, read, store

# Beyond this many elements, copying a gradient costs more than the calls that it saves.
_LARGEST_MEMBER = 8192


class _Place(NamedTuple):
    """Where a member lies in a flat array."""

    span: slice
    shape: Shape
    order: Literal["C", "F"]

    def view(self, flat: Value) -> Value:
        return flat[self.span] if len(self.shape) == 1 else flat[self.span].reshape(self.shape, order=self.order)


class StateCell(Cell):
    """A part of a parameter's state. While a bundle holds that, reading looks there, and writing takes it back."""

    __slots__ = ("_loan", "_own")

    def __init__(self, value: Value) -> None:
        self._loan: tuple[FlatParameters, str, _Place] | None = None
        super().__init__(value)

    @property
    def _value(self) -> Value:
        if self._loan is None:
            return self._own
        bundle, name, place = self._loan
        value = bundle.state[name]
        return np.float64(value) if type(value) is float else place.view(value)

    @_value.setter
    def _value(self, value: Value) -> None:
        if self._loan is not None:
            self._loan[0].is_whole = False
        self._own, self._loan = value, None

    def lend(self, bundle: FlatParameters, name: str, place: _Place) -> None:
        if self._loan is not None:
            self._loan[0].is_whole = False
        self._loan, self._own = (bundle, name, place), None

    def __reduce__(self) -> tuple[Any, ...]:
        return StateCell, (read(self),)


class FlatParameters:
    """One flat `weight` and its `state`, for those parameters that are its `members`. The `others` do not fit in."""

    def __init__(self, parameters: list[Tensor], states: Mapping[Tensor, Mapping[str, StateCell]]) -> None:
        kinds = {parameter: _kind(parameter, states[parameter]) for parameter in parameters}
        kind = next(filter(None, kinds.values()), object())
        self.members = [parameter for parameter in parameters if kinds[parameter] == kind]
        self.others = [parameter for parameter in parameters if kinds[parameter] != kind]
        self.is_whole, self._parameters, self._weights = True, parameters, list(map(read, self.members))
        spans = itertools.pairwise(itertools.accumulate([each.size for each in self._weights], initial=0))
        self._places = [
            _Place(slice(*span), weight.shape, "F" if weight.flags.fnc else "C")
            for span, weight in zip(spans, self._weights, strict=True)
        ]
        if self.members:
            self.weight = self.joined(self._weights)
            self._borrow([states[member] for member in self.members])

    def stands_for(self, parameters: list[Tensor]) -> bool:
        """Whether it was made of these parameters, and nothing else has changed them or their state since."""
        now, then = [*parameters, *map(peek, self.members)], self._parameters + self._weights
        return self.is_whole and len(now) == len(then) and all(map(operator.is_, now, then))

    def joined(self, arrays: list[Value]) -> Value:
        """An array for each member, as one."""
        return np.concatenate([array.ravel(place.order) for array, place in zip(arrays, self._places, strict=True)])

    def advance(self, weight: Value, state: dict[str, Value]) -> None:
        """Take the results of a step, and give each member its weight."""
        dtype = self.weight.dtype
        self.state = {n: v.astype(dtype, copy=False) if type(v) is np.ndarray else float(v) for n, v in state.items()}
        self.weight = weight = weight.astype(dtype, copy=False)
        self._weights = [place.view(weight) for place in self._places]
        for member, view in zip(self.members, self._weights, strict=True):
            store(member, view)

    def _borrow(self, states: list[Mapping[str, StateCell]]) -> None:
        columns = {name: [read(state[name]) for state in states] for name in states[0]}
        self.state = {name: self.joined(each) if each[0].ndim else float(each[0]) for name, each in columns.items()}
        for state, place in zip(states, self._places, strict=True):
            for name, cell in state.items():
                cell.lend(self, name, place)

    def __reduce__(self) -> tuple[Any, ...]:
        return FlatParameters, ([], {})  # A copy of the cells has their values, and so needs a bundle of its own.


def _kind(parameter: Tensor, state: Mapping[str, Cell]) -> Hashable:
    """What the members of a bundle have in common: the dtype, and scalar state such as the number of steps taken."""
    values = {name: peek(cell) for name, cell in state.items()}
    forms = (parameter.shape, parameter.dtype), ((), np.dtype(np.float64))
    is_plain = parameter.ndim and all((value.shape, value.dtype) in forms for value in values.values())
    if not is_plain or parameter.size > _LARGEST_MEMBER:
        return None
    return parameter.dtype, *[(name, None if value.ndim else float(value)) for name, value in values.items()]
