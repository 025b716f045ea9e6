"""The mapping between a policy's own actions and an env's, and the masks that restrict them.

A policy's own action is an index from 0 for a discrete choice, 0 or 1 for a bit, and a float in
[-1, 1] for a bounded Box. Unbounded Box coordinates are passed on unscaled.
"""

import math
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from rlkit.errors import UnsupportedSpaceError
from rlkit.spaces.columns import Columns, Path, children, nest, pick, walk

MASK_KEYS = ("action_mask", "mask")

# Envs often declare "no bound" as the largest float.
_HUGE = 1e30


class ActionLeaf:
    """One array of an action. For a "box", env action = `center + scale * own action`."""

    kind: Literal["choice", "bits", "box"]

    def __init__(self, path: Path, space: spaces.Space) -> None:
        self.path = path
        self.space = space
        self.name = ".".join(("action", *path))
        self.shape = tuple(int(size) for size in space.shape or ())
        self.size = math.prod(self.shape)
        self.dtype = np.dtype(space.dtype or object)
        self.mask_size = 0
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            self.kind = "choice"
            counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
            self.counts = [int(count) for count in np.ravel(counts)]
            self.start = np.asarray(space.start, np.int64)
            self.mask_size = sum(self.counts)
        elif isinstance(space, spaces.MultiBinary):
            self.kind = "bits"
        elif isinstance(space, spaces.Box):
            self.kind = "box"
            self.low, self.high = space.low.astype(np.float64), space.high.astype(np.float64)
            self.bounded = space.bounded_below & space.bounded_above
            self.bounded &= (self.low > -_HUGE) & (self.high < _HUGE)
            self.integer = not np.issubdtype(self.dtype, np.floating)
            if self.integer:  # as a float, the largest 64-bit integer is one too large to cast back
                self.high = np.where(self.high < 2**62, self.high, np.nextafter(self.high, 0))
            low, high = np.where(self.bounded, self.low, 0), np.where(self.bounded, self.high, 0)
            self.center = np.asarray((low + high) / 2)
            # Half a unit more at each end gives every integer an equal share of [-1, 1].
            self.scale = np.where(self.bounded, (high - low + self.integer) / 2, 1.0)
        else:
            raise UnsupportedSpaceError(
                f"{self.name} is {space}, in which no built-in algorithm acts. Wrap the env so "
                "that it takes Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or "
                "Tuple, or write a policy of your own on BasePolicy."
            )

    @property
    def label(self) -> str:
        """The name under which an algorithm declares that it takes this leaf."""
        if self.kind == "box":
            return "Box" if self.bounded.all() else "unbounded Box"
        if self.kind == "bits":
            return "MultiBinary"
        return "Discrete" if isinstance(self.space, spaces.Discrete) else "MultiDiscrete"

    def to_env(self, act: np.ndarray) -> np.ndarray:
        if self.kind == "choice":
            act = act + self.start
        elif self.kind == "box":
            act = self.center + self.scale * act
            act = np.clip(act.round() if self.integer else act, self.low, self.high)
        return act.astype(self.dtype)

    def from_env(self, act: np.ndarray) -> np.ndarray:
        if self.kind == "choice":
            return act.astype(np.int64) - self.start
        if self.kind == "box":
            act = (act - self.center) / np.where(self.scale == 0, 1, self.scale)
        return act.astype(np.float32)

    def sample(self, rng: np.random.Generator, n: int, mask: np.ndarray | None) -> np.ndarray:
        shape = (n, *self.shape)
        if self.kind == "bits":
            return self.to_env(rng.integers(2, size=shape))
        if self.kind == "box":
            act = rng.uniform(-1, 1, shape)
            if not self.bounded.all():
                noise = rng.standard_normal(shape)
                noise = np.where(self.low > -_HUGE, self.low + abs(noise), noise)
                noise = np.where(self.high < _HUGE, self.high - abs(noise), noise)
                act = np.where(self.bounded, act, noise)
            return self.to_env(act)
        if mask is None:
            return self.to_env(rng.integers(self.counts, size=(n, self.size)).reshape(shape))
        scores = np.where(mask, rng.random(mask.shape), -1)
        branches = np.split(scores, np.cumsum(self.counts[:-1], dtype=int), axis=1)
        return self.to_env(np.stack([part.argmax(1) for part in branches], 1).reshape(shape))


