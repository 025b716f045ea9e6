"""The base of every policy: acting for a collector, and updating from a buffer."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rlkit.data.acting import Decision
from rlkit.data.batch import Batch
from rlkit.spaces import Columns


def _columns(value: Any) -> Any:
    if isinstance(value, Batch | dict):
        return {key: _columns(item) for key, item in value.items()}
    return (
        value.detach().cpu().numpy().copy() if isinstance(value, torch.Tensor) else np.array(value)
    )


class BasePolicy(torch.nn.Module):
    observation_codec = None
    reads_previous = False
    records_observations = False

    def __init__(
        self,
        action_space: spaces.Space,
        observation_space: spaces.Space | None = None,
        action_scaling: bool = False,
        action_bound_method: str | None = "clip",
    ) -> None:
        super().__init__()
        self.action_space = action_space
        self.observation_space = observation_space
        self.action_scaling = action_scaling
        self.action_bound_method = action_bound_method

    def map_action(self, act: Any) -> Any:
        space = self.action_space
        if isinstance(space, spaces.Box) and isinstance(act, np.ndarray):
            if self.action_bound_method is not None:
                act = np.clip(act, -1, 1) if self.action_bound_method == "clip" else np.tanh(act)
            if self.action_scaling:
                act = space.low + (space.high - space.low) * (act + 1) / 2
        return act

    def map_action_inverse(self, act: Any) -> Any:
        space = self.action_space
        if isinstance(space, spaces.Box) and self.action_scaling:
            act = 2 * (act - space.low) / (space.high - space.low) - 1
        return act

    def exploration_noise(self, act: Any, batch: Batch) -> Any:
        return act

    def record_observations(self, obs: Columns) -> None:
        pass

    def decide(
        self, obs: Any, info: Any, mask: Any, state: Any, previous: Any, exploration_noise: bool
    ) -> Decision:
        batch = Batch(obs=obs, info=info)
        columns = {} if state is None else {"state": _columns(state)}
        if mask is not None:
            batch.mask = mask
        with torch.no_grad():
            result = self(batch, state)
        act = _columns(result.act)
        if exploration_noise:
            act = self.exploration_noise(act, batch)
        if "policy" in result:
            columns["policy"] = _columns(result.policy)
        return Decision(act, self.map_action(act), result.get("state"), columns)
