"""Learning from rollouts: the Learner, with a rollout's values and its minibatches."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from rlkit.capture import across
from rlkit.data import Batch, Mixture, ReplayBuffer, Rollout, gae
from rlkit.data.sampling.spec import Spec
from rlkit.policy.acting.padding import bucket
from rlkit.policy.cost_limits import tune_multipliers
from rlkit.policy.families import gradients
from rlkit.policy.learner import ActorLearner
from rlkit.policy.minibatches import Epoch, Minibatches
from rlkit.spaces import take, tree_map

_VIEW = ("obs", "mask", "prev_act", "prev_rew", "state", "global_state")
_OF_COSTS = ("cost_advantage", "cost_returns")

Assess = Callable[[Batch], dict[str, Any]]
"""Gives each row's `value`, and any `state` after it."""


class RolloutLearner(ActorLearner):
    """On-policy: each update learns once from all that a buffer holds."""

    def assess(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Under the present weights: each row's value, its next value, and its log-probability."""
        now, value_next = self._assess_with(self._policy.assess, batch)
        vars(batch).setdefault("first_value", now["value"])  # for the explained variance
        return now["value"], value_next, now["log_prob"]

    def assess_costs(self, batch: Batch) -> None:
        """With a `cost_limit`, estimate `cost_advantage` and `cost_returns`, `[row, cost]`.

        `process_fn` finds them in its batch, and every minibatch has them.
        """
        if self.inputs.costs:
            policy = self._policy
            now, value_next = self._assess_with(self.cost_values, batch)
            costs = batch.cost * policy.costs.inverse_unit.cpu().numpy()
            ends, decays = (batch.terminated, batch.end), (policy.gamma, policy.gae_lambda)
            advantage = gae(costs, now["value"], value_next, *ends, *decays)
            batch.cost_advantage = advantage - across.mean(advantage.mean(0))
            batch.cost_returns = advantage + now["value"]

    @torch.no_grad()
    def cost_values(self, view: Batch) -> dict[str, Any]:
        trunk = self._policy.actor.trunk
        features, state = trunk.advance(view)
        outputs = {"value": self._policy.costs(trunk.for_critics(features, view))}
        return {**outputs, "state": state} if state else outputs

    def _assess_with(self, method: Assess, batch: Batch) -> tuple[dict[str, Any], np.ndarray]:
        """The method's outputs for each row, and its `value` after each."""
        now = self.evaluate(method, view_of(batch, "act"))
        value_next = np.concatenate([now["value"][1:], now["value"][:1]])
        if len(rows := np.flatnonzero(batch.end & ~batch.terminated)):
            # The same inputs as above, so the same trace. The log-probabilities go unused.
            view = take({**view_of(batch.next), "act": tree_map(np.asarray, batch.act)}, rows)
            if "state" in now:
                view["state"] = take(now["state"], rows)
            value_next[rows] = self.evaluate(method, view)["value"]
        return now, value_next

    def minibatches(
        self, batch: Batch, *columns: str, epochs: int = 1, size: int | None = None
    ) -> Iterator[dict[str, Any]]:
        """Shuffled passes over a rollout, in views of `size` rows with `act` and `columns`.

        With memory each holds sequences. The last of a pass is filled up from its start. `size` is
        by default `batch_size`; if that is None, as `shared.ONE_PASS` allows, each pass is the
        `whole` rollout. Several learners each take their share of `size`, equally often.
        """
        if (size := size or self._policy.batch_size) is None:
            return iter([self.whole(batch, *columns)] * epochs)
        return Minibatches(self._epochs(batch, columns, epochs, size))

    def _epochs(
        self, batch: Batch, columns: tuple[str, ...], epochs: int, size: int
    ) -> Iterator[Epoch]:
        policy, data, rows = self._policy, self._to_learn(batch, columns), len(batch.rew)
        length = min(policy.sequence_length, size) if policy.memory else 1
        most_rows, size = across.maximum(rows), across.share(size // length)
        count, most = -(-rows // length), -(-most_rows // length)
        if most < size:
            size = most if most_rows % policy.rollout_steps == 0 else min(size, bucket(most))
        filled = most + -most % size
        if policy.memory:  # as in `_sequences`
            data["restart"] = np.roll(batch.end, 1)
        for _ in range(epochs):
            order = policy.rng.permutation(count)
            starts = order if filled == count else np.resize(order, filled)
            starts = starts.reshape(-1, size)
            if policy.memory:
                starts = (starts[:, None] * length + np.arange(length)[:, None]) % rows
            yield Epoch(data, starts)

    def whole(self, batch: Batch, *columns: str) -> dict[str, Any]:
        """Every row once, in a view like those of `minibatches`.

        Rows that only fill it up to a common size have a `weight` of 0.
        """
        policy, rows = self._policy, len(batch.rew)
        length = policy.sequence_length if policy.memory else 1
        count = -(-rows // length)
        starts = np.arange(count if rows % policy.rollout_steps == 0 else bucket(count)) * length
        view = _sequences(self._to_learn(batch, columns), batch.end, starts, length)
        position = (starts + np.arange(length)[:, None]).ravel()
        view["weight"] = (position < rows) * (position.size / across.mean(rows))
        return {key: value for key, value in view.items() if policy.memory or key != "restart"}

    def _to_learn(self, batch: Batch, columns: tuple[str, ...]) -> dict[str, Any]:
        of_costs = [name for name in _OF_COSTS if name in batch] if self.inputs.costs else []
        return view_of(batch, "act", *columns, *of_costs)

    def preview(self, buffer: ReplayBuffer) -> Batch:
        """The batch that `learn` would get, but for curiosity. Nothing changes."""
        self._check(buffer)
        batch, slots = self.sampler_for(buffer).sample(self._add_next_state)
        self.units.convert(batch, observe=False)
        self.assess_costs(batch)
        return self._policy.process_fn(batch, buffer, slots)

    def default_spec(self) -> Spec:
        return Rollout()

    def update(self, source: ReplayBuffer | Mixture) -> dict[str, float]:
        self._check(source)
        policy, sampler = self._policy, self.sampler_for(source)
        assert not isinstance(source, Mixture)
        if not policy.gradient_steps:
            sampler.check()
        self._note_masks(source)
        self._record_statistics(source)
        rollout, slots = sampler.sample(self._add_next_state)
        rewards = rollout.rew
        self.units.convert(rollout)
        if self.inputs.costs:
            tune_multipliers(policy, rewards, rollout.cost, self.reward_unit)
            self.assess_costs(rollout)
            policy.costs.returns.record(rollout.cost_returns)
            policy.costs.returns.merge()
        notes = self._curiosity.add_to_rollout(rollout, source, slots) if self._curiosity else {}
        metrics = self._learn(sampler, policy.process_fn(rollout, source, slots), slots)
        # Only now: the update must see its inputs as acting saw them.
        self.update_statistics()
        return metrics | notes | _explained_variance(rollout)

    def observe(self, buffer: ReplayBuffer) -> None:
        """Take into the statistics a rollout that `update` has not seen."""
        gradients.absorb(self._policy, gradients.statistics_of(self._policy, buffer))

    def _add_next_state(self, batch: Batch, buffer: ReplayBuffer, slots: np.ndarray) -> Batch:
        """The state that the next row stored or, where none follows, the one that it would have."""
        if "state" in batch:
            ends = np.flatnonzero(batch.end)
            after_ends = self.evaluate(self.state_after, take(view_of(batch), ends))
            batch.next.state = tree_map(lambda column: np.roll(column, -1, 0), batch.state)
            for name, column in vars(batch.next.state).items():
                column[ends] = after_ends[name]
        return batch

    @torch.no_grad()
    def state_after(self, view: Batch) -> dict[str, torch.Tensor]:
        return self._policy.actor.trunk.advance(view)[1]


def view_of(batch: Batch, *columns: str) -> dict[str, Any]:
    """What networks read of a batch, and `columns`, as plain dicts."""
    keys = [*(key for key in _VIEW if key in batch), *columns]
    return {key: tree_map(np.asarray, batch[key]) for key in keys}


def _sequences(
    data: dict[str, Any], end: np.ndarray, starts: np.ndarray, length: int
) -> dict[str, Any]:
    index = (starts + np.arange(length)[:, None]) % len(end)
    # The last row of all is an end, so a sequence that wraps round restarts at row 0.
    return {**take(data, index.ravel()), "restart": end[index - 1]}


def _explained_variance(rollout: Batch) -> dict[str, float]:
    """The share of the returns' variance that the critic predicted, before it learnt from them."""
    returns, values = vars(rollout).get("returns"), vars(rollout).get("first_value", ())
    if not isinstance(returns, np.ndarray) or np.shape(values) != returns.shape:
        return {}
    spread = _spread(returns)
    return {"explained_variance": 1 - _spread(returns - values) / spread} if spread else {}


def _spread(values: np.ndarray) -> float:
    """The variance times the count, at a third of the cost of `var`."""
    deviations = values - values.sum() / values.size
    return float(np.vdot(deviations, deviations))
