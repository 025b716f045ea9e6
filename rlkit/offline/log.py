"""The `Log` that readers fill: rows as the files have them, and where each row came from."""

import bisect
import contextlib
import dataclasses
import enum
from array import array
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
from gymnasium import spaces

from rlkit.checks import check_flag, check_optional_count, check_optional_flag
from rlkit.data.buffers.memory import memory_limit
from rlkit.errors import DatasetError
from rlkit.offline import decoding
from rlkit.offline.rows import Rows, check_depth, form
from rlkit.spaces.columns import Columns, Path, has_leaves, leaves, leaves_with_paths

REQUIRED = ("obs", "act", "rew", "terminated", "truncated")
MASKS = ("mask", "mask_next")
LEARNT_FROM = (*REQUIRED, "obs_next", *MASKS)
SPACES = ("observation_space", "action_space")
_SPACE_OF = {"obs": SPACES[0], "obs_next": SPACES[0], "act": SPACES[1]}

Choice = str | int | Sequence[str | int] | None
"""The CSV or Parquet columns of one field, by name or by position."""
Describe = Callable[[int, int], str]
"""A place in a file, from the number that its reader gave some rows and an offset into them."""
Trait = Literal["obs_next", "truncated", "mask", "episode", "step", "exact"]
"""What a file gives for some rows: a column, or an "exact" end for each episode."""


class ActionOrigin(enum.Enum):
    """Whose actions a file is likely to hold: those that the env took, or a policy's own."""

    ENV = enum.auto()
    EITHER = enum.auto()
    """Its layout is used for a policy's own actions as well as for the env's."""
    POLICY = enum.auto()
    """A collector or RLlib's sampler wrote it, and they store a policy's own."""


@dataclasses.dataclass
class Options:
    """The keywords of `read_dataset`, checked."""

    observation_space: spaces.Space | None = None
    action_space: spaces.Space | None = None
    time_limit: int | None = None
    scaled_actions: bool | None = None
    clip_actions: bool = False
    newest_first: bool | None = None
    columns: Mapping[str, Choice] | None = None
    decimal: str | None = None
    encoding: str | None = None
    policy_id: str | None = None
    max_bytes: int | None = None
    env_time_limit: int | None = None
    """No keyword: that of a run's env, which counts if the longest episodes end just there."""

    def __post_init__(self) -> None:
        for name in SPACES:
            if not isinstance(space := getattr(self, name), spaces.Space | None):
                wanted = "the Gymnasium space of one env"
                raise TypeError(f"{name} must be {wanted}, not {space!r:.200}.")
        self.time_limit = check_optional_count("time_limit", self.time_limit)
        self.max_bytes = check_optional_count("max_bytes", self.max_bytes)
        check_optional_flag("scaled_actions", self.scaled_actions)
        check_optional_flag("newest_first", self.newest_first)
        check_flag("clip_actions", self.clip_actions)
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", not {self.decimal!r}.')
        if not isinstance(self.policy_id, str | None):
            raise TypeError(f"policy_id must be a string, not {self.policy_id!r}.")


@dataclasses.dataclass
class File:
    name: str
    describe: Describe
    names: dict[str, Any]
    """What the file calls each column: one name, or one for each component."""
    start: int
    origin: ActionOrigin = ActionOrigin.ENV


