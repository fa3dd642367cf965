"""Copies and checks many small arrays at once. Array by array, that can outlast an epoch of a deep model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_lite.state import Cell, is_private, peek, revision
from tinygrad_lite.training.tables import Array

_SMALL_BYTES = 32 * 1024


class Pack:
    """Views of the small arrays that native code updates in place. Of the `cells` and `weights`, it lists the rest."""

    def __init__(self, cells: Sequence[Cell], weights: Sequence[Cell]) -> None:
        self._revision = revision.latest
        self._arrays = {
            cell: peek(cell) for cell in cells if is_private(cell) and 0 < peek(cell).nbytes <= _SMALL_BYTES
        }
        views = {cell: array.ravel("K").data for cell, array in self._arrays.items()}
        self._views = list(views.values())
        self._weight_views: dict[np.dtype[Any], list[memoryview]] = defaultdict(list)
        for cell in filter(views.__contains__, weights):
            self._weight_views[peek(cell).dtype].append(views[cell])
        self.other_cells = [cell for cell in cells if cell not in views]
        self.other_weights = [cell for cell in weights if cell not in views]

    @property
    def is_current(self) -> bool:
        """Whether every cell still has the array that it had."""
        return self._revision is revision.latest

    def is_finite(self) -> bool:
        """Whether the packed weights are finite."""
        return all(
            0 not in np.isfinite(np.frombuffer(b"".join(views), dtype)).tobytes()
            for dtype, views in self._weight_views.items()
        )

    def copy(self) -> bytes:
        """The present contents of the arrays."""
        return b"".join(self._views)

    def unpack(self, contents: bytes) -> Iterator[tuple[Cell, Array]]:
        """Each cell with its value in a `copy`."""
        offset = 0
        for cell, array in self._arrays.items():
            value = np.empty_like(array)
            value.ravel("K")[:] = np.frombuffer(contents, array.dtype, array.size, offset)
            offset += array.nbytes
            yield cell, value
