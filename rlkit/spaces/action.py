"""The mapping between a policy's own actions and an env's, and the masks that restrict them.

A policy's own action is an index from 0 for a discrete choice, 0 or 1 for a bit, and a float in
[-1, 1] for a bounded Box. Unbounded Box coordinates are passed on unscaled.
"""

import math
from typing import Any, Literal, Self

import numpy as np
from gymnasium import spaces

from rlkit.checks import check_count
from rlkit.errors import UnsupportedSpaceError
from rlkit.spaces.columns import Columns, Path, children, nest, pick, walk
from rlkit.spaces.masks import AUTO, NOT_A_MASK, OF_PICKS, VERSION_1, MaskFinder, show
from rlkit.spaces.masks import MASK_KEYS as MASK_KEYS
from rlkit.spaces.rows import is_padded

# Envs often declare "no bound" as the largest float.
_HUGE = 1e30

_MOST_OPTIONS = 2**20


class Pick(spaces.Discrete):
    """An action that picks one element of an observed Sequence, or one node of a Graph.

    The env gets the element's position. Networks score each element by its features, so no weight
    depends on their number or their order.

    Args:
        among: The dotted name of that leaf of the observation; "" if it is the whole observation.
        n: The most elements that there may be. It sets only the width of stored masks.
        seed: For `sample`, which knows no observation and so may give any position below `n`.
    """

    def __init__(self, among: str = "", n: int = 256, seed: int | None = None) -> None:
        if not isinstance(among, str):
            raise TypeError(f'among must name a leaf of the observation, as "jobs", not {among!r}.')
        super().__init__(check_count("n", n), seed)
        self.among = among

    def __repr__(self) -> str:
        return f"Pick({self.among!r}, {self.n})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pick) and (self.among, self.n) == (other.among, other.n)


def is_countable(space: spaces.Space) -> bool:
    """Whether it is an integer Box with few enough values for a mask to list them."""
    if not isinstance(space, spaces.Box) or space.dtype.kind not in "iu" or not space.is_bounded():
        return False
    return bool(np.sum(space.high.astype(np.float64) - space.low) < _MOST_OPTIONS)


