"""The arrays, allocated once, into which envs write each step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlkit.env.rows import Transition, flatten
from rlkit.spaces import Columns, Path, allocate, leaves, object_array, put_rows, take
from rlkit.spaces.columns import children

RowWriter = Callable[[Transition], bool]
"""Copies an env's transition into its row, and says whether it had the arrays' layout."""

# So many layouts, or bytes, are kept for infos whose keys and shapes come and go.
_MAX_LAYOUTS, _MAX_BYTES = 256, 2**28
NOBODY = np.zeros(0, np.int64)
_MISFIT = (TypeError, ValueError, KeyError, OverflowError)
_PYTHON_TYPES: dict[np.dtype, set[type]] = {
    np.dtype(bool): {bool},
    np.dtype(int): {int},
    np.dtype(float): {float, int},
}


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
    gaps: Callable[[str], np.ndarray] | None = None  # Flags the filled rows of a key of `info`.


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
            if (key := tuple(signature)) not in self._layouts:
                held = sum(array.nbytes for array in self._arrays.values())
                if len(self._layouts) >= _MAX_LAYOUTS or held > _MAX_BYTES:
                    self.clear()
                self._layouts[key] = Layout(self._arrays_like(rows, ()))
            self.layout, self._signature = self._layouts[key], signature
        index = ... if envs is self.all_envs else envs
        for array, value in zip(self.layout.arrays, values):  # noqa: B905 (strict= is slow)
            array[index] = value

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
    `game_over` where a `Step` has them. An env fills it by `put_step`, or through the writers
    that `bind_rows` gives.

    Args:
        required: Keys of `info` under which a transition's gap shows as None, and not as 0.

    Attributes:
        envs: Those that returned a row, which `stepped` marks too. The other rows are stale.
        moved: Those among them whose row is a transition, which `real` marks too.
        fresh: The others, whose rows hold first observations.
    """

    def __init__(self, num_envs: int, required: tuple[str, ...] = ()) -> None:
        super().__init__(np.arange(num_envs, dtype=np.int64))
        self._required = required
        self.stepped, self.real = np.zeros(num_envs, bool), np.zeros(num_envs, bool)
        self.envs = self.moved = self.fresh = NOBODY

    def put_step(self, step: Step, envs: np.ndarray) -> None:
        """Copy a step whose rows are those of `envs`."""
        rows = {
            "rew": np.asarray(step.rew, np.float64),
            "terminated": np.asarray(step.terminated, bool),
            "truncated": np.asarray(step.truncated, bool),
            "obs_next": step.obs,
            "info": _showing_gaps(step, self._required) if self._required else step.info,
        }
        if step.score is not None:
            rows["score"] = np.asarray(step.score, np.float64)
        if step.game_over is not None:
            rows["game_over"] = step.game_over
        self.put(rows, envs)
        self.mark(envs, step.real)

    def bind_rows(self) -> list[RowWriter]:
        """Start a step of all envs that is laid out like the last. No writers if there was none.

        While all envs have moved, those in `layout.row_writers` can be used without this call.
        """
        layout = self.layout
        if layout.columns and not layout.row_writers:
            layout.row_writers = [_row_writer(layout.columns, n) for n in range(len(self.real))]
        self.mark(self.all_envs, None)
        return layout.row_writers

    def transition(self, env: int, space: spaces.Space | None) -> Transition:
        """What a row writer has taken, as views. `space` is that of the observations."""
        row = _row(self.layout.columns, env, None)
        obs = _row(self.layout.columns["obs_next"], env, space)
        return obs, row["rew"], row["terminated"], row["truncated"], row["info"]

    def mark(self, envs: np.ndarray, real: np.ndarray | None) -> None:
        """Say which envs' rows are new and, as in a `Step`, which of those are transitions."""
        real = None if real is None or 0 not in real.tobytes() else real
        if real is None and envs is self.moved is self.all_envs:
            return
        if envs is not self.all_envs or self.envs is not envs:
            self.stepped.fill(False)
            self.stepped[envs] = True
        self.envs = envs
        if real is None:
            self.real[:], self.moved, self.fresh = self.stepped, envs, NOBODY
        elif envs is self.all_envs:
            self.real[:], self.moved, self.fresh = real, real.nonzero()[0], (~real).nonzero()[0]
        else:
            self.real[:], self.moved, self.fresh = False, envs[real], envs[~real]
            self.real[self.moved] = True


