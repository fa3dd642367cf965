"""Suppresses NumPy's floating-point warnings, for values that a later `where` may discard."""

import functools
from collections.abc import Callable
from contextvars import Context

import numpy as np

# NumPy keeps its error state in a context variable. `np.errstate` builds the value anew at each call, which takes
# longer than a small op does, so it is built once here.
_context = Context()
_context.run(np.seterr, all="ignore")
[(_error_state, _SILENCE)] = _context.items()


def quietly[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, as under `np.errstate(all="ignore")`."""

    @functools.wraps(function)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        token = _error_state.set(_SILENCE)
        try:
            return function(*arguments, **options) if options else function(*arguments)  # type: ignore[call-arg]
        finally:
            _error_state.reset(token)

    return run
