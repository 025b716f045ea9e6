"""What the code of an env reads and assigns when it steps or resets."""

import dis
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from rlkit.env.resuming.kinds import by_class
from rlkit.methods import names_in, uses_of_self, with_nested

ENTRIES = (
    *("step", "reset", "observe", "state", "action_masks", "forward", "__call__"),
    # Those that the base classes of wrappers and envs call.
    *("observation", "observations", "action", "actions", "reward", "rewards", "reset_model"),
)
_VARIABLES = ("LOAD_GLOBAL", "LOAD_DEREF", "STORE_GLOBAL", "STORE_DEREF")


class Reading(NamedTuple):
    uses: list[tuple[str, ...]]
    """Each global or enclosed variable, followed by the attributes that are read from it."""
    names: set[str]
    imports: set[str]


@functools.lru_cache(maxsize=4096)
def read(code: types.CodeType) -> Reading:
    """Of `code`, and of the functions within it."""
    found = Reading([], names_in(code), set())
    for each in with_nested(code):
        in_chain = False
        for instruction in dis.get_instructions(each):
            name, operation = instruction.argval, instruction.opname
            if operation == "EXTENDED_ARG":
                continue
            if in_chain and operation in ("LOAD_ATTR", "LOAD_METHOD"):
                found.uses[-1] += (name,)
            elif in_chain := operation in _VARIABLES:
                found.uses.append((name,))
            elif operation == "IMPORT_NAME":
                found.imports.add(name)
    return found


@functools.lru_cache(maxsize=4096)
def assigned_by(method: types.CodeType) -> frozenset[str]:
    """The attributes of its first argument that it gives new values."""
    return frozenset(use.name for use in uses_of_self(method, nested=True) if use.is_assigned)


def functions_behind(thing: object) -> Iterator[types.FunctionType]:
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


def reachable(
    members: Callable[[str], Iterable[object]], entries: Iterable[str], skipped: Iterable[str] = ()
) -> Iterator[types.CodeType]:
    """The methods `entries`, and all that they name in turn, apart from those `skipped`."""
    waiting = list(entries)
    seen = {*waiting, *skipped}
    while waiting:
        for member in members(waiting.pop()):
            for function in functions_behind(member):
                yield function.__code__
                names = names_in(function.__code__)
                waiting += names - seen
                seen |= names


@by_class
def assigned_attributes(cls: type) -> frozenset[str]:
    """The attributes that stepping or resetting an object of this class may give new values."""
    found = reachable(lambda name: [vars(b).get(name) for b in cls.__mro__], ENTRIES, ["__init__"])
    return frozenset(name for method in found for name in assigned_by(method))
