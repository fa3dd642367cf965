"""The rules of the kernel IR: types, bounds, the nesting of regions, and freedom from races."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Access, Buffer
from tinygrad_lite.compiler.ir.extents import Sizes, hint, is_static
from tinygrad_lite.compiler.ir.graph import DType
from tinygrad_lite.compiler.ir.kernels import WRITES, Instruction, Kernel
from tinygrad_lite.compiler.ir.operations import is_native, is_well_typed
from tinygrad_lite.compiler.ir.steps import AnySteps, Conditional, HostCall, Loop, Parallel, PrefixScan, Region, While
from tinygrad_lite.compiler.ir.tiled import Tiled
from tinygrad_lite.ops.primitive import Shape

_BOOL, _INT64 = np.dtype(bool), np.dtype(np.int64)


class _Scope(NamedTuple):
    """The buffers that some step so far writes, and the innermost loop and the parallel region around this one."""

    written: set[Buffer]
    sizes: Sizes
    loop: Loop[Any] | None = None
    parallel: Parallel[Any] | None = None


def verify_steps(steps: AnySteps, sizes: Sizes = hint) -> None:
    """Check a program's steps, tiled or not, for some values of their symbolic extents."""
    _verify_steps(steps, _Scope(set(), sizes))


def _verify_steps(steps: AnySteps, scope: _Scope) -> None:
    for step in steps:
        is_serial = isinstance(step, (HostCall, While, Parallel)) or (isinstance(step, Tiled) and step.parts > 1)
        assert not (is_serial and scope.parallel), f"a parallel region must not fork or return to Python: {step}"
        match step:
            case Kernel():
                _verify_kernel(step, scope)
            case Tiled():
                _verify_kernel(step.kernel, scope)
                _verify_worksharing(step)
            case PrefixScan():
                _verify_access(step.array._replace(strides=(1,)), (int(np.prod(step.shape)),), scope)
            case HostCall():
                _verify_host_call(step, scope)
            case Region():
                _verify_region(step, scope)


def _verify_region(region: Region[Any], scope: _Scope) -> None:
    if isinstance(region, Conditional):
        assert region.condition.buffer.dtype == _BOOL, "a condition is not a boolean"
        _verify_access(region.condition, (), scope)
    elif isinstance(region, Loop):
        assert region.count > 0, "a loop must run at least once"
        scope = scope._replace(loop=region)
    elif isinstance(region, Parallel):
        scope = scope._replace(parallel=region)
    _verify_steps(region.body, scope)


def _verify_host_call(call: HostCall, scope: _Scope) -> None:
    for access, operand in zip(call.operands, call.node.operands, strict=True):
        assert access.buffer.dtype == operand.dtype, f"an operand has the wrong dtype: {call}"
        _verify_access(access, operand.shape, scope)
    if call.passed:
        _verify_access(call.passed, (), scope)
    for result, access in call.results.items():
        _verify_access(access, result.shape, scope, is_read=False)


def _verify_kernel(kernel: Kernel, scope: _Scope) -> None:
    assert bool(kernel.reduction) == bool(kernel.terms), f"only a reduction has terms: {kernel}"
    assert not any(each.operation in WRITES for each in kernel.terms), f"a term writes: {kernel}"
    reduced = kernel.terms[-1].dtype if kernel.terms else None
    for code, extents, result in (kernel.terms, kernel.extents, None), (kernel.body, kernel.shape, reduced):
        dtypes: dict[int, DType] = {}  # Those of the instructions so far that have a value.
        for place, each in enumerate(code):
            assert all(map(dtypes.__contains__, each.operands)), f"{each.operation} uses an undefined value: {kernel}"
            operands = [dtypes[operand] for operand in each.operands]
            assert _has_right_types(each, operands, result), f"{each.operation} has the wrong types: {kernel}"
            if each.operation not in WRITES:
                dtypes[place] = each.dtype
            if each.touches_memory:
                _verify_memory_operation(each, extents, scope)


