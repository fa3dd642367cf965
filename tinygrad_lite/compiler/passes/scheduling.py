"""Tiles every kernel of a program, and hoists the packing of loop-invariant operands out of loops."""

from collections.abc import Set
from dataclasses import replace
from typing import cast

from tinygrad_lite.compiler.ir.buffers import Buffer
from tinygrad_lite.compiler.ir.kernels import Kernel
from tinygrad_lite.compiler.ir.steps import Loop, Parallel, Region, Step, While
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
            tiled += _tiled_region(step, target, invariant) if isinstance(step, Region) else [step]
    return interleave_prefetches(tiled, prefetches)


def loop_invariants(region: Region, outside: Set[Buffer]) -> Set[Buffer]:
    """The buffers that stay the same from one run of a region's body to the next, given those `outside` it."""
    if isinstance(region, While) or (isinstance(region, Loop) and region.count > 1):
        return set(region.reads) - set(region.writes)
    return outside if isinstance(region, Parallel) else frozenset()


def _tiled_region(region: Region, target: Target, outside: Set[Buffer]) -> list[Step[Tiled]]:
    """The hoisted copies, then the region."""
    written, invariant = set(region.writes), loop_invariants(region, outside)
    body = tile_all(region.body, target, invariant)
    if isinstance(region, Parallel):  # An invariant operand that all shards read in full is packed once for all.
        has_loop = any(isinstance(step, Loop) for step in body)
        invariant = {b for b in region.shared if not region.shard_strides[b] and (has_loop or b in invariant)}
    hoisted, body = _hoisted(body, invariant, written)
    tiled = replace(cast(Region[Tiled], region), body=body)
    if isinstance(region, Parallel):
        for buffer in set(tiled.writes) - written:
            buffer.copies = region.shards  # Each shard packs its other operands for itself.
    return [*hoisted, tiled]


def _hoisted(
    steps: list[Step[Tiled]], invariant: Set[Buffer], written: Set[Buffer]
) -> tuple[list[Step[Tiled]], list[Step[Tiled]]]:
    """The copies that pack invariant buffers, and the other steps. Those from a parallel region get one like it."""
    hoisted, rest = list[Step[Tiled]](), list[Step[Tiled]]()
    for step in steps:
        if isinstance(step, Parallel):
            copies, body = _hoisted(step.body, invariant, written)
            hoisted += [step.with_body(copies)] if copies else []
            rest.append(step.with_body(body))
        else:
            (hoisted if _is_packing(step, written) and set(step.reads) <= invariant else rest).append(step)
    return hoisted, rest


def _is_packing(step: Step[Tiled], written: Set[Buffer]) -> bool:
    """Whether a step is a copy that tiling has added, of the same elements in every iteration."""
    if not isinstance(step, Tiled) or step.kernel.reduction or len(step.kernel.body) != 2:
        return False
    return written.isdisjoint(step.writes) and not any(access.loop_stride for access in step.kernel.accesses)
