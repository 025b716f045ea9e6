"""What a worker does with its policy and envs when it is asked for a fragment."""

from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from rlkit.checks import check_number
from rlkit.data import AsyncCollector, Collector, CollectStats
from rlkit.data.collect.info_metrics import joined_metrics
from rlkit.distributed.fragments import FragmentBuffer, Rows
from rlkit.distributed.weights import Kinds
from rlkit.env import BaseVectorEnv
from rlkit.multiagent.stats import AgentStats
from rlkit.nn import Optimizer, Target
from rlkit.policy import BasePolicy
from rlkit.policy.families import gradients

# Room in an episode id for the episodes of one life of all workers.
_IDS_PER_RESTART = 2**40

_LEARNING = ("update", "learn", "gradient_step", "post_process_fn")
_LEVELS = ("epsilon", "action_noise")

Outcome = tuple[CollectStats, Rows | None, object]
"""The `stats`, `rows` and `payload` of a fragment."""


class Place(NamedTuple):
    """Where a worker stands among the others."""

    worker_index: int
    num_workers: int
    first_env: int
    num_envs: int
    seed: int | None
    """That of the run's env 0. Each env adds its number."""
    restarts: int


class Job:
    """Made at the learner, where it checks that it suits the policy, and copied to the workers.

    `options` go to the collector. `spread` gives each worker its own level of exploration.
    """

    unneeded: Kinds = (Optimizer, Target)
    stack_num = 1

    def __init__(self, policy: BasePolicy, options: dict[str, Any], spread: float | None) -> None:
        self.options, self.spread = options, spread
        if spread is not None:
            check_number("exploration_spread", spread, 0)
            if not (levels := [name for name in _LEVELS if name in policy.hyperparameters]):
                raise ValueError(
                    f"exploration_spread has no effect on {type(policy).__name__}, which has "
                    f"neither {' nor '.join(_LEVELS)}."
                )
            name = self._level = levels[0]
            if spread and not getattr(policy, name):
                raise ValueError(f"exploration_spread has no effect with {name}=0. Raise that.")

    def make_collector(self, policy: Any, envs: BaseVectorEnv, seed: int) -> object:
        cls = AsyncCollector if envs.is_async else Collector
        return cls(policy, envs, self.make_buffer(len(envs)), seed=seed, **self.options)

    def make_buffer(self, num_envs: int) -> Any:
        return FragmentBuffer(num_envs, self.stack_num)

    def catch_up(self, policy: BasePolicy, amount: Any) -> None:
        """Before the learner's weights are loaded."""

    def adapt(self, policy: BasePolicy, place: Place) -> None:
        """After that: set this worker's level of exploration (Horgan et al. 2018, section 4.1)."""
        if self.spread is not None:
            rank = (place.worker_index - 1) / max(1, place.num_workers - 1)
            level = getattr(policy, self._level)
            setattr(policy, self._level, level * min(level, 1.0) ** (self.spread * rank))

    def run(self, collector: Any, place: Place, amount: Any) -> Outcome:
        """Sample a fragment. Each job has its own kind of `amount`."""
        raise NotImplementedError


class Transitions(Job):
    """Collects so many steps of each env, at random if asked, and sends them."""

    def collect(self, collector: Collector, steps: int, random: bool) -> CollectStats:
        collector.reset_buffer(keep_statistics=True)
        collector.buffer.make_room(ring_size(collector, steps) * collector.env_num)
        return collector.collect(steps * collector.env_num, random=random)

    def run(self, collector: Collector, place: Place, amount: tuple[int, bool]) -> Outcome:
        stats = self.collect(collector, *amount)
        rows = collector.buffer.export()
        return stats, rows._replace(columns=numbered_for_the_run(rows.columns, place)), None


