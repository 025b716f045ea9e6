"""A tensor env as one of Gymnasium's envs, or as one of its vector envs."""

import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rlkit.env.tensor.simulator import TURN
from rlkit.env.tensor.vector import TensorVectorEnv
from rlkit.errors import CheckpointError
from rlkit.spaces import Columns, put_rows, stack, tree_map, unstack
from rlkit.spaces.columns import as_space, keyed

_ONLY = np.zeros(1, np.int64)


class _Drawn:
    """What both views share: the rows, and how they are drawn."""

    def __init__(self, envs: TensorVectorEnv) -> None:
        env = envs.simulator.env
        if env.render_mode not in (None, "rgb_array"):
            raise ValueError(
                f'A tensor env\'s render_mode is "rgb_array", not {env.render_mode!r}.'
            )
        self.render_mode = env.render_mode
        self.metadata = {**env.metadata, "render_modes": ["rgb_array"]}
        self._turns = np.zeros(len(envs), np.int64)
        self._envs = envs

    def _reset(self, ids: np.ndarray, seed: object, options: object) -> tuple[Columns, Columns]:
        first = self._envs.reset_columns(ids, {"seed": seed, "options": options})
        return first["obs"], self._info(first, ids)

    def _step(self, actions: Columns, ids: np.ndarray) -> dict[str, Columns]:
        """In a game, the caller plays every seat, and gets the reward of the one who moved."""
        step = self._envs.step_columns(actions, ids)
        if TURN in step:
            step["rew"] = step["rew"][np.arange(len(ids)), self._turns[ids]]
        return {**step, "info": self._info(step, ids)}

    def _load(self, state: dict[str, Any]) -> None:
        if problems := self._envs.simulator.load(state):
            raise CheckpointError(f"The saved env cannot be restored, because {problems[0]}.")
        self._turns = np.array(state["turns"])

    def _info(self, outputs: dict[str, Columns], ids: np.ndarray) -> dict[str, Columns]:
        if TURN not in outputs:
            return outputs["info"]
        self._turns[ids] = outputs[TURN]
        return {**outputs["info"], TURN: outputs[TURN]}


class SingleView(_Drawn, gymnasium.Env):
    """One row. Attributes that it lacks are those of the tensor env, to read and to assign."""

    def __init__(self, envs: TensorVectorEnv) -> None:
        self.observation_space = copy.deepcopy(envs.single_observation_space)
        self.action_space = envs.single_action_space
        self._is_started = False
        super().__init__(envs)

    def _is_forwarded(self, name: str) -> bool:
        is_own = name[0] == "_" or name in vars(self) or hasattr(type(self), name)
        if is_own or "_envs" not in vars(self):
            return False
        env = self._envs.simulator.env
        return hasattr(env, name) and not callable(getattr(env, name))

    def __getattr__(self, name: str) -> Any:
        if not self._is_forwarded(name):
            raise AttributeError(f"The env has no attribute {name!r}.")
        return self._envs.get_env_attr(name)[0]

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_forwarded(name):
            self._envs.set_env_attr(name, value)
        else:
            super().__setattr__(name, value)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        gymnasium.Env.reset(self, seed=seed)
        obs, info = self._reset(_ONLY, seed, options)
        self._is_started = True
        return unstack(obs, self.observation_space)[0], tree_map(_first, info)

    def step(self, action: object) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._is_started:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        step = self._step(stack([keyed(action, self.action_space)], self.action_space), _ONLY)
        obs = unstack(step["obs"], self.observation_space)[0]
        reward, terminated, truncated = (step[k].item() for k in ("rew", "terminated", "truncated"))
        return obs, reward, terminated, truncated, tree_map(_first, step["info"])

    def render(self) -> Any:
        return None if self.render_mode is None else self._envs.render()[0]

    def state_dict(self) -> dict[str, Any]:
        flags = {"turns": self._turns.copy(), "started": self._is_started}
        return {**self._envs.simulator.saved(), **flags}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load(state)
        self._is_started = state["started"]


