"""The backward pass. It alone orders the work, undoes broadcasting, restores dtypes and adds up gradients."""

from collections.abc import Callable, Set
from heapq import heappop, heappush

from tinygrad_lite.autograd import anomaly
from tinygrad_lite.autograd.discarding import DISCARDING, SANITIZERS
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
    """Backpropagate `gradients` from their nodes, and return those of leaves and of nodes with a sink.

    `free` releases each node's values after its VJP. The other options serve `tl.grad` and `tl.draw`:
    `within` confines the pass to some nodes; it then also returns the gradients of those at which it has to stop.
    `lift` turns recorded values into Tensors again, which makes the pass itself differentiable.
    `keep_all` returns the gradient of every node.
    `discards` says that a later op may discard values of this graph, which is then a region's body.
    """
    # This loop is most of the cost of small models, so it makes as few calls as it can.
    queue: list[tuple[int, Node]] = []
    for node in gradients:
        if node.primitive is not None:
            heappush(queue, (node.age, node))
    deferred: dict[Node, tuple[Shape, list[DeferredGradient]]] = {}
    watch = anomaly.BackwardWatch() if detecting_anomalies.get() else None
    while queue:
        # The youngest node has no consumer left, so its gradient is complete.
        node = heappop(queue)[1]
        if deferred and node in deferred:
            gradients[node] = _assemble(gradients[node], *deferred.pop(node))
        result, operands, parents = node.result, node.operands, node.parents
        if not parents:
            raise RuntimeError(FREED)
        if within is not None and within.isdisjoint(parents):
            continue
        gradient = gradients[node] if keep_all or node.sink is not None else gradients.pop(node)

        # Each parent gets a cotangent from the VJP for its operand.
        if lift is not None:
            result, operands = lift(result, node), list(map(lift, operands, parents))
        primitive: Primitive = node.primitive  # type: ignore[assignment]  # Leaves are never queued.
        arguments, options, joint = (gradient, result, *operands), node.options, primitive.joint_vjp
        if not discards:
            discards = primitive in DISCARDING
        elif primitive in SANITIZERS:
            arguments = SANITIZERS[primitive](*arguments, **options)
        vjps = primitive.vjps if joint is None else joint(*arguments, **options)
        for parent, operand, vjp in zip(parents, operands, vjps):  # noqa: B905  # The last operands may have none.
            if parent is None or vjp is None or (within is not None and parent not in within):
                continue
            cotangent: Value = vjp if joint else vjp(*arguments, **options) if options else vjp(*arguments)

            # A value that was used several times gets the sum of its cotangents.
            earlier = gradients.get(parent)
            if watch:
                full = _assemble(None, operand.shape, [cotangent]) if type(cotangent) is DeferredGradient else cotangent
                watch.check(node, gradient, parent, full)
            if parent.primitive is not None and parent not in gradients:
                heappush(queue, (parent.age, parent))
            if type(cotangent) is DeferredGradient:
                deferred.setdefault(parent, (operand.shape, []))[1].append(cotangent)
                gradients[parent] = earlier
                continue
            if cotangent.shape != operand.shape or cotangent.dtype is not operand.dtype:
                cotangent = _unbroadcast(cotangent, operand)
            gradients[parent] = cotangent if earlier is None else earlier + cotangent

        if free:
            node.operands = node.parents = ()
            node.result = None

    # What is left belongs to leaves, which need no turn in the queue, or was asked for.
    if UNRECORDED in gradients:
        raise RuntimeError(COMPILED)
    while deferred:
        node, (shape, terms) = deferred.popitem()
        gradients[node] = _assemble(gradients[node], shape, terms)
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


def _assemble(gradient: Value, shape: Shape, terms: list[DeferredGradient]) -> Value:
    """`gradient`, which may be None, plus the deferred terms."""
    groups: dict[Callable[..., Value], list[DeferredGradient]] = {}
    for term in terms:
        groups.setdefault(term.assemble, []).append(term)
    for assemble, group in groups.items():
        total = assemble(group, shape)
        gradient = total if gradient is None else gradient + total
    return gradient
