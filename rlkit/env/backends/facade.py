"""The public vector-env interface over envpool and `gymnasium.vector` envs."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from rlkit.env import rows
from rlkit.env.agents import is_pettingzoo
from rlkit.env.backends.dummy import DummyVectorEnv
from rlkit.env.backends.public_adapter import VectorAdapter
from rlkit.env.protocol import ColumnarEnv, Step, as_columnar
from rlkit.env.vector import BaseVectorEnv, Ids, ResetResult, StepResult
from rlkit.seeding import derive_seed
from rlkit.spaces import Columns, object_array, unstack

PoolFn = Callable[[list[int]], Any]


class ForeignVectorEnv(BaseVectorEnv):
    """Another library's vector env, seen as one of ours.

    Stepping a finished env without a reset starts its next episode, in a row that is marked like
    that of a restarted worker. `remake` builds a pool from seeds, which envpool takes only then.
    """

    _own: ClassVar[tuple[str, ...]] = (
        "columnar",
        "_remake",
        "_seeds",
        "_score",
        "_life_lost",
        "_continuing",
    )

    def __init__(self, env: Any, remake: PoolFn | None = None) -> None:
        self.columnar = as_columnar(env)
        self.env_num = self.columnar.num_envs
        self.is_async = self.columnar.is_async
        self.observation_space = [self.columnar.observation_space] * self.env_num
        self.action_space = [copy.deepcopy(space) for space in self.columnar.action_spaces]
        self._remake = remake
        self._seeds: int | list[int] | None = None
        self._score: np.ndarray | None = None  # Unclipped rewards that are not yet reported.
        self._life_lost = np.zeros(self.env_num, bool)
        self._continuing = False

    @property
    def _source(self) -> "ForeignVectorEnv":
        return self

    @property
    def _pool(self) -> Any:
        return getattr(self.columnar, "pool", None)

    @contextlib.contextmanager
    def continuing(self) -> Iterator[None]:
        """Within this, a reset goes on after a done row: an Atari game keeps its other lives."""
        self._continuing = True
        try:
            yield
        finally:
            self._continuing = False

    def add_scores(self, step: Step) -> Step:
        """Give back to a wrapper's step what the five public results have no place for."""
        if self._score is not None:
            step = step._replace(score=self._score[step.ids])
            self._score[step.ids] = 0.0
        if self._life_lost.any() and not self.is_async:
            done = step.terminated | step.truncated
            step = step._replace(game_over=done & ~self._life_lost[step.ids])
        return step

    def _next_life(self, ids: np.ndarray, goes_on: np.ndarray) -> ResetResult:
        step = self.columnar.step(np.zeros(goes_on.sum(), np.int64), ids[goes_on])
        obs = np.empty((len(ids), *step.obs.shape[1:]), step.obs.dtype)
        infos = np.empty(len(ids), object)
        obs[goes_on], infos[goes_on] = self._rows(step.obs, step.info)
        if not goes_on.all():
            obs[~goes_on], infos[~goes_on] = self._rows(*self.columnar.reset(ids[~goes_on]))
        return obs, infos

    def _rows(self, obs: Columns, info: dict[str, Any]) -> ResetResult:
        if isinstance(obs, dict):
            obs = rows.stack_public(unstack(obs, self.single_observation_space))
        return obs, object_array(unstack(info))

    def reset(self, id: Ids = None, **kwargs: Any) -> ResetResult:
        self._check_open()
        ids = np.array(rows.check_ids(id, self.env_num), np.int64)
        if not len(ids):
            return object_array([]), object_array([])
        goes_on = self._life_lost[ids] & (self._continuing and not self.is_async)
        self._life_lost[ids] = False
        if goes_on.any():
            return self._next_life(ids, goes_on)
        if self._score is not None:
            self._score[ids] = 0.0
        return self._rows(*self.reset_columns(ids, kwargs))

    def reset_columns(self, ids: np.ndarray, kwargs: dict[str, Any]) -> tuple[Columns, Any]:
        self._check_open()
        if len(ids) == self.env_num:
            if self._remake and kwargs.get("seed") is not None:
                self.seed(kwargs.pop("seed"))
            if self._seeds is not None:
                kwargs, self._seeds = {"seed": self._seeds, **kwargs}, None
        return self.columnar.reset(ids, **kwargs)

    def step(self, action: Any, id: Ids = None) -> StepResult:
        self._check_open()
        if action is None and not self.is_async:
            raise TypeError("step(None) only waits, which needs an async env. Give actions.")
        ids = np.array([] if action is None else rows.check_ids(id, self.env_num), np.int64)
        if not (self.columnar.can_pause or self.is_async or len(ids) == self.env_num):
            raise ValueError("This gymnasium.vector env can only step all of its envs at once.")
        if type(action) is list and len(action):
            action = rows.stack_public(action)
        step = self.columnar.step(action, ids)
        if step.score is not None:
            self._score = np.zeros(self.env_num) if self._score is None else self._score
            self._score[step.ids] += step.score
        if step.game_over is not None:
            self._life_lost[step.ids] = step.terminated & ~step.game_over
        obs, infos = self._rows(step.obs, step.info)
        truncated = step.truncated
        if step.real is not None:
            truncated = truncated | ~step.real
            for info in infos[~step.real]:
                info[rows.RESTARTED] = True
        return obs, step.rew, step.terminated, truncated, infos

    def seed(self, seed: int | list[int] | None = None) -> list[int | None]:
        self._check_open()
        seeds = rows.spread_seed(seed, range(self.env_num))
        if self._remake is not None:
            self.columnar.close()
            self.columnar = as_columnar(self._remake(pool_seeds(seed, self.env_num)))
        elif self._pool is not None:
            raise ValueError("envpool takes seeds only when a pool is made. Use make_envs.")
        else:
            self._seeds = seeds[0] if isinstance(seed, Real) else seed
        self.seed_spaces(seed)
        return seeds

    def seed_spaces(self, seed: int | list[int] | None) -> None:
        seeds = rows.spread_seed(seed, range(self.env_num))
        for space, each in zip(self.action_space, seeds, strict=True):
            if each is not None:
                space.seed(derive_seed(each, "action space"))

    def get_env_attr(self, key: str, id: Ids = None) -> list[Any]:
        ids = rows.check_ids(id, self.env_num)
        if self._pool is None:
            values = self.columnar.venv.unwrapped.get_attr(key)  # type: ignore[attr-defined]
            return [values[env_id] for env_id in ids]
        config = self._pool.config
        return [config[key] if key in config else getattr(self._pool, key)] * len(ids)

    def set_env_attr(self, key: str, value: Any, id: Ids = None) -> None:
        if self._pool is not None:
            raise TypeError(f"envpool's envs cannot be changed. Pass {key!r} in env_kwargs.")
        values = self.get_env_attr(key)
        for env_id in rows.check_ids(id, self.env_num):
            values[env_id] = value
        self.columnar.venv.unwrapped.set_attr(key, values)  # type: ignore[attr-defined]

    def render(self, **kwargs: Any) -> list[Any]:
        if self._pool is not None and self._pool.render_mode == "rgb_array":
            kwargs = {"env_ids": np.arange(self.env_num), **kwargs}
        frames = self.columnar.render(**kwargs)
        return [None] * self.env_num if frames is None else list(frames)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.columnar.close()

    def _time_limit(self) -> int | None:
        return self.columnar.max_episode_steps

    def _as_columnar(self) -> ColumnarEnv:
        if self._behaves_like(ForeignVectorEnv):
            return _DirectAdapter(self)
        return super()._as_columnar()

    def _set_replay(self, replay: bool | int) -> None:
        super()._set_replay(replay)
        if self._pool is not None and replay is not False:
            raise ValueError(
                f"replay={replay!r} has no effect: envpool's envs cannot be replayed, so a resumed "
                "run restarts their open episodes. Leave replay out."
            )

    def _snapshot_envs(self) -> dict[str, Any]:
        return {"foreign": self.columnar.snapshot()}

    def _restore_envs(self, tree: dict[str, Any]) -> dict[int, str]:
        return self.columnar.restore(tree.get("foreign", {}))


