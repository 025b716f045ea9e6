"""The columnar protocol over the public `reset` and `step`, for classes that users wrote."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.env import masks
from rlkit.env.layers import override
from rlkit.env.numeric import reader_for
from rlkit.env.protocol import ColumnarEnv, Step
from rlkit.env.rows import LIFE_LOST, RESTARTED, SCORE, detach, gaps_in, split_actions, stack_infos
from rlkit.spaces import Columns, object_array, stack


class VectorAdapter(ColumnarEnv):
    """What all adapters of a vector env with rlkit's public interface share."""

    def __init__(self, venv: Any) -> None:
        self.venv = venv
        self.num_envs = venv.env_num
        self.is_async = getattr(venv, "is_async", False)
        self.observation_space = self._space("observation_space")
        self.action_space = self._space("action_space")
        # Asked of the class, since a foreign wrapper may forward the lookup past its own state.
        self._is_ours = hasattr(type(venv), "_snapshot")

    def _space(self, name: str) -> Any:
        each = getattr(self.venv, name, None)
        first = each[0] if isinstance(each, list) else each
        return getattr(self.venv, f"single_{name}", first)

    @property
    def action_spaces(self) -> list[Any]:
        each = getattr(self.venv, "action_space", None)
        if isinstance(each, list) and each[0] == self.action_space:
            return each
        return super().action_spaces

    @property
    def max_episode_steps(self) -> int | None:
        return self.venv._time_limit() if hasattr(self.venv, "_time_limit") else None

    def render(self, **kwargs: object) -> Any:
        return self.venv.render(**kwargs)

    def snapshot(self) -> dict[str, Any]:
        return self.venv._snapshot() if self._is_ours else {}

    def restore(self, tree: dict[str, Any]) -> dict[int, str]:
        if self._is_ours:
            return self.venv._restore(tree)
        reason = f"{type(self.venv).__name__} is not a subclass of BaseVectorEnv"
        return dict.fromkeys(range(self.num_envs), reason)

    def close(self) -> None:
        self.venv.close()


class PublicAdapter(VectorAdapter):
    """Calls the public methods, so that whatever overrides them takes effect."""

    def __init__(self, venv: object) -> None:
        super().__init__(venv)
        # Envs that reset themselves sit at the bottom of the wrappers, in a ForeignVectorEnv.
        self._source: Any = getattr(venv, "_source", None)
        self.can_pause = self._source is None or self._source.columnar.can_pause
        self._read_obs = reader_for(self.observation_space)
        chain = [venv]
        while (inner := vars(chain[-1]).get("venv")) is not None:
            chain.append(inner)
        self._mask_method = masks.find_method(chain)

    def get_attr(self, key: str) -> list[Any]:
        return self.venv.get_env_attr(key)

    def set_attr(self, key: str, value: object, ids: list[int]) -> None:
        self.venv.set_env_attr(key, value, ids)

    def _columns(
        self, obs: Any, infos: Iterable[dict[str, Any]], ids: np.ndarray
    ) -> tuple[Columns, dict[str, Any]]:
        is_bare = getattr(obs, "ndim", 0) == 1 and getattr(self.observation_space, "shape", None)
        if isinstance(obs, np.ndarray) and obs.dtype != object and not is_bare:
            tupled = isinstance(self.observation_space, spaces.Tuple)
            obs = stack(list(map(tuple, obs)), self.observation_space) if tupled else obs.copy()
        elif isinstance(obs, dict):
            obs = detach(obs)
        else:
            obs = stack([*map(self._read_obs, obs)], self.observation_space)
        infos = [detach(info) for info in infos]
        if self._mask_method is not None:
            of_all = masks.read(self._mask_method)
            infos = [{**info, masks.KEY: of_all[i]} for i, info in zip(ids, infos, strict=True)]
        return obs, {**stack_infos(infos), "env_id": ids}

    def reset(self, ids: np.ndarray, **kwargs: object) -> tuple[Columns, dict[str, Any]]:
        obs, infos = self.venv.reset(ids, **kwargs)
        return self._columns(obs, infos, np.array(ids, np.int64))

    def restart(self, ids: np.ndarray) -> tuple[Columns, dict[str, Any]] | None:
        with ExitStack() as undo:
            if self._source is not None:
                override(self._source, "keeps_lives", True, undo)
            return self.reset(ids)

    def step(self, actions: Columns, ids: np.ndarray) -> Step:
        if len(ids) and isinstance(actions, dict):
            actions = object_array(split_actions(actions, self.action_space))
        result = self.venv.step(detach(actions), ids) if len(ids) else self.venv.step(None)
        obs, rew, terminated, truncated, infos = result
        ids = np.array([info["env_id"] for info in infos] if self.is_async else ids, np.int64)
        obs, info = self._columns(obs, infos, ids)
        ends = np.array(terminated, bool), np.array(truncated, bool)
        step = Step(ids, obs, np.array(rew, np.float64), *ends, info, gaps=partial(gaps_in, infos))
        return read_marks(step if self._source is None else self._source.add_scores(step))


def read_marks(step: Step) -> Step:
    """Move what the infos say of scores, lives and lost episodes into the step's own fields."""
    if SCORE in step.info:
        step = step._replace(score=step.info.pop(SCORE))
    if LIFE_LOST in step.info:
        done = step.terminated | step.truncated
        step = step._replace(game_over=done & ~step.info.pop(LIFE_LOST))
    if RESTARTED not in step.info:
        return step
    real = ~step.info.pop(RESTARTED)
    return step._replace(real=real, truncated=step.truncated & real)
