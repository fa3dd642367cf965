"""However a number is reached, compiled code follows a change to it. Hypothesis builds the chains of indirection.

A link takes a value and returns a holder of it, a function that gets the value from the holder, and one that replaces
it there, or None if the holder cannot change. The getters are called in the trace, and so are the code under test.
"""

import builtins
import collections
import contextvars
import copy
import dataclasses
import functools
import operator
import threading
import types
import warnings
import weakref

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_lite as tl
from tinygrad_lite import nn


class Box:
    def __init__(self, value):
        self.value = value

    @property
    def derived(self):
        return self.value

    def get(self):
        return self.value

    def __call__(self):
        return self.value

    def __getitem__(self, name):
        return getattr(self, name)

    def __iter__(self):
        yield self.value


class Forwarding(Box):
    def __getattr__(self, name):
        return vars(self)[name.lower()]


class Inheriting(Box):
    def get(self):
        return super().get()


class Layer(nn.Module):
    def __init__(self, value):
        self.value = value

    def forward(self):
        return self.value


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def set_value(holder, value):
    holder.value = value


def set_first(holder, value):
    holder[0] = value


def matched(holder):
    match holder:
        case Slotted(value):
            return value


def through_a_local(holder):
    alias = holder
    return alias.value


def swapped_in(holder, stage=Box(Box(0))):  # noqa: B008
    before, stage.value = stage.value, holder
    try:
        return stage.value.value
    finally:
        stage.value = before


def closure(value):
    return lambda: value


def module_with(value):
    module = types.ModuleType("profiling")
    exec("def get(): return value", vars(module))
    module.value = value
    return module


def local_with(value):
    local = threading.local()
    local.value = value
    return local


def variable_with(value):
    variable = contextvars.ContextVar("variable")
    variable.set(value)
    return variable


def frame_with(value):
    frame = pd.DataFrame({"value": [None]})
    frame.at[0, "value"] = Box(value)
    return frame


def seen_through(view, make=Box):
    """A holder that is a view of an object, with the object itself kept where no getter looks."""

    def link(value):
        hidden = make(value)
        kept.append(hidden)
        return view(hidden)

    return link


def cached(value):
    function = functools.lru_cache(lambda rows, columns, box=Box: box(None))
    function(1, 2).value = value
    return function


kept = collections.deque(maxlen=100)
NAME = "value"
Pair = collections.namedtuple("Pair", "value other")

