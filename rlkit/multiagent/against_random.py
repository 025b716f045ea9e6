"""A measure of play that holds in a zero-sum game: each learner, in each seat, against chance."""

import math
from collections.abc import Iterator
from typing import Any

from rlkit.multiagent import matchmaking as mappings
from rlkit.multiagent.collector import MultiAgentCollector
from rlkit.multiagent.stats import AgentEpisode, AgentStats
from rlkit.run_files import AGAINST_RANDOM

_ROUNDING = 1e-6


class _Games:
    """A collector's hooks that keep each game's returns by agent."""

    def __init__(self) -> None:
        self.returns: list[dict[Any, float]] = []

    def on_episode_end(self, episode: AgentEpisode) -> None:
        self.returns.append(episode.returns)


def with_games_against_random(
    stats: AgentStats,
    collector: MultiAgentCollector,
    steps: int | None,
    episodes: int | None,
    always: bool,
) -> AgentStats:
    """Add the metrics of so many further games in each seat, if the game is zero-sum or `always`.

    `stats` are those of the evaluation that `collector` has just played.
    """
    own = [each for name, each in stats.metrics.items() if name.startswith("agent/")]
    size = max((abs(each).max() for each in own), default=0.0)
    if len(collector.policy.policies.agents) < 2 or not stats.n_collected_episodes:
        return stats
    if not always and abs(stats.returns).max() > _ROUNDING * size:
        return stats
    metrics: dict[str, list[float]] = {}
    is_decided = size > 0
    for agent, seating in _seatings(collector.policy.policies):
        collector.hooks = games = _Games()
        collector.seat(seating, at_random=seating.keys() - {agent})
        collector.collect(steps, episodes)
        for returns in games.returns:
            size = max(map(abs, returns.values()), default=0.0)
            # Agents that cooperate on a sparse reward may have summed to 0 by earning nothing.
            if not always and abs(math.fsum(returns.values())) > _ROUNDING * size:
                return stats
            is_decided |= size > 0
            mine = returns.get(agent, 0.0)
            best = max((each for other, each in returns.items() if other != agent), default=0.0)
            game = {"return": mine, "win_rate": mine > best, "loss_rate": mine < best}
            for name, value in {**game, f"{agent}/return": mine}.items():
                metrics.setdefault(f"{AGAINST_RANDOM}/{name}", []).append(float(value))
    return stats.with_metrics(metrics) if always or is_decided else stats


def _seatings(policies: Any) -> Iterator[tuple[Any, dict[Any, str]]]:
    """Each seat of each policy that learns. The other seats' policies only lend their spaces."""
    played = mappings.seats(policies._mapping, policies.agents)
    anyone = {agent: name for name in reversed(played) for agent in played[name]}
    for name in [name for name in played if name in policies.policies_to_train] or played:
        for agent in played[name]:
            yield agent, {**anyone, agent: name}
