"""`gradcheck`: every element of every gradient, against central differences."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.modes import recording, set_mode
from tinygrad_lite.autograd.operands import is_python_data
from tinygrad_lite.autograd.singularities import SingularityError
from tinygrad_lite.autograd.tensor import Tensor, wrap
from tinygrad_lite.autograd.transforms import vjp
from tinygrad_lite.nn.module import Module
from tinygrad_lite.testing.comparison import Array, Comparison, PureFunction, as_float64, at_nearby_point
from tinygrad_lite.testing.sandbox import Sandbox, sandboxed


class NothingToCheck(AssertionError):
    """A function has no finite result, or nothing to differentiate it by."""


def gradcheck(f: Callable[..., Any], *inputs: Any, order: int = 1) -> None:
    """Assert that the derivatives of `f` at `inputs`, up to `order`, agree with float64 central differences.

    It covers every element of the float inputs, and of the parameters that `f` uses, at two calls of `f` an element.
    Inputs and results may be trees; integers are held fixed. Points at a kink are skipped. Every call sees the
    same `tl.random` numbers, and weights, gradients, running statistics and the stream end as they began.

    >>> gradcheck(lambda a, b: np.tanh(a @ b), np.ones((2, 3)), np.ones(3), order=2)
    """
    count_confirmed(f, inputs, order)


def count_confirmed(f: Callable[..., Any], inputs: Sequence[Any], order: int) -> int:
    """Do `gradcheck`, and return how many elements of the highest derivative were shown to be right."""
    if order < 1:
        raise ValueError(f"order must be 1 or more, not {order}.")
    generator = np.random.default_rng(0)
    # Copied first, so that a Tensor among the inputs counts as a parameter only if `f` also reaches it by itself.
    inputs = [
        trees.map_leaves(_copy_as_float64, np.array(each) if _is_list_of_numbers(each) else each) for each in inputs
    ]
    with sandboxed() as sandbox:
        function, point, names = _functionalize(f, inputs, sandbox)
        for level in range(1, order + 1):
            try:
                comparison = Comparison(function, point, generator)
            except SingularityError:  # A kink, at which this order has no derivative.
                if level == 1:
                    raise
                return 0
            confirmed = _assert_agreement(comparison, names, level, generator)
            function, point = _pullback(function, len(point)), point + comparison.cotangents
            names = names + ["the upstream gradient"] * len(comparison.cotangents)
    return confirmed


def _assert_agreement(here: Comparison, names: list[str], level: int, generator: np.random.Generator) -> int:
    if level == 1 and (not here.gradients or not here.cotangents):
        raise NothingToCheck("Nothing could be checked: the function needs a float input or parameter, and result.")
    if level == 1 and here.finite.size and not here.finite.any():
        raise NothingToCheck("Nothing could be checked: every result of the function is NaN or infinite.")
    there = functools.cache(lambda: at_nearby_point(here, generator))
    confirmed = 0
    for argnum, index in here.elements():
        is_right, slope = here.verdict(argnum, index)
        confirmed += bool(is_right)
        if is_right is not False:
            continue
        derivative = here.gradients[argnum][index]
        # Kinks can cancel, as in relu(x) - relu(-x) at 0, and so look smooth. A real fault is also found close by.
        if not np.isfinite(derivative) or there().verdict(argnum, index).is_right is False:
            raise AssertionError(
                f"Wrong derivative of order {level} for {names[argnum]} at index {index}, where it is "
                f"{here.point[argnum][index]:.9g}: {here.describe_mismatch(derivative, slope)}."
            )
    return confirmed if here.finite.any() else 0


def _functionalize(
    f: Callable[..., Any], inputs: Sequence[Any], sandbox: Sandbox
) -> tuple[PureFunction, list[Array], list[str]]:
    """`f` as a pure function of its float inputs and its parameters, with their values and their names."""
    leaves, structure = trees.flatten(inputs)
    argnums = [argnum for argnum, each in enumerate(leaves) if _is_floating(each)]
    parameters: list[Tensor] = []

    def function(*variables: Tensor) -> list[Any]:
        sandbox.rewind()
        sandbox.substitute(parameters, variables[len(argnums) :])
        given = dict(zip(argnums, variables, strict=False))
        with set_mode(recording, True):
            result = f(*trees.unflatten(structure, [given.get(argnum, each) for argnum, each in enumerate(leaves)]))
        return [each for each in trees.flatten(result)[0] if _is_floating(each)]

    point = [leaves[argnum] for argnum in argnums]
    function(*map(wrap, point))
    sandbox.rewind()
    parameters += sandbox.parameters()
    labels = [label for number, each in enumerate(inputs) for label in _labels(each, f"input {number}")]
    names = [labels[argnum] for argnum in argnums] + [_name(each, f) for each in parameters]
    return function, point + [as_float64(each) for each in parameters], names


def _pullback(function: PureFunction, count: int) -> PureFunction:
    """The VJP of `function`, as a function of its `count` inputs and of the cotangents."""
    return lambda *variables: vjp(function, *variables[:count])[1](variables[count:])


def _labels(tree: Any, name: str) -> list[str]:
    """A name for each leaf, such as "input 0['weight']"."""
    structure = trees.flatten(tree)[1]
    if structure is None:
        return [name]
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [label for key, child in children for label in _labels(child, f"{name}[{key!r}]")]


def _name(parameter: Tensor, f: Callable[..., Any]) -> str:
    names = {each: name for name, each in f.named_parameters()} if isinstance(f, Module) else {}
    return f"parameter {names[parameter]}" if parameter in names else f"a parameter of shape {parameter.shape}"


def _is_floating(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, (Tensor, np.ndarray, np.generic)) and value.dtype.kind == "f")


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list) and is_python_data(value)


def _copy_as_float64(value: Any) -> Any:
    return as_float64(value) if _is_floating(value) else value
