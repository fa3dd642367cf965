"""Refuses higher derivatives through a root or a norm at 0, where the chain rule would give a wrong number.

`norm(w) ** 2` is smooth at 0, but its chain rule multiplies 0 by infinity. `chain` makes that 0, which is right for the
gradient, and drops a term of the Hessian. A NaN in its place would vanish at the next zero derivative. So we track
which elements are used, and a gradient that has passed such a point raises an error if differentiated again.
"""

from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np

from tinygrad_lite.autograd.graph import Node, ancestry, oldest_first
from tinygrad_lite.errors import RangeError
from tinygrad_lite.ops import (
    activations,
    arithmetic,
    chain_rule,
    indexing,
    labels,
    products,
    reductions,
    rounding,
    shapes,
    trigonometry,
    updates,
)
from tinygrad_lite.ops.checks import require, require_p
from tinygrad_lite.ops.primitive import DeferredGradient, Primitive, Value
from tinygrad_lite.ops.quiet import quietly
from tinygrad_lite.ops.squares import root_of_squares
from tinygrad_lite.state import Cell, read

type Masks = dict[Node, Value]
type Lift = Callable[[Value, Node | None], Value]

_MESSAGE = (
    "A higher derivative passes through sqrt, abs, norm, std or hypot at 0, or arccos at 1, where the chain rule "
    "cannot give it. Write the function without the root, as in np.sum(w**2) for norm(w)**2, or add a small number "
    "under the root, or discard those points with np.where."
)
# Ops whose derivative is infinite or jumps: the first where their result is 0, the second where their operand is ±1.
_ROOTS = {arithmetic.sqrt, arithmetic.cbrt, arithmetic.absolute, root_of_squares, trigonometry.hypot}
_INVERSE_TRIGONOMETRIC = {trigonometry.arcsin, trigonometry.arccos, trigonometry.arccosh}
_SINGULAR = _ROOTS | _INVERSE_TRIGONOMETRIC | {arithmetic.power}
# These only move and add up elements, so their own VJPs show what they use.
_DATA_MOVEMENT = {
    *(shapes.reshape_p, shapes.transpose_p, shapes.broadcast_p, shapes.concatenate_p),
    *(indexing.slice_p, indexing.gather, indexing.slice_scatter, indexing.scatter_add),
    *(updates.update_set, updates.update_add, reductions.sum_p, reductions.mean_p),
    *(labels.take_labeled, labels.put_labeled),
}
_SELECTING = {arithmetic.select, arithmetic.discard}
_PIECEWISE_CONSTANT = {
    *(rounding.sign, rounding.floor, rounding.ceil),
    *(rounding.trunc, rounding.rint, rounding.floor_divide),
}
_SCALING = {arithmetic.multiply, chain_rule.chain_p, arithmetic.divide}
_LINEAR = _DATA_MOVEMENT | _SELECTING | {arithmetic.add, arithmetic.subtract, arithmetic.negative, arithmetic.cast}
_ELEMENTWISE = {require_p, chain_rule.chain_p, chain_rule.chain_over, activations.relu_p, activations.sigmoid_p}
_ELEMENTWISE |= {activations.softplus_p, activations.gelu_p}


class SingularityError(RangeError):
    """A higher derivative was asked for at a point where the chain rule cannot give it."""


@quietly
def singular_leaves(
    roots: Sequence[Node],
    within: Set[Node] | None = None,
    moving: Set[Node] | None = None,
    lift: Lift | None = None,
    curved: Sequence[Node] = (),
) -> Masks:
    """The elements at which a backward pass from `roots` ends after passing a singular point that it depends on.

    `within` and `lift` are those of `propagate`. Only nodes in `moving` count, which a later derivative can reach.
    `curved` are the roots of a loop's or a branch's body that the code after it uses nonlinearly.
    """
    nodes = ancestry(*roots)[::-1] if within is None else oldest_first(within)[::-1]
    candidates = [node for node in nodes if node.primitive in _SINGULAR and (moving is None or node in moving)]
    points = {node: _is_singular(node.primitive, *_values(node, lift)) for node in candidates}
    points = {node: mask for node, mask in points.items() if not _is_empty(mask)}
    if not points:
        return {}
    # What is linear in |x|, as an L1 penalty is, has no curvature to lose.
    nonlinear = _nonlinear(nodes, curved)
    used = _propagate_masks(dict.fromkeys(roots, np.True_), nodes, lift)
    points = {
        node: mask & used[node]
        for node, mask in points.items()
        if node in used and (node.primitive is not arithmetic.absolute or node in nonlinear)
    }
    return {node: mask for node, mask in _propagate_masks(points, nodes, lift).items() if not _is_empty(mask)}


def guarded(gradients: dict[Node, Value], masks: Masks) -> dict[Node, Value]:
    """The same gradients, which refuse to be differentiated where their masks are set."""
    return {
        node: _guard(each, masks[node], strict=False) if node in masks else each for node, each in gradients.items()
    }


