"""Wrappers of vector envs."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.env import rows
from rlkit.env.adapting import as_vector_env
from rlkit.env.backends.normalizing import NormalizedEnv
from rlkit.env.backends.public_adapter import PublicAdapter
from rlkit.env.protocol import ColumnarEnv
from rlkit.env.statistics.learning_wrappers import NORMALIZERS, NormalizerFields
from rlkit.env.vector import Actions, BaseVectorEnv, Ids, ResetResult, Seeds, StepResult
from rlkit.errors import NonFiniteError
from rlkit.utils import RunningMeanStd


class VectorEnvWrapper(BaseVectorEnv):
    """Passes everything on to `venv`. Override `reset` and `step` to change what they return.

    `venv` is a vector env of any kind that a collector takes, or a single env.
    """

    def __init__(self, venv: object) -> None:
        self.venv = as_vector_env(venv)
        self.env_num = self.venv.env_num
        self.is_async = self.venv.is_async
        self.observation_space = list(self.venv.observation_space)
        self.action_space = list(self.venv.action_space)

    @property
    def _source(self) -> Any:
        return getattr(self.venv, "_source", None)

    def reset(self, id: Ids = None, **kwargs: object) -> ResetResult:
        return self.venv.reset(id, **kwargs)

    def step(self, action: Actions, id: Ids = None) -> StepResult:
        return self.venv.step(action, id)

    def seed(self, seed: Seeds = None) -> list[int | None]:
        return self.venv.seed(seed)

    def get_env_attr(self, key: str, id: Ids = None) -> list[Any]:
        return self.venv.get_env_attr(key, id)

    def set_env_attr(self, key: str, value: object, id: Ids = None) -> None:
        self.venv.set_env_attr(key, value, id)

    def render(self, **kwargs: object) -> list[Any]:
        return self.venv.render(**kwargs)

    def close(self) -> None:
        self.is_closed = True
        self.venv.close()

    def _time_limit(self) -> int | None:
        return self.venv._time_limit()

    def _follow(self, device: Any, capture: bool) -> None:
        self.venv._follow(device, capture)

    def _set_replay(self, replay: bool | int) -> None:
        self.venv._set_replay(replay)

    def _snapshot_envs(self) -> dict[str, Any]:
        return {"inner": self.venv._snapshot()}

    def _restore_envs(self, tree: dict[str, Any]) -> dict[int, str]:
        if "inner" not in tree:
            return self._all_inexact(f"it was saved without its {type(self).__name__}")
        return self.venv._restore(tree["inner"])


class VectorEnvNormObs(VectorEnvWrapper):
    """Normalises observations by their running mean and variance, and clips them to ±10.

    A policy that is trained behind it carries the statistics to evaluation, `act` and export. To
    share them with another wrapper, give that one `update_obs_rms=False` and call `set_obs_rms`.

    Raises:
        TypeError: If the observation space is not a Box.
    """

    def __init__(self, venv: object, update_obs_rms: bool = True) -> None:
        super().__init__(venv)
        self.update_obs_rms = update_obs_rms
        self.obs_rms = RunningMeanStd()
        self.observation_space = [self._normalized(space) for space in self.observation_space]

    def _normalized(self, space: spaces.Space | None) -> spaces.Box | None:
        if space is None:
            return None
        if not isinstance(space, spaces.Box):
            raise TypeError(
                f"VectorEnvNormObs takes Box observations, not {space}. Built-in policies "
                "normalise any space with normalize_obs=True."
            )
        dtype = np.float64 if space.dtype == np.float64 else np.float32
        return spaces.Box(-np.inf, np.inf, space.shape, dtype)

    def get_obs_rms(self) -> RunningMeanStd:
        return self.obs_rms

    def set_obs_rms(self, obs_rms: RunningMeanStd) -> None:
        """Use these very statistics, so that they follow the env that updates them."""
        if not isinstance(obs_rms, RunningMeanStd):
            raise TypeError(f"Expected a RunningMeanStd, as from get_obs_rms(), got {obs_rms!r}.")
        self.obs_rms = obs_rms

    def _normalize(self, obs: object, ids: Sequence[int] | np.ndarray) -> Any:
        if not len(ids):
            return obs
        if not isinstance(obs, np.ndarray) or obs.dtype == object:
            raise TypeError(
                f"VectorEnvNormObs needs arrays of one shape, but envs {list(map(int, ids))} "
                f"returned {obs!r}."
            )
        finite = np.isfinite(obs)
        if not finite.all():  # Clipping would hide an infinity.
            env_id = ids[np.argwhere(~finite)[0, 0]]
            raise NonFiniteError(f"Env {env_id} returned NaN or infinity in its observation (obs).")
        if self.update_obs_rms:
            self.obs_rms.update(obs)
        return self.obs_rms.norm(obs)

    def reset(self, id: Ids = None, **kwargs: object) -> ResetResult:
        obs, infos = self.venv.reset(id, **kwargs)
        return self._normalize(obs, rows.check_ids(id, self.env_num)), infos

    def step(self, action: Actions, id: Ids = None) -> StepResult:
        obs, rew, terminated, truncated, infos = self.venv.step(action, id)
        obs = self._normalize(obs, [info["env_id"] for info in infos])
        return obs, rew, terminated, truncated, infos

    def _as_columnar(self) -> ColumnarEnv:
        if self._behaves_like(VectorEnvNormObs):
            return NormalizedEnv(self.venv._as_columnar(), self._normalize, PublicAdapter(self))
        return super()._as_columnar()

    def _snapshot_envs(self) -> dict[str, Any]:
        return {**super()._snapshot_envs(), "obs_rms": copy.deepcopy(vars(self.obs_rms))}

    def _restore_envs(self, tree: dict[str, Any]) -> dict[int, str]:
        if "obs_rms" not in tree:
            return self._all_inexact("it was saved without its VectorEnvNormObs")
        # In place, because an evaluation env may share the object.
        for key in vars(self.obs_rms):
            setattr(self.obs_rms, key, copy.deepcopy(tree["obs_rms"][key]))
        return super()._restore_envs(tree)


NORMALIZERS[VectorEnvNormObs] = NormalizerFields("observations", "obs_rms", "update_obs_rms")
