"""Tells a user's own attribute from an inherited hyperparameter of the same name."""

from collections.abc import Iterable
from numbers import Real

from rlkit.methods import Use, code_of, names_in, uses_of_self
from rlkit.policy.global_generators import has_users_code


def has_own(cls: type, name: str, applier: str) -> bool:
    """Whether a user's class assigns `name` as it is built, and reads it, and so applies it itself.

    Args:
        applier: What applies the hyperparameter otherwise, in words.

    Raises:
        TypeError: The value is a class attribute, which could as well be a new default.
    """
    users = [vars(base) for base in cls.__mro__ if has_users_code(base)]
    members = [each for own in users for each in own.values()]
    if all(use.is_assigned for use in _uses(members, name)):
        return False
    builders = [own.get(method) for own in users for method in ("__init__", "build")]
    if any(use.is_assigned for use in _uses(builders, name)):
        return True
    if any(isinstance(own.get(name), Real) for own in users):
        raise TypeError(
            f"{cls.__name__} sets {name}, which {applier} applies, and reads it too. If your code "
            f"applies it, declare {name} = hyperparameter(value, doc), and {applier} will not. If "
            f"you only log it, read self.settings()[{name!r}]."
        )
    return False


def _uses(members: Iterable[object], name: str) -> list[Use]:
    """Those of `self.name`. Disassembling is slow, so methods without that word are passed over."""
    codes = filter(None, map(code_of, members))
    methods = [code for code in codes if name in names_in(code)]
    return [use for code in methods for use in uses_of_self(code, nested=True) if use.name == name]
