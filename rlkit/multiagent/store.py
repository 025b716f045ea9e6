"""The members of a set by id, of which only the most recently used need be in memory."""

import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol, Self
from uuid import uuid4

import torch
from torch import Tensor, nn

from rlkit import checkpoint
from rlkit.checks import check_optional_count
from rlkit.multiagent.members import Member
from rlkit.policy import BasePolicy
from rlkit.spelling import suggestion


class Playing(Protocol):
    def playing(self) -> set[str]:
        """The ids of the policies that have a seat in an open episode."""


class PolicyStore(nn.Module):
    """Which policies there are, which of them learn, and where each is kept.

    Those in memory are its child modules. The others take its mode and device when they return.
    A removed policy stays among `members` until its open episodes have ended.
    """

    def __init__(self, limit: int | None) -> None:
        super().__init__()
        self.limit = check_optional_count("max_policies_in_memory", limit)
        self.members: dict[str, Member] = {}
        self.serials: dict[str, int] = {}
        """For each present policy, a number that tells it from earlier ones of the same id."""
        self.trained: tuple[str, ...] = ()
        self.revision = 0
        """Rises with each change of the members, the trained ones or the mappings."""
        self.recent: dict[str, None] = {}
        """The ids in memory, the least recently used first."""
        self.placement: dict[str, Any] = {}
        """`device` and `capture` for the policies that are yet to be built."""
        self.rollouts: weakref.WeakSet[Playing] = weakref.WeakSet()
        self.on_arrival: Callable[[str, BasePolicy], None] | None = None
        """Called with each policy that comes into memory."""
        self._past_steps = 0
        self._moved_to: torch.device | None = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    # Membership

    def add(self, policy_id: str, member: Member, train: bool) -> None:
        if train:
            member.check_learns(policy_id)
        self.put(policy_id, member)
        self.revision += 1
        self.serials[policy_id] = self.revision
        self.trained += (policy_id,) * train
        self._past_steps -= member.policy.gradient_steps if member.policy else 0

    def remove(self, policy_id: str) -> None:
        self._past_steps += self.peek(policy_id, "gradient_steps")
        self.trained = tuple(other for other in self.trained if other != policy_id)
        del self.serials[policy_id]
        self.revision += 1
        self.drop_retired()

    def drop_retired(self) -> None:
        """Let go of the removed policies whose last episodes have ended."""
        if len(self.members) > len(self.serials):
            playing = {name for rollout in self.rollouts for name in rollout.playing()}
            for policy_id in self.members.keys() - self.serials.keys() - playing:
                self.drop(policy_id)

    def train_only(self, ids: list[str]) -> None:
        for policy_id in ids:
            self.check_id(policy_id)
            self.members[policy_id].check_learns(policy_id)
        self.trained = tuple(policy_id for policy_id in self.serials if policy_id in ids)
        self.revision += 1

    def check_id(self, policy_id: object, kind: type[Exception] = ValueError) -> None:
        if not isinstance(policy_id, str) or policy_id not in self.serials:
            hint = suggestion(str(policy_id), list(self.serials))
            raise kind(f"There is no policy {policy_id!r}; there are {list(self.serials)}.{hint}")

    def check_new(self, policy_id: object) -> None:
        if not isinstance(policy_id, str) or not policy_id or set(policy_id) & set("./"):
            raise ValueError(f"A policy's id is a string with no '.' or '/', not {policy_id!r}.")
        if policy_id in self.serials:
            raise ValueError(f"There is already a policy {policy_id!r}. Choose another id.")
        self.drop_retired()
        if policy_id in self.members:
            raise ValueError(
                f"The removed policy {policy_id!r} is still finishing its episodes. Choose another "
                "id, or call collector.reset_env() first."
            )

    def membership(self) -> dict[str, Any]:
        """All but the policies themselves, as plain values."""
        counts = {"revision": self.revision, "past_steps": self._past_steps}
        return {"serials": self.serials, "trained": list(self.trained), **counts}

    def set_membership(self, tree: Mapping[str, Any]) -> None:
        """Take another store's `membership`, for the members that are here."""
        self.serials = {name: n for name, n in tree["serials"].items() if name in self.members}
        self.trained = tuple(name for name in tree["trained"] if name in self.members)
        self._past_steps = tree["past_steps"]
        # It never repeats, so that whoever follows the set notices.
        self.revision = max(self.revision + 1, tree["revision"])

    @property
    def gradient_steps(self) -> int:
        return self._past_steps + sum(self.peek(name, "gradient_steps") for name in self.serials)

    # Memory and disk

    def get(self, policy_id: str) -> BasePolicy:
        """The policy, which is loaded if it is on disk."""
        member = self.members[policy_id]
        if member.policy is None or member.stored is not None:
            self._make_room(policy_id)
            return self._adopt(policy_id, member.fetch())
        if self.limit is not None:
            self.recent[policy_id] = self.recent.pop(policy_id)
        return member.policy

    def present(self) -> dict[str, BasePolicy]:
        """Those in memory. Asking does not count as a use."""
        return {name: m.policy for name, m in self.members.items() if m.policy is not None}

    def peek(self, policy_id: str, name: str, default: object = None) -> Any:
        """A hyperparameter, counter or space of a policy, which stays on disk if it is there."""
        member = self.members[policy_id]
        if member.policy is None and member.facts:
            return member.assigned.get(name, member.facts.get(name, default))
        declared = member.cls.hyperparameters.get(name)
        attribute = name if declared is None else declared.attribute
        return getattr(member.policy or self.get(policy_id), attribute, default)

    def assign(self, policy_id: str, name: str, value: object) -> None:
        """Set a hyperparameter of a policy, which stays on disk if it is there."""
        member = self.members[policy_id]
        declared = member.cls.hyperparameters[name]
        if member.policy is None and not declared.fixed:
            member.assigned[name] = declared.check(value)
        else:
            setattr(member.policy or self.get(policy_id), name, value)

    def set_capture(self, capture: bool) -> None:
        self.placement["capture"] = capture
        for member in self.members.values():
            if member.cls.has_actor:
                member.arguments["capture"] = capture
                if member.policy is not None:
                    member.policy.capture = capture

    def put(self, policy_id: str, member: Member) -> None:
        """Keep a member, with no change to who is present or trained."""
        if member.policy is not None:
            self._check_unshared(policy_id, member.policy)
            self._make_room(policy_id)
            self._adopt(policy_id, member.policy)
        elif self.limit is not None and isinstance(member.stored, bytes):
            (path := self._new_file()).write_bytes(member.stored)
            member.stored = path
        self.members[policy_id] = member

    def drop(self, policy_id: str) -> None:
        self.members.pop(policy_id).discard()
        self._modules.pop(_child(policy_id), None)
        self.recent.pop(policy_id, None)

    def _adopt(self, policy_id: str, policy: BasePolicy) -> BasePolicy:
        if self._moved_to is not None:
            policy.to(self._moved_to)
        self._modules[_child(policy_id)] = policy.train(self.training)
        self.recent[policy_id] = None
        if self.on_arrival is not None:
            self.on_arrival(policy_id, policy)
        return policy

    def _make_room(self, policy_id: str) -> None:
        others = [other for other in self.recent if other != policy_id]
        while self.limit is not None and len(others) >= self.limit:
            oldest = others.pop(0)
            self.members[oldest].put_away(self._new_file())
            del self._modules[_child(oldest)], self.recent[oldest]

    def _new_file(self) -> Path:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="rlkit-policies-")
        return Path(self._folder.name, uuid4().hex)

    def _check_unshared(self, policy_id: str, policy: BasePolicy) -> None:
        if any(policy is other for other in self.children()):
            raise ValueError(
                f"{policy_id!r} must be a policy of its own. Add a copy.deepcopy of one, or map "
                "several agents to one id."
            )
        if self.limit is not None and {*self.parameters()} & {*policy.parameters()}:
            raise ValueError(
                f"The policy {policy_id!r} shares weights with another, and they would part on "
                "disk. Give it copies, or leave max_policies_in_memory out."
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = torch.empty(0, dtype=torch.int8, device=self._moved_to)
        if (device := fn(probe).device) != probe.device:
            self._moved_to = device
        return super()._apply(fn, recurse)

    # Saving and copying

    def pack(self) -> dict[str, Any]:
        """Each member is a checkpoint within the checkpoint, so none is built to be saved."""
        members = {
            name: {"recipe": each.recipe, "state": each.state(), "assigned": each.assigned}
            for name, each in self.members.items()
        }
        return {"members": members, **self.membership()}

    def unpack(self, tree: Mapping[str, Any], members: dict[str, Member]) -> None:
        """Keep just these `members`, and load into each what `pack` gave for its id."""
        for name in [name for name, each in self.members.items() if each is not members.get(name)]:
            self.drop(name)
        for name, member in members.items():
            if name not in self.members:
                self.put(name, member)
            saved = tree["members"][name]
            member.discard()
            member.stored, member.assigned = saved["state"], dict(saved["assigned"])
            self.get(name)  # verifies it, and sends the surplus to disk
        self.members = members
        self.set_membership(tree)
        for name in tree["serials"].keys() - members.keys():  # as if it had been removed
            with checkpoint.read(tree["members"][name]["state"]) as left_out:
                self._past_steps += left_out.attributes().get("gradient_steps", 0)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_folder": None, "rollouts": None, "on_arrival": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "rollouts": weakref.WeakSet()})


def _child(policy_id: str) -> str:
    """Ids such as "training" must not hide a module's own attributes."""
    return f"[{policy_id}]"
