"""Methods that DQN and its distributional relatives share. Each class names those it takes."""

from typing import Any

from torch import Tensor

from rlkit.data import Batch


def explore(policy: Any, distribution: Any) -> Tensor:
    return distribution.sample(policy.epsilon)


def log_prob(policy: Any, distribution: Any, act: Tensor) -> Tensor:
    return distribution.log_prob(act, policy.epsilon)


def value(policy: Any, features: Tensor, distribution: Any) -> Tensor:
    return distribution.of(distribution.mode()).mean(1)


def look_ahead(policy: Any, batch: Batch) -> tuple[Any, Tensor]:
    """The target network's output for `batch.next`, and the legal action to bootstrap from."""
    following = policy.target(batch.next)
    return following, (policy.actor(batch.next) if policy.double else following).mode()


def update_target(policy: Any, batch: Batch) -> None:
    policy.target.follow()


def learn(policy: Any, batch: Batch) -> dict[str, Any]:
    """One gradient step, and after every `target_every` of them a copy to the target."""
    metrics = policy.captured(policy.gradient_step)(batch)
    if (policy.gradient_steps + 1) % policy.target_every == 0:
        policy.captured(policy.update_target)({})
    return metrics
