"""Scores for the elements of a set or the nodes of a graph, from which a `Pick` chooses.

Where an action picks, an encoder's features end in a *tail*: `SIZE` features for each place of
each set that is picked from. So they reach heads and critics through any algorithm.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlkit.errors import UnsupportedSpaceError
from rlkit.nn.mlp import Bodies, orthogonal
from rlkit.nn.padded import SIZE, members_of
from rlkit.spaces import ActionCodec, Columns, Path, pick
from rlkit.spaces.rows import PRESENT


class Candidates(NamedTuple):
    """What may be picked: `features` `[rows, width, SIZE]`, and `present` `[rows, width]`.

    It lays out scores as a `ChoiceLayout` does, for one choice with `width` options.
    """

    features: Tensor
    present: Tensor

    def __call__(self, flat: Tensor) -> Tensor:
        return flat.unsqueeze(-2)

    def centered(self, grid: Tensor) -> Tensor:
        weights = self.present.float()[(slice(None), *[None] * (grid.ndim - 2))]
        total = (grid * weights).sum(-1, keepdim=True)
        return grid - total / weights.sum(-1, keepdim=True).clamp(min=1)

    def legal(self, mask: Tensor | None) -> Tensor:
        present = self.present
        places = torch.arange(present.shape[1], device=present.device)
        legal = present
        if mask is not None:
            legal = present & mask.bool().index_select(1, places.clamp(max=mask.shape[1] - 1))
        # A final observation may allow nothing, or be empty. Its value must still be finite.
        legal = legal | (present & ~legal.any(1, keepdim=True))
        return (legal | ((places == 0) & ~legal.any(1, keepdim=True))).unsqueeze(1)

    def chosen(self, act: Tensor) -> Tensor:
        """`[rows, SIZE]`."""
        return self.features.gather(1, act.long().reshape(-1, 1, 1).expand(-1, 1, SIZE)).squeeze(1)


Picked = Mapping[str, Candidates]
"""By the name of the observation's leaf."""


def candidates_in(features: Tensor, picks: Iterable[tuple[str, Path]], obs: Columns) -> Picked:
    """Read the tail of `features`. `picks` are those of the `Encoder` that made them of `obs`."""
    found, end = {}, features.shape[1]
    for name, path in reversed(tuple(picks)):
        present = members_of(pick(obs, path))[PRESENT].bool()
        start = end - present.shape[1] * SIZE
        found[name] = Candidates(features[:, start:end].unflatten(1, (-1, SIZE)), present)
        end = start
    return found


def refuse_picks(actions: ActionCodec, what: str, advice: str) -> None:
    """For what would read an action as a number, which for a `Pick` is only a position."""
    if actions.picks:
        raise UnsupportedSpaceError(
            f"{what} cannot read an action that picks among {actions.picks[0]!r}, since a position "
            f"in a set means nothing by itself. {advice}"
        )


class Pointer(nn.Module):
    """Joins each candidate to the features of the whole observation (Vinyals et al. 2015).

    It takes the place of a head's `ChoiceLayout`.
    """

    _setting_names = ("among",)

    def __init__(self, in_features: int, among: str, gain: float | None = None) -> None:
        super().__init__()
        self.among = among
        self.query = orthogonal(nn.Linear(in_features, SIZE), gain and 1.0)
        self.key = orthogonal(nn.Linear(SIZE, SIZE), gain and 1.0)

    def make_output(self, in_features: int, count: int = 1) -> nn.Linear:
        return nn.Linear(SIZE, count)

    def forward(self, features: Tensor, candidates: Tensor) -> Tensor:
        """`[rows, ..., features]` and `[rows, width, SIZE]` to `[rows, ..., width, SIZE]`."""
        keys = self.key(candidates)[(slice(None), *[None] * (features.ndim - 2))]
        return (keys + self.query(features).unsqueeze(-2)).relu()

    def score(
        self, output: nn.Module, features: Tensor, picked: Picked | None
    ) -> tuple[Tensor, Candidates]:
        if picked is None:
            raise ValueError("A head that picks needs the candidates. Call `actor.distribution`.")
        candidates = picked[self.among]
        return output(self(features, candidates.features)).flatten(-2), candidates


class PickValues(nn.Module):
    """A Q-network for one `Pick`: from features with their tail to `[rows, width]`."""

    def __init__(self, in_features: int, among: str, bodies: Bodies) -> None:
        super().__init__()
        self.inputs = in_features
        self.body, size = bodies.make(in_features)
        self.pointer, self.output = Pointer(size, among, bodies.gain), nn.Linear(SIZE, 1)

    def forward(self, features: Tensor) -> Tensor:
        candidates = features[:, self.inputs :].unflatten(1, (-1, SIZE))
        whole = self.body(features[:, : self.inputs].contiguous())
        return self.output(self.pointer(whole, candidates)).squeeze(2)
