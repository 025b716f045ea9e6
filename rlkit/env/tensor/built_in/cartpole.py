"""Balancing a pole on a cart (Barto, Sutton and Anderson 1983)."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlkit.env.tensor.base import State, TensorEnv
from rlkit.env.tensor.built_in import drawing

TRACK, TILT = 2.4, math.radians(12)
"""How far the cart and the pole may go to either side."""
_FIELDS = ("x", "speed", "angle", "spin")
_HIGH = np.array([2 * TRACK, np.inf, 2 * TILT, np.inf], np.float32)


class CartPole(TensorEnv):
    """Push the cart left or right. Each step pays 1, until the pole or the cart is too far out."""

    observation_space = spaces.Box(-_HIGH, _HIGH)
    action_space = spaces.Discrete(2)
    max_episode_steps = 500
    metadata = {"render_fps": 50}  # noqa: RUF012
    gravity = 9.8
    cart_mass = 1.0
    pole_mass = 0.1
    half_length = 0.5
    force = 10.0
    dt = 0.02

    def reset(self, num_envs: int) -> State:
        return dict(zip(_FIELDS, torch.rand(4, num_envs) * 0.1 - 0.05, strict=True))

    def observe(self, state: State) -> Tensor:
        return torch.stack([state["x"], state["speed"], state["angle"], state["spin"]], dim=1)

    def step(self, state: State, action: Tensor) -> tuple[State, float, Tensor]:
        """Euler's method, on the equations without friction as Florian (2007) corrected them."""
        angle, spin = state["angle"], state["spin"]
        sin, cos, mass = angle.sin(), angle.cos(), self.cart_mass + self.pole_mass
        lever = self.pole_mass * self.half_length / mass
        push = (2.0 * action - 1) * self.force / mass + lever * spin * spin * sin
        inertia = self.half_length * 4 / 3 - lever * cos * cos
        turning = (self.gravity * sin - cos * push) / inertia
        state = {
            "x": state["x"] + self.dt * state["speed"],
            "speed": state["speed"] + self.dt * (push - lever * turning * cos),
            "angle": angle + self.dt * spin,
            "spin": spin + self.dt * turning,
        }
        return state, 1.0, (state["x"].abs() > TRACK) | (state["angle"].abs() > TILT)

    def render(self, state: State) -> Tensor:
        x, angle, length = state["x"], state["angle"], 2 * self.half_length
        canvas = drawing.Canvas(len(x), (-TRACK, TRACK), (-0.8, 1.6))
        canvas.line((-TRACK, 0.0), (TRACK, 0.0), 0.01, drawing.GREY)
        canvas.line((x - 0.12, 0.0), (x + 0.12, 0.0), 0.11, drawing.INK)
        canvas.line((x, 0.0), (x + length * angle.sin(), length * angle.cos()), 0.04, drawing.WOOD)
        return canvas.images
