"""The public vector-env interface over envpool and `gymnasium.vector` envs."""

import copy
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from rlkit.env import rows
from rlkit.env.backends.envpool_adapter import PoolAdapter, adapt_pool
from rlkit.env.backends.gymnasium_adapter import GymnasiumAdapter
from rlkit.env.backends.public_adapter import PublicAdapter, VectorAdapter
from rlkit.env.foreign import Pool
from rlkit.env.protocol import ColumnarEnv, Step
from rlkit.env.step_buffer import StepBuffer
from rlkit.env.vector import Actions, BaseVectorEnv, Ids, ResetResult, Seeds, StepResult
from rlkit.spaces import Columns, object_array


class ForeignVectorEnv(BaseVectorEnv):
    """Another library's vector env, seen as one of ours.

    Stepping a finished env without a reset starts its next episode, in a row that is marked like
    that of a restarted worker.
    """

    def __init__(self, columnar: ColumnarEnv) -> None:
        self.columnar = columnar
        self.env_num, self.is_async = columnar.num_envs, columnar.is_async
        self.observation_space = [columnar.observation_space] * self.env_num
        self.action_space = [copy.deepcopy(space) for space in columnar.action_spaces]
        self._seeds: Seeds = None  # For the next reset of all envs.
        self._score: np.ndarray | None = None  # Unclipped rewards that are not yet reported.
        self._life_lost = np.zeros(self.env_num, bool)
        self.keeps_lives = False
        """Whether a reset goes on after a done row, so that an Atari game keeps its other lives."""

    @property
    def _source(self) -> "ForeignVectorEnv":
        return self

    def add_scores(self, step: Step) -> Step:
        """Adds the unclipped rewards and game ends, which a wrapper's five results cannot carry."""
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
        return rows.public_rows(obs, info, self.single_observation_space)

    def reset(self, id: Ids = None, **kwargs: object) -> ResetResult:
        self._check_open()
        ids = np.array(rows.check_ids(id, self.env_num), np.int64)
        if not len(ids):
            return object_array([]), object_array([])
        goes_on = self._life_lost[ids] & (self.keeps_lives and not self.is_async)
        self._life_lost[ids] = False
        if goes_on.any():
            return self._next_life(ids, goes_on)
        if self._score is not None:
            self._score[ids] = 0.0
        return self._rows(*self.reset_columns(ids, kwargs))

    def reset_columns(self, ids: np.ndarray, kwargs: dict[str, Any]) -> tuple[Columns, Any]:
        self._check_open()
        if len(ids) == self.env_num and self._seeds is not None:
            kwargs, self._seeds = {"seed": self._seeds, **kwargs}, None
        return self.columnar.reset(ids, **kwargs)

    def step(self, action: Actions, id: Ids = None) -> StepResult:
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

    def seed(self, seed: Seeds = None) -> list[int | None]:
        self._check_open()
        seeds = self._seed_spaces(seed)
        self._seeds = seeds[0] if isinstance(seed, Real) else seed
        return seeds

    def _attributes(self) -> GymnasiumAdapter | PublicAdapter:
        if not isinstance(self.columnar, GymnasiumAdapter | PublicAdapter):
            raise TypeError(f"The envs of a {type(self.columnar).__name__} have no attributes.")
        return self.columnar

    def get_env_attr(self, key: str, id: Ids = None) -> list[Any]:
        values = self._attributes().get_attr(key)
        return [values[env_id] for env_id in rows.check_ids(id, self.env_num)]

    def set_env_attr(self, key: str, value: object, id: Ids = None) -> None:
        self._attributes().set_attr(key, value, rows.check_ids(id, self.env_num))

    def render(self, **kwargs: object) -> list[Any]:
        frames = self.columnar.render(**kwargs)
        return [None] * self.env_num if frames is None else list(frames)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.columnar.close()

    def _time_limit(self) -> int | None:
        return self.columnar.max_episode_steps

    def _as_columnar(self) -> ColumnarEnv:
        return (_DirectAdapter if self._behaves_like(ForeignVectorEnv) else PublicAdapter)(self)

    def _snapshot_envs(self) -> dict[str, Any]:
        return {"foreign": self.columnar.snapshot()}

    def _restore_envs(self, tree: dict[str, Any]) -> dict[int, str]:
        return self.columnar.restore(tree.get("foreign", {}))


