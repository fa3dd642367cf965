"""The fast path for a source's batches: once one has been checked, others of its form differ only in their values."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.training.tables import Array, is_finite

_ARRAYS = np.ndarray, np.memmap
# Those whose conversion does not depend on the values.
_PLAIN_DTYPES = set(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "f2", "f4", "f8"]))


def form_of(batch: Any) -> Hashable:
    """The structure, shapes and dtypes of a batch. None unless it is made of plain arrays."""
    if type(batch) not in (tuple, list):
        return None
    forms = tuple(
        [
            (part.shape, part.dtype) if type(part) in _ARRAYS and part.dtype in _PLAIN_DTYPES else _form_of_tree(part)
            for part in batch
        ]
    )
    return None if None in forms else forms


def _form_of_tree(part: Any) -> Hashable:
    leaves, structure = trees.flatten(part, lambda value: isinstance(value, list))
    forms = structure and form_of(leaves)
    return (structure, forms) if forms else None


class Layout:
    """What batches of one form are converted to, as shown by the `structure` and the `stacks` of a checked one."""

    def __init__(self, structure: trees.Structure, stacks: list[Array]) -> None:
        self.structure, self._dtypes = structure, [stack.dtype for stack in stacks]
        self._float_places = [place for place, dtype in enumerate(self._dtypes) if dtype.kind == "f"]
        x, y, weights = trees.unflatten(structure, stacks)
        self._is_flat = type(x) is type(y) is np.ndarray and len(stacks) == 2
        self._is_weighted = type(weights) is np.ndarray

    def stack(self, batches: Sequence[Any], precision: type[np.floating]) -> list[Array] | None:
        """Each leaf stacked over the batches, or None if any value is refused."""
        leaves = batches if self._is_flat else [trees.flatten(batch)[0] for batch in batches]
        if len(batches) == 1:
            stacks = [leaf[None] for leaf in map(np.ascontiguousarray, leaves[0], self._dtypes)]
        else:
            stacks = list(map(np.ascontiguousarray, zip(*leaves, strict=True), self._dtypes))
        for place in self._float_places:
            if not is_finite(stacks[place], precision):
                return None
        if self._is_weighted:
            stacks[-1] = stacks[-1].reshape(len(batches), -1)
        return None if self._is_weighted and stacks[-1].min() < 0 else stacks
