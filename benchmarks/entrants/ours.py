"""tinygrad_lite."""

import functools
import importlib
import os

import tinygrad_lite as tl
from benchmarks.jobs import EPOCHS
from tinygrad_lite import losses, nn, optim

if "BENCHMARK_AVX2" in os.environ:
    target = importlib.import_module("tinygrad_lite.compiler.ir.target")
    target.host = functools.partial(target.host()._replace, cpu="haswell", features="+avx2,+fma")


class Positions(nn.Module):
    def __init__(self, length, width):
        self.table = nn.Parameter(nn.init.normal((length, width), 0.02))

    def forward(self, x):
        return x + self.table


class Block(nn.TransformerEncoderLayer):
    def __init__(self, width, heads):
        super().__init__(width, heads, 4 * width, 0.0, "gelu", norm_first=True)

    def forward(self, x):
        return super().forward(x, is_causal=True)


def _outputs_of(kind):
    return lambda *sizes: nn.Sequential(kind(*sizes), lambda result: result[0])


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
    return nn.Sequential(*[LAYERS[name](*arguments) for name, *arguments in job.layers]).astype(job.dtype)


def set_up(job):
    model = make_model(job)
    optimizer = OPTIMIZERS[job.optimizer](model.parameters(), lr=1e-3)
    return model, losses.mse if job.is_regression else losses.cross_entropy, optimizer


def fit(job):
    """A whole call of `fit`: checking the data, tracing, shuffling and gathering batches all count."""
    (model, loss, optimizer), (x, y) = set_up(job), job.data()
    options = {"epochs": EPOCHS, "batch_size": job.batch, "verbose": False, "compile": True}
    return lambda: tl.fit(model, x, y, loss=loss, optimizer=optimizer, **options)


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
            step(x, y)

    return run


def jit(job):
    return eager(job, tl.jit)


def predict(job, x):
    """A whole call of `predict`, with its check of the data and its trace."""
    return functools.partial(tl.predict, make_model(job), x)


def call(job, x):
    return functools.partial(tl.jit(make_model(job)), x)
