"""docs/functions.md and the exported names list exactly the functions that are registered."""

import doctest
import operator
import re
from pathlib import Path

import numpy as np

import tinygrad_lite as tl
from tests.ops.cases import CASES
from tests.ops.comparing import for_calls, leaves
from tinygrad_lite import functions
from tinygrad_lite.ops.primitive import OVERRIDES

PAGE = Path(__file__).parents[2] / "docs" / "functions.md"


def names_under(heading):
    section = PAGE.read_text(encoding="utf-8").split(f"## {heading}\n")[1].split("\n## ")[0]
    return [name for row in re.findall(r"^\|.*\| (`.*`) \|$", section, re.M) for name in re.findall(r"`(.*?)`", row)]


def functions_under(heading):
    return {operator.attrgetter(name)(np) for name in names_under(heading)}


def test_the_tables_list_every_registered_function_and_no_other():
    assert functions_under("With a gradient") | functions_under("Without a gradient") == set(OVERRIDES)


def test_functions_are_listed_by_whether_they_record_a_gradient(monkeypatch):
    recording = set()

    def watched(function, override):
        def spy(*arguments, **options):
            result = override(*arguments, **options)
            if any(getattr(each, "requires_grad", False) for each in leaves(result)):
                recording.add(function)
            return result

        return spy

    def run(case):
        for_calls(case, 0)(lambda call: call_with_gradients(case, call))

    def call_with_gradients(case, call):
        case.bound(call.options)(*[tl.Tensor(each, requires_grad=True) for each in call.generic])

    for function, override in list(OVERRIDES.items()):
        monkeypatch.setitem(OVERRIDES, function, watched(function, override))
    for case in CASES:
        run(case)
    assert recording == functions_under("With a gradient")


def test_registered_functions_are_exported_under_numpys_names():
    for ours, theirs in ((functions, np), (tl.linalg, np.linalg)):
        registered = {name for name in theirs.__all__ if callable(f := getattr(theirs, name)) and f in OVERRIDES}
        assert set(ours.__all__) - {"sliding_window_view", "LinAlgError"} == registered
    assert all(getattr(tl, name) is getattr(functions, name) for name in functions.__all__)


def test_the_listed_random_functions_are_the_public_ones():
    theirs = {name for name in dir(np.random.Generator) if name[0] != "_"} - {"bit_generator", "bytes", "spawn"}
    assert set(names_under("Random numbers")) == theirs <= set(tl.random.__all__)


def test_the_example_runs_as_shown():
    results = doctest.testfile(str(PAGE), module_relative=False, encoding="utf-8")
    assert results.attempted and not results.failed