LINKS = {
    "attribute": (Box, lambda h: h.value, set_value),
    "local": (Box, through_a_local, set_value),
    "computed owner": (Box, lambda h: (h if h else None).value, set_value),
    "comprehension": (Box, lambda h: [each.value for each in [h]].pop(), set_value),
    "swapped in": (Box, swapped_in, set_value),
    "property": (Box, lambda h: h.derived, set_value),
    "method": (Box, lambda h: h.get(), set_value),
    "call": (Box, lambda h: h(), set_value),
    "iteration": (Box, lambda h: next(iter(h)), set_value),
    "super": (Inheriting, lambda h: h.get(), set_value),
    "getattr": (Box, lambda h: h[NAME], set_value),
    "getattr with a default": (Box, lambda h: getattr(h, "value", None), set_value),
    "__getattr__": (Forwarding, lambda h: h.VALUE, set_value),
    "__getattribute__": (Box, lambda h: object.__getattribute__(h, NAME), set_value),
    "__dict__": (Box, lambda h: h.__dict__[NAME], set_value),
    "vars": (Box, lambda h: vars(h)[NAME], set_value),
    "copy": (Box, lambda h: vars(copy.copy(h))[NAME], set_value),
    "mapped getattr": (Box, lambda h: next(map(getattr, [h], [NAME])), set_value),
    "attrgetter": (Box, lambda h: operator.attrgetter(NAME)(h), set_value),
    "eval": (Box, lambda h: eval("h.value"), set_value),
    "new proxy": (Box, lambda h: weakref.proxy(h).value, set_value),
    "layer": (Layer, lambda h: h(), set_value),
    "slot": (Slotted, lambda h: h.value, set_value),
    "pattern": (Slotted, matched, set_value),
    "replace": (Slotted, lambda h: dataclasses.replace(h).value, set_value),
    "namespace": (lambda v: types.SimpleNamespace(value=v), lambda h: h.value, set_value),
    "class": (lambda v: type("Own", (), {"value": [v]}), lambda h: h.value[0], lambda h, v: set_value(h, [v])),
    "new instance": (lambda v: type("Own", (), {"k": [v]}), lambda h: h().k[0], lambda h, v: setattr(h, "k", [v])),
    "module": (module_with, lambda h: h.value, set_value),
    "global": (module_with, lambda h: h.get(), set_value),
    "thread local": (local_with, lambda h: h.value, set_value),
    "context variable": (variable_with, lambda h: h.get(), lambda h, v: h.set(v)),
    "closure": (closure, lambda h: h(), lambda h, v: setattr(h.__closure__[0], "cell_contents", v)),
    "default": (lambda v: lambda k=v: k, lambda h: h(), lambda h, v: setattr(h, "__defaults__", (v,))),
    "list": (lambda v: [v], lambda h: h[0], set_first),
    "dict": (lambda v: {0: v}, lambda h: h.get(0), set_first),
    "constant key": (lambda v: Box({0: v}), lambda h: h.value[0], lambda h, v: set_first(h.value, v)),
    "deque": (lambda v: collections.deque([v]), lambda h: h[0], set_first),
    "chain map": (lambda v: collections.ChainMap({0: v}), lambda h: h[0], set_first),
    "tuple": (lambda v: (v,), lambda h: h[0], None),
    "named tuple": (lambda v: Pair(v, 0), lambda h: h.value, None),
    "frozendict": (lambda v: getattr(builtins, "frozendict", dict)(k=v), lambda h: h["k"], None),
    "t-string": (lambda v: t"{v}", lambda h: h.interpolations[0].value, None),
    "slice": (lambda v: slice(v), lambda h: h.stop, None),
    "exception": (Exception, lambda h: h.args[0], lambda h, v: setattr(h, "args", (v,))),
    "partial": (lambda v: functools.partial(dict, k=v), lambda h: h()["k"], lambda h, v: h.keywords.update(k=v)),
    "partial getattr": (
        lambda v: functools.partial(getattr, Box(v)),
        lambda h: h(NAME),
        lambda h, v: set_value(*h.args, v),
    ),
    "bound method": (lambda v: Box(v).get, lambda h: h(), lambda h, v: set_value(h.__self__, v)),
    "native method": (lambda v: [v].__getitem__, lambda h: h(0), lambda h, v: set_first(h.__self__, v)),
    "weak reference": (seen_through(weakref.ref), lambda h: h().value, lambda h, v: set_value(h(), v)),
    "weak proxy": (seen_through(weakref.proxy), lambda h: h.value, set_value),
    "mapping proxy": (lambda v: types.MappingProxyType({0: [v]}), lambda h: h[0][0], lambda h, v: set_first(h[0], v)),
    "lru_cache": (cached, lambda h: h(1, 2).value, lambda h, v: set_value(h(1, 2), v)),
    "frame": (frame_with, lambda h: h.at[0, "value"].value, lambda h, v: set_value(h.at[0, "value"], v)),
}


def build(names):
    """A function that reads 2 through these links, the innermost first, and the holders along the way."""
    holders = [2]
    for name in names:
        holders.append(LINKS[name][0](holders[-1]))
    getters, outermost = [LINKS[name][1] for name in reversed(names)], holders[-1]
    return lambda x: x * functools.reduce(lambda holder, get: get(holder), getters, outermost), holders


def check(names, place):
    """Replace what the link at this place holds with a like chain that ends in 7."""
    function, holders = build(names)
    compiled = tl.jit(function)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        assert [compiled(np.ones(1)) for _ in range(2)] == [2, 2]
        replacement = functools.reduce(lambda value, name: LINKS[name][0](value), names[:place], 7)
        LINKS[names[place]][2](holders[place + 1], replacement)
        assert compiled(np.ones(1)) == function(np.ones(1)) == 7


CHANGEABLE = [name for name, link in LINKS.items() if link[2] is not None]
some_links = st.lists(st.sampled_from(list(LINKS)), max_size=3)


def test_each_link_holds_and_is_held():
    for name in LINKS:
        check(["attribute", name], 0)
    for name in CHANGEABLE:
        check([name], 0)


@settings(max_examples=3 * settings().max_examples)
@given(some_links, st.sampled_from(CHANGEABLE), some_links)
def test_a_change_anywhere_in_a_chain_is_followed(inner, changed, outer):
    check([*inner, changed, *outer], len(inner))
