"""The part of a policy that its actor and critics share: frames, encoders and memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.data import Batch
from rlkit.nn.encoders import Encoder
from rlkit.nn.mapping import LeafMapping, action_features, action_size
from rlkit.nn.memory import Memory
from rlkit.nn.reward_scale import RewardScale
from rlkit.nn.settings import KeepsSettings
from rlkit.spaces import ActionCodec, ObservationCodec

View = Batch | dict[str, Any]
"""What networks read: tensors with one row per step.

- `obs`; and `mask`, `prev_act` and `prev_rew` where there are such;
- `state`, the stored state before each step. If that holds no frames, `obs` is already stacked;
- `restart`, `[time, sequence]`, if the rows are sequences, time first. Where it is true, memory
  goes on from the row's stored state;
- `history` and `position`, if memory must first run over other rows, without gradients: their view,
  and the rows of it after which this view starts.
"""
NOISE = "noise"
"""The entry of the state that a policy adds for exploration noise that outlasts a step."""


class Trunk(KeepsSettings):
    """Turns a view into features. For a plain vector observation it has no parameters."""

    size: int
    """The number of features."""
    _setting_names = ("previous_reward",)

    def __init__(
        self,
        observations: ObservationCodec,
        actions: ActionCodec,
        encoder: Encoder,
        *,
        frames: int = 1,
        memory: str | None = None,
        memory_size: int = 64,
        previous_action: bool = False,
        previous_reward: bool = False,
        scales_reward: bool = False,
    ) -> None:
        super().__init__()
        if previous_reward and scales_reward:
            self.reward_scale = RewardScale()  # a copy of the policy's, which may lag a rollout
        self.encoder, self.frames, self.previous_reward = encoder, frames, previous_reward
        self.action_paths = tuple(actions.paths)
        self.previous_action = nn.ModuleList(
            LeafMapping(leaf) for leaf in actions.leaves if previous_action
        )
        self.size = encoder.size + previous_reward + previous_action * action_size(actions)
        self.memory = Memory(memory, self.size, memory_size) if memory else None
        self.state_layout: dict[str, tuple[tuple[int, ...], str]] = {}
        if self.memory is not None:
            self.size = memory_size
            self.state_layout["memory"] = (self.memory.state_size,), "float32"
        if frames > 1:
            self.state_layout["started"] = (), "bool"
            for number, leaf in enumerate(observations.leaves):
                is_bytes = leaf.kind == "image" and leaf.space.dtype == np.uint8
                dtype = "uint8" if is_bytes else "int64" if leaf.kind == "category" else "float32"
                self.state_layout[f"frames{number}"] = (frames - 1, *leaf.shape), dtype

    def add_state(self, name: str, shape: tuple[int, ...]) -> None:
        """Carry floats from each acting step to the next. They are zeros at an episode's start."""
        self.state_layout[name] = shape, "float32"

    def initial_state(self, rows: int) -> dict[str, np.ndarray]:
        """The state at the start of an episode. Empty for a policy that has none."""
        layout = self.state_layout.items()
        return {name: np.zeros((rows, *shape), dtype) for name, (shape, dtype) in layout}

    def forward(self, view: View) -> Tensor:
        """Features `[rows, size]`."""
        return self.advance(view)[0]

    def advance(self, view: View) -> tuple[Tensor, dict[str, Tensor]]:
        """The features of each row, and the state after it."""
        leaves = self.encoder.leaves_of(view["obs"])
        state: dict[str, Tensor] = {}
        if "state" in view and "started" in view["state"]:
            leaves, state = _stacked(leaves, view["state"])
        parts = [self.encoder(leaves)]
        if self.previous_action:
            parts += action_features(self.previous_action, self.action_paths, view["prev_act"])
        if self.previous_reward:
            reward = view["prev_rew"].float().reshape(-1, 1)
            is_scaled = "reward_scale" in self._modules
            parts.append(reward / self.reward_scale() if is_scaled else reward)
        features = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        if self.memory is not None:
            features, state["memory"] = self._remember(self.memory, features, view)
        return features, state

    def _remember(self, memory: Memory, x: Tensor, view: View) -> tuple[Tensor, Tensor]:
        stored = view["state"]["memory"] if "state" in view else None
        restart = view.get("restart")
        if "history" in view:
            with torch.no_grad():
                first = self.advance(view["history"])[1]["memory"][view["position"]]
        else:
            first = stored if restart is None else stored[: restart.shape[1]]  # type: ignore
        return memory(x, first, stored, restart)


def _stacked(leaves: list[Tensor], before: View) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Each leaf behind its earlier frames, or at an episode's start itself; and the next state."""
    stacks, after = [], {"started": torch.ones_like(before["started"])}
    for number, leaf in enumerate(leaves):
        frames = before[f"frames{number}"]
        newest = leaf.unsqueeze(1).to(frames.dtype)
        started = before["started"].reshape(-1, *[1] * leaf.ndim)
        stacks.append(torch.cat([torch.where(started, frames, newest), newest], dim=1))
        after[f"frames{number}"] = stacks[-1][:, 1:]
    return stacks, after
