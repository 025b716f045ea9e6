"""Stable-Baselines3, and sb3-contrib for memory: fused Adam, no monitor and no logger."""

from functools import partial
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from timing import workloads as w
from timing.runners import Job, adam_steps, count_weights, make_pool

PACKAGES = ("stable-baselines3", "sb3-contrib", "torch", "gymnasium", "envpool", "numpy")


class PoolEnv(VecEnv):
    """An envpool pool that resets on the step that ends an episode, as SB3 expects."""

    def __init__(self, pool: Any) -> None:
        self.pool = pool
        super().__init__(len(pool), pool.observation_space, pool.action_space)

    def reset(self) -> np.ndarray:
        return self.pool.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        obs, rew, terminated, truncated, _ = self.pool.step(self.actions)
        done = terminated | truncated
        infos: list[dict[str, Any]] = [{} for _ in done]
        if len(ended := np.flatnonzero(done)):
            for i in ended:
                infos[i] = {
                    "terminal_observation": obs[i].copy(),
                    "TimeLimit.truncated": truncated[i],
                }
            obs[ended] = self.pool.reset(ended)[0]
        return obs, rew, done, infos

    def close(self) -> None:
        self.pool.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.pool, attr_name)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    def set_attr(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("The envs of a pool are not Python objects.")

    env_method = set_attr


def make_envs(workload: w.Workload) -> VecEnv:
    if workload.vectorize == "envpool":
        return PoolEnv(make_pool(workload.env, workload.num_envs))
    makers = [partial(gymnasium.make, workload.env)] * workload.num_envs
    if workload.vectorize == "subprocess":
        return SubprocVecEnv(makers, start_method="fork")
    return DummyVecEnv(makers)


def make_model(cls: type, policy: str, workload: w.Workload, **policy_kwargs: Any) -> Any:
    """SBX has the same constructors, and uses this too."""
    settings: dict[str, Any] = {"learning_rate": w.LR, "gamma": w.GAMMA}
    if workload.kind in ("ppo", "collect"):
        settings.update(
            n_steps=workload.steps,
            n_epochs=workload.epochs,
            gae_lambda=w.GAE_LAMBDA,
            clip_range=w.CLIP,
            ent_coef=w.ENTROPY_WEIGHT,
            vf_coef=w.VALUE_WEIGHT,
            max_grad_norm=w.MAX_GRAD_NORM,
        )
    else:
        settings.update(
            buffer_size=w.BUFFER_SIZE,
            learning_starts=w.LEARNING_STARTS,
            train_freq=workload.train_every,
            gradient_steps=1,
        )
    if workload.kind == "dqn":
        settings.update(
            target_update_interval=w.TARGET_EVERY * workload.train_every,
            exploration_initial_eps=w.EPSILON,
            exploration_final_eps=w.EPSILON,
        )
    if workload.kind == "sac":
        settings.update(tau=w.TAU)
    model = cls(
        policy,
        make_envs(workload),
        batch_size=workload.batch_size,
        policy_kwargs={"net_arch": list(workload.hidden), **policy_kwargs},
        seed=0,
        device="cpu",
        **settings,
    )
    model.set_logger(Logger(None, []))
    return model


def training_job(model: Any, workload: w.Workload) -> Job:
    return Job(
        advance=lambda: model.learn(workload.chunk, log_interval=None, reset_num_timesteps=False),
        work=lambda: model.num_timesteps,
        close=model.env.close,
    )


def build(workload: w.Workload, variant: str) -> Job:
    options: dict[str, Any] = {"optimizer_kwargs": {"fused": True}}
    if workload.lstm:
        from sb3_contrib import RecurrentPPO

        cls, policy = RecurrentPPO, "MlpLstmPolicy"
        options.update(lstm_hidden_size=w.LSTM_UNITS, shared_lstm=True, enable_critic_lstm=False)
    else:
        name = "PPO" if workload.kind == "collect" else workload.kind.upper()
        cls = getattr(stable_baselines3, name)
        policy = "CnnPolicy" if workload.images else "MlpPolicy"
    model = make_model(cls, policy, workload, **options)
    if workload.kind == "collect":
        model.train = lambda: None
    if workload.kind == "sac":
        optimizers = [model.critic.optimizer, model.actor.optimizer, model.ent_coef_optimizer]
    else:
        optimizers = [model.policy.optimizer]
    return training_job(model, workload)._replace(
        updates=lambda: min(map(adam_steps, optimizers)), parameters=count_weights(*optimizers)
    )
