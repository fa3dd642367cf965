"""Compiles guard conditions into one Python function, which checks them several times faster than a loop could."""

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

# The source of an expression with a `{}` for each of the values that follow it.
type Condition = tuple[Any, ...]


def conjunction(conditions: Iterable[Condition], parameters: Sequence[str] = ()) -> Callable[..., Any]:
    """A function of the named parameters that returns the last condition's value, or False if any fails or raises."""
    values: list[Any] = []
    terms = []
    for source, *own in conditions:
        terms.append(source.format(*[f"value{len(values) + number}" for number in range(len(own))]))
        values += own
    # The code is copied because the interpreter specialises it for one set of globals.
    code = _compiled(", ".join(parameters), " and ".join(terms) or "True").replace()
    return types.FunctionType(code, {f"value{number}": value for number, value in enumerate(values)})


@functools.lru_cache(maxsize=64)
def _compiled(parameters: str, expression: str) -> types.CodeType:
    namespace: dict[str, Any] = {}
    exec(f"def check({parameters}):\n try: return {expression}\n except Exception: return False", namespace)
    return namespace["check"].__code__  # type: ignore[no-any-return]
