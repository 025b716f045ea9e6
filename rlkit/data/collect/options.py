"""A collector's options, checked once."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real

import numpy as np

from rlkit.checks import check_flag, check_optional_count
from rlkit.data.collect.info_metrics import check_names

EXTRA_COLUMNS = ("episode_id", "step_index", "prev_act", "prev_rew")
RewardClip = str | tuple[float, float] | None


class CollectOptions:
    """Takes the arguments of `Collector` that have these names, and its policy's `costs`."""

    def __init__(
        self,
        clip_rewards: RewardClip,
        horizon: int | None,
        soft_horizon: bool,
        whole_episodes: bool,
        extra_columns: Iterable[str],
        info_metrics: Iterable[str] = (),
        costs: tuple[str, ...] = (),
    ) -> None:
        self.info_metrics, self.costs = check_names([*check_names(info_metrics), *costs]), costs
        self.clip_rewards = _reward_range(clip_rewards)
        self.clip = reward_clipper(clip_rewards)
        self.horizon = check_optional_count("horizon", horizon)
        self.soft_horizon = check_flag("soft_horizon", soft_horizon)
        if soft_horizon and horizon is None:
            raise ValueError("soft_horizon=True needs a `horizon`: the length at which to cut.")
        self.whole_episodes = check_flag("whole_episodes", whole_episodes)
        names = [extra_columns] if isinstance(extra_columns, str) else list(extra_columns)
        for name in names:
            if name not in EXTRA_COLUMNS:
                raise ValueError(
                    f"extra_columns has {name!r}. Choose from {', '.join(EXTRA_COLUMNS)}."
                )
        self.extra_columns = frozenset(names)
        self.numbers_episodes = "episode_id" in names
        self.stores_previous = "prev_act" in names or "prev_rew" in names
        self.amends_steps = bool(names or clip_rewards or horizon)


def reward_clipper(clip_rewards: object) -> Callable[[np.ndarray], np.ndarray]:
    """The function that clips rewards as the option `clip_rewards` says."""
    limits = _reward_range(clip_rewards)
    if isinstance(limits, tuple):
        return partial(_clamp, *limits)
    return np.asarray if limits is None else np.sign


def _clamp(low: float, high: float, rew: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(rew, low), high)


def _reward_range(value: object) -> RewardClip:
    if value is None or (isinstance(value, str) and value == "sign"):
        return value
    if isinstance(value, tuple | list) and [isinstance(end, Real) for end in value] == [True] * 2:
        low, high = map(float, value)
        if low <= high and low < math.inf and high > -math.inf:
            return low, high
    raise ValueError(
        f'clip_rewards is {value!r}. Give "sign", or a range (low, high) with low <= high.'
    )
