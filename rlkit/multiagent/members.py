"""One policy of a set, which may be in memory or on disk."""

import copy
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rlkit import checkpoint
from rlkit.multiagent.building import build
from rlkit.policy import BasePolicy
from rlkit.policy.saved_defaults import saved_defaults

# Kept in memory, with the hyperparameters, so that a run can read them without loading the policy.
_FACTS = (
    *("gradient_steps", "observation_space", "action_space", "on_policy"),
    *("rollout_steps", "learning_starts", "train_every", "state_space"),
)


class Member:
    """A policy, or else what builds it again and its `stored` checkpoint: a file or bytes."""

    def __init__(
        self, cls: type[BasePolicy], arguments: dict[str, Any], recipe: dict[str, Any]
    ) -> None:
        self.cls, self.arguments, self.recipe = cls, arguments, recipe
        self.policy: BasePolicy | None = None
        self.stored: Path | bytes | None = None
        self.facts: dict[str, Any] = {}
        self.assigned: dict[str, Any] = {}
        """Hyperparameters that were set while it was on disk."""
        self.evaluators: dict[bool, Any] = {}

    @classmethod
    def of(cls, policy: BasePolicy) -> "Member":
        member = cls(type(policy), dict(policy._arguments), policy.recipe())
        member.policy = policy
        return member

    @property
    def learns(self) -> bool:
        return self.cls.learn is not BasePolicy.learn or self.cls.update is not BasePolicy.update

    def check_learns(self, policy_id: str) -> None:
        if not self.learns:
            raise ValueError(f"{policy_id!r} is a {self.cls.__name__}, which cannot be trained.")

    def fetch(self) -> BasePolicy:
        """The policy, built if need be, with its stored state and later assignments."""
        with nullcontext() if self.stored is None else checkpoint.read(self.stored) as saved:
            if (policy := self.policy) is None:
                settings = saved.attributes() if saved else self.recipe.get("settings", {})
                with saved_defaults(self.cls, settings):
                    policy = build(self.cls, self.arguments, 0)
            if saved:
                saved.restore(policy)
        for name, value in self.assigned.items():
            setattr(policy, name, value)
        self.discard()
        self.policy, self.assigned = policy, {}
        return policy

    def put_away(self, path: Path) -> None:
        policy = self.fetch()
        path.write_bytes(self.state())
        self.facts = {name: getattr(policy, name) for name in _FACTS if hasattr(policy, name)}
        self.facts.update(policy.settings())
        self.policy, self.stored, self.evaluators = None, path, {}

    def state(self) -> bytes:
        """Its checkpoint."""
        if self.stored is not None:
            return self.stored.read_bytes() if isinstance(self.stored, Path) else self.stored
        policy = self.fetch()
        policy.refresh()
        return checkpoint.save(policy)

    def on_cpu(self) -> "Member":
        """A copy to pickle for a process that may have no GPU."""
        moved = copy.copy(self)
        if "device" in self.arguments:
            moved.arguments = {**self.arguments, "device": "cpu"}
        if self.policy is not None:
            self.policy.refresh()
            moved.policy = policy_on_cpu(self.policy)
        return moved

    def discard(self) -> None:
        if isinstance(self.stored, Path):
            self.stored.unlink(missing_ok=True)
        self.stored = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "stored": self.stored and self.state(), "evaluators": {}}


def policy_on_cpu(policy: BasePolicy) -> BasePolicy:
    """The policy itself if it is on the CPU, and otherwise a copy that is."""
    moved: Any = policy
    if policy.device.type != "cpu":
        moved = copy.deepcopy(policy)
        moved.device = "cpu"
    return moved
