"""What a collector of many agents reports, and how its hooks see an episode."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlkit.data import Batch, CollectStats, Episode


class AgentStats(CollectStats):
    """`returns` are summed over the agents; `metrics` has them by agent and by policy."""

    __slots__ = ("n_agent_steps",)

    def __init__(self, *fields: Any, n_agent_steps: int) -> None:
        super().__init__(*fields)
        self.n_agent_steps = n_agent_steps

    def with_metrics(self, metrics: dict[str, list[float]]) -> "AgentStats":
        """A copy that has these metrics too."""
        stats = copy.copy(self)
        stats._metrics = {**(self._metrics or {}), **metrics}
        return stats


@dataclass(eq=False)
class AgentEpisode(Episode):
    """`obs`, `act`, `rew` and `info` are dicts by agent, of those that the last step concerned."""

    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    """For a mapping that draws at random. It is seeded and saved with the run."""
    policies: dict[Any, str] = field(default_factory=dict)
    returns: dict[Any, float] = field(default_factory=dict)
    """So far, of each agent that has appeared."""
    agent: Any = None
    """During `on_trajectory`: whose trajectory it is."""
    trajectories: dict[Any, Batch] = field(default_factory=dict)
    """During `on_trajectory`: every agent's, over the same steps, before any edit."""


def won_and_lost(own: float, others: Sequence[float]) -> tuple[float, float]:
    """1 or 0 for each. The highest return wins, also if a team shares it, unless all have it."""
    return float(max(others) <= own > min(others)), float(own < max(others))
