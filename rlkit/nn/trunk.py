"""The part of a policy that its actor and critics share: frames, encoders and memory."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.data import Batch
from rlkit.data.buffers.windows import WINDOW
from rlkit.nn.encoders import Encoder
from rlkit.nn.mapping import LeafMapping, action_features, action_size
from rlkit.nn.memory import PROTOCOL, Recurrent, checked_size, unroll
from rlkit.nn.normalizer import Normalizer
from rlkit.nn.picking import refuse_picks
from rlkit.nn.reward_scale import RewardScale
from rlkit.nn.settings import KeepsSettings
from rlkit.nn.transformer import Transformer
from rlkit.spaces import ActionCodec, Columns, ObservationCodec, Path, find, tree_map
from rlkit.spaces.padded import PaddedPart

View = Batch | dict[str, Any]
"""What networks read: tensors with one row per step.

- `obs`; and `mask`, `prev_act` and `prev_rew` where there are such;
- `state`, the stored state before each step. If that holds no frames, `obs` is already stacked;
- `restart`, `[time, sequence]`, if the rows are sequences, time first. Where it is true, memory
  goes on from the row's stored state;
- `history` and `position`, if memory must first run over other rows, without gradients: their view,
  and the rows of it after which this view starts.

A transformer has one state for each sequence, or only a history, and `restart` empties it. Where
rows only fill up a sequence, `original` has for each row the one whose memory it shares.
"""
NOISE = "noise"
"""The entry of the state that a policy adds for exploration noise that outlasts a step."""


class Trunk(KeepsSettings):
    """Turns a view into features. For a plain vector observation it has no parameters.

    The features of the parts that are `critic_only` come last. They pass by frames and memory, so
    the state holds nothing of them. Where an action picks, the encoder's tail follows them all; see
    `rlkit.nn.picking`.

    Args:
        observations: The parts that the actor reads, which `encoder` takes.
        memory: A `Memory`, what makes one for a number of features, or a built-in one's name.
        critic_encoder: Takes the parts that only critics read.
    """

    size: int
    """The number of features, all of which critics read."""
    _unsaved = ("picks",)
    _setting_names = ("previous_reward",)

    def __init__(
        self,
        observations: ObservationCodec,
        actions: ActionCodec,
        encoder: Encoder,
        *,
        frames: int = 1,
        memory: Callable[[int], nn.Module] | str | None = None,
        memory_size: int = 64,
        critic_encoder: Encoder | None = None,
        previous_action: bool = False,
        previous_reward: bool = False,
        scales_reward: bool = False,
    ) -> None:
        super().__init__()
        if previous_action:
            refuse_picks(actions, "previous_action", "Have the env observe what was picked.")
        self.picks = encoder.picks if actions.picks else ()
        if previous_reward and scales_reward:
            self.reward_scale = RewardScale()  # a copy of the policy's, which may lag a rollout
        self.encoder, self.frames, self.previous_reward = encoder, frames, previous_reward
        self.action_paths = tuple(actions.paths)
        self.previous_action = nn.ModuleList(
            LeafMapping(leaf) for leaf in actions.leaves if previous_action
        )
        self.size = encoder.size + previous_reward + previous_action * action_size(actions.leaves)
        self.memory = _made(memory, self.size, memory_size)
        self.state_layout: dict[str, tuple[tuple[int, ...], str]] = {}
        if self.memory is not None:
            self.size = checked_size(self.memory, self.size)
        if isinstance(self.memory, Transformer):
            self.state_layout[WINDOW] = self.memory.queue_shape, "float32"
        elif self.memory is not None:
            self.state_layout["memory"] = (int(cast(int, self.memory.state_size)),), "float32"
        if critic_encoder is not None:
            self.critic_encoder = critic_encoder
            self.size += critic_encoder.size
        if frames > 1:
            self.state_layout["started"] = (), "bool"
            for number, leaf in enumerate(observations.parts):
                if isinstance(leaf, PaddedPart):  # a text, of which only the newest is read
                    continue
                is_bytes = leaf.kind == "image" and leaf.space.dtype == np.uint8
                dtype = "uint8" if is_bytes else "int64" if leaf.kind == "category" else "float32"
                self.state_layout[f"frames{number}"] = (frames - 1, *leaf.shape), dtype

    @property
    def has_critic_only(self) -> bool:
        return "critic_encoder" in self._modules

    @property
    def actor_size(self) -> int:
        """The number of features, from the first on, that the actor reads."""
        return self.size - (self.critic_encoder.size if self.has_critic_only else 0)

    @property
    def reach(self) -> int:
        """How many earlier steps give a transformer its state; 0 without one."""
        return self.memory.reach if isinstance(self.memory, Transformer) else 0

    def normalizers(self) -> list[tuple[Path, Normalizer]]:
        """Each normaliser of observations, with the path of its leaf."""
        of_critics = self.critic_encoder.normalizers() if self.has_critic_only else []
        return self.encoder.normalizers() + of_critics

    def drop_critic_only(self) -> None:
        """For a copy that will only act: forget the encoder of the parts that critics read."""
        self.size = self.actor_size
        del self.critic_encoder

    def add_state(self, name: str, shape: tuple[int, ...]) -> None:
        """Carry floats from each acting step to the next. They are zeros at an episode's start."""
        self.state_layout[name] = shape, "float32"

    @property
    def network_state(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """`state_layout` without the exploration noise, which learning never reads."""
        return {name: each for name, each in self.state_layout.items() if name != NOISE}

    def initial_state(self, rows: int) -> dict[str, np.ndarray]:
        """The state at the start of an episode. Empty for a policy that has none."""
        layout = self.state_layout.items()
        return {name: np.zeros((rows, *shape), dtype) for name, (shape, dtype) in layout}

    def forward(self, view: View) -> Tensor:
        """Features `[rows, size]`."""
        return self.for_critics(self.advance(view)[0], view)

    def serves_critics(self, view: View) -> bool:
        """Whether the view has the parts that only critics read. One for acting need not."""
        paths = self.critic_encoder.paths if self.has_critic_only else ()
        return all(find(view["obs"], path) for path in paths)

    def for_critics(self, features: Tensor, view: View) -> Tensor:
        """The features of `advance`, and after them those of the parts that only critics read."""
        if not self.has_critic_only:
            return features
        leaves = self.critic_encoder.leaves_of(view["obs"])
        if self.frames > 1 and "started" not in view.get("state", ()):  # replay has stacked them
            leaves = [tree_map(lambda stack: stack[:, -1], leaf) for leaf in leaves]
        own, size = self.critic_encoder(leaves), self.actor_size
        parts = [features[:, :size], own, features[:, size:]] if self.picks else [features, own]
        return torch.cat(parts, dim=1)

    def advance(self, view: View) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's features of each row, and the state after it."""
        features, state, tail = self._inputs(view)
        if isinstance(self.memory, Transformer):
            features, window = self._attend(self.memory, features, view)
            state.update(window)
        elif self.memory is not None:
            features, state["memory"] = self._remember(self.memory, features, view)
        return features if tail is None else torch.cat([features, tail], dim=1), state

    def _inputs(self, view: View) -> tuple[Tensor, dict[str, Tensor], Tensor | None]:
        """What memory reads of each row, the frames after it, and any tail."""
        leaves = self.encoder.leaves_of(view["obs"])
        state: dict[str, Tensor] = {}
        if "state" in view and "started" in view["state"]:
            leaves, state = _stacked(leaves, view["state"])
        parts, tail = [self.encoder(leaves)], None
        if self.picks and (self.memory is not None or self.previous_reward):
            parts, tail = [parts[0][:, : self.encoder.size]], parts[0][:, self.encoder.size :]
        if self.previous_action:
            parts += action_features(self.previous_action, self.action_paths, view["prev_act"])
        if self.previous_reward:
            reward = view["prev_rew"].float().reshape(-1, 1)
            is_scaled = "reward_scale" in self._modules
            parts.append(reward / self.reward_scale() if is_scaled else reward)
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1), state, tail

    def _remember(self, memory: nn.Module, x: Tensor, view: View) -> tuple[Tensor, Tensor]:
        stored = view["state"]["memory"] if "state" in view else None
        restart = view.get("restart")
        if "history" in view:
            with torch.no_grad():
                first = self.advance(view["history"])[1]["memory"][view["position"]]
        else:
            first = stored if restart is None else stored[: restart.shape[1]]  # type: ignore
        if restart is None or stored is None:
            return memory(x, first)
        if type(memory) is Recurrent:
            return memory.unroll(x, first, stored, restart)
        return unroll(memory, x, first, stored, restart)

    def _attend(
        self, memory: Transformer, x: Tensor, view: View
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The outputs and, unless the rows are sequences, the state after each."""
        if "history" in view:
            with torch.no_grad():
                history = view["history"]
                inputs = self._inputs(history)[0]
                first = memory.states_after(inputs, history["restart"], view["position"])
        elif WINDOW in view.get("state", ()):
            first = view["state"][WINDOW]
        else:
            raise ValueError(
                "These rows come without the transformer's window, which is not stored for each "
                "step. Take views of a rollout from learner.minibatches or learner.whole, and of "
                "a replay buffer as Sequences."
            )
        if "restart" not in view:
            output, after = memory(x, first)
            return output, {WINDOW: after}
        output = memory.unroll(x, first, view["restart"])
        return output[view["original"]] if "original" in view else output, {}


def _made(
    memory: Callable[[int], nn.Module] | str | None, in_features: int, size: int
) -> nn.Module | None:
    if memory is None or isinstance(memory, nn.Module):
        return memory
    if isinstance(memory, str):
        is_attention = memory == "transformer"
        return (
            Transformer(in_features, size) if is_attention else Recurrent(memory, in_features, size)
        )
    try:
        module = memory(in_features)
    except TypeError as error:
        error.add_note(f"`memory` is called with the number of features alone. {PROTOCOL}")
        raise
    if not isinstance(module, nn.Module):
        raise TypeError(f"`memory` must give a torch.nn.Module, not {type(module).__name__}.")
    return module


def _stacked(leaves: list[Columns], before: View) -> tuple[list[Columns], dict[str, Tensor]]:
    """Each leaf behind its earlier frames, or at an episode's start itself; and the next state."""
    stacks, after = [], {"started": torch.ones_like(before["started"])}
    for number, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor):
            stacks.append(leaf)
            continue
        frames = before[f"frames{number}"]
        newest = leaf.unsqueeze(1).to(frames.dtype)
        started = before["started"].reshape(-1, *[1] * leaf.ndim)
        stacks.append(torch.cat([torch.where(started, frames, newest), newest], dim=1))
        after[f"frames{number}"] = stacks[-1][:, 1:]
    return stacks, after
