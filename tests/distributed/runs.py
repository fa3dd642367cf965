"""Run under mpiexec: trains each named set-up alone and together, and leaves what each rank saw in a file."""

import functools
import pickle
import sys
from pathlib import Path

import numpy as np

import tinygrad_lite as tl
from tinygrad_lite import losses, nn, optim

# Batches of 15, which two ranks cannot halve, and a last one with fewer rows than ranks.
X = np.random.default_rng(0).standard_normal((46, 4))
CLASSES = X[:, :3].argmax(axis=1)


class TwoHeads(nn.Module):
    def __init__(self):
        self.embedding, self.body, self.unused = nn.Embedding(3, 2), nn.Dense(6, 3), nn.Dense(2, 2)

    def forward(self, x, category):
        hidden = self.body(tl.concatenate([x, self.embedding(category)], axis=1))
        return {"class": tl.softmax(300 * hidden), "value": hidden[:, 0]}


class Sequences(nn.Module):
    def __init__(self):
        self.recurrent = nn.LSTM(1, 4, num_layers=2, dropout=0.3)
        self.attention, self.head = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3), nn.Dense(4, 3)

    def forward(self, x):
        return self.head(self.attention(self.recurrent(x[..., None])[0]).mean(axis=1))


def two_losses(outputs, targets):
    return losses.cross_entropy(outputs["class"], targets[0]) / 300 + losses.mse(outputs["value"], targets[1])


def with_layer(layer):
    return {"model": nn.Sequential(nn.Dense(4, 6, "tanh"), layer, nn.Dense(6, 3))}


def penalized_root():
    model = nn.MLP([4, 6, 1])
    return {"model": model, "y": X[:, 0], "loss": lambda p, t: losses.mse(p, t) ** 0.5 + (model[0].weight ** 2).sum()}


def sparse_table():
    words = np.random.default_rng(0).integers(50, size=(46, 2))
    return {"model": nn.Sequential(nn.Embedding(50, 3, 0, sparse=True), nn.Flatten(), nn.Dense(6, 3)), "x": words}


def frozen():
    model = nn.MLP([4, 6, 3])
    model[0].freeze()
    return {"model": model}


# What each set-up changes in a plain call.
SETUPS = {
    "plain": lambda: {"metrics": ["accuracy"]},
    "eager": lambda: with_layer(nn.Sequential(nn.BatchNorm(6), nn.Dropout(0.3))) | {"compile": False},
    "dropout": lambda: with_layer(nn.Dropout(0.3)),
    "batch norm": lambda: with_layer(nn.BatchNorm(6)),
    "one row a rank": lambda: with_layer(nn.BatchNorm(6)) | {"batch_size": 2, "epochs": 1},
    "weights": lambda: {"sample_weight": abs(X[:, 3]), "class_weight": "balanced"},
    "ignored labels": lambda: {"y": np.where(np.arange(46) % 15 < 8, -100, CLASSES), "shuffle": False},
    "summed loss": lambda: {"loss": functools.partial(losses.cross_entropy, reduction="sum")},
    "own loss": penalized_root,
    "two heads": lambda: {"model": TwoHeads(), "x": (X, CLASSES), "y": (CLASSES, X[:, 1]), "loss": two_losses},
    "sequences": lambda: {"model": Sequences(), "x": X[:15], "y": CLASSES[:15]},
    "frozen layer": frozen,
    "sparse table": sparse_table,
    "sparse table, eager": lambda: sparse_table() | {"compile": False},
    "early stopping": lambda: {
        "epochs": 50,
        "validation_split": 0.35,
        "callbacks": [tl.callbacks.EarlyStopping(patience=2, min_delta=0.05)],
    },
    "source": lambda: {"x": [(X[:15], CLASSES[:15]), (X[15:30], CLASSES[15:30])], "y": None, "batch_size": None},
}


def call_of(name, seed=0):
    """The arguments of `fit`. Momentum passes on any error in the scale of a gradient, which Adam would hide."""
    tl.seed(seed)
    call = {"model": nn.MLP([4, 6, 3]), "x": X, "y": CLASSES, "loss": losses.cross_entropy, "verbose": False}
    call |= {"epochs": 4, "batch_size": 15, "compile": True} | SETUPS[name]()
    parameters = call["model"].astype(np.float64).parameters()
    return call | {"optimizer": optim.MomentumSGD(parameters, 0.05, weight_decay=0.01, clip_norm=20)}


def outcome(fit, call):
    history = fit(**call)
    return call["model"].state_dict() | history | {"next draw": tl.random.random(2).numpy()}


def main():
    from tinygrad_lite import distributed  # noqa: PLC0415  # The tests import SETUPS, and must not start MPI.

    results = {}
    for name in sys.argv[1:]:
        # Only the first rank's seed may count.
        together = outcome(distributed.fit, call_of(name, seed=distributed.rank))
        results[name] = together, outcome(tl.fit, call_of(name) | {"compile": False})
    Path(f"{distributed.rank}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main()
