"""The columnar protocol over envpool, with one call into the pool per step.

The pool's Python layer costs more than a CartPole step, so this uses the `_send`, `_recv` and
`_reset` beneath it, and does the checks itself.
"""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.env.backends.envpool_actions import PoolActionCheck
from rlkit.env.foreign import Pool
from rlkit.env.protocol import ColumnarEnv, Step
from rlkit.env.rows import check_ids
from rlkit.env.step_buffer import Layout, StepBuffer
from rlkit.spaces import Columns, Path, nest, pick, take

# One column per value that the pool returns, in its order.
State = list[np.ndarray]
_LEFT_OUT = ("players", "ram", "env_id")  # Of the info.


def adapt_pool(pool: Pool) -> "PoolAdapter":
    if not pool.is_async:
        return PoolAdapter(pool)
    # Only an adapter knows which envs are in flight, so all users of a pool must share one.
    if "_rlkit_adapter" not in (fields := vars(pool)):
        fields["_rlkit_adapter"] = AsyncPoolAdapter(pool)
    return fields["_rlkit_adapter"]


def _paths(keys: list[str], root: str) -> dict[Path, int]:
    split = [key.replace(":", ".").split(".") for key in keys]
    return {tuple(parts[1:]): position for position, parts in enumerate(split) if parts[0] == root}


