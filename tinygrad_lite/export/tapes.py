"""Tapes: the values that a `While` stacks for its backward pass.

The compiler gives a tape a fixed capacity. In a file it has as many rows as the loop ran, so its term has None for that
extent. A row past the end is never read.
"""

import numpy as np

from tinygrad_lite.compiler.ir.graph import Node
from tinygrad_lite.errors import TraceError
from tinygrad_lite.export.terms import Term, apply


def is_tape(term: Term) -> bool:
    """Whether an extent of a translated node is known only at run time."""
    return None in (term.shape or ())


def smallest_shape(term: Term) -> list[int]:
    """A term's shape, with one row for each extent that is known only at run time."""
    return [extent if isinstance(extent, int) else 1 for extent in term.shape or ()]


def padded(tape: Term, shape: Term) -> Term:
    """A tape with zeros appended, up to a shape."""
    before = np.zeros(len(tape.shape or ()), np.int64)
    pads = apply("Concat", before, apply("Sub", shape, apply("Shape", tape)), axis=0)
    return Term("Pad", (tape, pads), {}, tape.shape, tape.dtype)


def reversed_rows(tape: Term) -> Term:
    """A tape from its last row to its first."""
    return apply("Slice", tape, [-1], [-np.iinfo(np.int64).max], [0], [-1])


def refusal(node: Node) -> TraceError:
    """The error for an operation that would need a tape's length in advance."""
    return TraceError(
        "This derivative of a derivative of a while_loop cannot be exported to ONNX. Give the loop a fixed number of "
        f"steps with tl.scan, or compute it outside the model.\n  at {node.line}"
    )
