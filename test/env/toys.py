"""Small envs with known outputs, and a naive collector over the columnar protocol."""

import os
import signal
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rlkit.env.adapting import as_columnar


class Counter(gym.Env):
    """Observes its step count, pays ten times that, and terminates at `length`."""

    def __init__(self, length=3):
        self.length = length
        self.observation_space = spaces.Box(0, 1000, (1,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.t = None

    def observe(self):
        return np.array([self.t], np.float32)

    def describe(self):
        return {"t": self.t}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = (options or {}).get("start", 0)
        return self.observe(), self.describe()

    def step(self, action):
        if self.t >= self.length:
            raise RuntimeError("stepped after the end")
        self.t += 1
        return self.observe(), 10.0 * self.t, self.t == self.length, False, self.describe()


class Scripted(Counter):
    """Takes its observations and infos from functions of the step count."""

    def __init__(self, obs=None, info=None, space=None, length=3):
        super().__init__(length)
        self.obs, self.info = obs, info
        self.observation_space = space or self.observation_space

    def observe(self):
        return self.obs(self.t) if self.obs else super().observe()

    def describe(self):
        return self.info(self.t) if self.info else {}


class Faulty(Counter):
    """Action 1 sets off its fault."""

    def __init__(self, fault):
        super().__init__(length=100)
        self.fault = fault
        self.pid = os.getpid()

    def step(self, action):
        if action == 1:
            if self.fault == "raise":
                raise KeyError("no such door")
            if self.fault == "exit":
                os._exit(7)
            if self.fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600)
        return super().step(action)


class Gated(Counter):
    """A step waits until a file exists."""

    def __init__(self, gate):
        super().__init__(length=100)
        self.gate = gate

    def step(self, action):
        while not os.path.exists(self.gate):
            time.sleep(0.002)
        return super().step(action)


class Broker(Counter):
    """Each step appends an order to a file. It observes how many episodes it has begun."""

    def __init__(self, ledger, api_key="sk-live_0123456789"):
        super().__init__(length=5)
        self.ledger, self.api_key = ledger, api_key
        self.episodes, self.fee = 0, 0.0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed=seed, options=options)

    def observe(self):
        return np.float32([self.episodes + self.fee + self.np_random.random()])

    def step(self, action):
        with open(self.ledger, "a") as file:
            file.write(f"{action}\n")
        return super().step(action)


class Clocks(gym.vector.VectorEnv):
    """Natively vectorised. Each env observes its step count, and terminates at `length`."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012
    single_observation_space = spaces.Box(0, 1000, (1,), np.float32)
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, length=3):
        self.num_envs, self.length = num_envs, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = np.zeros(self.num_envs, np.float32)
        return self.t[:, None].copy(), {}

    def step(self, actions):
        self.t = np.where(self.t == self.length, 0, self.t + 1)
        done = self.t == self.length
        return self.t[:, None].copy(), np.sign(self.t), done, np.zeros_like(done), {}


def transitions(env, steps, act=lambda ids: np.zeros(len(ids), np.int64)):
    """Each env's real transitions, as (obs, rew, obs_next, terminated, truncated)."""
    env = as_columnar(env)
    ids = np.arange(env.num_envs)
    current = list(env.reset(ids)[0])
    seen = [[] for _ in ids]
    for _ in range(steps):
        step = env.step(act(ids), ids)
        ids = step.ids
        assert step.info["env_id"].tolist() == ids.tolist()
        for row, env_id in enumerate(ids):
            if step.real is None or step.real[row]:
                ends = bool(step.terminated[row]), bool(step.truncated[row])
                before, after = current[env_id].tolist(), step.obs[row].tolist()
                seen[env_id].append((before, float(step.rew[row]), after, *ends))
            current[env_id] = step.obs[row]
        done = ids[step.terminated | step.truncated]
        if len(done) and (first := env.restart(done)) is not None:
            for env_id, obs in zip(done, first[0], strict=True):
                current[env_id] = obs
    return seen


def episode(length):
    """The transitions of one episode of `Counter(length)`."""
    return [([t], 10.0 * (t + 1), [t + 1], t + 1 == length, False) for t in range(length)]