class PoolAdapter(ColumnarEnv):
    """A synchronous pool. A finished env resets on its next step, a row that is not real.

    Resetting them by hand would take a second call, and would end an Atari game at its first life.
    """

    def __init__(self, pool: Pool) -> None:
        config = pool.config
        if config["max_num_players"] > 1:
            raise ValueError(
                f"{type(pool).__name__} has up to {config['max_num_players']} players per env, and "
                "rlkit takes only single-player pools. Use a single-player task."
            )
        self.pool = pool
        self.num_envs = config["num_envs"]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            self.observation_space = pool.spec.gymnasium_observation_space
            self.action_space = pool.spec.gymnasium_action_space
        self._check_actions = PoolActionCheck(pool, self.action_space)
        self._all = np.arange(self.num_envs, dtype=np.int32)
        self._all_bytes = self._all.astype(np.int64).tobytes()
        # Until its first reset, an env answers a step as a finished one does.
        self._finished = np.ones(self.num_envs, bool)

        keys = list(pool._state_keys)
        self._reward, self._done, self._truncated = map(keys.index, ("reward", "done", "trunc"))
        self._env_id = keys.index("info:env_id")
        self._obs = _paths(keys, "obs")
        if not isinstance(self.observation_space, spaces.Dict):
            self._obs = {(): next(iter(self._obs.values()))}
        self._only_obs = self._obs.get(())
        info = _paths(keys, "info") | {("elapsed_step",): keys.index("elapsed_step")}
        info = {path: at for path, at in info.items() if path[0] not in _LEFT_OUT}
        self._flat_info = [(path[0], at) for path, at in info.items() if len(path) == 1]
        self._nested_info = {path: at for path, at in info.items() if len(path) > 1}
        self._score = info.get(("reward",)) if config.get("reward_clip") else None
        self._game_over = info.get(("terminated",)) if config.get("episodic_life") else None
        # Where in a state each column of a step buffer is.
        self._places: dict[Path, int] = {("rew",): self._reward, ("truncated",): self._truncated}
        self._places |= {("obs_next", *path): at for path, at in self._obs.items()}
        self._places |= {("info", *path): at for path, at in info.items()}
        self._layout: Layout | None = None

    @property
    def max_episode_steps(self) -> int | None:
        limit = self.pool.config["max_episode_steps"]
        return limit if 0 < limit < np.iinfo(np.int32).max else None

    def _pool_ids(self, ids: np.ndarray) -> np.ndarray:
        is_alike = ids.dtype.kind == "i" and ids.shape == self._all.shape
        if is_alike and ids.tobytes() == self._all_bytes:
            return self._all
        return np.array(check_ids(ids, self.num_envs), np.int32)

    def _observe(self, state: State, ids: np.ndarray) -> tuple[Columns, dict[str, Any]]:
        info = {key: state[at] for key, at in self._flat_info}
        info["env_id"] = ids
        if self._nested_info:
            info |= nest(list(self._nested_info), [state[at] for at in self._nested_info.values()])
        if self._only_obs is not None:
            return state[self._only_obs], info
        return nest(list(self._obs), [state[at] for at in self._obs.values()]), info

    def _to_step(self, state: State, ids: np.ndarray, index: np.ndarray | None) -> Step:
        """`index` is where the rows belong among all envs; None if they are all, in order."""
        obs, info = self._observe(state, ids)
        done, truncated = state[self._done], state[self._truncated]
        if index is None:
            was_finished, self._finished = self._finished, done.copy()
        else:
            was_finished = self._finished[index]
            self._finished[index] = done
        rew = state[self._reward].astype(np.float64)
        terminated = done > truncated if 1 in truncated.tobytes() else done
        real = ~was_finished if 1 in was_finished.tobytes() else None
        score = None if self._score is None else state[self._score].astype(np.float64)
        over = None if (at := self._game_over) is None else done & (truncated | (state[at] != 0))
        fields = ids, obs, rew, terminated, truncated, info, real, score, over, None
        return tuple.__new__(Step, fields)  # Skips a constructor that is written in Python.

    def _check_reset(self, ids: np.ndarray, kwargs: dict[str, Any]) -> np.ndarray:
        # `return_info` asks for what a reset always gives.
        if given := sorted(k for k, v in kwargs.items() if v is not None and k != "return_info"):
            raise ValueError(
                f"envpool's reset takes no {' or '.join(given)}. Give the seed and settings when "
                "making the pool, as in make_envs(id, seed=0, env_kwargs={...})."
            )
        return self._pool_ids(np.asarray(ids))

    def reset(self, ids: np.ndarray, **kwargs: object) -> tuple[Columns, dict[str, Any]]:
        pool_ids = self._check_reset(ids, kwargs)
        self.pool._reset(pool_ids)
        self._finished[pool_ids] = False
        return self._observe(self.pool._recv(), pool_ids.astype(np.int64))

    def restart(self, ids: np.ndarray) -> None:
        return None

    def step(self, actions: Columns, ids: np.ndarray) -> Step:
        pool_ids = self._pool_ids(ids)
        if not len(pool_ids):
            raise ValueError("A step needs at least one env id.")
        self.pool._send([pool_ids, pool_ids, *self._check_actions(actions, ids)])
        return self._to_step(self.pool._recv(), ids, None if pool_ids is self._all else ids)

    def step_into(self, actions: Columns, steps: StepBuffer) -> None:
        """A pool's columns never change, so after one ordinary step they are simply copied."""
        if steps.layout is not self._layout:
            steps.put_step(self.step(actions, steps.all_envs), steps.all_envs)
            if self._score is None and self._game_over is None:
                layout = self._layout = steps.layout
                self._copies = [(pick(layout.columns, p), at) for p, at in self._places.items()]
            return
        self.pool._send([self._all, self._all, *self._check_actions(actions, steps.all_envs)])
        state = self.pool._recv()
        for array, at in self._copies:
            array[...] = state[at]
        np.greater(state[self._done], state[self._truncated], steps.layout.columns["terminated"])
        steps.mark(steps.all_envs, ~self._finished)
        self._finished[...] = state[self._done]

    def snapshot(self) -> dict[str, Any]:
        return {}

    def restore(self, tree: dict[str, Any]) -> dict[int, str]:
        return dict.fromkeys(range(self.num_envs), "envpool cannot save the state of its envs")

    def render(self, **kwargs: object) -> Any:
        return self.pool.render(**kwargs)

    def close(self) -> None:
        self.pool.close()