class _DirectAdapter(VectorAdapter):
    """Skips the rows of the public interface, and follows when seeding remakes a pool."""

    def __init__(self, venv: ForeignVectorEnv) -> None:
        super().__init__(venv)
        self.can_pause = venv.columnar.can_pause

    def reset(self, ids: np.ndarray, **kwargs: Any) -> tuple[Columns, dict[str, Any]]:
        return self.venv.reset_columns(ids, kwargs)

    def restart(self, ids: np.ndarray) -> tuple[Columns, dict[str, Any]] | None:
        return self.venv.columnar.restart(ids)

    def step(self, actions: Columns, ids: np.ndarray) -> Step:
        if self.venv.is_closed:
            self.venv._check_open()
        return self.venv.columnar.step(actions, ids)


def pool_seeds(seed: int | list[int] | None, num_envs: int) -> list[int]:
    """Scattered seeds. Given `seed + i`, pools seeded 0 and 1 would share all streams but one."""
    seeds = rows.spread_seed(seed, range(num_envs))
    if not isinstance(seed, Real | None):
        words = [np.random.SeedSequence(each).generate_state(1)[0] for each in seeds]
    else:
        words = list(np.random.SeedSequence(seeds[0]).generate_state(num_envs))
    return [int(word) >> 1 for word in words]  # envpool takes int32.


def as_vector_env(env: Any, replay: bool | int | None = None) -> BaseVectorEnv:
    """`env` itself if it has the public interface, or else a view of it that has.

    `replay` is as for `make_envs`; None leaves a vector env's own setting.
    """
    if replay is not None:
        envs = as_vector_env(env)
        envs._set_replay(replay)
        return envs
    if isinstance(env, BaseVectorEnv):
        return env
    if is_pettingzoo(env):
        return DummyVectorEnv([lambda: env])
    columnar = as_columnar(env)
    inner = getattr(columnar, "venv", None)
    return inner if isinstance(inner, BaseVectorEnv) else ForeignVectorEnv(columnar)
