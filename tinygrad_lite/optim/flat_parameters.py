"""Small parameters concatenated into one array, so that an eager step makes each NumPy call once for all of them."""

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


class _Segment(NamedTuple):
    """The location and layout of one parameter in a flat array."""

    span: slice
    shape: Shape
    order: Literal["C", "F"]

    def view(self, array: Value) -> Value:
        return array[self.span] if len(self.shape) == 1 else array[self.span].reshape(self.shape, order=self.order)


class StateCell(Cell):
    """One entry of a parameter's optimizer state.

    While it is linked to `FlatParameters`, a read gives a view of the flat array. A write unlinks it, and invalidates
    them.
    """

    __slots__ = ("_link", "_own")

    def __init__(self, value: Value) -> None:
        self._link: tuple[FlatParameters, str, _Segment] | None = None
        super().__init__(value)

    @property
    def _value(self) -> Value:
        if self._link is None:
            return self._own
        flat, name, segment = self._link
        value = flat.state[name]
        return np.float64(value) if type(value) is float else segment.view(value)

    @_value.setter
    def _value(self, value: Value) -> None:
        if self._link is not None:
            self._link[0].is_intact = False
        self._own, self._link = value, None

    def link(self, flat: FlatParameters, name: str, segment: _Segment) -> None:
        if self._link is not None:
            self._link[0].is_intact = False
        self._link, self._own = (flat, name, segment), None

    def __reduce__(self) -> tuple[Any, ...]:
        return StateCell, (read(self),)


class FlatParameters:
    """One flat `weight` and its `state` for the `members`. The `others` are too large, or differ in dtype or state."""

    def __init__(self, parameters: list[Tensor], states: Mapping[Tensor, Mapping[str, StateCell]]) -> None:
        keys = {parameter: _flattening_key(parameter, states[parameter]) for parameter in parameters}
        key = next(filter(None, keys.values()), object())
        self.members = [parameter for parameter in parameters if keys[parameter] == key]
        self.others = [parameter for parameter in parameters if keys[parameter] != key]
        self.is_intact, self._parameters, self._weights = True, parameters, list(map(read, self.members))
        spans = itertools.pairwise(itertools.accumulate([each.size for each in self._weights], initial=0))
        self._segments = [
            _Segment(slice(*span), weight.shape, "F" if weight.flags.fnc else "C")
            for span, weight in zip(spans, self._weights, strict=True)
        ]
        if self.members:
            self.weight = self.flatten(self._weights)
            self._take_over_state([states[member] for member in self.members])

    def is_valid_for(self, parameters: list[Tensor]) -> bool:
        """Whether it was made of these parameters, and nothing else has changed them or their state since."""
        now, then = [*parameters, *map(peek, self.members)], self._parameters + self._weights
        return self.is_intact and len(now) == len(then) and all(map(operator.is_, now, then))

    def flatten(self, arrays: list[Value]) -> Value:
        """Concatenate one array for each member."""
        return np.concatenate(
            [array.ravel(segment.order) for array, segment in zip(arrays, self._segments, strict=True)]
        )

    def commit(self, weight: Value, state: dict[str, Value]) -> None:
        """Store the results of a step, and point each member at its view of the new weight."""
        dtype = self.weight.dtype
        self.state = {n: v.astype(dtype, copy=False) if type(v) is np.ndarray else float(v) for n, v in state.items()}
        self.weight = weight = weight.astype(dtype, copy=False)
        self._weights = [segment.view(weight) for segment in self._segments]
        for member, view in zip(self.members, self._weights, strict=True):
            store(member, view)

    def _take_over_state(self, states: list[Mapping[str, StateCell]]) -> None:
        columns = {name: [read(state[name]) for state in states] for name in states[0]}
        self.state = {name: self.flatten(each) if each[0].ndim else float(each[0]) for name, each in columns.items()}
        for state, segment in zip(states, self._segments, strict=True):
            for name, cell in state.items():
                cell.link(self, name, segment)

    def __reduce__(self) -> tuple[Any, ...]:
        return FlatParameters, ([], {})  # Copied cells own their values, so a copy starts empty and is rebuilt.


def _flattening_key(parameter: Tensor, state: Mapping[str, Cell]) -> Hashable:
    """What parameters must share to be flattened together: the dtype, and scalar state such as the step count."""
    values = {name: peek(cell) for name, cell in state.items()}
    forms = (parameter.shape, parameter.dtype), ((), np.dtype(np.float64))
    is_plain = parameter.ndim and all((value.shape, value.dtype) in forms for value in values.values())
    if not is_plain or parameter.size > _LARGEST_MEMBER:
        return None
    return parameter.dtype, *[(name, None if value.ndim else float(value)) for name, value in values.items()]
