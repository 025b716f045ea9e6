"""One iteration's counts and timings: kept while a source works, then summarised as a record."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from itertools import chain
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from rlkit.capture.table import Table
from rlkit.data import CollectStats, Mixture
from rlkit.data.collect.info_metrics import joined_metrics
from rlkit.data.collect.protocol import Collecting
from rlkit.errors import NonFiniteError
from rlkit.policy.families import population
from rlkit.run_files import SUCCESS_RATE
from rlkit.trainer.logging.plain_data import with_safe_names
from rlkit.trainer.logging.record import (
    Result,
    Totals,
    episode_means,
    policy_extremes,
    scalar_returns,
)
from rlkit.trainer.scheduler import Scheduler


class Peers(Protocol):
    """The learners of a run that has several; see `rlkit.trainer.learners.member`."""

    count: int

    def share(self, n_step: int) -> int: ...
    def collected(self, steps: int) -> int: ...
    def all_hold(self, condition: bool) -> bool: ...
    def learn(self, update: Callable[[Any], Any], buffer: object) -> Any: ...


@dataclass(eq=False, repr=False)
class Iteration:
    """What a source collects and updates through, so that the run counts and times both.

    An off-policy source calls these thousands of times a second, so they only append and add;
    the trainer summarises once, at the end.
    """

    policy: Any
    _totals: Totals
    _scheduler: Scheduler
    _on_update: Sequence[Callable[[Mapping[str, float]], None]]

    def __post_init__(self) -> None:
        self.samples: list[CollectStats] = []
        """Those that finished an episode."""
        self.losses: list[Mapping[str, float]] = []
        self.sampling_seconds = self.learning_seconds = self.data_age = 0.0
        self.mixture: Mixture | None = None
        """If set, the policy gets this in place of the buffer that a source updates from."""
        self.peers: Peers | None = None
        """If set, steps are those of all learners, and updates are made together."""
        self._steps_before, self._episodes_before = self._totals.position, self._totals.episodes
        self._mean_losses: dict[str, float] = {}

    @property
    def steps(self) -> int:
        """Of the whole run so far, by env or by agent as it counts them."""
        return self._totals.steps

    @property
    def offline_steps(self) -> int:
        return self._totals.offline_steps

    @property
    def learners(self) -> int:
        return 1 if self.peers is None else self.peers.count

    def has_data(self, buffer: Sized) -> bool:
        """Whether there is anything to update from, for every learner."""
        return len(buffer) > 0 if self.peers is None else self.peers.all_hold(len(buffer) > 0)

    def collect(self, collector: Collecting, n_step: int, random: Any = False) -> int:
        """Bring the schedules up to date and collect. Returns the number of steps taken.

        `random` says whether to act at random or, with many agents, which policies do.
        """
        totals, peers = self._totals, self.peers
        if self._scheduler.values:
            self._scheduler.apply(totals.steps)
        stats = collector.collect(n_step if peers is None else peers.share(n_step), None, random)
        steps = stats.n_collected_steps
        if peers is not None:
            steps = peers.collected(steps)
        totals.env_steps += steps
        totals.agent_steps += getattr(stats, "n_agent_steps", steps)
        self.sampling_seconds += stats.collect_time
        if stats.n_collected_episodes:
            self.samples.append(stats)
        return steps

    def play(self, collector: Collecting, members: np.ndarray) -> np.ndarray:
        """Bring the schedules up to date, and get the return of each member of a population."""
        totals = self._totals
        self._scheduler.apply(totals.steps)
        play = getattr(collector, "play", None) or partial(population.play, collector)
        returns, samples = play(members)
        for stats in samples:
            totals.env_steps += stats.n_collected_steps
            totals.agent_steps += stats.n_collected_steps
            self.sampling_seconds += stats.collect_time
        self.samples += samples
        return returns

    def update(self, buffer: object, learn: Callable[[Any], Any] | None = None) -> None:
        """`learn` takes the place of `policy.update`, for data that is not a buffer."""
        started, buffer = perf_counter(), self.mixture or buffer
        learn = learn or self.policy.update
        losses = learn(buffer) if self.peers is None else self.peers.learn(learn, buffer)
        self.learning_seconds += perf_counter() - started
        if losses:
            self.losses.append(losses)
        for hook in self._on_update:
            hook(losses)

    @property
    def is_plain(self) -> bool:
        """Whether a native table may stand for `collect` and `update`, by the members below."""
        return (
            type(self) is Iteration and not self._on_update and self.mixture is self.peers is None
        )

    @property
    def scheduled(self) -> Collection[str]:
        """The attributes of the policy that each `collect` may assign."""
        return list(self._scheduler.values)

    def add_schedules(self, table: Table) -> None:
        """A row that brings the schedules up to date, if there are any."""
        if self._scheduler.values:
            table.call(lambda: self._scheduler.apply(self._totals.steps))

    def add_count(self, table: Table, steps: np.ndarray) -> None:
        """Rows that count so many env steps as a cell holds."""
        for name in ("env_steps", "agent_steps"):
            table.increase(vars(self._totals), name, steps)

    def enter(
        self, stats: CollectStats, losses: list[dict[str, float]], learning_seconds: float
    ) -> None:
        """Take what a table with those rows has collected and learnt."""
        self.sampling_seconds += stats.collect_time
        self.learning_seconds += learning_seconds
        self.samples += [stats] * bool(stats.n_collected_episodes)
        self.losses += filter(None, losses)

    def learn_offline(self, data: object, steps: int) -> None:
        """Update until that many more gradient steps are taken. They count as steps of the run."""
        policy, totals = self.policy, self._totals
        goal = totals.offline_steps + steps
        while totals.offline_steps < goal:
            self._scheduler.apply(totals.steps)
            before = policy.gradient_steps
            self.update(data)
            totals.offline_steps += max(1, policy.gradient_steps - before)

    def finish(self) -> None:
        """Add the iteration to the run's totals."""
        returns = [value for stats in self.samples for value in scalar_returns(stats).tolist()]
        lengths = [value for stats in self.samples for value in stats.lens.tolist()]
        self._metrics = with_safe_names(joined_metrics(self.samples))
        if returns and SUCCESS_RATE in self._totals.recent_metrics:
            self._metrics.setdefault(SUCCESS_RATE, [0.0] * len(returns))
        self._totals.add_episodes(returns, lengths, self._metrics)
        self._totals.iterations += 1
        for name in dict.fromkeys(chain.from_iterable(self.losses)):
            values = [losses[name] for losses in self.losses if name in losses]
            try:
                value = self._mean_losses[name] = sum(map(float, values)) / len(values)
            except (TypeError, ValueError, RuntimeError):
                raise TypeError(
                    f"{type(self.policy).__name__}.update returned {values[0]!r} as {name!r}. "
                    "Return one number for each name."
                ) from None
            # Built-in policies refuse such an update; a user's own may not, and must not be saved.
            if "loss" in name and not math.isfinite(value):
                raise NonFiniteError(
                    f"{name} was {value} in iteration {self._totals.iterations}. The run was "
                    "stopped before any checkpoint of these weights was written."
                )

    def result(self, seconds: float, evaluating: float, restored: dict[str, float]) -> Result:
        """The record. Of its `seconds`, so many went on `evaluating`.

        `restored` holds the totals at the last restore.
        """
        totals, metrics = self._totals, self._metrics
        steps = totals.position - self._steps_before
        means = {name: sum(values) / len(values) for name, values in metrics.items()}
        return {
            "iteration": totals.iterations,
            **totals.counts(),
            "agent_steps": totals.agent_steps,
            "gradient_steps": int(self.policy.gradient_steps),
            "episodes": totals.episodes,
            "new_episodes": totals.episodes - self._episodes_before,
            **episode_means(totals.recent_returns, totals.recent_lengths),
            "metrics": means | policy_extremes(metrics),
            "losses": self._mean_losses,
            "schedules": dict(self._scheduler.values),
            "data_age": self.data_age,
            "steps_per_second": steps / max(seconds - evaluating, 1e-9),
            "time": {
                "sampling": self.sampling_seconds,
                "learning": self.learning_seconds,
                "evaluation": evaluating,
                "iteration": seconds,
                "total": totals.seconds,
            },
            "since_restore": {name: x - restored[name] for name, x in totals.snapshot().items()},
            "evaluation": totals.evaluation and totals.evaluation.copy(),
            "recent_returns": list(totals.recent_returns),
            "recent_lengths": list(totals.recent_lengths),
        }
