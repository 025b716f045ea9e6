"""Keeps the statistics by which a policy learns the same in any units."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from rlkit.nn.reward_scale import RewardScale, summarize
from rlkit.nn.target import Target
from rlkit.policy.acting.step import readable
from rlkit.spaces import take

if TYPE_CHECKING:
    from rlkit.policy.base import BasePolicy

IN_REWARD_UNITS = ("q", "value")
"""Metrics that are reported in the env's units. Losses stay in those of learning."""
_SAMPLED_ROWS = 1024
_SETTLED, _OBSERVED_EVERY = 4096, 32


def scale_of(policy: BasePolicy) -> RewardScale | None:
    return vars(policy)["_modules"].get("reward_scale")


def reward_unit(policy: BasePolicy) -> float:
    """The env's reward that the policy learns as 1."""
    scale = scale_of(policy)
    return 1.0 if scale is None else scale.read()[0]


def keep_env_units(policy: BasePolicy, why: str) -> None:
    """In `build`, before `make_actor`: turn `scale_rewards` off, and refuse it if it was given."""
    if policy._arguments.get("scale_rewards"):
        raise ValueError(f"scale_rewards has no effect here: {why}. Leave it out.")
    vars(policy)["scale_rewards"] = False
    vars(policy)["_modules"].pop("reward_scale", None)


def scale_rewards(policy: BasePolicy, batch: Any, observe: bool = True) -> float:
    """Put `batch.rew` in units of a typical reward, and return that unit.

    With `observe`, the unit follows the rewards.
    """
    own = vars(policy)
    if (scale := own["_modules"].get("reward_scale")) is None:
        return 1.0
    columns = batch if type(batch) is dict else vars(batch)
    unit, count = scale.read()
    # Once the unit has settled, a few of the replayed batches are enough to follow it.
    if count < _SETTLED or not own["gradient_steps"] % _OBSERVED_EVERY or policy.on_policy:
        unit = (scale.observe if observe else scale.preview)(*summarize(columns["rew"]))
        if observe and not policy.on_policy:
            rescale_previous_reward(policy)
    if unit != 1:
        columns["rew"] = columns["rew"] / unit
    return unit


def rescale_previous_reward(policy: BasePolicy) -> None:
    """Have the Actor read its last reward in the present unit."""
    if (scale := scale_of(policy)) is not None and policy.previous_reward:
        policy.actor.trunk.reward_scale.totals.copy_(scale.totals)


def report_in_env_units(metrics: dict[str, Any], unit: float) -> None:
    for name in IN_REWARD_UNITS:
        if name in metrics:
            metrics[name] = metrics[name] * unit


def start_statistics(policy: BasePolicy, buffer: Any) -> None:
    """Before the first update: if no collector has recorded anything, `buffer` is the source."""
    for _, each in policy.normalizers:
        each.follows_buffer = not (each.count or each.waiting())
    follow_buffer(policy, buffer)


def share_statistics(policy: BasePolicy) -> None:
    """Before the first step: targets were copied before there were any statistics."""
    for child in policy.children() if policy.has_actor else ():
        if isinstance(child, Target):
            child.refresh()
            child.follow(tau=0.0)


def follow_buffer(policy: BasePolicy, buffer: Any) -> None:
    """For a buffer that is filled by hand, where no collector shows the policy what it stores."""
    if any(each.follows_buffer for _, each in policy.normalizers):
        slots = buffer.sample_indices(0)
        obs = readable(policy, buffer.gather(slots[:: -(-len(slots) // _SAMPLED_ROWS)], "obs"))
        is_stacked = buffer.stack_num > 1 and not buffer.save_only_last_obs
        policy.record_observations(take(obs, np.s_[:, -1]) if is_stacked else obs)