class Log:
    """The rows of all files so far. A reader calls `open` for each file, and then `add`."""

    def __init__(self, options: Options) -> None:
        self.options, self.encoding = options, decoding.check_encoding(options.encoding)
        self.spaces: dict[str, Any] = {name: getattr(options, name) for name in SPACES}
        self.notes: dict[str, None] = {}
        """Warnings for the user, given once all has been read."""
        self.formats: list[str] = []
        self.has_mapped_actions = False
        """Whether actions were taken as a policy's own without the user saying so."""
        self.met_time_limit: int | None = None
        """The `env_time_limit`, if episodes were truncated by it."""
        self.policies: dict[str, None] = {}
        """The ids in RLlib's multi-agent batches."""
        self.components: dict[str, list[str]] = {}
        """For tables, the order of each field's named components, such as the x of `obs_x`."""
        self.max_bytes = options.max_bytes or (memory_limit() or 2**40) // 2
        self.files: list[File] = []
        self.rows, self.marks = Rows(), Rows()
        """The columns, and beside them the "episode" and "step" numbers of each row."""
        self.episode_ids: dict[int, object] = {}
        """What the files call each episode; None where they give no id."""
        self._episodes: dict[Hashable, int] = {}
        self._bytes = 0
        # For each call of `add`: its first row, its `number`, and whether it had each trait.
        self._starts = array("q")
        self._numbers: list[int | np.ndarray] = []
        self._traits = {trait: array("B") for trait in get_args(Trait)}
        self._stored_by: dict[str, str] = {}

    def open(self, name: str, describe: Describe = lambda _, row: f"transition {row}") -> None:
        """Begin a file, which is `file` from then on."""
        self.file = File(name, describe, {}, self.rows.count)
        self.files.append(self.file)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def spans(self) -> list[tuple[File, slice]]:
        """The files that have rows, each with its rows."""
        stops = [*(file.start for file in self.files[1:]), self.rows.count]
        pairs = zip(self.files, stops, strict=True)
        return [(file, slice(file.start, stop)) for file, stop in pairs if stop > file.start]

    def origins(self) -> set[ActionOrigin]:
        return {file.origin for file, _ in self.spans()}

    def space_of(self, key: str) -> Any:
        """The space of a column, as far as it is known yet."""
        return self.spaces.get(_SPACE_OF.get(key, ""))

    def store_spaces(self, stored: Mapping[str, Any]) -> None:
        """Take the spaces that the present file declares, unless the caller gave them."""
        for name in SPACES:
            space = stored.get(name)
            if space is None or getattr(self.options, name) is not None:
                continue
            if not isinstance(space, spaces.Space):
                raise DatasetError(f"its {name} is not a space.")
            if self.spaces[name] is None:
                self.spaces[name], self._stored_by[name] = space, self.file.name
            elif self.spaces[name] != space:
                raise DatasetError(
                    f"its {name} is {space}, but that of {self._stored_by[name]} is "
                    f"{self.spaces[name]}. If they belong together, pass {name}=."
                )

    def reserve(self, size: int) -> None:
        """Refuse `size` further bytes, before they are taken, if they are past the limit."""
        if self._bytes + size > self.max_bytes:
            raise DatasetError(
                f"the data takes at least {self._bytes + size:,} bytes, and the limit is "
                f"{self.max_bytes:,}. Read fewer files, or raise max_bytes."
            )

    def episode(self, scope: Hashable, id_: Hashable = None) -> int:
        """A number for an episode. Rows with one number belong together, even across files."""
        number = self._episodes.setdefault((scope, id_), len(self._episodes))
        self.episode_ids[number] = id_[-1] if type(id_) is tuple else None
        return number

    def add(
        self,
        columns: dict[str, Columns],
        number: int | np.ndarray = 0,
        *,
        episodes: int | list[int] | None = None,
        steps: np.ndarray | None = None,
        exact: bool = False,
    ) -> None:
        """Append rows, which have the `REQUIRED` columns but for `truncated`.

        `number` is the line or episode of them all, or the line of each.
        """
        count, size = self._measure(columns)
        if not count:
            return
        self.reserve(size)
        self._bytes += size
        found = {key: key in columns for key in ("obs_next", "truncated", "mask")}
        found |= {"episode": episodes is not None, "step": steps is not None, "exact": exact}
        marks = {"episode": np.empty(count, np.int32)}
        marks["episode"][:] = self.episode(len(self.files)) if episodes is None else episodes
        if steps is not None:
            marks["step"] = steps
        if "truncated" not in columns:
            columns["truncated"] = np.zeros(count, bool)
        start = self.rows.count
        self.rows.append(columns, count)
        self.marks.append(marks, count)
        self._starts.append(start)
        self._numbers.append(number)
        for trait, has in found.items():
            self._traits[trait].append(has)

    def _measure(self, columns: dict[str, Columns]) -> tuple[int, int]:
        check_depth(columns)
        for key in REQUIRED[:-1]:
            if not has_leaves(columns.get(key, {})):
                raise DatasetError(f"{self.field((key,))} is missing.")
        for key in REQUIRED[2:]:
            if type(columns.get(key)) is dict:
                raise DatasetError(f"{self.field((key,))} has keys, but must be numbers.")
        count, size = np.shape(columns["rew"])[:1], 0
        for path, values in leaves_with_paths(columns):
            if not all(type(key) is str for key in path):
                raise DatasetError(f"the name {path!r:.80} is not text.")
            if type(values) is not np.ndarray or not values.ndim:
                raise DatasetError(f"{self.field(path)} must hold one value for each step.")
            if count and values.shape[:1] != count:
                raise DatasetError(
                    f"{self.field(path)} has {len(values):,} rows, but {self.field(('rew',))} "
                    f"has {count[0]:,}. Every column needs one row for each step."
                )
            size += values.nbytes
        obs, after = columns["obs"], columns.get("obs_next", columns["obs"])
        if form(after) != form(obs) and not any(a.dtype.hasobject for a in leaves(obs)):
            raise DatasetError(
                f"{self.field(('obs_next',))} has the shape {form(after)}, but "
                f"{self.field(('obs',))} has {form(obs)}."
            )
        return count[0], size

    def has(self, trait: Trait) -> np.ndarray:
        """Whether each row has the trait."""
        counts = np.diff(self._starts, append=self.rows.count)
        return np.repeat(np.array(self._traits[trait], bool), counts)

    def fill_masks(self, columns: dict[str, Columns]) -> None:
        """Rows that came without masks allow every action."""
        for key in MASKS:
            if type(columns.get(key)) is np.ndarray and not self.has("mask").all():
                columns[key] = columns[key].copy()
                columns[key][~self.has("mask")] = True

    def field(self, path: Path, row: int | None = None, component: int = 0) -> str:
        """A column as the file of that row, by default the present file, names it."""
        names = (self.file if row is None else self._file_of(row)).names
        top = names.get(path[0], path[0])
        usual = ".".join((top if type(top) is str else path[0], *path[1:]))
        name = names.get(".".join(path), usual)
        return repr(name if isinstance(name, str) else name[min(component, len(name) - 1)])

    def place(self, row: int) -> str:
        part = bisect.bisect_right(self._starts, row) - 1
        file, number, offset = self._file_of(row), self._numbers[part], row - self._starts[part]
        number, offset = (number[offset], 0) if isinstance(number, np.ndarray) else (number, offset)
        return f"{file.name}, {file.describe(int(number), offset)}"

    def _file_of(self, row: int) -> File:
        return self.files[bisect.bisect_right(self.files, row, key=lambda file: file.start) - 1]


def error_at(place: str, error: DatasetError | str) -> DatasetError:
    """The error with a place before its message. Places nest, from the file inwards."""
    joint = ", " if getattr(error, "has_place", False) else ": "
    result = DatasetError(f"{place}{joint}{error}")
    vars(result)["has_place"] = True
    return result


@contextlib.contextmanager
def errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except DatasetError as error:
        raise error_at(place, error) from error.__cause__


@contextlib.contextmanager
def reported_as(fault: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn the `kinds` of error that bad data causes into a DatasetError, with their text."""
    try:
        yield
    except DatasetError:
        raise
    except kinds as error:
        raise DatasetError(f"{fault} ({type(error).__name__}: {error!s:.200}).") from error
