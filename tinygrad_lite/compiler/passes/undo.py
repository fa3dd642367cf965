"""Undo logs, by which a program that raises an error takes back what it has written to the caller's arrays.

A write is *exposed* if the program may still raise after it. The elements that it overwrites are logged first.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Set
from typing import NamedTuple, cast

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Access, Buffer, UndoLog, dense
from tinygrad_lite.compiler.ir.kernels import WRITES, Instruction, Kernel, fill, integer, needed_for
from tinygrad_lite.compiler.ir.steps import HostCall, If, Loop, Region, Step, While, walk
from tinygrad_lite.compiler.passes.liveness import changed, whole_copy
from tinygrad_lite.compiler.tuning import TUNING

_INT64 = np.dtype(np.int64)


class Write(NamedTuple):
    """A step, and the most elements that it writes in one run of the program. That is infinite if it has no bound."""

    step: Step
    elements: float


def exposed_writes(steps: list[Step]) -> dict[Buffer, list[Write]]:
    """The writes to each buffer after which the program may raise."""
    writes = defaultdict(list)
    for write in _exposed(steps, is_exposed=False, times=1):
        for buffer in changed(write.step):
            writes[buffer].append(write)
    return writes


def is_cheap_to_undo(buffers: Set[Buffer], exposed: dict[Buffer, list[Write]]) -> bool:
    """Whether a log would be far smaller than a copy, if these buffers were one."""
    writes = [write for buffer in buffers for write in exposed[buffer]]
    logged = sum(elements for step, elements in writes if not (whole_copy(step) and step.reads[0] in buffers))
    return logged <= next(iter(buffers)).size * TUNING.largest_saved_fraction


def with_undo_logs(steps: list[Step]) -> list[Step]:
    """The steps, with each exposed write to a slot logged. The logs are empty before and after a run."""
    saves: dict[int, list[Kernel]] = defaultdict(list)
    logs: list[UndoLog] = []
    for buffer, writes in exposed_writes(steps).items():
        if buffer.is_external:
            buffer.undo_log = log = _new_log(buffer, cast(int, sum(write.elements for write in writes)))
            logs.append(log)
            for step, _ in writes:
                assert isinstance(step, Kernel)
                targets = [each for each in step.body if each.operation in WRITES and each.argument.buffer is buffer]
                saves[id(step)] += [kernel for each in targets for kernel in _logging(step, each, log)]
    first, last = ([fill((), Access(log.length, 0, ())) for log in logs] for _ in range(2))
    return [*first, *_inserted(steps, saves), *last]


def _exposed(steps: list[Step], is_exposed: bool, times: float) -> Iterator[Write]:
    """Goes backward. `is_exposed` says whether what comes after these steps may raise."""
    for step in reversed(steps):
        # Ctrl-C can end a `While`, and a host call can raise after it has been given its result's memory.
        may_raise = any(isinstance(each, (HostCall, While)) for each in walk([step]))
        if isinstance(step, If):
            yield from _exposed(step.body, is_exposed, times)
        elif isinstance(step, Region):
            repeats = step.count if isinstance(step, Loop) else math.inf
            yield from _exposed(step.body, is_exposed or may_raise, times * repeats)
        elif is_exposed or may_raise:
            yield Write(step, times * math.prod(step.shape) if isinstance(step, Kernel) else math.inf)
        is_exposed = is_exposed or may_raise


def _new_log(buffer: Buffer, capacity: int) -> UndoLog:
    parts = (1, _INT64), (capacity, _INT64), (capacity, buffer.dtype)
    return UndoLog(*[Buffer(size, dtype, is_zeroed=True, is_log=True) for size, dtype in parts])


def _logging(kernel: Kernel, write: Instruction, log: UndoLog) -> list[Kernel]:
    """Kernels that append to a log the address and the value of each element that a write is about to change."""
    code = [] if write.computed_offset is None else list(needed_for(kernel.body, [write.computed_offset]))
    start, offset = len(code), (len(code) - 1,) if code else ()
    entries, length = dense(kernel.shape, write.dtype), Access(log.length, 0, ())
    code += [
        Instruction("load", _INT64, (), length.with_strides([0] * len(kernel.shape))),
        Instruction("address", _INT64, offset, write.argument),
        Instruction("load", write.dtype, offset, write.argument),
        Instruction("store", _INT64, (start + 1, start), entries._replace(buffer=log.addresses)),
        Instruction("store", write.dtype, (start + 2, start), entries._replace(buffer=log.values)),
    ]
    lengthen = integer(entries.buffer.size), Instruction("accumulate", _INT64, (0,), length)
    return [Kernel(kernel.shape, tuple(code)), Kernel((), lengthen)]


def _inserted(steps: list[Step], saves: dict[int, list[Kernel]]) -> list[Step]:
    steps = [step.with_body(_inserted(step.body, saves)) if isinstance(step, Region) else step for step in steps]
    return [each for step in steps for each in (*saves.get(id(step), ()), step)]
