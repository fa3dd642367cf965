"""The checks behind `tl.detect_anomaly`.

A NaN in a branch that `where` discards does no harm, and stable formulas rely on that. So an anomaly is recorded where
it arises, tracked through the operations that propagate it, and reported only if it survives.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tinygrad_lite.autograd.graph import Node
from tinygrad_lite.errors import Line, user_line
from tinygrad_lite.ops import arithmetic, chain_rule, indexing, reductions
from tinygrad_lite.ops.primitive import Primitive, Value
from tinygrad_lite.ops.rows import Rows, lookup
from tinygrad_lite.state import Mode

# The operations that select among values, and so can discard a non-finite one on purpose.
_SELECTING = {arithmetic.select, chain_rule.chain_p, chain_rule.chain_over, arithmetic.maximum, arithmetic.minimum}
_SELECTING |= {arithmetic.discard, indexing.slice_p, indexing.gather, lookup, reductions.max_p, reductions.min_p}


class _Anomaly(NamedTuple):
    order: int
    message: str


class ForwardWatch:
    """Tracks the non-finite values of the forward pass."""

    def __init__(self) -> None:
        # By the id of each bad value, which is kept so that its id is not used again.
        self._anomalies: dict[int, tuple[Value, _Anomaly]] = {}
        self._unused: set[int] = set()
        self._masked_line: Line | None = None

    def check(self, primitive: Primitive, operands: Sequence[Value], result: Value, line: Line) -> None:
        """Note what an operation at the user's `line` did with bad values."""
        if result.dtype.kind != "f":
            return
        known = [id(each) for each in operands if id(each) in self._anomalies]
        inherited = min((self._anomalies[each][1] for each in known), default=None)
        survives = self._survives(primitive, operands, result)
        if survives or primitive in _SELECTING:
            self._unused.difference_update(known)
        anomaly = inherited if inherited and survives else self._new_anomaly(primitive, operands, result, line)
        if anomaly:
            self._anomalies[id(result)] = result, anomaly
            self._unused.add(id(result))

    def report(self) -> None:
        """Raise for the first anomaly that nothing has discarded."""
        first = min((self._anomalies[each][1] for each in self._unused), default=None)
        self._unused.clear()
        if first:
            raise FloatingPointError(first.message)

    def _survives(self, primitive: Primitive, operands: Sequence[Value], result: Value) -> bool:
        if primitive not in (arithmetic.select, arithmetic.discard):
            return _nonfinite_kind(result) is not None
        condition, *branches = operands  # The other branch may hold a mask's infinity.
        return bool(
            np.where(condition, *[id(each) in self._anomalies and ~np.isfinite(each) for each in branches]).any()
        )

    def _new_anomaly(
        self, primitive: Primitive, operands: Sequence[Value], result: Value, line: Line
    ) -> _Anomaly | None:
        # Masks bring their own infinities, which may vanish and return within one call, as in logsumexp.
        given = [_nonfinite_kind(each) for each in operands if id(each) not in self._anomalies]
        self._masked_line = line if "infinity" in given or line == self._masked_line else None
        kind = _nonfinite_kind(result)
        if kind is None or (kind == "infinity" and self._masked_line):
            return None
        verb = "was given" if kind in given else "produced"
        return _Anomaly(len(self._anomalies), f"{primitive.name} {verb} {kind} in the forward pass, at {line}")


class BackwardWatch:
    """Tracks the non-finite values of one backward pass."""

    def __init__(self) -> None:
        self._messages: dict[Node, str] = {}
        if watch := forward_watch.get():
            watch.report()

    def check(self, node: Node, incoming: Value, parent: Node, outgoing: Value) -> None:
        """Note a bad gradient on its way from `node` to `parent`."""
        if kind := _nonfinite_kind(outgoing):
            verb = "was given" if _nonfinite_kind(incoming) else "produced"
            place = f"at {node.line}" if node.line else "recorded before detect_anomaly began"
            message = f"The gradient of {node.primitive} {verb} {kind} in the backward pass, {place}"
            self._messages.setdefault(parent, self._messages.get(node, message))

    def report(self, gradients: dict[Node, Value]) -> None:
        """Raise if any of the gradients that the pass returns is not finite."""
        for node, gradient in gradients.items():
            if kind := _nonfinite_kind(gradient):
                fallback = f"A gradient was given as, or added up to, {kind} in the backward pass at {user_line()}"
                raise FloatingPointError(self._messages.get(node, fallback))


forward_watch: Mode[ForwardWatch | None] = Mode("forward_watch", default=None)


@contextmanager
def watching() -> Iterator[None]:
    """Track forward anomalies in a `with` block, and report at its end any that are not yet reported."""
    watch = ForwardWatch()
    token = forward_watch.set(watch)
    try:
        yield
    except Exception:
        watch.report()  # A NaN is the likely cause of whatever went wrong after it.
        raise
    finally:
        forward_watch.reset(token)
    watch.report()


def check_result(primitive: Primitive, operands: Sequence[Value], result: Value, node: Node | None) -> None:
    """Watch one operation, and have its node remember the user's line for the backward pass."""
    line = user_line()
    if node is not None and node.primitive is not None:
        node.line = line
    if watch := forward_watch.get():
        watch.check(primitive, operands, result, line)


def _nonfinite_kind(value: Value) -> str | None:
    if isinstance(value, dict):  # The cotangents of multiple results.
        return next(filter(None, map(_nonfinite_kind, value.values())), None)
    value = value.values if type(value) is Rows else value
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return None
    return "NaN" if np.isnan(array).any() else "infinity"
