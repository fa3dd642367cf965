"""PyTorch, with fused optimizers, attention and LSTM, channels-last, denormals flushed, and batches already cut."""

import functools

import torch
from torch import nn

from benchmarks.jobs import initial_weights

torch.set_flush_denormal(True)


class Positions(nn.Module):
    def __init__(self, length, width):
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(length, width))

    def forward(self, x):
        return x + self.table[: x.shape[1]]


class Block(nn.Module):
    """Written out, since nn.TransformerEncoderLayer spends time on transposes."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.project = heads, nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = [each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in self.project(x).chunk(3, -1)]
        x = x + self.mix(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Outputs(nn.Module):
    def __init__(self, kind, inputs, width, **options):
        super().__init__()
        self.layer = kind(inputs, width, batch_first=True, **options)

    def forward(self, x):
        return self.layer(x)[0]


class Mean(nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.axis = axis

    def forward(self, x):
        return x.mean(self.axis)


class Normalized(nn.Sequential):
    def __init__(self, inputs, outputs, taps, stride):
        super().__init__(nn.Conv2d(inputs, outputs, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(outputs))

    def fold(self):
        self[0] = nn.utils.fuse_conv_bn_eval(self[0], self[1]).to(memory_format=torch.channels_last)
        del self[1]


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            Normalized(inputs, outputs, 3, stride), nn.ReLU(True), Normalized(outputs, outputs, 3, 1)
        )
        self.shortcut = Normalized(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return self.body(x).add_(self.shortcut(x)).relu_()


LAYERS = {
    **{name.lower(): getattr(nn, name) for name in ("ReLU", "Tanh", "Sigmoid", "GELU", "SiLU", "ELU", "Flatten")},
    "dense": nn.Linear,
    "layernorm": nn.LayerNorm,
    "dropout": lambda width: nn.Dropout(0.1),
    "convolution": lambda inputs, outputs, taps, padding: nn.Conv2d(inputs, outputs, taps, padding=padding),
    "pool": lambda: nn.MaxPool2d(2),
    "embedding": nn.Embedding,
    "positions": Positions,
    "block": Block,
    "lstm": functools.partial(Outputs, nn.LSTM),
    "gru": functools.partial(Outputs, nn.GRU),
    "bilstm": functools.partial(Outputs, nn.LSTM, bidirectional=True),
    "encoder": lambda width, heads: nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True),
    "mean": Mean,
    "stem": lambda inputs, outputs: nn.Sequential(
        Normalized(inputs, outputs, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    ),
    "residual": Residual,
    "table": functools.partial(nn.Embedding, sparse=True),
}
OPTIMIZERS = {
    "adam": functools.partial(torch.optim.Adam, fused=True),
    "adamw": functools.partial(torch.optim.AdamW, fused=True),
    "sgd": functools.partial(torch.optim.SGD, fused=True),
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9, fused=True),
    "rmsprop": functools.partial(torch.optim.RMSprop, foreach=True),
}
SPARSE_OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.SparseAdam}


def make_model(job):
    model = nn.Sequential(*[LAYERS[name](*arguments) for name, *arguments in job.layers])
    for name, parameter in model.named_parameters():
        parameter.data = torch.from_numpy(initial_weights(name, tuple(parameter.shape)))
    return model.to(getattr(torch, job.dtype), memory_format=torch.channels_last)


def make_optimizers(job, model):
    if job.layers[0][0] != "table":
        return [OPTIMIZERS[job.optimizer](model.parameters(), lr=1e-3)]
    table, *rest = model.parameters()
    return [SPARSE_OPTIMIZERS[job.optimizer]([table], lr=1e-3), OPTIMIZERS[job.optimizer](rest, lr=1e-3)]


def tensor(array):
    values = torch.from_numpy(array)
    return values.to(memory_format=torch.channels_last) if values.ndim == 4 else values


def cross_entropy(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def eager(job, wrap=lambda forward: forward):
    model = make_model(job)
    optimizers = make_optimizers(job, model)
    loss = nn.functional.mse_loss if job.is_regression else cross_entropy
    forward = wrap(lambda x, y: loss(model(x), y))
    batches = [tuple(map(tensor, batch)) for batch in job.batches()]

    def run():
        for x, y in batches:
            value = forward(x, y)
            value.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return value.item()

    return run


def compiled(job):
    return eager(job, torch.compile)


def predict(job, x, batch=None):
    model, batches = make_model(job).eval(), tensor(x).split(batch or len(x))
    return torch.inference_mode()(lambda: torch.cat([model(each) for each in batches]))


def serve(job):
    """One call for each batch, with BatchNorm folded into the convolutions."""
    model, inputs = make_model(job).eval(), [tensor(x) for x, _ in job.batches()]
    for layer in [each for each in model.modules() if isinstance(each, Normalized)]:
        layer.fold()
    return torch.inference_mode()(lambda: [model(x).numpy() for x in inputs])


def decode(job):
    """Attends over only the filled part of the cache."""
    keys, values = map(torch.from_numpy, job.caches())
    tokens = [(position, *map(torch.from_numpy, rest)) for position, *rest in job.tokens()]

    def step(position, query, key, value):
        keys[:, :, position], values[:, :, position] = key, value
        filled = keys[:, :, : position + 1], values[:, :, : position + 1]
        return nn.functional.scaled_dot_product_attention(query[:, :, None], *filled).numpy()

    return torch.inference_mode()(lambda: [step(*token) for token in tokens])
