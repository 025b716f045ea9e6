"""Driving out of a valley with an engine too weak to climb it (Moore 1990)."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlkit.env.tensor.base import State, TensorEnv
from rlkit.env.tensor.built_in import drawing

LEFT, RIGHT, MAX_SPEED = -1.2, 0.6, 0.07


class MountainCar(TensorEnv):
    """Drive left, coast or drive right. Each step costs 1, until the car is at the goal."""

    observation_space = spaces.Box(*np.array([[LEFT, -MAX_SPEED], [RIGHT, MAX_SPEED]], np.float32))
    action_space: spaces.Space = spaces.Discrete(3)
    max_episode_steps = 200
    gravity = 0.0025
    force = 0.001
    goal = 0.5

    def reset(self, num_envs: int) -> State:
        return {"x": torch.rand(num_envs) * 0.2 - 0.6, "speed": torch.zeros(num_envs)}

    def observe(self, state: State) -> Tensor:
        return torch.stack([state["x"], state["speed"]], dim=1)

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor | float, Tensor]:
        state, arrived = self.drive(state, action - 1.0)
        return state, -1.0, arrived

    def drive(self, state: State, throttle: Tensor) -> tuple[State, Tensor]:
        """The next state, and whether it is at the goal. A wall on the left stops the car."""
        pull = throttle * self.force - self.gravity * (3 * state["x"]).cos()
        speed = (state["speed"] + pull).clamp(-MAX_SPEED, MAX_SPEED)
        x = (state["x"] + speed).clamp(LEFT, RIGHT)
        speed = torch.where(x <= LEFT, speed.clamp(min=0), speed)
        return {"x": x, "speed": speed}, (x >= self.goal) & (speed >= 0)

    def render(self, state: State) -> Tensor:
        def height(x: Tensor) -> Tensor:
            return 0.45 * (3 * x).sin() + 0.55

        x, goal = state["x"], torch.as_tensor(self.goal)
        canvas = drawing.Canvas(len(x), (LEFT, RIGHT), (0.0, 1.2))
        canvas.fill(canvas.y < height(canvas.x), drawing.WOOD)
        canvas.line((goal, height(goal)), (goal, height(goal) + 0.15), 0.01, drawing.RED)
        canvas.line((x, height(x) + 0.04), (x, height(x) + 0.04), 0.04, drawing.INK)
        return canvas.images


class MountainCarContinuous(MountainCar):
    """The throttle is between -1 and 1, and costs a tenth of its square. The goal pays 100."""

    action_space = spaces.Box(-1.0, 1.0, (1,))
    max_episode_steps = 999
    force = 0.0015
    goal = 0.45

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        state, arrived = self.drive(state, action[:, 0].clamp(-1, 1))
        return state, 100.0 * arrived - 0.1 * action[:, 0] ** 2, arrived
