"""The counter-based random number generator, and the basic samplers built on it.

The generator is SplitMix64: each number is a hash of a counter. It is written in ordinary ops, so compiled and eager
code draw the same numbers. It is not for cryptography.
"""

import math
import operator
import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops.primitive import Shape, Value
from tinygrad_lite.ops.shapes import as_shape, broadcasts_to
from tinygrad_lite.ops.temporaries import blocked
from tinygrad_lite.state import Cell, active_tracer, is_private, peek, read, store, write

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # 2⁶⁴ divided by the golden ratio.

# The whole state of the stream. It has an axis because NumPy warns when scalars wrap around.
counter = Cell(np.frombuffer(os.urandom(8), np.uint64))
# The counter at the last `seed`. It seeds what must not depend on the number of draws since: the validation split.
origin = Cell(read(counter))
# How many children were forked at each position of the stream, since the last `seed`.
_forks: Counter[int] = Counter()
_fork_lock = threading.Lock()


def seed(n: int) -> None:
    """Restart the stream behind initial weights, shuffling, validation splits, dropout and `tl.random`."""
    for cell in (counter, origin):
        write(cell, initial_counter(n))
    if active_tracer.get() is None:  # A trace may change only cells.
        _forks.clear()


def initial_counter(seed: int) -> Value:
    """The value of `counter` for a seed."""
    return mix64(np.array([operator.index(seed) % 2**64], np.uint64))


def numpy_generator() -> np.random.Generator:
    """A NumPy generator seeded from the stream, for eager work on whole data sets."""
    return numpy_generators(1)[0]


def numpy_generators(count: int) -> list[np.random.Generator]:
    """What so many calls of `numpy_generator` would give."""
    if active_tracer.get() is not None:
        return [np.random.default_rng(bits.item()) for bits in next_bits((count,))]
    # The counter moves on in place. With a new array, compiled steps would have to check all their state again.
    if not is_private(counter):
        store(counter, peek(counter).copy(), private=True)
    start = peek(counter).item()
    positions = [_low_bits(start + number * _GOLDEN_GAMMA) for number in range(1, count + 1)]
    peek(counter)[0] = positions[-1]
    return [np.random.Generator(np.random.PCG64(mix64(position, _low_bits))) for position in positions]


def next_bits(shape: Shape) -> Value:
    """The next 64 random bits for each element."""
    return mix64(_next_counters(shape)).reshape(shape)


def _next_counters(shape: Shape) -> Value:
    """A position in the stream for each element, with at least one axis."""
    start = read(counter)
    write(counter, start + math.prod(shape) * _GOLDEN_GAMMA % 2**64)
    # A column plus a row, so that compiled code holds two short tables and not a counter for every element.
    width = shape[-1] if shape else 1
    rows = np.arange(math.prod(shape[:-1]), dtype=np.uint64) * (width * _GOLDEN_GAMMA % 2**64)
    columns = np.arange(1, width + 1, dtype=np.uint64) * _GOLDEN_GAMMA
    return (start + rows).reshape(*shape[:-1], 1) + columns


def uniforms(shape: Shape, dtype: DTypeLike) -> Value:
    """Uniform numbers in [0, 1). Noise needs no gradient, so it is made of arrays, which cost less than Tensors."""
    digits = _mantissa_bits(dtype)

    @blocked
    def at(counters: Value) -> Value:
        whole = (mix64(counters) >> (64 - digits)).astype(np.int32 if digits < 32 else np.int64)
        return whole.astype(dtype) * 2.0**-digits

    return at(_next_counters(shape)).reshape(shape)


def exponentials(shape: Shape, dtype: DTypeLike) -> Value:
    """Standard exponential samples. They are never 0 or infinite, and so have a finite logarithm."""
    return -np.log(np.maximum(uniforms(shape, dtype), 2.0 ** -(_mantissa_bits(dtype) + 1)))


def gumbels(shape: Shape, dtype: DTypeLike) -> Value:
    """Standard Gumbel numbers, all finite."""
    return -np.log(exponentials(shape, dtype))


def sample_shape(size: Any, *parameters: Value) -> Shape:
    """The shape of a draw: `size`, which the parameters must fit, or else theirs."""
    return checked_size(size, np.broadcast_shapes(*map(np.shape, parameters)) if parameters else ())


def checked_size(size: Any, shape: Shape) -> Shape:
    """`size`, if `shape` broadcasts to it, or `shape` without one."""
    wanted = shape if size is None else as_shape(size)
    if min(wanted, default=0) < 0:
        raise ValueError(f"A size cannot be negative, but got {size}")
    if not broadcasts_to(shape, wanted):
        raise ShapeError(f"Parameters of shape {shape} do not fit size={size}")
    return wanted


def _mantissa_bits(dtype: Any) -> int:
    return int(np.finfo(dtype).nmant) + 1


def _low_bits(number: int) -> int:
    return number % 2**64


def mix64(bits: Value, truncate: Callable[[Value], Value] = lambda bits: bits) -> Value:
    """SplitMix64's output hash. Python's integers, which are quicker for one number, do not `truncate` themselves."""
    bits = truncate((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9)
    bits = truncate((bits ^ (bits >> 27)) * 0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def _count_fork() -> None:
    _fork_lock.acquire()
    _forks[peek(counter).item()] += 1


def _split_stream() -> None:
    """Give a forked child its own stream, derived from its parent's counter and the number of earlier siblings.

    The parent's stream stays as it is, and so does `origin`: all hold out the same rows for validation.
    """
    position = peek(counter)
    store(counter, mix64(mix64(position) + _forks[position.item()]))
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_parent=_fork_lock.release, after_in_child=_split_stream)
