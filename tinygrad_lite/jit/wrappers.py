"""Looks into objects that stand for others, and keep them where no walk of attributes would find them."""

import functools
import gc
import types
import weakref
from collections import defaultdict
from collections.abc import MappingView
from typing import Any

import numpy as np

_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, staticmethod, classmethod)


def wrapped(value: Any) -> list[Any]:
    """What a bound method, a partial function or the like passes its calls on to."""
    if isinstance(value, (functools.partial, functools.partialmethod)):
        return [value.func, value.args, value.keywords]
    if isinstance(value, _METHODS):
        return [getattr(value, "__func__", None), getattr(value, "__self__", None)]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, functools.singledispatchmethod):
        return [value.dispatcher]
    if isinstance(value, defaultdict):
        return [value.default_factory]
    if isinstance(value, np.ufunc):  # `np.frompyfunc` makes one from a Python function.
        return list(filter(callable, gc.get_referents(value)))
    if str(type(value).__module__).startswith("pandas.core."):  # An indexer such as `frame.loc`, or a grouping.
        return [getattr(value, "obj", None)]
    if isinstance(value, (MappingView, types.MappingProxyType)):
        return gc.get_referents(value)
    return [value()] if isinstance(value, weakref.ref) else []
