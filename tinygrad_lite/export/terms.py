"""ONNX computations as linked terms, which have no names yet and need no `onnx` package."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_lite.compiler.ir.graph import DType
from tinygrad_lite.errors import Line

# A number, the name of the batch axis, or None for any other extent that changes with the batch.
type Extent = int | str | None


@dataclass(eq=False, repr=False, slots=True)
class Term:
    """An ONNX operator applied to other terms. Four more operators stand for the other parts of a file.

    A "Graph" lists its "Input" and "Output" terms, and then any checks that no output needs. A "Result" picks one of
    an operator's several results. Subgraphs are the last inputs of their operator.
    Whatever may change with the batch size is a "Constant" among the inputs, and never an attribute.
    `depth` counts the subgraphs around the term, and is None until `with_depth` sets it.
    """

    operator: str
    inputs: tuple[Term, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    shape: tuple[Extent, ...] | None = None
    dtype: DType | None = None
    line: Line | None = None
    depth: int | None = None

    @property
    def size(self) -> int:
        """The number of elements, as far as the shape is known."""
        return math.prod([extent for extent in self.shape or () if isinstance(extent, int)])


def apply(operator: str, /, *inputs: Any, **attributes: Any) -> Term:
    """An operator's result. Python integers and lists of them become int64 constants."""
    return Term(operator, tuple([each if isinstance(each, Term) else constant(each) for each in inputs]), attributes)


def constant(value: Any, name: str | None = None) -> Term:
    """An array that is stored in the file."""
    array = np.asarray(value, None if isinstance(value, (np.ndarray, np.generic)) else np.int64)
    return Term("Constant", (), {"value": array, "name": name}, array.shape, array.dtype)


def reshape(x: Term, shape: Any) -> Term:
    """`x` in another shape, in which a zero means zero."""
    return apply("Reshape", x.inputs[0] if x.operator == "Reshape" else x, shape, allowzero=1)


def checked(x: Term, violations: Term, message: str) -> Term:
    """`x`, if `violations` is `[0]`. ONNX has no assertions, but no runtime reshapes an empty array to a full one."""
    empty = apply("Reshape", np.zeros(0, np.int64), violations, allowzero=1, message=message)
    return apply("Gather", apply("Unsqueeze", x, [0]), apply("Size", empty))


def result(operation: Term, place: int) -> Term:
    """One of the results of an operator that has several."""
    return apply("Result", operation, place=place)


def output(value: Term, **attributes: Any) -> Term:
    """An output of a graph."""
    return Term("Output", (value,), attributes, value.shape, value.dtype, value.line)


def with_depth(term: Term, depth: int | None) -> Term:
    """Set the depth of a term and of its transitive inputs, where they have none yet."""
    if term.depth is None:
        for new in topological_order(term, lambda user: [each for each in user.inputs if each.depth is None]):
            new.depth = depth
    return term


def topological_order[Item](root: Item, inputs_of: Callable[[Item], Iterable[Item]]) -> Iterator[Item]:
    """`root` and its transitive inputs, each after its own inputs. It is iterative, so that deep models fit."""
    seen, stack = {root}, [(root, iter(inputs_of(root)))]
    while stack:
        item = next((each for each in stack[-1][1] if each not in seen), None)
        if item is None:
            yield stack.pop()[0]
        else:
            seen.add(item)
            stack.append((item, iter(inputs_of(item))))
