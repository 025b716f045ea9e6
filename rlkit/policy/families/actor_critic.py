"""What the off-policy actor-critics share. A class names the methods that it takes from here."""

from typing import Any

from torch import Tensor

from rlkit.data import Batch
from rlkit.nn import QEnsemble


def bounded(critics: QEnsemble, act: Tensor) -> Tensor:
    """The action that the env takes: it clips a plain Gaussian's samples to the range."""
    return act if critics.discrete else act.clamp(-1, 1)


def critic_step(self: Any, batch: Batch) -> dict[str, Tensor]:
    return self.gradient_step(batch, with_actor=False)


def learn(self: Any, batch: Batch) -> dict[str, Any]:
    """One gradient step of the critics, which the actor joins after every `actor_every`."""
    actor_is_due = (self.gradient_steps + 1) % self.actor_every == 0
    return self.captured(self.gradient_step if actor_is_due else self.critic_step)(batch)