def _guard_vjp(g: Value, y: Value, x: Value, mask: Value, strict: bool) -> Value:
    # Elements whose cotangent is 0 may pass, but that cotangent must not be differentiated in turn, as `jvp` would.
    valid = np.broadcast_to(~mask if strict else ~mask | (g == 0), g.shape)
    return _guard(require(g, valid, _MESSAGE, SingularityError), mask, strict=True)


def _identity(x: Value, mask: Value, strict: bool) -> Value:
    return x


_guard: Primitive = Primitive("guard", _identity, _guard_vjp, definition=_identity, listed=False)
_ELEMENTWISE.add(_guard)


def _is_singular(primitive: Primitive | None, y: Value, x: Value, *others: Value) -> Value:
    if primitive is arithmetic.power:
        return (y == 0) & (x == 0) & (others[0] < 1)
    return y == 0 if primitive in _ROOTS else abs(x) == 1


def _is_empty(mask: Value) -> bool:
    return isinstance(mask, (np.ndarray, np.generic)) and not mask.any()


def _values(node: Node, lift: Lift | None) -> list[Value]:
    """A node's result and operands."""
    values = [node.result, *node.operands]
    if lift is not None:
        values = list(map(lift, values, [node, *node.parents]))
    return [read(each) if isinstance(each, Cell) else each for each in values]


def _nonlinear(nodes: Sequence[Node], curved: Sequence[Node]) -> set[Node | None]:
    """The nodes in which the roots are not linear. `nodes` has the youngest first."""
    nonlinear, varying = set[Node | None](curved), set(nodes)
    for node in nodes:
        varies = [parent in varying for parent in node.parents]
        is_scaled = node.primitive in _SCALING and (
            not varies[1] or (not varies[0] and node.primitive is not arithmetic.divide)
        )
        if node in nonlinear or not (is_scaled or node.primitive in _LINEAR):
            nonlinear.update(node.parents)
    return nonlinear


def _propagate_masks(seeds: Masks, nodes: Sequence[Node], lift: Lift | None) -> Masks:
    """For each node, the elements that those in `seeds` may depend on. `nodes` has the youngest first."""
    masks, within = dict(seeds), set(nodes)
    for node in nodes:
        if node not in masks or within.isdisjoint(node.parents):
            continue
        result, *operands = _values(node, lift)
        mask = np.broadcast_to(masks[node], result.shape)
        for place, parent in enumerate(node.parents):
            if parent in within and parent is not None:
                used = _unbroadcast_mask(_used(node, place, mask, result, operands), np.shape(operands[place]))
                masks[parent] = masks[parent] | used if parent in masks else used
    return masks


def _used(node: Node, place: int, mask: Value, result: Value, operands: list[Value]) -> Value:
    """The elements of one operand that those of the result under `mask` may depend on. It may overestimate."""
    primitive: Any = node.primitive
    if primitive in _DATA_MOVEMENT:
        arguments = mask.astype(np.float32), result, *operands
        if primitive.joint_vjp is not None:
            return primitive.joint_vjp(*arguments, **node.options)[place] != 0
        g = primitive.vjps[place](*arguments, **node.options)
        return (g.assemble([g], operands[place].shape) if type(g) is DeferredGradient else g) != 0
    if primitive in _SELECTING:
        return mask & (operands[0] if place == 1 else ~operands[0])
    if primitive in _PIECEWISE_CONSTANT:
        return np.False_
    if primitive in (reductions.max_p, reductions.min_p):
        x, axes = operands[0], node.options["axes"]
        return reductions.with_kept_axes(mask, x.shape, axes) & (x == reductions.with_kept_axes(result, x.shape, axes))
    if primitive in (arithmetic.maximum, arithmetic.minimum):
        return mask & (operands[place] == result)
    if primitive is activations.relu_p:
        return mask & (operands[0] >= 0)
    if primitive in _SCALING and node.parents[1 - place] is None:
        return mask & (operands[1 - place] != 0)
    if primitive.kind == "elementwise" or primitive in _ELEMENTWISE:
        return mask
    if primitive in (products.matmul_p, products.affine_p) and place == 0:
        return np.any(mask, -1, keepdims=True)
    if "axes" in node.options and place == 0:
        axes = node.options["axes"]
        return np.any(
            reductions.with_kept_axes(mask, operands[0].shape, axes), axes if mask.ndim else None, keepdims=True
        )
    return np.any(mask)


def _unbroadcast_mask(mask: Value, shape: tuple[int, ...]) -> Value:
    """A mask that broadcasts to `shape`."""
    if mask.ndim > len(shape):
        mask = np.any(mask, tuple(range(mask.ndim - len(shape))))
    stretched = tuple([axis for axis in range(-mask.ndim, 0) if shape[axis] == 1 != mask.shape[axis]])
    return np.any(mask, stretched, keepdims=True) if stretched else mask
