"""Caches that fill on first use are not hidden state, and hide none."""

import abc
import collections.abc
import copy
import dataclasses
import enum
import functools
import logging
import re
import typing

import numpy as np
import pytest

import tinygrad_lite as tl
from tinygrad_lite import losses, nn, optim


def dispatched():
    @functools.singledispatch
    def factor(value):
        return 2

    factor.register(collections.abc.Mapping, len)
    return factor, factor.register


def dispatched_method():
    class Owner:
        @functools.singledispatchmethod
        def factor(self, value):
            return 2

    owner = Owner()
    return lambda value: owner.factor(value), vars(Owner)["factor"].register


def with_dispatch(make):
    factor, _ = make()
    return lambda: factor("text")


def with_memory(decorator, wrap=int):
    factor = decorator(lambda k: wrap(k))
    return lambda: factor(1) * factor(2)


def with_property(wrap):
    class Owner:
        @functools.cached_property
        def factor(self):
            return wrap(2.0)

    owner = Owner()
    return lambda: owner.factor


def with_flags():
    kind = enum.Flag("Kind", "A B C")
    return lambda: getattr(~(kind.A | kind.C), "value", None) * (~kind.A).value // 6


def with_logger():
    logger, own = logging.Logger("unregistered", logging.ERROR), type("Own", (), {"_cache": 2})
    return lambda: logger.debug("a step") or own._cache


def with_abstract_class():
    kind = abc.ABCMeta("Kind", (), {"__module__": __name__})
    return lambda: 7 if isinstance(vars(kind), kind) else 2


def with_typed_dataclass():
    item = typing.TypeVar("item")

    @dataclasses.dataclass
    class Options(typing.Generic[item]):
        k: int = 2

    def factor():
        options = dataclasses.replace(copy.copy(Options[int]()))
        return dataclasses.asdict(options)["k"] * len(typing.get_type_hints(Options))

    return factor


CACHES = {
    "singledispatch": lambda: with_dispatch(dispatched),
    "singledispatchmethod": lambda: with_dispatch(dispatched_method),
    "cache": lambda: with_memory(functools.cache),
    "cache of Tensors": lambda: with_memory(functools.cache, lambda k: tl.Tensor(float(k))),
    "lru_cache": lambda: with_memory(functools.lru_cache),
    "cached_property": lambda: with_property(float),
    "cached array": lambda: with_property(np.float32),
    "cached Tensor": lambda: with_property(tl.Tensor),
    "re": lambda: re.purge() or (lambda: len(re.findall("a+", "a aa"))),
    "enum": with_flags,
    "logging": with_logger,
    "abc": with_abstract_class,
    "dataclasses and typing": with_typed_dataclass,
}


@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_that_fills_is_not_refused(kind, traces):
    factor = CACHES[kind]()
    compiled = tl.jit(lambda x: factor() * x)
    assert [compiled(tl.Tensor(1.0)).item() for _ in range(3)] == [2, 2, 2]
    assert len(traces) == (2 if "Tensor" in kind else 1)  # A Tensor is a constant at first, and then state.


@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_may_fill_within_a_scan(kind):
    factor = CACHES[kind]()
    power = tl.jit(lambda x: tl.scan(lambda carry, _: (factor() * carry, None), x, length=5)[0])
    assert power(tl.Tensor(1.0)).item() == 32


@pytest.mark.parametrize("kind", CACHES)
def test_fit_compiles_a_model_with_a_cache(kind):
    factor = CACHES[kind]()
    model, x = nn.Sequential(nn.Dense(1, 1, activation=lambda x: factor() * x)), np.ones((4, 1))
    assert tl.fit(model, x, x, loss=losses.mse, optimizer=optim.SGD(model.parameters(), lr=0.1), verbose=False).compiled


@pytest.mark.parametrize("make", [dispatched, dispatched_method])
def test_registering_an_implementation_traces_again(make):
    factor, register = make()
    compiled = tl.jit(lambda x: factor("text") * x)
    assert (compiled(1.0), compiled(1.0)) == (2, 2)
    for k in (7, 9):
        register(str, lambda *_, k=k: k)
        assert compiled(1.0) == k