class AsyncPoolAdapter(PoolAdapter):
    """A pool that answers `batch_size` envs at a time, and hangs if fewer are in flight."""

    is_async = True
    can_pause = False

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._batch = pool.config["batch_size"]
        self._in_flight = np.zeros(self.num_envs, bool)
        self._unreported = np.zeros(self.num_envs, bool)  # Stepped; in flight or held.
        self._disturbed = np.zeros(self.num_envs, bool)  # Reset only to fill a batch.
        self._held: list[State] = []  # Steps that came in during a reset of other envs.

    def _receive(self) -> tuple[State, np.ndarray]:
        state = self.pool._recv()
        ids = state[self._env_id].astype(np.int64)
        self._in_flight[ids] = False
        return state, ids

    def _send_reset(self, ids: np.ndarray) -> None:
        if len(ids):
            self.pool._reset(ids.astype(np.int32))
            self._in_flight[ids] = True

    def _shortfall(self) -> int:
        return max(self._batch - int(np.count_nonzero(self._in_flight)), 0)

    def reset(self, ids: np.ndarray, **kwargs: object) -> tuple[Columns, dict[str, Any]]:
        ids = self._check_reset(ids, kwargs).astype(np.int64)
        if len(ids) < self._batch:
            raise ValueError(
                f"An async pool cannot reset {len(ids)} envs, fewer than its batch_size of "
                f"{self._batch}, without disturbing others. Make the pool without batch_size."
            )
        wanted = np.zeros(self.num_envs, bool)
        wanted[ids] = True
        earlier, self._held = self._held, []
        for state in earlier:
            self._hold(state, ~wanted[state[self._env_id]])
        unsent, states = wanted.copy(), []
        while (unsent | (wanted & self._in_flight)).any():
            idle = np.flatnonzero(unsent & ~self._in_flight)
            self._send_reset(idle)
            unsent[idle] = False
            # Envs that are already reset fill the batch by resetting again.
            self._send_reset(np.flatnonzero(wanted & ~self._in_flight)[: self._shortfall()])
            state, received = self._receive()
            states.append(state)
            self._hold(state, ~wanted[received])
        merged = [np.concatenate(parts) for parts in zip(*states, strict=True)]
        newest = {env_id: row for row, env_id in enumerate(merged[self._env_id].tolist())}
        order = [newest[env_id] for env_id in ids.tolist()]
        self._finished[ids] = self._unreported[ids] = self._disturbed[ids] = False
        return self._observe([column[order] for column in merged], ids)

    def _hold(self, state: State, rows: np.ndarray) -> None:
        if rows.any():
            self._held.append([take(column, rows) for column in state])

    def step(self, actions: Columns, ids: np.ndarray) -> Step:
        if len(ids):
            self._send_step(actions, ids)
        if self._held:
            state = self._held.pop(0)
            ids = state[self._env_id].astype(np.int64)
        elif shortfall := self._shortfall():
            if shortfall == self._batch:
                raise ValueError("No env is being stepped, so there is nothing to wait for.")
            filler = np.flatnonzero(~self._in_flight)[:shortfall]
            self._send_reset(filler)
            self._disturbed[filler] = True
            state, ids = self._receive()
            keep = ~self._disturbed[ids]
            state, ids = [column[keep] for column in state], ids[keep]
        else:
            state, ids = self._receive()
        self._unreported[ids] = False
        return self._to_step(state, ids, ids)

    def _send_step(self, actions: Columns, ids: np.ndarray) -> None:
        pool_ids = self._pool_ids(ids)
        if 1 in self._unreported[ids].tobytes():
            raise ValueError(
                f"The last step of envs {ids[self._unreported[ids]].tolist()} has not been "
                "returned yet. Step only the envs that step() returned, or reset these."
            )
        if 1 in self._disturbed[ids].tobytes():
            raise ValueError(
                f"Envs {ids[self._disturbed[ids]].tolist()} lost their episodes when fewer than "
                f"batch_size={self._batch} envs were being stepped. Reset the envs."
            )
        self.pool._send([pool_ids, pool_ids, *self._check_actions(actions, ids)])
        self._in_flight[ids] = self._unreported[ids] = True
