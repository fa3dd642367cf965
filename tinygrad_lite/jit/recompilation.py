"""Notices a function that is compiled over and over."""

from collections.abc import Hashable

from tinygrad_lite.jit.arguments import Call

# An integer that takes this many values for one shape is a position or a counter, and no setting.
_MANY_INTEGERS = 16
# A few versions may come back by chance after they were dropped.
_MANY_RETURNS = 8
_MOST_REMEMBERED = 1 << 16


class Recompilations:
    """Told of each version that is made or dropped."""

    def __init__(self) -> None:
        self._dropped: set[int] = set()
        self._integers: dict[Hashable, set[int]] = {}
        self._returns, self._has_advised = 0, False

    def note_dropped(self, key: Hashable) -> None:
        if len(self._dropped) < _MOST_REMEMBERED:
            self._dropped.add(hash(key))

    def advice(self, call: Call, kept: int) -> str | None:
        """What to do differently, the first time that there is cause."""
        advice = None if self._has_advised else self._on_integers(call) or self._on_cycling(call, kept)
        self._has_advised |= advice is not None
        return advice

    def _on_integers(self, call: Call) -> str | None:
        for place, leaf in enumerate(call.leaves):
            if type(leaf) is int:
                (values := self._integers.setdefault((place, call.shapes), set())).add(leaf)
                if len(values) == _MANY_INTEGERS:
                    return (
                        f"tl.jit has compiled a function for {len(values)} values of a Python integer, now {leaf}. "
                        "Pass a position or a count as a NumPy integer, np.int64(n), which is a run-time input."
                    )
        return None

    def _on_cycling(self, call: Call, kept: int) -> str | None:
        self._returns += hash(call.key) in self._dropped
        if self._returns < _MANY_RETURNS:
            return None
        return (
            f"tl.jit is tracing a function again and again: it is called with more than {kept} kinds of arguments in "
            "turn. Pad inputs to fewer shapes, and pass numbers that change as floats or arrays."
        )
