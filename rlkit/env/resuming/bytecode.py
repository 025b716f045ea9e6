"""What the code of an env reads and assigns when it steps or resets."""

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from rlkit.env.resuming.kinds import by_class

ENTRIES = frozenset(
    (
        *("step", "reset", "observe", "state", "action_masks", "forward", "__call__"),
        # Those that the base classes of wrappers and envs call.
        *("observation", "observations", "action", "actions", "reward", "rewards", "reset_model"),
    )
)
_VARIABLES = ("LOAD_GLOBAL", "LOAD_DEREF", "STORE_GLOBAL", "STORE_DEREF")


class Reading(NamedTuple):
    uses: list[tuple[str, ...]]
    """Each global or enclosed variable, followed by the attributes that are read from it."""
    names: set[str]
    imports: set[str]
    assigned: set[str]
    """The attributes of `self` that it gives new values."""


@functools.lru_cache(maxsize=4096)
def read(code: types.CodeType) -> Reading:
    found = Reading([], set(code.co_names), set(), set())
    in_chain, before = False, None
    for instruction in dis.get_instructions(code):
        name, operation = instruction.argval, instruction.opname
        if operation == "EXTENDED_ARG":
            continue
        if in_chain and operation in ("LOAD_ATTR", "LOAD_METHOD"):
            found.uses[-1] += (name,)
        elif in_chain := operation in _VARIABLES:
            found.uses.append((name,))
        elif operation == "IMPORT_NAME":
            found.imports.add(name)
        elif operation == "STORE_ATTR" and before == "self":
            found.assigned.add(name)
        before = name[-1] if type(name) is tuple and name else name  # Two loads may be fused.
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = read(constant)
            found.uses.extend(inner.uses)
            for ours, theirs in zip(found[1:], inner[1:], strict=True):
                ours.update(theirs)
    return found


def functions_behind(thing: Any) -> Iterator[types.FunctionType]:
    """The Python functions that a method, a property, a partial or a decorated function runs."""
    if isinstance(thing, functools.partial):
        yield from functions_behind(thing.func)
    elif isinstance(thing, property):
        yield from functions_behind(thing.fget)
    elif isinstance(thing, types.MethodType | staticmethod | classmethod):
        yield from functions_behind(thing.__func__)
    elif isinstance(thing, types.FunctionType):
        yield thing
        yield from functions_behind(vars(thing).get("__wrapped__"))


@by_class
def assigned_attributes(cls: type) -> frozenset[str]:
    """The attributes that stepping or resetting an object of this class may give new values."""
    assigned: set[str] = set()
    seen, waiting = {*ENTRIES, "__init__"}, list(ENTRIES)
    while waiting:
        name = waiting.pop()
        for base in cls.__mro__:
            for function in functions_behind(vars(base).get(name)):
                reading = read(function.__code__)
                assigned |= reading.assigned
                waiting += reading.names - seen
                seen |= reading.names
    return frozenset(assigned)
