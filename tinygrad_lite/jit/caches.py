"""Recognises the standard library's caches. They fill on first use, which is no change that a call has to repeat."""

import enum
import functools
import gc
import inspect
import logging
import sys
import types
from typing import Any

MEMOIZED = type(functools.cache(abs))


def remembered(function: Any) -> list[Any]:
    """The results that an `lru_cache` holds. It has no public way to list them."""
    parts = [each for each in gc.get_referents(function) if each is not vars(function)]
    if function.cache_parameters()["maxsize"] is None:
        return [result for part in parts if type(part) is dict for result in part.values()]
    # After its own type, a bounded one lists the key, the result and the type of each entry.
    return parts[2 : 1 + 3 * function.cache_info().currsize : 3]


def is_cache(owner: Any, attribute: str) -> bool:
    """Whether Python itself adds this attribute on first use, as it does a submodule or `__slotnames__`."""
    is_submodule = isinstance(owner, types.ModuleType) and f"{owner.__name__}.{attribute}" in sys.modules
    is_special = attribute.startswith("__")
    return is_submodule or is_special or is_cached_property(owner, attribute) or is_derived(owner, attribute)


def is_cached_property(owner: Any, attribute: str) -> bool:
    """Whether a `functools.cached_property` fills this attribute."""
    return isinstance(inspect.getattr_static(type(owner), attribute, None), functools.cached_property)


def is_derived(owner: Any, name: str) -> bool:
    """Whether an attribute or a closure variable only saves working out again what follows from watched values."""
    if isinstance(owner, types.FunctionType):
        return owner.__globals__ is vars(functools) and name in ("dispatch_cache", "cache_token")
    if isinstance(owner, (enum.Enum, enum.EnumType)):
        return name in ("_value2member_map_", "_inverted_")
    return isinstance(owner, logging.Logger) and name == "_cache"
