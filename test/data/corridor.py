"""Toy envs and policies whose every transition can be worked out by hand."""

import time

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from rlkit.data import Batch
from rlkit.env import DummyVectorEnv
from rlkit.policy import BasePolicy


def picture(position):
    """Four frames that each show the position in another pattern."""
    frames = np.zeros((4, 84, 84), np.int64)
    frames[:3] = position
    frames[1, ::2] = frames[2, :, ::2] = 0
    np.fill_diagonal(frames[3], position)
    return frames


class Corridor(gymnasium.Env):
    """Action 1 walks right and action 0 left. The far end pays 1 and terminates."""

    def __init__(self, length, view="number", rewards=None, delay=0.0):
        self.length, self.view, self.rewards, self.delay = length, view, rewards, delay
        self.action_space = spaces.Discrete(2)
        number = spaces.Box(0, length, (1,))
        self.observation_space = {
            "number": number,
            "dict": spaces.Dict(index=number, rand=spaces.Box(0, 1, (1,), np.float64)),
            "picture": spaces.Box(0, 255, (4, 84, 84), np.int64),
        }[view]
        self.position = None

    def observe(self):
        if self.delay:
            time.sleep(self.delay * self.np_random.random())
        if self.view == "picture":
            return picture(self.position)
        number = np.array([self.position], np.float32)
        if self.view == "dict":
            return {"index": number, "rand": self.np_random.random(1)}
        return number

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = (options or {}).get("start", 0)
        return self.observe(), {"key": 1, "env": self}

    def step(self, action):
        if self.position == self.length:
            raise RuntimeError("stepped past the end")
        self.position = self.position + 1 if action == 1 else max(self.position - 1, 0)
        arrived = self.position == self.length
        reward = [int(arrived)] * self.rewards if self.rewards else int(arrived)
        info = {"key": 1, "env": self} if action == 1 else {}
        return self.observe(), reward, arrived, False, info


class Graph:
    """Stands for an observation that is not an array."""

    def __init__(self, nodes):
        self.edges = {node: [(node + 1) % nodes] for node in range(nodes)}


class Shapeless(gymnasium.Env):
    """Declares no spaces and never ends."""

    def __init__(self, nodes, kind):
        self.nodes, self.kind = nodes, kind

    def observe(self):
        return Graph(self.nodes) if self.kind == "graph" else np.ones((self.nodes, 32))

    def reset(self, *, seed=None, options=None):
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 1.0, False, False, {}


class Clock(gymnasium.Env):
    """Observes the step number and pays it, whatever the action. Subclasses add one quirk each."""

    def __init__(self, length):
        self.length = length
        self.observation_space = spaces.Box(0, np.inf, (1,))
        self.action_space = spaces.Discrete(3)
        self.time = self.resets = 0

    def observe(self):
        return np.array([self.time], np.float32)

    def pay(self):
        return float(self.time)

    def describe(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.resets += 1
        return self.observe(), self.describe()

    def step(self, action):
        self.time += 1
        return self.observe(), self.pay(), self.time == self.length, False, self.describe()


def vector(make, lengths, kind=DummyVectorEnv, options=None, **keywords):
    return kind([lambda n=n: make(n, **keywords) for n in lengths], **options or {})


def self_resetting(make, lengths, **keywords):
    """Envs that cannot pause, and spend a step on each reset."""
    return VectorWrapper(SyncVectorEnv([lambda n=n: make(n, **keywords) for n in lengths]))


class Walker(BasePolicy):
    """Always plays action 1, as a float, and counts its steps in a state that it edits in place."""

    def __init__(self, action_space=None, shape=()):
        super().__init__(action_space=action_space or spaces.Box(-1, 1, (1,)))
        self.shape = shape

    def forward(self, batch, state=None):
        count = len(batch.obs)
        if state is None:
            state = np.zeros((count, 2))
        state += 1
        return Batch(act=np.ones((count, *self.shape)), state=state)

    def learn(self, batch):
        return {}


class Steady(BasePolicy):
    """Always plays one valid action, and remembers the batches that it saw."""

    def __init__(self, action=1):
        super().__init__(action_space=spaces.Discrete(3))
        self.action = action
        self.seen = []

    def forward(self, batch, state=None):
        self.seen.append(batch)
        return Batch(act=np.full(len(batch.obs), self.action))

    def learn(self, batch):
        return {}


def column(buffer, key):
    """A stored column, oldest first and ring by ring, as a flat list."""
    return np.ravel(getattr(buffer, key)[buffer.sample_indices(0)]).tolist()
