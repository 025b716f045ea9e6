"""The head of a deterministic actor for a bounded Box, which explores by added noise."""

import torch
from torch import Tensor, nn

from rlkit.nn.distributions import Distribution, Gaussian
from rlkit.nn.links import linked
from rlkit.nn.noise import normal_like
from rlkit.nn.trunk import NOISE
from rlkit.spaces import ActionCodec

_LEAST_NOISE = 1e-6


class Point(Distribution):
    """Box actions `[rows, size]` in [-1, 1]. A sample adds Gaussian `noise`, and is clipped."""

    def __init__(self, act: Tensor, shape: tuple[int, ...]) -> None:
        self.act, self.shape = act, shape

    def mode(self) -> Tensor:
        return self._shaped(self.act)

    def sample(self, noise: float = 0.0, limit: float | None = None) -> Tensor:
        """`limit` bounds each coordinate's move."""
        return self._moved(normal_like(self.act) * noise, limit)

    def _moved(self, move: Tensor, limit: float | None) -> Tensor:
        move = move if limit is None else move.clamp(-limit, limit)
        return self._shaped((self.act + move).clamp(-1, 1))

    def log_prob(self, act: Tensor, noise: float = 0.0) -> Tensor:
        """The density before clipping."""
        log_std = (torch.zeros_like(self.act) + noise).clamp_min(_LEAST_NOISE).log()
        return Gaussian(self.act, log_std, self.shape).log_prob(act)


class OrnsteinUhlenbeck(Point):
    """A Point whose noise lingers: each step keeps `1 - theta` of the last and adds a Gaussian.

    `position` is the process with steps of spread 1, so that a new `noise` takes effect at once.
    It is the last step's until `sample` moves it. Unlike `noise_correlation`, which leaves each
    step's distribution as it is, this starts at 0 and spreads out over an episode.
    """

    def __init__(self, point: Point, position: Tensor, theta: float) -> None:
        super().__init__(point.act, point.shape)
        self.position, self.kept = position, position * (1 - theta)

    def sample(self, noise: float = 0.0, limit: float | None = None) -> Tensor:
        self.position = self.kept + normal_like(self.act)
        return self._moved(self.position * noise, limit)

    def log_prob(self, act: Tensor, noise: float = 0.0) -> Tensor:
        """The density before clipping, given the last step's noise."""
        return Point(self.act + self.kept * noise, self.shape).log_prob(act, noise)

    def next_state(self) -> dict[str, Tensor]:
        return {NOISE: self.position}


class DeterministicHead(nn.Module):
    """The tanh of a linear layer, as a `Point`. It is for one bounded Box."""

    _setting_names = ("outputs", "link")
    outputs = "actions"
    link: str | None = None

    def __init__(self, in_features: int, actions: ActionCodec) -> None:
        super().__init__()
        (leaf,) = actions.leaves
        self.shape = leaf.shape
        self.output = nn.Linear(in_features, leaf.size)

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Point:
        return Point(linked(self.output(features), self.link).tanh(), self.shape)
