"""Tiered compilation: batches of a shape run eagerly until the time lost would have paid for compiling them.

Eager and compiled steps round differently, so the choice rests on counts and estimates and never on a clock or on the
disk cache. A checkpoint keeps the counts.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tinygrad_lite.jit.function import KEPT_CALLS
from tinygrad_lite.jit.shapes import REGULAR_SHAPES, ShapeHistory, Shapes, count_elements
from tinygrad_lite.nn.module import Module

if TYPE_CHECKING:
    from tinygrad_lite.compiler.ir.workload import Workload

# In seconds, on a typical core. Only their ratios matter.
_EAGER_NODE, _EAGER_NODE_IN_LOOP = 2e-6, 1.2e-6
_EAGER_BYTE, _EAGER_STATE_BYTE, _NATIVE_CALL = 1.3e-10, 3e-10, 2e-5
_TRACED_NODE, _COMPILED_NODE, _COMPILER_START = 4e-5, 6e-4, 0.05
# Among compiled steps an eager one loses this much more: state is copied, and BLAS's threads spin on our cores.
_AMONG_COMPILED = 3
# An estimate takes a trace, so it waits until the eager work is this long by a guess from the size of the model.
_WORTH_ESTIMATING = 0.05
_GUESS_PER_MODULE, _GUESS_PER_ELEMENT, _GUESS_PER_ELEMENT_AND_WEIGHT = 1e-4, 1e-7, 1e-11


class Work(NamedTuple):
    """Some `batches` of so many `shapes`, with their `elements` in all."""

    shapes: int = 0
    batches: int = 0
    elements: int = 0


def work_of(counts: Counter[Shapes]) -> Work:
    """That of so many batches of each shape."""
    return Work(len(counts), counts.total(), sum(n * count_elements(shapes) for shapes, n in counts.items()))


class Guess(NamedTuple):
    """Very roughly, the seconds that eager code takes."""

    per_batch: float
    per_element: float


def guess_for(model: Module) -> Guess:
    """The guess for a step through a model."""
    weights = sum(each.size for each in model.parameters())
    return Guess(_GUESS_PER_MODULE * len(model.modules()), _GUESS_PER_ELEMENT + _GUESS_PER_ELEMENT_AND_WEIGHT * weights)


class Demand(NamedTuple):
    """A number of `batches` of one `shape`, each with so many `elements`, among `expected` that are known to come.

    They are part of a `whole_pass` over the data, if that is known.
    """

    shape: str
    elements: int
    batches: int
    expected: int
    whole_pass: Work


@dataclass
class Tiering:
    """The counts for one step, in plain values that a checkpoint can hold."""

    eager_batches: dict[str, int] = field(default_factory=dict)  # By shape.
    compiled: list[str] = field(default_factory=list)
    total_batches: int = 0  # Of all that ran eagerly,
    total_elements: int = 0  # and their elements.
    free_programs: int = 0  # Those for regular data, which eager steps need not pay for.
    # The nodes of the step's graph, and what compiled code saves for each batch and for each of its elements.
    estimate: tuple[int, float, float] | None = None

    @property
    def is_full(self) -> bool:
        """Whether one more shape would push another out of the compiled function, to be traced over and over."""
        return len(self.compiled) >= KEPT_CALLS

    def is_among_first(self, shape: str) -> bool:
        """Whether the shapes so far, with this one, are as few as in data of one shape."""
        others = len(self.compiled) + len(self.eager_batches) - (shape in self.eager_batches)
        return others < REGULAR_SHAPES

    def pays(self, demand: Demand, guess: Guess, measure: Callable[[], Workload | None], history: ShapeHistory) -> bool:
        """Whether it is time to compile for a shape.

        The shape's own batches must pay for its trace. All batches together pay for the programs in the `history`, and
        for one more unless a polymorphic one is likely to serve.
        """
        visits = self.eager_batches.get(demand.shape, 0) + demand.expected
        # A new shape may never come again, like all so far. Each would then have needed a trace for its one batch.
        traces = len(self.eager_batches) + 1 if visits == 1 else 0
        so_far = Work(
            traces, self.total_batches + demand.expected, self.total_elements + demand.expected * demand.elements
        )
        both = so_far, demand.whole_pass
        if self.estimate is None:
            if not any(work.batches > 1 and _saving(work, 0, *guess) >= _WORTH_ESTIMATING for work in both):
                return False
            if (workload := measure()) is None:
                return True  # The attempt will show why it cannot be compiled.
            self.estimate = _estimate(workload, demand.elements)
        weight = visits * (_AMONG_COMPILED if self.compiled and visits > 1 else 1)
        programs = len(history.samples) - self.free_programs + (not history.has_polymorphic_program)
        price = programs * (_COMPILER_START + self.estimate[0] * _COMPILED_NODE)
        own = Work(1, weight, weight * demand.elements)
        return _saving(own, *self.estimate) >= 0 and any(_saving(work, *self.estimate) >= price for work in both)

    def count_eager(self, demand: Demand) -> None:
        """Note batches that run eagerly."""
        self.eager_batches[demand.shape] = self.eager_batches.get(demand.shape, 0) + demand.batches
        self.total_batches += demand.batches
        self.total_elements += demand.batches * demand.elements

    def count_compiled(self, shape: str, is_free: bool) -> None:
        """Note a shape that is compiled from now on."""
        self.eager_batches.pop(shape, None)
        self.compiled.append(shape)
        self.free_programs += is_free


def _estimate(workload: Workload, elements: int) -> tuple[int, float, float]:
    """Loops are taken to grow with the batch, as they do along a sequence. Of a large table, a step reads little."""
    straight, weights = min(workload.operations, workload.nodes), min(workload.state, workload.total)
    per_batch = straight * _EAGER_NODE + weights * _EAGER_STATE_BYTE - _NATIVE_CALL
    growing = (workload.operations - straight) * _EAGER_NODE_IN_LOOP + workload.total * _EAGER_BYTE
    return workload.nodes, per_batch, growing / max(elements, 1)


def _saving(work: Work, nodes: int, per_batch: float, per_element: float) -> float:
    """The seconds that existing machine code would save on some work, less a trace for each of its shapes."""
    return work.batches * per_batch + work.elements * per_element - work.shapes * nodes * _TRACED_NODE
