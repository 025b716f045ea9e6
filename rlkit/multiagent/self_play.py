"""Self-play: one learner against a pool of frozen snapshots of itself."""

from collections.abc import Mapping

import numpy as np

from rlkit import checkpoint
from rlkit.checks import check_count
from rlkit.multiagent.stats import AgentEpisode, won_and_lost

_RULES = ("latest", "uniform", "losses")
_MEMORY = 0.99
"""What is left of an opponent's record after each further game against it."""


@checkpoint.register
class SelfPlay:
    """A `policy_mapping`: the learner takes a random seat, and one opponent all the others.

    Args:
        every: Steps between snapshots. Until the first, the learner plays itself.
        opponent: Which snapshot to play: the "latest", any ("uniform"), or in proportion to the
            learner's recent "losses" against each.
        pool_size: How many snapshots are kept. The oldest goes first.
        mirror: The share of episodes in which the learner takes every seat.
        learner: The id of the policy that learns.

    Raises:
        ValueError: If an argument is out of its range.
    """

    def __init__(
        self,
        every: int = 10_000,
        opponent: str = "uniform",
        pool_size: int = 20,
        mirror: float = 0.0,
        learner: str = "shared",
    ) -> None:
        if opponent not in _RULES:
            raise ValueError(f"opponent is {opponent!r}. Choose from {', '.join(_RULES)}.")
        if not isinstance(mirror, int | float) or not 0 <= mirror <= 1:
            raise ValueError(f"mirror is {mirror!r}. Give a share between 0 and 1.")
        self.every = check_count("every", every)
        self.pool_size = check_count("pool_size", pool_size)
        self.opponent, self.mirror, self.learner = opponent, float(mirror), learner
        self.pool: dict[str, tuple[float, float]] = {}
        """For each snapshot, oldest first: the learner's recent losses and games against it."""
        self.snapshots = 0

    def chances(self) -> dict[str, float]:
        """How likely each snapshot is to be the opponent."""
        if self.opponent == "losses":
            # One loss in two games is assumed, so that no snapshot's chance is ever zero.
            weights = [(lost + 1) / (games + 2) for lost, games in self.pool.values()]
        else:
            weights = [float(self.opponent == "uniform")] * (len(self.pool) - 1) + [1.0]
        total = sum(weights)
        return {name: weight / total for name, weight in zip(self.pool, weights, strict=False)}

    def assign(self, count: int, rng: np.random.Generator) -> list[str]:
        """A policy for each of `count` seats."""
        if not self.pool or rng.random() < self.mirror:
            return [self.learner] * count
        names, chances = zip(*self.chances().items(), strict=True)
        seats = [names[rng.choice(len(names), p=chances)]] * count
        seats[rng.integers(count)] = self.learner
        return seats

    def judge(self, episode: AgentEpisode) -> dict[str, float]:
        """The metrics of a finished game, which the highest return wins."""
        seats = [(episode.returns.get(who, 0.0), name) for who, name in episode.policies.items()]
        own = [score for score, name in seats if name == self.learner]
        others = [(score, name) for score, name in seats if name != self.learner]
        if not own or not others:
            return {}
        won, lost = won_and_lost(max(own), [score for score, _ in others])
        rates, groups = {"win_rate": won, "loss_rate": lost}, ("", f"{max(others)[1]}/")
        return {f"self_play/{group}{name}": rates[name] for group in groups for name in rates}

    def record(self, metrics: Mapping[str, np.ndarray]) -> None:
        """Add the games that `judge` gave these metrics to the record against each snapshot."""
        for name, (lost, games) in self.pool.items():
            for loss in metrics.get(f"self_play/{name}/loss_rate", ()):
                lost, games = _MEMORY * lost + float(loss), _MEMORY * games + 1
            self.pool[name] = lost, games

    def _after_load(self) -> None:
        SelfPlay(self.every, self.opponent, self.pool_size, self.mirror, self.learner)

    def __repr__(self) -> str:
        return f"SelfPlay(every={self.every}, opponent={self.opponent!r}, {len(self.pool)} in pool)"
