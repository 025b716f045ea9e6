"""Swinging up two links with a motor between them (Sutton and Barto 1998, section 11.3)."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlkit.env.tensor.base import State, TensorEnv
from rlkit.env.tensor.built_in import drawing
from rlkit.env.tensor.built_in.pendulum import wrapped

MAX_SPINS = 4 * math.pi, 9 * math.pi
_FIELDS = ("upper", "lower", "upper_spin", "lower_spin")
_HIGH = np.array([1, 1, 1, 1, *MAX_SPINS], np.float32)


class Acrobot(TensorEnv):
    """Each step costs 1, until the tip is a link's length above the pivot.

    The upper link's angle is 0 when it hangs, and the lower one's is relative to it. Both links
    have length 1, mass 1 and a moment of inertia of 1 about their middle.
    """

    observation_space = spaces.Box(-_HIGH, _HIGH)
    action_space = spaces.Discrete(3)
    max_episode_steps = 500
    metadata = {"render_fps": 15}  # noqa: RUF012
    gravity = 9.8
    torque = 1.0
    dt = 0.2

    def reset(self, num_envs: int) -> State:
        return dict(zip(_FIELDS, torch.rand(4, num_envs) * 0.2 - 0.1, strict=True))

    def observe(self, state: State) -> Tensor:
        upper, lower = state["upper"], state["lower"]
        directions = [upper.cos(), upper.sin(), lower.cos(), lower.sin()]
        return torch.stack([*directions, state["upper_spin"], state["lower_spin"]], dim=1)

    def rates(self, now: list[Tensor], torque: Tensor) -> list[Tensor]:
        """Solves `inertia @ accelerations = forces`, the equations of motion, by Cramer's rule."""
        upper, lower, upper_spin, lower_spin = now
        cos, sin = lower.cos(), lower.sin()
        first, mixed, second = 3.5 + cos, 1.25 + 0.5 * cos, 1.25
        lower_weight = 0.5 * self.gravity * (upper + lower).sin()
        weight = 1.5 * self.gravity * upper.sin() + lower_weight
        on_upper = sin * lower_spin * (upper_spin + 0.5 * lower_spin) - weight
        on_lower = torque - 0.5 * sin * upper_spin * upper_spin - lower_weight
        determinant = first * second - mixed * mixed
        return [
            upper_spin,
            lower_spin,
            (second * on_upper - mixed * on_lower) / determinant,
            (first * on_lower - mixed * on_upper) / determinant,
        ]

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        """One step of the classical Runge-Kutta method."""
        start, torque = [state[name] for name in _FIELDS], (action - 1.0) * self.torque
        slopes = [self.rates(start, torque)]
        for share in (0.5, 0.5, 1.0):
            ahead = [x + share * self.dt * k for x, k in zip(start, slopes[-1], strict=True)]
            slopes.append(self.rates(ahead, torque))
        upper, lower, upper_spin, lower_spin = (
            x + self.dt / 6 * (a + 2 * (b + c) + d)
            for x, a, b, c, d in zip(start, *slopes, strict=True)
        )
        state = {
            "upper": wrapped(upper),
            "lower": wrapped(lower),
            "upper_spin": upper_spin.clamp(-MAX_SPINS[0], MAX_SPINS[0]),
            "lower_spin": lower_spin.clamp(-MAX_SPINS[1], MAX_SPINS[1]),
        }
        is_up = upper.cos() + (upper + lower).cos() < -1
        return state, is_up.float() - 1, is_up

    def render(self, state: State) -> Tensor:
        upper, both = state["upper"], state["upper"] + state["lower"]
        joint = upper.sin(), -upper.cos()
        canvas = drawing.Canvas(len(upper), (-2.2, 2.2), (-2.2, 2.2))
        canvas.line((-2.2, 1.0), (2.2, 1.0), 0.01, drawing.GREY)
        canvas.line((0.0, 0.0), joint, 0.08, drawing.BLUE)
        canvas.line(joint, (joint[0] + both.sin(), joint[1] - both.cos()), 0.08, drawing.WOOD)
        return canvas.images