def _showing_gaps(step: Step, keys: tuple[str, ...]) -> dict[str, Columns]:
    info = dict(step.info)
    for key in keys:
        if step.gaps is not None and key in info:
            gaps = step.gaps(key) if step.real is None else step.gaps(key) & step.real
            if gaps.any():
                rows = [None if gap else take(info[key], row) for row, gap in enumerate(gaps)]
                info[key] = object_array(rows)
    return info


def _row(columns: Columns, env: int, space: spaces.Space | None) -> Columns:
    if type(columns) is not dict:
        return columns[env]
    parts = children(space) or {}
    row = {key: _row(column, env, parts.get(key)) for key, column in columns.items()}
    return tuple(row.values()) if isinstance(space, spaces.Tuple) else row


def _row_writer(columns: dict[str, Columns], env: int) -> RowWriter:
    infos, rew, everything = dict(columns["info"]), columns["rew"], slice(None)
    infos.pop("env_id")[env] = env
    obs_row, info_row = _row_of(columns["obs_next"], env), _row_of(infos, env)
    rew_row, rew_at = (rew.data, env) if rew.ndim == 1 else (_row_of(rew, env), everything)
    terminated, truncated = columns["terminated"].data, columns["truncated"].data

    def write(transition: Transition) -> bool:
        try:
            obs_row[everything], rew_row[rew_at], terminated[env], truncated[env], info = transition
            if info or infos:
                info_row[everything] = info
        except _MISFIT:
            return False
        return True

    return write


def _row_of(column: Columns, env: int) -> Any:
    """Assigning to its `[:]` copies a value, or raises if that would not stack to this column."""
    if type(column) is dict:
        return _DictRow(column, env)
    if column.ndim == 2 and column.dtype.char in "?bBhHiIlLfd" and column.dtype.isnative:
        return column[env].data  # It compares the shapes and dtypes itself, in half the time.
    return _Row(column, env)


def _scalar_types(column: Columns) -> set[type]:
    """Those that may be assigned to a row of `column` as they are."""
    if type(column) is dict or column.ndim > 1:
        return set()
    dtype = column.dtype
    return {str, type(None)} if dtype.hasobject else {dtype.type, *_PYTHON_TYPES.get(dtype, ())}


class _Row:
    def __init__(self, column: np.ndarray, env: int) -> None:
        self._column, self._env, self._scalars = column, env, _scalar_types(column)
        self._form = None if column.dtype.hasobject else (column.shape[1:], column.dtype)

    def __setitem__(self, _: slice, value: object) -> None:
        is_alike = type(value) is np.ndarray and (value.shape, value.dtype) == self._form
        if not (is_alike or type(value) in self._scalars):
            raise TypeError
        self._column[self._env] = value


class _DictRow:
    def __init__(self, columns: dict[str, Columns], env: int) -> None:
        self._env = env
        self._parts = [(key, _scalar_types(x), x, _row_of(x, env)) for key, x in columns.items()]
        self._is_positional = list(columns) == [str(position) for position in range(len(columns))]

    def __setitem__(self, everything: slice, values: object) -> None:
        if type(values) is tuple and self._is_positional:
            values = {str(position): value for position, value in enumerate(values)}
        if type(values) is not dict or len(values) != len(self._parts):
            raise TypeError
        for key, scalars, column, row in self._parts:
            if type(value := values[key]) in scalars:
                column[self._env] = value
            else:
                row[everything] = value
