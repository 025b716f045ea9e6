"""`policy.update`: joins sampling, `process_fn` and `learn`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rlkit.data.batch.conversion import to_numpy
from rlkit.data.buffers.prioritized import PrioritizedReplayBuffer
from rlkit.policy import units
from rlkit.policy.curiosity import add_bonus
from rlkit.policy.mixing import Mixture, sample_mixed
from rlkit.policy.replay import sample_transitions
from rlkit.policy.rollouts import read_rollout
from rlkit.policy.views import check_learnable, check_masks

if TYPE_CHECKING:
    from rlkit.policy.base import BasePolicy

_BUFFER_READ_EVERY = 256


def mean_metrics(records: Sequence[dict[str, float]]) -> dict[str, float]:
    if len(records) == 1:
        return records[0]
    values: dict[str, list[float]] = {}
    for record in records:
        for name, value in record.items():
            values.setdefault(name, []).append(value)
    return {name: sum(each) / len(each) for name, each in values.items()}


def update(policy: BasePolicy, buffer: Any) -> dict[str, float]:
    rounds = range(1 if policy.on_policy else getattr(policy, "updates", 1))
    if type(buffer) is Mixture:
        return _update_with_dataset(policy, buffer, rounds)
    check_learnable(policy, buffer)
    if not policy.has_actor:
        with torch.enable_grad():
            return mean_metrics([_learn_from_whole_rows(policy, buffer) for _ in rounds])
    if not (steps := policy.gradient_steps):
        check_masks(policy, buffer)
        if getattr(buffer, "relabels", False):
            buffer.check_rewards()
    if buffer.has("mask"):
        _note_masks(policy, buffer)
    if not steps:
        units.start_statistics(policy, buffer)
    elif not steps % _BUFFER_READ_EVERY or policy.on_policy:
        units.follow_buffer(policy, buffer)
    if policy.on_policy:
        batch, slots = read_rollout(policy, buffer)
        metrics = _learn(policy, buffer, batch, slots) | _explained_variance(vars(batch))
        # Only now: the update must see the observations as acting saw them.
        _merge_statistics(policy)
        units.rescale_previous_reward(policy)
        return metrics
    _merge_statistics(policy)
    if len(rounds) == 1:
        return _learn(policy, buffer, *sample_transitions(policy, buffer))
    return mean_metrics(
        [_learn(policy, buffer, *sample_transitions(policy, buffer)) for _ in rounds]
    )


def _explained_variance(rollout: dict[str, Any]) -> dict[str, float]:
    """The share of the returns' variance that the critic predicted, before it learnt from them."""
    returns, values = rollout.get("returns"), rollout.get("first_value", ())
    if not isinstance(returns, np.ndarray) or np.shape(values) != returns.shape:
        return {}
    spread = returns.var()
    return {"explained_variance": float(1 - (returns - values).var() / spread)} if spread else {}


def _update_with_dataset(policy: BasePolicy, mixture: Mixture, rounds: range) -> dict[str, float]:
    if policy.on_policy:
        raise TypeError(
            f"{type(policy).__name__} is on-policy, so its batches cannot hold a dataset. To use "
            "one, override `update`, as GAIL does."
        )

    def learn() -> dict[str, Any]:
        notes: dict[str, float] = {}
        batch, slots = sample_mixed(policy, mixture, partial(_process, policy, notes))
        return _step(policy, mixture.own, batch, slots) | notes

    if not policy.has_actor:
        with torch.enable_grad():
            return mean_metrics([_as_numbers(learn()) for _ in rounds])
    for buffer in (mixture.dataset, mixture.own):
        if buffer is not None and buffer.has("mask"):
            _note_masks(policy, buffer)
    if not policy.gradient_steps and getattr(mixture.own, "relabels", False):
        mixture.own.check_rewards()
    if mixture.own is not None:
        _merge_statistics(policy)
    return mean_metrics([learn() for _ in rounds])


def _note_masks(policy: BasePolicy, buffer: Any) -> None:
    if not policy.actor.trained_with_masks and policy.action_codec.mask_size:
        policy.actor.note_masks(buffer.gather(np.zeros(1, np.int64), "mask").size)


def _merge_statistics(policy: BasePolicy) -> None:
    for _, normalizer in policy.normalizers:
        if policy.on_policy:
            normalizer.merge()
        else:
            normalizer.merge_if_due()


def _learn(policy: BasePolicy, buffer: Any, batch: Any, slots: np.ndarray) -> dict[str, Any]:
    notes: dict[str, float] = {}
    metrics = _step(policy, buffer, _process(policy, notes, buffer, batch, slots), slots)
    return metrics | notes if notes else metrics


def _process(
    policy: BasePolicy, notes: dict[str, float], buffer: Any, batch: Any, slots: np.ndarray
) -> Any:
    """Make a sample of one buffer ready to learn from. Metrics of that go into `notes`."""
    attributes = vars(policy)
    attributes["_reward_unit"] = units.scale_rewards(policy, batch)
    if "curious" in attributes["_modules"]:
        notes.update(add_bonus(policy, batch, buffer, slots))
    return policy.process_fn(batch, buffer, slots)


def _step(policy: BasePolicy, buffer: Any, batch: Any, slots: np.ndarray) -> dict[str, Any]:
    attributes = vars(policy)
    before = attributes["gradient_steps"]
    if not before:
        units.share_statistics(policy)
    has_priorities = isinstance(buffer, PrioritizedReplayBuffer)
    attributes["_given_weight"] = weight_of(batch, buffer) if has_priorities else None
    metrics = policy.learn(batch)
    if attributes["gradient_steps"] == before:  # a `learn` that takes several counts them itself
        attributes["gradient_steps"] += 1
    if type(metrics) is not dict:
        metrics = {} if metrics is None else dict(getattr(metrics, "__dict__", None) or metrics)
    if (priority := metrics.pop("priority", None)) is not None and has_priorities:
        set_priorities(buffer, slots, priority)
        attributes["_given_weight"] = weight_of(batch, buffer)  # whatever `learn` made of them
    if (unit := attributes["_reward_unit"]) != 1:
        units.report_in_env_units(metrics, unit)
    policy.post_process_fn(batch, buffer, slots)
    return metrics


def weight_of(batch: Any, buffer: Any) -> np.ndarray | None:
    """A copy of a prioritised sample's `weight`, the same whether or not it became a tensor."""
    weight = getattr(batch, "__dict__", {}).get("weight")
    if weight is None or not isinstance(buffer, PrioritizedReplayBuffer):
        return None
    return np.array(to_numpy(weight), np.float32).ravel()


def set_priorities(buffer: Any, slots: np.ndarray, errors: Any) -> None:
    """Give a prioritised buffer the errors of its rows. A negative slot is not one of them."""
    if errors is not None and isinstance(buffer, PrioritizedReplayBuffer):
        if torch.is_tensor(errors):
            errors = errors.detach().cpu().numpy()
        real = slots >= 0
        buffer.update_weight(slots[real], errors[real])


def _learn_from_whole_rows(policy: BasePolicy, buffer: Any) -> dict[str, float]:
    """For a policy with no Actor: every column, as `buffer.sample` gives them."""
    batch, slots = buffer.sample(0 if policy.on_policy else getattr(policy, "batch_size", 0))
    return _as_numbers(_learn(policy, buffer, batch, slots))


def _as_numbers(metrics: dict[str, Any]) -> dict[str, float]:
    arrays = {n: v.detach().cpu() if torch.is_tensor(v) else v for n, v in metrics.items()}
    return {name: float(np.mean(np.asarray(value))) for name, value in arrays.items()}
