"""Attention, and the transformer layer that is built on it. Sequences are `(batch, steps, features)`."""

import copy
import functools
import math
import operator
from typing import Any

import numpy as np

from tinygrad_lite.autograd.discarding import is_known_finite
from tinygrad_lite.autograd.tensor import Tensor, as_tensor
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.nn import init
from tinygrad_lite.nn.decoding import attend_in_blocks, is_decoding
from tinygrad_lite.nn.dense import Activation, Dense, resolve_activation
from tinygrad_lite.nn.layers import Dropout
from tinygrad_lite.nn.module import Module, Parameter
from tinygrad_lite.nn.normalization import LayerNorm
from tinygrad_lite.nn.recurrent import check_batch_first
from tinygrad_lite.ops.activations import as_floating, softmax_without_logits
from tinygrad_lite.ops.arithmetic import select
from tinygrad_lite.ops.primitive import Primitive, Shape, Value
from tinygrad_lite.ops.products import affine
from tinygrad_lite.ops.quiet import quietly
from tinygrad_lite.ops.shapes import broadcasts_to, with_rank


def attention(q: Value, k: Value, v: Value, mask: Value = None, causal: bool = False) -> Any:
    """softmax(q kᵀ / √features) v, for arrays of shape `(..., steps, features)`.

    A boolean `mask` is True where a query may attend to a key; one of floats is added to the scores. With `causal`, no
    query attends to a later key. A query that may attend to nothing gives zeros.

    >>> attention(np.ones((2, 5, 4)), np.ones((2, 7, 4)), np.ones((2, 7, 3))).shape
    (2, 5, 3)
    """
    q, k, v = [as_floating(as_tensor(each)) for each in (q, k, v)]
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            f"attention needs shapes (..., n, d), (..., m, d) and (..., m, e), not {q.shape}, {k.shape} and {v.shape}."
        )
    masks = [] if mask is None else [as_tensor(mask)]
    if masks and not causal and is_decoding(q, k, v, *masks):
        return attend_in_blocks(q, k, v, *masks)
    weights, v = _attention_weights(q, k, v, masks, causal)
    return weights @ v


