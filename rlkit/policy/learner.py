"""What `policy.update` does: it joins sampling, `process_fn`, `learn` and `post_process_fn`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from rlkit.capture import across
from rlkit.data import AllColumns, Batch, Inputs, Mixture, ReplayBuffer, Sampler, to_numpy
from rlkit.data.buffers.replay import seed_if_unseeded
from rlkit.data.sampling.spec import Rollout, Spec
from rlkit.data.sampling.views import env_mask_width
from rlkit.nn import Target, View
from rlkit.policy.curiosity import CuriosityBonus
from rlkit.policy.losses import mean_metrics
from rlkit.policy.minibatches import EpochLoops, Minibatches
from rlkit.policy.protocol import Learning
from rlkit.policy.steps import Steps, in_chunks
from rlkit.policy.units import RewardUnits
from rlkit.spaces import round_up, tree_map

# Rows evaluated at once. Two sizes keep both the padding and the number of traces small.
_SMALL, _LARGE = 16, 16**2
_ROWS_FOR_STATISTICS = 1024


class Learner:
    """Feeds a policy's `learn` from a buffer, and counts its gradient steps.

    Each policy has one, as `policy.learner`, of the kind that suits it. It holds nothing that
    needs saving. This base serves a policy with no Actor, which gets every column of a buffer.
    """

    inputs: Inputs
    """What the policy's networks read of a buffer."""

    def __init__(self, policy: Learning) -> None:
        self.steps = Steps(policy)
        self.inputs = Inputs()
        self.units = RewardUnits(vars(policy)["_modules"].get("reward_scale"))
        # Attributes of a module are slow to get, and slower to set.
        self._policy, self._attributes = policy, vars(policy)
        self._sampler: Callable[[], Sampler | None] = lambda: None
        self._epoch_loops = EpochLoops()
        self._prioritized = False
        self._sampled_weight: bytes | None = None

    @property
    def reward_unit(self) -> float:
        """The env's reward that `batch.rew` holds as 1."""
        return self.units.unit

    def fit(
        self,
        method: Callable[[Batch], Any],
        batches: Iterable[View],
        until: Callable[[dict[str, float]], bool] | None = None,
    ) -> dict[str, float]:
        """Run a captured method on each batch, and count each call in `gradient_steps`.

        What `minibatches` returns is gathered and learnt from in one native call.

        Args:
            until: Gets each call's metrics, and ends the run by returning true. With several
                learners, all get the mean of theirs.

        Returns:
            The mean of each metric.
        """
        step, records = self.steps.get(method), []
        if until is not None and across.count() > 1:
            until = partial(_on_mean_metrics, until)
        if type(batches) is Minibatches and not batches.has_begun and self._attributes["capture"]:
            records = self._epoch_loops.fit(step, batches, until)
        else:
            for batch in batches:
                records.append(step(batch))
                if until is not None and until(records[-1]):
                    break
        self._attributes["gradient_steps"] += len(records)
        return mean_metrics(records)

    def evaluate(self, method: Callable[[Batch], Any], view: View) -> dict[str, Any]:
        """The outputs of a captured method that changes nothing, for any number of rows."""
        step, view = self.steps.get(method, training=False), tree_map(np.asarray, view)
        return in_chunks(step, view, _LARGE, lambda rows: round_up(rows, _SMALL, least=_SMALL))

    def default_spec(self) -> Spec:
        return AllColumns(0 if self._policy.on_policy else getattr(self._policy, "batch_size", 0))

    def update(self, source: ReplayBuffer | Mixture) -> dict[str, float]:
        policy, records = self._policy, []
        self._check(source)
        sampler = self.sampler_for(source)
        with torch.enable_grad():
            for _ in range(1 if policy.on_policy else getattr(policy, "updates", 1)):
                metrics = self._learn(sampler, *sampler.sample(policy.process_fn))
                records.append({name: float(np.mean(to_numpy(x))) for name, x in metrics.items()})
        return mean_metrics(records)

    def update_statistics(self, rewards: tuple[float, float] = (0, 0)) -> None:
        """Between rollouts: take in the recorded observations, and a summary of more rewards."""
        for _, normalizer in self._policy.normalizers:
            normalizer.merge()
        if self.units.scale is not None:
            self.units.scale.observe(*rewards)
            self.units.share_with(self._policy.actor)

    def prioritize(self, batch: Batch, buffer: ReplayBuffer, slots: np.ndarray) -> None:
        """If `batch.weight` is not what was sampled, it holds errors: make them priorities."""
        if (weight := _weight_of(batch)) is not None and weight != self._sampled_weight:
            errors = np.frombuffer(weight, np.float32)
            Sampler(buffer, AllColumns(0)).update_priorities(slots, errors)

    def sampler_for(self, source: ReplayBuffer | Mixture) -> Sampler:
        """The one that makes the batches of `policy.batch_spec()` from that source."""
        sampler, spec = self._sampler(), self._policy.batch_spec()
        if across.count() > 1 and not isinstance(spec, Rollout):
            spec = replace(spec, size=across.share(spec.size))
        if sampler is None or (sampler.source, sampler.spec) != (source, spec):
            self._check(source)
            sampler = Sampler(source, spec, self.inputs, self._policy.rng)
            self._prioritized = sampler.prioritized
            self._sampler = sampler.weak_reference(self)  # a policy may outlive its buffer
        return sampler

    def _check(self, source: ReplayBuffer | Mixture) -> None:
        name = type(self._policy).__name__
        if isinstance(source, Mixture):
            if self._policy.on_policy:
                raise TypeError(
                    f"{name} is on-policy, so its batches cannot hold a dataset. To use one, "
                    "override `update`, as GAIL does."
                )
        elif source is None or not len(source):
            raise ValueError(
                f"{name}.update needs a buffer that holds transitions. Give the collector a "
                "buffer, and collect before you update."
            )
        seed_if_unseeded(source, self._policy)

    def _learn(self, sampler: Sampler, batch: Batch, slots: np.ndarray) -> dict[str, Any]:
        policy, attributes, prioritized = self._policy, self._attributes, self._prioritized
        if not (before := attributes["gradient_steps"]):
            self._before_first_step()
        self._sampled_weight = _weight_of(batch) if prioritized else None
        metrics = policy.learn(batch)
        if attributes["gradient_steps"] == before:  # a `learn` that takes several counts them
            attributes["gradient_steps"] = before + 1
        if type(metrics) is not dict:
            metrics = {} if metrics is None else dict(getattr(metrics, "__dict__", None) or metrics)
        if (priority := metrics.pop("priority", None)) is not None and prioritized:
            sampler.update_priorities(slots, priority)
            self._sampled_weight = _weight_of(batch)  # whatever `learn` made of it
        if self.units.latest_unit != 1:
            self.units.report(metrics, self.units.latest_unit)
        source = sampler.source
        policy.post_process_fn(batch, source.own if type(source) is Mixture else source, slots)
        return metrics

    def _before_first_step(self) -> None:
        pass


