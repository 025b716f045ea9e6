"""What a collector of many agents reports, and how its hooks see an episode."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rlkit.data import Batch, CollectStats, Episode


class AgentStats(CollectStats):
    """`returns` are summed over the agents; `metrics` has them by agent and by policy."""

    __slots__ = ("n_agent_steps",)

    def __init__(
        self, stats: CollectStats, n_agent_steps: int, metrics: Mapping[str, Sequence[float]]
    ) -> None:
        """All that `stats` has, with further `metrics`."""
        counts = stats.n_collected_steps, stats.n_collected_episodes, stats.collect_time
        metrics = {**metrics, **(stats._metrics or {})}
        super().__init__(*counts, stats._returns, stats._lens, metrics)
        self.n_agent_steps = n_agent_steps


@dataclass(eq=False)
class AgentEpisode(Episode):
    """`obs`, `act`, `rew` and `info` are dicts by agent, of those that the last step concerned."""

    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    """For a mapping that draws at random. It is seeded and saved with the run."""
    policies: dict[Hashable, str] = field(default_factory=dict)
    returns: dict[Hashable, float] = field(default_factory=dict)
    """So far, of each agent that has appeared."""
    agent: Hashable = None
    """During `on_trajectory`: whose trajectory it is."""
    trajectories: dict[Hashable, Batch] = field(default_factory=dict)
    """During `on_trajectory`: every agent's, over the same steps, before any edit."""


def won_and_lost(own: float, others: Sequence[float]) -> tuple[float, float]:
    """1 or 0 for each. The highest return wins, also if a team shares it, unless all have it."""
    return float(max(others) <= own > min(others)), float(own < max(others))
