"""The tasks that are timed until they are solved."""

from typing import NamedTuple

SEEDS = 5
EPISODES = 20
EVALUATION_ENVS = 10


class Task(NamedTuple):
    env: str
    algorithm: str
    threshold: float
    steps: int
    """RL Zoo's budget. A seed that spends it has not solved the task."""
    every: int
    """Env steps between evaluations, rounded up to whole rollouts."""
    compiled: bool = False
    """Whether rlkit's tensor env and rejax are timed too."""

    @property
    def entrants(self) -> tuple[str, ...]:
        compiled = ["rlkit:tensor", "rejax"] if self.compiled else []
        return (*compiled, "rlkit", "sb3")


_ALL = (
    Task("CartPole-v1", "ppo", 475, 100_000, 4096, compiled=True),
    Task("Acrobot-v1", "ppo", -100, 1_000_000, 4096, compiled=True),
    Task("Pendulum-v1", "sac", -200, 20_000, 1000, compiled=True),
    Task("LunarLander-v3", "ppo", 200, 1_000_000, 49_152),
)
TASKS = {task.env: task for task in _ALL}
