"""Networks that value states, or states and actions, from a trunk's features."""

from typing import Any

import torch
from torch import Tensor, nn

from rlkit.nn.encoders import Encoder
from rlkit.nn.mlp import Bodies, orthogonal
from rlkit.nn.settings import KeepsSettings
from rlkit.spaces import ActionCodec
from rlkit.spaces.columns import pick


class ValueNetwork(KeepsSettings):
    """`[rows, features]` to `[rows, outputs]`."""

    def __init__(self, in_features: int, bodies: Bodies, outputs: int = 1) -> None:
        super().__init__()
        self.body, size = bodies.make(in_features)
        self.output = orthogonal(nn.Linear(size, outputs), bodies.gain and 1.0)

    def forward(self, features: Tensor) -> Tensor:
        return self.output(self.body(features))


class CentralCritic(ValueNetwork):
    """Values an agent's own features together with the global state, which only training has."""

    def __init__(self, in_features: int, encoder: Encoder, bodies: Bodies) -> None:
        super().__init__(in_features + encoder.size, bodies)
        self.encoder = encoder

    def join(self, features: Tensor, view: Any) -> Tensor | None:
        """Its input, or None for a view that has no `global_state`."""
        if "global_state" not in view:
            return None
        leaves = [pick(view["global_state"], path) for path in self.encoder.paths]
        return torch.cat([features, self.encoder(leaves)], dim=1)

    def observe(self, states: Any) -> None:
        """Update any normalisers: after an update, so that all of it sees the same inputs."""
        for path, normalizer in self.encoder.normalizers():
            normalizer.record(pick(states, path))
            normalizer.merge()


class QEnsemble(nn.Module):
    """Independent Q-networks for a Box or a Discrete action. A Box's may have many `outputs`."""

    def __init__(
        self,
        in_features: int,
        actions: ActionCodec,
        bodies: Bodies,
        size: int = 2,
        outputs: int = 1,
    ) -> None:
        super().__init__()
        (leaf,) = actions.leaves
        self.discrete = leaf.kind == "choice"
        if not self.discrete and bodies.network is None and not bodies.hidden:
            raise ValueError(
                "`hidden` or `critic_hidden` is empty, so critics would be linear in the action."
            )
        if self.discrete and outputs != 1:
            raise ValueError(f"A Discrete action has one value for each option, not {outputs}.")
        self.inputs = in_features + (0 if self.discrete else leaf.size)
        self.members = nn.ModuleList(
            ValueNetwork(self.inputs, bodies, leaf.mask_size or outputs) for _ in range(size)
        )

    def forward(self, features: Tensor, act: Tensor | None = None) -> Tensor:
        """`[members, rows, outputs]`; or, with no discrete `act`, `[members, rows, options]`."""
        if act is not None:
            act = act.reshape(len(features), -1)
            features = features if self.discrete else torch.cat([features, act], dim=1)
        q = torch.stack([member(features) for member in self.members])
        if self.discrete and act is not None:
            return q.gather(2, act.long().expand(len(q), -1, -1))
        return q
