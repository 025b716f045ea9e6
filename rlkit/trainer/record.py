"""The totals of a run, and the record that each iteration returns."""

from typing import Any, NotRequired, TypedDict

import numpy as np

from rlkit.data import CollectStats
from rlkit.trainer.plain_data import with_safe_names

RECENT_EPISODES = 100


class EvaluationResult(TypedDict):
    env_steps: int
    """The training step whose weights were evaluated."""
    offline_steps: NotRequired[int]
    episodes: int
    return_mean: float | None
    return_std: float | None
    return_min: float | None
    return_max: float | None
    length_mean: float | None
    metrics: dict[str, float]


class WorkersResult(TypedDict):
    healthy: int
    restarts: int
    lost_episodes: int
    fragments: int
    lag: float


class Result(TypedDict):
    """One iteration, as plain data. docs/results.md says what each key means."""

    iteration: int
    env_steps: int
    agent_steps: int
    offline_steps: NotRequired[int]
    gradient_steps: int
    episodes: int
    new_episodes: int
    return_mean: float | None
    return_min: float | None
    return_max: float | None
    length_mean: float | None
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
    workers: NotRequired[WorkersResult]


class Totals:
    """What a run has done since its start."""

    counts_agents = False
    offline_steps = 0
    """Gradient steps on a dataset alone, which count as steps of the run."""

    def __init__(self, count_steps_by: str = "env") -> None:
        if count_steps_by not in ("env", "agent"):
            raise ValueError(f'count_steps_by must be "env" or "agent", not {count_steps_by!r}.')
        if count_steps_by == "agent":
            self.counts_agents = True
        self.iterations = 0
        self.env_steps = 0
        self.agent_steps = 0
        self.episodes = 0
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

    def counts(self) -> Any:
        """The keys by which a record gives its `position`."""
        offline = {"offline_steps": self.offline_steps} if self.offline_steps else {}
        return {"env_steps": self.env_steps, **offline}

    def in_words(self) -> str:
        offline, online = f"{self.offline_steps:,} offline steps", f"{self.env_steps:,} env steps"
        if not self.offline_steps:
            return online
        return f"{offline} and {online}" if self.env_steps else offline

    def mark(self) -> dict[str, float]:
        return {"iterations": self.iterations, "env_steps": self.env_steps, "seconds": self.seconds}

    def add_episodes(self, returns: list[float], lengths: list[int]) -> None:
        # The window grows to hold a whole iteration, so that the log misses no episode.
        keep = max(RECENT_EPISODES, len(returns))
        self.episodes += len(returns)
        self.recent_returns = (self.recent_returns + returns)[-keep:]
        self.recent_lengths = (self.recent_lengths + lengths)[-keep:]


def scalar_returns(stats: CollectStats) -> np.ndarray:
    """One number per episode: the mean of the parts, where rewards are vectors."""
    returns = stats.returns
    return returns if returns.ndim == 1 else returns.reshape(len(returns), -1).mean(axis=1)


def mean(values: list[Any]) -> float | None:
    return sum(values) / len(values) if values else None


def summarise_evaluation(
    stats: CollectStats, env_steps: int, offline_steps: int = 0
) -> EvaluationResult:
    returns = scalar_returns(stats).tolist()
    offline: Any = {"offline_steps": offline_steps} if offline_steps else {}
    return {
        "env_steps": env_steps,
        **offline,
        "episodes": len(returns),
        "return_mean": mean(returns),
        "return_std": float(np.std(returns)) if returns else None,
        "return_min": min(returns, default=None),
        "return_max": max(returns, default=None),
        "length_mean": mean(stats.lens.tolist()),
        "metrics": with_safe_names({n: float(each.mean()) for n, each in stats.metrics.items()}),
    }
