"""Adds a bonus for surprise to the rewards that an algorithm learns from.

The buffer keeps the env's own. The policy's `curious` networks, from `rlkit.nn.curiosity`, are
first asked and then trained.
"""

from __future__ import annotations

from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from rlkit.data.batch.core import Batch
from rlkit.policy.acting.padding import bucket, call_padded
from rlkit.policy.acting.step import readable
from rlkit.spaces import take

if TYPE_CHECKING:
    from rlkit.policy.base import BasePolicy

_ASKED_AT_ONCE = 1024
_TRAINED_AT_ONCE = 64


def add_bonus(policy: BasePolicy, batch: Batch, buffer: Any, slots: np.ndarray) -> dict[str, float]:
    """Raise `batch.rew`, the rewards of a rollout or the n-step sums of a sample. Gives metrics."""
    fit = policy.captured(MethodType(curiosity_step, policy))
    if policy.on_policy:
        steps = _steps(policy, buffer, slots)
        bonus = policy.curiosity_weight * _surprise(policy, steps, len(slots))
        count = -(-len(slots) // _TRAINED_AT_ONCE)
        order = np.resize(policy.rng.permutation(len(slots)), (count, _TRAINED_AT_ONCE))
        loss = float(np.mean([fit(take(steps, rows))["loss"] for rows in order]))
        batch.rew = batch.rew + bonus
    else:
        # A sequence's filler rows have the slot -1 and no weight. The real ones take turns there,
        # so that none counts for much more than the others in what the networks learn.
        slots = np.where(slots < 0, np.resize(slots[slots >= 0], len(slots)), slots)
        window, valid = buffer.windows(slots, 0, policy.n_step - 1)
        steps = _steps(policy, buffer, window.ravel())
        bonuses = policy.curiosity_weight * _surprise(policy, steps, window.size)
        bonus = bonuses[: len(slots)]
        loss = fit(take(steps, slice(len(slots))))["loss"]
        discounts = policy.gamma ** np.arange(policy.n_step)
        batch.rew = batch.rew + discounts @ (bonuses.reshape(valid.shape) * valid)
    return {"curiosity_bonus": float(bonus.mean()), "curiosity_loss": loss}


def surprise(policy: BasePolicy, batch: Batch) -> dict[str, Tensor]:
    return {"surprise": policy.curious.surprise(batch)}


def curiosity_step(policy: BasePolicy, batch: Batch) -> dict[str, Tensor]:
    loss = policy.curious.loss(batch)
    policy.curious.optimizer.minimize(loss, policy.curiosity_lr)
    return {"loss": loss}


def _steps(policy: BasePolicy, buffer: Any, slots: np.ndarray) -> dict[str, Any]:
    seen = {"obs": buffer.gather(slots, "obs"), "obs_next": buffer.gather_next_obs(slots)}
    seen = {key: readable(policy, obs) for key, obs in seen.items()}
    if buffer.stack_num > 1 and not buffer.save_only_last_obs:
        seen = take(seen, np.s_[:, -1])  # the env's observation is the newest frame
    return {**seen, "act": buffer.gather(slots, "act")}


def _surprise(policy: BasePolicy, steps: dict[str, Any], rows: int) -> np.ndarray:
    step, parts = policy.captured(MethodType(surprise, policy)), []
    for start in range(0, rows, _ASKED_AT_ONCE):
        count = min(_ASKED_AT_ONCE, rows - start)
        chunk = take(steps, slice(start, start + count))
        parts.append(call_padded(step, chunk, count, bucket(count))["surprise"])
    return np.concatenate(parts)
