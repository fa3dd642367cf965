"""The element of each row that a class label names. The label -1 names none, which gives 0.

Compiled code multiplies by a one-hot mask, which fuses with a softmax. Eager code indexes, to save the passes.
"""

import numpy as np

from tinygrad_lite.ops.chain_rule import chain
from tinygrad_lite.ops.primitive import Primitive, Value


def _one_hot(labels: Value, classes: int) -> Value:
    return labels[..., None] == np.arange(classes, dtype=np.int32)


def _flat_indices(labels: Value, classes: int) -> Value:
    """Those of the label -1 lie in its own row too."""
    return np.arange(0, labels.size * classes, classes).reshape(labels.shape) + labels % classes


def _take(x: Value, labels: Value) -> Value:
    return np.where(labels < 0, 0, x.take(_flat_indices(labels, x.shape[-1])))


def _put(values: Value, labels: Value, classes: int) -> Value:
    result = np.zeros((*labels.shape, classes), values.dtype)
    result.put(_flat_indices(labels, classes), np.where(labels < 0, 0, values))
    return result


def _put_by_mask(values: Value, labels: Value, classes: int) -> Value:
    return chain(np.broadcast_to(values[..., None], (*labels.shape, classes)), _one_hot(labels, classes))


take_labeled: Primitive = Primitive(
    "take_labeled",
    _take,
    lambda g, y, x, labels: put_labeled(g, labels, classes=x.shape[-1]),
    definition=lambda x, labels: chain(x, _one_hot(labels, x.shape[-1])).sum(axis=-1),
    listed=False,
)
# Its transpose: rows of zeros, but for one element.
put_labeled: Primitive = Primitive(
    "put_labeled",
    _put,
    lambda g, y, values, labels, classes: take_labeled(g, labels),
    definition=_put_by_mask,
    listed=False,
)
