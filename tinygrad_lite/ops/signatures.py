"""Calls with arguments that NumPy's function has and ours lacks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

# Values that only advise NumPy on memory or on the algorithm, and so change no result.
ADVICE: dict[str, tuple[Any, ...]] = {
    "device": ("cpu",),
    "kind": ("introselect",),
    "order": ("A", "C", "F", "K"),
    "overwrite_input": (False, True),
    "subok": (False, True),
}


def positional_names(signature: inspect.Signature) -> list[str]:
    """The parameters that can be passed by position."""
    return [name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]


def adapted(
    function: Callable[..., Any], override: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Callable[[], Any] | None:
    """The call without what has no effect, or None if it already fits. Any other surplus argument is an error."""
    ours, theirs = inspect.signature(override), inspect.signature(function)
    if _misfit(ours, arguments, options) is None:
        return None
    count, names = len(positional_names(ours)), positional_names(theirs)
    if len(arguments) <= len(names):
        arguments, options = arguments[:count], dict(zip(names[count:], arguments[count:], strict=False)) | options
    surplus = [each for name, each in theirs.parameters.items() if name in options and name not in ours.parameters]
    idle = {each.name for each in surplus if _has_no_effect(each, options[each.name])}
    options = {name: value for name, value in options.items() if name not in idle}
    if (error := _misfit(ours, arguments, options)) is not None:
        supported = ", ".join(ours.parameters)
        raise TypeError(
            f"np.{function.__name__} on Tensors: {error}. The supported arguments are {supported}."
        ) from None
    return functools.partial(override, *arguments, **options)


def _has_no_effect(parameter: inspect.Parameter, value: Any) -> bool:
    idle = parameter.default, *ADVICE.get(parameter.name, ())
    return any(value == each if isinstance(value, str) else value is each for each in idle)


def _misfit(signature: inspect.Signature, arguments: tuple[Any, ...], options: dict[str, Any]) -> TypeError | None:
    try:
        signature.bind(*arguments, **options)
    except TypeError as error:
        return error
    return None
