"""Methods that DQN and its relatives share. Each class names those it takes."""

from typing import Any

from torch import Tensor

from rlkit.data import Batch


def explore(self: Any, distribution: Any) -> Tensor:
    return distribution.sample(self.epsilon)


def log_prob(self: Any, distribution: Any, act: Tensor) -> Tensor:
    return distribution.log_prob(act, self.epsilon)


def value(self: Any, features: Tensor, distribution: Any) -> Tensor:
    return distribution.of(distribution.mode()).mean(1)


def look_ahead(policy: Any, batch: Batch) -> tuple[Any, Tensor]:
    """The target network's output for `batch.next`, and the legal action to bootstrap from."""
    following = policy.target(batch.next)
    return following, (policy.actor(batch.next) if policy.double else following).mode()


def update_target(self: Any, batch: Batch) -> None:
    self.target.follow()


def learn(self: Any, batch: Batch) -> dict[str, Any]:
    """One gradient step, and after every `target_every` of them a copy to the target."""
    metrics = self.captured(self.gradient_step)(batch)
    if (self.gradient_steps + 1) % self.target_every == 0:
        self.captured(self.update_target)({})
    return metrics
