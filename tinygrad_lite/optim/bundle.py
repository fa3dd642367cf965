"""Small parameters laid end to end, so that an eager step makes each NumPy call once and not once for each of them."""

import itertools
import operator
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.state import Cell, peek, peek_all, read, store_all

# Beyond this many elements, copying a gradient costs more than the calls that it saves.
_LARGEST_MEMBER = 8192

States = Mapping[Tensor, Mapping[str, Cell]]


class Bundle:
    """One flat `weight` and its `state`, which stand for those of the `members`. The `others` did not fit in.

    The members' own cells stay the truth: they get views of the flat arrays after each step, and any other change to
    them ends the bundle.
    """

    # In slots, none of this is watched by `tl.jit`.
    __slots__ = ("_cells", "_parameters", "_places", "_seen", "members", "others", "state", "weight")
    members: list[Tensor]
    others: list[Tensor]
    weight: Cell
    state: dict[str, Cell]
    _cells: list[Cell]
    _parameters: list[Tensor]
    _seen: list[Any]

    def __init__(self) -> None:
        self._arrange([], {})

    def stand_for(self, parameters: list[Tensor], states: States) -> None:
        """Gather these parameters anew, unless they and their state are as the last step left them."""
        now = parameters + peek_all(self._cells)
        if len(now) != len(self._seen) or not all(map(operator.is_, now, self._seen)):
            self._arrange(parameters, states)

    def joined(self, arrays: list[Value]) -> Value:
        """An array for each member, as one."""
        return np.concatenate([array.ravel(place[2]) for array, place in zip(arrays, self._places, strict=True)])

    def hand_out(self) -> None:
        """Give each member its part of the weight and of the state."""
        values: list[Value] = []
        for flat in peek_all([self.weight, *self.state.values()]):
            values += self._split(flat) if flat.ndim else [flat] * len(self.members)
        store_all(self._cells, values)
        self._seen = self._parameters + values

    def _arrange(self, parameters: list[Tensor], states: States) -> None:
        self._seen = []
        kinds = {parameter: _kind(parameter, states[parameter]) for parameter in parameters}
        kind = next(filter(None, kinds.values()), object())
        self._parameters = parameters
        self.members = [parameter for parameter in parameters if kinds[parameter] == kind]
        self.others = [parameter for parameter in parameters if kinds[parameter] != kind]
        ends = itertools.pairwise([0, *itertools.accumulate(member.size for member in self.members)])
        orders = ["F" if peek(member).flags.fnc else "C" for member in self.members]
        self._places = [(slice(*e), m.shape, order) for e, m, order in zip(ends, self.members, orders, strict=True)]
        names = states[self.members[0]] if self.members else {}
        columns = {name: [states[member][name] for member in self.members] for name in names}
        self.weight = self._gathered(self.members)
        self.state = {name: self._gathered(cells) for name, cells in columns.items()}
        self._cells = [*self.members, *itertools.chain(*columns.values())]
        self._seen = parameters + peek_all(self._cells)

    def _split(self, flat: Value) -> list[Value]:
        return [
            flat[part] if len(shape) == 1 else flat[part].reshape(shape, order=order)
            for part, shape, order in self._places
        ]

    def _gathered(self, cells: list[Any]) -> Cell:
        values = list(map(read, cells))
        return Cell(None if not values else self.joined(values) if values[0].ndim else values[0])


def _kind(parameter: Tensor, state: Mapping[str, Cell]) -> Hashable:
    """What the members of a bundle have in common: the dtype, and scalar state such as the number of steps taken."""
    values = {name: peek(cell) for name, cell in state.items()}
    is_uniform = all((v.shape, v.dtype) == (parameter.shape, parameter.dtype) for v in values.values() if v.ndim)
    if not (is_uniform and parameter.ndim and parameter.size <= _LARGEST_MEMBER):
        return None
    return parameter.dtype, *[(name, None if value.ndim else value.tobytes()) for name, value in values.items()]
