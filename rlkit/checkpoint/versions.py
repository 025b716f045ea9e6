"""Brings the saved state of an older version of a class up to the present one.

A class declares `_version` and `_migrate` for the state that its own body keeps. Each of its bases
does the same for theirs, so neither needs to know when the other changes.
"""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterable
from typing import Any

from rlkit.checkpoint import classes
from rlkit.checkpoint.paths import Path, show
from rlkit.errors import CheckpointError

_CONSTRUCTORS = ("__init__", "__post_init__")


def declared(cls: type) -> dict[str, int]:
    """The versions above 1 of a class and its bases, by stored name."""
    found = {}
    for base in cls.__mro__:
        version = vars(base).get("_version", 1)
        if _is_versioned(base) and version != 1:
            if type(version) is not int or version < 1:
                raise TypeError(f"{base.__name__}._version must be 1 or more, not {version!r}.")
            found[classes.short_name(base)] = version
    return found


def _is_versioned(cls: type) -> bool:
    # PyTorch's layers have a `_version` too, for their state dicts, and no `_migrate`.
    return "_migrate" in vars(cls)


def migration(cls: type, saved: object, path: Path) -> Callable[[Any, Any], None] | None:
    """The function of `(obj, state)` that updates state of the `saved` versions, if it is old."""
    if type(saved) is not dict or not all(type(n) is int and n > 1 for n in saved.values()):
        raise ValueError("versions must be whole numbers above 1")
    present, dropped = declared(cls), getattr(cls, "_former_bases", ())
    for name, version in saved.items():
        if name not in dropped and version > present.get(name, 1):
            raise CheckpointError(
                f"{show(path)} was saved by version {version} of {name[:200]}, and the code here "
                f"has version {present.get(name, 1)}. Upgrade the code that defines it."
            )
    old = [
        (base, version)
        for base in reversed(cls.__mro__)
        if _is_versioned(base)
        and (version := saved.get(name := classes.short_name(base), 1)) < present.get(name, 1)
    ]

    def migrate(obj: object, state: object) -> None:
        for base, version in old:
            try:
                vars(base)["_migrate"](obj, state, version)
            except Exception as error:
                raise CheckpointError(
                    f"{base.__name__}._migrate failed on version {version} of {show(path)} "
                    f"({type(error).__name__}: {error})."
                ) from error

    return migrate if old else None


def attributes_to_keep(
    cls: type, missing: Iterable[str], extra: Iterable[str], path: Path
) -> set[str]:
    """Of the attributes that an object has and its file lacks, those that keep their value.

    They are the ones that the constructor sets. Any other appeared after the save. `extra` are in
    the file alone.
    """
    owners = {name: owner for name in missing if (owner := _constructed_by(cls, name))}
    # An attribute that the code no longer mentions, beside a new one, may have been renamed.
    gone = [name for name in extra if owners and name not in _mentioned(cls)]
    for name, owner in owners.items():
        if gone:
            raise _missing(owner, name, path, f", and the code no longer uses {gone[0][:80]!r}")
        if classes.is_ours(owner) or _is_versioned(owner):
            raise _missing(owner, name, path)
    return set(owners)


def check_complete(cls: type, saved: Iterable[str], path: Path) -> None:
    """For an object that is made without its constructor, so that only the file can fill it."""
    required = _required(cls)
    for name in sorted(required.keys() - {*saved}):
        raise _missing(required[name], name, path)


@functools.lru_cache(maxsize=256)
def _required(cls: type) -> dict[str, type]:
    names = [name for name in _mentioned(cls) - classes.opted_out(cls) if not hasattr(cls, name)]
    return {name: owner for name in names if (owner := _constructed_by(cls, name, always=True))}


def _missing(owner: type, name: str, path: Path, beside: str = "") -> CheckpointError:
    if classes.is_ours(owner):
        return CheckpointError(f"it is incomplete: {show((*path, name))} is missing.")
    return CheckpointError(
        f"{show((*path, name))} is missing{beside}. Raise {owner.__name__}._version, and set "
        f"state[{name!r}] in its `_migrate(self, state, version)`."
    )


def _constructed_by(cls: type, name: str, always: bool = False) -> type | None:
    """The class whose constructor, or a method that it calls, assigns the attribute `name`."""
    waiting, seen = list(_CONSTRUCTORS), set(_CONSTRUCTORS)
    while waiting:
        method = waiting.pop(0)
        for base in cls.__mro__:
            code = _code_of(vars(base).get(method))
            if code is None or base.__module__.startswith("torch."):
                continue
            if name in vars(base).get("__dataclass_fields__", ()):
                return base
            if _assigns(code, name, always):
                return base
            if not always:
                called = [each for each in _read_from_self(code) if each not in seen]
                waiting += called
                seen.update(called)
    return None


def _read_from_self(code: types.CodeType) -> list[str]:
    """The names in `self.name`. Another object's method may be called the same as one of ours."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    return [
        step.argval
        for before, step in itertools.pairwise(steps)
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and _loads_self(before, code)
    ]


def _loads_self(step: dis.Instruction, code: types.CodeType) -> bool:
    # Since Python 3.13, one instruction may load two variables.
    loaded = step.argval if type(step.argval) is tuple else (step.argval,)
    return loaded[-1:] == code.co_varnames[:1]


def _assigns(code: types.CodeType, name: str, always: bool) -> bool:
    """Whether a method has `self.name = ...`. With `always`, on a path that no branch skips."""
    if name not in code.co_names or not code.co_argcount:
        return False
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    jumps = [(step.offset, step.argval) for step in steps if step.opcode in dis.hasjrel]
    for before, step in itertools.pairwise(steps):
        if (step.opname, step.argval) == ("STORE_ATTR", name) and _loads_self(before, code):
            skipped = any(start < step.offset < end for start, end in jumps)
            if not (always and skipped):
                return True
    return False


def _code_of(member: object) -> types.CodeType | None:
    function = member.fget if isinstance(member, property) else member
    if not isinstance(function, types.FunctionType):
        return None
    return getattr(inspect.unwrap(function), "__code__", None)


def _mentioned(cls: type) -> set[str]:
    """Every attribute name in the code of a class and its bases."""
    members = [member for base in cls.__mro__ for member in vars(base).values()]
    codes = [code for member in members if (code := _code_of(member))]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    fields = getattr(cls, "__dataclass_fields__", ())
    return {*fields, *(name for code in codes for name in code.co_names)}
