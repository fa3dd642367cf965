"""State that no code within reach names, or that lies in the library's own classes."""

import argparse
import copy
import functools
import operator
import types

import numpy as np
import pandas as pd
import pytest

import tinygrad_lite as tl
from tinygrad_lite import losses, nn, optim

FACTOR = 2
X = np.ones((1, 1), np.float32)


@pytest.mark.parametrize(("kind", "name"), [(nn.Dense, "forward"), (nn.Module, "__call__"), (nn.Dense, "__call__")])
def test_a_patched_method_and_the_globals_that_it_reads(kind, name, monkeypatch):
    model = nn.Sequential(nn.Dense(1, 1))
    compiled = tl.jit(lambda x: model(x))
    before = compiled(X).item()
    with monkeypatch.context() as patch:
        patch.setattr(kind, name, functools.wraps(getattr(kind, name))(lambda self, x: FACTOR * x))
        assert compiled(X).item() == 2
        patch.setitem(globals(), "FACTOR", 7)
        assert compiled(X).item() == 7
    assert compiled(X).item() == before


def test_a_patched_layer_that_is_made_within_the_function(monkeypatch):
    compiled = tl.jit(lambda x: tl.nn.Flatten()(x))
    assert compiled(X).item() == 1
    monkeypatch.setattr(nn.Flatten, "forward", lambda self, x: 7 * x)
    assert compiled(X).item() == 7


def test_a_patched_class_attribute(monkeypatch):
    layer = nn.Dense(1, 1)
    compiled = tl.jit(lambda x: x + layer.frozen)
    assert compiled(1.0) == 1
    monkeypatch.setattr(nn.Module, "frozen", True)
    assert compiled(1.0) == 2


def test_a_patched_optimizer_between_fits(monkeypatch):
    model = nn.Dense(1, 1)
    options = {"loss": losses.mse, "optimizer": optim.SGD(model.parameters()), "epochs": 1, "compile": True}
    tl.fit(model, X, X, **options)
    assert tl.predict(model, X) != 14
    monkeypatch.setattr(optim.SGD, "update", lambda self, weight, *rest: 0 * weight + 7)
    tl.fit(model, X, X, **options)
    assert tl.predict(model, X) == 14


def test_counting_in_one_of_our_classes_is_refused(monkeypatch):
    def count(x):
        nn.Dense.calls += 1
        return x

    monkeypatch.setattr(nn.Dense, "calls", 0, raising=False)
    with pytest.raises(tl.TraceError, match=r"Dense\.calls"):
        tl.jit(count)(1.0)
    assert nn.Dense.calls == 0


def test_copying_a_layer_is_no_patch(monkeypatch, traces):
    monkeypatch.delattr(nn.Dense, "__slotnames__", raising=False)
    layer = nn.Dense(1, 1)
    compiled = tl.jit(layer)
    compiled(X)
    copy.deepcopy(layer)
    compiled(X)
    assert len(traces) == 1


class Holder:
    def __init__(self):
        self.k, self.log = FACTOR, []

    def by_type(self):
        return type(self)().k

    def by_class(self):
        return self.__class__().k

    @classmethod
    def by_class_method(cls):
        return cls().k


TEMPLATE = "{0.k}"
BOUND = TEMPLATE.format


@pytest.mark.parametrize(
    "text",
    [
        lambda holder: "{0.k}".format(holder),  # noqa: UP030, UP032
        lambda holder: "{it.k}".format_map({"it": holder}),
        lambda holder: TEMPLATE.format(holder),
        lambda holder: BOUND(holder),
    ],
)
def test_an_attribute_that_only_a_template_names(text):
    holder = types.SimpleNamespace(k=2)
    compiled = tl.jit(lambda x: x * int(text(holder)))
    assert compiled(1.0) == 2
    holder.k = 7
    assert compiled(1.0) == 7


@pytest.mark.parametrize("kind", [types.SimpleNamespace, argparse.Namespace])
@pytest.mark.parametrize("same", [lambda a, b: a == b, lambda a, b: a in [b], operator.eq])
def test_namespaces_that_are_compared(kind, same):
    one, other = kind(inner=kind(k=2)), kind(inner=kind(k=2))
    compiled = tl.jit(lambda x: x * same(one, other))
    assert compiled(1.0) == 1
    one.inner.k = 7
    assert compiled(1.0) == 0


@pytest.mark.parametrize("spell", [lambda each: str(each), lambda each: f"{each}", lambda each: "{}".format(each)])  # noqa: UP032
def test_a_namespace_that_is_turned_into_text(spell):
    settings = types.SimpleNamespace(k=2)
    compiled = tl.jit(lambda x: x * len(spell(settings)))
    assert compiled(1.0) == len("namespace(k=2)")
    settings.k = 700
    assert compiled(1.0) == len("namespace(k=700)")


def test_a_namespace_that_is_compared_with_a_new_one():
    settings = types.SimpleNamespace(k=2)
    compiled = tl.jit(lambda x: x * (settings == types.SimpleNamespace(k=2)))
    assert compiled(1.0) == 1
    settings.k = 7
    assert compiled(1.0) == 0


@pytest.mark.parametrize("name", ["iloc", "loc", "iat", "at"])
@pytest.mark.filterwarnings("ignore:tl.jit is tracing at every call")
def test_a_stored_indexer(name):
    frame = pd.DataFrame([[2.0]])
    indexer = getattr(frame, name)
    compiled = tl.jit(lambda x: x * indexer[0, 0])
    assert compiled(1.0) == 2
    frame.iloc[0, 0] = 7.0
    assert compiled(1.0) == 7


@pytest.mark.parametrize("read", [lambda it: it.by_type(), lambda it: it.by_class(), lambda it: it.by_class_method()])
def test_a_constructor_that_is_reached_through_an_instance(read, monkeypatch):
    holder = Holder()
    compiled = tl.jit(lambda x: x * read(holder))
    assert compiled(1.0) == 2
    monkeypatch.setitem(globals(), "FACTOR", 7)
    assert compiled(1.0) == 7


@pytest.mark.filterwarnings("ignore:tl.jit is tracing at every call")
def test_subclasses_and_their_attributes():
    base = type("Base", (), {})
    compiled = tl.jit(lambda x: x + sum(each.k for each in base.__subclasses__()))
    assert compiled(0.0) == 0
    plugin = type("Plugin", (base,), {"k": 2})
    assert compiled(0.0) == 2
    plugin.k = 7
    assert compiled(0.0) == 7


def test_messages_and_plain_comparisons_leave_a_log_out_of_reach(traces):
    holder, settings = Holder(), types.SimpleNamespace(k=2, log=[])

    @tl.jit
    def scale(x):
        if settings.k == 0:
            raise ValueError("{0.k} in {1}".format(holder, type(holder).__name__))  # noqa: UP030, UP032
        return x * holder.k

    for _ in range(2):
        holder.log.append(scale(1.0))
        settings.log.append(None)
    assert len(traces) == 1
