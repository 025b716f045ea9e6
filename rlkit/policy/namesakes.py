"""Tells a user's own attribute from an inherited hyperparameter of the same name."""

import dis
import inspect
from collections.abc import Iterator
from itertools import pairwise
from numbers import Real
from types import CodeType

from rlkit.policy.global_generators import has_users_code


def has_own(cls: type, name: str, applier: str) -> bool:
    """Whether a user's class assigns `name` as it is built, and reads it, and so applies it itself.

    Args:
        applier: What applies the hyperparameter otherwise, in words.

    Raises:
        TypeError: The value is a class attribute, which could as well be a new default.
    """
    users = [vars(base) for base in cls.__mro__ if has_users_code(base)]
    if not any(_accesses(each, "LOAD_ATTR", name) for own in users for each in own.values()):
        return False
    builders = [own.get(method) for own in users for method in ("__init__", "build")]
    if any(_accesses(each, "STORE_ATTR", name) for each in builders):
        return True
    if any(isinstance(own.get(name), Real) for own in users):
        raise TypeError(
            f"{cls.__name__} sets {name}, which {applier} applies, and reads it too. If your code "
            f"applies it, declare {name} = hyperparameter(value, doc), and {applier} will not. If "
            f"you only log it, read self.settings()[{name!r}]."
        )
    return False


def _accesses(member: object, operation: str, name: str) -> bool:
    """Whether a method or property has this bytecode operation on `self.name`."""
    function = member.fget if isinstance(member, property) else member
    function = inspect.unwrap(function) if inspect.isfunction(function) else None
    if not inspect.isfunction(function):
        return False
    return any(
        access.opname == operation
        and access.argval == name
        # From Python 3.13 on, one instruction may load two variables.
        and (before.argval[-1:] if type(before.argval) is tuple else (before.argval,)) == ("self",)
        for code in _with_nested(function.__code__)
        if name in code.co_names
        for before, access in pairwise(dis.get_instructions(code))
    )


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
