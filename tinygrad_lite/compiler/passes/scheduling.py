"""Tiles every kernel of a program, and hoists the packing of loop-invariant operands out of loops."""

from collections.abc import Set
from dataclasses import replace
from typing import cast

from tinygrad_lite.compiler.ir.buffers import Buffer
from tinygrad_lite.compiler.ir.kernels import Kernel
from tinygrad_lite.compiler.ir.steps import HostCall, Loop, Parallel, Region, Step, While
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.ir.tiled import Tiled
from tinygrad_lite.compiler.passes.prefetching import extract_prefetches, interleave_prefetches
from tinygrad_lite.compiler.passes.tiling import tile


def tile_all(steps: list[Step], target: Target, invariant: Set[Buffer] = frozenset()) -> list[Step[Tiled]]:
    """The steps with each kernel tiled. Packing an `invariant` buffer is free, since the caller hoists that."""
    tiled: list[Step[Tiled]] = []
    steps, prefetches = extract_prefetches(steps)
    for step in steps:
        if isinstance(step, Kernel):
            tiled += tile(step, target, invariant)
        else:
            tiled += [step] if isinstance(step, HostCall) else _tiled_region(step, target)
    return interleave_prefetches(tiled, prefetches)


def _tiled_region(region: Region, target: Target) -> list[Step[Tiled]]:
    """The hoisted copies, then the region."""
    loop = region.body[0] if isinstance(region, Parallel) and isinstance(region.body[0], Loop) else region
    written, invariant = set(region.writes), _invariant(region, loop)
    before: list[Step[Tiled]] = []
    within: list[Step[Tiled]] = []
    for step in tile_all(loop.body, target._replace(cores=1) if isinstance(region, Parallel) else target, invariant):
        is_hoisted = _is_packing(step, written) and invariant.issuperset(step.reads)
        (before if is_hoisted else within).append(step)
    tiled = _with_tiled_body(loop, within)
    if isinstance(region, Parallel):
        for buffer in set(tiled.writes) - written:
            buffer.copies = region.shards  # Each shard packs its operands for itself.
    return [*before, tiled if loop is region else _with_tiled_body(region, [tiled])]


def _invariant(region: Region, loop: Region) -> set[Buffer]:
    """The buffers that are the same in every iteration and every shard."""
    if not isinstance(loop, While) and not (isinstance(loop, Loop) and loop.count > 1):
        return set()
    strides = region.shard_strides if isinstance(region, Parallel) else {}
    return {each for each in set(loop.reads) - set(loop.writes) if not strides.get(each) and each.copies == 1}


def _is_packing(step: Step[Tiled], written: Set[Buffer]) -> bool:
    """Whether a step is a copy that tiling has added, of the same elements in every iteration."""
    if not isinstance(step, Tiled) or step.kernel.reduction or len(step.kernel.body) != 2:
        return False
    return written.isdisjoint(step.writes) and not any(access.loop_stride for access in step.kernel.accesses)


def _with_tiled_body(region: Region, body: list[Step[Tiled]]) -> Region[Tiled]:
    return replace(cast(Region[Tiled], region), body=body)
