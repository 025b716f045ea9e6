"""What a method does with the attributes of `self`, as its bytecode shows."""

import dis
import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType
from typing import NamedTuple


class Use(NamedTuple):
    """One `self.name` in a method."""

    name: str
    is_assigned: bool
    can_be_skipped: bool
    """Whether a branch leads past it."""


def code_of(member: object) -> CodeType | None:
    """That of a class's method or property, under any decorators. Other members have none."""
    function = member.fget if isinstance(member, property) else member
    if not isinstance(function, FunctionType):
        return None
    return getattr(inspect.unwrap(function), "__code__", None)


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def names_in(code: CodeType) -> set[str]:
    """The attributes and globals that `code`, or a function within it, mentions."""
    return {name for each in with_nested(code) for name in each.co_names}


def uses_of_self(method: CodeType, nested: bool = False) -> Iterator[Use]:
    """Of its first argument, by any name. With `nested`, also in the functions within it."""
    if not method.co_argcount:
        return
    for code in with_nested(method) if nested else (method,):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        jumps = [(step.offset, step.argval) for step in steps if step.opcode in dis.hasjrel]
        for before, step in pairwise(steps):
            # Since Python 3.13, one instruction may load two variables.
            loaded = before.argval if type(before.argval) is tuple else (before.argval,)
            is_use = step.opname in ("STORE_ATTR", "LOAD_ATTR", "LOAD_METHOD")
            if is_use and loaded[-1:] == method.co_varnames[:1]:
                can_be_skipped = any(start < step.offset < end for start, end in jumps)
                yield Use(step.argval, step.opname == "STORE_ATTR", can_be_skipped)
