"""A score that means something in a zero-sum game: each learner's return against random play."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import SimpleNamespace

from rlkit.multiagent.collector import MultiAgentCollector
from rlkit.multiagent.matchmaking import Matchmaker
from rlkit.multiagent.stats import AgentEpisode, AgentStats, won_and_lost
from rlkit.run_files import AGAINST_RANDOM

_ROUNDING = 1e-6


def is_zero_sum(returns: Iterable[float], metrics: Mapping[str, Iterable[float]]) -> bool:
    """Whether agents earned something in these episodes, and yet each episode's sum was 0."""
    stake = _stake(metrics)
    return stake > 0 and _are_zero(returns, stake)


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
    matchmaker, stake = collector.policies.matchmaker, _stake(stats.metrics)
    has_games = len(matchmaker.agents) > 1 and stats.n_collected_episodes
    if not (has_games and (always or _are_zero(stats.returns, stake))):
        return stats
    metrics: dict[str, list[float]] = {}
    for agent, seating in _seatings(matchmaker):
        games: list[AgentEpisode] = []
        collector.hooks = SimpleNamespace(on_episode_end=games.append)
        collector.seat(seating, at_random=seating.keys() - {agent})
        collector.collect(steps, episodes)
        for returns in (game.returns for game in games):
            # Only these games tell perfect players who draw from a team that has earned nothing.
            most = max(map(abs, returns.values()))
            if not (always or _are_zero([math.fsum(returns.values())], most)):
                return stats
            stake = max(stake, most)
            if agent in returns:  # An agent need not appear in every episode.
                own, others = returns[agent], [v for k, v in returns.items() if k != agent]
                won, lost = won_and_lost(own, others or [0.0])
                game = {"return": own, "win_rate": won, "loss_rate": lost, f"{agent}/return": own}
                for name, value in game.items():
                    metrics.setdefault(f"{AGAINST_RANDOM}/{name}", []).append(value)
    return AgentStats(stats, stats.n_agent_steps, metrics) if always or stake > 0 else stats


def _stake(metrics: Mapping[str, Iterable[float]]) -> float:
    """The largest gain or loss of one agent in one episode."""
    names = [name for name in metrics if name.startswith("agent/") and name.endswith("/return")]
    return max((abs(value) for name in names for value in metrics[name]), default=0.0)


def _are_zero(sums: Iterable[float], stake: float) -> bool:
    return all(abs(each) <= _ROUNDING * stake for each in sums)


def _seatings(matchmaker: Matchmaker) -> Iterator[tuple[Hashable, dict[Hashable, str]]]:
    """Each seat of each policy that learns.

    The policies of the other seats only say where masks are, so the learner takes all that fit it.
    """
    played = matchmaker.seats()
    anyone = {agent: name for name in reversed(played) for agent in played[name]}
    for name in [name for name in played if name in matchmaker.store.trained] or played:
        fitting = {agent: name for agent in anyone if not matchmaker.misfit(name, agent)}
        for agent in played[name]:
            yield agent, anyone | fitting
