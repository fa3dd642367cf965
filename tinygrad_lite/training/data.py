"""Data sets, which hand out chunks: several batches of one size, stacked so that one native call can run them all."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tinygrad_lite import random, trees
from tinygrad_lite.training import labels
from tinygrad_lite.training.tables import Array, Table

# A chunk of this size is still in the cache when its steps read it.
CHUNK_BYTES = 512 * 1024
type ClassWeight = Mapping[Any, float] | str | None
# The names of the columns of each input, or None for one that is not a frame.
type Columns = list[list[str] | None]


class Chunk(NamedTuple):
    """The leaves of `(x, y, weights)`, each of shape `(batches, rows, ...)`. A part that is absent is `()`.

    Each of the first leaves that has a table in `sources` holds row numbers, and the step picks those rows itself.
    """

    stacks: list[Array]
    structure: trees.Structure
    sources: tuple[Table | None, ...] = ()

    @property
    def batches(self) -> int:
        return len(self.stacks[0])

    @property
    def batch_size(self) -> int:
        return int(self.stacks[0].shape[1])

    @property
    def targets(self) -> Any:
        return trees.unflatten(self.structure, self.stacks)[1]

    def between(self, start: int, stop: int) -> Chunk:
        if start == 0 and stop >= self.batches:
            return self
        return self._replace(stacks=[stack[start:stop] for stack in self.stacks])


class Arrays:
    """Inputs, targets and weights with the same number of rows. Tuples and dicts hold several arrays; a list is one."""

    def __init__(self, x: Any, y: Any = (), weights: Any = (), *, role: str = "", checked: bool = True) -> None:
        self.inputs, self.targets = _tables(x, f"{role}x"), _tables(y, f"{role}y")
        self._weights = _tables(weights, "sample_weight")
        self._structure = trees.flatten((x, y, weights), _is_list)[1]
        self._rows: Array | None = None
        self.columns: Columns = [None if table.columns is None else list(table.columns) for table in self.inputs]
        tables = self.inputs + self.targets + self._weights
        if not self.inputs or not len(self.inputs[0]):
            raise ValueError(f"{role}x has no rows.")
        if len({len(table) for table in tables}) > 1:
            lengths = ", ".join(f"{table.name} has {len(table)}" for table in tables)
            raise ValueError(f"Each array needs one row for each example, but the lengths differ: {lengths}.")
        for table in tables if checked else ():
            table.check_finite()

    def __len__(self) -> int:
        return len(self.inputs[0]) if self._rows is None else len(self._rows)

    def count_batches(self, batch_size: int) -> int | None:
        return math.ceil(len(self) / batch_size)

    def chunks(self, batch_size: int, shuffle: bool = False) -> Iterator[Chunk]:
        """Every row once. The last batch is short if the rows do not divide evenly."""
        order = self._rows
        if shuffle and len(self) > batch_size:
            order = random.numpy_generator().permutation(len(self) if order is None else order)
        tables = self.inputs + self.targets + self._weights
        picked = [table for table in self.inputs if order is not None and table.is_worth_picking(batch_size)]
        sources = tuple([table if table in picked else None for table in self.inputs if picked])
        in_place = [table for table in tables if table in picked or (order is None and table.is_ready)]
        row_bytes = sum(8 if table in in_place else table.row_bytes for table in tables)
        step = batch_size * max(1, CHUNK_BYTES // (1 + batch_size * row_bytes))
        whole = len(self) - len(self) % batch_size
        for start, stop in [*((at, min(at + step, whole)) for at in range(0, whole, step)), (whole, len(self))]:
            if stop > start:
                rows: Any = slice(start, stop) if order is None else order[start:stop]
                lead = max(1, (stop - start) // batch_size), min(batch_size, stop - start)
                parts = [rows if table in picked else table.take(rows) for table in tables]
                yield Chunk([part.reshape(*lead, *part.shape[1:]) for part in parts], self._structure, sources)

    def last(self, count: int) -> Chunk:
        """The last rows, as one batch."""
        rows = slice(-count, None) if self._rows is None else self._rows[-count:]
        return Chunk([table.take(rows)[None] for table in self.inputs + self.targets + self._weights], self._structure)

    def split(self, fraction: float, seed: int | None) -> tuple[Arrays, Arrays]:
        """Training and validation rows: the tail without a seed, else a random part with its share of each class."""
        count = round(len(self) * fraction)
        if not 0 < count < len(self):
            raise ValueError(f"validation_split={fraction} of {len(self)} rows leaves none to train or to validate on.")
        held = np.zeros(len(self), bool)
        held[slice(-count, None) if seed is None else labels.stratified(self._labels(), len(self), count, seed)] = True
        training, validation = copy.copy(self), copy.copy(self)
        training._rows, validation._rows = np.flatnonzero(~held), np.flatnonzero(held)
        validation._set_weights(None)
        return training, validation

    def weighted(self, class_weight: ClassWeight, ignored: int | None = None) -> Arrays:
        """The same data with class weights multiplied into the sample weights."""
        weights = None if not self._weights else self._weights[0].take(slice(None))
        if weights is not None and (len(self._weights) > 1 or weights.size != len(weights) or weights.min() < 0):
            raise ValueError("sample_weight must be one array, with one number of at least 0 for each row.")
        if class_weight is not None:
            by_class = labels.class_weights(self._labels(), self._rows, class_weight, ignored)
            weights = by_class if weights is None else by_class * weights.ravel()
        if weights is not None:
            self._set_weights(weights.ravel())
        return self

    def _labels(self) -> Array | None:
        return labels.class_labels(self.targets[0]) if len(self.targets) == 1 else None

    def _set_weights(self, weights: Array | None) -> None:
        x, y, _ = trees.unflatten(self._structure, self.inputs + self.targets + self._weights)
        self._weights = [] if weights is None else [Table(weights, "sample_weight")]
        self._structure = trees.flatten((x, y, () if weights is None else weights))[1]


class Source:
    """Something that yields `(x, y)` or `(x, y, weights)` batches each time it is iterated."""

    def __init__(self, batches: Iterable[Any], role: str, passes: int) -> None:
        if hasattr(batches, "shape") or not isinstance(batches, Iterable):
            raise TypeError(f"{role}y is missing. Pass the targets too, or a source of (x, y) batches as {role}x.")
        if passes > 1 and isinstance(batches, Iterator):
            raise TypeError(
                "A generator is used up after one epoch. Pass a list, or an object whose __iter__ restarts."
            )
        self.batches, self._role = batches, role
        self.columns: Columns = []
        self._class_weight: ClassWeight = None

    def count_batches(self, batch_size: int) -> int | None:
        return len(self.batches) if hasattr(self.batches, "__len__") else None  # type: ignore[arg-type]

    def chunks(self, batch_size: int, shuffle: bool = False) -> Iterator[Chunk]:
        """The batches as they come: the source chooses their size and order."""
        number = -1
        for number, batch in enumerate(self.batches):
            if not isinstance(batch, (tuple, list)) or len(batch) not in (2, 3):
                raise TypeError(f"Without y, {self._role}x must yield (x, y) batches, but item {number} is not one.")
            arrays = Arrays(*batch, role=f"{self._role}batch {number}'s ").weighted(self._class_weight)
            self.columns = self.columns or arrays.columns
            check_columns(arrays.columns, self.columns)
            yield from arrays.chunks(len(arrays))
        if number < 0:
            raise ValueError(f"The source of {self._role}batches is empty. Each pass must start it afresh.")

    def split(self, fraction: float, seed: int | None) -> NoReturn:
        raise ValueError("validation_split needs arrays. With a source of batches, pass validation_data.")

    def weighted(self, class_weight: ClassWeight, ignored: int | None = None) -> Source:
        if isinstance(class_weight, str):
            raise ValueError("class_weight='balanced' needs all labels at once. For a source of batches, pass a dict.")
        self._class_weight = class_weight
        return self


type Data = Arrays | Source


def as_data(x: Any, y: Any, weights: Any = None, *, role: str = "", passes: int = 1) -> Data:
    """Arrays, or without `y` a source of batches that is to be gone through `passes` times."""
    if y is not None:
        return Arrays(x, y, () if weights is None else weights, role=role)
    if weights is not None:
        raise ValueError("A source of batches brings its own weights: have it yield (x, y, weights).")
    return Source(x, role, passes)


def check_columns(columns: Columns, expected: Columns | None) -> None:
    """Refuse frames whose columns are not those that the model was fitted on, in that order."""
    for found, wanted in zip(columns, expected or (), strict=False):
        if found is not None and wanted is not None and found != wanted:
            missing, extra = [c for c in wanted if c not in found], [c for c in found if c not in wanted]
            fault = f"missing {missing}, unexpected {extra}" if missing or extra else f"the order is {found}"
            raise ValueError(f"The columns differ from those in fit: {fault}. Select them with frame[{wanted}].")


def check_column_order(columns: Columns, earlier: Columns | None) -> None:
    """A model may be trained further on other columns, but the same ones in another order are a mistake."""
    for found, wanted in zip(columns, earlier or (), strict=False):
        if sorted(found or ()) == sorted(wanted or ()):
            check_columns([found], [wanted])


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _tables(tree: Any, name: str) -> list[Table]:
    leaves, structure = trees.flatten(tree, _is_list)
    if isinstance(tree, tuple) and any(map(np.isscalar, leaves)):
        raise TypeError(f"A tuple stands for several arrays. If {name} is a tuple of rows, pass list({name}).")
    return [Table(leaf, name if structure is None else f"{name}[{number}]") for number, leaf in enumerate(leaves)]
