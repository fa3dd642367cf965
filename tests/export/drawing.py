"""Makers of batches, and a model from a function."""

import numpy as np

import tinygrad_lite as tl
from tinygrad_lite import nn


class Function(nn.Module):
    def __init__(self, function):
        self.forward = function


def floats(*shape, dtype=np.float32):
    return lambda size: np.random.default_rng(size).normal(size=(size, *shape)).astype(dtype)


def tensors(*shape):
    return lambda size: tl.Tensor(floats(*shape)(size))


def symbols(count, *shape):
    return lambda size: np.random.default_rng(size).integers(count, size=(size, *shape))


def operators(graph):
    return [node.op_type for node in graph.node]


def nodes(graph):
    """Those of a graph and of its subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)
