"""`validation_split`. A row is assigned by a hash of its inputs and a `Split` that the model keeps.

So a model is never validated on a row that it has trained on, even if the data is reordered or extended. Checkpoints
hold these hashes, so the hash function must never change.
"""

import binascii
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tinygrad_lite.nn.module import Module
from tinygrad_lite.optim.base import Optimizer
from tinygrad_lite.random import stream
from tinygrad_lite.state import read
from tinygrad_lite.training.data import ArrayData, Data
from tinygrad_lite.training.labels import class_labels
from tinygrad_lite.training.strategy import current_strategy
from tinygrad_lite.training.tables import Array, Table

# Up to this many duplicates of a row stay on one side. Further ones are assigned independently, so that the model sees
# a common value in training.
_MAX_COPIES = 10
_REMEMBERED_ROWS = 64
# To sort by class and then by hash in one go, a key has the class above this many of the hash's leading bits.
_RANK_BITS = 36


class Split(NamedTuple):
    """A row is held out if its hash lies in the lowest `fraction` of all hashes, or is an exception, but not both.

    `exceptions` are what gave each class its exact share of the first data. `trained` has the lowest hashes that were
    trained on. A file of format 1 gives a Split without a fraction, and perhaps without a seed.
    """

    seed: int | None
    fraction: float | None = None
    copies: int = 1
    exceptions: str = ""
    trained: str = ""

    def holds(self, hashes: Array) -> Array:
        return _is_low(hashes, self.fraction or 0) ^ _isin(hashes, _decode(self.exceptions))


def split_of(model: Module) -> Split | None:
    """The model's split, or else that of a submodule that was trained before."""
    return next(filter(None, (vars(module).get("_split") for module in model.modules())), None)


def keep_split(model: Module, split: Split | None) -> None:
    if vars(model).get("_split") != split:  # An equal one would still make the guards of compiled steps fail.
        vars(model)["_split"] = split


@contextmanager
def splitting(
    model: Module, optimizer: Optimizer, data: Data, fraction: float, shuffle: bool
) -> Iterator[tuple[ArrayData, ArrayData]]:
    """The rows to train and to validate on. The model keeps the split, unless the block ends without a step taken."""
    if not isinstance(data, ArrayData):
        raise ValueError("validation_split needs arrays. With a source of batches, pass validation_data.")
    earlier = split = current_strategy.get().broadcast(split_of(model))
    count, steps = round(len(data) * fraction), optimizer.cells()["steps"]
    if shuffle and 0 < count < len(data):
        held, split = _held_out(data, float(fraction), earlier)
    else:
        held = np.arange(len(data)) >= len(data) - count
    if held.all() or not held.any():
        raise ValueError(
            f"validation_split={fraction} of {len(data)} rows leaves none to train or to validate on. "
            "Pass more rows, or validation_data."
        )
    before = read(steps)
    keep_split(model, split)
    try:
        yield data.split(held)
    finally:
        if read(steps) == before:
            keep_split(model, earlier)


def _held_out(data: ArrayData, fraction: float, earlier: Split | None) -> tuple[Array, Split]:
    split = earlier or Split(None, copies=_MAX_COPIES)
    seed = read(stream.origin).item() if split.seed is None else split.seed
    hashes, trained = _hashes(data.inputs, seed, split.copies), _decode(split.trained)
    if split.fraction is None or fraction > split.fraction:
        if earlier and earlier.fraction is None:
            wanted = _as_in_format_1(_labels(data), len(data), fraction, seed)
        else:
            wanted = _stratified(hashes, _strata(data, fraction), fraction)
        exceptions = hashes[wanted != _is_low(hashes, fraction)]
    else:
        exceptions = _decode(split.exceptions)
        if fraction < split.fraction:
            exceptions = exceptions[_is_low(exceptions, fraction)]
    split = split._replace(seed=seed, fraction=fraction, exceptions=_encode(np.unique(exceptions)))
    held = split.holds(hashes)
    if _isin(hashes[held], trained).any():
        raise ValueError(
            f"validation_split={fraction} would validate this model on rows that it has trained on, with a smaller "
            "split. Pass the validation_split that it was trained with, or validation_data."
        )
    lowest = np.union1d(trained, np.sort(hashes[~held])[:_REMEMBERED_ROWS])[:_REMEMBERED_ROWS]
    return held, split._replace(trained=_encode(lowest))


