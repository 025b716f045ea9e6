"""Protects an actor that starts from good weights while its critics catch up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from rlkit.data.collect.protocol import Collecting
from rlkit.policy.protocol import Trainable
from rlkit.trainer.logging.iteration import Iteration
from rlkit.trainer.logging.record import Totals
from rlkit.trainer.scheduler import Scheduler

_CYCLE, _RANDOM = 100, 30
"""Of so many steps in each env, so many are random."""
_TARGET_RATE = 0.03


@dataclass(eq=False, repr=False)
class WarmupIteration(Iteration):
    """An iteration in a run's first `2 * warmup_steps` steps. It leaves no state to save.

    For `warmup_steps` the actor keeps none of each update, and over as many again a share that
    rises to all. Taking updates back suits any algorithm, and leaves Adam's moments true.
    """

    _warmup_steps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        policy, self._on_update = self.policy, [self._take_back, *self._on_update]
        # The temperature is tuned by the actor's response, so it would run away from a still one.
        held = ("actor.", "log_factor")
        self._weights = [w.detach() for n, w in policy.named_parameters() if n.startswith(held)]
        if policy.limited_costs:  # So would a multiplier's integral.
            self._weights.append(policy.costs.controller.integral)
        self._before = [weight.clone() for weight in self._weights]
        self._values_actions = hasattr(policy, "critics") and not policy.on_policy

    def collect(self, collector: Collecting, n_step: int, random: bool = False) -> int:
        # A Q-network that has seen only good play does not know what a bad action costs, and
        # leads the actor straight to one. Short random stretches show it, and the way back.
        if self._values_actions and self.steps < 2 * self._warmup_steps:
            each = self.steps // (collector.env_num * self.learners)
            random = random or each % _CYCLE >= _CYCLE - _RANDOM
        return super().collect(collector, n_step, random)

    def _take_back(self, losses: Mapping[str, float]) -> None:
        progress = self.steps / self._warmup_steps - 1
        if progress < 1 and self._weights:
            torch._foreach_lerp_(self._before, self._weights, max(0.0, progress) ** 2)
            torch._foreach_copy_(self._weights, self._before)
        if progress <= 0 and hasattr(self.policy, "target_critics"):
            self.policy.target_critics.follow(_TARGET_RATE)  # a still actor allows a faster one
            if hasattr(self.policy, "target_costs"):
                self.policy.target_costs.follow(_TARGET_RATE)
        elif progress < 1 and hasattr(self.policy, "target_actor"):
            # Lagging targets would value the old actor, and hide the cost of the new one's drift.
            self.policy.target_critics.follow(_TARGET_RATE)
            self.policy.target_actor.follow(_TARGET_RATE)


def iteration_for(
    policy: Trainable,
    totals: Totals,
    scheduler: Scheduler,
    on_update: Sequence[Callable[[Mapping[str, float]], None]],
    warmup_steps: int,
) -> Iteration:
    """The next iteration of a run with such a warm-up."""
    parts = policy, totals, scheduler, on_update
    is_early = totals.steps < 2 * warmup_steps
    return WarmupIteration(*parts, warmup_steps) if is_early else Iteration(*parts)
