"""What each line of a function may read or write, by its bytecode.

Only the names of instructions that every supported Python has are relied on. Any other instruction
ends a path, and what the path has led to then counts as used in full.
"""

import dis
import functools
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple


class Key(NamedTuple):
    """A constant subscript in a path."""

    value: object


Path = tuple[str | Key, ...]
"""The attributes and items that are taken at once from a value, as in `.algo["beta"]`."""


@dataclass
class Line:
    globals: list[tuple[str, Path]] = field(default_factory=list)
    cells: list[tuple[str, Path]] = field(default_factory=list)
    imports: list[tuple[str, tuple[str, ...]]] = field(default_factory=list)
    """Modules, each with the leading dots of a relative import, and the names taken from it."""
    attributes: set[str] = field(default_factory=set)
    """All names of attributes, of whatever object. Those that are `optional` need not exist."""
    optional: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    """The names that it assigns to, and "__setitem__" if it assigns to an item."""
    uncalled: set[str] = field(default_factory=set)
    """The globals with which it does anything else than call them."""
    may_fail: bool = False
    """Whether it has a branch that ends in `raise`. What that branch uses is left out."""


class Listing(NamedTuple):
    lines: dict[int | None, Line]
    paths: dict[int, Path]
    """For the offset of each read of an attribute: its name, and the path that follows."""


_READS = ("LOAD_ATTR", "LOAD_METHOD")
_VARIABLES = {*dis.haslocal, *dis.hasfree}


def _gives_constants(instructions: list[dis.Instruction], start: int) -> bool:
    """Whether the method that is read at `start` is called at once, with one or two constants."""
    for count in (1, 2):
        if instructions[start + count].opname != "LOAD_CONST":
            break
        call = instructions[start + count + 1]
        if call.opname in ("PRECALL", "CALL"):
            return call.arg == count
    return False


def _path(instructions: list[dis.Instruction], start: int) -> Path:
    path: list[str | Key] = []
    while start + 1 < len(instructions):
        this, following = instructions[start : start + 2]
        if this.opname in _READS and this.argval == "get" and _gives_constants(instructions, start):
            return (*path, Key(following.argval))
        if this.opname in _READS:
            path.append(this.argval)
            start += 1
        elif this.opname == "LOAD_CONST" and following.opname == "BINARY_SUBSCR":
            path.append(Key(this.argval))
            start += 2
        else:
            break
    return tuple(path)


def _line_of(instruction: dis.Instruction) -> int | None:
    return instruction.positions.lineno if instruction.positions else None


def _failure_branches(instructions: list[dis.Instruction]) -> set[int]:
    """The offsets that are reached only on the way to a `raise`, on a line that may also go on.

    Such is the message of an `assert`.
    """
    doomed: dict[int, int | None] = {}
    following = -1
    for each in reversed(instructions):
        targets = [following, each.argval] if each.opcode in dis.hasjrel else [following]
        leaves = any(word in each.opname for word in ("RETURN", "YIELD", "RERAISE"))
        raises = not leaves and all(doomed.get(at, -1) == _line_of(each) for at in targets)
        if raises or each.opname == "RAISE_VARARGS":
            doomed[each.offset] = _line_of(each)
        following = each.offset
    tests = (each for each in instructions if "JUMP" in each.opname and "IF" in each.opname)
    going_on = {_line_of(each) for each in tests if each.offset not in doomed}
    return {offset for offset, line in doomed.items() if line in going_on}


@functools.lru_cache(1024)
def listing(code: CodeType) -> Listing:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    lines: dict[int | None, Line] = defaultdict(Line)
    paths, failures = {}, _failure_branches(instructions)
    for number, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        line = lines[_line_of(instruction)]
        if operation.startswith(("STORE", "DELETE")) and "FAST" not in operation:
            line.stored.add(name if isinstance(name, str) else "__setitem__")
        if instruction.offset in failures:
            line.may_fail = True
        elif operation == "IMPORT_NAME":
            level, taken = (each.argval for each in instructions[number - 2 : number])
            line.imports.append(("." * level + name, taken or ()))
        elif instruction.opcode in dis.hasname and ("GLOBAL" in operation or "NAME" in operation):
            path = _path(instructions, number + 1) if operation.startswith("LOAD") else ()
            line.globals.append((name, path))
            if path or operation != "LOAD_GLOBAL" or not (instruction.arg or 0) & 1:
                line.uncalled.add(name)
        elif instruction.opcode in dis.hasname:
            path = paths[instruction.offset] = _path(instructions, number)
            match path:
                case ("__dict__", Key(str(attribute)), *_):  # it names an attribute after all
                    name = attribute
                    line.optional.add(name)
            line.attributes.add(name)
            if operation.startswith(("STORE", "DELETE")):
                line.optional.add(name)
        elif instruction.opcode in _VARIABLES:
            path = _path(instructions, number + 1) if operation == "LOAD_DEREF" else ()
            names = name if isinstance(name, tuple) else (name,)
            line.cells += [(each, path) for each in names if each in code.co_freevars]
        elif operation == "MATCH_CLASS":  # it reads attributes whose names are data
            line.attributes.add("__dict__")
    return Listing(dict(lines), paths)
