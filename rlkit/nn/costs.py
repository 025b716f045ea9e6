"""Critics of costs, and the Lagrange multipliers that weigh costs against the reward."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.nn.actor import Actor
from rlkit.nn.critics import QEnsemble, ValueNetwork
from rlkit.nn.distributions import Distribution
from rlkit.nn.mapping import LeafMapping
from rlkit.nn.mlp import Bodies
from rlkit.nn.normalizer import Normalizer
from rlkit.nn.precision import KeepsFloat64, beside
from rlkit.nn.reward_scale import summarize
from rlkit.nn.settings import KeepsSettings
from rlkit.nn.target import Target
from rlkit.nn.trunk import View
from rlkit.nn.weighting import weighted_mean
from rlkit.spaces import ActionCodec, pick

LARGEST_MULTIPLIER = 1000.0
# Below this a multiplier moves by equal steps, and above it by equal factors.
_KNEE = 0.1
_LARGEST_OUTPUT = math.log1p(LARGEST_MULTIPLIER / _KNEE)
_KEPT = 0.7  # of a moving average, in each round
_LARGEST_ERROR = 10.0
# An error counts for each round that it took to measure, up to so many. More would overshoot.
_LONGEST_WAIT = 2
# An excess is never large if it is less than the cost of so many steps.
_FEWEST_STEPS = 2
_RANGE_WEIGHT = 0.5


class Gains(NamedTuple):
    """Of a PID controller."""

    proportional: float
    integral: float
    derivative: float


class Controller(KeepsFloat64):
    """PID control of a multiplier for each cost (Stooke et al. 2020, arXiv:2007.03964).

    Unlike the paper's, errors are relative and the output is close to the multiplier's logarithm,
    so that the same gains serve any units, and multipliers of any size.
    """

    level: Tensor
    """The moving average of episodes' costs."""
    error: Tensor
    integral: Tensor
    multipliers: Tensor
    waited: Tensor
    """Rounds since an episode last ended."""
    episodes: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        for name in ("level", "error", "integral", "multipliers"):
            self.register_buffer(name, torch.zeros(count, dtype=torch.float64))
        for name in ("waited", "episodes"):
            self.register_buffer(name, torch.zeros((), dtype=torch.float64))

    def step(self, total: Tensor, episodes: float, aim: Tensor, unit: Tensor, gains: Gains) -> None:
        """One round, in which so many `episodes` ended that cost `total` together.

        Args:
            aim: The mean cost of an episode to steer towards.
            unit: The typical cost of a step that has any.
        """
        self.waited.add_(1)
        if not episodes:
            return
        mean, rounds = total / episodes, float(self.waited)
        if not self.episodes:
            self.level.copy_(mean)
        # Divided by what was known before, the error is 0 on average just where the aim is met,
        # even if few episodes have any cost.
        size = self.level.abs().maximum(aim.abs()).maximum(_FEWEST_STEPS * unit / episodes)
        error = ((mean - aim) / size).nan_to_num().clamp(-_LARGEST_ERROR, _LARGEST_ERROR)
        smoothed = self.error.lerp(error, 1 - _KEPT**rounds).clamp(-1, 1)
        rise = (smoothed - self.error).clamp(min=0)
        self.integral.add_(gains.integral * min(rounds, _LONGEST_WAIT) * error)
        self.integral.clamp_(0, _LARGEST_OUTPUT)
        output = gains.proportional * smoothed + self.integral + gains.derivative * rise
        self.multipliers.copy_(_KNEE * output.clamp(0, _LARGEST_OUTPUT).expm1())
        self.level.lerp_(mean, 1 - _KEPT**rounds)
        self.error.copy_(smoothed)
        self.waited.zero_()
        self.episodes.add_(episodes)


