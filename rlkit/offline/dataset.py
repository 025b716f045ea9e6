"""A dataset: whole, checked episodes in a replay buffer, with their spaces."""

import warnings
from typing import Self

import numpy as np
from gymnasium import Space

from rlkit.data import ReplayBuffer
from rlkit.data.buffers.dataset_columns import buffer_around, columns_of
from rlkit.errors import DatasetError
from rlkit.offline import episodes
from rlkit.offline.checks import ColumnChecks
from rlkit.offline.inference import infer_space
from rlkit.offline.log import REQUIRED, SPACES, ActionOrigin, Log, Options, errors_at
from rlkit.offline.rows import pruned
from rlkit.offline.scaling import NEEDS_SPACE, are_scaled, may_be_scaled
from rlkit.spaces import Columns, leaves_with_paths


class Dataset:
    """Logged episodes, checked against their spaces. For files, call `read_dataset`.

    Args:
        buffer: Its open episodes become truncated. Arrays that need no change are shared.
        observation_space: Inferred from the data if not given, as is `action_space`.
        scaled_actions: True maps a policy's own actions, as a collector stores them, to the
            `action_space`. False says that they are the env's already.

    Raises:
        DatasetError: If the buffer is empty, or a value is not finite or not in its space.
    """

    buffer: ReplayBuffer
    """Full, with the episodes end to end from slot 0, and the true `obs_next` of each step."""
    observation_space: Space
    action_space: Space

    def __init__(
        self,
        buffer: ReplayBuffer,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        *,
        scaled_actions: bool | None = None,
    ) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(
                f"A Dataset is made from a ReplayBuffer, not a {type(buffer).__name__}. "
                "For files, call read_dataset."
            )
        log = Log(Options(observation_space, action_space, scaled_actions=scaled_actions))
        log.open("The buffer")
        if action_space is not None:
            log.file.origin = ActionOrigin.EITHER
        if len(buffer):
            with errors_at("The buffer"):
                log.add(pruned(columns_of(buffer)), exact=True)
        self._assemble(log)

    @classmethod
    def _from_log(cls, log: Log) -> Self:
        dataset = cls.__new__(cls)
        dataset._assemble(log)
        return dataset

    def _assemble(self, log: Log) -> None:
        if not log.rows.count:
            raise DatasetError(f"{log.files[0].name} holds no transitions.")
        columns = log.rows.finish()
        checks = ColumnChecks(log)
        checks.check_values(columns)
        log.fill_masks(columns)
        self._formats = log.formats
        self._inferred = [name for name in SPACES if log.spaces[name] is None]
        self.observation_space = _fit(checks, "observation_space", columns, "obs", "obs_next")
        self.action_space = _fit(checks, "action_space", columns, "act")
        self._has_mapped_actions = log.has_mapped_actions
        self._unmapped: tuple[str, ActionOrigin] | None = None
        """A file whose actions may be a policy's own, and must not pass for the env's."""
        if "action_space" in self._inferred and may_be_scaled(log, columns["act"]):
            name = next(file.name for file in log.files if file.origin is not ActionOrigin.ENV)
            is_one_kind = log.origins() == {ActionOrigin.POLICY}
            self._unmapped = name, ActionOrigin.POLICY if is_one_kind else ActionOrigin.EITHER
            log.note(f"{name}: {NEEDS_SPACE}")
        episodes.assemble(log, columns)
        self._met_time_limit = log.met_time_limit
        self.buffer = buffer_around(columns)
        for note in log.notes:
            warnings.warn(note, stacklevel=4)

    def _fitted(
        self, observation_space: Space, action_space: Space, scaled_actions: bool | None
    ) -> "Dataset":
        """The data in a policy's spaces, with the actions as its env takes them."""
        if self._unmapped is None:
            if scaled_actions is not None:
                raise ValueError(
                    "scaled_actions has no effect on a Dataset, whose actions are the env's. Pass "
                    "it to read_dataset."
                )
            if (self.observation_space, self.action_space) == (observation_space, action_space):
                return self
            return Dataset(self.buffer, observation_space, action_space, scaled_actions=False)
        if scaled_actions is not False and action_space == self.action_space:
            self._require_env_actions()
        log = Log(Options(observation_space, action_space, scaled_actions=scaled_actions))
        log.formats += self._formats
        log.open(self._unmapped[0])
        log.file.origin = self._unmapped[1]
        log.add(self._columns(), exact=True)
        return self._from_log(log)

    def _require_env_actions(self) -> None:
        if self._unmapped is not None:
            raise DatasetError(f"{self._unmapped[0]}: {NEEDS_SPACE}")

    @property
    def lengths(self) -> np.ndarray:
        """The number of steps in each episode."""
        return episodes.spans(self.buffer.done)[1]

    @property
    def returns(self) -> np.ndarray:
        """The sum of each episode's rewards."""
        return np.add.reduceat(self.buffer.rew, episodes.spans(self.buffer.done)[0])

    def __len__(self) -> int:
        return len(self.buffer)

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} transitions, {len(self.lengths):,} episodes)"

    def summary(self) -> str:
        """Spaces, counts and returns, as `rlkit inspect` prints them."""
        ended, count = int(self.buffer.terminated.sum()), len(self.lengths)
        lines = {"format": ", ".join(dict.fromkeys(self._formats))}
        for name in SPACES:
            note = " (inferred)" if name in self._inferred else ""
            lines[name.replace("_", " ")] = " ".join(f"{getattr(self, name)}{note}".split())
        if self._unmapped is not None:
            lines["actions"] = "as logged, and maybe normalised"
        lines["transitions"] = f"{len(self):,}"
        lines["episodes"] = f"{count:,} ({ended:,} terminated, {count - ended:,} truncated)"
        returns = self.returns.reshape(count, -1).T
        for index, values in enumerate(returns):
            lines["return" if len(returns) == 1 else f"return {index}"] = _statistics(values, ".2f")
        lines["length"] = _statistics(self.lengths, ".0f")
        usual = (*REQUIRED, "obs_next")
        paths = [path for path, _ in leaves_with_paths(self._columns()) if path[0] not in usual]
        names = map(".".join, paths)
        lines["other columns"] = ", ".join(n if n.isprintable() else repr(n) for n in names)
        return "\n".join(f"{name:<19}{text}" for name, text in lines.items() if text)

    def _columns(self) -> dict[str, Columns]:
        return pruned(columns_of(self.buffer))


def _fit(checks: ColumnChecks, name: str, columns: dict[str, Columns], *wanted: str) -> Space:
    """The given, stored or inferred space, once the `wanted` columns are known to fit it."""
    space, keys = checks.log.spaces[name], [key for key in wanted if key in columns]
    if space is None:
        for path, values in leaves_with_paths({key: columns[key] for key in keys}):
            checks.require_numbers(path, values, f" If that is meant, pass the {name}.")
        space = infer_space(name, *(columns[key] for key in keys))
    for key in keys:
        values = checks.conform((key,), columns.pop(key), space)
        if key == "act" and are_scaled(checks.log, values):
            values = checks.to_env(values, space)
        columns[key] = checks.check_members((key,), values, space)
    return space


def _statistics(values: np.ndarray, style: str) -> str:
    extremes = f"min {values.min():{style}}, max {values.max():{style}}"
    return f"{values.mean():.2f} +/- {values.std():.2f} ({extremes})"