def _hashes(tables: list[Table], seed: int, copies: int) -> Array:
    """64 bits for each row, from its values as float32, so that neither dtype nor container matters."""
    import hashlib  # noqa: PLC0415  # Loaded on first use, to keep our own import quick.

    hashes = np.zeros(len(tables[0]), np.uint64)
    for table in tables:
        width = math.prod(table.shape[1:])
        keys = np.frombuffer(hashlib.shake_128(seed.to_bytes(8, "little")).digest(8 * width + 8), "<u8")
        for start, block in table.blocks():
            with np.errstate(over="ignore"):
                values = np.add(block, 0, dtype=np.float32)  # Adding 0 makes -0.0 the same as 0.0.
            sums = np.einsum("ij,j->i", values.reshape(len(block), width).view(np.uint32), keys[1:])
            hashes[start : start + len(block)] += stream.mix64(sums + keys[0])
    ordered = np.sort(hashes)
    if (ordered[copies:] == ordered[:-copies]).any():
        order = np.argsort(hashes, kind="stable")
        number = np.arange(len(hashes)) - np.searchsorted(ordered, ordered)
        extra = number >= copies
        hashes[order[extra]] = stream.mix64(ordered[extra] + number[extra].astype(np.uint64))
    return hashes


def _labels(data: ArrayData) -> Array | None:
    return class_labels(data.targets[0]) if len(data.targets) == 1 else None


def _strata(data: ArrayData, fraction: float) -> Array:
    """A number for each row's class. Classes that are too rare to have a whole row held out share the number 0."""
    if (labels := _labels(data)) is None:
        return np.zeros(len(data), np.uint8)
    classes, sizes = np.unique(labels, return_counts=True)
    is_common = sizes * fraction >= 1
    numbers: Array = np.where(is_common, is_common.cumsum(), 0).astype(np.min_scalar_type(len(classes)))
    return numbers[np.searchsorted(classes, labels)]


def _stratified(hashes: Array, strata: Array, fraction: float) -> Array:
    """Hold out `fraction` of each stratum: the rows with the lowest hashes."""
    counts = np.bincount(strata)
    ends = counts.cumsum()
    quotas = np.diff(np.round(ends * fraction).astype(int), prepend=0)
    keys = (hashes >> (64 - _RANK_BITS)).view(np.int64)
    keys |= np.left_shift(strata, _RANK_BITS, dtype=np.int64)
    highest = np.where(quotas > 0, np.sort(keys)[ends - counts + quotas - 1], -1)
    return keys <= highest[strata]  # type: ignore[no-any-return]


def _as_in_format_1(labels: Array | None, total: int, fraction: float, seed: int) -> Array:
    """The rows that such a file's model was validated on: evenly spaced rows of a shuffle, sorted by class."""
    generator, count = np.random.default_rng(seed), round(total * fraction)
    order = generator.permutation(total)
    if labels is not None:
        classes = np.unique(labels)
        ranks = generator.permutation(len(classes))[np.searchsorted(classes, labels[order])]
        order = order[np.argsort(ranks, kind="stable")]
    held = np.zeros(total, bool)
    held[order[(2 * np.arange(count) + 1) * total // (2 * count)]] = True
    return held


def _isin(hashes: Array, few: Array) -> Array:
    """A faster `np.isin`, which would sort all hashes. A table of the low 16 bits rules out most first."""
    found = np.isin(hashes.astype(np.uint16), few.astype(np.uint16), kind="table")
    found[found] = np.isin(hashes[found], few)
    return found


def _is_low(hashes: Array, fraction: float) -> Array:
    return hashes < int(fraction * 2**64)


def _encode(hashes: Array) -> str:
    return binascii.b2a_base64(hashes.astype("<u8").tobytes(), newline=False).decode()


def _decode(text: str) -> Array:
    return np.frombuffer(binascii.a2b_base64(text), "<u8")
