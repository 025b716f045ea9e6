"""The tasks, their split and budgets, and the rows of results that they make."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium

from pool_env import PoolEnv
from unseen.operations import Admission, Inventory, Maintenance
from unseen.plants import Battery, Reactor, Thermostat
from unseen.problem import Problem

SPLITS = ("tuning", "held-out")
LIBRARIES = {"rlkit": "rlkit", "sb3": "SB3", "sb3-normalized": "SB3, `VecNormalize`"}
STEPS = {"ppo": 300_000, "dqn": 100_000, "sac": 30_000, "td3": 30_000}
ALGORITHMS = {"Discrete": ("ppo", "dqn"), "Box": ("ppo", "sac", "td3")}
POPGYM = "popgym==1.0.7"


@dataclass(frozen=True)
class Task:
    """An env as `rlkit.train` takes it, and either a good policy or a published return."""

    name: str
    env: str | type[Problem]
    split: str
    actions: str
    episodes: int = 100
    good_action: Callable[[Any], Any] | None = None
    best_known: float | None = None

    def check_installed(self) -> None:
        package = self.env.partition(":")[0] if isinstance(self.env, str) else None
        if package and importlib.util.find_spec(package) is None:
            wanted = POPGYM if package == "popgym" else package
            raise ModuleNotFoundError(
                f"The task {self.name} needs {package}. Run `pip install {wanted}`, or leave the "
                "task out with --tasks."
            )

    def make(self, seed: int) -> gymnasium.Env:
        """One env. Only envpool needs the seed here, since it takes none at a reset."""
        if not isinstance(self.env, str):
            return self.env()
        if self.env.startswith("envpool:"):
            return PoolEnv(self.env.removeprefix("envpool:"), seed)
        return gymnasium.make(self.env)


def _own(problem: type[Problem], split: str) -> Task:
    actions = type(problem().action_space).__name__
    return Task(problem.__name__.lower(), problem, split, actions, 100, problem.good_action)


def guess_card(rank: int) -> int:
    """Higher (0) below the middle rank, else lower: the best that needs no memory."""
    return int(rank > 6)


# The best known returns. DeepMind Control: TD-MPC2 (Hansen et al. 2024), the mean of its three
# seeds at the last step in results/ of github.com/nicklashansen/tdmpc2. MiniGrid: PPO in
# benchmark.md of github.com/DLR-RM/rl-baselines3-zoo.
TASKS = (
    _own(Inventory, "tuning"),
    _own(Thermostat, "tuning"),
    _own(Battery, "tuning"),
    Task("swingup", "envpool:CartpoleSwingup-v1", "tuning", "Box", 10, best_known=877.2),
    Task("empty", "envpool:MiniGrid-Empty-Random-5x5-v0", "tuning", "Discrete", best_known=0.968),
    Task("cards", "popgym:popgym-HigherLowerEasy-v0", "tuning", "Discrete", 100, guess_card),
    _own(Admission, "held-out"),
    _own(Maintenance, "held-out"),
    _own(Reactor, "held-out"),
    Task("balance", "envpool:CartpoleBalance-v1", "held-out", "Box", 10, best_known=998.3),
    Task("catch", "envpool:BallInCupCatch-v1", "held-out", "Box", 20, best_known=983.8),
    Task(
        "doorkey", "envpool:MiniGrid-DoorKey-5x5-v0", "held-out", "Discrete", 50, best_known=0.964
    ),
)


@dataclass(frozen=True)
class Row:
    """One algorithm of one library on one task. It has one file of results."""

    library: str
    algorithm: str
    task: Task
    steps: int

    @property
    def stem(self) -> str:
        return f"{self.library}-{self.algorithm}-{self.task.name}"
