"""Networks that predict something of a step, and so are surprised by unfamiliar ones.

They read `obs`, `act` and `obs_next`, and share nothing with the policy's own networks.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rlkit.nn.encoders import LeafReader, cnn
from rlkit.nn.heads import PolicyHead
from rlkit.nn.mapping import Action, LeafMapping, action_features, action_size
from rlkit.nn.mlp import MLP, orthogonal, output_size
from rlkit.nn.normalizer import Normalizer
from rlkit.nn.optimizer import Adam
from rlkit.nn.trunk import View
from rlkit.spaces import ActionCodec, ObservationCodec, pick

FEATURES = 32
FORWARD_SHARE = 0.2
_GAIN = 2**0.5


def _layers(inputs: int, hidden: tuple[int, ...]) -> nn.Sequential:
    output = orthogonal(nn.Linear((inputs, *hidden)[-1], FEATURES), 1.0)
    return nn.Sequential(MLP(inputs, hidden, "relu", _GAIN), output)


class Embedding(nn.Module):
    """Leaves that are ready for a network, to `[rows, FEATURES]`."""

    def __init__(self, examples: list[Tensor | None], size: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.parts = nn.ModuleList()
        for image in examples:
            self.parts.append(nn.Flatten() if image is None else cnn(image.shape[1:], _GAIN))
            size += 0 if image is None else output_size(self.parts[-1], image, "The CNN", "")
        self.layers = _layers(size, hidden)

    def forward(self, leaves: list[Tensor]) -> Tensor:
        parts = [part(leaf) for part, leaf in zip(self.parts, leaves, strict=True)]
        return self.layers(torch.cat(parts, dim=1))


class Curiosity(nn.Module):
    """Standardises what it reads, each pixel too, and the errors that it gives."""

    optimizer: Adam

    def __init__(self, observations: ObservationCodec) -> None:
        super().__init__()
        self.paths = tuple(leaf.path for leaf in observations.leaves)
        self.readers = nn.ModuleList(LeafReader(leaf, 1, False) for leaf in observations.leaves)
        self.statistics: Any = nn.ModuleList(Normalizer(x.shape[1:]) for x in self._examples())
        self.errors = Normalizer()

    def _examples(self) -> list[Tensor]:
        readers: Any = self.readers
        return [reader(torch.zeros(2, *reader.shape)) for reader in readers]

    def embedding(self, hidden: tuple[int, ...]) -> Embedding:
        pairs = list(zip(self.readers, self._examples(), strict=True))
        size = sum(x[0].numel() for reader, x in pairs if reader.kind != "image")
        return Embedding([x if r.kind == "image" else None for r, x in pairs], size, hidden)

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

    def __init__(
        self, observations: ObservationCodec, actions: ActionCodec, hidden: tuple[int, ...]
    ) -> None:
        super().__init__(observations)
        self.target = self.embedding(hidden).requires_grad_(False)
        self.predictor = self.embedding(hidden)
        self.optimizer = Adam(self, "predictor")

    def error(self, batch: View) -> Tensor:
        leaves = self.read(batch["obs_next"])
        return (self.predictor(leaves) - self.target(leaves).detach()).square().mean(1)


class ICM(Curiosity):
    """The intrinsic curiosity module (Pathak et al. 2017, arXiv:1705.05363).

    It predicts the next observation's features, and an inverse model tells the action from the
    features before and after it. That keeps in them what the agent can change, and little else.
    """

    def __init__(
        self, observations: ObservationCodec, actions: ActionCodec, hidden: tuple[int, ...]
    ) -> None:
        super().__init__(observations)
        self.action_paths = tuple(actions.paths)
        self.actions = nn.ModuleList(LeafMapping(leaf) for leaf in actions.leaves)
        self.features = self.embedding(hidden)
        self.dynamics = _layers(FEATURES + action_size(actions), hidden)
        self.inverse = nn.Sequential(
            MLP(2 * FEATURES, hidden, "relu", _GAIN),
            PolicyHead((2 * FEATURES, *hidden)[-1], actions),
        )
        self.optimizer = Adam(self, "features", "dynamics", "inverse")

    def _embed(self, batch: View) -> list[Tensor]:
        return [self.features(self.read(batch[key])) for key in ("obs", "obs_next")]

    def _forward_error(self, before: Tensor, after: Tensor, act: Action) -> Tensor:
        taken = action_features(self.actions, self.action_paths, act)
        predicted = self.dynamics(torch.cat([before, *taken], dim=1))
        return 0.5 * (predicted - after).square().sum(1)

    def error(self, batch: View) -> Tensor:
        before, after = self._embed(batch)
        return self._forward_error(before, after, batch["act"])

    def loss(self, batch: View) -> Tensor:
        before, after = self._embed(batch)
        guess = self.inverse(torch.cat([before, after], dim=1))
        error = self._forward_error(before, after, batch["act"])
        return (FORWARD_SHARE * error - (1 - FORWARD_SHARE) * guess.log_prob(batch["act"])).mean()


CURIOSITIES: dict[str, type[ICM | RND]] = {"icm": ICM, "rnd": RND}
