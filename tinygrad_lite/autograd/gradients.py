"""Where a leaf keeps its gradient. What reaches a table through lookups is kept as rows, apart from the rest."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_lite.autograd import presence
from tinygrad_lite.autograd.graph import Node
from tinygrad_lite.ops.primitive import Operand, Shape, Value
from tinygrad_lite.ops.rows import NO_ROW, Rows, as_masked, padded, total
from tinygrad_lite.state import Cell, Maybe, active_tracer, read, tracing, write

# A compiled function is specialised to the length of the list that it finds, so lists are padded to one of these.
_LENGTHS = [4**power for power in range(30)]
# One that finds more lengths could cycle through more versions than it keeps, and is better off with a whole array.
_MOST_LENGTHS = 3


class GradientCell(Cell):
    """The dense part of a gradient. A table also has `rows`. In a trace, either may be a `Maybe`."""

    __slots__ = ("rows",)

    def __init__(self) -> None:
        Cell.__init__(self)
        self.rows: RowGradient | None = None

    def dense(self) -> Value:
        """The whole gradient as an array, or a `Maybe` of one, or None."""
        if self.rows is None or (rows := self.rows.read()) is None:
            return read(self)
        return presence.accumulated(read(self), rows.value.dense(self.rows.shape), rows.is_present)

    def sparse(self) -> Maybe | None:
        """The whole gradient of a table as `Rows`, of which a dense part uses all, and whether it is present."""
        assert self.rows is not None
        rows = self.rows.read()
        if (dense := read(self)) is None:
            return rows
        is_present = presence.flag_of(dense)
        whole = Maybe(Rows(np.broadcast_to(is_present, self.rows.shape[:1]), presence.value_of(dense)), is_present)
        return whole if rows is None else _sum([whole, rows])

    def is_present(self) -> presence.Flag:
        rows = self.rows and self.rows.read()
        return presence.either(presence.flag_of(read(self)), presence.flag_of(rows))

    def contents(self) -> list[Value]:
        """What the gradient is made of. If it changes, so does one of these objects."""
        return [read(cell) for cell in (self, *(self.rows.cells if self.rows else ()))]

    def clear(self) -> None:
        write(self, None)
        if self.rows is not None:
            self.rows.clear()

    def replace(self, gradient: Value) -> None:
        """Store an array. Of a sparse table it uses the rows that were used before, and any other that is not zero."""
        was_present = self.is_present()
        # Scaling or clipping the zeros of an absent gradient leaves it absent.
        is_present = True if type(was_present) is bool else was_present | np.any(gradient != 0)
        if self.rows is None or not self.rows.is_sparse:
            self.clear()
            write(self, presence.flagged(gradient, is_present))
            return
        was_used = False if (earlier := self.sparse()) is None else as_masked(earlier.value, gradient.shape).indices
        self.replace_rows(Rows(np.any(gradient != 0, tuple(range(1, gradient.ndim))) | was_used, gradient), is_present)

    def zero(self, shape: Shape, dtype: np.dtype[Any]) -> None:
        """Set the gradient to zero, if there is one. One that came only from lookups then uses no row."""
        if (is_present := self.is_present()) is False:
            return
        if read(self) is None:
            self.replace_rows(Rows(np.array([NO_ROW]), np.zeros((1, *shape[1:]), dtype)), is_present)
        else:
            self.replace(np.broadcast_to(np.zeros((), dtype), shape))

    def replace_rows(self, rows: Rows, is_present: presence.Flag) -> None:
        assert self.rows is not None
        self.clear()
        if isinstance(is_present, Operand):
            self.rows.add(rows, is_present)
        elif is_present:
            self.rows.add(rows, True)


class LookupLeaf(Node):
    """Stands for a table in one lookup, so that each lookup has its own `Rows` and its own presence flag."""

    __slots__ = ("gradient",)

    def __init__(self, table: Node, gradient: RowGradient) -> None:
        super().__init__(None, (), {}, (), None)
        self.age, self.sink, self.gradient = table.age, table.sink, gradient


def accumulate(totals: Mapping[Node, Value], flags: Mapping[Node | None, presence.Flag]) -> None:
    """Add the results of a backward pass to their sinks. Outside a trace there are no presence `flags`."""
    lookups: dict[RowGradient, list[Maybe]] = {}
    for node, gradient in totals.items():
        if node.sink is None or (flag := flags.get(node, True)) is False:
            continue
        if type(node) is LookupLeaf:
            lookups.setdefault(node.gradient, []).append(Maybe(gradient.only_if(flag), flag))
        elif (earlier := read(node.sink)) is None and flag is True:
            write(node.sink, gradient)
        else:
            write(node.sink, presence.accumulated(earlier, gradient, flag))
    for table, terms in lookups.items():
        table.add(*_sum(terms))


class RowGradient:
    """The sum of the gradients of a table's lookups. If it `is_sparse`, optimizers leave the other rows alone.

    It has three parts, because compiled code needs cells to keep their shapes. A compiled `backward` puts its entries
    in `_appended`, which joins `_listed` after the call, so one program serves however many entries there are already.
    Within a branch or a while loop it adds them to `_masked`.
    """

    def __init__(self, shape: Shape) -> None:
        self.shape, self.is_sparse = shape, False
        self._grows_in_loop, self._settled_length = False, 0
        self._traced_lengths: set[int] = set()  # Those of the settled lists that traces have found.
        with tracing(None):
            self.cells = [_SettlingCell(self) for _ in range(6)]
        self._listed, self._appended, self._masked = map(_Part, self.cells[::2], self.cells[1::2])

    def read(self) -> Maybe | None:
        """The `Rows`, and whether they are present."""
        if (tracer := active_tracer.get()) is not None:
            if (listed := self._listed.read()) is not None:
                self._traced_lengths |= {len(listed.value.indices)} & {self._settled_length}
            elif not tracer.is_in_region:
                # A gradient that outlives its step is then overwritten in place by the next.
                self._listed.take_from(self._appended)
        terms = [rows for part in (self._listed, self._appended, self._masked) if (rows := part.read())]
        return _sum(terms) if terms else None

    def add(self, rows: Rows, is_present: presence.Flag) -> None:
        part = self._part_for(rows)
        earlier = part.read()
        if part is self._masked and earlier is None:
            rows = as_masked(rows, self.shape)
        part.write(Maybe(rows, is_present) if earlier is None else _sum([earlier, Maybe(rows, is_present)]))

    def clear(self) -> None:
        self._grows_in_loop = False
        for cell in self.cells:
            write(cell, None)

    def _part_for(self, rows: Rows) -> _Part:
        tracer = active_tracer.get()
        is_in_region = tracer is not None and tracer.is_in_region
        # A scan whose list grows is unrolled. Only a sparse table is worth that.
        self._grows_in_loop |= is_in_region and not self.is_sparse and self.read() is not None
        needs_one_shape = self._grows_in_loop or self._varies_too_much or (tracer and tracer.is_in_dynamic_region)
        if rows.is_masked or needs_one_shape:
            return self._masked
        if any(isinstance(each, Operand) for each in rows) and not is_in_region:
            return self._appended
        is_long = tracer is None and (earlier := self._listed.read()) and len(earlier.value.indices) > self.shape[0]
        return self._masked if is_long else self._listed

    def settle(self) -> None:
        """Move what a compiled call has appended to the list."""
        if (rows := self._appended.pop()) is None:
            return
        if (earlier := self._listed.pop()) is not None:
            rows = total([Rows(*[each[earlier.indices != NO_ROW] for each in earlier]), rows])
        self._settled_length = length = next(each for each in _LENGTHS if each >= len(rows.indices))
        if len(rows.indices) <= self.shape[0] and not self._varies_too_much:
            self._listed.put(rows if length == len(rows.indices) else padded(rows, length))
        else:
            masked = self._masked.pop()
            self._masked.put(as_masked(rows, self.shape) if masked is None else rows.added_to(masked))

    @property
    def _varies_too_much(self) -> bool:
        return len(self._traced_lengths) > _MOST_LENGTHS and not self.is_sparse


class _Part:
    """`Rows` or None, in a cell for each array."""

    def __init__(self, indices: _SettlingCell, values: _SettlingCell) -> None:
        self._cells = indices, values

    def read(self) -> Maybe | None:
        indices, values = map(read, self._cells)
        if type(values) is not Maybe:
            return None if values is None else Maybe(Rows(indices, values), True)
        return Maybe(Rows(indices.value, values.value).only_if(values.is_present), values.is_present)

    def write(self, rows: Maybe | None) -> None:
        for cell, array in zip(self._cells, rows.value if rows else (None, None), strict=True):
            write(cell, presence.flagged(array, presence.flag_of(rows)))

    def take_from(self, other: _Part) -> None:
        if (rows := other.read()) is not None:
            self.write(rows)
            other.write(None)

    def pop(self) -> Rows | None:
        """Take out the real contents, whether or not a trace is under way."""
        indices, values = self._cells
        if values.contents is None:
            return None
        rows, indices.contents, values.contents = Rows(indices.contents, values.contents), None, None
        return rows

    def put(self, rows: Rows) -> None:
        for cell, array in zip(self._cells, rows, strict=True):
            cell.contents, cell._private = array, False


class _SettlingCell(Cell):
    """A cell whose owner settles before anything looks at its contents."""

    __slots__ = ("_owner", "contents")

    def __init__(self, owner: RowGradient) -> None:
        self._owner = weakref.ref(owner)
        super().__init__()

    @property
    def _value(self) -> Any:
        if (owner := self._owner()) is not None:
            owner.settle()
        return self.contents

    @_value.setter
    def _value(self, value: Any) -> None:
        self.contents = value


def _sum(terms: Sequence[Maybe]) -> Maybe:
    rows, flags = zip(*terms, strict=True)
    return Maybe(total(rows), functools.reduce(presence.either, flags))
