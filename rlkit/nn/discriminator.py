"""A network that tells one source of observations and actions from another."""

from typing import Any

import torch
from torch import Tensor, nn

from rlkit.nn.critics import ValueNetwork
from rlkit.nn.encoders import Encoder
from rlkit.nn.mapping import LeafMapping
from rlkit.nn.mlp import Bodies
from rlkit.spaces import ActionCodec, ObservationCodec
from rlkit.spaces.columns import pick


class Discriminator(nn.Module):
    """From a view's `obs` and own `act` to one logit per row. It normalises the observations."""

    def __init__(
        self, observations: ObservationCodec, actions: ActionCodec, bodies: Bodies
    ) -> None:
        super().__init__()
        self.encoder = Encoder(observations, normalize=True, gain=bodies.gain)
        self.paths = tuple(actions.paths)
        self.mappings: Any = nn.ModuleList(LeafMapping(leaf) for leaf in actions.leaves)
        size = self.encoder.size + sum(leaf.mask_size or leaf.size for leaf in actions.leaves)
        self.network = ValueNetwork(size, bodies)

    def forward(self, view: Any) -> Tensor:
        parts = [self.encoder([pick(view["obs"], path) for path in self.encoder.paths])]
        # Clipped as the env clips them, or samples beyond the bounds would give the policy away.
        for mapping, path in zip(self.mappings, self.paths, strict=True):
            parts.append(mapping.features(pick(view["act"], path)))
        return self.network(torch.cat(parts, dim=1)).squeeze(1)

    def observe(self, *observations: Any) -> None:
        for path, normalizer in self.encoder.normalizers():
            for obs in observations:
                normalizer.record(pick(obs, path))
            normalizer.merge()
