"""Data sets. They yield chunks: several batches of one size, stacked so that one native call can run them all."""

import copy
import functools
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.jit.shapes import REGULAR_SHAPES, Shapes
from tinygrad_lite.random import stream
from tinygrad_lite.training.frames import Columns, check_column_order, check_columns, check_indexes
from tinygrad_lite.training.labels import ClassWeights
from tinygrad_lite.training.stacking import Layout, form_of
from tinygrad_lite.training.tables import Array, Table

# A chunk of this size is still in the cache when its steps read it.
CHUNK_BYTES = 512 * 1024
type Precision = type[np.floating]


class Chunk(NamedTuple):
    """The leaves of `(x, y, weights)`, each of shape `(batches, rows, ...)`. A part that is absent is `()`.

    An input leaf with a table in `sources` holds row indices, and the step gathers those rows itself. Chunks
    with the same `layout`, if they have one, have batches of the same shapes and dtypes.
    """

    stacks: list[Array]
    structure: trees.Structure
    sources: tuple[Table | None, ...] = ()
    layout: Layout | None = None

    @property
    def batches(self) -> int:
        return len(self.stacks[0])

    @property
    def batch_size(self) -> int:
        return int(self.stacks[0].shape[1])

    @property
    def elements(self) -> int:
        """In one batch."""
        return sum(stack.size for stack in self.stacks) // self.batches

    @property
    def targets(self) -> Any:
        return trees.unflatten(self.structure, self.stacks)[1]

    def slice_batches(self, start: int, stop: int) -> Chunk:
        if start == 0 and stop >= self.batches:
            return self
        return self._replace(stacks=[stack[start:stop] for stack in self.stacks])


