"""Shows cheaply that nobody has patched the library's own classes.

Comparing their hundred or so members would add a good part to the time of a small call. CPython has the same problem
with its method cache, and so keeps a version in each class, which it drops when the class or a base is assigned to.
"""

import ctypes
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from tinygrad_lite.jit.conditions import Condition

type Members = Mapping[type, Mapping[str, Any]]

_VERSION_OFFSET = 48 * ctypes.sizeof(ctypes.c_void_p)  # Of `tp_version_tag` in `PyTypeObject`.


def unpatched(members: Members) -> Iterator[Condition]:
    """Conditions that these classes still have these members. Only when a version has changed are they compared."""
    bases = {base for kind in members for base in kind.__mro__[1:]}
    for kind in members.keys() - bases:
        lineage = {base: members[base] for base in kind.__mro__ if base in members}
        if _has_versions() and (version := _version(kind)).value:
            yield "({}.value == {} or {}({}))", version, version.value, _are_same, lineage
        else:
            yield "{}({})", _are_same, lineage


def _are_same(members: Members) -> bool:
    # Copying or pickling an instance leaves `__slotnames__` in its class.
    return all(
        vars(kind).keys() - {"__slotnames__"} == old.keys() - {"__slotnames__"}
        and all(vars(kind)[name] is member for name, member in old.items())
        for kind, old in members.items()
    )


def _version(kind: type) -> ctypes.c_uint:
    """A live view of the version of a class, which is 0 while it has none."""
    hasattr(kind, "forward")  # Any look-up gives it one.
    return ctypes.c_uint.from_address(id(kind) + _VERSION_OFFSET)


@functools.cache
def _has_versions() -> bool:
    """Whether this interpreter keeps versions where we look, which it does not promise."""
    base: Any = type("Base", (), {})
    derived = type("Derived", (base,), {})
    before = _version(derived).value
    base.forward = None
    return 0 != before != _version(derived).value != 0
