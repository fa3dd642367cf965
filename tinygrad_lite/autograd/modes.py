"""Thread-local autograd modes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tinygrad_lite.autograd import anomaly
from tinygrad_lite.state import Mode

recording = Mode("recording", default=True)
detecting_anomalies = Mode("detecting_anomalies", default=False)
# True while `tl.grad` or another transform runs the function that it differentiates.
differentiating = Mode("differentiating", default=False)


@contextmanager
def set_mode[T](mode: Mode[T], value: T) -> Iterator[None]:
    """Set a mode for the length of a `with` block or a decorated function."""
    token = mode.set(value)
    try:
        yield
    finally:
        mode.reset(token)


def no_grad() -> AbstractContextManager[None]:
    """Record nothing in this thread, within a `with` block or a function decorated with `@tl.no_grad()`."""
    return set_mode(recording, False)


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Raise `FloatingPointError` with the op and your line where the first NaN or infinity arose, forward or backward.

    The error comes at the next backward pass or at the end of the block, since until then a `where` may still discard
    the value. Infinities that you supply, as in masks, are not reported. Compiled functions run eagerly within the
    block.
    """
    with set_mode(detecting_anomalies, True), anomaly.watching():
        yield
