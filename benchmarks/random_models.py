"""Models drawn at random, timed through `fit`, a `tl.jit` step and `predict`, as ratios to the fastest rival.

A second table draws work that varies or touches little: lengths, large tables, decoding and short calls.
"""

import argparse
import itertools
import math
import random
import statistics

from benchmarks import inference, training
from benchmarks.cliffs import decoding, lengths, short_calls, sparse
from benchmarks.cliffs.rows import HEADER
from benchmarks.harness import isolated, print_header, print_row, ratio
from benchmarks.jobs import (
    EPOCHS,
    Job,
    bidirectional,
    convolutional,
    encoder,
    lookup,
    perceptron,
    recurrent,
    resnet,
    transformer,
)


def _size(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _perceptron(rng, activation):
    sizes = [_size(rng, 4, 800), *[_size(rng, 8, 512)] * rng.choice([1, 2, 2, 3, 4, 8]), rng.choice([1, 2, 10, 26])]
    extras = [extra for extra in ("layernorm", "dropout") if rng.random() < 0.25]
    name = f"{'-'.join(map(str, sizes))}, {', '.join([activation, *extras])}"
    return name, perceptron(sizes, activation, extras), sizes[:1], rng.choice([1, 8, 32, 50, 128, 256, 1000, 4096])


def _convolutional(rng, activation):
    shape, taps = (rng.choice([1, 3]), *[rng.choice([16, 20, 28, 32])] * 2), rng.choice([3, 3, 5])
    channels = sorted(_size(rng, 4, 48) for _ in range(rng.choice([1, 2, 2, 3])))
    layers = convolutional(shape, channels, taps, taps // 2, (_size(rng, 16, 128), 10), activation)
    name = f"{'×'.join(map(str, shape))}, {taps}×{taps} convolutions of {channels}, {activation}"
    return name, layers, shape, rng.choice([8, 32, 50, 64, 128])


def _recurrent(rng, activation):
    kind, width, depth, length = rng.choice(["lstm", "gru"]), _size(rng, 16, 200), rng.choice([1, 2]), _size(rng, 8, 99)
    layers = recurrent(kind, _size(rng, 20, 200), width, depth)
    return f"{depth} × {kind} of {width}, {length} steps", layers, (length,), rng.choice([1, 8, 20, 32, 64])


def _transformer(rng, activation):
    heads, depth, length = rng.choice([1, 2, 4]), rng.choice([1, 2, 3]), _size(rng, 8, 128)
    width = heads * rng.choice([8, 16, 24, 32])
    layers = transformer(_size(rng, 20, 200), length, width, heads, depth)
    return f"{depth} × block of {width}, {heads} heads, {length} steps", layers, (length,), rng.choice([4, 8, 16, 32])


def _bidirectional(rng, activation):
    width, length = _size(rng, 16, 128), _size(rng, 16, 99)
    return (
        f"BiLSTM of {width}, {length} steps",
        bidirectional(_size(rng, 20, 200), width),
        (length,),
        rng.choice([1, 8, 32]),
    )


def draw(rng, kinds=(_perceptron, _perceptron, _perceptron, _convolutional, _recurrent, _transformer)):
    """A description and a job."""
    kind = rng.choice(kinds)
    name, layers, shape, batch = kind(rng, rng.choice(["relu", "relu", "tanh", "sigmoid", "gelu", "silu", "elu"]))
    optimizer = rng.choice(["adam", "adamw", "sgd", "momentum", "rmsprop"])
    dtype = "float64" if kind is _perceptron and rng.random() < 0.15 else "float32"
    return f"{name}; batch {batch}, {optimizer}, {dtype}", Job(layers, tuple(shape), batch, 5, optimizer, dtype)


def _lengths(rng, longest):
    return [rng.randint(max(2, longest // 8), longest) for _ in range(_size(rng, 20, 100))]


def _varying_training(rng):
    name, job = draw(rng, (_recurrent, _bidirectional, _transformer))
    job = job.varying(_lengths(rng, job.shape[0]))
    return f"{name}; {job.steps} batches of {len(set(job.lengths))} lengths", lengths.train(job)


def _varying_serving(rng):
    heads, depth, batch = rng.choice([2, 4, 8]), rng.choice([1, 2, 4]), rng.choice([1, 1, 4, 16])
    width, longest = heads * rng.choice([16, 32]), _size(rng, 32, 128)
    job = Job(encoder(5000, longest, width, heads, depth), (), batch, 0).varying(_lengths(rng, longest))
    return f"{depth} × encoder of {width}; batch {batch}, {len(set(job.lengths))} lengths", lengths.serve(job)


def _large_table(rng):
    rows, width, fields = _size(rng, 50_000, 2_000_000), rng.choice([8, 16, 32, 50, 64]), rng.choice([1, 2, 8, 20])
    hidden, batch, optimizer = rng.choice([(), (32,), (128, 32)]), _size(rng, 32, 2048), rng.choice(["sgd", "adam"])
    name = f"{fields} of {rows:,} × {width}, hidden {list(hidden)}; batch {batch}, {optimizer}"
    return name, sparse.train(Job(lookup(rows, width, fields, hidden), (fields,), batch, 100, optimizer))


def _decoding(rng):
    batch, heads, slots = _size(rng, 1, 16), _size(rng, 2, 12), _size(rng, 64, 4096)
    job = decoding.Decoding(batch, heads, slots, rng.choice([16, 32, 64, 128]), _size(rng, decoding.STEPS, slots))
    return "Decoding", decoding.decode(job)


def _resnet(rng, activation):
    width, side = _size(rng, 16, 64), _size(rng, 32, 160)
    channels = [width * 2**stage for stage in range(rng.choice([2, 3, 4]))]
    return f"3×{side}×{side}, ResNet of {channels}", resnet(channels, 10), (3, side, side), rng.choice([1, 1, 2, 4])


def _repeated_predict(rng):
    name, job = draw(rng, (_resnet, _resnet, _convolutional, _transformer))
    return name, short_calls.repeated_predict(job._replace(steps=50))


def _further_fit(rng):
    name, job = draw(rng)
    return name, short_calls.further_fit(job._replace(steps=_size(rng, 5, 100)))


CLIFFS = _varying_training, _varying_serving, _large_table, _decoding, _repeated_predict, _further_fit


def sized(job):
    """The job with enough steps for a `fit` of about half a second, within 100 MB of data."""
    steps = 5e4 / isolated("benchmarks.training:microseconds", "tl.jit", job)
    return job._replace(steps=max(5, int(min(steps, 2.5e7 / (job.batch * math.prod(job.shape))))))


def compare_models(rng, count, skipped):
    rows = []
    print_header("Model", "fit, µs", "fit", "tl.jit", "predict")
    for _ in range(count):
        name, job = draw(rng)
        job = sized(job)
        times, ratios = training.race(job, [*skipped, "eager"])
        ours, theirs = inference.race(job, min(100_000, max(1000, EPOCHS * job.steps * job.batch)))
        rows.append([ratios["fit"], ratios["tl.jit"], min(theirs) / ours])
        print_row(name, times["fit"], *[ratio(each, 1) for each in rows[-1]])
    for name, summary in (("Geometric mean", statistics.geometric_mean), ("Worst", min)):
        print_row(f"**{name}**", None, *[ratio(summary(column), 1) for column in zip(*rows, strict=True)])


def compare_cliffs(rng, count):
    print_header("Model", *HEADER)
    for kind in itertools.islice(itertools.cycle(CLIFFS), count):
        name, rows = kind(rng)
        for row in rows:
            print_row(name, *row.cells())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=12, help="models in the first table")
    parser.add_argument("--cliffs", type=int, default=len(CLIFFS), help="jobs in the second, of each kind in turn")
    training.add_skip(parser)
    arguments = parser.parse_args()
    if arguments.count:
        compare_models(random.Random(arguments.seed), arguments.count, arguments.skip)
        print()
    if arguments.cliffs:
        compare_cliffs(random.Random(arguments.seed), arguments.cliffs)


if __name__ == "__main__":
    main()
