"""Bytecode analysis: the variables that each line reads, and the path of attributes and items that it follows.

`cfg.sizes["in"]` is an access to `cfg` with a path of two steps. A path ends at the first instruction that is not
understood here, and the value at its end then counts as used in full. So new bytecode costs precision, never safety.
"""

import dis
import enum
import functools
import types
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, NamedTuple


class Use(enum.Enum):
    """The last step of a path whose value is used in a special way, rather than passed on."""

    CALL = "is called"
    LENGTH = "is given to len"
    IDENTITY = "is replaced, or compared with None"
    REFLECTION = "has attributes read that no code names"


class Item(NamedTuple):
    """A constant subscript."""

    key: Hashable


# A string is an attribute.
type Path = tuple[str | Item | Use, ...]
type Scope = Literal["global", "free", "local", "import", "computed"]


class Access(NamedTuple):
    """A use of a variable, of an imported module, or of a computed value, whose name is empty."""

    scope: Scope
    name: str
    path: Path


@functools.lru_cache(maxsize=1024)
def accesses(code: types.CodeType) -> dict[int, list[Access]]:
    """The accesses on each line. Those of no line count towards the first."""
    lines: dict[int, list[dis.Instruction]] = defaultdict(list)
    found: dict[int, list[Access]] = defaultdict(list)
    for each in dis.get_instructions(code):
        lines[each.line_number or code.co_firstlineno].append(each)
    for line, instructions in lines.items():
        # A variable that the line itself assigns, as a comprehension does, cannot be looked up before the line runs.
        assigned = {name for each in instructions if "STORE_" in each.opname for name in _stored(each)}
        for block in _basic_blocks(instructions):
            found[line] += _block_accesses(block, assigned)
    return dict(found)


@functools.lru_cache(maxsize=1024)
def literal_argument(code: types.CodeType, offset: int) -> str | None:
    """The "k" of a call such as `getattr(x, "k")` or `getattr(x, "k", 0)` at this offset, if it is written out."""
    *_, block = _basic_blocks([each for each in dis.get_instructions(code) if each.offset <= offset])
    call = block.pop()
    if call.opname == "CALL" and call.arg == 3 and block and _pushes_one(block[-1]):
        block.pop()
    elif (call.opname, call.arg) != ("CALL", 2):
        return None
    return block[-1].argval if block and block[-1].opname == "LOAD_CONST" else None


def _basic_blocks(instructions: Sequence[dis.Instruction]) -> Iterator[list[dis.Instruction]]:
    """Runs of adjacent instructions that nothing jumps into."""
    block: list[dis.Instruction] = []
    end = None
    for each in instructions:
        if each.is_jump_target or each.offset != end:
            yield block
            block = []
        end = each.end_offset
        if each.opname != "EXTENDED_ARG":
            block.append(each)
    yield block


def _block_accesses(block: list[dis.Instruction], assigned: set[str]) -> Iterator[Access]:
    index = 0
    while index < len(block):
        first = block[index]
        if first.opname == "IMPORT_NAME":
            level = block[index - 2].argval if index >= 2 else 0
            yield Access("import", "." * level + first.argval, ())
        elif first.opname == "MATCH_CLASS" and (first.arg or block[index - 1].argval):
            yield Access("computed", "", (Use.REFLECTION,))
        scope, name = _variable(first)
        start = index + (scope != "computed")
        path, end = _path(block, start, first if scope != "computed" else None)
        if scope != "computed" and index and block[index - 1].argval == "len" and _ends_call(block, index - 1, end):
            path += (Use.LENGTH,)
        if scope != "local" or path:
            yield Access(scope, name, path)
        if path and (first.opname == "LOAD_NAME" or (scope in ("local", "free") and name in assigned)):
            yield Access("computed", "", path)
        index = max(end, index + 1)


def _variable(instruction: dis.Instruction) -> tuple[Scope, str]:
    """The variable that an instruction assigns, or leaves on top of the stack."""
    opname, name = instruction.opname, instruction.argval
    if "_GLOBAL" in opname or opname == "LOAD_NAME":
        return "global", name
    if opname.endswith("_DEREF"):
        return "free", name
    if "LOAD_FAST" in opname:
        return "local", name if isinstance(name, str) else name[-1]
    return "computed", ""


def _path(block: list[dis.Instruction], index: int, last: dis.Instruction | None) -> tuple[Path, int]:
    """The steps that follow the instruction `last`, and where they end."""
    path: Path = ()
    while True:
        opnames = [each.opname for each in block[index : index + 2]] + ["", ""]
        if last is not None and (last.opname.startswith(("STORE", "DELETE")) and "LOAD" not in last.opname):
            return (*path, Use.IDENTITY), index
        if last is not None and (_prepares_call(last) or opnames[0] == "PUSH_NULL"):
            return (*path, Use.CALL), index
        if last is not None and opnames[0].endswith("_NONE"):
            return (*path, Use.IDENTITY), index
        # `super().x` and `from m import x` take their owners from deeper in the stack.
        if opnames[0].endswith(("_ATTR", "IMPORT_FROM")) and (last is None or opnames[0] != "LOAD_SUPER_ATTR"):
            path, index = (*path, block[index].argval), index + 1
        elif last is not None and opnames[0] in ("LOAD_CONST", "LOAD_SMALL_INT") and opnames[1] == "BINARY_OP":
            if block[index + 1].argrepr != "[]":
                return path, index
            path, index = (*path, Item(block[index].argval)), index + 2
        else:
            return path, index
        last = block[index - 1]


def _prepares_call(instruction: dis.Instruction) -> bool:
    """These loads push a second value, for `self`, when a call follows."""
    return instruction.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_SUPER_ATTR") and bool((instruction.arg or 0) & 1)


def _ends_call(block: list[dis.Instruction], start: int, end: int) -> bool:
    """Whether what lies between is the only argument of the global that is loaded at `start`."""
    is_called = block[start].opname == "LOAD_GLOBAL" and _prepares_call(block[start])
    return is_called and end < len(block) and (block[end].opname, block[end].arg) == ("CALL", 1)


def _pushes_one(instruction: dis.Instruction) -> bool:
    is_load = instruction.opname.startswith("LOAD_") and "ATTR" not in instruction.opname
    return is_load and dis.stack_effect(instruction.opcode, instruction.arg) == 1


def _stored(instruction: dis.Instruction) -> tuple[str, ...]:
    names = instruction.argval
    if instruction.opname.endswith("_ATTR"):
        return ()
    return (names,) if not isinstance(names, tuple) else names[:1] if "LOAD" in instruction.opname else names
