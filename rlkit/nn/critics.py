"""Networks that value states, or states and actions, from a trunk's features."""

import torch
from torch import Tensor, nn

from rlkit.nn.mlp import Bodies, orthogonal
from rlkit.spaces import ActionCodec


class ValueNetwork(nn.Module):
    """`[rows, features]` to `[rows, outputs]`."""

    def __init__(self, in_features: int, bodies: Bodies, outputs: int = 1) -> None:
        super().__init__()
        self.body, size = bodies.make(in_features)
        self.output = orthogonal(nn.Linear(size, outputs), bodies.gain and 1.0)

    def forward(self, features: Tensor) -> Tensor:
        return self.output(self.body(features))


class QEnsemble(nn.Module):
    """Independent Q-networks for a Box or a Discrete action."""

    def __init__(
        self, in_features: int, actions: ActionCodec, bodies: Bodies, size: int = 2
    ) -> None:
        super().__init__()
        (leaf,) = actions.leaves
        self.discrete = leaf.kind == "choice"
        if not self.discrete and bodies.network is None and not bodies.hidden:
            raise ValueError("`hidden` is empty, so the critics would be linear in the action.")
        inputs, outputs = (0, leaf.mask_size) if self.discrete else (leaf.size, 1)
        self.members = nn.ModuleList(
            ValueNetwork(in_features + inputs, bodies, outputs) for _ in range(size)
        )

    def forward(self, features: Tensor, act: Tensor | None = None) -> Tensor:
        """`[members, rows, 1]`; or, with no discrete `act` given, `[members, rows, options]`."""
        if act is not None:
            act = act.reshape(len(features), -1)
            features = features if self.discrete else torch.cat([features, act], dim=1)
        q = torch.stack([member(features) for member in self.members])
        if self.discrete and act is not None:
            return q.gather(2, act.long().expand(len(q), -1, -1))
        return q
