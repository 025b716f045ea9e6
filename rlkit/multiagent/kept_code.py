"""The user's code that a set's checkpoints need, kept so that it can go back to any of them."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from rlkit.multiagent.matchmaking import Signature
from rlkit.multiagent.members import Member
from rlkit.policy import BasePolicy


class _Former(NamedTuple):
    cls: type[BasePolicy]
    arguments: dict[str, Any]


class KeptCode:
    """Filled whenever a set is saved or loaded. A member is known by its id and its serial."""

    def __init__(self) -> None:
        self.mappings: dict[tuple[str, Signature], Callable[..., str]] = {}
        """By the name of the attribute, and the signature."""
        self._members: dict[tuple[str, int | None], _Former] = {}
        self._policies: weakref.WeakValueDictionary[tuple[str, int | None], BasePolicy] = (
            weakref.WeakValueDictionary()
        )

    def keep(self, policy_id: str, serial: int | None, member: Member, is_copy: bool) -> None:
        """A copy, of which self-play makes ever more, has the code of its original."""
        if member.policy is not None:
            self._policies[policy_id, serial] = member.policy
        if not is_copy and (member.recipe["slots"] or member.recipe["algorithm"] is None):
            self._members[policy_id, serial] = _Former(member.cls, member.arguments)

    def code_of(self, policy_id: str, serial: int | None) -> _Former | None:
        return self._members.get((policy_id, serial))

    def policy(self, policy_id: str, serial: int | None) -> BasePolicy | None:
        """The very object, if the user still holds it."""
        return self._policies.get((policy_id, serial))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a set, such as a worker's, starts with no past."""
        return type(self), ()