class ArrayData:
    """Inputs, targets and weights with the same number of rows. Tuples and dicts hold several arrays; a list is one.

    Every number must be finite in the model's `precision`. With None, the caller checks that.
    """

    is_regular: bool | None = True  # Its batches have one shape, but for a short last one.
    is_lazy = False

    def __init__(
        self, x: Any, y: Any = (), weights: Any = (), *, role: str = "", precision: Precision | None = np.float64
    ) -> None:
        self.inputs, self.targets = _tables(x, f"{role}x"), _tables(y, f"{role}y")
        self._weights = _tables(weights, "sample_weight")
        self._structure = trees.flatten((x, y, weights), _is_list)[1]
        self._rows: Array | None = None
        self.columns: Columns = [
            None if table.columns is None else list(table.columns) for table in self.inputs + self.targets
        ]
        tables = self.inputs + self.targets + self._weights
        if not self.inputs or not len(self.inputs[0]):
            raise ValueError(f"{role}x has no rows.")
        if len({len(table) for table in tables}) > 1:
            lengths = ", ".join(f"{table.name} has {len(table)}" for table in tables)
            raise ValueError(f"Each array needs one row for each example, but the lengths differ: {lengths}.")
        if indexes := {table.name: table.index for table in tables if table.index is not None}:
            check_indexes(indexes)
        if precision is not None:
            for table in tables:
                table.check_finite(precision)

    def __len__(self) -> int:
        return len(self.inputs[0]) if self._rows is None else len(self._rows)

    def count_batches(self, batch_size: int) -> int:
        return math.ceil(len(self) / batch_size)

    def chunks(self, batch_size: int, shuffle: bool = False) -> Iterator[Chunk]:
        """Every row once. The last batch is short if the rows do not divide evenly."""
        order = self._orders(1, True) if shuffle and len(self) > batch_size else self._rows
        tables = self.inputs + self.targets + self._weights
        gathered = [table for table in self.inputs if order is not None and table.is_worth_gathering(batch_size)]
        sources = tuple([table if table in gathered else None for table in self.inputs if gathered])
        in_place = [table for table in tables if table in gathered or (order is None and table.is_zero_copy)]
        row_bytes = sum(8 if table in in_place else table.row_bytes for table in tables)
        step = batch_size * max(1, CHUNK_BYTES // (1 + batch_size * row_bytes))
        whole = len(self) - len(self) % batch_size
        for start, stop in [*((at, min(at + step, whole)) for at in range(0, whole, step)), (whole, len(self))]:
            if stop > start:
                rows: Any = slice(start, stop) if order is None else order[start:stop]
                leading_shape = max(1, (stop - start) // batch_size), min(batch_size, stop - start)
                parts = [rows if table in gathered else table.take(rows) for table in tables]
                yield Chunk([part.reshape(*leading_shape, *part.shape[1:]) for part in parts], self._structure, sources)

    def count_mergeable_epochs(self, batch_size: int) -> int:
        """How many epochs fit into one chunk, which has batches of one size."""
        row_bytes = sum(table.row_bytes for table in self.inputs + self.targets + self._weights)
        return 0 if len(self) % min(batch_size, len(self)) else CHUNK_BYTES // (1 + len(self.inputs[0]) * row_bytes)

    def merged_epochs(self, count: int, batch_size: int, shuffle: bool) -> Chunk:
        """The batches that so many calls of `chunks` would give, as one chunk."""
        order = self._orders(count, shuffle and len(self) > batch_size)
        parts = [table.take(order) for table in self.inputs + self.targets + self._weights]
        return Chunk([part.reshape(-1, min(batch_size, len(self)), *part.shape[1:]) for part in parts], self._structure)

    def last(self, count: int) -> Chunk:
        """The last rows, as one batch."""
        rows = slice(-count, None) if self._rows is None else self._rows[-count:]
        return Chunk([table.take(rows)[None] for table in self.inputs + self.targets + self._weights], self._structure)

    def check_columns(self, expected: Columns | None) -> None:
        """Refuse frames that are not like those that the model is fitted on."""
        if any(self.columns):
            check_columns(self.columns[: len(self.inputs)], expected)
            check_column_order(self.columns, expected)

    def fingerprint(self) -> str:
        """A checksum of the shapes and the values."""
        checksum = 0
        for table in self.inputs + self.targets + self._weights:
            checksum = zlib.crc32(str(table.shape).encode(), checksum)
            for _, block in table.blocks():
                checksum = zlib.crc32(block.ravel().data, checksum)
        return f"{len(self)} rows with checksum {checksum:08x}"

    def split(self, held: Array) -> tuple[ArrayData, ArrayData]:
        """The rows to train on, and those that are `held` out."""
        training, validation = copy.copy(self), copy.copy(self)
        training._rows, validation._rows = np.flatnonzero(~held), np.flatnonzero(held)
        validation._set_weights(None)
        return training, validation

    def weighted(self, class_weights: ClassWeights | None) -> ArrayData:
        """The same data with class weights multiplied into the sample weights."""
        weights = None if not self._weights else self._weights[0].take(slice(None))
        if weights is not None and (len(self._weights) > 1 or weights.size != len(weights) or weights.min() < 0):
            raise ValueError("sample_weight must be one array, with one number of at least 0 for each row.")
        if class_weights is not None:
            by_class = class_weights.of(self.targets, self.example, self._rows)
            self._set_weights(by_class if weights is None else (by_class.T * weights.ravel()).T)
        elif weights is not None:
            self._set_weights(weights.ravel())
        return self

    def example(self, rows: int = 2) -> Any:
        """The inputs of the last `rows` rows, as one batch."""
        chunk = self.last(rows)
        return trees.unflatten(chunk.structure, [stack[0] for stack in chunk.stacks])[0]

    def _orders(self, epochs: int, shuffle: bool) -> Array:
        """The numbers of the rows, for one epoch after another."""
        orders = (np.arange(len(self)) if self._rows is None else self._rows)[None].repeat(epochs, axis=0)
        for epoch, generator in enumerate(stream.numpy_generators(epochs) if shuffle else ()):
            generator.shuffle(orders[epoch])
        return orders.ravel()

    def _set_weights(self, weights: Array | None) -> None:
        x, y, _ = trees.unflatten(self._structure, self.inputs + self.targets + self._weights)
        self._weights = [] if weights is None else [Table(weights, "sample_weight")]
        self._structure = trees.flatten((x, y, () if weights is None else weights))[1]


class BatchSource:
    """An iterable of `(x, y)` or `(x, y, weights)` batches, such as a list or a data loader.

    If it `is_lazy`, user code runs between batches, which may refill their arrays or look at the model. Each batch is
    then drawn only when the step before it is done.
    """

    def __init__(self, batches: Iterable[Any], role: str, passes: int, precision: Precision) -> None:
        if hasattr(batches, "shape") or not isinstance(batches, Iterable):
            raise TypeError(f"{role}y is missing. Pass the targets too, or a source of (x, y) batches as {role}x.")
        if passes > 1 and isinstance(batches, Iterator):
            raise TypeError(
                "A generator is used up after one epoch. Pass a list, or an object whose __iter__ restarts."
            )
        self.batches, self._role, self._precision = batches, role, precision
        self.is_lazy = type(batches) not in (list, tuple)
        self.columns: Columns = []
        self._layouts: dict[Hashable, Layout] = {}
        self._class_weights: ClassWeights | None = None
        self._expected: Columns | None = None

    @functools.cached_property
    def shapes(self) -> Counter[Shapes] | None:
        """How many batches have each shape. None if only reading them would tell."""
        if not isinstance(self.batches, (list, tuple)):
            return None
        batches = [trees.flatten(tuple(each) if _is_list(each) else each, _is_list)[0] for each in self.batches]
        return Counter([tuple([tuple(getattr(leaf, "shape", ())) for leaf in leaves]) for leaves in batches])

    @property
    def is_regular(self) -> bool | None:
        """Whether the batches have no more shapes than those of arrays, if that is known."""
        return None if self.shapes is None else len(self.shapes) <= REGULAR_SHAPES

    def count_batches(self, batch_size: int) -> int | None:
        return len(self.batches) if isinstance(self.batches, Sized) else None

    def chunks(self, batch_size: int, shuffle: bool = False) -> Iterator[Chunk]:
        """The batches as they come: the source chooses their size and order."""
        number = 0
        for form, run in self._runs():
            if (chunk := self._stacked(number, form, run)) is not None:
                yield chunk
            else:
                yield from itertools.starmap(self._checked_chunk, enumerate(run, number))
            number += len(run)
        if not number:
            raise ValueError(f"The source of {self._role}batches is empty. Each pass must start it afresh.")

    def check_columns(self, expected: Columns | None) -> None:
        """Refuse frames that are not like those that the model is fitted on, as they arrive."""
        self._expected = expected

    def fingerprint(self) -> str:
        """Only a list is read for this. Another source may be endless, costly or different each time."""
        if not isinstance(self.batches, (list, tuple)):
            return f"a source of {self.count_batches(1) or 'some'} batches"
        checksum = zlib.crc32("".join(self._checked(*each).fingerprint() for each in enumerate(self.batches)).encode())
        return f"{len(self.batches)} batches with checksum {checksum:08x}"

    def weighted(self, class_weights: ClassWeights | None) -> BatchSource:
        if class_weights is not None and class_weights.is_balanced:
            raise ValueError("class_weight='balanced' needs all labels at once. For a source of batches, pass a dict.")
        self._class_weights = class_weights
        return self

    def _runs(self) -> Iterator[tuple[Hashable, Sequence[Any]]]:
        """Consecutive batches of one form, as many as make a chunk."""
        if self.is_lazy:
            for batch in self.batches:
                yield form_of(batch), (batch,)
            return
        for form, (first, *rest) in itertools.groupby(self.batches, form_of):
            size = CHUNK_BYTES if form is None else sum(leaf.nbytes for leaf in trees.flatten(first)[0])
            for run in itertools.batched([first, *rest], max(1, CHUNK_BYTES // (1 + size)), strict=False):
                yield form, run

    def _stacked(self, number: int, form: Hashable, run: Sequence[Any]) -> Chunk | None:
        """The batches as one chunk. None if they have to be checked in full, which also says what is wrong."""
        if form is None or self._class_weights is not None:
            return None
        if (layout := self._layouts.get(form)) is None:
            first = self._checked_chunk(number, run[0])
            layout = self._layouts[form] = Layout(first.structure, first.stacks)
        return (
            None
            if (stacks := layout.stack(run, self._precision)) is None
            else Chunk(stacks, layout.structure, (), layout)
        )

    def _checked_chunk(self, number: int, batch: Any) -> Chunk:
        arrays = self._checked(number, batch)
        return next(arrays.weighted(self._class_weights).chunks(len(arrays)))

    def _checked(self, number: int, batch: Any) -> ArrayData:
        if not isinstance(batch, (tuple, list)) or len(batch) not in (2, 3):
            raise TypeError(f"Without y, {self._role}x must yield (x, y) batches, but item {number} is not one.")
        arrays = ArrayData(*batch, role=f"{self._role}batch {number}'s ", precision=self._precision)
        self.columns = self.columns or arrays.columns
        arrays.check_columns(self.columns)
        arrays.check_columns(self._expected)
        return arrays


type Data = ArrayData | BatchSource


def as_data(
    x: Any, y: Any, weights: Any = None, *, role: str = "", passes: int = 1, precision: Precision = np.float64
) -> Data:
    """Arrays, or without `y` a source of batches that will be iterated `passes` times."""
    if y is not None:
        return ArrayData(x, y, () if weights is None else weights, role=role, precision=precision)
    if weights is not None:
        raise ValueError("A source of batches brings its own weights: have it yield (x, y, weights).")
    return BatchSource(x, role, passes, precision)


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _tables(tree: Any, name: str) -> list[Table]:
    leaves, structure = trees.flatten(tree, _is_list)
    if isinstance(tree, tuple) and any(map(np.isscalar, leaves)):
        raise TypeError(f"A tuple stands for several arrays. If {name} is a tuple of rows, pass list({name}).")
    return [Table(leaf, name if structure is None else f"{name}[{number}]") for number, leaf in enumerate(leaves)]
