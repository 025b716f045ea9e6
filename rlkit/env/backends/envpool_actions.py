"""Checks on what goes into envpool, where a bad array aborts the process or is silently misread."""

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from rlkit.env.foreign import Pool
from rlkit.env.rows import count_error
from rlkit.spaces.columns import Columns, Path, pick, stack, walk

# Bounds declared in float64 must admit the float32 number nearest to them.
_TOLERANCE = 1e-6
_INT64 = np.dtype(np.int64)


class PoolActionCheck:
    """Turns columns of actions into new arrays of just the shape and dtype that a pool reads."""

    def __init__(self, pool: Pool, space: spaces.Space) -> None:
        self._space = space
        names = pool._spec._action_keys[2:]  # After env_id and players.env_id.
        specs = pool.spec.action_array_spec
        if isinstance(space, spaces.Dict):
            leaves = {".".join(path): (path, leaf) for path, leaf in walk(space)}
        else:
            leaves = {names[0]: ((), space)}
        self._leaves = [_Leaf(*leaves[name], specs[name]) for name in names]
        self._only = None if isinstance(space, spaces.Dict) else self._leaves[0]

    def __call__(self, actions: Columns, ids: np.ndarray) -> list[np.ndarray]:
        if self._only is not None:
            return [self._only.convert(actions, ids)]
        if isinstance(actions, list | np.ndarray) and len(actions):
            actions = stack(list(actions), self._space)
        try:
            parts = [pick(actions, leaf.path) for leaf in self._leaves]
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"Actions need every key of {self._space}, got {actions!r}.") from None
        return [leaf.convert(part, ids) for leaf, part in zip(self._leaves, parts, strict=True)]


class _Leaf:
    def __init__(self, path: Path, space: spaces.Space, spec: np.ndarray) -> None:
        """`spec` is envpool's, with the dtype and shape of an array. Its batch axis is -1."""
        self.path, self._space, self._dtype = path, space, np.dtype(spec.dtype)
        self._shape = tuple(size for size in spec.shape if size != -1)
        self._choices = 0
        if isinstance(space, spaces.Discrete):
            low, high = space.start, space.start + space.n - 1
            self._choices = int(space.n) if space.start == 0 and not self._shape else 0
        else:
            low, high = getattr(space, "low", 0), getattr(space, "high", 1)
        low, high = np.array(low, np.float64), np.array(high, np.float64)
        if self._dtype.kind == "f":
            limits = np.finfo(self._dtype)
            # envpool declares "no lower bound" as the smallest positive float.
            low = np.where(low == limits.tiny, -np.inf, low)
            with np.errstate(over="ignore"):
                low = np.maximum(low - _TOLERANCE * (1 + np.abs(low)), limits.min)
                high = np.minimum(high + _TOLERANCE * (1 + np.abs(high)), limits.max)
        self._low, self._high = low, high
        self._lowest, self._highest = float(low.max()), float(high.min())

    def convert(self, actions: ArrayLike, ids: np.ndarray) -> np.ndarray:
        array = np.asarray(actions)
        if array.shape != (len(ids), *self._shape):
            array = self._reshape(array, len(ids))
        # `argmax` takes a fraction of the time of `max` or `all`, and finds NaN too.
        if self._choices and array.dtype is _INT64:
            # Read as unsigned, a negative action is a huge one.
            unsigned = array.view(np.uint64)
            fits = unsigned.item(unsigned.argmax()) < self._choices
        elif fits := array.dtype.kind == self._dtype.kind:
            least, most = array.item(array.argmin()), array.item(array.argmax())
            fits = least >= self._lowest and most <= self._highest
        if not fits:
            self._check_values(array, ids)
        return array.astype(self._dtype, order="C")

    def _reshape(self, array: np.ndarray, count: int) -> np.ndarray:
        if array.ndim and len(array) != count:
            raise count_error(len(array), count)
        # Only an axis of length 1 may be missing or spare: then there is one way to read the array.
        if not array.ndim or array.size != count or np.prod(self._shape) != 1:
            raise ValueError(
                f"Actions for {count} envs of {self._space} must have the shape "
                f"{(count, *self._shape)}, got {array.shape}."
            )
        return array.reshape(count, *self._shape)

    def _check_values(self, array: np.ndarray, ids: np.ndarray) -> None:
        if array.dtype.kind not in "biuf":
            raise TypeError(f"Actions of {self._space} must be numbers, got dtype {array.dtype}.")
        valid = (array >= self._low) & (array <= self._high)
        if self._dtype.kind != "f" and array.dtype.kind == "f":
            valid &= array == np.floor(array)
        if not valid.all():
            row = int(np.argwhere(~valid)[0, 0])
            raise ValueError(
                f"The action {array[row]} for env {ids[row]} is not in {self._space}. envpool "
                "checks no action, so it was not sent: clip or round it first."
            )