@pytest.mark.parametrize("make", [dispatched, dispatched_method])
def test_state_in_a_registered_implementation_is_refused(make):
    (factor, register), log = make(), []
    register(str, lambda *_: log.append(1) or 2)
    with pytest.raises(tl.TraceError, match="`log`"):
        tl.jit(lambda x: factor("text") * x)(1.0)
    assert log == []


@pytest.mark.parametrize("decorator", [functools.cache, functools.lru_cache])
def test_a_remembered_result_that_is_changed_or_dropped(decorator):
    settings = decorator(lambda name: {"k": 2})
    compiled = tl.jit(lambda x: settings("a")["k"] * settings("b")["k"] * x)
    assert (compiled(1.0), compiled(1.0)) == (4, 4)
    settings("a")["k"] = 7
    assert compiled(1.0) == 14
    settings("b")["k"] = 3
    assert compiled(1.0) == 21
    settings.cache_clear()
    assert compiled(1.0) == 4


def test_a_class_that_an_abstract_one_adopts_traces_again():
    kind, (factor, register) = abc.ABCMeta("Kind", (), {"__module__": __name__}), dispatched()
    register(kind, lambda _: 7)
    compiled = tl.jit(lambda x: factor("text") * x), tl.jit(lambda x: (7 if isinstance("text", kind) else 2) * x)
    assert [each(1.0) for each in compiled] == [2, 2]
    kind.register(str)
    assert [each(1.0) for each in compiled] == [7, 7]


def test_a_new_level_of_logging_traces_again():
    logger = logging.Logger("unregistered", logging.ERROR)
    compiled = tl.jit(lambda x: logger.getEffectiveLevel() * x)
    assert compiled(1.0) == logging.ERROR
    logger.setLevel(logging.DEBUG)
    assert compiled(1.0) == logging.DEBUG


def test_appending_to_a_remembered_list_is_refused():
    log = functools.cache(lambda: [])
    with pytest.raises(tl.TraceError, match="log"):
        tl.jit(lambda x: log().append(1))(1.0)


class Lazy(nn.Module):
    def __init__(self):
        self.k, self.weight = 2, nn.Parameter(1.0)

    @functools.cached_property
    def items(self):
        return [self.k]

    @functools.cached_property
    def doubled(self):
        return 2 * self.weight

    @functools.cached_property
    def calls(self):
        return tl.Tensor(0.0)


def test_a_cached_property_keeps_its_value_until_it_is_changed_or_deleted():
    lazy = Lazy()
    compiled = tl.jit(lambda x: lazy.items[0] * x)
    assert compiled(1.0) == 2
    lazy.k = 7
    assert compiled(1.0) == 2
    lazy.items[0] = 3
    assert compiled(1.0) == 3
    del lazy.items
    assert compiled(1.0) == 7


@pytest.mark.parametrize(
    "use",
    [
        lambda lazy, x: lazy.items.append(1),
        lambda lazy, x: lazy.doubled * x,
        lambda lazy, x: lazy.calls.assign(lazy.calls + x),
        lambda lazy, x: tl.scan(lambda carry, _: (lazy.doubled * carry, None), x, length=5)[0],
    ],
)
def test_state_in_a_cached_property_is_refused_and_removed(use):
    lazy = Lazy()
    with pytest.raises(tl.TraceError):
        tl.jit(use)(lazy, tl.Tensor(1.0))
    assert vars(lazy).keys().isdisjoint({"items", "doubled", "calls"})


def test_a_cached_tensor_that_counts():
    lazy = Lazy()
    compiled = tl.jit(lambda: lazy.calls.assign(lazy.calls + 1) * 1)
    assert [compiled().item() for _ in range(3)] == [1, 2, 3]


def test_a_cache_written_by_hand(traces):
    masks = {}

    def masked(x):
        if len(x) not in masks:
            masks[len(x)] = np.tri(len(x))
        return masks[len(x)] @ x

    compiled = tl.jit(masked)
    assert [compiled(np.ones(2)).tolist() for _ in range(3)] == [[1, 2]] * 3
    assert len(traces) == 1


def test_a_cache_that_overflows_is_traced_at_every_call():
    factor = with_memory(functools.lru_cache(1), np.float32)
    compiled = tl.jit(lambda x: factor() * x)
    with pytest.warns(RuntimeWarning, match="keeps changing"):
        assert [compiled(1.0) for _ in range(3)] == [2, 2, 2]
