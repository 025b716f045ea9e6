"""Envs whose every step can be traced to its place, and small runs on them."""

import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import rlkit
from rlkit.policy import PPO


class Counter(gymnasium.Env):
    """Observes (worker, env, step), pays 1 a step, and ends after `length` steps.

    Worker 2 does what the file `trap` says at its next step, and deletes the file.
    """

    observation_space = spaces.Box(0, 100, (3,), np.float32)

    def __init__(self, worker_index, vector_index, length=5, trap=None):
        self.action_space = spaces.Discrete(2)
        self.place, self.length, self.trap = (worker_index, vector_index), length, trap
        self.first_seed, self.steps = None, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.first_seed = seed if self.first_seed is None else self.first_seed
        self.time = 0
        return np.float32([*self.place, 0]), {}

    def step(self, action):
        if self.trap is not None and self.place[0] == 2 and Path(self.trap).exists():
            self._spring(Path(self.trap))
        self.time += 1
        self.steps += 1
        return np.float32([*self.place, self.time]), 1.0, self.time == self.length, False, {}

    def _spring(self, trap):
        fault = trap.read_text()
        trap.unlink()
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            time.sleep(600)
        raise KeyError("the env is broken")


def small_policy(envs, cls=PPO, **settings):
    spaces = envs.single_action_space, envs.single_observation_space
    return cls(*spaces, seed=0, capture=False, hidden=(8,), **settings)


SMALL = {
    "ppo": {"rollout_steps": 8, "epochs": 2},
    "pg": {"rollout_steps": 8},
    "a2c": {"rollout_steps": 8},
    "a3c": {"rollout_steps": 8, "iteration_steps": 32},
    "impala": {"rollout_steps": 8},
    "es": {"population_size": 6, "horizon": 12},
    "ars": {"population_size": 6, "horizon": 12},
}
REPLAY = {"learning_starts": 16, "train_every": 8, "batch_size": 8, "iteration_steps": 32}
CONTINUOUS = ("sac", "ddpg", "td3", "apex-ddpg")


def small_run(algorithm, env=None, **settings):
    settings = {
        **{"seed": 0, "num_envs": 2, "num_workers": 2, "hidden": (8,), "capture": False},
        **{"preset": "default", "schedule_steps": 1000, "eval_every": None, "progress": False},
        **SMALL.get(algorithm, REPLAY),
        **settings,
    }
    if settings["num_workers"]:
        settings.setdefault("background", False)
    env = env or ("Pendulum-v1" if algorithm in CONTINUOUS else "CartPole-v1")
    return rlkit.train(algorithm, env, 0, **settings)


def process_ids(workers):
    return workers.foreach_worker(lambda worker: os.getpid())


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
