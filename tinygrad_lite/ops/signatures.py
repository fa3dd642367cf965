"""Adapts calls that pass arguments which NumPy's function has and our override lacks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

# Values that are only hints about memory or the algorithm, and so change no result.
HINT_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "device": ("cpu",),
    "kind": ("introselect",),
    "order": ("A", "C", "F", "K"),
    "overwrite_input": (False, True),
    "subok": (False, True),
}


def positional_names(signature: inspect.Signature) -> list[str]:
    """The parameters that can be passed by position."""
    return [name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]


def adapt_call(
    function: Callable[..., Any], override: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Callable[[], Any] | None:
    """The call without its extra arguments that have no effect, or None if it fits as it is. Other extras raise."""
    ours, theirs = inspect.signature(override), inspect.signature(function)
    if _binding_error(ours, arguments, options) is None:
        return None
    count, names = len(positional_names(ours)), positional_names(theirs)
    if len(arguments) <= len(names):
        arguments, options = arguments[:count], dict(zip(names[count:], arguments[count:], strict=False)) | options
    extra = [each for name, each in theirs.parameters.items() if name in options and name not in ours.parameters]
    ignorable = {each.name for each in extra if _has_no_effect(each, options[each.name])}
    options = {name: value for name, value in options.items() if name not in ignorable}
    if (error := _binding_error(ours, arguments, options)) is not None:
        supported = ", ".join(ours.parameters)
        raise TypeError(
            f"np.{function.__name__} on Tensors: {error}. The supported arguments are {supported}."
        ) from None
    return functools.partial(override, *arguments, **options)


def _has_no_effect(parameter: inspect.Parameter, value: Any) -> bool:
    ignorable = parameter.default, *HINT_ARGUMENTS.get(parameter.name, ())
    return any(value == each if isinstance(value, str) else value is each for each in ignorable)


def _binding_error(
    signature: inspect.Signature, arguments: tuple[Any, ...], options: dict[str, Any]
) -> TypeError | None:
    try:
        signature.bind(*arguments, **options)
    except TypeError as error:
        return error
    return None
