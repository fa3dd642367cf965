"""Prepacked weights: copies in the layouts that kernels want, each made once and shared by all programs."""

import weakref
from dataclasses import dataclass

from tinygrad_lite.compiler.ir.buffers import Array, Packing
from tinygrad_lite.ops.aligned import allocate


@dataclass(eq=False)
class Prepacked:
    """An `array` that was made from `weights`. It holds on to them, so that no others can get their id."""

    weights: Array
    array: Array


_living: weakref.WeakValueDictionary[tuple[int, Packing], Prepacked] = weakref.WeakValueDictionary()


def prepacked(weights: Array, packing: Packing) -> Prepacked:
    """Weights that will never change, packed. Until the result is let go of, asking again gives the same."""
    if (found := _living.get(key := (id(weights), packing))) is None:
        packed = weights.ravel(packing.order)
        for step in packing.steps:
            packed = step.apply(packed.ravel())
        found = Prepacked(weights, allocate(packed.shape, packed.dtype))
        found.array[...] = packed
        _living[key] = found
    return found
