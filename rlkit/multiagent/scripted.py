"""Policies that learn nothing: random play, and a user's function."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from rlkit.data import Batch
from rlkit.env.rows import detach
from rlkit.policy import BasePolicy
from rlkit.policy.acting.step import as_columns
from rlkit.spaces import ActionCodec, stack, unstack


class RandomPolicy(BasePolicy):
    """Uniform over the legal actions, in evaluation too."""

    def __init__(self, action_space: Space, observation_space: Space, seed: int) -> None:
        super().__init__(action_space, observation_space, action_bound_method=None, seed=seed)
        self.action_codec = ActionCodec(action_space, integers_as_choices=True)

    def forward(self, batch: Batch, state: object = None) -> Batch:
        # PyTorch's generator is the one that a collector or an evaluation lends to a policy.
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        return Batch(act=self.action_codec.sample(rng, len(batch.obs), batch.get("mask")))


class ScriptedPolicy(BasePolicy):
    """Calls `function(obs)` for each agent's env action."""

    _unsaved = ("function",)

    def __init__(
        self, action_space: Space, observation_space: Space, seed: int, function: Callable[..., Any]
    ) -> None:
        super().__init__(action_space, observation_space, action_bound_method=None, seed=seed)
        vars(self)["function"] = function

    def forward(self, batch: Batch, state: object = None) -> Batch:
        rows = unstack(as_columns(batch.obs), self.observation_space)
        # Copied at once, as the function may fill one array again and again.
        return Batch(act=stack([detach(self.function(obs)) for obs in rows], self.action_space))
