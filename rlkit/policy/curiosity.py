"""Adds a bonus for surprise to the rewards of a batch. The buffer keeps the env's own."""

import numpy as np
from torch import Tensor

from rlkit.capture import across
from rlkit.data import Batch, Inputs, ReplayBuffer
from rlkit.data.buffers.reading import discounted_sum
from rlkit.data.sampling.spec import Spec
from rlkit.policy.acting.padding import bucket
from rlkit.policy.protocol import Learning
from rlkit.policy.steps import Steps, in_chunks
from rlkit.spaces import Columns, take

_ASKED_AT_ONCE = 1024
_TRAINED_AT_ONCE = 64


class CuriosityBonus:
    """First asks the policy's `curious` networks, from `rlkit.nn.curiosity`, then trains them."""

    def __init__(self, policy: Learning, steps: Steps, inputs: Inputs) -> None:
        self._policy, self._steps, self._inputs = policy, steps, inputs

    def add_to_rollout(
        self, batch: Batch, buffer: ReplayBuffer, slots: np.ndarray
    ) -> dict[str, float]:
        """Raise the reward of each step. Returns metrics."""
        # Learners must take equally many steps, though their rollouts may differ in length.
        most, size = across.maximum(len(slots)), across.share(_TRAINED_AT_ONCE)
        rows = self._read(buffer, np.resize(slots, most))
        bonus = self._bonus(rows)[: len(slots)]
        order = np.resize(self._policy.rng.permutation(len(slots)), (-(-most // size), size))
        fit = self._steps.get(self.curiosity_step)
        loss = float(np.mean([fit(take(rows, part))["loss"] for part in order]))
        batch.rew = batch.rew + bonus
        return {"curiosity_bonus": float(bonus.mean()), "curiosity_loss": loss}

    def add_to_sample(
        self, batch: Batch, buffer: ReplayBuffer, slots: np.ndarray, spec: Spec
    ) -> dict[str, float]:
        """Raise the n-step sums of a sample. Returns metrics."""
        # A sequence's filler rows have the slot -1 and no weight. The real ones take turns there,
        # so that none counts for much more than the others in what the networks learn.
        slots = np.where(slots < 0, np.resize(slots[slots >= 0], len(slots)), slots)
        n_step, gamma = getattr(spec, "n_step", 1), getattr(spec, "gamma", 1.0)
        window, valid = buffer.windows(slots, 0, n_step - 1)
        rows = self._read(buffer, window.ravel())
        bonus = self._bonus(rows).reshape(valid.shape)
        loss = self._steps.get(self.curiosity_step)(take(rows, slice(len(slots))))["loss"]
        batch.rew = batch.rew + discounted_sum(bonus * valid, gamma)
        return {"curiosity_bonus": float(bonus[0].mean()), "curiosity_loss": loss}

    def surprise(self, batch: Batch) -> dict[str, Tensor]:
        return {"surprise": self._policy.curious.surprise(batch)}

    def curiosity_step(self, batch: Batch) -> dict[str, Tensor]:
        loss = self._policy.curious.loss(batch)
        self._policy.curious.optimizer.minimize(loss, self._policy.curiosity_lr)
        return {"loss": loss}

    def _read(self, buffer: ReplayBuffer, slots: np.ndarray) -> dict[str, Columns]:
        obs, obs_next = self._inputs.frames(buffer, slots), self._inputs.next_frames(buffer, slots)
        return {"obs": obs, "obs_next": obs_next, "act": buffer.gather(slots, "act")}

    def _bonus(self, rows: dict[str, Columns]) -> np.ndarray:
        outputs = in_chunks(self._steps.get(self.surprise), rows, _ASKED_AT_ONCE, bucket)
        return self._policy.curiosity_weight * outputs["surprise"]
