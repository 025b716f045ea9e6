"""The return, length and id of each env's open episode, and a log of the finished ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlkit.data.buffers.native_table import NativeTable
from rlkit.data.collect.info_metrics import (
    SUCCESS_KEYS,
    InfoReader,
    Metrics,
    pad_success,
    read_success,
)
from rlkit.data.collect.stats import CollectStats
from rlkit.errors import CheckpointError
from rlkit.run_files import SUCCESS_RATE
from rlkit.spaces import Columns

_FINISHED = 1024


class EpisodeLog:
    """The steps and the finished episodes since the last report."""

    episodes: int
    _taken: int

    def __init__(self) -> None:
        self.steps = 0
        self._clear()

    def add(
        self, returns: np.ndarray, lens: np.ndarray, metrics: Sequence[Mapping[str, object]] = ()
    ) -> None:
        """Enter finished episodes. `metrics` is empty, or has numbers by name for each."""
        for earlier, measured in enumerate(metrics, self.episodes):
            for name, value in measured.items():
                if not isinstance(value, int | float | np.number | np.bool_):
                    raise TypeError(
                        f"episode.metrics[{name!r}] is {value!r}, which is not a number. Keep "
                        "other things in episode.data."
                    )
                values = self._metrics.setdefault(name, [])
                pad_success(self._metrics, earlier)
                values.append(float(value))
        self.episodes += len(lens)
        self._returns.append(returns)
        self._lens.append(lens)

    def take_new(self) -> Metrics:
        """The metrics of the episodes that have been entered since this was last asked."""
        taken, self._taken = self._taken, self.episodes
        if taken == self.episodes:
            return {}
        return {name: values[taken:] for name, values in self._metrics.items()}

    def report(self, seconds: float) -> CollectStats:
        """Hand over all that has been entered, and start afresh."""
        steps, self.steps = self.steps, 0
        if not (self.episodes or self._metrics):
            return CollectStats(steps, 0, seconds)
        pad_success(self._metrics, self.episodes)
        entered = steps, self.episodes, seconds, self._returns, self._lens, self._metrics
        self._clear()
        return CollectStats(*entered)

    def _clear(self) -> None:
        self.episodes = self._taken = 0
        self._returns: list[np.ndarray] = []
        self._lens: list[np.ndarray] = []
        self._metrics: Metrics = {}


class EpisodeStats:
    """Counts reported episodes: whole games with unclipped scores, where an env has lives.

    Native tables add to `returns` and `lens`, so whoever replaces those must drop the tables.
    """

    def __init__(self, num_envs: int, info_metrics: tuple[str, ...] = ()) -> None:
        self.log = EpisodeLog()
        self.infos = InfoReader(info_metrics)
        self.info_sums = {name: np.zeros(num_envs) for name in info_metrics}
        self.returns: np.ndarray = np.zeros(num_envs)
        self.lens = np.zeros(num_envs, np.int64)
        self.ids = np.full(num_envs, -1, np.int64)
        """-1 until `number` is called, so that an episode that is never played uses up no id."""
        self.next_id = 0

    def reshape_for(self, score: np.ndarray) -> bool:
        """Let `returns` sum rows like these. Says whether that took a new array."""
        if score.shape == self.returns.shape:
            return False
        if self.lens.any() or self.log.episodes:
            raise ValueError(
                f"The envs' rewards changed shape from {self.returns.shape[1:]} to "
                f"{score.shape[1:]}. Return the same number of rewards at every step."
            )
        self.returns = np.zeros(score.shape)
        return True

    def add_infos(self, info: dict[str, Any], real: np.ndarray) -> None:
        """Sum a step's infos, with a row for each env, in the rows that are real."""
        for name, column in self.infos.read(info, len(real)).items():
            np.add(self.info_sums[name], column, out=self.info_sums[name], where=real)

    def measure(self, envs: np.ndarray, success: np.ndarray | None) -> list[dict[str, float]]:
        """What the infos say of each episode that `envs` are about to finish, if anything."""
        if success is None and not self.info_sums:
            return []
        sums = {name: column[envs] for name, column in self.info_sums.items()}
        return self.by_episode(sums, None if success is None else success[envs])

    def by_episode(
        self, sums: dict[str, np.ndarray], success: np.ndarray | None
    ) -> list[dict[str, float]]:
        """The metrics of finished episodes, from columns with a row for each."""
        self.infos.check_seen()
        columns = sums if success is None else {**sums, SUCCESS_RATE: success}
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def finish(self, envs: np.ndarray, metrics: Sequence[Mapping[str, object]]) -> None:
        self.log.add(self.returns.take(envs, 0), self.lens.take(envs), metrics)
        self.drop(envs)

    def drop(self, envs: np.ndarray) -> None:
        self.returns[envs] = self.lens[envs] = 0
        for sums in self.info_sums.values():
            sums[envs] = 0
        if self.next_id:
            self.ids[envs] = -1

    def number(self, envs: np.ndarray) -> np.ndarray:
        """Give an id to the episodes of `envs` that have none, and return those envs."""
        if len(envs := envs[self.ids[envs] < 0]):
            self.ids[envs] = np.arange(self.next_id, self.next_id + len(envs))
            self.next_id += len(envs)
        return envs

    def saved(self) -> dict[str, Any]:
        """Its part of a collector's saved state."""
        counts = {name: getattr(self, name) for name in ("returns", "lens", "ids", "next_id")}
        return {"tally": counts} | ({"info_sums": self.info_sums} if self.info_sums else {})

    def load(self, tree: dict[str, Any]) -> None:
        counts = tree["tally"]
        for name, dtype in (("returns", np.float64), ("lens", np.int64), ("ids", np.int64)):
            array = counts[name]
            fits = type(array) is np.ndarray and array.dtype == dtype
            if not fits or array.shape[: 1 if name == "returns" else None] != self.lens.shape:
                raise CheckpointError(
                    f"The collector is damaged: its {name} do not match its envs."
                )
        self.returns, self.lens, self.ids = (counts[k].copy() for k in ("returns", "lens", "ids"))
        self.next_id = counts["next_id"]
        for name, sums in self.info_sums.items():
            sums[:] = tree.get("info_sums", {}).get(name, 0)  # A new key counts from here on.


