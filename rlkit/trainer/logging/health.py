"""Says once, with a remedy, when the records show that a run is not learning."""

import math
import warnings
from collections import deque
from statistics import fmean, pstdev
from typing import Any

from gymnasium import spaces
from torch import nn

from rlkit.data import Collector
from rlkit.data.collect.protocol import Collecting
from rlkit.errors import NotLearningWarning
from rlkit.nn.costs import LARGEST_MULTIPLIER
from rlkit.policy.protocol import Trainable
from rlkit.trainer.envs import time_limit
from rlkit.trainer.logging.record import Result, Totals

_FEWEST_STEPS = 20_000
"""Before this, slow progress is no sign of anything."""
_RECORDS = 5
"""A symptom must show in so many records in a row."""
_EPISODES = 30
_LONGEST_RUN = 500_000
_LONGEST_EPISODE = 5_000
_STILL_KL = 1e-6
_STILL_ENTROPY = 1e-5
_COLLAPSED_SHARE = 0.02
_COLLAPSED_NATS = 3.0
"""For each part of a continuous action, whose spread is then a twentieth of what it was."""
_VALUES = ("q", "value", "critic_loss")
_DIVERGED = 50
"""Times the most that rewards can add up to. Bonuses for entropy and curiosity stay below it."""


class Health:
    """Watches a run's records. No rule depends on the units of rewards, or changes the run."""

    def __init__(
        self, policy: Trainable, collector: Collecting, totals: Totals, recipe: dict[str, Any]
    ) -> None:
        self._policy, self._collector, self._totals = policy, collector, totals
        self._horizon = getattr(collector, "horizon", recipe.get("horizon"))
        self._learners = recipe.get("num_learners") or 1
        self._has_source = bool(recipe.get("init_from"))
        self._checks = [self._no_end, self._no_reward, self._diverged]
        self._checks += [self._not_moved, self._collapsed, self._out_of_reach]
        self._budget, self._iteration = _LONGEST_RUN, 0
        self._forget()

    def check(self, result: Result, steps: int | None) -> None:
        """Take in an iteration's record, and warn of what it newly shows. `steps` is the limit."""
        self._budget = min(steps or _LONGEST_RUN, _LONGEST_RUN)
        self._note(result)
        for check in list(self._checks):
            if (finding := check(result)) is not None:
                self._checks.remove(check)
                said = f"After {self._totals.in_words()}, {finding}"
                warnings.warn(said, NotLearningWarning, stacklevel=4)

    def _forget(self) -> None:
        self._first: dict[str, float] = {}
        self._recent: deque[dict[str, float]] = deque(maxlen=_RECORDS)
        self._first_returns: list[float] = []
        self._lengths: set[int] = set()
        self._has_moved = False

    def _note(self, result: Result) -> None:
        if result["iteration"] != self._iteration + 1:  # restored
            self._forget()
        self._iteration = result["iteration"]
        if len(self._first_returns) < _EPISODES:
            self._first_returns = result["recent_returns"]
        if len(self._lengths) < 2:
            self._lengths.update(result["recent_lengths"])
        if losses := result["losses"]:
            self._first = self._first or losses
            self._recent.append(losses)
            if "kl" in losses:
                self._has_moved |= losses["kl"] > _STILL_KL
            else:
                drift = losses.get("entropy", math.inf) - self._first.get("entropy", 0)
                self._has_moved |= abs(drift) > _STILL_ENTROPY

    def _no_end(self, result: Result) -> str | None:
        collector = self._collector
        if result["episodes"] or result["env_steps"] < _FEWEST_STEPS:
            return None
        each = result["env_steps"] // (collector.env_num * self._learners)
        limits = self._horizon, isinstance(collector, Collector) and time_limit(collector.env)
        if each < _LONGEST_EPISODE or any(limit and each <= limit for limit in limits):
            return None
        return (
            f"no episode has ended, in {each:,} steps of each env, so there is no return to go by. "
            "Have the env return terminated or truncated, or give horizon= to cut its episodes."
        )

    def _no_reward(self, result: Result) -> str | None:
        span = self._totals.return_range
        if span is None or span[0] != span[1] or result["episodes"] < _EPISODES:
            return None
        # Where every episode reaches the goal, the discount still favours the short ones.
        if self._came_trained(result) or (span[0] and len(self._lengths) > 1):
            return None
        # A sparse reward takes a while to find, so most of the run must have gone by.
        if self._totals.steps < max(_FEWEST_STEPS, self._budget * (0.5 if span[0] == 0 else 0.9)):
            return None
        seen = "no reward has been seen: " if span[0] == 0 else ""
        return (
            f"{seen}all {result['episodes']:,} episodes had the return {span[0]:g}, so nothing "
            "tells good actions from bad. Check the env's reward. If it is rare, reward progress "
            "too, start nearer the goal, or try curiosity= or hindsight=."
        )

    def _diverged(self, result: Result) -> str | None:
        name = next((name for name in _VALUES if name in self._first), "")
        if not (values := self._last(name)) or min(map(abs, values)) < 10 * abs(self._first[name]):
            return None
        is_loss = name == "critic_loss"
        if not is_loss and abs(values[-1]) <= _DIVERGED * self._largest_value(result, 0.0):
            return None  # the usual case, which needs no call into PyTorch
        scale = getattr(self._policy, "reward_scale", None)
        unit = float(scale()) if isinstance(scale, nn.Module) else 0.0
        if is_loss:  # a square, in the units of learning
            name, values = "the critic's error", [(unit or 1) * math.sqrt(abs(x)) for x in values]
        most = self._largest_value(result, unit)
        if not 0 < _DIVERGED * most < min(map(abs, values)):
            return None
        return (
            f"the values diverge: {name} is {values[-1]:.3g}, though the rewards seen add up to "
            f"about {most:.3g} at most. Lower lr or gamma, or update the target network more "
            "slowly. On a dataset, use an algorithm that is made for one, such as iql or cql."
        )

    def _not_moved(self, result: Result) -> str | None:
        if self._has_moved or not self._is_judged(result) or len(self._recent) < _RECORDS:
            return None
        span, losses = self._totals.return_range, self._recent[-1]
        if span is None or span[0] == span[1]:  # there has been nothing to learn from
            return None
        if "kl" not in losses and self._has_improved(result):  # as with a fixed spread
            return None
        shown = [name for name in ("kl", "entropy", "explained_variance") if name in losses]
        return (
            f"the policy has not moved ({', '.join(f'{n} {losses[n]:.3g}' for n in shown)}). Raise "
            "lr, and check that no schedule holds it at 0, that the actor is not frozen, and that "
            "normalize_obs and scale_rewards are on."
        )

    def _collapsed(self, result: Result) -> str | None:
        entropies, first = self._last("entropy"), self._first.get("entropy")
        if not entropies or first is None or not self._is_judged(result):
            return None
        if "cost_limits" in result:  # Keeping them may rightly cost return.
            return None
        space = self._policy.action_space
        if isinstance(space, spaces.Box) and space.dtype.kind == "f":
            floor = first - _COLLAPSED_NATS * math.prod(space.shape)
        elif isinstance(space, spaces.Dict | spaces.Tuple):
            return None  # its parts' entropies have no common floor
        else:
            floor = _COLLAPSED_SHARE * math.log(2)
        is_early = result["episodes"] < len(self._first_returns) + _EPISODES
        # A solved task needs no exploring.
        if max(entropies) >= floor or is_early or self._has_improved(result):
            return None
        return (
            f"entropy has collapsed to {entropies[-1]:.3g} while returns are no better than at the "
            "start, so the policy has stopped exploring. Lower lr, or raise the weight of entropy "
            "(entropy_weight, or target_entropy)."
        )

    def _out_of_reach(self, result: Result) -> str | None:
        for key, limit in result.get("cost_limits", {}).items():
            is_high = min(self._last(f"{key}_multiplier"), default=0) > LARGEST_MULTIPLIER / 2
            costs = self._totals.recent_metrics.get(key)
            if is_high and costs and fmean(costs) > limit:
                return (
                    f"episodes have a mean {key} of {fmean(costs):.3g}, over the limit of "
                    f"{limit:g}, though the policy hardly heeds the reward any more. Check that "
                    "the limit can be kept, and that the observation shows what causes the cost."
                )
        return None

    def _last(self, name: str) -> list[float]:
        """A loss in each of the latest records; empty unless all have it."""
        values = [losses[name] for losses in self._recent if name in losses]
        return values if len(values) == _RECORDS else []

    def _is_judged(self, result: Result) -> bool:
        """Whether the policy has been watched from its start, and for long enough."""
        is_watched = result["since_restore"]["iterations"] == result["iteration"]
        is_due = result["env_steps"] >= _FEWEST_STEPS
        return is_watched and is_due and not self._came_trained(result)

    def _came_trained(self, result: Result) -> bool:
        """Such a policy may rightly be sure of itself, and stay as it is."""
        return self._has_source or "offline_steps" in result

    def _has_improved(self, result: Result) -> bool:
        first = self._first_returns
        error = pstdev(first) / math.sqrt(len(first))
        return fmean(result["recent_returns"]) > fmean(first) + error

    def _largest_value(self, result: Result, unit: float) -> float:
        """Roughly, from a typical reward `unit` and from the returns; 0 if neither is known."""
        length, gamma = result["length_mean"], getattr(self._policy, "gamma", 1.0)
        horizon = 1 / (1 - gamma) if gamma < 1 else length or math.inf
        most = unit and unit * horizon
        if length and (span := self._totals.return_range):
            # Values look past a time limit.
            most = max(most, max(map(abs, span)) * max(1, horizon / length))
        return most
