"""Envs and policies with known answers, which need no compiling."""

import gymnasium
import numpy as np
import torch

import rlkit
from rlkit.data import Batch, Collector, VectorReplayBuffer
from rlkit.env import make_envs
from rlkit.policy import BasePolicy


class Ticks(gymnasium.Env):
    """Ends after `length` steps. Each pays 1, plus `noise` times a random number."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (1,))

    def __init__(self, length=5, noise=0.0):
        self.action_space = gymnasium.spaces.Discrete(2)
        self.length, self.noise = length, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        reward = 1 + self.noise * self.np_random.random()
        return np.array([self.time], np.float32), reward, self.time == self.length, False, {}


class PaysAction(Ticks):
    """Episodes of one step, whose return is the action."""

    def __init__(self):
        super().__init__(length=1)
        self.action_space = gymnasium.spaces.Discrete(100)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(action), *rest


class Adder(BasePolicy):
    """Each update adds `lr` to the weight. It acts `action`, and notes what it was given."""

    on_policy = True

    def __init__(self, observation_space, action_space, lr=1.0):
        super().__init__(action_space=action_space, observation_space=observation_space)
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.lr = lr
        self.action = 0
        self.reward_seen = 0.0
        self.sizes = []

    def forward(self, batch, state=None):
        return Batch(act=np.full(len(batch.obs), self.action))

    def update(self, buffer):
        self.sizes.append(len(buffer))
        self.reward_seen += float(buffer.rew[buffer.sample_indices(0)].sum())
        self.weight.data += self.lr
        self.gradient_steps += 1
        return {"loss": float(self.gradient_steps)}

    def learn(self, batch):
        raise AssertionError("update does all the work")


class ReplayAdder(Adder):
    on_policy = False
    learning_starts = 20
    train_every = 4


def make_trainer(cls=Adder, env=Ticks, num_envs=2, size=None, options=None, **keywords):
    """By default, an iteration is one episode in each of two envs: 10 steps."""
    envs = make_envs(env, num_envs, seed=0)
    policy = cls(envs.single_observation_space, envs.single_action_space)
    buffer = VectorReplayBuffer(size or (10 if cls.on_policy else 1000), num_envs, seed=0)
    collector = Collector(policy, envs, buffer, seed=0, **options or {})
    return rlkit.Trainer(policy, collector, **{"progress": False, **keywords})


def hook(**functions):
    """A callback from functions that take the trainer and the hook's arguments."""
    methods = {name: staticmethod(function) for name, function in functions.items()}
    return type("Hook", (rlkit.Callback,), methods)()
