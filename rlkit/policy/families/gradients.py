"""A gradient that one copy of a policy computes for another, with what else its rollout teaches."""

from typing import Any, NamedTuple, Self

import numpy as np

from rlkit.data import ReplayBuffer
from rlkit.data.sampling.views import env_mask_width
from rlkit.nn.reward_scale import summarize
from rlkit.policy.protocol import Learning
from rlkit.spaces import pick
from rlkit.utils import RunningMeanStd

__all__ = ["Gradient", "RolloutStatistics", "absorb", "check_knows_units", "statistics_of"]


class RolloutStatistics(NamedTuple):
    """What `update` takes from a rollout beside the gradient."""

    observations: tuple[RunningMeanStd, ...] = ()
    """One for each normaliser, or none."""
    rewards: tuple[float, float] = (0, 0)
    """Their summary, for the policy's reward unit."""
    mask_width: int = 0
    """0 if the rollout had no action masks."""


class Gradient(np.ndarray):
    """A flat array that keeps its `statistics` through pickling, copying and arithmetic.

    The sum of two has those of the first.
    """

    statistics: RolloutStatistics | None

    def __new__(cls, values: np.ndarray, statistics: RolloutStatistics | None) -> Self:
        gradient = np.asarray(values).view(cls)
        gradient.statistics = statistics
        return gradient

    def __array_finalize__(self, source: object) -> None:
        self.statistics = getattr(source, "statistics", None)

    def __array_wrap__(
        self, array: np.ndarray, context: object = None, return_scalar: bool = False
    ) -> Any:
        """A sum or a norm is a plain number."""
        return Gradient(array, self.statistics) if array.ndim else array[()]

    def __reduce__(self) -> tuple[type, tuple[np.ndarray, RolloutStatistics | None]]:
        return Gradient, (np.asarray(self), self.statistics)


def statistics_of(
    policy: Learning, buffer: ReplayBuffer, observations: bool = True
) -> RolloutStatistics:
    """Those of the rollout in `buffer`. Nothing changes."""
    slots, moments = buffer.sample_indices(0), []
    if observations and policy.normalizers:
        obs = policy.learner.inputs.frames(buffer, slots)
        moments = [each.moments_of(pick(obs, path)) for path, each in policy.normalizers]
    rewards = summarize(buffer.gather(slots, "rew").reshape(-1))
    return RolloutStatistics(tuple(moments), rewards, env_mask_width(buffer))


def absorb(policy: Learning, statistics: RolloutStatistics) -> None:
    """Learn units and masks from a rollout, as `update` would have."""
    normalizers = [each for _, each in policy.normalizers]
    if not any(each.waiting() for each in normalizers):  # else its collector has shown it them
        for normalizer, moments in zip(normalizers, statistics.observations, strict=False):
            normalizer.pending.merge(moments)
    policy.learner.update_statistics(statistics.rewards)
    if statistics.mask_width and policy.action_codec.mask_size:
        policy.actor.note_masks(statistics.mask_width)


def check_knows_units(policy: Learning) -> None:
    """For a gradient that brings no statistics: refuse it, if the policy would never have any."""
    seen = [each.count or each.waiting() for _, each in policy.normalizers]
    lacks = {"normalize_obs": bool(seen) and not any(seen)}  # A set may have been empty so far.
    lacks["scale_rewards"] = policy.scale_rewards and not policy.reward_scale.read()[1]
    if settings := [f"{name}=False" for name, is_lacking in lacks.items() if is_lacking]:
        raise ValueError(
            "This gradient is a plain array, without the statistics of its rollout that "
            "compute_gradient attaches, so the policy could not learn the env's units. Pass the "
            f"rollout's buffer too, or set {' and '.join(settings)}. No weights were changed."
        )
