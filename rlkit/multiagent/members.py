"""One policy of a set: how it is described and built, and its stay on disk."""

import copy
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from rlkit import checkpoint
from rlkit.capture.settings import drawing_from
from rlkit.multiagent.scripted import RandomPolicy, ScriptedPolicy
from rlkit.policy import BasePolicy, algorithms
from rlkit.policy.hyperparameters import suggestion

# What a run asks of a policy that it has no other reason to fetch from disk.
_FACTS = (
    *("gradient_steps", "observation_space", "action_space", "on_policy", "supports"),
    *("rollout_steps", "learning_starts", "train_every", "state_space"),
)


def read_spec(policy_id: str, spec: Any) -> tuple[type[BasePolicy], dict[str, Any]]:
    """The class and keywords that a name, class, function or `(either, keywords)` stands for."""
    if isinstance(spec, tuple) and len(spec) == 2 and isinstance(spec[1], Mapping):
        cls, keywords = read_spec(policy_id, spec[0])
        return cls, {**keywords, **spec[1]}
    if isinstance(spec, str):
        known = {**algorithms(), "random": RandomPolicy}
        if spec not in known:
            raise ValueError(
                f"The policy {policy_id!r} is to be a {spec!r}, but there are only "
                f"{', '.join(sorted(known))}.{suggestion(spec, known)}"
            )
        return known[spec], {}
    if isinstance(spec, type) and issubclass(spec, BasePolicy):
        return spec, {}
    if callable(spec) and not isinstance(spec, type | BasePolicy):
        return ScriptedPolicy, {"function": spec}
    raise TypeError(
        f"The policy {policy_id!r} is {spec!r:.100}. Give an algorithm's name or class, "
        '(name, hyperparameters), "random", a function from observation to action, or a policy.'
    )


def build(cls: type[BasePolicy], arguments: Mapping[str, Any], seed: int) -> BasePolicy:
    """A new policy. It gets its own copy of any module among the arguments."""
    own = {n: v if n == "function" else copy.deepcopy(v) for n, v in arguments.items()}
    parameters = inspect.signature(cls.__init__).parameters
    if "seed" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        own.setdefault("seed", seed)
    # A user's constructor makes its networks from PyTorch's global generator.
    with drawing_from(torch.Generator().manual_seed(seed)):
        return cls(**own)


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

    def fetch(self) -> BasePolicy:
        policy = self.policy
        if policy is None:
            policy = build(self.cls, self.arguments, 0)
        if self.stored is not None:
            with checkpoint.read(self.stored) as saved:
                saved.restore(policy)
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
