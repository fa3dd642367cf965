"""Random small models, for comparing compiled training and prediction with eager ones."""

import numpy as np

import tinygrad_lite as tl
from tests.compiler.operations import pick
from tests.compiler.stress import on_threads
from tinygrad_lite import losses, nn, optim

WIDTHS = [2, 3, 4, 6, 8, 12, 17, 20]
BATCH_SIZES = [3, 4, 6, 7, 8, 12, 16, 32]
CLASSES = 4
# With a smaller one, a norm over two close features magnifies a change in the last bit ten million times.
EPSILON = 1e-3
# With a small epsilon, these would magnify the rounding of a gradient that should be zero, as a bias's before a norm.
OPTIMIZERS = [
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (optim.MomentumSGD, {}),
    (optim.Adam, {"eps": 1e-3}),
    (optim.AdamW, {"eps": 1e-3, "amsgrad": True}),
    (optim.RMSprop, {"eps": 1e-2, "momentum": 0.5}),
    (optim.AdaGrad, {"eps": 1e-3}),
]


class Residual(nn.Module):
    def __init__(self, layer):
        self.layer = layer

    def forward(self, x):
        return x + self.layer(x)


class Outputs(nn.Module):
    """A recurrent layer without its final state."""

    def __init__(self, layer):
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


class Tied(nn.Module):
    """Scores each token with the table that embeds it."""

    def __init__(self, embedding, layers):
        self.embedding, self.layers = embedding, nn.Sequential(*layers)

    def forward(self, tokens):
        scores = self.layers(self.embedding(tokens)) @ self.embedding.weight.T
        return scores / 10  # Larger ones can make training diverge.


def _flag(rng):
    return bool(rng.integers(2))


def _dense(rng, width):
    return nn.Dense(width, pick(rng, WIDTHS), pick(rng, [None, "relu", "tanh", "gelu"]), bias=_flag(rng))


def _row_layer(rng, shape):
    width = shape[-1]
    square = nn.Dense(width, width, "tanh")
    norms = [nn.LayerNorm(width, EPSILON), nn.RMSNorm(width, EPSILON), nn.BatchNorm(shape[0])]
    twice = nn.Sequential(square, square)
    return pick(rng, [_dense(rng, width), _dense(rng, width), Residual(square), twice, nn.Dropout(0.25), *norms])


def _sequence_layer(rng, shape):
    length, width = shape
    heads = pick(rng, [count for count in (1, 2, 4) if width % count == 0])
    recurrent = pick(rng, [nn.LSTM, nn.GRU, nn.RNN])(width, pick(rng, WIDTHS), bidirectional=rng.random() < 0.25)
    attention = nn.TransformerEncoderLayer(
        width, heads, 8, pick(rng, [0.0, 0.25]), "gelu", EPSILON, norm_first=_flag(rng)
    )
    convolution = nn.Conv1d(length, pick(rng, [2, 4, 5]), 3, padding=1)
    return pick(rng, [Outputs(recurrent), attention, convolution, _row_layer(rng, shape), _dense(rng, width)])


def _image_layer(rng, shape):
    channels, outputs = shape[0], pick(rng, [1, 2, 4, 5])
    options = {"stride": pick(rng, [1, 1, 2]), "padding": pick(rng, [1, 2]), "bias": _flag(rng)}
    pool = pick(rng, [nn.MaxPool2d, nn.AvgPool2d])(2, pick(rng, [1, 2]), padding=int(min(shape[1:]) < 2))
    return pick(
        rng,
        [
            nn.Conv2d(channels, outputs, pick(rng, [1, 2, 3]), **options),
            nn.Sequential(nn.Conv2d(channels, outputs, 3, **options), tl.relu),
            Residual(nn.Conv2d(channels, channels, 3, padding=1, groups=channels)),
            nn.ConvTranspose2d(channels, outputs, 2),
            nn.BatchNorm(channels),
            nn.Dropout(0.25),
            pool,
        ],
    )


def _layers(rng, shape, outputs):
    """Layers that take rows of some shape to as many outputs."""
    layers = []
    for _ in range(rng.integers(1, 4)):
        layers.append([_row_layer, _sequence_layer, _image_layer][len(shape) - 1](rng, shape))
        shape = layers[-1].eval()(tl.Tensor(np.zeros((2, *shape), np.float32))).shape[1:]
    return [*layers, nn.Flatten(), nn.Dense(int(np.prod(shape)), outputs)]


def random_model(rng, rows):
    """A model in float64, and rows of input for it."""
    length, width = pick(rng, [2, 3, 4, 8]), pick(rng, WIDTHS)
    if rng.random() < 0.3:
        embedding, x = nn.Embedding(CLASSES, width), rng.integers(CLASSES, size=(rows, length))
        tied = Tied(embedding, _layers(rng, (length, width), width))
        model = pick(rng, [tied, nn.Sequential(embedding, *_layers(rng, (length, width), CLASSES))])
    else:
        shape = pick(rng, [(width,), (length, width), (pick(rng, [1, 2, 3]), length + 2, pick(rng, [4, 5, 8]))])
        model, x = nn.Sequential(*_layers(rng, shape, CLASSES)), rng.normal(size=(rows, *shape))
    return model.astype(np.float64), x


def trained(seed, compile):
    """The losses, state and predictions of a random model after some training."""
    rng = np.random.default_rng(seed)
    tl.seed(seed)
    batch_size = pick(rng, BATCH_SIZES)
    model, x = random_model(rng, 3 * batch_size + pick(rng, [0, 0, 0, 2]))
    labels, targets = rng.integers(CLASSES, size=len(x)), rng.normal(size=(len(x), CLASSES))
    loss, y = pick(rng, [(losses.cross_entropy, labels), (losses.mse, targets)])
    kind, options = pick(rng, OPTIMIZERS)
    limits = {"weight_decay": pick(rng, [0.0, 0.1]), "clip_norm": pick(rng, [None, None, 0.5])}
    optimizer = kind(model.parameters(), 0.003, **options, **limits)
    schedule = {"epochs": 2, "batch_size": batch_size, "shuffle": _flag(rng)}
    history = tl.fit(model, x, y, loss=loss, optimizer=optimizer, verbose=False, compile=compile, **schedule)
    predictions = tl.predict(model, x, batch_size=batch_size) if compile else model.eval()(tl.Tensor(x)).numpy()
    return [np.array(history["loss"]), predictions, *model.state_dict().values()]


def fitted(make, x, y, batch_size, compile):
    """The state of a new model in float64 after two epochs."""
    tl.seed(0)
    model = make().astype(np.float64)
    options = {"batch_size": batch_size, "epochs": 2, "verbose": False, "compile": compile}
    tl.fit(model, x, y, loss=losses.cross_entropy, optimizer=optim.MomentumSGD(model.parameters()), **options)
    return np.concatenate(list(model.state_dict().values()), axis=None)


def check_model(seed):
    with on_threads(1):
        alone = trained(seed, compile=True)
    with on_threads(3):
        shared = trained(seed, compile=True)
    for eager, one, several in zip(trained(seed, compile=False), alone, shared, strict=True):
        np.testing.assert_allclose(one, eager, rtol=1e-9, atol=1e-9, equal_nan=False)
        np.testing.assert_array_equal(several, one)
