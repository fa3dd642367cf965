"""The examples in the README, the manual and the docstrings run, and give what they say."""

import doctest
import importlib
import io
import re
import sys
import types
from pathlib import Path

import pytest

import tinygrad_lite as tl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PACKAGE = Path(tl.__file__).parent
SOURCES = [path for path in sorted(PACKAGE.rglob("*.py")) if ">>> " in path.read_text(encoding="utf-8")]


def script_of(page):
    """A page's python blocks, with blank lines for the rest, so that a traceback has the page's line numbers."""
    parts = re.split(r"(?ms)^```python\n(.*?)^```", page.read_text(encoding="utf-8"))
    return "".join(part if number % 2 else "\n" * (part.count("\n") + 1) for number, part in enumerate(parts))


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page).strip()], ids=lambda page: page.name)
def test_a_page_runs_and_prints_what_its_comments_say(page, monkeypatch):
    """The comment in `print(...)  # text` is the output of that line."""
    script, printed = script_of(page), {}

    def record(*values, **options):
        stream = printed.setdefault(sys._getframe(1).f_lineno, io.StringIO())
        print(*values, **options | {"file": stream})

    module = types.ModuleType("__main__")  # So that a page may pickle the classes that it defines.
    module.print = record
    monkeypatch.setitem(sys.modules, "__main__", module)
    exec(compile(script, str(page), "exec"), vars(module))
    claims = [re.match(r"\s*print\(.*\)  # (.*)", line) for line in script.splitlines()]
    expected = {number: claim[1] for number, claim in enumerate(claims, start=1) if claim}
    assert {number: printed[number].getvalue().strip() for number in expected if number in printed} == expected


@pytest.mark.parametrize("page", [p for p in PAGES if "\n>>> " in p.read_text(encoding="utf-8")], ids=lambda p: p.name)
def test_a_session_on_a_page_runs_as_shown(page):
    failed, attempted = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert attempted and not failed


@pytest.mark.parametrize("name", list(map(module_name, SOURCES)))
def test_docstrings(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed


def test_the_architecture_page_shows_the_real_ir():
    page, printed = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"), []
    namespace = {}
    for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page):
        if language == "python":
            exec(block, namespace)
        elif language == "ir":
            printed.append(any(block.strip() in text for text in namespace["stages"].values()))
    assert printed == [True] * 4
