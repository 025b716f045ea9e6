"""Envs of a simulator whose licence the process with the id `TOY_DRIVER` lacks."""

import os
import warnings

import gymnasium
import numpy as np
from gymnasium import spaces


class LicenceWarning(ResourceWarning):
    pass


def check_licence():
    if os.environ.get("TOY_DRIVER") == str(os.getpid()):
        raise PermissionError("The driver has no licence.")


check_licence()


class Doors(gymnasium.Env):
    """Door i pays i, and the last is locked by a mask. Nothing but a time limit ends it."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, render_mode=None, warns=False):
        check_licence()
        self.render_mode = render_mode
        if warns:
            warnings.warn("The licence ends soon.", LicenceWarning, stacklevel=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._look(), {"action_mask": np.array([True, True, False])}

    def step(self, action):
        assert action < 2
        info = {"action_mask": np.array([True, True, False]), "process": os.getpid()}
        return self._look(), action + self.np_random.random() / 100, False, False, info

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)

    def _look(self):
        return self.np_random.random(1, np.float32)


class Talkative(Doors):
    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info | {"news": LicenceWarning()}


def game():
    from test.multiagent.envs import tic_tac_toe

    check_licence()
    return tic_tac_toe()


gymnasium.register("Doors-v0", Doors, max_episode_steps=4)
