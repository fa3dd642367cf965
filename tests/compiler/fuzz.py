"""Compares compiled with eager code on random programs: `python -m tests.compiler.fuzz 20000 --seed 0`.

A seed decides the program, its inputs and the compiler's settings. Those of the programs that fail are printed.
"""

import argparse
import faulthandler
import sys
import traceback
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import tinygrad_lite as tl
from tests.compiler import stress, varying
from tests.compiler.operations import WHOLE, pick, random_array
from tests.compiler.programs import MOST_TRIPS, Context, Generator, IllConditioned, is_exact, run
from tinygrad_lite import nn
from tinygrad_lite.autograd.singularities import SingularityError
from tinygrad_lite.compiler import pipeline
from tinygrad_lite.compiler.ir.verifier import verify

EXTENTS = [0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 17, 33, 70]
# As a fraction of the largest value in an array.
TOLERANCES = {np.dtype(np.float32): 2e-5, np.dtype(np.float64): 1e-11}
# These round differently in the two modes, so they come last.
ENDINGS = [tl.relu, tl.sigmoid, tl.gelu, np.tanh, lambda x: tl.softmax(x, x.ndim - 1 if x.ndim else None)]


class Outcome(NamedTuple):
    """What can be seen after a call, as lists of arrays. A refused call has only its state and a random number."""

    exact: list
    ending: list
    gradients: list


class Program:
    """A random function with state, the arguments of three calls, and the `expected` outcomes of eager code."""

    def __init__(self, rng, extents):
        self.floats = pick(rng, [[np.float32], [np.float64], [np.float32, np.float64]])
        self.derivative = pick(rng, [None, None, None, "backward", "backward", "first", "first", "second"])
        shape = tuple(pick(rng, extents) for _ in range(rng.integers(4)))
        dtypes = [pick(rng, self.floats), *[pick(rng, [*self.floats * 6, *WHOLE]) for _ in range(2)]]
        types = [(shape[rng.integers(2) * number :], dtype) for number, dtype in enumerate(dtypes)]
        self.calls = self._draw_calls(rng, types, special=not self.derivative and rng.random() < 0.4)
        self.start = [random_array(rng, (pick(rng, [3, 64]), *shape[1:]), dtypes[0]), random_array(rng, *types[1])]
        self.state = [tl.Tensor(array) for array in self.start]
        self.parameters = [nn.Parameter(np.zeros(*each)) for each in types if each[1] in self.floats]
        arrays, *integers = self.calls[0]
        generator, context = Generator(rng, extents, self.floats), Context(self.state, *map(tl.Tensor, integers), True)
        self.block, values = generator.block(list(map(tl.Tensor, arrays)), context, rng.integers(2, 14))
        self.kept = sorted({len(values) - 1, *generator.places(values, 2)})
        self.ending = pick(rng, ENDINGS)
        self.expected = self.outcomes(partial(self.function, is_checked=True), undoes_refusals=True)
        self._check_gradients()

    @staticmethod
    def _draw_calls(rng, types, special):
        calls = []
        for index, trips, risky in (0, 2, 0), (1, pick(rng, [0, 5]), pick(rng, [0, 1000])), (2, MOST_TRIPS, 0):
            arrays = [random_array(rng, shape, dtype, special) for shape, dtype in types]
            arrays[2] = arrays[0] if types[2] == types[0] and index == 2 else arrays[2]
            calls.append((arrays, *map(np.array, (index, trips, risky))))
        return calls

    def function(self, arrays, *integers, is_checked=False, scale=1.0):
        """The outputs, the ending, and any gradients. They are computed `scale` times as large, and scaled back."""
        context = Context(self.state, *map(tl.Tensor, integers), is_checked)

        def loss(floats):
            rest = iter(floats)
            values = run(
                self.block, [next(rest) if each.dtype.kind == "f" else tl.Tensor(each) for each in arrays], context
            )
            outputs = [values[place] for place in self.kept]
            terms = [each * each if self.derivative == "second" else each for each in outputs]
            return sum([each.sum() for each in terms if each.dtype.kind == "f"], tl.Tensor(0.0)) * scale, outputs

        def slope(floats):
            gradients, outputs = tl.grad(loss, has_aux=True)(floats)
            return sum((gradient * each).sum() for gradient, each in zip(gradients, floats, strict=True)), outputs

        floats, gradients = [tl.Tensor(each) for each in arrays if each.dtype.kind == "f"], []
        if self.derivative in ("first", "second"):
            gradients, outputs = tl.grad(loss if self.derivative == "first" else slope, has_aux=True)(floats)
        elif self.derivative == "backward":
            total, outputs = loss([each + offset for each, offset in zip(floats, self.parameters, strict=True)])
            (total + self.parameters[0].sum() * scale).backward()
        else:
            outputs = loss(floats)[1]
        return outputs, [self.ending(outputs[-1] * 1.0)], gradients

    def outcomes(self, function, undoes_refusals=False):
        """Those of the calls in turn. Eager code does not undo a refused call itself."""
        found, before = [], self.start
        self._set_state(before)
        for number, call in enumerate(self.calls):
            tl.seed(number)
            for parameter in self.parameters:
                parameter.grad = None
            try:
                outputs, ending, gradients = function(*call)
            except IndexError:
                if not call[-1]:
                    raise
                outputs, ending, gradients = [], [], []
                if undoes_refusals:
                    self._set_state(before)
                    tl.seed(number)
            before = _arrays(self.state)
            exact = _arrays([*outputs, *self.state, tl.random.random()])
            found.append(Outcome(exact, _arrays(ending), _arrays([*gradients, *[p.grad for p in self.parameters]])))
        return found

    def _set_state(self, arrays):
        for tensor, array in zip(self.state, arrays, strict=True):
            tensor.assign(array)

    def _check_gradients(self):
        """Gradients may round. Eager code must then agree with itself at another scale, well within the tolerance."""
        gradients = [each for outcome in self.expected for each in outcome.gradients if each is not None]
        if not all(np.isfinite(each).all() for each in gradients):
            raise IllConditioned
        if not all(map(is_exact, gradients)):
            scaled = self.outcomes(partial(self.function, scale=0.7), undoes_refusals=True)
            others = [each for outcome in scaled for each in outcome.gradients if each is not None]
            for one, other in zip(gradients, others, strict=True):
                if not np.allclose(other / 0.7, one, rtol=0, atol=_allowed_error(one, self.floats[0]) / 10):
                    raise IllConditioned


