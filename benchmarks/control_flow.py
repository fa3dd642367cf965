"""Microseconds a call of compiled loops, branches and updates, and seconds for the first call, beside JAX."""

import importlib
import types

import numpy as np

from benchmarks.harness import cold, median_seconds, print_header, print_row, ratio, timed, warm

RNG = np.random.default_rng(0)
SQUARE = RNG.normal(size=(100, 100))
WEIGHT = RNG.standard_normal((64, 64), np.float32) / 8
SEQUENCES = RNG.standard_normal((20, 30, 8, 64), np.float32)
CACHE = 16, 4, 4096, 32
CONTROL_FLOW = "cond", "while_loop", "scan"


def collatz(lib):
    def step(state):
        return lib.cond(state[0] % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, state[0]), state[1] + 1

    return lib.jit(lambda n: lib.while_loop(lambda state: state[0] != 1, step, (n, 0))[1], np.array(63_728_127))


def conjugate_gradients(lib):
    def solve(matrix, b):
        def step(state):
            x, residual, direction, square = state
            image = matrix @ direction
            length = square / (direction @ image)
            residual = residual - length * image
            following = residual @ residual
            return x + length * direction, residual, residual + following / square * direction, following

        return lib.while_loop(lambda state: state[3] > 1e-20, step, (0 * b, b, b, b @ b))[0]

    return lib.jit(solve, SQUARE @ SQUARE.T + np.eye(100), SQUARE[0])


def nested_scans(lib):
    def total(weight, sequences):
        def read(h, sequence):
            return lib.scan(lambda h, x: (lib.np.tanh(h @ weight + x), None), h, sequence)

        return lib.scan(read, sequences[0, 0], sequences)[0].sum()

    return lib.jit(lib.grad(total), WEIGHT, SEQUENCES)


def filling(lib):
    def step(state):
        n, table = state
        return n + 1, lib.cond(n % 3 == 0, lambda table: table.at[n].set(table[n - 1] + 1), lambda table: table, table)

    return lib.jit(lambda x: lib.while_loop(lambda s: s[0] < len(x), step, (0, x))[1].sum(), np.zeros((4096, 32)))


def resampling(lib):
    def resample(weights):
        def step(x, _):
            return lib.np.sort(x[lib.np.searchsorted(lib.np.cumsum(weights * x / x.sum()), 0.04 * x)] + 0.001), None

        return lib.scan(step, weights, None, length=200)[0]

    return lib.jit(resample, np.full(16, 1 / 16))


def cache_write(lib):
    key = np.ones(CACHE[:2] + CACHE[3:], np.float32)
    return lib.update(lambda cache, n, key: cache.at[:, :, n].set(key), np.zeros(CACHE, np.float32), np.array(7), key)


PROGRAMS = {
    "Collatz, 949 scalar branches": collatz,
    "Conjugate gradients, 100 unknowns": conjugate_gradients,
    "Gradient of 20 × 30 nested steps": nested_scans,
    "4,096 conditional row updates": filling,
    "200 steps of cumsum, search and sort": resampling,
    "One slot of a 34 MB cache": cache_write,
}


def ours():
    tl = importlib.import_module("tinygrad_lite")

    def jit(function, *arguments):
        compiled = tl.jit(function)
        return lambda: compiled(*arguments)

    def update(function, state, *arguments):
        state = tl.Tensor(state)
        return jit(lambda *rest: state.assign(function(state, *rest)).ndim, *arguments)

    return {"np": np, "jit": jit, "update": update} | {name: getattr(tl, name) for name in ("grad", *CONTROL_FLOW)}


def theirs():
    jax = importlib.import_module("jax")
    jax.config.update("jax_enable_x64", True)

    def jit(function, *arguments):
        compiled, arguments = jax.jit(function), jax.device_put(arguments)
        return lambda: compiled(*arguments).block_until_ready()

    def update(function, *arguments):
        compiled, arguments = jax.jit(function, donate_argnums=0), jax.device_put(list(arguments))

        def run():
            arguments[0] = compiled(*arguments).block_until_ready()

        return run

    loops = {name: getattr(jax.lax, name) for name in CONTROL_FLOW}
    return {"np": jax.numpy, "grad": jax.grad, "jit": jit, "update": update} | loops


def times(library):
    lib, found = types.SimpleNamespace(**library()), []
    lib.jit(lambda x: x + 1, np.ones(1))()  # This loads the compiler.
    for program in PROGRAMS.values():
        run = program(lib)
        found.append((timed(run)[0], 1e6 * median_seconds(run, budget=0.5)))
    return found


def main():
    columns = [cache("benchmarks.control_flow:times", library) for cache in (cold, warm) for library in (ours, theirs)]
    print_header("Program", "Ours", "JAX", "Ratio", "Our first call, cold cache", "JAX's", "Ours, warm cache", "JAX's")
    for name, *cells in zip(PROGRAMS, *columns, strict=True):
        first_calls, (own, their, *_) = zip(*cells, strict=True)
        print_row(name, own, their, ratio(their, own), *first_calls)


if __name__ == "__main__":
    main()
