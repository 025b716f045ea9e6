"""The columnar protocol over `gymnasium.vector` envs, in each of their auto-reset modes."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from rlkit.env import masks, rows
from rlkit.env.backends.envpool_adapter import PoolAdapter
from rlkit.env.backends.gymnasium_parts import VectorState, mask_reader, obey_reset_mask
from rlkit.env.backends.torch_vector import ArrayDriver
from rlkit.env.foreign import is_envpool
from rlkit.env.numeric import reader_for
from rlkit.env.protocol import ColumnarEnv, Step
from rlkit.env.tensor_ids import is_tensor_view
from rlkit.spaces import Columns, object_array, put_rows, stack, take
from rlkit.spaces.action import MASK_KEYS
from rlkit.spaces.columns import children

Infos = dict[str, Any] | list[dict[str, Any]]
"""Columns or, under `DictInfoToList`, one dict per env."""

# What a reset in the same step puts in the info about the step before.
_FINAL = ("final_obs", "final_info", "_final_obs", "_final_info")


class GymnasiumAdapter(ColumnarEnv):
    """Every step moves all envs, so those that are left out get a filler action."""

    can_pause = False

    def __init__(self, venv: VectorEnv) -> None:
        self.venv: Any = venv
        self.num_envs = venv.num_envs
        self.observation_space = venv.single_observation_space
        self.action_space = venv.single_action_space
        core = venv.unwrapped
        mode = getattr(core, "autoreset_mode", None) or venv.metadata.get("autoreset_mode")
        if mode is None:
            raise ValueError(
                f"{type(core).__name__} does not say how it resets finished envs. Set its "
                "metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
            )
        self._mode = AutoresetMode(mode)
        # Other vector envs ignore the mask and reset everything.
        self._takes_mask = (
            isinstance(core, SyncVectorEnv | AsyncVectorEnv)
            or type(core).reset is CartPoleVectorEnv.reset
            or is_tensor_view(core)
            or self._mode is AutoresetMode.DISABLED
        )
        # Without shared memory, a reset does not cancel the auto-reset that is due.
        self._forgets_resets = isinstance(core, AsyncVectorEnv) and not core.shared_memory
        self._pool = pool = PoolAdapter(core) if is_envpool(core) else None
        if pool and (pool.pool.is_async or pool.action_space != self.action_space):
            raise TypeError(
                "A Gymnasium wrapper around envpool may not change its actions, and the pool may "
                "not be async. Pass the pool itself, or use rlkit.env.VectorEnvWrapper."
            )
        self._finished = np.zeros(self.num_envs, bool)
        self._running = np.zeros(self.num_envs, bool)  # In an episode that the caller follows.
        self._returned: tuple[Columns, dict[str, Any]] = (None, {})
        self._read_masks = mask_reader(venv)
        self._read_obs = reader_for(self.observation_space)
        self._state, self._driver = VectorState(venv), ArrayDriver(venv)

    @property
    def max_episode_steps(self) -> int | None:
        core = self.venv.unwrapped
        declared = getattr(core, "max_episode_steps", None)
        return declared or getattr(core.spec, "max_episode_steps", None)

    def _read(self, obs: object, info: Infos) -> tuple[Columns, dict[str, Any]]:
        columns = _any_info_columns(info, _FINAL)
        if self._read_masks is not None:
            given = [{masks.KEY: mask} if mask is not None else {} for mask in self._read_masks()]
            columns.update(rows.stack_infos(given))
        self._returned = (_obs_columns(obs, self.observation_space), columns)
        return self._returned

    def _select(self, obs: Columns, info: dict[str, Any], ids: np.ndarray) -> tuple[Columns, Any]:
        return take(obs, ids), {**take(info, ids), "env_id": ids}

    def reset(self, ids: np.ndarray, **kwargs: Any) -> tuple[Columns, dict[str, Any]]:
        ids = np.array(rows.check_ids(ids, self.num_envs), np.int64)
        mask = np.zeros(self.num_envs, bool)
        mask[ids] = True
        kwargs = rows.detach(kwargs)  # Gymnasium takes keys out of `options`.
        if not mask.all() and self._takes_mask:
            kwargs["options"] = {**(kwargs.get("options") or {}), "reset_mask": mask.copy()}
        elif (self._running & ~mask).any():
            raise ValueError(
                f"{type(self.venv.unwrapped).__name__} can only reset all of its envs at once, but "
                "others are in mid-episode. Leave out horizon and let the env truncate, or use "
                "rlkit.env.make_envs, or make_vec with vectorization_mode='sync'."
            )
        else:
            mask[:] = True
        with ExitStack() as undo:
            obey_reset_mask(self.venv, mask, undo)
            self._read(*self._driver.reset(**kwargs))
        self._running[ids] = True
        if not (self._forgets_resets and self._mode is AutoresetMode.NEXT_STEP):
            self._finished &= ~mask
        return self._select(*self._returned, ids)

    def restart(self, ids: np.ndarray) -> tuple[Columns, dict[str, Any]] | None:
        if self._mode is AutoresetMode.NEXT_STEP:
            return None
        if self._mode is AutoresetMode.DISABLED:
            return self.reset(ids)
        return self._select(*self._returned, ids)

    def step(self, actions: Columns, ids: np.ndarray) -> Step:
        listed = rows.check_ids(ids, self.num_envs)
        if self._pool is not None:
            self._pool._check_actions(actions, ids)
        batch = self._batch_actions(actions, listed)
        if self._mode is AutoresetMode.DISABLED and self._finished.any():
            self.reset(np.flatnonzero(self._finished))
        resets = self._finished
        obs, rew, terminated, truncated, infos = self._driver.step(batch)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        done = terminated | truncated
        obs, info = self._read(obs, infos)
        if self._mode is not AutoresetMode.SAME_STEP:
            self._finished = done
        elif done.any():
            obs, info = self._with_final(infos, done)
        self._running[:] = False
        self._running[ids] = True
        obs, info = self._select(obs, info, ids)
        real = ~resets[ids] if resets[ids].any() else None
        rew = np.asarray(rew, np.float64)[ids]
        gaps = partial(self._gaps, infos, done, ids)
        return Step(ids, obs, rew, terminated[ids], truncated[ids], info, real, gaps=gaps)

    def _gaps(self, infos: Infos, done: np.ndarray, ids: np.ndarray, key: str) -> np.ndarray:
        gaps = _gaps_in(infos, key, self.num_envs)
        if self._mode is AutoresetMode.SAME_STEP and done.any():
            gaps = np.where(done, _gaps_in(_final_infos(infos), key, self.num_envs), gaps)
        return gaps[ids]

    def _with_final(self, infos: Infos, done: np.ndarray) -> tuple[Columns, Columns]:
        """What was returned, but with the last instead of the first observation where done."""
        if isinstance(infos, dict):
            final = infos.get("final_obs")
        else:
            final = [each.get("final_obs") for each in infos]
        if final is None or all(each is None for each in final):
            raise ValueError(
                "This vector env resets in the same step but gives no info['final_obs'], so the "
                "last observation of each episode is lost. Use AutoresetMode.NEXT_STEP."
            )
        obs, info = self._returned
        last = stack([self._read_obs(final[i]) for i in done.nonzero()[0]], self.observation_space)
        last_info = take(_any_info_columns(_final_infos(infos)), done)
        return _overlay(obs, last, done), _overlay(info, last_info, done)

    def _batch_actions(self, actions: Columns, ids: list[int]) -> Any:
        is_array = isinstance(actions, np.ndarray) and actions.dtype != object
        given = actions if is_array else rows.split_actions(actions, self.action_space)
        if len(given) != len(ids):
            raise rows.count_error(len(given), len(ids))
        if is_array:
            batch = self._fit(actions[[0] * self.num_envs])
            if len(ids) < self.num_envs and isinstance(self.action_space, spaces.Discrete):
                self._make_legal(batch)
            batch[ids] = self._fit(actions)
            return batch
        by_id = dict(zip(ids, given, strict=True))
        items = [by_id.get(env_id, given[0]) for env_id in range(self.num_envs)]
        empty: Any = create_empty_array(self.action_space, self.num_envs)
        return concatenate(self.action_space, items, empty)

    def _fit(self, actions: np.ndarray) -> np.ndarray:
        """Whole numbers as integers, since natively vectorised envs refuse floats as choices."""
        discrete = isinstance(self.action_space, spaces.Discrete | spaces.MultiDiscrete)
        if discrete and actions.dtype.kind == "f" and (actions == np.floor(actions)).all():
            return actions.astype(np.int64)
        return actions

    def _make_legal(self, filler: np.ndarray) -> None:
        """Where envs give masks, another env's action could be an illegal move."""
        for source in self._returned:
            for key in MASK_KEYS if isinstance(source, dict) else ():
                if np.shape(source.get(key, ())) == (len(filler), self.action_space.n):
                    filler[:] = source[key].argmax(axis=1) + self.action_space.start

    def snapshot(self) -> dict[str, Any]:
        flags = {"finished": self._finished.copy(), "running": self._running.copy()}
        return {"version": 2, "values": self._state.read(), **flags}

    def restore(self, tree: dict[str, Any]) -> dict[int, str]:
        if "values" in tree and tree["running"].any() and self._returned[0] is None:
            self.reset(np.arange(self.num_envs))  # It makes the parts that are loaded in place.
        if reason := self._state.write(tree.get("values", [])):
            return dict.fromkeys(range(self.num_envs), reason)
        self._finished, self._running = (np.array(tree[k], bool) for k in ("finished", "running"))
        return {}

    def get_attr(self, key: str) -> list[Any]:
        return list(self.venv.unwrapped.get_attr(key))

    def set_attr(self, key: str, value: object, ids: list[int]) -> None:
        values = [value if i in ids else old for i, old in enumerate(self.get_attr(key))]
        self.venv.unwrapped.set_attr(key, values)

    def render(self, **kwargs: object) -> Any:
        return self.venv.render(**kwargs)

    def close(self) -> None:
        self.venv.close()


