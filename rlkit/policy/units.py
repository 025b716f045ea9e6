"""Lets a policy learn in units of a typical reward, and report in the env's."""

from typing import Any

import numpy as np

from rlkit.capture import across
from rlkit.data import Batch
from rlkit.nn import Actor
from rlkit.nn.reward_scale import RewardScale, summarize

# Metrics that are reported in the env's units. Losses stay in those of learning.
_IN_REWARD_UNITS = ("q", "value")
# Once the unit rests on so many rewards, one replayed batch in so many is enough to follow it.
_SETTLED, _OBSERVED_EVERY = 4096, 32


class RewardUnits:
    """Keeps a policy's `reward_scale` up to date. With none, the unit is 1."""

    def __init__(self, scale: RewardScale | None) -> None:
        self.scale = scale
        self.latest_unit = 1.0

    @property
    def unit(self) -> float:
        """The env's reward that the policy learns as 1."""
        return 1.0 if self.scale is None else self.scale.read()[0]

    def convert(self, batch: Batch, step: int = 0, observe: bool = True) -> bool:
        """Divide `batch.rew` by the unit, and say if that took the batch into account.

        At `step` 0 it always does. A batch with no `rew` is judged by `prev_rew`, which the trunk
        divides. Without `observe`, the unit is afterwards as it was.
        """
        if (scale := self.scale) is None:
            return False
        columns, (unit, count) = vars(batch), scale.read()
        if is_due := count < _SETTLED or not step % _OBSERVED_EVERY:
            summary = summarize(columns["rew" if "rew" in columns else "prev_rew"])
            if observe and across.count() > 1:
                summary = across.total(np.array(summary)).tolist()
            unit = scale.observe(*summary, keep=observe)
        self.latest_unit = unit
        if unit != 1 and "rew" in columns:
            columns["rew"] = columns["rew"] / unit
        return is_due

    def observes(self, steps: np.ndarray) -> np.ndarray:
        """For each of the coming steps, whether `convert` may take its batch into account."""
        if self.scale is None:
            return np.zeros(len(steps), bool)
        return (steps % _OBSERVED_EVERY == 0) | (self.scale.read()[1] < _SETTLED)

    def share_with(self, actor: Actor) -> None:
        """Have an Actor that reads its last reward do so in the present unit."""
        if self.scale is not None and actor.trunk.previous_reward:
            actor.trunk.get_buffer("reward_scale.totals").copy_(self.scale.totals)

    def report(self, metrics: dict[str, Any], unit: float) -> None:
        """Put the metrics that are values into the env's units, from a batch's `unit`."""
        for name in _IN_REWARD_UNITS:
            if name in metrics:
                metrics[name] = metrics[name] * unit
