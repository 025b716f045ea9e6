"""Calling a user's hooks as episodes start, step and end, and letting them edit trajectories."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlkit.data.batch.core import Batch, wrap
from rlkit.data.collect.episode_stats import Tally
from rlkit.data.collect.rows import check_length, join_rows, read_columns
from rlkit.errors import NonFiniteError
from rlkit.spaces import Columns, take
from rlkit.spelling import offer

__all__ = ["Episode"]

HOOKS = ("on_episode_start", "on_episode_step", "on_episode_end", "on_trajectory", "on_sample_end")

Write = Callable[[dict[str, Columns], np.ndarray], None]


@dataclass(eq=False)
class Episode:
    """An episode as hooks see it: the same object from its start to its end."""

    id: int
    """Counts a collector's episodes from 0, as the `episode_id` column does."""
    env_id: int
    length: int = 0
    total_reward: Any = 0.0
    """The unclipped return so far."""
    obs: Any = None
    """The latest observation. `info` belongs to it; `act` and `rew` led to it."""
    act: Any = None
    rew: Any = None
    info: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    """Free for the user's own use."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Numbers that come back in `CollectStats.metrics` when the episode has finished."""


class HookCaller:
    """Keeps an `Episode` per env for a user's hooks, and the rows that await `on_trajectory`."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.episodes: dict[int, Episode] = {}
        self.held: dict[int, list[Columns]] = {}
        self.bind(None)

    def bind(self, hooks: Any) -> None:
        found = [getattr(hooks, name, None) for name in HOOKS]
        if hooks is not None:
            _check_hooks(hooks, found)
        self.hooks = hooks
        self.on_start, self.on_step, self.on_end, self.on_trajectory, self.on_sample_end = found
        self.follows_episodes = any(hook is not None for hook in found[:4])
        if not self.follows_episodes:
            self.episodes.clear()
        if self.on_trajectory is None:
            self.held.clear()

    def start(self, envs: np.ndarray, obs: Columns, info: Columns) -> None:
        """Open episodes for `envs`; `obs` and `info` have a row for every env."""
        for env in envs.tolist():
            episode = self._episode(env)
            episode.obs, episode.info = take(obs, env), take(info, env)
            if self.on_start is not None:
                self.on_start(episode)

    def step(self, rows: dict[str, Columns], envs: np.ndarray, score: np.ndarray) -> None:
        """Bring the episodes up to date with one real transition each."""
        if self.on_step is None and self.on_trajectory is None:
            seen = np.flatnonzero(rows["terminated"] | rows["truncated"]).tolist()
        else:
            seen = list(range(len(envs)))
        for row in seen:
            env = int(envs[row])
            episode = self._episode(env)
            episode.length = int(self.tally.lens[env])
            episode.total_reward = _plain(self.tally.returns[env])
            episode.obs, episode.info = take(rows["obs_next"], row), take(rows["info"], row)
            episode.act, episode.rew = take(rows["act"], row), _plain(score[row])
            if self.on_step is not None:
                self.on_step(episode)

    def end(self, envs: np.ndarray, measured: dict[str, list[float]]) -> None:
        """`measured` has the metrics from the envs' infos. A hook's own take their place."""
        for row, env in enumerate(envs.tolist()):
            episode = self._episode(env)
            episode.metrics = {name: each[row] for name, each in measured.items()} | episode.metrics
            if self.on_end is not None:
                self.on_end(episode)
            for name, value in episode.metrics.items():
                if not isinstance(value, int | float | np.number | np.bool_):
                    raise TypeError(
                        f"episode.metrics[{name!r}] is {value!r}, which is not a number. Keep "
                        "other things in episode.data."
                    )
                self.tally.metrics.setdefault(name, []).append(float(value))
            del self.episodes[env]

    def drop(self, envs: np.ndarray) -> None:
        """Forget episodes that were cut off and will never finish."""
        for env in envs.tolist():
            self.episodes.pop(env, None)

    def hold(self, rows: dict[str, Columns], envs: np.ndarray, write: Write) -> None:
        """Keep rows from the buffer until their trajectory is whole."""
        for row, env in enumerate(envs.tolist()):
            self.held.setdefault(env, []).append(take(rows, slice(row, row + 1)))
        self.release(envs[rows["terminated"] | rows["truncated"]], write)

    def release(self, envs: np.ndarray, write: Write, cut: bool = False) -> None:
        """Pass the held rows of `envs` through `on_trajectory`, and write them."""
        for env in envs.tolist():
            if env not in self.held:
                continue
            rows = join_rows(self.held.pop(env))
            if cut:
                rows["truncated"][-1] |= ~rows["terminated"][-1]
            rows = self._edit(self._episode(env), rows)
            ids = np.array([env])
            for row in range(len(rows["rew"])):
                write(take(rows, slice(row, row + 1)), ids)

    def _edit(self, episode: Episode, rows: dict[str, Columns]) -> dict[str, Columns]:
        assert self.on_trajectory is not None
        done = rows["terminated"] | rows["truncated"]
        batch = wrap({**rows, "done": done.copy()})
        result = self.on_trajectory(episode, batch)
        if result is not None and not isinstance(result, Batch | dict):
            raise TypeError(
                f"on_trajectory returned a {type(result).__name__}. Edit the batch in place and "
                "return None, or return a Batch."
            )
        edited = {**rows, **read_columns(batch)}
        if result is not None:
            edited.update(read_columns(result))
        check_length(edited, len(done), "on_trajectory")
        for key in ("terminated", "truncated"):
            edited[key] = edited[key].astype(bool)
        ends = edited["terminated"] | edited["truncated"]
        if (ends != done).any() or (edited.pop("done", done) != done).any():
            raise ValueError(
                f"on_trajectory moved the end of episode {episode.id} in env {episode.env_id}. It "
                "may swap terminated and truncated, but to end episodes early use `horizon` or an "
                "env wrapper."
            )
        edited["rew"] = edited["rew"].astype(np.float64)
        if not np.isfinite(edited["rew"]).all():
            raise NonFiniteError(
                f"on_trajectory gave a reward that is not finite for episode {episode.id} in env "
                f"{episode.env_id}. The trajectory was not stored."
            )
        return edited

    def _episode(self, env: int) -> Episode:
        if env not in self.episodes:
            self.tally.number(np.array([env]))
            so_far = int(self.tally.lens[env]), _plain(self.tally.returns[env])
            self.episodes[env] = Episode(int(self.tally.ids[env]), env, *so_far)
        return self.episodes[env]


def _plain(value: Any) -> Any:
    return value.copy() if value.ndim else float(value)


def _check_hooks(hooks: Any, found: list[Any]) -> None:
    is_value = isinstance(hooks, type | dict | list | tuple | set | str | int | float)
    for name, hook in zip(HOOKS, found, strict=True):
        if hook is not None and not callable(hook):
            raise TypeError(f"hooks.{name} is {hook!r}, which cannot be called. Make it a method.")
    if is_value or (callable(hooks) and not any(found)):
        raise TypeError(
            f"hooks is {hooks!r}. Pass one object that has any of the methods {', '.join(HOOKS)}."
        )
    for name in dir(hooks):
        if name.startswith("on_") and name not in HOOKS:
            for meant in difflib.get_close_matches(name, HOOKS, 1, 0.85):
                if not hasattr(hooks, meant):
                    raise TypeError(f"hooks.{name} would never be called.{offer([meant])}")