class ActorLearner(Learner):
    """For a policy with an Actor: it also keeps the statistics of units, and any curiosity."""

    def __init__(self, policy: Learning) -> None:
        super().__init__(policy)
        trunk, settings = policy.actor.trunk, vars(policy)
        self.inputs = Inputs(
            observations=policy.observation_codec,
            actions=policy.action_codec,
            frame_stack=trunk.frames,
            previous_action=settings.get("previous_action", False),
            previous_reward=settings.get("previous_reward", False),
            global_state=settings.get("central_critic", False),
            state=trunk.network_state,
            reach=trunk.reach,
            costs=policy.limited_costs,
        )
        self._has_noted_masks = False
        is_curious = "curious" in settings["_modules"]
        self._curiosity = CuriosityBonus(policy, self.steps, self.inputs) if is_curious else None

    def _note_masks(self, buffer: ReplayBuffer) -> None:
        if buffer.has("mask"):
            actor, self._has_noted_masks = self._policy.actor, True
            if not actor.trained_with_masks and self._policy.action_codec.mask_size:
                actor.note_masks(env_mask_width(buffer))

    def _record_statistics(self, buffer: ReplayBuffer) -> None:
        """If no collector had recorded anything by the first update, `buffer` is the source."""
        normalizers = [each for _, each in self._policy.normalizers]
        for each in () if self._policy.gradient_steps else normalizers:
            # Not each by its own count: a set may have been empty so far.
            each.follows_buffer = not any(x.count or x.waiting() for x in normalizers)
        if any(each.follows_buffer for each in normalizers):
            slots = buffer.sample_indices(0)
            slots = slots[:: -(-len(slots) // _ROWS_FOR_STATISTICS)]
            self._policy.record_observations(self.inputs.frames(buffer, slots))

    def _before_first_step(self) -> None:
        for child in self._policy.children():
            if isinstance(child, Target):  # it was copied before there were any statistics
                child.refresh()
                child.follow(tau=0.0)


def _on_mean_metrics(until: Callable[[dict[str, float]], bool], metrics: dict[str, Any]) -> bool:
    names = [name for name, value in metrics.items() if isinstance(value, float)]
    means = across.mean(np.array([metrics[name] for name in names])).tolist()
    return until(metrics | dict(zip(names, means, strict=True)))


def _weight_of(batch: Batch) -> bytes | None:
    """The same whether or not it has become a tensor."""
    if (weight := getattr(batch, "__dict__", {}).get("weight")) is None:
        return None
    return (weight if type(weight) is np.ndarray else to_numpy(weight)).astype("f4").tobytes()
