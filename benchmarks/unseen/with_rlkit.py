"""rlkit, given nothing but the env, the steps and the seed."""

from collections.abc import Callable
from typing import Any

import rlkit
from scores.results import describe
from unseen.catalogue import Row


def _train(row: Row, steps: int, seed: int, **keywords: Any) -> rlkit.Trainer:
    quiet = {"progress": False, "eval_every": None}
    return rlkit.train(row.algorithm, row.task.env, steps, seed=seed, **quiet | keywords)


def settings_of(row: Row, keywords: dict[str, Any]) -> dict[str, Any]:
    """What the defaults and the keywords come to."""
    with _train(row, 0, 0, **{"schedule_steps": row.steps} | keywords) as trainer:
        return describe(trainer, row.steps)


def learn(row: Row, seed: int, keywords: dict[str, Any]) -> tuple[Callable[[Any], Any], int]:
    """The deterministic policy, and the env steps that were taken."""
    with _train(row, row.steps, seed, **keywords) as trainer:
        policy = trainer.policy
        return lambda obs: policy.act(obs)[0], trainer.env_steps