def _arrays(tensors):
    return [
        None if each is None else np.array(each.detach() if isinstance(each, tl.Tensor) else each) for each in tensors
    ]


def _allowed_error(expected, dtype):
    return TOLERANCES[np.dtype(dtype)] * abs(expected[np.isfinite(expected)]).max(initial=1)


def _assert_close(found, expected, dtype=None):
    """Equal or, if a `dtype` is given, within its tolerance."""
    for one, other in zip(found, expected, strict=True):
        assert (one is None) == (other is None)
        if one is not None and dtype is not None:
            np.testing.assert_allclose(one, other, rtol=0, atol=_allowed_error(other, dtype), strict=True)
        elif one is not None:
            np.testing.assert_array_equal(one, other, strict=True)


def draw(rng, monkeypatch):
    """A program. The compiler is set to treat most as large, for any number of cores, and to fence in their memory."""
    extents, cores = EXTENTS, int(rng.integers(1, 17))
    if rng.random() < 0.7:
        stress.treat_as_large(monkeypatch, cores)
        extents = pick(rng, [EXTENTS, [1, 2, 4, 6, 8, 12, 16], [1, 2, cores, cores, 2 * cores]])
    if rng.random() < 0.5 and sys.platform != "win32":
        stress.fence(monkeypatch, at_end=bool(rng.integers(2)))
    if rng.random() < 0.3:
        stress.tune(monkeypatch, most_first_tape_rows=2, fewest_tape_rows=2)
    if rng.random() < 0.5:
        stress.tune(monkeypatch, largest_saved_fraction=4, sparse_fraction=0.9)
    while True:
        try:
            return Program(rng, extents)
        except IllConditioned, SingularityError:  # Eager code refuses a second derivative at a kink.
            continue


@np.errstate(all="ignore")
def check_program(seed):
    """Compiled code must equal eager code, and give the same bits on any number of threads."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        program = draw(np.random.default_rng(seed), monkeypatch)
        compiled = tl.jit(program.function)
        with stress.on_threads(1):
            alone = program.outcomes(compiled)
        with stress.on_threads(3):
            shared = program.outcomes(compiled)
    for eager, one, several in zip(program.expected, alone, shared, strict=True):
        _assert_close(one.exact, eager.exact)
        _assert_close(one.ending, eager.ending, eager.ending[0].dtype if eager.ending else None)
        _assert_close(one.gradients, eager.gradients, program.floats[0])  # The narrowest that they have passed through.
        for these, those in zip(several, one, strict=True):
            _assert_close(these, those)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    parser.add_argument("--varying", action="store_true", help="call each program with many shapes")
    arguments, failed = parser.parse_args(), []
    faulthandler.enable()
    pipeline.observers.append(verify)
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # Touching a fence ends the process.
        try:
            (varying.check_program if arguments.varying else check_program)(seed)
        except Exception:
            failed.append(seed)
            print(f"Seed {seed} fails.", traceback.format_exc(limit=-3), sep="\n", flush=True)
    print(f"{len(failed)} of {arguments.count} programs fail: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
