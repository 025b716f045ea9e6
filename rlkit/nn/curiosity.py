"""Networks that predict something of a step, and so are surprised by unfamiliar ones.

They read `obs`, `act` and `obs_next`, and share nothing with the policy's own networks.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.nn.encoders import Defaults, cnn
from rlkit.nn.heads import PolicyHead
from rlkit.nn.mapping import LeafMapping, action_features, action_size
from rlkit.nn.mlp import MLP, orthogonal, output_size
from rlkit.nn.normalizer import Normalizer
from rlkit.nn.optimizer import Adam
from rlkit.nn.picking import refuse_picks
from rlkit.nn.readers import LeafReader, reader_for
from rlkit.nn.trunk import View
from rlkit.spaces import ActionCodec, Columns, ObservationCodec, pick
from rlkit.spaces.padded import PaddedPart

Sizes = tuple[int, ...]

FEATURES = 32
FORWARD_SHARE = 0.2
_GAIN = 2**0.5


def _layers(inputs: int, hidden: Sizes) -> nn.Sequential:
    output = orthogonal(nn.Linear((inputs, *hidden)[-1], FEATURES), 1.0)
    return nn.Sequential(MLP(inputs, hidden, "relu", _GAIN), output)


class Summary(nn.Module):
    """Reads a set, a graph or a text as a vector, by an encoder whose random weights are fixed."""

    kind = "float"

    def __init__(self, part: PaddedPart) -> None:
        super().__init__()
        self.reader = reader_for(part, 1, normalize=False, is_users=False, side=0)
        self.encoder = Defaults(_GAIN).encoder(self.reader)[0].requires_grad_(False)

    def example(self) -> Tensor:
        return self.encoder(self.reader.example())

    def forward(self, padded: Columns) -> Tensor:
        return self.encoder(self.reader(padded))


class Embedding(nn.Module):
    """Leaves that are ready for a network, to `[rows, FEATURES]`."""

    def __init__(self, readers: Iterable[LeafReader | Summary], hidden: Sizes) -> None:
        super().__init__()
        self.parts, size = nn.ModuleList(), 0
        for reader in readers:
            x = reader.example()
            self.parts.append(cnn(x.shape[1:], _GAIN) if reader.kind == "image" else nn.Flatten())
            size += output_size(self.parts[-1], x, "The CNN", "")
        self.layers = _layers(size, hidden)

    def forward(self, leaves: list[Tensor]) -> Tensor:
        parts = [part(leaf) for part, leaf in zip(self.parts, leaves, strict=True)]
        return self.layers(torch.cat(parts, dim=1))


class Curiosity(nn.Module):
    """Standardises what it reads, each pixel too, and the errors that it gives."""

    optimizer: Adam

    def __init__(self, observations: ObservationCodec) -> None:
        super().__init__()
        self.paths = tuple(part.path for part in observations.parts)
        readers = [
            Summary(part) if isinstance(part, PaddedPart) else LeafReader(part, 1, False)
            for part in observations.parts
        ]
        self.readers: Any = nn.ModuleList(readers)
        self.statistics: Any = nn.ModuleList(Normalizer(x.example().shape[1:]) for x in readers)
        self.errors = Normalizer()

    def _ready(self, obs: Tensor | View) -> list[Tensor]:
        return [read(pick(obs, path)) for read, path in zip(self.readers, self.paths, strict=True)]

    def read(self, obs: Tensor | View) -> list[Tensor]:
        pairs = zip(self.statistics, self._ready(obs), strict=True)
        return [standardize(x).clamp(-5, 5) for standardize, x in pairs]

    @torch.no_grad()
    def surprise(self, batch: View) -> Tensor:
        """Each row's error, in units of the root mean square of all errors so far."""
        for statistics, x in zip(self.statistics, self._ready(batch["obs_next"]), strict=True):
            statistics.absorb(x)
        error = self.error(batch)
        self.errors.absorb(error)
        return error / self.errors.root_mean_square()

    def error(self, batch: View) -> Tensor:
        """Of its prediction, one value per row."""
        raise NotImplementedError

    def loss(self, batch: View) -> Tensor:
        return self.error(batch).mean()


class RND(Curiosity):
    """Random network distillation (Burda et al. 2019, arXiv:1810.12894).

    It predicts what a fixed, random network makes of the next observation.
    """

    def __init__(self, observations: ObservationCodec, actions: ActionCodec, hidden: Sizes) -> None:
        super().__init__(observations)
        self.target = Embedding(self.readers, hidden).requires_grad_(False)
        self.predictor = Embedding(self.readers, hidden)
        self.optimizer = Adam(self, "predictor")

    def error(self, batch: View) -> Tensor:
        leaves = self.read(batch["obs_next"])
        return (self.predictor(leaves) - self.target(leaves).detach()).square().mean(1)


class ICM(Curiosity):
    """The intrinsic curiosity module (Pathak et al. 2017, arXiv:1705.05363).

    It predicts the next observation's features, and an inverse model tells the action from the
    features before and after it. That keeps in them what the agent can change, and little else.
    """

    def __init__(self, observations: ObservationCodec, actions: ActionCodec, hidden: Sizes) -> None:
        super().__init__(observations)
        refuse_picks(actions, 'curiosity="icm"', 'Use curiosity="rnd".')
        self.action_paths = tuple(actions.paths)
        self.actions = nn.ModuleList(LeafMapping(leaf) for leaf in actions.leaves)
        self.features = Embedding(self.readers, hidden)
        self.dynamics = _layers(FEATURES + action_size(actions.leaves), hidden)
        body = MLP(2 * FEATURES, hidden, "relu", _GAIN)
        self.inverse = nn.Sequential(body, PolicyHead((2 * FEATURES, *hidden)[-1], actions))
        self.optimizer = Adam(self, "features", "dynamics", "inverse")

    def _predict(self, batch: View) -> tuple[Tensor, list[Tensor]]:
        """The forward model's error, and the features before and after the step."""
        before, after = (self.features(self.read(batch[key])) for key in ("obs", "obs_next"))
        taken = action_features(self.actions, self.action_paths, batch["act"])
        predicted = self.dynamics(torch.cat([before, *taken], dim=1))
        return 0.5 * (predicted - after).square().sum(1), [before, after]

    def error(self, batch: View) -> Tensor:
        return self._predict(batch)[0]

    def loss(self, batch: View) -> Tensor:
        error, features = self._predict(batch)
        guess = self.inverse(torch.cat(features, dim=1))
        return (FORWARD_SHARE * error - (1 - FORWARD_SHARE) * guess.log_prob(batch["act"])).mean()


CURIOSITIES: dict[str, type[ICM | RND]] = {"icm": ICM, "rnd": RND}
