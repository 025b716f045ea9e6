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
    """Env steps between evaluations: a whole number of either library's rollouts."""
    zoo_flags: str = ""
    """Give rlkit the sizes of RL Zoo, where its preset has others."""

    @property
    def entrants(self) -> tuple[str, ...]:
        return ("rlkit", *["rlkit:zoo"] * bool(self.zoo_flags), "sb3")


_ALL = (
    Task("CartPole-v1", "ppo", 475, 100_000, 4096),
    Task("Pendulum-v1", "sac", -200, 20_000, 1000, "--hidden 256,256 --batch-size 256"),
    Task("LunarLander-v3", "ppo", 200, 1_000_000, 49_152),
)
TASKS = {task.env: task for task in _ALL}
