"""What a worker does with its policy and envs when it is asked for a fragment."""

from itertools import takewhile
from typing import Any

import numpy as np

from rlkit.checks import check_number
from rlkit.data import CollectStats
from rlkit.distributed.fragments import FragmentBuffer, Rows
from rlkit.distributed.weights import Kinds
from rlkit.distributed.worker import Place
from rlkit.nn import Adam, Target
from rlkit.nn.reward_scale import summarize
from rlkit.policy.replay import priorities
from rlkit.trainer.envs import collector_class

# Room in an episode id for the episodes of one life of all workers.
_IDS_PER_RESTART = 2**40

_LEARNING = ("update", "learn", "gradient_step", "post_process_fn")
_LEVELS = ("epsilon", "action_noise")

Outcome = tuple[CollectStats, Rows | None, Any]


class Transitions:
    """Collects so many steps of each env, and sends them. `options` go to the collector.

    A job is made at the learner, where it checks that it suits the policy, and copied to workers.
    """

    unneeded: Kinds = (Adam, Target)
    learns_from_rows = True
    stack_num = 1

    def __init__(self, policy: Any, options: dict[str, Any], spread: float | None) -> None:
        self.options, self.spread = options, spread
        if spread is not None:
            check_number("exploration_spread", spread, 0)
            if not any(name in policy.hyperparameters for name in _LEVELS):
                raise ValueError(
                    f"exploration_spread has no effect on {type(policy).__name__}, which has "
                    f"neither {' nor '.join(_LEVELS)}."
                )
            if spread and not getattr(policy, name := _level_of(policy)):
                raise ValueError(f"exploration_spread has no effect with {name}=0. Raise that.")

    def catch_up(self, policy: Any, amount: Any) -> None:
        """Before the weights of an order are loaded."""

    def adapt(self, policy: Any, place: Place) -> None:
        """Set this worker's level of exploration (Horgan et al. 2018, section 4.1)."""
        if self.spread is not None:
            name = _level_of(policy)
            rank = (place.worker_index - 1) / max(1, place.num_workers - 1)
            level = getattr(policy, name)
            setattr(policy, name, level * min(level, 1.0) ** (self.spread * rank))

    def make_collector(self, policy: Any, envs: Any, place: Place, seed: int) -> Any:
        buffer = FragmentBuffer(len(envs), self.stack_num)
        return collector_class(envs)(policy, envs, buffer, seed=seed, **self.options)

    def ring_size(self, collector: Any, steps: int) -> int:
        return collector.buffer_size_for(steps * collector.env_num) // collector.env_num

    def collect(self, collector: Any, steps: int, random: bool) -> CollectStats:
        collector.reset_buffer(keep_statistics=True)
        collector.buffer.make_room(self.ring_size(collector, steps) * collector.env_num)
        return collector.collect(steps * collector.env_num, random=random)

    def run(self, collector: Any, place: Place, amount: tuple[int, bool]) -> Outcome:
        stats = self.collect(collector, *amount)
        rows = collector.buffer.export()
        return stats, rows._replace(columns=numbered_for_the_run(rows.columns, place)), None


class PrioritizedTransitions(Transitions):
    """Also sends each transition's error. Its n steps and frames end where the fragment does."""

    unneeded = (Adam,)

    def __init__(self, policy: Any, options: dict[str, Any], spread: float | None) -> None:
        super().__init__(policy, options, spread)
        if not hasattr(policy, "td_error"):
            raise ValueError(
                f"worker_priorities needs a td_error, which {type(policy).__name__} lacks."
            )
        if not policy.prioritized:
            raise ValueError("worker_priorities has no effect without prioritized=True.")
        self.stack_num = policy.frame_stack

    def run(self, collector: Any, place: Place, amount: tuple[int, bool]) -> Outcome:
        stats, rows, _ = super().run(collector, place, amount)
        slots = collector.buffer.in_time_order()[0]
        priority = priorities(collector.policy, collector.buffer, slots)
        return stats, rows and rows._replace(priority=priority), None


class Gradient(Transitions):
    """Sends the gradient for what it collected, and keeps the transitions to itself."""

    learns_from_rows = False

    def __init__(self, policy: Any, options: dict[str, Any], spread: float | None) -> None:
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

    def run(self, collector: Any, place: Place, amount: tuple[int, bool]) -> Outcome:
        stats, buffer = self.collect(collector, *amount), collector.buffer
        if not len(buffer):  # the env may have kept every step out of learning
            return stats, None, None
        mask_width = buffer.gather(np.zeros(1, np.int64), "mask").size if buffer.has("mask") else 0
        rewards = summarize(buffer.gather(buffer.sample_indices(0), "rew").reshape(-1))
        gradient, metrics = collector.policy.compute_gradient(buffer)
        return stats, None, (gradient, metrics, mask_width, rewards)


def _level_of(policy: Any) -> str:
    return next(name for name in _LEVELS if name in policy.hyperparameters)


def numbered_for_the_run(rows: dict[str, Any], place: Place) -> dict[str, Any]:
    """With env and episode ids that no other worker has."""
    rows = dict(rows)
    if "env_id" in rows.get("info", ()):
        rows["info"] = {**rows["info"], "env_id": rows["info"]["env_id"] + place.first_env}
    if "episode_id" in rows:
        offset = place.worker_index - 1 + place.restarts * _IDS_PER_RESTART
        rows["episode_id"] = rows["episode_id"] * place.num_workers + offset
    return rows