def _attention_weights(q: Any, k: Any, v: Any, masks: list[Tensor], causal: bool) -> tuple[Any, Any]:
    """The attention weights, and the values to apply them to.

    A weight of 0 does not cancel a NaN in a matmul. So non-finite values are zeroed in the operands and added to the
    scores as NaN, where the masks can remove them.
    """
    nan_terms = []
    if (masks or causal) and not is_known_finite(v):
        v, nan_terms = _finite_part(v), [_nan_if_nonfinite(v).mT]
    if (masks or (causal and q.shape[-2] < k.shape[-2])) and not (is_known_finite(q) and is_known_finite(k)):
        q, k, nan_terms = _finite_part(q), _finite_part(k), [*nan_terms, _nan_if_nonfinite(q), _nan_if_nonfinite(k).mT]
    scores = sum(nan_terms, (q @ k.mT) * (1 / math.sqrt(q.shape[-1])))
    for mask in masks:
        if not broadcasts_to(mask.shape, scores.shape):
            raise ShapeError(f"a mask of shape {mask.shape} does not fit attention scores of shape {scores.shape}.")
        unmasked = _unmasked(mask)
        if mask.dtype != bool:
            scores = scores + mask.astype(scores.dtype)
        if mask.dtype == bool or nan_terms:
            scores = select(unmasked, scores, -np.inf)
    if causal:
        scores = select(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    return softmax_without_logits(scores, -1), v


def _unmasked(mask: Tensor) -> Any:
    """True where a mask of `attention` allows attending."""
    if mask.dtype.kind not in "bf":  # Adding a mask of ones and zeros would hide nothing.
        raise TypeError(f"A mask holds booleans or floats, not {mask.dtype}. Convert it with .astype(bool).")
    return mask if mask.dtype == bool else mask != -np.inf


@quietly
def _nan_if_nonfinite(x: Any) -> Any:
    """For each row, NaN if it holds a NaN or an infinity, and else 0."""
    return (x.detach() * 0).sum(axis=-1, keepdims=True)


def _zero_nonfinite(x: Value) -> Value:
    return select(np.isfinite(x), x, 0)


# Its VJP needs no mask: at a non-finite element the cotangent is 0 if that is masked, and NaN if not.
_finite_part = Primitive("finite part", _zero_nonfinite, lambda g, y, x: g, definition=_zero_nonfinite, listed=False)


def _zero_masked_nonfinite(x: Any, unmasked: Any) -> Any:
    """`x` with NaN and infinity zeroed in masked steps, from where they would reach the weights' gradients."""
    return x if is_known_finite(x) else select(unmasked[..., None] | np.isfinite(x), x, 0)


def _sanitize_masked_keys(inputs: list[Any], masks: list[Any]) -> list[Any]:
    """A layer's query, key and value, made finite at the keys that no query sees."""
    if not masks:
        return inputs
    unmasked = with_rank(functools.reduce(operator.and_, map(_unmasked, masks)), 3).any(axis=(-3, -2))
    sanitized = {id(each): _zero_masked_nonfinite(each, unmasked) for each in inputs[1:]}
    return [sanitized.get(id(each), each) for each in inputs]


class MultiheadAttention(Module):
    """Attention in `num_heads` subspaces. `kdim` and `vdim` are the keys' and values' features, if they differ.

    >>> x = np.ones((2, 5, 8))
    >>> outputs, weights = MultiheadAttention(8, 2)(x, x, x, is_causal=True)
    >>> outputs.shape, weights.shape
    ((2, 5, 8), (2, 5, 5))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = True,
    ) -> None:
        check_batch_first(batch_first)
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(f"embed_dim, {embed_dim}, must be a positive multiple of num_heads, {num_heads}.")
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, Dropout(dropout)
        self.features = embed_dim, kdim or embed_dim, vdim or embed_dim
        shapes = {f"{name}_proj_weight": (embed_dim, size) for name, size in zip("qkv", self.features, strict=True)}
        self.is_packed = len(set(self.features)) == 1
        for name, shape in ({"in_proj_weight": (3 * embed_dim, embed_dim)} if self.is_packed else shapes).items():
            setattr(self, name, Parameter(init.glorot_uniform(shape[::-1]).T))  # Column-major, as in Dense.
        self.in_proj_bias = Parameter(init.zeros((3 * embed_dim,))) if bias else None
        self.out_proj = Dense(embed_dim, embed_dim, bias=bias)

    def forward(
        self,
        query: Value,
        key: Value,
        value: Value,
        key_padding_mask: Value = None,
        need_weights: bool = True,
        attn_mask: Value = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Any, Any]:
        """The outputs and the attention weights. In a boolean mask True hides; one of floats is added to the scores.

        `key_padding_mask` is `(batch, keys)`, and `attn_mask` is `(queries, keys)` or `(batch · heads, queries, keys)`.
        """
        q, k, v = inputs = self._inputs(query, key, value)
        scores = *q.shape[:-2], self.num_heads, q.shape[-2], k.shape[-2]
        masks = self._masks(key_padding_mask, attn_mask, scores)
        if q is not k:
            inputs = _sanitize_masked_keys(inputs, [*masks, np.tri(*scores[-2:], dtype=bool)] if is_causal else masks)
        elif key_padding_mask is not None:  # A step that is only hidden from the others still counts as a query.
            inputs = _sanitize_masked_keys(inputs, masks[:1])
        q, k, v = map(self._split_heads, self._project(*inputs))
        weights, v = _attention_weights(q, k, v, masks, is_causal)
        weights = self.dropout(weights)
        context = (weights @ v).swapaxes(-2, -3)
        outputs = self.out_proj(context.reshape(*context.shape[:-2], self.embed_dim))
        return outputs, (weights.mean(axis=-3) if average_attn_weights else weights) if need_weights else None

    def _inputs(self, *given: Value) -> list[Any]:
        """The query, key and value as Tensors. Those that were one object still are."""
        tensors = {
            key: as_tensor(each, self.out_proj.weight.dtype) for key, each in {id(each): each for each in given}.items()
        }
        q, k, v = inputs = [tensors[id(each)] for each in given]
        fits = q.ndim in (2, 3) and q.ndim == k.ndim and q.shape[:-2] == k.shape[:-2] and k.shape[:-1] == v.shape[:-1]
        if not fits or tuple([each.shape[-1] for each in inputs]) != self.features:
            raise ShapeError(
                f"attention needs (batch, steps, features) with {self.features} features and as many keys as values, "
                f"but got {q.shape}, {k.shape} and {v.shape}."
            )
        return inputs

    def _project(self, *inputs: Any) -> list[Any]:
        packed, bias = vars(self).get("in_proj_weight"), self.in_proj_bias
        if packed is not None and inputs[0] is inputs[1] is inputs[2]:
            return np.split(affine(inputs[0], packed, bias), 3, -1)
        weights = [getattr(self, f"{name}_proj_weight") for name in "qkv"] if packed is None else np.split(packed, 3)
        return list(map(affine, inputs, weights, [None] * 3 if bias is None else np.split(bias, 3)))

    def _split_heads(self, x: Any) -> Any:
        return x.reshape(*x.shape[:-1], self.num_heads, self.embed_dim // self.num_heads).swapaxes(-2, -3)

    def _masks(self, padding: Value, pairs: Value, scores: Shape) -> list[Tensor]:
        """The masks as `attention` takes them, for scores of shape `(batch, heads, queries, keys)`."""
        batch, matrix, masks = scores[:-3], scores[-2:], []
        if padding is not None:
            masks.append(_reshape_mask("key_padding_mask", padding, {(*batch, scores[-1]): (*batch, 1, 1, scores[-1])}))
        if pairs is not None:
            masks.append(_reshape_mask("attn_mask", pairs, {matrix: matrix, (math.prod(scores[:-2]), *matrix): scores}))
        return [~mask if mask.dtype == bool else mask for mask in masks]

    def _describe(self) -> str:
        return f"{self.embed_dim}, num_heads={self.num_heads}"


def _reshape_mask(name: str, mask: Value, allowed: dict[Shape, Shape]) -> Any:
    mask = as_tensor(mask)
    if mask.shape not in allowed:
        raise ShapeError(f"{name} must have the shape {' or '.join(map(str, allowed))}, not {mask.shape}.")
    return mask.reshape(allowed[mask.shape])


class TransformerEncoderLayer(Module):
    """Self-attention and then a two-layer perceptron, each with a residual connection and a LayerNorm.

    The normalisation comes after each sum or, with `norm_first`, before each block, as in GPT.

    >>> TransformerEncoderLayer(8, 2, dim_feedforward=32)(np.ones((2, 5, 8)), is_causal=True).shape
    (2, 5, 8)
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = True,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first)
        self.linear1 = Dense(d_model, dim_feedforward, bias=bias)
        self.linear2 = Dense(dim_feedforward, d_model, bias=bias)
        self.norm1, self.norm2 = [LayerNorm(d_model, layer_norm_eps, bias=bias) for _ in range(2)]
        self.activation, self.dropout, self.norm_first = resolve_activation(activation), Dropout(dropout), norm_first

    def forward(
        self, src: Value, src_mask: Value = None, src_key_padding_mask: Value = None, is_causal: bool = False
    ) -> Any:
        """The masks are those of `MultiheadAttention`: True hides."""

        def attend(x: Any) -> Any:
            return self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)[0]

        def feed_forward(x: Any) -> Any:
            return self.linear2(self.dropout(self.activation(self.linear1(x))))

        x = as_tensor(src, self.linear1.weight.dtype)
        if src_key_padding_mask is not None:  # The residual connections pass padding on to the other weights.
            padding = _reshape_mask("key_padding_mask", src_key_padding_mask, {x.shape[:-1]: x.shape[:-1]})
            x = _zero_masked_nonfinite(x, ~padding if padding.dtype == bool else _unmasked(padding))
        for norm, block in ((self.norm1, attend), (self.norm2, feed_forward)):
            x = x + self.dropout(block(norm(x))) if self.norm_first else norm(x + self.dropout(block(x)))
        return x


class TransformerEncoder(Module):
    """`num_layers` copies of a layer, which start with the same weights, and then `norm` if there is one."""

    def __init__(self, encoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        if num_layers < 1:
            raise ValueError(f"num_layers must be at least 1, not {num_layers}.")
        self.layers, self.norm = [copy.deepcopy(encoder_layer) for _ in range(num_layers)], norm

    def forward(
        self, src: Value, mask: Value = None, src_key_padding_mask: Value = None, is_causal: bool = False
    ) -> Any:
        for layer in self.layers:
            src = layer(src, mask, src_key_padding_mask, is_causal)
        return src if self.norm is None else self.norm(src)
