"""`draw`: a Tensor's graph as Graphviz DOT and SVG."""

import html
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from tinygrad_lite.autograd import engine
from tinygrad_lite.autograd.gradients import LookupLeaf
from tinygrad_lite.autograd.graph import UNRECORDED, Node, ancestry
from tinygrad_lite.autograd.modes import detecting_anomalies, set_mode
from tinygrad_lite.autograd.results import NO_VALUE
from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.state import read

MOST_ELEMENTS_SHOWN = 6
# In pixels, for a 12-pixel monospaced font.
LETTER, LINE, GAP = 7.3, 16, 32
PAINT = 'fill="white" stroke="gray"'


class Box(NamedTuple):
    """One value in the picture: its text, and the numbers of the earlier boxes that it was computed from."""

    lines: list[str]
    sources: list[int]


class Drawing(str):
    """Graphviz DOT text, which a notebook shows as a picture even without Graphviz."""

    _boxes: list[Box]

    @classmethod
    def of(cls, boxes: list[Box]) -> Self:
        drawing = cls(_as_dot(boxes))
        drawing._boxes = boxes
        return drawing

    def _repr_svg_(self) -> str:
        return _as_svg(self._boxes)


def draw(tensor: Tensor, names: Mapping[str, Tensor] | None = None) -> Drawing:
    """The graph behind a Tensor, with each value and the gradient of `tensor.sum()` with respect to it.

    `names` labels Tensors in it, as in `dict(model.named_parameters())`. No `.grad` changes and the graph stays
    usable, so draw before `backward()`, which frees it.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"draw needs a Tensor, not {type(tensor).__name__}.")
    if tensor._node is None or not tensor.requires_grad:
        return Drawing.of([Box(_text("constant", read(tensor)), [])])
    nodes = [node for node in ancestry(tensor._node) if node is not UNRECORDED]
    with set_mode(detecting_anomalies, False):  # A picture is a good way to look at a NaN.
        seed = {tensor._node: np.ones(tensor.shape, tensor.dtype)}
        gradients = engine.propagate(seed, within=set(nodes), keep_all=True)
    values = {parent: value for node in nodes for parent, value in zip(node.parents, node.operands, strict=True)}
    values[tensor._node] = read(tensor)
    labels = {each._node: str(name) for name, each in (names or {}).items()}
    tables = {each._gradient: str(name) for name, each in (names or {}).items()}
    for lookup in [node for node in nodes if type(node) is LookupLeaf]:
        labels[lookup] = tables.get(lookup.sink, "leaf")  # type: ignore[arg-type]
        if lookup in gradients:
            gradients[lookup] = gradients[lookup].dense(lookup.gradient.shape)
    boxes: list[Box] = []
    numbers: dict[Node | None, int] = {}
    for node in nodes:
        sources = []
        for parent, operand in zip(node.parents, node.operands, strict=True):
            if parent not in numbers:
                boxes.append(Box(_text("constant", operand), []))
            sources.append(numbers.get(parent, len(boxes) - 1))
        numbers[node] = len(boxes)
        boxes.append(Box(_text(_title(node, labels.get(node)), values[node], gradients.get(node)), sources))
    return Drawing.of(boxes)


def _title(node: Node, name: str | None) -> str:
    if node.primitive is None:
        return name or "leaf"
    return f"{name} = {node.primitive}" if name else node.primitive.name


def _text(title: str, value: Value, gradient: Value = None) -> list[str]:
    title = "".join(letter if letter.isprintable() else " " for letter in title)
    if value is NO_VALUE:  # An operation with multiple results, each of which has a box of its own.
        return [title]
    lines = [f"{title} {np.shape(value)}" if np.ndim(value) else title, f"value {_summary(value)}"]
    return lines if gradient is None else [*lines, f"grad {_summary(gradient)}"]


def _summary(value: Any) -> str:
    array = np.asarray(value, np.float64)
    if array.size > MOST_ELEMENTS_SHOWN:
        return f"{array.min():.4g} to {array.max():.4g}"
    return f"[{', '.join(map(_summary, array))}]" if array.ndim else f"{array:.4g}"


def _as_dot(boxes: list[Box]) -> str:
    statements = ["rankdir=LR", 'node [shape=box, style=rounded, fontname="monospace"]']
    for number, box in enumerate(boxes):
        # Graphviz reads backslashes and HTML entities even within quotes.
        lines = [line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in box.lines]
        label = "\\n".join(lines)
        statements += [f'n{number} [label="{label}"]', *[f"n{source} -> n{number}" for source in box.sources]]
    return "digraph {\n" + "".join(f"  {statement};\n" for statement in statements) + "}\n"


def _as_svg(boxes: list[Box]) -> str:
    width, height = LETTER * max(len(line) for box in boxes for line in box.lines) + LINE, 3.5 * LINE
    corners = [(1 + column * (width + GAP), 1 + row * (height + LINE)) for column, row in _grid(boxes)]
    edges, shapes = [], []
    for box, (x, y) in zip(boxes, corners, strict=True):
        for left, top in [corners[source] for source in box.sources]:
            start, end = f"{left + width:.0f} {top + height / 2}", f"{x:.0f} {y + height / 2}"
            edges.append(f'<path d="M {start} L {end}" stroke="gray"/>')
        shapes.append(f'<rect x="{x:.0f}" y="{y}" width="{width:.0f}" height="{height}" rx="6" {PAINT}/>')
        for number, line in enumerate(box.lines, 1):
            shapes.append(f'<text x="{x + LINE / 2:.0f}" y="{y + number * LINE}">{html.escape(line)}</text>')
    right, bottom = np.max(corners, axis=0) + np.array([width + 1, height + 1])
    size = f'width="{right:.0f}" height="{bottom:.0f}" font-family="monospace" font-size="12"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{"".join(edges + shapes)}</svg>'


def _grid(boxes: list[Box]) -> list[tuple[int, int]]:
    """A column and a row for each box: as far right as its consumers allow, and below the boxes already there."""
    depths = [0] * len(boxes)
    for number in reversed(range(len(boxes))):
        for source in boxes[number].sources:
            depths[source] = max(depths[source], depths[number] + 1)
    deepest, places = max(depths), []
    filled: Counter[int] = Counter()
    for depth in depths:
        places.append((deepest - depth, filled[depth]))
        filled[depth] += 1
    return places
