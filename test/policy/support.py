"""Small policies and filled buffers."""

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from rlkit.data import Collector, ReplayBuffer, Sampler
from rlkit.env import make_envs
from rlkit.policy import DQN, PPO, SAC
from rlkit.testing import RandomEnv

CORE = [PPO, DQN, SAC]
VECTOR = Box(-1, 1, (3,), np.float32)
TORQUE = Box(-2, 2, (2,), np.float32)
AS_GIVEN = {"normalize_obs": False, "scale_rewards": False, "layer_norm": False}


def make(cls, observation_space=VECTOR, action_space=None, **settings):
    """Eager and in the env's own units unless asked, so that results can be worked out by hand."""
    if action_space is None:
        action_space = Discrete(3) if "Discrete" in cls.supports.actions else TORQUE
        action_space = TORQUE if issubclass(cls, SAC) else action_space
    small = {"hidden": (8,), "batch_size": 8, "rollout_steps": 8, "epochs": 1, "buffer_size": 200}
    small = {
        name: value for name, value in (small | AS_GIVEN).items() if name in cls.hyperparameters
    }
    if "network" in settings:
        del small["hidden"]
    settings = {**small, "seed": 0, "capture": False, **settings}
    return cls(observation_space=observation_space, action_space=action_space, **settings)


def collector_for(policy, env=None, buffer=None, num_envs=2):
    env = env or (lambda: RandomEnv(policy.observation_space, policy.action_space, length=6))
    buffer = policy.make_buffer(num_envs) if buffer is None else buffer
    return Collector(policy, make_envs(env, num_envs, seed=0), buffer, seed=0)


def filled(policy, steps=16, **options):
    collector = collector_for(policy, **options)
    collector.collect(n_step=steps)
    return collector.buffer


def sampled(policy, buffer):
    """A batch of the kind that the policy learns from, and its slots."""
    return Sampler(buffer, policy.batch_spec(), policy.learner.inputs).sample()


def train(policy, rounds=3, collector=None):
    collector = collector or collector_for(policy)
    for _ in range(rounds):
        collector.collect(n_step=16)
        metrics = policy.update(collector.buffer)
        if policy.on_policy:
            collector.reset_buffer()
    return metrics


def buffer_of(*rows, **options):
    buffer = ReplayBuffer(10, seed=0, **options)
    for row in rows:
        buffer.add({"act": 0, "rew": 0.0, "terminated": False, "truncated": False, **row})
    return buffer


def weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def tensors(batch):
    """A sample as a step gets it."""
    from_numpy = {
        key: torch.as_tensor(value) if isinstance(value, np.ndarray) else tensors(value)
        for key, value in vars(batch).items()
    }
    return type(batch)(
        {
            key: value.float() if getattr(value, "dtype", None) == torch.float64 else value
            for key, value in from_numpy.items()
        }
    )


@torch.no_grad()
def set_linear(layer, weight, bias):
    layer.weight.copy_(torch.as_tensor(weight))
    layer.bias.copy_(torch.as_tensor(bias))
