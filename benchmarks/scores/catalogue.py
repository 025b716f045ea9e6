"""The algorithms, tasks and targets that are scored, and what others have published."""

import re
from dataclasses import dataclass, field
from typing import Any

import gymnasium

gymnasium.register("BitFlip15-v0", "rlkit.testing:BitFlipEnv", max_episode_steps=15)
gymnasium.register("Maze-v0", "rlkit.testing:MazeEnv")
gymnasium.register("DogStand-v0", "scores.dog:DogStand")
_HILL = "MountainCarContinuous-v0"
_BITS: dict[str, Any] = {"hidden": (256,), "gamma": 0.9}
# Tianshou's scores at 1M steps come from runs of 3M, with 64 envs.
_TIANSHOU: dict[str, Any] = {"num_envs": 64, "rollout_steps": 32, "lr": "linear:3e-4,0,3000000"}


@dataclass(frozen=True)
class Row:
    algorithm: str
    env: str
    steps: int
    target: float | None
    """What the median over seeds should reach."""
    seeds: int = 5
    keywords: dict[str, Any] = field(default_factory=dict)
    eval_every: int | None = None
    """To report the best of periodic evaluations too, as some sources do."""
    stop_at: float | None = None
    """A mean return in evaluation that ends the run early."""
    control: bool = False
    """It shows what happens without an add-on, and is not meant to reach the target."""

    @property
    def name(self) -> str:
        extras = [f"{key}={value}" for key, value in self.keywords.items()]
        return "/".join([self.algorithm, self.env, *extras])

    @property
    def stem(self) -> str:
        return re.sub(r"[^\w.=-]+", "_", self.name)


ROWS = [
    Row("ppo", "CartPole-v1", 100_000, 475),
    Row("ppo", "envpool:CartPole-v1", 100_000, 475),
    Row("dqn", "CartPole-v1", 100_000, 450),
    Row("dqn", "Acrobot-v1", 50_000, -100),
    Row("c51", "CartPole-v1", 50_000, 450),
    Row("c51", "Acrobot-v1", 50_000, -100),
    Row("rainbow", "CartPole-v1", 50_000, 450),
    Row("rainbow", "Acrobot-v1", 50_000, -100),
    Row("qrdqn", "CartPole-v1", 50_000, 450),
    Row("qrdqn", "Acrobot-v1", 50_000, -100),
    Row("iqn", "CartPole-v1", 50_000, 450),
    Row("iqn", "Acrobot-v1", 50_000, -100),
    Row("fqf", "CartPole-v1", 50_000, 450, seeds=3),
    Row("psrl", "Taxi-v4", 50_000, 7, seeds=3),
    Row("sac", "Pendulum-v1", 20_000, -200),
    Row("es", "CartPole-v1", 200_000, 450, seeds=3),
    Row("ars", "CartPole-v1", 200_000, 450, seeds=3),
    Row("pg", "CartPole-v1", 250_000, 450),
    Row("a2c", "CartPole-v1", 200_000, 450),
    Row("npg", "CartPole-v1", 100_000, 450),
    Row("trpo", "CartPole-v1", 100_000, 450),
    Row("pqn", "CartPole-v1", 200_000, 450),
    Row("pqn", "Acrobot-v1", 100_000, -100),
    Row("dqn", "BitFlip15-v0", 30_000, -8, keywords={**_BITS, "hindsight": "future"}),
    Row("dqn", "BitFlip15-v0", 30_000, -8, keywords=_BITS, control=True),
    Row("ppo", "Maze-v0", 100_000, 0.9, keywords={"curiosity": "rnd"}),
    Row("ppo", "Maze-v0", 100_000, 0.9, keywords={"curiosity": "icm"}),
    Row("ppo", "Maze-v0", 100_000, 0.9, control=True),
    Row("ppo", _HILL, 20_000, 90, keywords={"preset": "default", "noise_correlation": 0.9}),
    Row("ppo", _HILL, 20_000, 90, keywords={"preset": "default"}, control=True),
    *(Row(name, _HILL, 20_000, 90, seeds=3) for name in ("sac", "tqc", "crossq", "simba")),
    *(Row(name, _HILL, 10_000, 90, seeds=3) for name in ("redq", "droq")),
    Row("ppo", "Pendulum-v1", 200_000, -200),
    Row("ddpg", "Pendulum-v1", 20_000, -200),
    Row("td3", "Pendulum-v1", 20_000, -200),
    Row("tqc", "Pendulum-v1", 10_000, -200),
    Row("crossq", "Pendulum-v1", 10_000, -200),
    Row("simba", "Pendulum-v1", 10_000, -200),
    Row("td7", "Pendulum-v1", 10_000, -200, seeds=3),
    Row("simbav2", "Pendulum-v1", 10_000, -200, seeds=3),
    Row("redq", "Pendulum-v1", 3_000, -200),
    Row("droq", "Pendulum-v1", 3_000, -200),
    Row("impala", "CartPole-v1", 300_000, 450, seeds=3, keywords={"num_workers": 2}),
    Row("a3c", "CartPole-v1", 150_000, 150, seeds=3),
    Row("apex-dqn", "CartPole-v1", 150_000, 150, seeds=3),
    Row("apex-ddpg", "Pendulum-v1", 50_000, -300, seeds=3),
    Row("ppo", "envpool:LunarLander-v3", 1_000_000, 200),
    Row("ppo", "envpool:HalfCheetah-v4", 1_000_000, None, eval_every=100_000),
    Row("ppo", "envpool:HalfCheetah-v4", 1_000_000, None, 3, _TIANSHOU, eval_every=100_000),
    Row("ppo", "envpool:Hopper-v4", 1_000_000, None, seeds=3, eval_every=100_000),
    Row("ppo", "envpool:Walker2d-v4", 1_000_000, None, seeds=3, eval_every=100_000),
    Row("ppo", "envpool:Ant-v4", 1_000_000, None, seeds=3, eval_every=100_000),
    Row("sac", "envpool:HalfCheetah-v4", 100_000, None, seeds=3),
    Row("td7", "envpool:HalfCheetah-v4", 100_000, None, seeds=2),
    Row("simbav2", "DogStand-v0", 50_000, 220, seeds=2, keywords={"num_critics": 1}),
    Row("crossq", "envpool:HalfCheetah-v4", 100_000, None, seeds=1),
    Row("ppo", "envpool:Pong-v5", 2_000_000, 0, seeds=1, eval_every=100_000, stop_at=5),
]

