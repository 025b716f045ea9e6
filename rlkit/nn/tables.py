"""An Actor that is a table, for observations that are finite in number."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlkit.errors import UnsupportedSpaceError
from rlkit.nn.actor import Actor
from rlkit.nn.distributions import ActionValues, Legal
from rlkit.nn.encoders import Encoder
from rlkit.nn.heads import ChoiceLayout
from rlkit.nn.trunk import Trunk
from rlkit.spaces import ActionCodec, Columns, ObservationCodec, nest
from rlkit.spaces.columns import range_of_choices

Range = tuple[np.ndarray, np.ndarray]
"""The least and the greatest integer of each entry."""


def _range_of(space: spaces.Space) -> Range | None:
    """None for a space whose values are not finite in number."""
    if (choices := range_of_choices(space)) is not None:
        first, end = (np.broadcast_to(each, space.shape or ()).ravel() for each in choices)
        return first, end - 1
    if isinstance(space, spaces.Box) and space.low.dtype.kind in "biu" and space.is_bounded():
        return space.low.ravel(), space.high.ravel()
    return None


def _fits(ranges: Iterable[Range | None], actions: ActionCodec, limit: int) -> bool:
    size = actions.mask_size
    for low, high in (pair for ends in ranges if ends for pair in zip(*ends, strict=True)):
        if (size := size * (int(high) - int(low) + 1)) > limit:
            return False
    return True


def _state_parts(
    observations: ObservationCodec, actions: ActionCodec, limit: int
) -> dict[int, Range | None]:
    """The parts that make a state, by position: all, or all but a mask that finds no room."""
    parts = observations.parts
    ranges = {n: _range_of(part.space) for n, part in enumerate(parts)}
    zeros = [np.zeros((1, *(part.space.shape or ())), bool) for part in parts]
    mask = actions.masks.locate(nest([part.path for part in parts], zeros))
    for n in (n for n, part in enumerate(parts) if mask and ("obs", *part.path) == mask[0]):
        ranges[n] = _range_of(spaces.MultiBinary(zeros[n].size))
        if len(parts) > 1 and not _fits(ranges.values(), actions, limit):
            del ranges[n]
    return ranges


def table_refusal(observations: ObservationCodec, actions: ActionCodec, limit: int) -> str | None:
    """Why a table of `limit` entries cannot hold one for each observation and action, if so."""
    ranges = _state_parts(observations, actions, limit)
    for part in (observations.parts[n] for n in ranges if ranges[n] is None):
        return f"{part.name} is {part.space}, whose values are not finite in number"
    if _fits(ranges.values(), actions, limit):
        return None
    return (
        f"the observations of {observations.space}, with {actions.mask_size} actions each, are "
        f"more than its limit of {limit:,} entries"
    )


class StateNumbers(Encoder):
    """Numbers the observations from 0, as `[rows, 1]`. One outside the space gets `count`."""

    _setting_names = ("low", "high")
    low: Tensor
    high: Tensor
    strides: Tensor

    def __init__(self, observations: ObservationCodec, actions: ActionCodec, limit: int) -> None:
        super().__init__(observations)
        ranges = _state_parts(observations, actions, limit)
        self.read, self.size = tuple(ranges), 1
        self.skips_mask = len(ranges) < len(observations.parts)
        low, high = np.concatenate([np.array(each, np.int64) for each in ranges.values()], axis=1)
        products = np.cumprod([1, *(high - low + 1)])
        self.count = int(products[-1])
        for name, value in (("low", low), ("high", high), ("strides", products[:-1])):
            self.register_buffer(name, torch.tensor(value), persistent=False)

    def forward(self, leaves: Sequence[Columns]) -> Tensor:
        x = torch.cat([leaves[n].long().unsqueeze(-1).flatten(1) for n in self.read], dim=1)
        outside = ((x < self.low) | (x > self.high)).any(1, keepdim=True)
        return ((x - self.low) * self.strides).sum(1, keepdim=True).masked_fill(outside, self.count)


class TableValues(ActionValues):
    """Q-values whose sample is the best action by other values, `explored`."""

    def __init__(self, q: Tensor, legal: Legal, explored: Tensor) -> None:
        super().__init__(q, legal, ())
        self.explored = ActionValues(explored, legal, ())

    def sample(self, epsilon: float = 0.0) -> Tensor:
        return self.explored.sample(epsilon) if epsilon else self.explored.mode()

    def log_prob(self, act: Tensor, epsilon: float = 0.0) -> Tensor:
        return self.explored.log_prob(act, epsilon)


class TableHead(nn.Module):
    """Two tables `[state, action]` that no gradient changes: `best` values, and `explored` ones."""

    def __init__(self, states: int, actions: ActionCodec) -> None:
        super().__init__()
        self.layout = ChoiceLayout(actions.leaves[0])
        self.best = nn.Parameter(torch.zeros(states, actions.mask_size), requires_grad=False)
        self.explored = nn.Parameter(torch.randn_like(self.best), requires_grad=False)

    def forward(self, numbers: Tensor, mask: Tensor | None = None) -> TableValues:
        rows = numbers.clamp(max=self.best.shape[0] - 1)
        outside = (rows != numbers).unsqueeze(2)
        best, explored = (each[rows].masked_fill(outside, 0) for each in (self.best, self.explored))
        return TableValues(best, self.layout.legal(mask), explored)


def table_actor(observations: ObservationCodec, actions: ActionCodec, limit: int) -> Actor:
    """An Actor for a Discrete action that looks its Q-values up.

    Its trunk gives the number of each row's state, `[rows, 1]`. A state is the whole observation.
    Only if the table would then be too large is an action mask left out, which
    `trunk.encoder.skips_mask` tells. An observation outside the space gets the number after the
    last, and values of 0. Its head has two tables `[state, action]` for the algorithm to write:
    `best` gives the distribution's values and mode, and `explored` its sample.

    Args:
        observations: The policy's `observation_codec`.
        actions: Its `action_codec`.
        limit: The most entries that a table may have.

    Raises:
        UnsupportedSpaceError: The observations are not finite in number, or too many.
    """
    if refusal := table_refusal(observations, actions, limit):
        raise UnsupportedSpaceError(
            "This algorithm keeps a table with an entry for each observation and action, but "
            f"{refusal}. Have the env observe a few bounded integers, as in a Discrete or "
            "MultiDiscrete space, or choose an algorithm with a network, such as dqn or ppo."
        )
    encoder = StateNumbers(observations, actions, limit)
    trunk = Trunk(observations, actions, encoder)
    return Actor(trunk, nn.Identity(), TableHead(encoder.count, actions), actions)
