"""Ways to make small programs meet what otherwise only large or unlucky ones do."""

import contextlib
import ctypes
import dataclasses
import math
import mmap

import numpy as np

import tinygrad_lite as tl
from tinygrad_lite.compiler import pipeline
from tinygrad_lite.compiler.ir import target
from tinygrad_lite.compiler.ir.extents import hint
from tinygrad_lite.compiler.ir.steps import MemoryPlan, walk
from tinygrad_lite.compiler.parallel import partitioner
from tinygrad_lite.compiler.parallel.costs import shard_counts
from tinygrad_lite.compiler.passes import memory
from tinygrad_lite.compiler.runtime.workspace import Workspace
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.jit import binding

PAGE = mmap.PAGESIZE


@contextlib.contextmanager
def on_threads(count):
    usual = tl.get_num_threads()
    tl.set_num_threads(count)
    try:
        yield
    finally:
        tl.set_num_threads(usual)


def tune(monkeypatch, **constants):
    """Change some of the compiler's tuning constants for one test."""
    for name, value in vars(dataclasses.replace(TUNING, **constants)).items():
        monkeypatch.setitem(vars(TUNING), name, value)


def _first_plan(default, sharded, work, target):
    """Parallel regions wherever they are possible, though the cost model would find few of them worthwhile."""
    return next(filter(None, map(sharded, shard_counts(work, target.cores))), default)


def treat_as_large(monkeypatch, cores=2):
    """Shard, pack, interleave and add up in blocks at any size."""
    monkeypatch.setattr(pipeline, "_programs", type(pipeline._programs)())
    processor = target.host()._replace(cores=cores)
    monkeypatch.setattr(target, "host", lambda: processor)
    monkeypatch.setattr(partitioner, "_quickest", _first_plan)
    tune(monkeypatch, prefetched_operand_bytes=0, prefetched_table_bytes=0, gathers_per_table_row=0)
    tune(monkeypatch, panel_cache_bytes=16, panel_reuse=2, smallest_transposed=4)
    tune(monkeypatch, smallest_prepacked=1, smallest_prepacked_for_one_row=1, winograd_channels=1, winograd_tiles=1)
    tune(monkeypatch, interleave_cycles=0, interleave_latency=8, shortest_interleaved=12)
    tune(monkeypatch, fork_join_cycles=0, transfer_cycles_per_byte=1e-6, barrier_cycles=0.03)
    tune(monkeypatch, shard_cycles=1, batch_thread_cycles=1e-3, worksharing_thread_cycles=1, divisible_fraction=0.1)
    tune(monkeypatch, loop_shard_rows=1, region_start_points=4, longest_sum=6, longest_dot=12)


def fence(monkeypatch, at_end):
    """Put every buffer between pages that kill the process when touched, with its start or its end against one."""
    protect = ctypes.CDLL(None).mprotect
    fences_by_size = {}

    def pages(size):
        return math.ceil(size / PAGE) * PAGE

    def plan(steps, sizes=hint):
        buffers = {b: None for step in walk(steps) for b in step.reads + step.writes if b.slot is None}
        offsets, fences = {}, [0]
        for buffer in buffers:
            offsets[buffer], length = [], sizes(buffer.bytes)
            for _ in range(buffer.copies):
                offsets[buffer].append(fences[-1] + PAGE + at_end * (pages(length) - length))
                fences.append(fences[-1] + PAGE + pages(length))
        size = fences[-1] + PAGE
        while size in fences_by_size:  # An arena is allocated later, by its size alone, so no two may be equal.
            size += PAGE
        fences_by_size[size] = fences
        return MemoryPlan(steps, offsets, size, sizes)

    def fenced(size, places):
        block = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        block[:] = 0xFF  # NaN, should anything be read before it is written.
        for place in places:
            assert protect(ctypes.c_void_p(block.ctypes.data + place), ctypes.c_size_t(PAGE), 0) == 0
        return block

    def reserve(workspace, size):
        workspace.arena = fenced(size, fences_by_size[size])

    def allocate(shape, dtype, order="C"):
        size = math.prod(shape) * dtype.itemsize
        block = fenced(pages(size) + 2 * PAGE, [0, PAGE + pages(size)])
        return np.ndarray(shape, dtype, block, PAGE + at_end * (pages(size) - size), order=order)

    monkeypatch.setattr(pipeline, "_programs", type(pipeline._programs)())
    monkeypatch.setattr(memory, "plan", plan)
    monkeypatch.setattr(Workspace, "reserve", reserve)
    monkeypatch.setattr(binding, "allocate", allocate)
    monkeypatch.setattr(binding, "ALIGNMENT", 1)  # An array that ends at a page may start anywhere.
