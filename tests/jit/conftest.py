import pytest

from tinygrad_lite.jit import trace


@pytest.fixture
def traces(monkeypatch):
    """A list that gains an item whenever a function is traced."""
    made, original = [], trace.checked_trace
    monkeypatch.setattr(trace, "checked_trace", lambda *arguments: made.append(1) or original(*arguments))
    return made
