"""Find the first bad value of a column, and bring columns into the shape of their space."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.errors import DatasetError
from rlkit.offline.log import Log, error_at
from rlkit.offline.rows import blocks, form
from rlkit.spaces import ActionCodec, Columns, leaves_with_paths
from rlkit.spaces.columns import ArraySpace, Path, children

ROUNDING = 0.01
"""As a share of a Box's width."""


class ColumnChecks:
    """Each error names the file, the row and the column as `log` read them."""

    def __init__(self, log: Log) -> None:
        self.log = log

    def check_values(self, columns: dict[str, Columns]) -> None:
        """Refuse what is not finite, and give rewards and flags the types that a buffer needs."""
        for key in ("rew", "terminated", "truncated"):
            self.require_numbers((key,), columns[key])
        for key in ("obs", "act", "rew", "obs_next"):
            for path, values in leaves_with_paths(columns.get(key, {}), (key,)):
                if values.dtype.kind == "f":
                    self._require(path, values, np.isfinite, "which is not a finite number.")
        columns["rew"] = columns["rew"].astype(np.float64, copy=False)
        for key in ("terminated", "truncated"):
            flags = columns[key]
            if flags.size != len(flags):
                raise self._error((key,), f"has the shape {flags.shape[1:]}, but must be one flag.")
            if flags.dtype != bool:
                self._require((key,), flags, lambda a: (a == 0) | (a == 1), "but a flag is 0 or 1.")
            columns[key] = flags.reshape(-1).astype(bool)

    def conform(self, path: Path, values: Columns, space: spaces.Space) -> Columns:
        """The values with the keys and shapes of the space. Flat rows are split up to fit."""
        if (parts := children(space)) is not None:
            if type(values) is not dict:
                values = _unflatten(values, space, parts)
            if type(values) is not dict or values.keys() != parts.keys():
                raise self._error(path, _misfit(values, space))
            return {key: self.conform((*path, key), values[key], parts[key]) for key in values}
        if not isinstance(space, ArraySpace):
            return values
        if type(values) is dict:
            raise self._error(path, _misfit(values, space))
        self.require_numbers(path, values)
        shape, found = space.shape or (), values.shape[1:]
        if found == shape:
            return values
        if (len(found) <= 1 or found == (1, *shape)) and math.prod(found) == math.prod(shape):
            return values.reshape(len(values), *shape)
        if isinstance(space, spaces.Discrete) and found == (space.n,):
            self._require(path, values, _is_one_hot, f"in a row that is not one-hot for {space}.")
            return values.argmax(1) + space.start
        raise self._error(path, _misfit(values, space))

    def check_members(self, path: Path, values: Columns, space: spaces.Space) -> Columns:
        """Refuse values outside the space, but not observations outside a Box, as envs give."""
        if (parts := children(space)) is not None:
            return {k: self.check_members((*path, k), values[k], parts[k]) for k in values}
        is_box = isinstance(space, spaces.Box)
        if not isinstance(space, ArraySpace) or (is_box and path[0] != "act"):
            return values
        low, high = _bounds(space)
        is_whole = np.dtype(space.dtype).kind != "f"

        if isinstance(space, spaces.Box) and (self.log.options.clip_actions or not is_whole):
            values = clipped_to(values, space, self.log.options.clip_actions)

        def is_inside(block: np.ndarray) -> np.ndarray:
            if not is_whole:  # 0.4 is not outside a bound that is 0.4 as a float32.
                with np.errstate(over="ignore"):
                    block = block.astype(space.dtype)
            inside = (block >= low) & (block <= high)
            if is_whole and block.dtype.kind == "f":
                inside &= block == block.round()
            return inside

        name = "action_space" if path[0] == "act" else "observation_space"
        advice = f"Mend the value, or pass the {name} that the data was logged with."
        if is_box:
            advice += " If the env clipped such actions itself, pass clip_actions=True."
            if abs(values).max() <= 1:
                advice += " For a policy's own actions, in [-1, 1], pass scaled_actions=True."
        self._require(path, values, is_inside, f"which is outside {space}. {advice}")
        return values.astype(space.dtype) if is_whole and values.dtype.kind in "bf" else values

    def to_env(self, act: Columns, space: spaces.Space) -> Columns:
        """The env's actions for a policy's own, which conform to the space."""
        codec = ActionCodec(space)
        for leaf, values in zip(codec.leaves, codec.flatten(act), strict=True):
            if leaf.kind != "box" and values.dtype.kind == "f":
                path = ("act", *leaf.path)
                self._require(path, values, lambda a: a % 1 == 0, "which is no choice.")
        return codec.to_env(act)

    def require_numbers(self, path: Path, values: np.ndarray, advice: str = "") -> None:
        if values.dtype.kind in "biuf":
            return
        is_number = np.vectorize(lambda item: isinstance(item, int | float | np.number), [bool])
        self._require(path, values, is_number, f"which is not a number.{advice}")
        raise self._error(path, f"is of type {values.dtype}, but must be real numbers.{advice}")

    def _require(
        self, path: Path, values: np.ndarray, test: Callable[[np.ndarray], Any], fault: str
    ) -> None:
        for span in blocks(values):
            passed = test(values[span])
            if not passed.all():
                offset, component = divmod(int(passed.argmin()), passed[:1].size)
                row = span.start + offset
                value = values[row : row + 1].reshape(-1)[component]
                shown = f"{value!s:.80}" if isinstance(value, np.generic) else f"{value!r:.80}"
                raise self._error(path, f"has {shown}, {fault}", row, component)

    def _error(self, path: Path, fault: str, row: int = 0, component: int = 0) -> DatasetError:
        return error_at(self.log.place(row), f"{self.log.field(path, row, component)} {fault}")


def rounding(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """How far past a Box an action may lie because it, or the bound, was rounded."""
    low, high = (np.where(abs(end) < 1e30, end, np.nan).astype(np.float64) for end in (low, high))
    one_sided = np.fmax(np.fmax(abs(low), abs(high)), 1)
    return ROUNDING * np.where(np.isnan(high - low), one_sided, high - low)


def clipped_to(values: np.ndarray, space: spaces.Box, however_far: bool) -> np.ndarray:
    """Clips what is outside only by rounding, or else `however_far` it is."""
    with np.errstate(over="ignore"):
        typed = values.astype(space.dtype, copy=False) if space.dtype.kind == "f" else values
    if not (outside := (typed < space.low) | (typed > space.high)).any():
        return values
    clipped = np.clip(values, space.low, space.high)
    if not however_far:
        outside &= abs(clipped - values) <= rounding(space.low, space.high)
    return np.where(outside, clipped, values)


def _bounds(space: ArraySpace) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return space.start, space.start + (counts - 1)


def _misfit(values: Columns, space: spaces.Space) -> str:
    return f"has the shape {form(values)}, which does not fit {space}."


def _is_one_hot(block: np.ndarray) -> np.ndarray:
    return ((block == 0) | (block == 1)) & (block.sum(1, keepdims=True) == 1)


def _unflatten(values: np.ndarray, space: spaces.Space, parts: dict[str, Any]) -> Columns:
    """Parts from rows that hold one number for each, or all in the order of `spaces.flatten`."""
    if values.ndim != 2 or not space.is_np_flattenable:
        return values
    sizes = [spaces.flatdim(part) for part in parts.values()]
    if values.shape[1] != sum(sizes):
        if values.shape[1] != len(parts) or not isinstance(space, spaces.Tuple):
            return values
        sizes = [1] * len(parts)
    return dict(zip(parts, np.split(values, np.cumsum(sizes[:-1], dtype=int), 1), strict=True))
