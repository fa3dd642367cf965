"""Rewrites a small `argsort` as a rank sort: quadratic, but made of comparisons and sums that fill the SIMD lanes."""

import numpy as np

from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.ops.primitive import Value


def rank_sort(x: Value, axis: int) -> Value:
    """The stable `argsort`, if it is small. Else None."""
    length = x.shape[axis]
    is_small = length <= TUNING.longest_rank_sort and x.size <= TUNING.few_to_sort
    is_short = length <= TUNING.longest_of_many_rank_sorts and x.dtype != bool  # NumPy sorts booleans in one pass.
    if not (is_small or is_short) or not length or x.dtype == np.float16:
        return None
    keys, numbers = np.moveaxis(x, axis, -1), x.recorder.symbolic(np.arange(length, dtype=np.int32))
    ties = numbers  # These order the elements with equal keys.
    if x.dtype.kind == "f":  # NaN counts as an infinity that loses every tie.
        keys, ties = np.where(np.isnan(keys), np.inf, keys), np.where(np.isnan(keys), numbers + length, numbers)
    ours, theirs = keys[..., :, None], keys[..., None, :]
    comes_before = (theirs < ours) | ((theirs == ours) & (ties[..., None, :] < ties[..., :, None]))
    ranks = comes_before.astype(np.float32).sum(-1).astype(np.int32)  # A sum of integers would take 64-bit lanes.
    order = np.where(ranks[..., None, :] == numbers[:, None], numbers, 0).max(-1)
    return np.moveaxis(order.astype(np.intp), -1, axis)
