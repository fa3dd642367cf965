"""Builders for the regions of a graph. They implement `state.RegionBuilder`, through which autograd traces bodies."""

from collections.abc import Sequence

import numpy as np

from tinygrad_lite.compiler.ir.graph import FINAL, ROW, YIELD, Cond, Node, Region, Scan, While
from tinygrad_lite.compiler.trace import promotion, simplify
from tinygrad_lite.compiler.trace.recorder import Recorder
from tinygrad_lite.compiler.trace.symbolic import Symbolic
from tinygrad_lite.compiler.trace.updates import sparse_final
from tinygrad_lite.ops.checks import require
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.state import RegionBuilder, Trips


def open_region(recorder: Recorder, trips: Trips) -> RegionBuilder:
    """Start a region. Operations are recorded into it until it is closed or abandoned."""
    if trips.kind == "scan":
        return _Builder(recorder, Scan(recorder.region, trips.count, trips.reverse), trips)
    if trips.kind == "cond":
        return _CondBuilder(recorder, Cond(recorder.region, recorder.symbolic(trips.count).node), trips)
    return (
        _WhileBuilder(recorder, While(recorder.region), trips)
        if trips.count is None
        else _ReplayBuilder(recorder, trips)
    )


class _Builder:
    """As it stands it builds a `Scan`."""

    def __init__(self, recorder: Recorder, region: Region, trips: Trips) -> None:
        self.trips, self._recorder, self._region = trips, recorder, region
        self._index: tuple[Node, ...] = ()  # The second operand of a `While`'s rows and stacks.
        recorder.region = region

    def carry(self, initial: Value) -> Value:
        carried = self._region.carry(self._recorder.symbolic(initial).node)
        return self._recorder.handle(carried, weak=promotion.is_weak(initial))

    def row(self, stack: Value) -> Value:
        node = self._recorder.symbolic(stack).node
        return self._recorder.handle(self._recorder.node(ROW, (node, *self._index), {}, node.shape[1:], node.dtype))

    def varies(self, value: Value) -> bool:
        return isinstance(value, Symbolic) and value.node.region is self._region

    def close(self, pairs: Sequence[tuple[Value, Value]]) -> list[Value]:
        recorder, region = self._recorder, self._region
        region.carries |= {carried.node: recorder.symbolic(following).node for carried, following in pairs}
        recorder.region = region.parent
        recorder.body_of(region.parent).append(region)
        return [recorder.handle(region.result(FINAL, carried.node), carried.weak) for carried, _ in pairs]

    def abandon(self) -> None:
        self._recorder.region = self._region.parent

    def stack(self, value: Value) -> Value:
        length = self.trips.tape.capacity if self._index else self.trips.count
        if self.varies(value):
            return simplify.stacked(value, length, *self._index)
        return np.broadcast_to(self._recorder.symbolic(value)._as_array(), (length, *value.shape))


class _CondBuilder(_Builder):
    """The body runs at most once, so it reads values from outside as they are, and its stacks have no extra axis."""

    def carry(self, initial: Value) -> Value:
        return initial

    def row(self, stack: Value) -> Value:
        return stack

    def close(self, pairs: Sequence[tuple[Value, Value]]) -> list[Value]:
        symbolic, branch = self._recorder.symbolic, self._region
        assert isinstance(branch, Cond)
        sparse = [sparse_final(symbolic(initial), symbolic(following).node, branch) for initial, following in pairs]
        finals = super().close([(_Builder.carry(self, initial), following) for initial, following in pairs])
        return [rebuild() if rebuild else final for rebuild, final in zip(sparse, finals, strict=True)]

    def stack(self, value: Value) -> Value:
        return self._recorder.handle(self._region.result(YIELD, value.node)) if self.varies(value) else value


class _WhileBuilder(_Builder):
    """A loop whose first carry is its condition. It counts its iterations, and stacks values on a tape."""

    def close(self, pairs: Sequence[tuple[Value, Value]]) -> list[Value]:
        tape, count = self._recorder.tape(self._region), self.carry(np.int64(0))
        # On a tape that is full the last row is overwritten. The loop that reads the tape refuses to run then.
        self._index = (np.minimum(count, tape.capacity - 1).node,)
        *finals, count = super().close([*pairs, (count, count + 1)])
        self.trips = self.trips._replace(count=count, tape=tape)
        return finals


class _ReplayBuilder(_Builder):
    """A loop over the rows that an earlier `While` has put on its tape."""

    def __init__(self, recorder: Recorder, trips: Trips) -> None:
        count = recorder.symbolic(trips.count)
        count = require(count, count <= trips.tape.capacity, "{value}", trips.tape)
        start = count > 0, count - 1 if trips.reverse else np.int64(0)
        super().__init__(recorder, While(recorder.region), trips)
        condition, index = map(self.carry, start)
        following = index - 1 if trips.reverse else index + 1
        self._control = [(condition, following >= 0 if trips.reverse else following < count), (index, following)]
        self._index = (index.node,)

    def close(self, pairs: Sequence[tuple[Value, Value]]) -> list[Value]:
        return super().close([*self._control, *pairs])[len(self._control) :]
