"""Every public name has a docstring and a place in docs/reference.md, and the manual's links lead somewhere."""

import inspect
import pkgutil
import re
import sys
from pathlib import Path
from typing import TypeAliasType
from unittest import mock

import pytest

import tinygrad_lite as tl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_, *PARTS = re.split(r"(?m)^## `(.*)`$", (ROOT / "docs" / "reference.md").read_text(encoding="utf-8"))
SECTIONS = dict(zip(PARTS[::2], PARTS[1::2], strict=True))
# Names that a Tensor has only to say what to write instead.
HIDDEN = set(dir(tl.Tensor)) - set(dir(tl.Tensor(0.0)))


def listed(table):
    return sorted(name for row in re.findall(r"(?m)^\|.*\| (`.*`) \|$", table) for name in re.findall(r"`(.*?)`", row))


def exported(module):
    """A module's public values by name, without NumPy's functions, which docs/functions.md lists."""
    if hasattr(module, "__all__"):
        names = set(module.__all__) - set(tl.functions.__all__ if module is tl else ())
        return {name: getattr(module, name) for name in names}
    own = {name: value for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__}
    return {name: value for name, value in own.items() if name[0] != "_" and not isinstance(value, TypeAliasType)}


def methods(kind):
    """The public methods and properties that this library gives a class. Its own docstring covers `forward`."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tinygrad_lite")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")} - {"forward", *HIDDEN}
    members = {name: getattr(kind, name) for name in names if not name.endswith("_request")}  # scikit-learn adds those.
    return {name: member for name, member in members.items() if callable(member) or isinstance(member, property)}


@pytest.fixture(params=SECTIONS)
def namespace(request):
    if request.param != "tinygrad_lite.distributed":
        yield request.param
        return
    mpi4py = mock.Mock()  # A process that has started MPI cannot launch the jobs of other tests.
    mpi4py.MPI.COMM_WORLD.Dup.return_value = mock.Mock(rank=0, size=1)
    with mock.patch.dict(sys.modules, {"mpi4py": mpi4py, "mpi4py.util": mpi4py.util}):
        yield request.param
    vars(tl).pop("distributed", None)


def test_the_reference_has_a_section_for_every_public_module(namespace):
    inner = {name for name, value in exported(pkgutil.resolve_name(namespace)).items() if inspect.ismodule(value)}
    assert {f"{namespace}.{name}" for name in inner - {"linalg"}} <= set(SECTIONS)


def test_the_reference_lists_every_public_name_and_no_other(namespace):
    assert listed(SECTIONS[namespace].split("\n### ")[0]) == sorted(exported(pkgutil.resolve_name(namespace)))


def test_the_reference_lists_every_public_method_and_no_other(namespace):
    values = exported(pkgutil.resolve_name(namespace))
    _, *parts = re.split(r"(?m)^### `(.*)`$", SECTIONS[namespace])
    tables = {values[name]: listed(table) for name, table in zip(parts[::2], parts[1::2], strict=True)}
    assert not [name for kind, names in tables.items() for name in names if not hasattr(kind, name)]
    tables.setdefault(tl.Tensor, dir(tl.Tensor))  # A Parameter's methods are listed under Tensor.
    for kind in filter(inspect.isclass, values.values()):
        assert set(methods(kind)) <= {name for base in kind.__mro__ for name in tables.get(base, ())}, kind


def test_every_public_name_and_method_has_a_docstring(namespace):
    values = exported(pkgutil.resolve_name(namespace))
    missing = [name for name, value in values.items() if not value.__doc__]
    for kind in filter(inspect.isclass, values.values()):
        missing += [f"{kind.__name__}.{name}" for name, member in methods(kind).items() if not inspect.getdoc(member)]
    assert not missing


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / (path or page.name)
    if not anchor or not target.is_file():
        return target.exists()
    headings = re.findall(r"(?m)^#+ (.*)", prose(target))
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"(?<!!)\[[^\]]*\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert not [link for link in links if not leads_somewhere(page, link)]


def test_the_readme_links_to_every_page():
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])]
