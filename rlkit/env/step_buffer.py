"""The arrays, allocated once, into which envs write each step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from rlkit.env.rows import Transition, flatten
from rlkit.spaces import Columns, Path, allocate, leaves, put_rows
from rlkit.spaces.columns import children

RowWriter = Callable[[object, object, bool, bool, object], bool]
"""Copies an env's transition into its row, and says whether it had the arrays' layout."""

# So many layouts, or bytes, are kept for infos whose keys and shapes come and go.
_MAX_LAYOUTS, _MAX_BYTES = 256, 2**28
_PYTHON_TYPES = {np.dtype(bool): {bool}, np.dtype(int): {int}, np.dtype(float): {float, int}}


class Step(NamedTuple):
    """One row per env that was stepped. `info` belongs to `obs` and always has `env_id`."""

    ids: np.ndarray
    obs: Columns  # The final observation if the row is done, a first one if it is not real.
    rew: np.ndarray  # float64, [n] or [n, k]
    terminated: np.ndarray
    truncated: np.ndarray
    info: dict[str, Columns]
    real: np.ndarray | None = None  # Which rows are transitions; None if all are.
    score: np.ndarray | None = None  # Rewards to report, where they differ from `rew`.
    game_over: np.ndarray | None = None  # Ends of reported episodes, where they differ from done.


@dataclass(eq=False)
class Layout:
    """Nested arrays with a row for each env. What is bound to them is looked up by this object."""

    columns: dict[str, Columns]

    def __post_init__(self) -> None:
        self.arrays: list[np.ndarray] = list(leaves(self.columns))
        self.row_writers: list[RowWriter] = []

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "row_writers": []}


EMPTY = Layout({})


class EnvArrays:
    """Holds columns of any keys, dtypes and shapes, and allocates each only once.

    Wherever env ids are passed, `all_envs` itself stands for all of them, and is the cheapest.

    Attributes:
        layout: The arrays that hold the latest rows.
    """

    def __init__(self, all_envs: np.ndarray) -> None:
        self.all_envs = all_envs
        self.clear()

    def clear(self) -> None:
        """Forget all rows and layouts."""
        self.layout = EMPTY
        self._signature: list[object] = []
        self._layouts: dict[tuple[object, ...], Layout] = {}
        self._arrays: dict[tuple[object, ...], np.ndarray] = {}

    def put(self, rows: dict[str, Columns], envs: np.ndarray, keep_others: bool = False) -> None:
        """Copy one row for each of `envs`, and take on their layout.

        With `keep_others` the other envs' rows stay too, in a layout that can hold both.
        """
        signature: list[object] = []
        values: list[np.ndarray] = []
        flatten(rows, len(envs), signature, values)
        if signature != self._signature:
            if keep_others:
                merged = put_rows(self.layout.columns, envs, rows, len(self.all_envs))
                return self.put(merged, self.all_envs)
            self.layout, self._signature = self._layout_for(rows, tuple(signature)), signature
        index = ... if envs is self.all_envs else envs
        for array, value in zip(self.layout.arrays, values):  # noqa: B905 (strict= is slow)
            array[index] = value

    def _layout_for(self, rows: dict[str, Columns], signature: tuple[object, ...]) -> Layout:
        if signature not in self._layouts:
            held = sum(array.nbytes for array in self._arrays.values())
            if len(self._layouts) >= _MAX_LAYOUTS or held > _MAX_BYTES:
                self.clear()
            self._layouts[signature] = Layout(self._arrays_like(rows, ()))
        return self._layouts[signature]

    def _arrays_like(self, rows: Columns, path: Path) -> Columns:
        """Layouts share the arrays that they have in common, such as those of images."""
        if type(rows) is dict:
            return {key: self._arrays_like(part, (*path, key)) for key, part in rows.items()}
        shape = (len(self.all_envs), *rows.shape[1:])
        if (key := (path, shape, rows.dtype)) not in self._arrays:
            self._arrays[key] = allocate(shape, rows.dtype)
        return self._arrays[key]


class StepBuffer(EnvArrays):
    """What all envs returned in one step. Row i is env i's.

    Its columns are `rew`, `terminated`, `truncated`, `obs_next` and `info`, and `score` and
    `game_over` where a `Step` has them. An env fills it by `put_step`, or by `row_writers`.

    Attributes:
        envs: Those that returned a row, which `stepped` marks too. The other rows are stale.
        moved: Those among them whose row is a transition, which `real` marks too.
        fresh: The others, whose rows hold first observations.
    """

    moved: np.ndarray
    fresh: np.ndarray

    def __init__(self, num_envs: int) -> None:
        super().__init__(np.arange(num_envs, dtype=np.int64))
        self.stepped, self.real = np.zeros(num_envs, bool), np.zeros(num_envs, bool)
        self._mark(self.all_envs, None)

    def put_step(self, step: Step, envs: np.ndarray) -> None:
        """Copy a step whose rows are those of `envs`."""
        rows = {
            "rew": np.asarray(step.rew, np.float64),
            "terminated": np.asarray(step.terminated, bool),
            "truncated": np.asarray(step.truncated, bool),
            "obs_next": step.obs,
            "info": step.info,
        }
        if step.score is not None:
            rows["score"] = np.asarray(step.score, np.float64)
        if step.game_over is not None:
            rows["game_over"] = step.game_over
        self.put(rows, envs)
        real = None if step.real is None or 0 not in step.real.tobytes() else step.real
        if real is not None or not envs is self.moved is self.all_envs:
            self._mark(envs, real)

    def row_writers(self) -> list[RowWriter]:
        """One for each env, for a step of all that is laid out like the last. At first, none."""
        layout = self.layout
        if not layout.row_writers and layout is not EMPTY:
            layout.row_writers = [_row_writer(layout.columns, n) for n in range(len(self.real))]
        if self.moved is not self.all_envs:
            self._mark(self.all_envs, None)
        return layout.row_writers

    def transition(self, env: int, space: spaces.Space | None) -> Transition:
        """What a row writer has taken, as views. `space` is that of the observations."""
        row = _row(self.layout.columns, env, None)
        obs = _row(self.layout.columns["obs_next"], env, space)
        return obs, row["rew"], row["terminated"], row["truncated"], row["info"]

    def _mark(self, envs: np.ndarray, real: np.ndarray | None) -> None:
        self.envs = envs
        self.moved, self.fresh = (envs, envs[:0]) if real is None else (envs[real], envs[~real])
        for flags, marked in ((self.stepped, envs), (self.real, self.moved)):
            flags.fill(marked is self.all_envs)
            if marked is not self.all_envs:
                flags[marked] = True


def _row(columns: Columns, env: int, space: spaces.Space | None) -> Columns:
    if type(columns) is not dict:
        return columns[env]
    parts = children(space) or {}
    row = {key: _row(column, env, parts.get(key)) for key, column in columns.items()}
    return tuple(row.values()) if isinstance(space, spaces.Tuple) else row


def _row_writer(columns: dict[str, Columns], env: int) -> RowWriter:
    infos = dict(columns["info"])
    infos.pop("env_id")[env] = env
    put_obs, put_rew = _copier(columns["obs_next"], env), _copier(columns["rew"], env)
    put_info = _copier(infos, env)
    all_terminated, all_truncated = columns["terminated"].data, columns["truncated"].data

    def write(obs: object, reward: object, terminated: bool, truncated: bool, info: object) -> bool:
        all_terminated[env], all_truncated[env] = terminated, truncated
        return put_obs(obs) and put_rew(reward) and (put_info(info) if info else not infos)

    return write


def _copier(column: Columns, env: int) -> Callable[[object], bool]:
    """A function that copies a value into that row, unless it would not stack to such a column."""
    if type(column) is dict:
        return _dict_copier({key: _copier(part, env) for key, part in column.items()})
    dtype, shape, ndarray = column.dtype, column.shape[1:], np.ndarray
    if shape and not dtype.hasobject:
        row = column[env]

        def copy_array(value: object) -> bool:
            if type(value) is ndarray and value.shape == shape and value.dtype == dtype:
                row[...] = value
                return True
            return False

        return copy_array
    kinds = {str, type(None)} if dtype.hasobject else {dtype.type, *_PYTHON_TYPES.get(dtype, ())}

    def copy_scalar(value: object) -> bool:
        if type(value) not in kinds or shape:
            return False
        try:
            column[env] = value
        except OverflowError:
            return False
        return True

    return copy_scalar


def _dict_copier(copiers: dict[str, Callable[[object], bool]]) -> Callable[[object], bool]:
    parts, size = list(copiers.items()), len(copiers)
    is_positional = list(copiers) == [str(position) for position in range(size)]

    def copy_dict(value: object) -> bool:
        if not isinstance(value, dict):
            if not (is_positional and isinstance(value, tuple) and len(value) == size):
                return False
            return all(copy(item) for (_, copy), item in zip(parts, value, strict=True))
        for key, copy in parts:
            if key not in value or not copy(value[key]):
                return False
        return len(value) == size

    return copy_dict