class PrioritizedTransitions(Transitions):
    """Also sends each transition's error. Its n steps and frames end where the fragment does."""

    unneeded = (Optimizer,)

    def __init__(self, policy: BasePolicy, options: dict[str, Any], spread: float | None) -> None:
        super().__init__(policy, options, spread)
        if not hasattr(policy, "td_error"):
            raise ValueError(
                f"worker_priorities needs a td_error, which {type(policy).__name__} lacks."
            )
        if not policy.prioritized:
            raise ValueError("worker_priorities has no effect without prioritized=True.")
        self.stack_num = policy.frame_stack

    def run(self, collector: Collector, place: Place, amount: tuple[int, bool]) -> Outcome:
        stats, rows, _ = super().run(collector, place, amount)
        policy: Any = collector.policy
        priority = policy.learner.priorities(collector.buffer, collector.buffer.in_time_order()[0])
        return stats, rows and rows._replace(priority=priority), None


class WorkerGradient(NamedTuple):
    gradient: np.ndarray
    metrics: dict[str, float]
    statistics: gradients.RolloutStatistics
    """But for those of the observations, which come with every fragment."""


class Gradient(Transitions):
    """Sends the gradient for what it collected, and keeps the transitions to itself."""

    def __init__(self, policy: BasePolicy, options: dict[str, Any], spread: float | None) -> None:
        super().__init__(policy, options, spread)
        if not hasattr(policy, "compute_gradient"):
            raise ValueError(
                f"worker_gradients needs compute_gradient and apply_gradient, as A2C has them, "
                f"but {type(policy).__name__} has not."
            )
        for cls in takewhile(lambda cls: "compute_gradient" not in vars(cls), type(policy).mro()):
            if skipped := sorted(vars(cls).keys() & _LEARNING):
                raise ValueError(
                    f"With worker_gradients, {cls.__name__}.{skipped[0]} would never be called. "
                    "Override differentiate or compute_gradient, or set worker_gradients=False."
                )

    def run(self, collector: Collector, place: Place, amount: tuple[int, bool]) -> Outcome:
        stats, buffer = self.collect(collector, *amount), collector.buffer
        if not len(buffer):  # the env may have kept every step out of learning
            return stats, None, None
        policy: Any = collector.policy
        gradient, metrics = policy.compute_gradient(buffer)
        statistics = gradients.statistics_of(policy, buffer, observations=False)
        if isinstance(gradient, np.ndarray):  # the learner absorbs them itself, for any algorithm
            gradient = gradients.Gradient(gradient, gradients.RolloutStatistics())
        return stats, None, WorkerGradient(gradient, metrics, statistics)


def joined(parts: list[CollectStats], seconds: float | None = None) -> CollectStats:
    """All of these as one, which took `seconds` or else as long as they did together."""
    seconds = sum(each.collect_time for each in parts) if seconds is None else seconds
    ended = [each for each in parts if each.n_collected_episodes]
    stats = CollectStats(
        sum(each.n_collected_steps for each in parts),
        sum(each.n_collected_episodes for each in ended),
        seconds,
        [each.returns for each in ended],
        [each.lens for each in ended],
        joined_metrics(parts),
    )
    moves = [each.n_agent_steps for each in parts if isinstance(each, AgentStats)]
    return AgentStats(stats, sum(moves), {}) if moves else stats


def ring_size(collector: Collector, steps: int) -> int:
    """The most rows that one ring can get from a fragment of so many steps per env."""
    return collector.buffer_size_for(steps * collector.env_num) // collector.env_num


def numbered_for_the_run(rows: dict[str, Any], place: Place) -> dict[str, Any]:
    """With env and episode ids that no other worker has."""
    rows = dict(rows)
    if "env_id" in rows.get("info", ()):
        rows["info"] = {**rows["info"], "env_id": rows["info"]["env_id"] + place.first_env}
    if "episode_id" in rows:
        offset = place.worker_index - 1 + place.restarts * _IDS_PER_RESTART
        rows["episode_id"] = rows["episode_id"] * place.num_workers + offset
    return rows
