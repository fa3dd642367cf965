"""The backward pass. It alone orders the work, undoes broadcasting, restores dtypes and adds up gradients."""

from collections.abc import Callable, Set
from heapq import heappop, heappush

from tinygrad_lite.autograd import anomaly
from tinygrad_lite.autograd.discarding import CLEARERS, DISCARDING
from tinygrad_lite.autograd.graph import UNRECORDED, Node
from tinygrad_lite.autograd.modes import detecting_anomalies
from tinygrad_lite.ops.arithmetic import cast
from tinygrad_lite.ops.primitive import DeferredGradient, Primitive, Shape, Value
from tinygrad_lite.ops.quiet import quietly
from tinygrad_lite.ops.reductions import sum_p
from tinygrad_lite.ops.shapes import reshape_p

FREED = (
    "This graph was freed by an earlier backward(). Pass retain_graph=True to that call, "
    "or compute the value again, or detach() what is carried over from an earlier step."
)
COMPILED = (
    "Results of tl.jit carry no graph, so no gradient can flow through them. "
    "Call backward() inside the compiled function, or detach() the result to treat it as a constant."
)


@quietly
def propagate(
    gradients: dict[Node, Value],
    free: bool = False,
    *,
    within: Set[Node] | None = None,
    lift: Callable[[Value, Node | None], Value] | None = None,
    keep_all: bool = False,
    discards: bool = False,
) -> dict[Node, Value]:
    """Carry `gradients` from their nodes back through the graph, and return those of leaves and of nodes with a sink.

    `free` lets go of each node's values once it is done. The other options serve `tl.grad` and `tl.draw`:
    `within` confines the pass to some nodes; it then also returns the gradients of those at which it has to stop.
    `lift` turns recorded values into Tensors again, which makes the pass itself differentiable.
    `keep_all` returns the gradient of every node.
    `discards` says that values were discarded after those of this graph, which is then the body of a loop.
    """
    # This loop is most of the cost of small models, so it makes as few calls as it can.
    queue: list[tuple[int, Node]] = []
    for node in gradients:
        if node.primitive is not None:
            heappush(queue, (node.age, node))
    parts: dict[
        Node, tuple[Shape, list[DeferredGradient]]
    ] = {}  # Shares from indexing, which are put together all at once.
    watch = anomaly.BackwardWatch() if detecting_anomalies.get() else None
    while queue:
        # The youngest node has no consumer left, so its gradient is complete.
        node = heappop(queue)[1]
        if parts and node in parts:
            gradients[node] = _assemble(gradients[node], *parts.pop(node))
        result, operands, parents = node.result, node.operands, node.parents
        if not parents:
            raise RuntimeError(FREED)
        if within is not None and within.isdisjoint(parents):
            continue
        gradient = gradients[node] if keep_all or node.sink is not None else gradients.pop(node)

        # Each parent gets a share: the derivative for its operand, applied to the gradient.
        if lift is not None:
            result, operands = lift(result, node), list(map(lift, operands, parents))
        primitive: Primitive = node.primitive  # type: ignore[assignment]  # Leaves are never queued.
        arguments, options, joint = (gradient, result, *operands), node.options, primitive.joint_vjp
        if not discards:
            discards = primitive in DISCARDING
        elif primitive in CLEARERS:
            arguments = CLEARERS[primitive](*arguments, **options)
        rules = primitive.vjps if joint is None else joint(*arguments, **options)
        for parent, operand, rule in zip(parents, operands, rules):  # noqa: B905  # The last operands may have none.
            if parent is None or rule is None or (within is not None and parent not in within):
                continue
            share: Value = rule if joint else rule(*arguments, **options) if options else rule(*arguments)

            # A value that was used several times gets the sum of its shares.
            earlier = gradients.get(parent)
            if watch:
                whole = share.assemble([share], operand.shape) if type(share) is DeferredGradient else share
                watch.check(node, gradient, parent, whole)
            if parent.primitive is not None and parent not in gradients:
                heappush(queue, (parent.age, parent))
            if type(share) is DeferredGradient:
                parts.setdefault(parent, (operand.shape, []))[1].append(share)
                gradients[parent] = earlier
                continue
            if share.shape != operand.shape or share.dtype is not operand.dtype:
                share = _unbroadcast(share, operand)
            gradients[parent] = share if earlier is None else earlier + share

        if free:
            node.operands = node.parents = ()
            node.result = None

    # What is left belongs to leaves, which need no turn in the queue, or was asked for.
    if UNRECORDED in gradients:
        raise RuntimeError(COMPILED)
    while parts:
        node, (shape, shares) = parts.popitem()
        gradients[node] = _assemble(gradients[node], shape, shares)
    if watch:
        watch.report(gradients)
    return gradients


def _unbroadcast(gradient: Value, operand: Value) -> Value:
    """Sum a gradient over the axes along which its operand was broadcast, and give it the operand's dtype."""
    shape = operand.shape
    if gradient.shape != shape:
        added = gradient.ndim - len(shape)
        stretched = [added + axis for axis, extent in enumerate(shape) if extent != gradient.shape[added + axis]]
        gradient = sum_p(gradient, axes=(*range(added), *stretched), keepdims=False)
        if stretched:
            gradient = reshape_p(gradient, shape=shape)
    return gradient if gradient.dtype == operand.dtype else cast(gradient, dtype=operand.dtype)


def _assemble(gradient: Value, shape: Shape, parts: list[DeferredGradient]) -> Value:
    kinds: dict[Callable[..., Value], list[DeferredGradient]] = {}
    for part in parts:
        kinds.setdefault(part.assemble, []).append(part)
    for assemble, alike in kinds.items():
        whole = assemble(alike, shape)
        gradient = whole if gradient is None else gradient + whole
    return gradient
