"""The checks behind `tl.detect_anomaly`.

A NaN in a branch that `where` discards does no harm, and stable formulas rely on that. So a fault is noted where it
arises, followed through the operations that spread it, and reported only if it survives.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tinygrad_lite.autograd.graph import Node
from tinygrad_lite.errors import Line, user_line
from tinygrad_lite.ops import arithmetic, chain_rule, indexing, reductions
from tinygrad_lite.ops.primitive import Primitive, Value
from tinygrad_lite.state import Mode

# The operations that choose among values, and so can leave a bad one behind on purpose.
_CHOOSERS = {arithmetic.select, chain_rule.chain_p, chain_rule.chain_over, arithmetic.maximum, arithmetic.minimum}
_CHOOSERS |= {arithmetic.discard, indexing.slice_p, indexing.gather, reductions.max_p, reductions.min_p}


class _Fault(NamedTuple):
    order: int
    message: str


class ForwardWatch:
    """Follows the faults of the forward pass."""

    def __init__(self) -> None:
        # By the id of each bad value, which is kept so that its id is not used again.
        self._faults: dict[int, tuple[Value, _Fault]] = {}
        self._unused: set[int] = set()
        self._masked_line: Line | None = None

    def check(self, primitive: Primitive, operands: Sequence[Value], result: Value, line: Line) -> None:
        """Note what an operation at the user's `line` did with bad values."""
        if result.dtype.kind != "f":
            return
        known = [id(each) for each in operands if id(each) in self._faults]
        inherited = min((self._faults[each][1] for each in known), default=None)
        survives = self._survives(primitive, operands, result)
        if survives or primitive in _CHOOSERS:
            self._unused.difference_update(known)
        fault = inherited if inherited and survives else self._new_fault(primitive, operands, result, line)
        if fault:
            self._faults[id(result)] = result, fault
            self._unused.add(id(result))

    def report(self) -> None:
        """Raise for the first fault that nothing has discarded."""
        first = min((self._faults[each][1] for each in self._unused), default=None)
        self._unused.clear()
        if first:
            raise FloatingPointError(first.message)

    def _survives(self, primitive: Primitive, operands: Sequence[Value], result: Value) -> bool:
        if primitive not in (arithmetic.select, arithmetic.discard):
            return _flaw(result) is not None
        condition, *branches = operands  # The other branch may hold a mask's infinity.
        return bool(np.where(condition, *[id(each) in self._faults and ~np.isfinite(each) for each in branches]).any())

    def _new_fault(self, primitive: Primitive, operands: Sequence[Value], result: Value, line: Line) -> _Fault | None:
        # Masks bring their own infinities, which may vanish and return within one call, as in logsumexp.
        given = [_flaw(each) for each in operands if id(each) not in self._faults]
        self._masked_line = line if "infinity" in given or line == self._masked_line else None
        flaw = _flaw(result)
        if flaw is None or (flaw == "infinity" and self._masked_line):
            return None
        verb = "was given" if flaw in given else "produced"
        return _Fault(len(self._faults), f"{primitive.name} {verb} {flaw} in the forward pass, at {line}")


class BackwardWatch:
    """Follows the faults of one backward pass."""

    def __init__(self) -> None:
        self._messages: dict[Node, str] = {}
        if watch := forward_watch.get():
            watch.report()

    def check(self, node: Node, incoming: Value, parent: Node, outgoing: Value) -> None:
        """Note a bad gradient on its way from `node` to `parent`."""
        if flaw := _flaw(outgoing):
            verb = "was given" if _flaw(incoming) else "produced"
            place = f"at {node.line}" if node.line else "recorded before detect_anomaly began"
            message = f"The gradient of {node.primitive} {verb} {flaw} in the backward pass, {place}"
            self._messages.setdefault(parent, self._messages.get(node, message))

    def report(self, gradients: dict[Node, Value]) -> None:
        """Raise if any of the gradients that the pass returns is not finite."""
        for node, gradient in gradients.items():
            if flaw := _flaw(gradient):
                unblamed = f"A gradient was given as, or added up to, {flaw} in the backward pass at {user_line()}"
                raise FloatingPointError(self._messages.get(node, unblamed))


forward_watch: Mode[ForwardWatch | None] = Mode("forward_watch", default=None)


@contextmanager
def watching() -> Iterator[None]:
    """Follow forward faults through a `with` block, and report at its end those that no backward pass has."""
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


def _flaw(value: Value) -> str | None:
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return None
    return "NaN" if np.isnan(array).any() else "infinity"