class VectorView(_Drawn, VectorEnv):
    """All rows. As is Gymnasium's default, a finished env resets in the step after its last."""

    def __init__(self, envs: TensorVectorEnv) -> None:
        super().__init__(envs)
        self.metadata["autoreset_mode"] = AutoresetMode.NEXT_STEP
        self.num_envs, self.max_episode_steps = len(envs), envs._time_limit()
        self.single_observation_space = envs.single_observation_space
        self.single_action_space = envs.single_action_space
        self.observation_space = batch_space(self.single_observation_space, len(envs))
        self.action_space = batch_space(self.single_action_space, len(envs))
        self._finished: np.ndarray | None = None
        self._obs: Columns = None

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """`options["reset_mask"]` chooses some envs."""
        options = dict(options or {})
        ids = np.flatnonzero(options.pop("reset_mask", np.ones(self.num_envs, bool)))
        if self._finished is None:
            ids, self._finished = np.arange(self.num_envs), np.zeros(self.num_envs, bool)
        self._finished[ids] = False
        return self._shown([(ids, *self._reset(ids, seed, options))])

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if self._finished is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        fresh, moving, parts = self._finished.nonzero()[0], (~self._finished).nonzero()[0], []
        rew, (terminated, truncated) = np.zeros(self.num_envs), np.zeros((2, self.num_envs), bool)
        columns = self._envs.check_actions(actions, self.num_envs)
        if len(moving):
            step = self._step(tree_map(lambda array: array[moving], columns), moving)
            rew[moving], terminated[moving] = step["rew"], step["terminated"]
            truncated[moving] = step["truncated"]
            parts.append((moving, step["obs"], step["info"]))
        if len(fresh):
            parts.append((fresh, *self._reset(fresh, None, None)))
        self._finished = terminated | truncated
        obs, info = self._shown(parts)
        return obs, rew, terminated, truncated, info

    def _shown(self, parts: list[tuple[np.ndarray, Columns, Columns]]) -> tuple[Any, Columns]:
        """The observations and infos of all envs, from new ones for some."""
        infos: dict[str, Columns] = {}
        for ids, obs, info in parts:
            self._obs = put_rows(self._obs, ids, obs, self.num_envs)
            _put_info(infos, info, ids, self.num_envs)
        return as_space(tree_map(np.ndarray.copy, self._obs), self.single_observation_space), infos

    def state_dict(self) -> dict[str, Any]:
        kept = {"turns": self._turns, "finished": self._finished, "obs": self._obs}
        return {**self._envs.simulator.saved(), **copy.deepcopy(kept)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load(state)
        self._finished, self._obs = copy.deepcopy((state["finished"], state["obs"]))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return tuple(self._envs.get_env_attr(name))

    def set_attr(self, name: str, values: Any) -> None:
        """One value for all envs, or a list with one for each."""
        is_each = isinstance(values, list | tuple) and len(values) == self.num_envs
        if is_each and name not in self._envs.simulator.env.per_env:
            first, *others = values
            if not all(np.array_equal(first, other) for other in others):
                raise ValueError(f"All envs share {name}. To let it differ, name it in `per_env`.")
            values = first
        self._envs.set_env_attr(name, values)

    def render(self) -> Any:
        return None if self.render_mode is None else tuple(self._envs.render())


def _first(column: np.ndarray) -> object:
    return column[0] if column.ndim > 1 else column[0].item()


def _put_info(infos: dict[str, Columns], info: Columns, ids: np.ndarray, count: int) -> None:
    """Gymnasium marks under `_key` which envs gave `key`."""
    for key, part in info.items():
        infos.setdefault(f"_{key}", np.zeros(count, bool))[ids] = True
        if isinstance(part, dict):
            _put_info(infos.setdefault(key, {}), part, ids, count)
        else:
            infos[key] = put_rows(infos.get(key), ids, part, count)