def _obs_columns(obs: Any, space: spaces.Space) -> Columns:
    if (parts := children(space)) is not None:
        items = obs.items() if isinstance(obs, dict) else enumerate(obs)
        return {str(key): _obs_columns(item, parts[str(key)]) for key, item in items}
    # Spaces that do not stack, such as Text and Graph, come as a tuple with one value per env.
    if isinstance(obs, tuple):
        return stack(list(obs), space)
    if type(obs) is np.ndarray and (obs.ndim > 1 or not space.shape):
        return obs.copy()
    # Tensors and the like, or bare numbers where the space is a Box of one.
    return stack([*map(reader_for(space), obs)], space)


def _final_infos(infos: Infos) -> Infos:
    if isinstance(infos, dict):
        return infos.get("final_info") or {}
    return [each.get("final_info") or {} for each in infos]


def _gaps_in(infos: Infos, key: str, count: int) -> np.ndarray:
    if not isinstance(infos, dict):
        return rows.gaps_in(infos, key)
    return ~np.full(count, infos.get(f"_{key}", key in infos), bool)


def _any_info_columns(info: Infos, without: tuple[str, ...] = ()) -> dict[str, Any]:
    if isinstance(info, dict):
        return _info_columns({key: value for key, value in info.items() if key not in without})
    kept = [{key: value for key, value in each.items() if key not in without} for each in info]
    return rows.stack_infos(rows.detach(kept))


