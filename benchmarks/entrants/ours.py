"""tinygrad_lite."""

import functools
import importlib
import os

import numpy as np

import tinygrad_lite as tl
from benchmarks.jobs import EPOCHS, initial_weights
from tinygrad_lite import losses, nn, optim

if "BENCHMARK_AVX2" in os.environ:
    target = importlib.import_module("tinygrad_lite.compiler.ir.target")
    target.host = functools.partial(target.host()._replace, cpu="haswell", features="+avx2,+fma")


class Positions(nn.Module):
    def __init__(self, length, width):
        self.table = nn.Parameter(nn.init.normal((length, width), 0.02))

    def forward(self, x):
        return x + self.table[: x.shape[1]]


class Block(nn.TransformerEncoderLayer):
    def __init__(self, width, heads):
        super().__init__(width, heads, 4 * width, 0.0, "gelu", norm_first=True)

    def forward(self, x):
        return super().forward(x, is_causal=True)


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        self.body = nn.Sequential(_normalized(inputs, outputs, 3, stride), tl.relu, _normalized(outputs, outputs, 3, 1))
        self.shortcut = _normalized(inputs, outputs, 1, stride) if stride > 1 else None

    def forward(self, x):
        return tl.relu(self.body(x) + (x if self.shortcut is None else self.shortcut(x)))


def _normalized(inputs, outputs, taps, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, taps, stride, taps // 2, bias=False), nn.BatchNorm(outputs))


def _outputs_of(kind, **options):
    return lambda *sizes: nn.Sequential(kind(*sizes, **options), lambda result: result[0])


LAYERS = {
    **{name: lambda name=name: getattr(tl, name) for name in ("relu", "tanh", "sigmoid", "gelu", "silu", "elu")},
    "dense": nn.Dense,
    "layernorm": nn.LayerNorm,
    "dropout": lambda width: nn.Dropout(0.1),
    "convolution": lambda inputs, outputs, taps, padding: nn.Conv2d(inputs, outputs, taps, padding=padding),
    "pool": lambda: nn.MaxPool2d(2),
    "flatten": nn.Flatten,
    "embedding": nn.Embedding,
    "positions": Positions,
    "block": Block,
    "lstm": _outputs_of(nn.LSTM),
    "gru": _outputs_of(nn.GRU),
    "bilstm": _outputs_of(nn.LSTM, bidirectional=True),
    "encoder": lambda width, heads: nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu"),
    "mean": lambda axis: lambda x: x.mean(axis),
    "stem": lambda inputs, outputs: nn.Sequential(_normalized(inputs, outputs, 7, 2), tl.relu, nn.MaxPool2d(3, 2, 1)),
    "residual": Residual,
}
OPTIMIZERS = {
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "sgd": optim.SGD,
    "momentum": functools.partial(optim.SGD, momentum=0.9),
    "rmsprop": optim.RMSprop,
}


def make_model(job):
    tl.seed(0)
    # Plain SGD has to skip a table's unused rows without being asked.
    layers = LAYERS | {
        "table": nn.Embedding if job.optimizer == "sgd" else functools.partial(nn.Embedding, sparse=True)
    }
    model = nn.Sequential(*[layers[name](*arguments) for name, *arguments in job.layers])
    weights = {name: initial_weights(name, each.shape) for name, each in model.named_parameters()}
    model.load_state_dict(model.state_dict() | weights)
    return model.astype(job.dtype)


def set_up(job):
    model = make_model(job)
    optimizer = OPTIMIZERS[job.optimizer](model.parameters(), lr=1e-3)
    return model, losses.mse if job.is_regression else losses.cross_entropy, optimizer


def fit(job, **options):
    """A whole call of `fit`: checking the data, tracing, shuffling and gathering batches all count."""
    (model, loss, optimizer), (x, y) = set_up(job), job.data()
    options = {"epochs": EPOCHS, "batch_size": job.batch, "verbose": False, "compile": True} | options
    return lambda: tl.fit(model, x, y, loss=loss, optimizer=optimizer, **options)


def fit_batches(job, **options):
    """`fit` on a list of batches, with its default settings."""
    model, loss, optimizer = set_up(job)
    return functools.partial(tl.fit, model, job.batches(), loss=loss, optimizer=optimizer, verbose=False, **options)


def make_step(job):
    model, loss, optimizer = set_up(job)

    def step(x, y):
        optimizer.zero_grad()
        value = loss(model(x), y)
        value.backward()
        optimizer.step()
        return value

    return step


def eager(job, wrap=lambda step: step):
    step, batches = wrap(make_step(job)), job.batches()

    def run():
        for x, y in batches:
            value = step(x, y)
        return value.item()

    return run


def jit(job):
    return eager(job, tl.jit)


def predict(job, x):
    """A whole call of `predict`, with its check of the data and its trace."""
    return functools.partial(tl.predict, make_model(job), x)


def call(job, x):
    return functools.partial(tl.jit(make_model(job)), x)


def serve(job, wrap=lambda model: functools.partial(tl.predict, model)):
    """One call of `predict` for each batch."""
    forward, inputs = wrap(make_model(job).eval()), [x for x, _ in job.batches()]
    return lambda: [np.asarray(forward(x)) for x in inputs]


def serve_jit(job):
    return serve(job, lambda model: tl.no_grad()(tl.jit(model)))


def decode(job):
    """The position is a run-time value, and a mask hides the slots after it."""
    (keys, values), tokens = map(tl.Tensor, job.caches()), job.tokens()

    @tl.jit
    def step(position, query, key, value):
        keys.assign(keys.at[:, :, position].set(key))
        values.assign(values.at[:, :, position].set(value))
        return nn.attention(query[:, :, None], keys, values, mask=np.arange(job.slots) <= position)

    tokens = [(np.int64(position), *rest) for position, *rest in tokens]
    return lambda: [step(*token).numpy() for token in tokens]