def _has_right_types(each: Instruction, operands: list[DType], reduced: DType | None) -> bool:
    if each.operation == "literal":
        return not operands and (len(each.argument) if is_static(each.argument) else 8) == each.dtype.itemsize
    if each.operation == "reduced":
        return reduced is not None and each.dtype == reduced
    if not each.touches_memory:
        typed = each.operation, operands, each.dtype
        return is_well_typed(*typed) and is_native(*typed, size=1)
    dtype = _INT64 if each.operation == "address" else each.argument.buffer.dtype
    value = [dtype] if each.operation in WRITES else []
    return each.dtype == dtype and operands in (value, [*value, _INT64])


def _verify_memory_operation(each: Instruction, extents: Shape, scope: _Scope) -> None:
    access = each.argument
    if each.computed_offset is not None:
        assert not _is_divided(access.buffer, scope), "shards may meet at a computed offset"
    if each.computed_offset is None or access.buffer.size:  # Any index into an empty array is refused before its use.
        _verify_access(access, extents, scope, is_read=each.operation != "store")


def _verify_access(access: Access, extents: Shape, scope: _Scope, is_read: bool = True) -> None:
    """Any computed offset counts as zero."""
    buffer, parallel = access.buffer, scope.parallel
    assert len(access.strides) == len(extents), "an access needs one stride for each axis"
    assert scope.loop or not access.loop_stride, "a loop stride is not in a loop"
    if not all(extents):
        return
    if is_read:
        assert buffer in scope.written or buffer.slot is not None or buffer.is_zeroed, "a read comes before any write"
    scope.written.add(buffer)
    if access.copy is None:
        assert buffer.copies in (1, parallel and parallel.shards), "a private buffer needs a copy for each shard"
    else:
        assert access.copy < buffer.copies, "an access names a copy that does not exist"
        assert not (parallel and buffer in parallel.writes), "a shard uses a copy that another writes"
    loops = [*zip(extents, access.strides, strict=True), (scope.loop.count if scope.loop else 1, access.loop_stride)]
    axes, offset = [(scope.sizes(extent), scope.sizes(step)) for extent, step in loops], scope.sizes(access.offset)
    if not all(extent for extent, _ in axes):
        return
    shards, stride = (parallel.shards, scope.sizes(parallel.shard_strides.get(buffer, 0))) if parallel else (1, 0)
    assert _stays_below(scope.sizes(buffer.size), offset, [*axes, (shards, stride)]), "an access is out of bounds"
    if _is_divided(buffer, scope):
        # Of every `shards` blocks of `stride` elements, the first shard must keep to the first.
        period = shards * stride
        assert period > 0, "all shards write the same elements"
        assert _stays_below(stride, offset % period, [a for a in axes if a[1] % period]), "shards overlap"


def _is_divided(buffer: Buffer, scope: _Scope) -> bool:
    """Whether all shards write one buffer, so that each must keep to its own elements."""
    return scope.parallel is not None and buffer.copies == 1 and buffer in scope.parallel.writes


def _stays_below(limit: int, offset: int, axes: Iterable[Sequence[int]]) -> bool:
    """Whether all that is reached from an offset, along axes of some extent and stride, lies in `range(limit)`."""
    lowest = highest = offset
    for extent, stride in axes:
        if stride < 0:
            lowest += (extent - 1) * stride
        else:
            highest += (extent - 1) * stride
    return lowest >= 0 and highest < limit


def _verify_worksharing(tiled: Tiled) -> None:
    if tiled.parts > 1:
        assert tiled.split is not None, f"threads have no axis to divide: {tiled}"
        for each in [each for each in tiled.kernel.body if each.operation in WRITES]:
            is_apart = each.argument.strides[tiled.split] and each.computed_offset is None
            assert is_apart, f"threads may write the same elements: {tiled}"
