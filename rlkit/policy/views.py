"""Reads from a buffer the columns that a policy's networks take as a view."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from rlkit.data.buffers.replay import seed_if_unseeded
from rlkit.policy.acting.step import no_previous, readable
from rlkit.spaces import take
from rlkit.spaces.masks import show

if TYPE_CHECKING:
    from rlkit.policy.base import BasePolicy


def check_learnable(policy: BasePolicy, buffer: Any) -> None:
    if buffer is None or not len(buffer):
        raise ValueError(
            f"{type(policy).__name__}.update needs a buffer that holds transitions. Give the "
            "collector a buffer, and collect before you update."
        )
    seed_if_unseeded(buffer, policy)


def check_masks(policy: BasePolicy, buffer: Any) -> None:
    """Refuse a buffer, filled by hand, with masks that learning would not find."""
    if buffer.has("mask") and buffer.has("mask_next"):
        return
    codec, slot = policy.action_codec, buffer.sample_indices(0)[:1]
    obs, info = (buffer.gather(slot, key) if buffer.has(key) else None for key in ("obs", "info"))
    if type(obs) is dict and buffer.stack_num > 1:
        obs = take(obs, np.s_[:, -1])
    if codec.masks.locate(readable(policy, obs)):
        return
    if found := codec.masks.locate(obs, info):
        codec.check_maskable(show(found[0]))
    if found or (codec.mask_size and buffer.has("mask")):
        raise ValueError(
            "The buffer has action masks, but not for both `obs` and `obs_next`. Store them as the "
            "columns `mask` and `mask_next`, as a Collector does, or in the observation space."
        )


def scalar_rewards(rew: np.ndarray) -> np.ndarray:
    if rew.size != len(rew):
        raise ValueError(
            f"Each reward has shape {rew.shape[1:]}, but built-in algorithms learn from one number "
            "per step. Wrap the env so that it combines its rewards."
        )
    return rew.reshape(-1)


def present(policy: BasePolicy, buffer: Any, slots: np.ndarray, obs: Any = None) -> dict[str, Any]:
    """What the policy saw when it acted in those slots."""
    view = {"obs": readable(policy, buffer.gather(slots, "obs") if obs is None else obs)}
    _add_mask(policy, view, buffer, slots, "mask")
    _add_global_state(policy, view, buffer, slots, "global_state")
    if policy.reads_previous:
        view["prev_act"], view["prev_rew"] = _previous(policy, buffer, slots)
    return view


def following(
    policy: BasePolicy, buffer: Any, slots: np.ndarray, obs: Any = None
) -> dict[str, Any]:
    """What it saw, or would have seen, one step later."""
    view = {"obs": readable(policy, buffer.gather_next_obs(slots) if obs is None else obs)}
    _add_mask(policy, view, buffer, slots, "mask_next")
    _add_global_state(policy, view, buffer, slots, "global_state_next")
    if policy.reads_previous:
        view["prev_act"], view["prev_rew"] = (
            buffer.gather(slots, "act"),
            buffer.gather(slots, "rew"),
        )
    return view


def _add_global_state(
    policy: BasePolicy, view: Any, buffer: Any, slots: np.ndarray, key: str
) -> None:
    if vars(policy).get("central_critic"):
        if not buffer.has(key):
            raise ValueError(
                f"central_critic needs the column {key}, which the buffer lacks. Fill it with a "
                "MultiAgentCollector."
            )
        view["global_state"] = buffer.gather(slots, key)


def _add_mask(policy: BasePolicy, view: Any, buffer: Any, slots: np.ndarray, key: str) -> None:
    if buffer.has(key):
        view["mask"] = buffer.gather(slots, key)
    elif type(view["obs"]) is dict:
        # A buffer that no collector filled has its masks only in the observations.
        stacked = policy.frame_stack > 1 and not policy.on_policy
        obs = take(view["obs"], np.s_[:, -1]) if stacked else view["obs"]
        mask = policy.action_codec.find_mask(obs)
        if mask is not None:
            view["mask"] = mask


def _previous(policy: BasePolicy, buffer: Any, slots: np.ndarray) -> tuple[Any, np.ndarray]:
    if buffer.has("prev_act"):
        return buffer.gather(slots, "prev_act"), buffer.gather(slots, "prev_rew")
    if (buffer.prev(slots) != slots).any():
        raise ValueError(
            "This policy reads the previous action or reward, but the buffer has no columns "
            "prev_act and prev_rew. Fill it with a Collector that acts with this policy."
        )
    return no_previous(policy, len(slots))


def stored_state(policy: BasePolicy, buffer: Any, slots: np.ndarray, names: Any) -> dict[str, Any]:
    """Zeros where none was stored: at an episode's start, and for random actions."""
    stored = buffer.gather(slots, "state") if buffer.has("state") else {}
    zeros = policy.actor.trunk.initial_state(len(slots))
    return {name: stored.get(name, zeros[name]) for name in names}
