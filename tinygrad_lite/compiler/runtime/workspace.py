"""The memory for temporaries, which programs that never run at once can share."""

from typing import Any

import numpy as np

from tinygrad_lite.ops.aligned import allocate

_NOTHING = np.empty(0, np.uint8)


class Workspace:
    """An `arena` as large as any of its users needs. Its contents are those that its latest `user` left."""

    def __init__(self) -> None:
        self.arena: np.ndarray[Any, Any] = _NOTHING
        self.user: object = None
        self._next: Workspace | None = None

    def reserve(self, size: int) -> None:
        """Take the arena from its user, and see that it has at least so many bytes."""
        self.user = None
        if size > self.arena.size:
            self.arena = _NOTHING  # Never both at once.
            self.arena = allocate((size,), _NOTHING.dtype)

    def lend(self) -> tuple[np.ndarray[Any, Any], object]:
        """Take away the arena and its user, to be put back later. Whoever reserves it meanwhile gets another."""
        lent, self.arena, self.user = (self.arena, self.user), _NOTHING, None
        return lent

    def next(self) -> Workspace:
        """The workspace of one more thread."""
        self._next = self._next or Workspace()
        return self._next