class FinishedEpisodes:
    """The episodes that native code has finished, until they are entered in the log.

    Args:
        info: The arrays in which each step's info arrives.

    Attributes:
        count: A cell with their number. Above `most`, another step's may not fit.
    """

    def __init__(self, stats: EpisodeStats, info: dict[str, Columns]) -> None:
        self._stats, self._envs = stats, np.arange(len(stats.lens))
        self.count, self.most = np.zeros((), np.int64), max(_FINISHED, len(self._envs))
        success = {key: info[key] for key in SUCCESS_KEYS if type(info.get(key)) is np.ndarray}
        self._sources = {"returns": stats.returns, "lens": stats.lens, **success}
        self._sources |= {f"sum of {name}": sums for name, sums in stats.info_sums.items()}
        self._kept = {
            key: np.zeros((self.most + len(source), *source.shape[1:]), source.dtype)
            for key, source in self._sources.items()
        }

    def table(self, done: np.ndarray) -> NativeTable:
        """Lines that do what `EpisodeStats.finish` does for the envs that are `done`."""
        table, stats, envs = NativeTable(), self._stats, self._envs
        table.number(done, rows := np.zeros_like(envs), self.count)
        for key, source in self._sources.items():
            table.copy(done, self._kept[key], rows, source)
        for counted in (stats.returns, stats.lens, *stats.info_sums.values()):
            table.copy(done, counted, envs, None)
        table.copy(done, stats.ids, envs, np.full_like(stats.ids, -1))
        return table

    def enter(self) -> None:
        count, self.count[()] = self.count.item(), 0
        kept = {key: column[:count].copy() for key, column in self._kept.items()}
        sums = {name: kept[f"sum of {name}"] for name in self._stats.info_sums}
        metrics = self._stats.by_episode(sums, read_success(kept, count))
        self._stats.log.add(kept["returns"], kept["lens"], metrics)
