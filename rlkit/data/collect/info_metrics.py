"""Episode metrics that envs report in their `info`: success, and sums such as a cost."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlkit.data.collect.stats import CollectStats
from rlkit.run_files import SUCCESS_RATE
from rlkit.spelling import suggestion

SUCCESS_KEYS = ("is_success", "success")

Metrics = dict[str, list[float]]


def check_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """The option `info_metrics`, as distinct keys."""
    given = (names,) if isinstance(names, str) or not isinstance(names, Iterable) else tuple(names)
    if not all(isinstance(name, str) and name for name in given):
        raise TypeError(f"info_metrics is {names!r}. Give keys of the env's info, as in ['cost'].")
    return tuple(dict.fromkeys(given))


def read_success(info: Mapping[str, Any], rows: int) -> np.ndarray | None:
    """1 or 0 for each row of an info, if it says whether the task is done."""
    for key in SUCCESS_KEYS:
        if key in info and (column := numbers_in(info[key], rows)) is not None:
            return (column > 0).astype(np.float64)
    return None


def pad_success(metrics: Metrics, episodes: int) -> None:
    """Some envs speak only of success, so beside one that did, a silent episode has failed."""
    if (values := metrics.get(SUCCESS_RATE)) is not None:
        values += [0.0] * (episodes - len(values))


def joined_metrics(parts: Iterable[CollectStats]) -> Metrics:
    """The metrics of several calls of `collect`, as those of one."""
    metrics: Metrics = {}
    episodes = 0
    for stats in parts:
        for name, values in stats.metrics.items():
            if name == SUCCESS_RATE and name not in metrics:
                metrics[name] = [0.0] * episodes
            metrics.setdefault(name, []).extend(values.tolist())
        episodes += stats.n_collected_episodes
        pad_success(metrics, episodes)
    return metrics


class InfoReader:
    """Reads the keys that `info_metrics` names. A step that lacks one counts as 0."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self._unseen = set(names)
        self._other_keys: set[str] = set()

    def read(self, info: Mapping[str, Any], rows: int) -> dict[str, np.ndarray]:
        found = {}
        for name in self.names:
            if name in info:
                if (column := numbers_in(info[name], rows)) is None:
                    raise TypeError(
                        f"info_metrics sums info[{name!r}] over an episode, but the env gave "
                        f"{info[name]!r:.100}. Report one number under that key."
                    )
                found[name] = column
        if self._unseen:
            self._unseen.difference_update(found)
            self._other_keys.update(map(str, info))
        return found

    def check_seen(self) -> None:
        """At the end of an episode: a misspelt key would otherwise read as a perfect 0."""
        unseen, self._unseen = sorted(self._unseen), set()
        for name in unseen:
            keys = sorted(self._other_keys - {"env_id"})
            warnings.warn(
                f"info_metrics names {name!r}, but a whole episode's infos had only {keys}, so it "
                f"counts as 0.{suggestion(name, keys)} If the name is right, report it at every "
                "step.",
                stacklevel=2,
            )


def numbers_in(value: object, rows: int) -> np.ndarray | None:
    """A column of an info as one number for each row, if it is that."""
    if isinstance(value, dict | list | tuple):
        return None
    column = np.asarray(value)
    return column.reshape(rows) if column.dtype.kind in "biuf" and column.size == rows else None
