"""One policy of a set, which may be in memory or on disk."""

from pathlib import Path
from typing import Any

from rlkit import checkpoint
from rlkit.multiagent.building import build
from rlkit.policy import BasePolicy
from rlkit.policy.saved_defaults import saved_defaults

# What a run asks of a policy that it has no other reason to fetch from disk.
_FACTS = (
    *("gradient_steps", "observation_space", "action_space", "on_policy", "supports"),
    *("rollout_steps", "learning_starts", "train_every", "state_space"),
)


class Member:
    """`policy` is None while it is on disk, and before a loaded set first needs it."""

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
        policy = self.policy
        if self.stored is not None:
            with checkpoint.read(self.stored) as saved:
                if policy is None:
                    with saved_defaults(self.cls, saved.attributes()):
                        policy = build(self.cls, self.arguments, 0)
                saved.restore(policy)
        elif policy is None:
            with saved_defaults(self.cls, self.recipe.get("settings", {})):
                policy = build(self.cls, self.arguments, 0)
        for name, value in self.assigned.items():
            setattr(policy, name, value)
        self.discard()
        self.policy, self.assigned = policy, {}
        return policy

    def put_away(self, policy: BasePolicy, path: Path) -> None:
        path.write_bytes(self.state())
        self.facts = {name: getattr(policy, name) for name in _FACTS if hasattr(policy, name)}
        self.facts.update(policy.settings())
        self.policy, self.stored, self.evaluators = None, path, {}

    def state(self) -> bytes:
        if isinstance(self.stored, Path):
            return self.stored.read_bytes()
        if self.stored is not None:
            return self.stored
        policy = self.fetch()
        policy.refresh()
        return checkpoint.save(policy)

    def discard(self) -> None:
        if isinstance(self.stored, Path):
            self.stored.unlink(missing_ok=True)
        self.stored = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "stored": self.stored and self.state(), "evaluators": {}}
