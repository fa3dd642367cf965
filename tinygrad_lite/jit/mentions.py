"""Reads bytecode for what it may do with the objects within its reach."""

import dis
import itertools
import re
import types
from collections.abc import Iterator

# With these, code can read attributes that it does not name.
_REFLECTION = {"getattr", "vars", "__dict__", "globals", "eval", "asdict", "astuple", "attrgetter", "__getattribute__"}
_FORMATTERS = {"format", "format_map", "vformat"}
_SPELLERS = _FORMATTERS | {"str", "repr", "ascii", "__str__", "__repr__"}
_COMPARERS = {"eq", "ne", "__eq__", "__ne__", "index", "count", "contains"}
# The instructions of `type(x).__name__` and `x.__class__.__name__`, which are common in messages.
_CLASS_NAME = re.compile(r"\b(type LOAD_\w+ (PRECALL )?CALL|__class__) __(qual)?name__")


class Mentions:
    """What all the code that has been read so far may do. When in doubt, it may."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.user_names: set[str] = set()
        self.reflects = False  # It reads attributes that it does not name.
        self.compares = False  # It asks whether two objects are equal.
        self.spells = False  # It turns an object into text.
        self.constructs = False  # It calls the class of an instance.

    def read(self, code: types.CodeType) -> None:
        """Take note of a user's code."""
        instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        self.names.update(code.co_names)
        self.user_names.update(code.co_names)
        self.reflects |= not _REFLECTION.isdisjoint(code.co_names) or uses([code], "MATCH_CLASS")
        self.compares |= not _COMPARERS.isdisjoint(code.co_names) or any(map(_tests_equality, instructions))
        self.spells |= _makes_text(instructions)
        # The methods that `dataclass` writes look at classes, but call none.
        self.constructs |= code.co_filename != "<string>" and _takes_a_class(instructions)
        for owner, method in itertools.pairwise(instructions):
            if method.opname in ("LOAD_ATTR", "LOAD_METHOD") and method.argval in _FORMATTERS:
                self._read_template(
                    owner.argval if owner.opname == "LOAD_CONST" and not method.is_jump_target else None
                )

    def read_builtin(self, method: types.BuiltinMethodType) -> None:
        """Take note of a native method that is held already bound, so that no code has to name it."""
        self.compares |= method.__name__ in _COMPARERS
        if method.__name__ == "__subclasses__":
            self.names.add(method.__name__)
        elif isinstance(method.__self__, str) and method.__name__ in _FORMATTERS:
            self._read_template(method.__self__)

    def _read_template(self, template: object) -> None:
        """A template such as "{0.rate}" names attributes, and one that is not known may name any."""
        if isinstance(template, str):
            self.names.update(re.findall(r"\.(\w+)", template))
        else:
            self.reflects = True


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """This code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


def uses(codes: list[types.CodeType], instruction: str) -> bool:
    """Whether any of this code has an instruction of that name."""
    return any(dis.opmap[instruction] in code.co_code[::2] for code in codes)


def global_names(codes: list[types.CodeType]) -> set[str]:
    """The globals that code reads or assigns, whether or not they exist: a new one may come to hide a builtin."""
    names = {each.argval for code in codes for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    if any("globals" in code.co_names for code in codes):
        names |= {each for code in codes for each in code.co_consts if isinstance(each, str)}
    return names


def _tests_equality(instruction: dis.Instruction) -> bool:
    is_comparison = instruction.opname == "COMPARE_OP" and instruction.argval in ("==", "!=")
    return is_comparison or instruction.opname == "CONTAINS_OP"


def _makes_text(instructions: list[dis.Instruction]) -> bool:
    """Whether code turns an object into text, other than for the message of an error that it raises."""
    raises = [each.positions for each in instructions if each.opname == "RAISE_VARARGS" and each.positions]
    messages = {line for each in raises for line in range(each.lineno or 0, (each.end_lineno or 0) + 1)}
    return any(
        each.opname.startswith("FORMAT_") or (each.opcode in dis.hasname and each.argval in _SPELLERS)
        for each in instructions
        if not each.positions or each.positions.lineno not in messages
    )


def _takes_a_class(instructions: list[dis.Instruction]) -> bool:
    """Whether code gets the class of an instance for more than its name, as in `type(self)()`."""
    steps = " ".join(each.argval if each.opcode in dis.hasname else each.opname for each in instructions)
    return not {"type", "__class__"}.isdisjoint(_CLASS_NAME.sub("", steps).split())
