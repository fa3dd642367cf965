"""Training jobs, described so that each library can build them. Every step has a fresh batch."""

import itertools
import math
from typing import NamedTuple

import numpy as np

# One timed call of `fit` goes through the data this many times.
EPOCHS = 10


class Job(NamedTuple):
    """`layers` are tuples of a name and its arguments, and `shape` is that of one input.

    The data has `steps` batches. The loss is the squared error for one output, else the cross-entropy.
    With `lengths`, each batch of sequences is cut to the next of them.
    """

    layers: tuple
    shape: tuple[int, ...]
    batch: int
    steps: int
    optimizer: str = "adam"
    dtype: str = "float32"
    lengths: tuple[int, ...] = ()

    @property
    def outputs(self):
        return self.layers[-1][2]

    @property
    def is_regression(self):
        return self.outputs == 1

    def data(self, rows=None):
        """Targets that a network can learn, so that training goes as it does on real data."""
        rng, rows = np.random.default_rng(0), rows or self.steps * self.batch
        if self.layers[0][0] == "embedding":
            symbols = rng.integers(3, size=(rows, self.shape[0] + 1)).cumsum(axis=1) + rng.integers(99, size=(rows, 1))
            return symbols[:, :-1] % self.outputs, symbols[:, 1:] % self.outputs
        if self.layers[0][0] == "table":
            ids = rng.integers(self.layers[0][1], size=(rows, *self.shape))
            return ids, np.sin(ids).mean(axis=1, keepdims=True).astype(self.dtype)
        x = rng.standard_normal((rows, *self.shape), self.dtype)
        mixing = rng.standard_normal((x[0].size, self.outputs), self.dtype) / x[0].size ** 0.5
        scores = np.tanh(np.einsum("ij,jk->ik", x.reshape(rows, -1), mixing))  # BLAS would leave threads spinning.
        return x, scores if self.is_regression else scores.argmax(axis=1)

    def batches(self):
        batches = list(zip(*[np.split(array, self.steps) for array in self.data()], strict=True))
        if self.lengths:
            return [(x[:, :n].copy(), y[:, :n].copy()) for (x, y), n in zip(batches, self.lengths, strict=True)]
        return batches

    def varying(self, lengths):
        """The job with one batch of each length, in a shuffled order."""
        lengths = np.random.default_rng(0).permutation(lengths).tolist()
        return self._replace(shape=(max(lengths),), steps=len(lengths), lengths=tuple(lengths))


def initial_weights(name, shape):
    """Values that depend only on a parameter's shape and role, so that we and PyTorch compute the same results."""
    if len(shape) == 1:
        return np.full(shape, name.endswith("weight"), np.float32)
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / math.prod(shape[1:]) ** 0.5


def perceptron(sizes, activation="relu", extras=()):
    """Each of `extras` ("layernorm", "dropout") follows every hidden layer."""
    layers = []
    for inputs, outputs in itertools.pairwise(sizes[:-1]):
        layers += [("dense", inputs, outputs), (activation,), *[(extra, outputs) for extra in extras]]
    return (*layers, ("dense", *sizes[-2:]))


def convolutional(shape, channels, taps, padding, sizes, activation="relu"):
    """Each convolution is followed by the activation and by 2 × 2 max pooling."""
    layers, side = [], shape[-1]
    for pair in itertools.pairwise((shape[0], *channels)):
        layers += [("convolution", *pair, taps, padding), (activation,), ("pool",)]
        side = (side + 2 * padding - taps + 1) // 2
    return (*layers, ("flatten",), *perceptron((channels[-1] * side * side, *sizes), activation))


def recurrent(kind, symbols, width, depth=1):
    return ("embedding", symbols, width), *[(kind, width, width)] * depth, ("dense", width, symbols)


def transformer(symbols, length, width, heads, depth):
    """Causal pre-norm blocks with GELU, and learned positions."""
    start = ("embedding", symbols, width), ("positions", length, width)
    return *start, *[("block", width, heads)] * depth, ("layernorm", width), ("dense", width, symbols)


def bidirectional(symbols, width):
    return ("embedding", symbols, width), ("bilstm", width, width), ("dense", 2 * width, symbols)


def encoder(symbols, length, width, heads, depth):
    """BERT's post-norm layers. The mean over the steps goes through a dense layer."""
    start = ("embedding", symbols, width), ("positions", length, width), ("layernorm", width)
    return *start, *[("encoder", width, heads)] * depth, ("mean", 1), ("dense", width, width)


def resnet(channels, classes):
    """Two residual blocks for each number of channels. All stages but the first halve the image."""
    blocks = []
    for inputs, outputs in itertools.pairwise((channels[0], *channels)):
        blocks += [("residual", inputs, outputs, 2 if blocks else 1), ("residual", outputs, outputs, 1)]
    return ("stem", 3, channels[0]), *blocks, ("mean", (2, 3)), ("dense", channels[-1], classes)


def lookup(rows, width, fields=1, hidden=()):
    """A row of a large table for each of an example's `fields`, and a perceptron that predicts a number from them."""
    return ("table", rows, width), ("flatten",), *perceptron((fields * width, *hidden, 1))


JOBS = {
    "tiny": Job(perceptron((2, 4, 1)), (2,), 2, 40_000),
    "tabular": Job(perceptron((30, 64, 64, 1)), (30,), 32, 4_000),
    "othello": Job(perceptron((128, 128, 64, 1)), (128,), 256, 400),
    "mnist": Job(perceptron((784, 128, 10)), (784,), 64, 400),
    "wide": Job(perceptron((1024, 1024, 1024, 10)), (1024,), 512, 30),
    "lenet": Job(convolutional((1, 28, 28), (6, 16), 5, 0, (120, 84, 10)), (1, 28, 28), 64, 100),
    "lstm": Job(recurrent("lstm", 65, 128), (64,), 32, 40),
    "gpt": Job(transformer(65, 64, 128, 4, 4), (64,), 12, 20),
}
