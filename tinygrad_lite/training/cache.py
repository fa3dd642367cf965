"""What a model keeps from one call of `fit`, `evaluate` or `predict` for the next: tracing can outlast the work."""

import copy
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tinygrad_lite.nn.module import Module
from tinygrad_lite.optim.base import Optimizer

# Making models with this many bytes of weights takes far longer than a full collection.
_BYTES_BETWEEN_COLLECTIONS = 128 * 1024 * 1024
_bytes_in_cycles = 0


@contextmanager
def borrowed[Value](
    model: Module, purpose: str, key: object, make: Callable[[], Value], owners: Iterable[object] = ()
) -> Iterator[Value]:
    """The value that the model has cached under an equal key, or a new one. Threads never share one.

    It goes into the cache when the block ends without an error, and stays there while all `owners` live.
    """
    if not isinstance(cache := getattr(model, "_workspace", None), dict):
        object.__setattr__(model, "_workspace", cache := {})  # The model's own `__setattr__` might refuse.
        _add_memory_pressure(model)
    old_key, value, _ = cache.pop(purpose, (None, None, None))
    if old_key != key:
        del value  # Its memory is free for the new one.
        value = make()
    yield value
    cache[purpose] = key, value, [weakref.ref(owner, lambda _: cache.pop(purpose, None)) for owner in owners]


def _add_memory_pressure(model: Module) -> None:
    """A cached step and its model form a reference cycle. The collector counts objects, and knows nothing of bytes."""
    global _bytes_in_cycles
    if _bytes_in_cycles > _BYTES_BETWEEN_COLLECTIONS and gc.isenabled():
        _bytes_in_cycles = 0
        gc.collect()
    _bytes_in_cycles += sum(tensor.size * tensor.dtype.itemsize for _, tensor in model.named_tensors())


def alias_of(optimizer: Optimizer) -> Optimizer:
    """An optimizer that shares the attributes of this one, so that a cached step can use it without keeping it alive.

    A user's class may depend on its identity, and gets no alias. The cycle collector frees its step with the model.
    """
    if not type(optimizer).__module__.startswith("tinygrad_lite."):
        return optimizer
    alias = copy.copy(optimizer)
    alias.__dict__ = vars(optimizer)
    return alias
