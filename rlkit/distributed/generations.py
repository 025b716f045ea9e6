"""ES and ARS over workers, which exchange seeds and returns and each take the same step."""

from time import perf_counter
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rlkit.data import Collector, CollectStats
from rlkit.distributed import jobs, weights
from rlkit.distributed.collector import WorkerCollector
from rlkit.distributed.workers import RolloutWorkers
from rlkit.policy import BasePolicy
from rlkit.policy.families.population import Scores, play
from rlkit.utils import RunningMeanStd


class Generation(NamedTuple):
    """All that an update is made from."""

    members: np.ndarray
    returns: np.ndarray
    statistics: list[list[RunningMeanStd]]
    """Of each worker's observations."""
    rewards: tuple[float, float]
    """The summary of those that members read as inputs."""


Share = tuple[np.ndarray, Generation | None]
"""The members that a worker is to play, and the generation that it must first learn from."""


class Members(jobs.Job):
    """Plays an episode for each of some members, and sends their returns."""

    unneeded = ()

    def make_buffer(self, num_envs: int) -> Scores:
        return Scores(num_envs)

    def catch_up(self, policy: BasePolicy, amount: Share) -> None:
        if (previous := amount[1]) is not None:
            members, returns, statistics, rewards = previous
            for of_worker in statistics:
                weights.add_pending(policy, of_worker)
            scores = Scores(1)
            scores.add(members, returns)
            policy.population.members = members
            policy.population.add_rewards(rewards)
            policy.update(scores)

    def run(self, collector: Collector, place: jobs.Place, amount: Share) -> jobs.Outcome:
        returns, stats = play(collector, amount[0])
        policy: Any = collector.policy
        return jobs.joined(stats), None, (returns, policy.population.take_rewards())


class PopulationCollector(WorkerCollector):
    """Shares a generation out among the workers.

    Weights go only to a worker whose own are not the learner's bit for bit: one that is new, or
    whose machine rounds differently, or after a restore.
    """

    _job_class = Members

    def __init__(self, policy: BasePolicy, workers: RolloutWorkers, **options: Any) -> None:
        for name in ("background", "fragment_steps"):
            if options.get(name):
                raise ValueError(
                    f"{name} has no effect on {type(policy).__name__}, which waits for the whole "
                    "episodes of each generation."
                )
        super().__init__(policy, workers, Scores(len(workers)), **options)
        self._previous: Generation | None = None
        self.weights_sent = 0
        """How often a worker had to be given the weights."""

    def sample(self, n_step: int, random: bool = False) -> NoReturn:
        raise TypeError("These workers play whole generations. Use play(members).")

    def play(self, members: np.ndarray) -> tuple[np.ndarray, list[CollectStats]]:
        started, present, pool = perf_counter(), self._sender.pack(), self.env.pool
        assert isinstance(present, weights.Weights)
        previous, self._previous = self._previous, None
        starts = [first * len(members) // self.env_num for first in self.env.first_envs]
        shares = np.split(members, starts[1:])
        brief = weights.without_tensors(present)
        calls = [self._order(w, brief, (share, previous)) for w, share in enumerate(shares)]
        for worker, fragment in enumerate(pool.results(calls)):
            if fragment is None:
                calls[worker] = self._order(worker, present, (shares[worker], None))
                self.weights_sent += 1
        fragments = [self._accept(fragment) for fragment in pool.results(calls)]
        returns = np.concatenate([fragment.payload[0] for fragment in fragments])
        population = self.policy.population
        for fragment in fragments:
            population.add_rewards(fragment.payload[1])
        statistics = [each.statistics for each in fragments]
        self._previous = Generation(members, returns, statistics, population.rewards)
        return returns, [self._count(fragments, started)]
