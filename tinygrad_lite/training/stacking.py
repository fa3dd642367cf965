"""The fast path for a source's batches: once one has been checked, others of its form differ only in their values."""

from collections.abc import Hashable, Iterator, Sequence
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
    forms = tuple([_form_of_part(part) for part in batch])
    return None if None in forms else forms


def _form_of_part(part: Any) -> Hashable:
    if type(part) in _ARRAYS:
        return (part.shape, part.dtype) if part.dtype in _PLAIN_DTYPES else None
    leaves, structure = trees.flatten(part, lambda value: isinstance(value, list))
    forms = structure and form_of(leaves)
    return (structure, forms) if forms else None


class Layout:
    """What batches of one form are converted to, as shown by the `structure` and the `stacks` of a checked one."""

    def __init__(self, structure: trees.Structure, stacks: list[Array]) -> None:
        self.structure, self._dtypes = structure, [stack.dtype for stack in stacks]
        self._is_weighted = isinstance(trees.unflatten(structure, stacks)[2], np.ndarray)

    def stack(self, batches: Sequence[Any], precision: type[np.floating]) -> list[Array] | None:
        """Each leaf stacked over the batches, or None if any value is refused."""
        stacks = []
        for arrays, dtype in zip(_leaf_by_leaf(batches), self._dtypes, strict=True):
            stack = np.array(arrays, dtype, order="C") if len(arrays) > 1 else np.asarray(arrays[0], dtype, "C")[None]
            if dtype.kind == "f" and not is_finite(stack, precision):
                return None
            stacks.append(stack)
        if self._is_weighted:
            stacks[-1] = stacks[-1].reshape(len(batches), -1)
        return None if self._is_weighted and stacks[-1].min() < 0 else stacks


def _leaf_by_leaf(batches: Sequence[Any]) -> Iterator[Sequence[Array]]:
    """The first leaf of every batch, then the second, and so on."""
    for parts in zip(*batches, strict=True):
        if type(parts[0]) in _ARRAYS:
            yield parts
        else:
            yield from zip(*[trees.flatten(part)[0] for part in parts], strict=True)
