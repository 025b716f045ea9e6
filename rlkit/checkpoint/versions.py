"""Brings the saved state of an older version of a class up to the present one.

A class declares `_version` and `_migrate` for the state that its own body keeps. Each of its bases
does the same for theirs, so neither needs to know when the other changes.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from rlkit.checkpoint import classes
from rlkit.checkpoint.paths import Path, show
from rlkit.errors import CheckpointError
from rlkit.methods import code_of, names_in, uses_of_self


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
    bases = {base: classes.short_name(base) for base in cls.__mro__[::-1] if _is_versioned(base)}
    old = [base for base, name in bases.items() if saved.get(name, 1) < present.get(name, 1)]

    def migrate(obj: object, state: object) -> None:
        for base in old:
            version = saved.get(bases[base], 1)
            try:
                vars(base)["_migrate"](obj, state, version)
            except Exception as error:
                raise CheckpointError(
                    f"{base.__name__}._migrate failed on version {version} of {show(path)} "
                    f"({type(error).__name__}: {error})."
                ) from error

    return migrate if old else None


def attributes_to_keep(cls: type, missing: list[str], extra: list[str], path: Path) -> set[str]:
    """Of the attributes that an object has and its file lacks, those that keep their value.

    They are the ones that the constructor sets. Any other appeared after the save. `extra` are in
    the file alone.
    """
    owners = {name: owner for name in missing if (owner := _constructed(cls).get(name))}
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
    required = _constructed(cls, always=True)
    for name in sorted(required.keys() - {*saved} - classes.opted_out(cls)):
        if not hasattr(cls, name):
            raise _missing(required[name], name, path)


def _missing(owner: type, name: str, path: Path, beside: str = "") -> CheckpointError:
    if classes.is_ours(owner):
        return CheckpointError(f"it is incomplete: {show((*path, name))} is missing.")
    return CheckpointError(
        f"{show((*path, name))} is missing{beside}. Raise {owner.__name__}._version, and set "
        f"state[{name!r}] in its `_migrate(self, state, version)`."
    )


@functools.lru_cache(maxsize=256)
def _constructed(cls: type, always: bool = False) -> dict[str, type]:
    """The attributes that a constructor, or a method that it calls, assigns, each with its class.

    With `always`, only those that a constructor itself assigns, where no branch skips it.
    """
    owners: dict[str, type] = {}
    methods = ["__init__", "__post_init__"]
    for method in methods:  # It grows meanwhile.
        for base in cls.__mro__:
            code = code_of(vars(base).get(method))
            if code is None or base.__module__.startswith("torch."):
                continue
            owners = dict.fromkeys(vars(base).get("__dataclass_fields__", ()), base) | owners
            for name, is_assigned, can_be_skipped in uses_of_self(code):
                if is_assigned and not (always and can_be_skipped):
                    owners.setdefault(name, base)
                elif not always and name not in methods:
                    methods.append(name)
    return owners


def _mentioned(cls: type) -> set[str]:
    """Every attribute name in the code of a class and its bases."""
    members = [member for base in cls.__mro__ for member in vars(base).values()]
    fields = getattr(cls, "__dataclass_fields__", ())
    return {*fields, *(name for code in map(code_of, members) if code for name in names_in(code))}
