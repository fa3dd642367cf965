"""Microseconds for each family of ops, eagerly, forward and backward, beside PyTorch and autograd."""

import argparse
import importlib
import statistics

import numpy as np

from benchmarks.harness import in_turns, median_seconds, print_header, print_row, ratio

SHAPES = {"small": (2, 4), "large": (500, 400)}
ROWS = [1, 0, 1, 1]
ROUNDS = 3


def _pick_each(xp, a, b):
    return sum(a[row % 2, row % 4] for row in range(100))


# Each is written once for all three libraries: `xp` is the module, and `b` needs no gradient.
FAMILIES = {
    "add": lambda xp, a, b: a + b,
    "multiply": lambda xp, a, b: a * b,
    "divide": lambda xp, a, b: b / a,
    "power": lambda xp, a, b: a**2.5,
    "exp": lambda xp, a, b: xp.exp(a),
    "log": lambda xp, a, b: xp.log(a),
    "tanh": lambda xp, a, b: xp.tanh(a),
    "sin": lambda xp, a, b: xp.sin(a),
    "maximum": lambda xp, a, b: xp.maximum(a, b),
    "where": lambda xp, a, b: xp.where(b > 1, a, b),
    "sum": lambda xp, a, b: xp.sum(a, 0),
    "mean": lambda xp, a, b: xp.mean(a, 1),
    "max": lambda xp, a, b: xp.amax(a, 1),
    "prod": lambda xp, a, b: xp.prod(a, 1),
    "std": lambda xp, a, b: xp.std(a, 1),
    "cumsum": lambda xp, a, b: xp.cumsum(a, 1),
    "reshape": lambda xp, a, b: a.reshape(-1),
    "concatenate": lambda xp, a, b: xp.concatenate([a, b], 1),
    "roll": lambda xp, a, b: xp.roll(a, 1, 1),
    "slice": lambda xp, a, b: a[1:, ::2],
    "gather": lambda xp, a, b: a[ROWS],
    "100 picks": _pick_each,
    "matmul": lambda xp, a, b: a @ b.T,
    "einsum": lambda xp, a, b: xp.einsum("ij,kj->ik", a, b),
    "norm": lambda xp, a, b: xp.linalg.norm(a),
    "solve": lambda xp, a, b: xp.linalg.solve(a[:, :2].T @ a[:, :2], b[:2]),
    "eigh": lambda xp, a, b: xp.linalg.eigh(a.T @ a)[0],
}


def _with_tensors(xp, tensor, operation, a, b):
    a, b = tensor(a, requires_grad=True), tensor(b)
    upstream = xp.ones_like(operation(xp, a, b).detach())

    def run():
        a.grad = None
        operation(xp, a, b).backward(upstream)

    return run


def ours(*case):
    tl = importlib.import_module("tinygrad_lite")
    return _with_tensors(tl, tl.Tensor, *case)


def pytorch(*case):
    torch = importlib.import_module("torch")
    return _with_tensors(torch, torch.tensor, *case)


def autograd(operation, a, b):
    xp = importlib.import_module("autograd.numpy")
    upstream = np.ones_like(operation(np, a, b))
    differentiate = importlib.import_module("autograd").make_vjp(lambda a: operation(xp, a, b))
    return lambda: differentiate(a)[0](upstream)


def microseconds(library, families):
    rng, times = np.random.default_rng(0), {}
    for family in families:
        for size, shape in SHAPES.items():
            run = library(FAMILIES[family], *rng.uniform(0.5, 1.5, (2, *shape)).astype(np.float32))
            times[family, size] = median_seconds(run, budget=0.15) * 1e6
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    families = parser.parse_args().families
    rounds = in_turns("benchmarks.operations:microseconds", (ours, pytorch, autograd), families, ROUNDS)
    times = [{key: statistics.median(lap[key] for lap in laps) for key in laps[0]} for laps in rounds.values()]
    print_header("Op", *[name for size in SHAPES for name in (f"Ours, {size}", "PyTorch", "autograd", "Ratio")])
    for family in families:
        rows = [[library[family, size] for library in times] for size in SHAPES]
        print_row(family, *[cell for row in rows for cell in (*row, ratio(min(row[1:]), row[0]))])


if __name__ == "__main__":
    main()
