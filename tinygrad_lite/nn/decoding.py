"""Attention of one query over a cache of keys and values, for compiled code.

It goes through the cache a block at a time with an online softmax, as FlashAttention does, and skips the blocks that
the mask hides. So a step costs the filled part of the cache, although its length is known only at run time.
"""

import math
from typing import Any

import numpy as np

from tinygrad_lite.autograd.control.cond import cond
from tinygrad_lite.autograd.control.scan import scan
from tinygrad_lite.autograd.tensor import Tensor, as_tensor
from tinygrad_lite.ops.shapes import broadcasts_to
from tinygrad_lite.state import active_tracer

# Keys in a block. Smaller blocks waste less at the end of the filled part, but spend more on calling kernels.
_BLOCK = 32

# Over the keys so far: the largest score, the sum of exp(score - largest), and the values summed with those weights.
type _Sums = tuple[Any, Any, Any]


def is_decoding(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> bool:
    """Whether a trace has one query, keys and values that need no gradient, and a boolean for each key."""
    if active_tracer.get() is None or k.requires_grad or v.requires_grad or mask.dtype != bool or q.shape[-2] != 1:
        return False
    scores = *np.broadcast_shapes(q.shape[:-2], k.shape[:-2]), 1, k.shape[-2]
    return all(scores) and mask.shape[-1:] == scores[-1:] and broadcasts_to(mask.shape, scores)


def attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Any:
    """`attention(q, k, v, mask)`, where `is_decoding`."""
    q, sums = q * (1 / math.sqrt(q.shape[-1])), _empty_sums(q, k, v)
    arrays = k, v, mask.reshape(*mask.shape[:-2], mask.shape[-1], 1)

    def add_if_visible(sums: _Sums, row: tuple[Any, list[Any]]) -> tuple[_Sums, None]:
        is_visible, block = row
        return cond(is_visible, lambda: _add_block(sums, q, *block), lambda: sums), None

    count, rest = divmod(k.shape[-2], _BLOCK)
    if count:
        blocks = [_blocks(each, count) for each in arrays]
        # Found before the loop, so that threads can take their heads through all of it without a fork-join.
        visible = blocks[-1].any(axis=tuple(range(1, blocks[-1].ndim)))
        sums, _ = scan(add_if_visible, sums, (visible, blocks))
    if rest:
        sums = _add_block(sums, q, *[each[..., -rest:, :] for each in arrays])
    _, total, weighted = sums
    # As in eager code, one visible value that is not finite makes the whole row NaN.
    return weighted / np.where(total == 0, 1, total) + (weighted.detach() * 0).sum(axis=-1, keepdims=True)


def _empty_sums(q: Tensor, k: Tensor, v: Tensor) -> _Sums:
    batch = np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    zeros = as_tensor(np.zeros((*batch, 1, 1), np.result_type(q.dtype, k.dtype, v.dtype)))
    return zeros + np.finfo(zeros.dtype).min, zeros, np.broadcast_to(zeros, (*batch, 1, v.shape[-1]))


def _blocks(x: Any, count: int) -> Any:
    """A view of the first `count` blocks of rows, which are along its first axis."""
    return np.moveaxis(x[..., : count * _BLOCK, :].reshape(*x.shape[:-2], count, _BLOCK, x.shape[-1]), -3, 0)


def _add_block(sums: _Sums, q: Any, k: Any, v: Any, mask: Any) -> _Sums:
    largest, total, weighted = sums
    scores = k @ q.mT
    scores = np.where(mask, scores + scores.detach() * 0, -np.inf)  # An infinite score becomes NaN, as in eager code.
    shift = np.maximum(largest, scores.detach().max(axis=-2, keepdims=True))
    weights, decay = np.exp(scores - shift), np.exp(largest - shift)
    terms = np.where(mask, weights * v, 0)  # In a matmul, a weight of 0 would not cancel a hidden NaN.
    return (
        shift,
        decay * total + weights.sum(axis=-2, keepdims=True),
        decay * weighted + terms.sum(axis=-2, keepdims=True),
    )