def _info_columns(info: dict[str, Any], gap: bool = False) -> dict[str, Any]:
    """Drop Gymnasium's `_key` masks, and fill gaps as all other envs do."""
    columns: dict[str, Any] = {}
    for key, value in info.items():
        if str(key).startswith("_") and key[1:] in info:
            continue
        allows = gap or key in rows.PERMISSIONS
        if isinstance(value, dict):
            columns[str(key)] = _info_columns(value, allows)
            continue
        column = columns[str(key)] = np.array(value)
        if column.dtype == object:
            column[...] = object_array([rows.detach(item) for item in column])
        elif allows and f"_{key}" in info:
            column[~info[f"_{key}"]] = 1
    return columns


def _overlay(base: Columns, patch: Columns, where: np.ndarray, gap: bool = False) -> Columns:
    """`base`, with the rows `where` replaced by those of `patch`. Either may lack keys."""
    if isinstance(base, dict) or isinstance(patch, dict):
        base, patch = base or {}, patch or {}
        gaps = {key: gap or key in rows.PERMISSIONS for key in base | patch}
        return {key: _overlay(base.get(key), patch.get(key), where, gaps[key]) for key in gaps}
    like = patch if base is None else base
    blank = np.full(like.shape[1:], None if like.dtype.hasobject else gap, like.dtype)
    base = np.broadcast_to(blank, (len(where), *blank.shape)) if base is None else base
    return put_rows(base, where, blank[None] if patch is None else patch, len(where))