class ActionCodec:
    """Maps whole actions, as columns, leaf by leaf.

    A mask is one flat row of booleans: every option of every discrete choice, in leaf order.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.leaves = [ActionLeaf(path, leaf) for path, leaf in walk(space)]
        if not self.leaves:
            raise UnsupportedSpaceError(f"The action space {space} holds no action.")
        self.paths = [leaf.path for leaf in self.leaves]
        self.dtypes = [leaf.dtype for leaf in self.leaves]
        counts = [count for leaf in self.leaves if leaf.mask_size for count in leaf.counts]
        self.mask_size = sum(counts)
        self._choice_starts = np.cumsum([0, *counts[:-1]])
        ends = np.cumsum([leaf.mask_size for leaf in self.leaves]).tolist()
        self.mask_spans = list(zip([0, *ends[:-1]], ends, strict=True))

    def flatten(self, act: Columns) -> list[Any]:
        return [pick(act, path) for path in self.paths]

    def nest(self, values: list[Any]) -> Columns:
        return nest(self.paths, values)

    def to_env(self, act: Columns) -> Columns:
        return self.nest([leaf.to_env(np.asarray(pick(act, leaf.path))) for leaf in self.leaves])

    def from_env(self, act: Columns) -> Columns:
        return self.nest([leaf.from_env(np.asarray(pick(act, leaf.path))) for leaf in self.leaves])

    def sample(self, rng: np.random.Generator, n: int, mask: np.ndarray | None = None) -> Columns:
        """`n` env actions, uniform over the legal ones."""
        return self.nest(
            [
                leaf.sample(rng, n, None if mask is None else mask[:, start:end])
                for leaf, (start, end) in zip(self.leaves, self.mask_spans, strict=True)
            ]
        )

    def find_mask(self, obs: Columns, info: Columns = None) -> np.ndarray | None:
        """The mask under `action_mask` or `mask`, in `obs` or else `info`: bool `[n, options]`."""
        if not self.mask_size:
            return None
        for key in MASK_KEYS:
            for place, source in (("obs", obs), ("info", info)):
                if isinstance(source, dict) and key in source:
                    mask = self.read_mask(source[key], f"{place}[{key!r}]", key == "mask")
                    if mask is not None:
                        return mask
        return None

    def read_mask(self, value: Any, where: str, may_be_picture: bool = False) -> np.ndarray | None:
        """Flatten a mask that is flat, has one part per choice, or mirrors the action space."""
        mask = _join(value, self.space)
        if mask.shape[1] != self.mask_size:
            if may_be_picture and isinstance(value, np.ndarray) and value.ndim > 2:
                return None
            raise ValueError(
                f"{where} has {mask.shape[1]} entries per env, but {self.space} has "
                f"{self.mask_size} options. Give one flag per option, or rename the key if it is "
                "not an action mask."
            )
        if mask.dtype == bool:
            return mask
        legal = mask == 1
        if np.count_nonzero(mask) != np.count_nonzero(legal):
            raise ValueError(
                f"{where} holds {mask[~legal & (mask != 0)][0]}. An action mask has 1 or True for "
                "a legal option and 0 or False for an illegal one."
            )
        return legal

    def find_blocked(self, mask: np.ndarray) -> int | None:
        """The first row in which some choice has no legal option."""
        open_choices = np.logical_or.reduceat(mask, self._choice_starts, axis=1)
        position = open_choices.tobytes().find(0)
        return None if position < 0 else position // open_choices.shape[1]


def _parts(value: dict[Any, Any], space: spaces.Space | None) -> list[tuple[Any, Any]]:
    """The parts of a mask in the order of the action's leaves, each with its space if known."""
    parts = children(space) or {}
    keys = sorted(value, key=str)
    named = isinstance(space, spaces.Dict) and all(str(key) in parts for key in keys)
    if not named and all(str(key).isdecimal() for key in keys):
        keys.sort(key=int)
    return [(value[key], parts.get(str(key))) for key in keys]


def _join(value: Any, space: spaces.Space | None) -> np.ndarray:
    if isinstance(value, dict):
        return np.concatenate([_join(*part) for part in _parts(value, space)], axis=1)
    if value.dtype != object:
        return value.reshape(len(value), -1)
    rows = [_join_row(row, space) for row in value]
    width = max(len(row) for row in rows)
    if any(len(row) not in (0, width) for row in rows):
        raise ValueError(f"The envs' action masks differ in length: {[len(row) for row in rows]}.")
    # An env that gives no mask forbids nothing.
    return np.array([row if len(row) else np.ones(width) for row in rows])


def _join_row(value: Any, space: spaces.Space | None) -> np.ndarray:
    if value is None:
        return np.zeros(0)
    if isinstance(value, tuple | list):
        value = dict(enumerate(value))
        space = space if isinstance(space, spaces.Tuple) else None
    if isinstance(value, dict):
        return np.concatenate([_join_row(*part) for part in _parts(value, space)])
    return np.ravel(value)
