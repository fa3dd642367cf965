"""`fuzz_gradients`: Hypothesis searches shapes and values for a wrong gradient."""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.errors import import_extra
from tinygrad_lite.nn.module import Module
from tinygrad_lite.testing.checking import NothingToCheck, count_confirmed
from tinygrad_lite.testing.comparison import Array
from tinygrad_lite.testing.sandbox import sandboxed

type Interval = tuple[float, float]
type Axes = list[str]

DEFAULT_DOMAIN = (-3.0, 3.0)
LONGEST_AXIS = 4
_SHAPE = r"\((?:\w+(?:,\w+)*,?)?\)"


def fuzz_gradients(
    f: Callable[..., Any],
    signature: str | None = None,
    domain: Interval | Sequence[Interval] | None = None,
    order: int = 1,
) -> None:
    """Run `gradcheck` on inputs that Hypothesis draws, and raise with the smallest that fails.

    `signature` gives the shapes, as in "(n,k),(k,3)": a name stands for the same drawn extent wherever it appears.
    Without it, each required argument of `f` gets a shape that broadcasts with the others. `domain` is `(low, high)`,
    or one such pair for each input; the default is (-3, 3). Inputs that `f` refuses with a ValueError or an IndexError
    are skipped, but it is a failure if nothing could be checked. The active Hypothesis profile sets the effort.

    >>> fuzz_gradients(lambda a, b: np.log(a @ b), "(n,k),(k,m)", domain=(0.5, 2))
    """
    hypothesis = import_extra("hypothesis", "testing")
    shapes = None if signature is None else _parse(signature)
    intervals = _intervals(domain, _count_inputs(f) if shapes is None else len(shapes))
    confirmed, reason = 0, "every point was at a kink"

    def check(inputs: tuple[Array, ...]) -> None:
        nonlocal confirmed, reason
        try:
            _require_accepted(f, inputs)
            confirmed += count_confirmed(f, inputs, order)
        except NothingToCheck as error:
            reason = str(error).removeprefix("Nothing could be checked: ").rstrip(".")
        except AssertionError as error:
            listing = "".join(f"\n  input {n}, of shape {x.shape}: {x.tolist()}" for n, x in enumerate(inputs))
            raise AssertionError(f"{error}\nThe smallest failing case:{listing}") from None

    _settings(hypothesis)(hypothesis.given(_inputs(shapes, intervals))(check))()
    if not confirmed:
        raise NothingToCheck(f"Nothing could be checked: {reason}. Pass a signature and a domain that suit it.")


def _settings(hypothesis: ModuleType) -> Any:
    """The active Hypothesis profile, without deadlines, health checks and the explain phase."""
    phases = [phase for phase in hypothesis.settings().phases if phase is not hypothesis.Phase.explain]
    # A database would file the examples of every function under one key, and replay them unshrunk for the others.
    return hypothesis.settings(
        database=None,
        deadline=None,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


def _require_accepted(f: Callable[..., Any], inputs: Sequence[Array]) -> None:
    """Try the forward pass alone, since an error in the backward pass is a fault and not a refusal."""
    try:
        with sandboxed():
            f(*map(Tensor, inputs))
    except (ValueError, IndexError) as error:
        raise NothingToCheck(f"the function raised {type(error).__name__}: {error}") from error


def _inputs(shapes: list[Axes] | None, intervals: list[Interval]) -> Any:
    """The strategy for a tuple of arrays."""
    strategies = import_extra("hypothesis.strategies", "testing")
    arrays = import_extra("hypothesis.extra.numpy", "testing")
    if shapes is None:
        broadcastable = arrays.mutually_broadcastable_shapes(
            num_shapes=len(intervals), max_dims=3, max_side=LONGEST_AXIS
        )
        drawn = broadcastable.map(lambda result: result.input_shapes)
    else:
        names = [axis for axes in shapes for axis in axes if not axis.isdigit()]
        extents = strategies.fixed_dictionaries(dict.fromkeys(names, strategies.integers(1, LONGEST_AXIS)))
        drawn = extents.map(lambda known: [tuple(int(known.get(axis, axis)) for axis in axes) for axes in shapes])
    elements = [_numbers(strategies, *interval) for interval in intervals]

    def filled(chosen: Sequence[tuple[int, ...]]) -> Any:
        pairs = zip(chosen, elements, strict=True)
        return strategies.tuples(*[arrays.arrays(np.float64, shape, elements=each) for shape, each in pairs])

    return drawn.flatmap(filled)


def _numbers(strategies: ModuleType, low: float, high: float) -> Any:
    """Floats on a fine grid, which keeps zeros and ties but not 1e-300, where right derivatives overflow."""
    spacing = 2.0 ** (math.frexp(min(high - low, 1))[1] - 13)
    floats = strategies.floats(low, high, allow_nan=False, allow_infinity=False)
    return floats.map(lambda value: min(max(value - math.remainder(value, spacing), low), high))


def _parse(signature: str) -> list[Axes]:
    inputs = "".join(signature.split()).partition("->")[0]
    if not re.fullmatch(f"{_SHAPE}(?:,{_SHAPE})*", inputs):
        raise ValueError(f'A signature has a shape for each input, as in "(n,k),(k,3),()", not {signature!r}.')
    return [re.findall(r"\w+", shape) for shape in re.findall(_SHAPE, inputs)]


def _intervals(domain: Any, count: int) -> list[Interval]:
    bounds = np.array(DEFAULT_DOMAIN if domain is None else domain, np.float64)
    if bounds.shape not in ((2,), (count, 2)) or not (bounds[..., 0] <= bounds[..., 1]).all():
        raise ValueError(f"domain must be (low, high), or {count} such pair(s), one for each input, not {domain!r}.")
    return [(low, high) for low, high in np.broadcast_to(bounds, (count, 2)).tolist()]


def _count_inputs(f: Callable[..., Any]) -> int:
    if isinstance(f, np.ufunc):
        return f.nin
    parameters = inspect.signature(f.forward if isinstance(f, Module) else f).parameters.values()
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return sum(each.default is each.empty for each in positional) or 1
