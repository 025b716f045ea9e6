"""The totals of a run, and the record that each iteration returns."""

import re
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, NotRequired, TypedDict

import numpy as np

from rlkit.data import CollectStats
from rlkit.distributed.collector import WorkersResult
from rlkit.run_files import RECENT_EPISODES, SUCCESS_RATE
from rlkit.trainer.logging.plain_data import with_safe_names

_AGENTS_RETURN = re.compile(r"agent/.*/return")
_POLICYS_RETURN = re.compile(r"policy/[^/]*/return")
_SNAPSHOT = re.compile(r"^(self_play|policy)/[^/]+_v\d+/")


class Counts(TypedDict):
    """How far the run was. Of an evaluation, the training step whose weights it measured."""

    env_steps: int
    offline_steps: NotRequired[int]


class EpisodeMeans(TypedDict):
    return_mean: float | None
    return_min: float | None
    return_max: float | None
    length_mean: float | None


class EvaluationResult(Counts, EpisodeMeans):
    episodes: int
    return_std: float | None
    metrics: dict[str, float]
    cost_limits: NotRequired[dict[str, float]]


class Result(Counts, EpisodeMeans):
    """One iteration, as plain data. docs/results.md says what each key means."""

    iteration: int
    agent_steps: int
    gradient_steps: int
    episodes: int
    new_episodes: int
    recent_returns: list[float]
    recent_lengths: list[int]
    metrics: dict[str, float]
    losses: dict[str, float]
    schedules: dict[str, float]
    data_age: float
    steps_per_second: float
    time: dict[str, float]
    since_restore: dict[str, float]
    evaluation: EvaluationResult | None
    cost_limits: NotRequired[dict[str, float]]
    workers: NotRequired[WorkersResult]


class Totals:
    """What a run has done since its start."""

    counts_agents = False
    offline_steps = 0
    """Gradient steps on a dataset alone, which count as steps of the run."""
    recent_metrics: Mapping[str, list[float]] = MappingProxyType({})
    """The latest values of each episode metric, except those of one snapshot in self-play."""
    return_range: tuple[float, float] | None = None
    """The lowest and highest return so far, of an episode or of an agent in one."""

    def __init__(self, count_steps_by: str = "env") -> None:
        if count_steps_by not in ("env", "agent"):
            raise ValueError(f'count_steps_by must be "env" or "agent", not {count_steps_by!r}.')
        if count_steps_by == "agent":
            self.counts_agents = True
        self.iterations = self.env_steps = self.agent_steps = self.episodes = 0
        self.seconds = 0.0
        self.recent_returns: list[float] = []
        self.recent_lengths: list[int] = []
        self.evaluation: EvaluationResult | None = None
        """The latest periodic one."""

    @property
    def steps(self) -> int:
        """The count that limits, schedules and intervals go by."""
        return self.offline_steps + (self.agent_steps if self.counts_agents else self.env_steps)

    @property
    def position(self) -> int:
        """What numbers checkpoints and videos, and is the x axis of logs."""
        return self.offline_steps + self.env_steps

    def has_passed(self, every: int | None, steps_before: int) -> bool:
        """Whether the run has reached a multiple of `every` since it had `steps_before`."""
        return every is not None and steps_before // every != self.steps // every

    def counts(self) -> Counts:
        """The keys by which a record gives its `position`."""
        offline: Any = {"offline_steps": self.offline_steps} if self.offline_steps else {}
        return {"env_steps": self.env_steps, **offline}

    def in_words(self) -> str:
        offline, online = f"{self.offline_steps:,} offline steps", f"{self.env_steps:,} env steps"
        if not self.offline_steps:
            return online
        return f"{offline} and {online}" if self.env_steps else offline

    def snapshot(self) -> dict[str, float]:
        return {"iterations": self.iterations, "env_steps": self.env_steps, "seconds": self.seconds}

    def add_episodes(
        self, returns: list[float], lengths: list[int], metrics: Mapping[str, list[float]]
    ) -> None:
        # The window grows to hold a whole iteration, so that the log misses no episode.
        keep = max(RECENT_EPISODES, len(returns))
        self.episodes += len(returns)
        self.recent_returns = (self.recent_returns + returns)[-keep:]
        self.recent_lengths = (self.recent_lengths + lengths)[-keep:]
        recent = dict(self.recent_metrics)
        for name, values in metrics.items():
            if not _SNAPSHOT.search(name):
                recent[name] = (recent.get(name, []) + values)[-keep:]
        if SUCCESS_RATE in recent:  # episodes before the first that reported it count as failures
            silent = len(self.recent_returns) - len(recent[SUCCESS_RATE])
            recent[SUCCESS_RATE] = [0.0] * silent + recent[SUCCESS_RATE]
        if recent:
            self.recent_metrics = recent
        by_agent = (each for name, each in metrics.items() if _AGENTS_RETURN.fullmatch(name))
        seen = [value for each in by_agent for value in each] or self.recent_returns
        # A run from before the range was kept never learns it.
        if returns and (self.return_range or self.episodes == len(returns)):
            seen = [*seen, *(self.return_range or ())]
            self.return_range = min(seen), max(seen)

    def summarise(
        self, stats: CollectStats, counts: Counts, cost_limits: dict[str, float]
    ) -> EvaluationResult:
        """An evaluation's record. Once the env has reported success, no report is a failure."""
        summary = summarise_evaluation(stats, counts)
        if cost_limits:
            summary["cost_limits"] = cost_limits
        earlier = () if self.evaluation is None else self.evaluation["metrics"]
        if summary["episodes"] and SUCCESS_RATE in (*self.recent_metrics, *earlier):
            summary["metrics"].setdefault(SUCCESS_RATE, 0.0)
        return summary


def scalar_returns(stats: CollectStats) -> np.ndarray:
    """One number per episode: the mean of the parts, where rewards are vectors."""
    returns = stats.returns
    return returns if returns.ndim == 1 else returns.reshape(len(returns), -1).mean(axis=1)


def mean(values: list[Any]) -> float | None:
    return sum(values) / len(values) if values else None


def episode_means(returns: list[float], lengths: list[int]) -> EpisodeMeans:
    low, high, length = min(returns, default=None), max(returns, default=None), mean(lengths)
    middle = mean(returns)
    return EpisodeMeans(return_mean=middle, return_min=low, return_max=high, length_mean=length)


def policy_extremes(metrics: Mapping[str, Collection[float]]) -> dict[str, float]:
    """The least and the greatest return of each policy of a set, to go beside its mean."""
    names = filter(_POLICYS_RETURN.fullmatch, metrics)
    return {f"{n}_{end.__name__}": float(end(metrics[n])) for n in names for end in (min, max)}


def summarise_evaluation(stats: CollectStats, counts: Counts) -> EvaluationResult:
    returns = scalar_returns(stats).tolist()
    means = {name: float(each.mean()) for name, each in stats.metrics.items()}
    return {
        **counts,
        "episodes": len(returns),
        **episode_means(returns, stats.lens.tolist()),
        "return_std": float(np.std(returns)) if returns else None,
        "metrics": with_safe_names(means | policy_extremes(stats.metrics)),
    }