class Costs(KeepsFloat64, KeepsSettings):
    """What a policy with a `cost_limit` keeps beside its cost critics, which a subclass adds.

    Costs are the last axis of every array, in the order of `keys`. Critics learn each in its own
    unit: the root mean square over the steps that have any. At a multiplier of 1, a cost weighs as
    much as the reward, by their root mean squares over all steps.
    """

    _setting_names = ("keys",)
    per_learner = ("recorded",)

    reward_squares: Tensor
    squares: Tensor
    counts: Tensor
    inverse_unit: Tensor
    """0 for a cost that has not been seen."""
    prices: Tensor
    """The reward, as the policy learns it, that each unit of a cost takes away."""
    uses: Tensor
    """How many gradient steps have trained the critics, and how many the actor, with costs."""

    def __init__(self, keys: Sequence[str]) -> None:
        super().__init__()
        self.keys, self.controller = tuple(keys), Controller(len(keys))
        self.register_buffer("reward_squares", torch.zeros((), dtype=torch.float64))
        for name in ("squares", "counts", "inverse_unit", "prices"):
            self.register_buffer(name, torch.zeros(len(keys), dtype=torch.float64))
        self.register_buffer("uses", torch.zeros(2, dtype=torch.int64))
        self.recorded = np.zeros(len(keys) + 1)
        """The total costs of the episodes since the last round, and then their number."""
        self.has_collector = False

    def record_episodes(self, metrics: Mapping[str, Sequence[float] | np.ndarray]) -> None:
        """Keep finished episodes, which may be none, for the next round."""
        if not self.has_collector:
            self.has_collector = True
        if count := len(metrics.get(self.keys[0], ())):
            for column, key in enumerate(self.keys):
                # One by one, so that the sum does not depend on how many come in each call.
                self.recorded[column] = np.cumsum([self.recorded[column], *metrics[key]])[-1]
            self.recorded[-1] += count

    def take_sums(self, rewards: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """What `end_round` needs of some steps, and of recorded episodes, which it forgets."""
        of_costs = *np.square(costs).sum(0), *np.count_nonzero(costs, axis=0)  # a column each
        sums = np.array([summarize(rewards)[0], *of_costs, *self.recorded])
        self.recorded.fill(0)
        return sums

    def end_round(self, sums: np.ndarray, aims: Sequence[float], gains: Gains, unit: float) -> None:
        """Update units and multipliers. `unit` is that of the policy's rewards."""
        count, tensor = len(self.keys), self.squares.new_tensor
        of_rewards, squares, counts, total, episodes = tensor(sums).split([1, *[count] * 3, 1])
        self.reward_squares.add_(of_rewards[0])
        self.squares.add_(squares)
        self.counts.add_(counts)
        is_seen, seen = self.squares > 0, self.counts.clamp(min=1)
        units = (self.squares / seen).sqrt()
        self.controller.step(total, float(episodes), tensor(aims), units, gains)
        self.inverse_unit.copy_(torch.where(is_seen, 1 / units, 0))
        exchange = (self.reward_squares / seen).sqrt() / unit if self.reward_squares else 1.0
        self.prices.copy_(self.controller.multipliers * exchange * is_seen)

    def penalized(self, reward: Tensor, costs: Tensor) -> Tensor:
        """The Lagrangian of advantages or of values, at about the size of `reward` alone."""
        self.uses[1:].add_(1)
        penalty = (costs * beside(self.prices.float(), costs)).sum(-1)
        return (reward - penalty) / beside(1 + self.controller.multipliers.sum().float(), costs)

    def _metrics(self, loss: Tensor) -> dict[str, Tensor]:
        self.uses[:1].add_(1)
        multipliers = self.controller.multipliers.float()
        named = {f"{key}_multiplier": multipliers[n] for n, key in enumerate(self.keys)}
        return {"cost_critic_loss": loss, **named}


class CostValues(Costs):
    """Multipliers, and a critic of each state's discounted costs, for learning from rollouts.

    Args:
        keys: The policy's `limited_costs`.
        in_features: The size of its trunk.
        bodies: Makes the critic's hidden layers.
    """

    def __init__(self, keys: Sequence[str], in_features: int, bodies: Bodies) -> None:
        super().__init__(keys)
        self.critic = ValueNetwork(in_features, bodies, len(keys))
        nn.init.zeros_(self.critic.output.weight)  # no cost is expected before one is seen
        self.returns = Normalizer((len(keys),))

    def _units(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The value that an output of 0 stands for, and a unit of at least one step's cost."""
        mean, var = self.returns.mean, self.returns.var
        return beside(mean.float(), x), beside((var + 1).sqrt().float(), x)

    def forward(self, features: Tensor) -> Tensor:
        offset, scale = self._units(features)
        return self.critic(features) * scale + offset

    def losses(self, features: Tensor, batch: View) -> dict[str, Tensor]:
        """`cost_critic_loss`, the squared error from `cost_returns`; and the multipliers."""
        offset, scale = self._units(features)
        error = self.critic(features) - (batch["cost_returns"] - offset) / scale
        return self._metrics(error.square().sum(1).mean())

    def range_loss(self, actor: Actor, distribution: Distribution) -> Tensor | float:
        """Draws a Box action's mean back into its range, as far as costs have a say.

        While the reward alone counts, a mean may move far past a bound. All its samples are then
        clipped to one action, and no advantage could bring it back when a multiplier rises.
        """
        total, mode = self.controller.multipliers.sum(), distribution.mode()
        share = _RANGE_WEIGHT * (total / (1 + total)).float()
        loss: Tensor | float = 0.0
        for mapping, path in zip(actor.mappings, actor.paths, strict=True):
            if isinstance(mapping, LeafMapping) and mapping.kind == "box":
                beyond = mapping.beyond_bounds(pick(mode, path))
                loss = loss + beside(share, beyond) * beyond.square().sum() / len(beyond)
        return loss


class _CostCritics(nn.ModuleList):
    def forward(self, features: Tensor, act: Tensor | None) -> Tensor:
        """`[critic, sample, outcome, cost]`."""
        return torch.stack([ensemble(features, act) for ensemble in self], dim=-1)


class CostActionValues(Costs):
    """Multipliers, and two critics of each action's discounted costs, for learning from replay.

    The higher estimate counts, or the actor would seek out actions whose cost is underrated.

    Args:
        keys: The policy's `limited_costs`.
        in_features: The size of its trunk.
        actions: Its `action_codec`, of a Box or a Discrete.
        bodies: Makes the critics' hidden layers.
    """

    def __init__(
        self, keys: Sequence[str], in_features: int, actions: ActionCodec, bodies: Bodies
    ) -> None:
        super().__init__(keys)
        self.critics = _CostCritics(QEnsemble(in_features, actions, bodies) for _ in keys)

    def forward(self, features: Tensor, act: Tensor | None) -> Tensor:
        """`[sample, outcome, cost]`."""
        return self.critics(features, act).amax(0)

    @torch.no_grad()
    def td_target(self, batch: View, actor: Actor, trunk: Target, critics: Target) -> Tensor:
        """`[sample, cost]`, by the targets of the trunk and of these critics."""
        act, probability, _ = actor(batch["next"]).outcomes()
        costs = critics(trunk(batch["next"]), act).amax(0)
        future = (probability * costs.permute(2, 0, 1)).sum(2).T
        present = batch["cost"] * beside(self.inverse_unit.float(), future)
        return present + batch["discount"].unsqueeze(1) * future

    def losses(self, features: Tensor, batch: View, target: Tensor) -> dict[str, Tensor]:
        """`cost_critic_loss`, half the squared error from `target`; and the multipliers."""
        error = self.critics(features, batch["act"]).squeeze(2) - target
        return self._metrics(weighted_mean(0.5 * error.square().sum(2).sum(0), batch))