class PoolVectorEnv(ForeignVectorEnv):
    """An envpool pool. `remake` builds one from seeds, which envpool takes only then."""

    columnar: PoolAdapter

    def __init__(self, pool: Pool, remake: Callable[[list[int]], Pool] | None = None) -> None:
        super().__init__(adapt_pool(pool))
        self._remake = remake

    def reset_columns(self, ids: np.ndarray, kwargs: dict[str, Any]) -> tuple[Columns, Any]:
        if self._remake and len(ids) == self.env_num and kwargs.get("seed") is not None:
            self.seed(kwargs.pop("seed"))
        return super().reset_columns(ids, kwargs)

    def seed(self, seed: Seeds = None) -> list[int | None]:
        self._check_open()
        seeds = pool_seeds(seed, self.env_num)
        if self._remake is None:
            raise ValueError("envpool takes seeds only when a pool is made. Use make_envs.")
        self.columnar.close()
        self.columnar = adapt_pool(self._remake(seeds))
        return self._seed_spaces(seed)

    def get_env_attr(self, key: str, id: Ids = None) -> list[Any]:
        pool, count = self.columnar.pool, len(rows.check_ids(id, self.env_num))
        return [pool.config[key] if key in pool.config else getattr(pool, key)] * count

    def set_env_attr(self, key: str, value: object, id: Ids = None) -> None:
        raise TypeError(f"envpool's envs cannot be changed. Pass {key!r} in env_kwargs.")

    def render(self, **kwargs: object) -> list[Any]:
        if self.columnar.pool.render_mode == "rgb_array":
            kwargs = {"env_ids": np.arange(self.env_num), **kwargs}
        return super().render(**kwargs)

    def _set_replay(self, replay: bool | int) -> None:
        if replay is not False:
            raise ValueError(
                f"replay={replay!r} has no effect: envpool's envs cannot be replayed, so a resumed "
                "run restarts their open episodes. Leave replay out."
            )


class _DirectAdapter(VectorAdapter):
    """Skips the rows of the public interface, and follows when seeding remakes a pool."""

    venv: ForeignVectorEnv

    def __init__(self, venv: ForeignVectorEnv) -> None:
        super().__init__(venv)
        self.can_pause = venv.columnar.can_pause

    def reset(self, ids: np.ndarray, **kwargs: object) -> tuple[Columns, dict[str, Any]]:
        return self.venv.reset_columns(ids, kwargs)

    def restart(self, ids: np.ndarray) -> tuple[Columns, dict[str, Any]] | None:
        return self.venv.columnar.restart(ids)

    def step(self, actions: Columns, ids: np.ndarray) -> Step:
        if self.venv.is_closed:
            self.venv._check_open()
        return self.venv.columnar.step(actions, ids)

    def step_into(self, actions: Columns, steps: StepBuffer) -> None:
        if self.venv.is_closed:
            self.venv._check_open()
        self.venv.columnar.step_into(actions, steps)


def pool_seeds(seed: Seeds, num_envs: int) -> list[int]:
    """Scattered seeds. Given `seed + i`, pools seeded 0 and 1 would share all streams but one."""
    seeds = rows.spread_seed(seed, range(num_envs))
    if not isinstance(seed, Real | None):
        words = [np.random.SeedSequence(each).generate_state(1)[0] for each in seeds]
    else:
        words = list(np.random.SeedSequence(seeds[0]).generate_state(num_envs))
    return [int(word) >> 1 for word in words]  # envpool takes int32.
