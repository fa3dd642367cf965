"""Dropout and embeddings."""

from typing import Any

import numpy as np

from tinygrad_lite.autograd.tensor import Tensor, as_tensor, is_sparse, look_up, row_gradient
from tinygrad_lite.errors import positive_sizes
from tinygrad_lite.nn import init
from tinygrad_lite.nn.batch import current_batch
from tinygrad_lite.nn.module import Module, Parameter
from tinygrad_lite.ops.activations import as_floating
from tinygrad_lite.ops.arithmetic import select, stop_gradient
from tinygrad_lite.ops.chain_rule import chain
from tinygrad_lite.ops.checks import require
from tinygrad_lite.ops.primitive import Value


class Dropout(Module):
    """In training, zero each element with probability `p` and scale the rest by 1 / (1 − p). Else do nothing."""

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"Dropout's p is a probability, from 0 to 1, not {p}.")
        self.p = p

    def forward(self, x: Value) -> Tensor:
        x = as_floating(as_tensor(x))
        if not self.training or self.p == 0:
            return x  # type: ignore[no-any-return]
        with np.errstate(invalid="ignore"):  # A dropped infinity becomes 0 like any other value.
            kept = chain(x, current_batch.get().uniform(x.shape) >= self.p)
        return kept if self.p == 1 else kept * (1 / (1 - self.p))  # type: ignore[no-any-return]

    def _describe(self) -> str:
        return f"p={self.p}"


class Embedding(Module):
    """A table of `num_embeddings` vectors, looked up by integers of any shape. They start as standard normal.

    The vector at `padding_idx` starts at zero and gets no gradient. If it is `sparse`, a step of any optimizer updates
    only the rows that were looked up, state and weight decay included, and takes no longer for a larger table.

    >>> Embedding(10, 4)([[1, 2, 1]]).shape
    (1, 3, 4)
    """

    sparse = False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        initializer: init.Initializer = init.normal,
    ) -> None:
        num_embeddings, embedding_dim = positive_sizes("Embedding", num_embeddings, embedding_dim)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx must be one of the {num_embeddings} indices, not {padding_idx}.")
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else range(num_embeddings)[padding_idx]
        self.weight = Parameter(init.zeros((num_embeddings, embedding_dim))).assign(
            initializer((num_embeddings, embedding_dim))
        )
        if self.padding_idx is not None:
            self.weight.assign(self.weight.detach().at[self.padding_idx].set(0))
        self.sparse = bool(sparse)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Optimizers see only the weight, so it carries the setting, even if it is replaced.
        if name in ("sparse", "weight") and self.sparse:
            row_gradient(self.weight).is_sparse = True
        elif name == "sparse" and is_sparse(self.weight):
            row_gradient(self.weight).is_sparse = False

    def forward(self, indices: Value) -> Tensor:
        indices, count = as_tensor(indices), len(self.weight)
        if indices.dtype.kind not in "iu":
            raise TypeError(f"Embedding looks up integers, not {indices.dtype}. Convert them with .astype(int).")
        message = f"Index {{value}} is not in this Embedding of {count}: indices must be 0 to {count - 1}."
        indices = require(indices, (indices >= 0) & (indices < count), message, IndexError)
        vectors = look_up(self.weight, indices, self.padding_idx) if is_sparse(self.weight) else self.weight[indices]
        if self.padding_idx is None:
            return vectors
        return select((indices == self.padding_idx)[..., None], stop_gradient(vectors), vectors)  # type: ignore[no-any-return]

    def _describe(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}" + (", sparse=True" if self.sparse else "")
