"""`python -m timing.runners.zoo ENV SEED`: SB3 with RL Zoo's settings, until it solves a task."""

import sys
from functools import partial
from typing import Any

import gymnasium
import stable_baselines3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecNormalize,
    sync_envs_normalization,
)

from timing.tasks import EPISODES, EVALUATION_ENVS, TASKS, Task

# The number of envs, and the settings of hyperparams/ppo.yml and sac.yml in rl-baselines3-zoo.
_ZOO: dict[str, tuple[int, dict[str, Any]]] = {
    "CartPole-v1": (
        8,
        {
            "n_steps": 32,
            "batch_size": 256,
            "n_epochs": 20,
            "gamma": 0.98,
            "gae_lambda": 0.8,
            "learning_rate": lambda left: 1e-3 * left,
            "clip_range": lambda left: 0.2 * left,
        },
    ),
    "Acrobot-v1": (16, {"n_steps": 256, "n_epochs": 4, "gae_lambda": 0.94}),
    "Pendulum-v1": (1, {"learning_rate": 1e-3}),
    "LunarLander-v3": (
        16,
        {
            "n_steps": 1024,
            "batch_size": 64,
            "n_epochs": 4,
            "gamma": 0.999,
            "gae_lambda": 0.98,
            "ent_coef": 0.01,
        },
    ),
}
_NORMALIZED = ("Acrobot-v1",)


def _make_envs(task: Task, count: int, training: bool = True) -> VecEnv:
    envs = DummyVecEnv([partial(gymnasium.make, task.env)] * count)
    return VecNormalize(envs, training, norm_reward=training) if task.env in _NORMALIZED else envs


class _UntilSolved(BaseCallback):
    """Evaluates before a rollout, and so after the update that the last one earned."""

    def __init__(self, task: Task, seed: int) -> None:
        super().__init__()
        self.task, self.seed = task, seed
        self.envs = _make_envs(task, EVALUATION_ENVS, training=False)
        self.steps, self.score = 0, -float("inf")

    def _evaluate(self) -> None:
        sync_envs_normalization(self.training_env, self.envs)
        self.envs.seed(1000 * (self.seed + 1))
        self.steps = self.model.num_timesteps
        self.score, _ = evaluate_policy(self.model, self.envs, EPISODES, warn=False)

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps >= self.steps + self.task.every:
            self._evaluate()

    def _on_step(self) -> bool:
        return self.score < self.task.threshold

    def _on_training_end(self) -> None:
        if self.score < self.task.threshold:
            self._evaluate()


def main(env: str, seed: int) -> None:
    task, (num_envs, settings) = TASKS[env], _ZOO[env]
    epsilon = 1e-5 if task.algorithm == "ppo" else 1e-8  # the defaults, which any keyword drops
    model = getattr(stable_baselines3, task.algorithm.upper())(
        "MlpPolicy",
        _make_envs(task, num_envs),
        policy_kwargs={"optimizer_kwargs": {"fused": True, "eps": epsilon}},
        seed=seed,
        device="cpu",
        **settings,
    )
    watch = _UntilSolved(task, seed)
    model.learn(task.steps, watch, log_interval=None)
    print(f"Trained for {watch.steps:,} env steps: return {watch.score:.2f}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