class ActionLeaf:
    """One array of an action. For a "box", env action = `center + scale * own action`."""

    kind: Literal["choice", "bits", "box"]

    def __init__(self, path: Path, space: spaces.Space, as_choices: bool = False) -> None:
        self.path = path
        self.space = space
        self.name = ".".join(("action", *path))
        self.shape = tuple(int(size) for size in space.shape or ())
        self.size = math.prod(self.shape)
        self.dtype = np.dtype(space.dtype or object)
        self.mask_size = 0
        self.among = space.among if isinstance(space, Pick) else None
        """For a `Pick`, the name of what it picks from."""
        if as_choices and isinstance(space, spaces.Box):
            low, high = space.low.astype(np.int64), space.high.astype(np.int64)
            space = spaces.MultiDiscrete(high - low + 1, start=low)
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
        return "MultiDiscrete" if self.shape else "Discrete"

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

    A mask is one flat row of booleans: every option of every discrete choice, in leaf order. For an
    action that is one array of choices it may be *joint*: every combination, last choice fastest.

    Args:
        mask_key: Where the env puts its mask; see `MaskFinder`.
        integers_as_choices: Read an action that is one integer Box as a MultiDiscrete.
    """

    def __init__(
        self, space: spaces.Space, mask_key: str = AUTO, integers_as_choices: bool = False
    ) -> None:
        self.space = space
        as_choices = integers_as_choices and mask_key != VERSION_1 and is_countable(space)
        self.leaves = [ActionLeaf(path, leaf, as_choices) for path, leaf in walk(space)]
        if not self.leaves:
            raise UnsupportedSpaceError(f"The action space {space} holds no action.")
        self.paths = [leaf.path for leaf in self.leaves]
        self.dtypes = [leaf.dtype for leaf in self.leaves]
        self.picks = [*dict.fromkeys(each.among for each in self.leaves if each.among is not None)]
        """The names of the observation's leaves from which it picks."""
        counts = [count for leaf in self.leaves if leaf.mask_size for count in leaf.counts]
        self.counts, self.mask_size = counts, sum(counts)
        is_one_array = len(counts) > 1 and not self.paths[0]
        self.joint_size = math.prod(counts) if is_one_array else self.mask_size
        self._choice_starts = np.cumsum([0, *counts[:-1]])
        ends = np.cumsum([leaf.mask_size for leaf in self.leaves]).tolist()
        self.mask_spans = list(zip([0, *ends[:-1]], ends, strict=True))
        self.look_for_masks(mask_key)

    def look_for_masks(self, mask_key: str) -> None:
        is_continuous = all(leaf.dtype.kind == "f" for leaf in self.leaves)
        key = OF_PICKS if self.picks else mask_key  # a `Padder` has read the env's own mask
        self.masks = MaskFinder(key, self.counts, is_continuous, self._fits)

    @classmethod
    def for_policy(
        cls, space: spaces.Space, observation_space: spaces.Space, mask_key: str
    ) -> Self:
        """Networks treat an integer Box as choices if it is known to have a mask."""
        codec = cls(space, mask_key, integers_as_choices=True)
        if not is_countable(space) or codec.masks.path:
            return codec
        paths, leaves = zip(*walk(observation_space), strict=True)
        example = nest(paths, [np.zeros((1, *(leaf.shape or ())), bool) for leaf in leaves])
        return codec if codec.masks.locate(example) else cls(space, mask_key)

    def flatten(self, act: Columns) -> list[Any]:
        return [pick(act, path) for path in self.paths]

    def nest(self, values: list[Any]) -> Columns:
        return nest(self.paths, values)

    def to_env(self, act: Columns) -> Columns:
        return self.nest([leaf.to_env(np.asarray(pick(act, leaf.path))) for leaf in self.leaves])

    def from_env(self, act: Columns) -> Columns:
        return self.nest([leaf.from_env(np.asarray(pick(act, leaf.path))) for leaf in self.leaves])

    def zeros(self, n: int) -> Columns:
        """`n` own actions that stand for none, as before an episode's first step."""
        dtypes = {"choice": np.int64, "bits": np.float32, "box": np.float32}
        return self.nest([np.zeros((n, *leaf.shape), dtypes[leaf.kind]) for leaf in self.leaves])

    def sample(self, rng: np.random.Generator, n: int, mask: np.ndarray | None = None) -> Columns:
        """`n` env actions, uniform over the legal ones."""
        if mask is not None and mask.shape[1] != self.mask_size:
            number = np.where(mask, rng.random(mask.shape), -1).argmax(1)
            options = np.stack(np.unravel_index(number, self.counts), 1)
            return self.to_env(options.reshape(n, *self.leaves[0].shape))
        masks = [None if mask is None else mask[:, start:end] for start, end in self.mask_spans]
        pairs = zip(self.leaves, masks, strict=True)
        return self.nest([leaf.sample(rng, n, own) for leaf, own in pairs])

    def find_mask(self, obs: Columns, info: Columns = None) -> np.ndarray | None:
        """The mask in `obs` or `info`, if there is one: bool `[n, options or combinations]`."""
        found = self.masks.locate(obs, info)
        return None if found is None else self.read_mask(found[1], show(found[0]))

    @property
    def reads_masks(self) -> bool:
        """Whether a mask that comes with stored actions is to be obeyed, or else refused."""
        return bool(self.mask_size) or (self.masks.key == AUTO and not self.masks.is_continuous)

    def check_maskable(self, where: str) -> None:
        """Refuse a mask that nothing here could obey."""
        if self.mask_size:
            return
        remedy = "Declare Discrete or MultiDiscrete actions; a bit is a choice of 2 options"
        if is_countable(self.space):
            remedy = (
                'Name its place with mask_key, as in mask_key="info.action_mask", and the '
                "integers become choices; or declare the space as MultiDiscrete"
            )
        raise UnsupportedSpaceError(
            f"{where} cannot be obeyed, as {self.space} has no choice to mask. {remedy}. "
            f"{NOT_A_MASK}"
        )

    def read_mask(self, value: object, where: str) -> np.ndarray:
        """Flatten a mask that is flat, joint, has one part per choice, or mirrors the space."""
        self.check_maskable(where)
        if is_padded(value):
            raise ValueError(
                f"{where} is a Sequence, but {self.space} has a fixed number of options. Make the "
                f"mask a MultiBinary, or the action a Pick. {NOT_A_MASK}"
            )
        mask = _join(value, self.space)
        # As a grid, a joint mask has the choices' axes in their order. Two choices of two options
        # are the one case that has the shape of a part per choice too, and is read as that.
        grid = list(value.shape[1:]) if isinstance(value, np.ndarray) else []
        if mask.shape[1] == self.mask_size:
            fits = grid != self.counts or len(grid) < 3
        else:
            fits = mask.shape[1] == self.joint_size and (len(grid) < 2 or grid == self.counts)
        if not fits:
            joint = f" or, in an array of shape {tuple(self.counts)}, per combination"
            raise ValueError(
                f"{where} has {mask.shape[1]} entries per env{f' in {grid}' * (len(grid) > 1)}, "
                f"but {self.space} has {self.mask_size} options. Give one flag per option"
                f"{joint * (self.joint_size != self.mask_size)}. {NOT_A_MASK}"
            )
        if mask.dtype == bool:
            return mask
        legal = mask == 1
        if np.count_nonzero(mask) != np.count_nonzero(legal):
            raise ValueError(
                f"{where} holds {mask[~legal & (mask != 0)][0]}. An action mask has 1 or True for "
                f"a legal option and 0 or False for an illegal one. {NOT_A_MASK}"
            )
        return legal

    def _fits(self, value: object) -> bool:
        try:
            self.read_mask(value, "")
        except (TypeError, ValueError):
            return False
        return True

    def places(self, act: Columns, width: int) -> np.ndarray:
        """`[n, flags]`: the entries of a mask of that width that must allow these own actions."""
        parts = zip(self.leaves, self.flatten(act), strict=True)
        options = np.hstack([part.reshape(-1, leaf.size) for leaf, part in parts if leaf.mask_size])
        if width == self.mask_size:
            return options + self._choice_starts
        return np.ravel_multi_index(tuple(options.T), self.counts).reshape(-1, 1)

    def find_blocked(self, mask: np.ndarray) -> int | None:
        """The first row in which some choice has no legal option."""
        starts = self._choice_starts if mask.shape[1] == self.mask_size else [0]
        open_choices = np.logical_or.reduceat(mask, starts, axis=1)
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


def _join(value: Columns, space: spaces.Space | None) -> np.ndarray:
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


def _join_row(value: object, space: spaces.Space | None) -> np.ndarray:
    if value is None:
        return np.zeros(0)
    if isinstance(value, tuple | list):
        value = dict(enumerate(value))
        space = space if isinstance(space, spaces.Tuple) else None
    if isinstance(value, dict):
        return np.concatenate([_join_row(*part) for part in _parts(value, space)])
    return np.asarray(value).ravel()
