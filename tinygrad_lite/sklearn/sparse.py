"""A first layer for sparse input, which is never made dense."""

from typing import Any

from scipy.sparse import csr_array

from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.nn import Dense, Module
from tinygrad_lite.ops.primitive import Primitive, Value
from tinygrad_lite.ops.shape_rules import common_dtype
from tinygrad_lite.training.tables import Array


class SparseInput(Module):
    """A Dense layer applied to rows of one sparse matrix. Its input is the indices of those rows."""

    def __init__(self, layer: Dense, matrix: Any) -> None:
        self.layer = layer
        # As Tensors the parts are inputs of compiled code, so the cache of programs keeps no data alive.
        self.parts = [Tensor(matrix.data, dtype=layer.weight.dtype), Tensor(matrix.indices), Tensor(matrix.indptr)]

    def forward(self, rows: Value) -> Any:
        layer = self.layer
        return layer.activation(_sparse_matmul(layer.weight.T, rows, *self.parts, width=layer.in_features) + layer.bias)


def _selected(rows: Array, values: Array, columns: Array, starts: Array, *, width: int) -> Any:
    return csr_array((values, columns, starts), shape=(len(starts) - 1, width))[rows]


_transposed_sparse_matmul = Primitive(
    "transposed_sparse_matmul",
    lambda g, *matrix, width: _selected(*matrix, width=width).T @ g,
    shape_rule=lambda g, rows, values, *structure, width: ((width, g.shape[1]), common_dtype(g, values)),
    listed=False,
)
_sparse_matmul = Primitive(
    "sparse_matmul",
    lambda weight, *matrix, width: _selected(*matrix, width=width) @ weight,
    lambda g, y, weight, *matrix, width: _transposed_sparse_matmul(g, *matrix, width=width),
    shape_rule=lambda weight, rows, values, *structure, width: (
        (len(rows), weight.shape[1]),
        common_dtype(weight, values),
    ),
    listed=False,
)
