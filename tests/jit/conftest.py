import pytest

from tinygrad_lite.jit import trace


@pytest.fixture
def traces(monkeypatch):
    """A list that gains an item whenever a function is traced."""
    made, original = [], trace.checked_trace

    def counted(*arguments, **options):
        made.append(1)
        return original(*arguments, **options)

    monkeypatch.setattr(trace, "checked_trace", counted)
    return made
