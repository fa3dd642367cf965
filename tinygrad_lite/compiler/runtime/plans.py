"""Keeps the result of the passes in the cache on disk: for a large graph they take as long as LLVM does."""

import io
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from tinygrad_lite.compiler.codegen import cache
from tinygrad_lite.compiler.ir.buffers import Slot
from tinygrad_lite.compiler.ir.graph import Graph, Node
from tinygrad_lite.compiler.ir.steps import MemoryPlan
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.ops.primitive import Primitive

type Plan = tuple[MemoryPlan, list[Slot]]


def _source_stamps(folder: str) -> list[str]:
    """The name, size and time of each source file, so that no plan outlives the code that made it."""
    stamps: list[str] = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py") and entry.is_file():
            stamps.append(f"{entry.path} {entry.stat().st_size} {entry.stat().st_mtime_ns}")
        elif entry.name != "__pycache__" and entry.is_dir():
            stamps += _source_stamps(entry.path)
    return stamps


_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_SOURCES = _source_stamps(_PACKAGE) if os.path.isdir(_PACKAGE) else []


def cached(graph: Graph, settings: object, make: Callable[[], Plan]) -> Plan:
    """The plan for a graph of fixed shapes: the one on disk, or else a new one, which is then put there."""
    if not _SOURCES or cache.private_folder() is None:
        return make()
    # A primitive's text is only its name, which another may have too.
    origins = {each: _origin(each) for each in {node.primitive for node in graph.nodes}}
    described = TUNING, settings, graph.signature, [origins[node.primitive] for node in graph.nodes]
    key = cache.key_of(*_SOURCES, sys.version, np.__version__, repr(described))
    for entry in cache.load([key]):
        return _Unpickler(entry.contents, graph).load()  # type: ignore[no-any-return]
    plan = make()
    cache.store(cache.Entry([key], _pickled(plan, graph)))
    return plan


def _origin(primitive: Primitive) -> str:
    return ".".join([str(getattr(primitive.forward, name, "")) for name in ("__module__", "__qualname__")])


def _pickled(plan: Plan, graph: Graph) -> bytes:
    """The nodes of host calls go by their numbers, and dtypes by their names, so that each comes back as itself."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    dtypes = {type(np.dtype(code)): lambda dtype: (np.dtype, (dtype.str,)) for code in np.typecodes["All"]}
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dispatch_table = dtypes | {Node: lambda node: (_node, (numbers[node],))}
    pickler.dump(plan)
    return file.getvalue()


def _node(number: int) -> NoReturn:
    raise AssertionError("An unpickler puts a look-up in its graph in the place of this function.")


class _Unpickler(pickle.Unpickler):
    def __init__(self, contents: bytes, graph: Graph) -> None:
        super().__init__(io.BytesIO(contents))
        self._graph = graph

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._graph.nodes.__getitem__ if found is _node else found
