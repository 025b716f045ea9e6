"""Swinging a rod up with a weak motor, and holding it there."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlkit.env.tensor.base import State, TensorEnv
from rlkit.env.tensor.built_in import drawing

MAX_SPIN, MAX_TORQUE = 8.0, 2.0
_HIGH = np.array([1, 1, MAX_SPIN], np.float32)


def wrapped(angle: Tensor) -> Tensor:
    """The same direction, between -π and π."""
    return angle - math.tau * (angle / math.tau).round()


class Pendulum(TensorEnv):
    """The angle is 0 when the rod is upright. Angle, spin and torque each cost their square."""

    observation_space = spaces.Box(-_HIGH, _HIGH)
    action_space = spaces.Box(-MAX_TORQUE, MAX_TORQUE, (1,))
    max_episode_steps = 200
    gravity = 10.0
    mass = 1.0
    length = 1.0
    dt = 0.05

    def reset(self, num_envs: int) -> State:
        angle, spin = torch.rand(2, num_envs) * 2 - 1
        return {"angle": angle * math.pi, "spin": spin}

    def observe(self, state: State) -> Tensor:
        return torch.stack([state["angle"].cos(), state["angle"].sin(), state["spin"]], dim=1)

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, bool]:
        """The semi-implicit Euler method, for a uniform rod that turns about one end."""
        angle, spin = state["angle"], state["spin"]
        torque = action[:, 0].clamp(-MAX_TORQUE, MAX_TORQUE)
        cost = wrapped(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        weight = self.mass * self.gravity * self.length / 2 * angle.sin()
        inertia = self.mass * self.length * self.length / 3
        spin = (spin + self.dt * (weight + torque) / inertia).clamp(-MAX_SPIN, MAX_SPIN)
        return {"angle": wrapped(angle + self.dt * spin), "spin": spin}, -cost, False

    def render(self, state: State) -> Tensor:
        angle = state["angle"]
        canvas = drawing.Canvas(len(angle), (-1.3, 1.3), (-1.3, 1.3))
        canvas.line((0.0, 0.0), (-angle.sin(), angle.cos()), 0.08, drawing.RED)
        canvas.line((0.0, 0.0), (0.0, 0.0), 0.04, drawing.INK)
        return canvas.images
