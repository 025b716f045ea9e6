"""The members of a set by id, of which only the most recently used need be in memory."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rlkit.multiagent.members import Member
from rlkit.policy import BasePolicy


class Roster(nn.Module):
    """Those in memory are its child modules. The others take its mode and device on return."""

    def __init__(self, limit: int | None) -> None:
        super().__init__()
        self.limit = limit
        self.members: dict[str, Member] = {}
        self.recent: dict[str, None] = {}
        """The ids in memory, the least recently used first."""
        self.moved_to: torch.device | None = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._files = 0

    def get(self, policy_id: str) -> BasePolicy:
        member = self.members[policy_id]
        policy = member.policy
        if policy is None or member.stored is not None:
            self._make_room(policy_id)
            policy = member.fetch().train(self.training)
            if self.moved_to is not None:
                policy.to(self.moved_to)
            self._modules[_child(policy_id)] = policy
            self.recent[policy_id] = None
        elif self.limit is not None:
            self.recent[policy_id] = self.recent.pop(policy_id)
        return policy

    def present(self) -> dict[str, BasePolicy]:
        """Those in memory. Asking does not count as a use."""
        return {name: m.policy for name, m in self.members.items() if m.policy is not None}

    def peek(self, policy_id: str, name: str, default: Any = None) -> Any:
        """A hyperparameter, counter or space of a policy, which stays on disk if it is there."""
        member = self.members[policy_id]
        if member.policy is None and member.facts:
            return member.assigned.get(name, member.facts.get(name, default))
        return getattr(member.policy or self.get(policy_id), name, default)

    def assign(self, policy_id: str, name: str, value: Any) -> None:
        member = self.members[policy_id]
        declared = member.cls.hyperparameters.get(name)
        if member.policy is None and declared is not None and not declared.fixed:
            member.assigned[name] = declared.check(value)
        else:
            setattr(member.policy or self.get(policy_id), name, value)

    def set_capture(self, capture: bool) -> None:
        for member in self.members.values():
            if member.cls.has_actor:
                member.arguments["capture"] = capture
                if member.policy is not None:
                    member.policy.capture = capture

    def add(self, policy_id: str, member: Member) -> None:
        if member.policy is not None:
            if self.limit is not None:
                self._check_unshared(policy_id, member.policy)
            self._make_room(policy_id)
            if self.moved_to is not None:
                member.policy.to(self.moved_to)
            self._modules[_child(policy_id)] = member.policy.train(self.training)
            self.recent[policy_id] = None
        self.members[policy_id] = member

    def drop(self, policy_id: str) -> None:
        self.members.pop(policy_id).discard()
        self._modules.pop(_child(policy_id), None)
        self.recent.pop(policy_id, None)

    def _make_room(self, policy_id: str) -> None:
        others = [other for other in self.recent if other != policy_id]
        while self.limit is not None and len(others) >= self.limit:
            oldest = others.pop(0)
            if self._folder is None:
                self._folder = tempfile.TemporaryDirectory(prefix="rlkit-policies-")
            self._files += 1
            member = self.members[oldest]
            member.put_away(member.fetch(), Path(self._folder.name, str(self._files)))
            del self._modules[_child(oldest)], self.recent[oldest]

    def _check_unshared(self, policy_id: str, policy: BasePolicy) -> None:
        taken = {id(parameter) for parameter in self.parameters()}
        if any(id(parameter) in taken for parameter in policy.parameters()):
            raise ValueError(
                f"The policy {policy_id!r} shares weights with another, and they would part on "
                "disk. Give it copies, or leave max_policies_in_memory out."
            )

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        probe = torch.empty(0, dtype=torch.int8, device=self.moved_to)
        if (device := fn(probe).device) != probe.device:
            self.moved_to = device
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_folder": None}


def _child(policy_id: str) -> str:
    """Ids such as "training" must not hide a module's own attributes."""
    return f"[{policy_id}]"