PAPERS = {
    "ppo": "Schulman et al. 2017",
    "dqn": "Mnih et al. 2015",
    "c51": "Bellemare et al. 2017",
    "rainbow": "Hessel et al. 2018",
    "qrdqn": "Dabney et al. 2018a",
    "iqn": "Dabney et al. 2018b",
    "fqf": "Yang et al. 2019",
    "psrl": "Osband et al. 2013",
    "sac": "Haarnoja et al. 2018",
    "es": "Salimans et al. 2017",
    "ars": "Mania et al. 2018",
    "pg": "Williams 1992",
    "a2c": "Mnih et al. 2016",
    "npg": "Kakade 2001",
    "trpo": "Schulman et al. 2015",
    "pqn": "Gallici et al. 2025",
    "ddpg": "Lillicrap et al. 2016",
    "td3": "Fujimoto et al. 2018",
    "tqc": "Kuznetsov et al. 2020",
    "crossq": "Bhatt et al. 2024",
    "simba": "Lee et al. 2025a",
    "td7": "Fujimoto et al. 2023",
    "simbav2": "Lee et al. 2025b",
    "redq": "Chen et al. 2021",
    "droq": "Hiraoka et al. 2022",
    "impala": "Espeholt et al. 2018",
    "a3c": "Mnih et al. 2016",
    "apex-dqn": "Horgan et al. 2018",
    "apex-ddpg": "Horgan et al. 2018",
    "bc": "Pomerleau 1988",
    "td3bc": "Fujimoto and Gu 2021",
    "cql": "Kumar et al. 2020",
    "iql": "Kostrikov et al. 2021",
    "awac": "Nair et al. 2020",
    "crr": "Wang et al. 2020",
    "bcq": "Fujimoto et al. 2019",
    "gail": "Ho and Ermon 2016",
}

# Those that learn from a dataset, each with the one of benchmarks/offline.py whose score is shown.
FROM_DATASETS = {
    "bc": "cartpole-expert",
    **dict.fromkeys(("td3bc", "cql", "iql", "awac", "crr", "bcq", "td7"), "pendulum-mixed"),
    "gail": "cartpole-expert",
}

# PPO after 1M steps, as mean and deviation over seeds: CleanRL's final training return
# (docs/benchmark/ppo_continuous_action.md), and Tianshou's best test return (examples/mujoco).
PUBLISHED = {
    "envpool:HalfCheetah-v4": ((1443, 46), (5784, 1244)),
    "envpool:Hopper-v4": ((2383, 272), (2609, 701)),
    "envpool:Walker2d-v4": ((2288, 572), (3589, 757)),
    "envpool:Ant-v4": (None, (3258, 1079)),
}
