"""Calling a user's hooks as episodes start, step and end, and letting them edit trajectories."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlkit.data.batch.core import Batch, wrap
from rlkit.data.collect.episode_stats import EpisodeStats
from rlkit.data.collect.rows import check_length, read_columns
from rlkit.errors import NonFiniteError
from rlkit.spaces import Columns, join_rows, take
from rlkit.spelling import offer

HOOKS = ("on_episode_start", "on_episode_step", "on_episode_end", "on_trajectory", "on_sample_end")

Write = Callable[[dict[str, Columns], np.ndarray], None]
# The latest observation, action, reward and info are replaced before any hook sees them again.
_SAVED = ("id", "env_id", "length", "total_reward", "data", "metrics")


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


class Hooks:
    """The methods of a user's object, each None where it has none.

    Raises:
        TypeError: If `hooks` is no such object, or has a hook whose name is misspelt.
    """

    def __init__(self, hooks: object) -> None:
        found: list[Callable[..., Any] | None] = [getattr(hooks, name, None) for name in HOOKS]
        if hooks is not None:
            _check_hooks(hooks, found)
        self.hooks = hooks
        self.on_start, self.on_step, self.on_end, self.on_trajectory, self.on_sample_end = found
        self.follows_episodes = any(hook is not None for hook in found[:4])

    def edit(self, episode: Episode, rows: dict[str, Columns]) -> dict[str, Columns]:
        """The rows of a trajectory, as `on_trajectory` leaves them."""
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


class FollowedEpisodes:
    """Keeps an `Episode` per env for a user's hooks, and the rows that await `on_trajectory`."""

    def __init__(self, stats: EpisodeStats) -> None:
        self._stats = stats
        self._episodes: dict[int, Episode] = {}
        self.held: dict[int, list[Columns]] = {}
        self.hooks = Hooks(None)

    def use(self, hooks: Hooks) -> None:
        self.hooks = hooks
        if not hooks.follows_episodes:
            self._episodes.clear()
        if hooks.on_trajectory is None:
            self.held.clear()

    def start(self, envs: np.ndarray, obs: Columns, info: dict[str, Columns]) -> None:
        """Open episodes for `envs`. Here and in `step`, columns have a row for every env."""
        for env in envs.tolist():
            episode = self._episode(env)
            episode.obs, episode.info = _copy_row((obs, info), env)
            if self.hooks.on_start is not None:
                self.hooks.on_start(episode)

    def step(self, envs: np.ndarray, columns: dict[str, Columns], score: np.ndarray) -> None:
        """Bring the episodes of `envs` up to date with one transition each."""
        on_step, latest = self.hooks.on_step, (columns["obs_next"], columns["info"], columns["act"])
        if on_step is None and self.hooks.on_trajectory is None:
            envs = envs[(columns["terminated"] | columns["truncated"])[envs]]
        for env in envs.tolist():
            episode = self._episode(env)
            episode.length = int(self._stats.lens[env])
            episode.total_reward = _plain(self._stats.returns[env])
            episode.obs, episode.info, episode.act = _copy_row(latest, env)
            episode.rew = _plain(score[env])
            if on_step is not None:
                on_step(episode)

    def end(self, envs: np.ndarray, measured: list[dict[str, float]]) -> list[dict[str, float]]:
        """Each episode's metrics: any that were `measured` from its infos, and the hooks' own."""
        metrics = []
        for row, env in enumerate(envs.tolist()):
            episode = self._episode(env)
            episode.metrics = (measured[row] if measured else {}) | episode.metrics
            if self.hooks.on_end is not None:
                self.hooks.on_end(episode)
            metrics.append(self._episodes.pop(env).metrics)
        return metrics

    def drop(self, envs: np.ndarray) -> None:
        """Forget episodes that were cut off and will never finish."""
        for env in envs.tolist():
            self._episodes.pop(env, None)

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
            rows = self.hooks.edit(self._episode(env), rows)
            ids = np.array([env])
            for row in range(len(rows["rew"])):
                write(take(rows, slice(row, row + 1)), ids)

    def saved(self) -> dict[str, Any]:
        """Its part of a collector's saved state."""
        each = self._episodes.items()
        episodes = {env: {name: getattr(episode, name) for name in _SAVED} for env, episode in each}
        return {"episodes": episodes, "held": self.held}

    def load(self, tree: dict[str, Any]) -> None:
        self._episodes = {env: Episode(**fields) for env, fields in tree["episodes"].items()}
        self.held = dict(tree["held"])
        self.use(self.hooks)

    def _episode(self, env: int) -> Episode:
        if env not in self._episodes:
            stats = self._stats
            stats.number(np.array([env]))
            so_far = int(stats.lens[env]), _plain(stats.returns[env])
            self._episodes[env] = Episode(int(stats.ids[env]), env, *so_far)
        return self._episodes[env]


def _copy_row(columns: tuple[Columns, ...], env: int) -> tuple[Columns, ...]:
    return take(take(columns, np.array([env])), 0)


def _plain(value: np.ndarray) -> np.ndarray | float:
    return value.copy() if value.ndim else float(value)


def _check_hooks(hooks: object, found: Sequence[object]) -> None:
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
