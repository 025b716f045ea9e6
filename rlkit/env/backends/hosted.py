"""Vector envs made of single envs, apart from where those envs run."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rlkit.checks import check_optional_count, check_timeout
from rlkit.env import rows
from rlkit.env.agents import Event, has_agents
from rlkit.env.backends.public_adapter import VectorAdapter, read_marks
from rlkit.env.games import GameEnvs
from rlkit.env.protocol import ColumnarEnv, Step
from rlkit.env.resuming.env_state import share_equal_arrays
from rlkit.env.resuming.replay import Replay
from rlkit.env.rows import Transition
from rlkit.env.vector import Ids, ResetResult, StepResult
from rlkit.spaces import Columns, object_array, stack

EnvFn = Callable[[], Any]


class HostedVectorEnv(GameEnvs):
    """A subclass says how to reach the `EnvHost` of each env."""

    def __init__(
        self,
        env_fns: Sequence[EnvFn],
        wait_num: int | None,
        timeout: float | None,
        replay: bool | int | None,
    ) -> None:
        if not isinstance(env_fns, Sequence) or not all(map(callable, env_fns)):
            raise TypeError(
                "env_fns must be a list of functions that each make an env, such as "
                f"[lambda: gymnasium.make('CartPole-v1')] * 4; got {env_fns!r}."
            )
        if not env_fns:
            raise ValueError("env_fns is empty. A vector env needs at least one env.")
        self.env_num = len(env_fns)
        wait_num = check_optional_count("wait_num", wait_num)
        if wait_num is not None and wait_num > self.env_num:
            raise ValueError(f"wait_num is {wait_num}, but there are {self.env_num} envs.")
        self.wait_num = wait_num or self.env_num
        self.timeout = check_timeout("timeout", timeout)
        self.is_async = wait_num is not None or timeout is not None
        self._replay_limit = Replay.read(replay)

    @abstractmethod
    def _call(self, method: str, ids: list[int], arguments: list[tuple[Any, ...]]) -> list[Any]:
        """Call a method of each named host with its own arguments, and wait for all results."""

    def _begin(self, ids: list[int], options: list[dict[str, Any]]) -> list[list[Event]]:
        return [events for events, _ in self._call("reset", ids, [(each,) for each in options])]

    def _call_each(self, method: str, ids: Ids, *arguments: object) -> list[Any]:
        self._check_open()
        listed = rows.check_ids(ids, self.env_num)
        return self._call(method, listed, [arguments] * len(listed))

    def _read_spaces(self) -> None:
        pairs = self._call_each("spaces", None)
        self.observation_space = [pair[0] for pair in pairs]
        # Copies, as from a worker: envs that share one space object would share its generator.
        self.action_space = [copy.deepcopy(pair[1]) for pair in pairs]

    def _reset(self, ids: list[int], kwargs: dict[str, Any]) -> list[tuple[Any, dict[Any, Any]]]:
        self._check_open()
        if kwargs.get("seed") is None:
            return self._call("reset", ids, [(kwargs,)] * len(ids))
        seeds = rows.spread_seed(kwargs["seed"], ids)
        return self._call("reset", ids, [({**kwargs, "seed": seed},) for seed in seeds])

    def reset(self, id: Ids = None, **kwargs: object) -> ResetResult:
        results = self._reset(rows.check_ids(id, self.env_num), kwargs)
        obs = rows.stack_public([obs for obs, _ in results])
        return obs, object_array([info for _, info in results])

    def step(self, action: Any, id: Ids = None) -> StepResult:
        self._check_open()
        if action is None and not self.is_async:
            raise TypeError("step(None) only waits, which needs wait_num or timeout. Give actions.")
        ids = [] if action is None else rows.check_ids(id, self.env_num)
        actions = [] if action is None else rows.split_actions(action, self.action_space[0])
        if len(actions) != len(ids):
            raise rows.count_error(len(actions), len(ids))
        ids, results = self._step(actions, ids)
        obs, rew, terminated, truncated, infos = zip(*results, strict=True) if ids else [()] * 5
        ends = np.array(terminated, bool), np.array(truncated, bool)
        named = [{**(info or {}), "env_id": i} for i, info in zip(ids, infos, strict=True)]
        return rows.stack_public(obs), rows.stack_rewards(rew, ids), *ends, object_array(named)

    def seed(self, seed: int | list[int] | None = None) -> list[int | None]:
        self._check_open()
        seeds = self._seed_spaces(seed)
        self._call("seed", list(range(self.env_num)), [(each,) for each in seeds])
        return seeds

    def get_env_attr(self, key: str, id: Ids = None) -> list[Any]:
        return self._call_each("get_attr", id, key)

    def set_env_attr(self, key: str, value: object, id: Ids = None) -> None:
        self._call_each("set_attr", id, key, value)

    def foreach_env(self, function: Callable[[Any], Any], id: Ids = None) -> list[Any]:
        """What `function(env)` returns for each env. It runs where the env does."""
        return self._call_each("apply", id, function)

    def render(self, **kwargs: object) -> list[Any]:
        return self._call_each("render", None, kwargs)

    def _time_limit(self) -> int | None:
        limits = self._call_each("time_limit", None)
        return None if None in limits else max(limits)

    def _as_columnar(self) -> ColumnarEnv:
        if has_agents(self):
            raise TypeError("These envs have many agents. Use multiagent.MultiAgentCollector.")
        if self._behaves_like(HostedVectorEnv):
            return HostedAdapter(self)
        return super()._as_columnar()

    def _set_replay(self, replay: bool | int) -> None:
        self._replay_limit = Replay.read(replay)
        self._call_each("set_replay", None, self._replay_limit)

    def _snapshot_envs(self) -> dict[str, Any]:
        return {"envs": share_equal_arrays(self._call_each("snapshot", None), {})}

    def _restore_envs(self, tree: dict[str, Any]) -> dict[int, str]:
        if "envs" not in tree:
            return self._all_inexact("it was saved from another kind of vector env")
        reasons = self._call("restore", [*range(self.env_num)], [(each,) for each in tree["envs"]])
        return {env_id: reason for env_id, reason in enumerate(reasons) if reason}


class HostedAdapter(VectorAdapter):
    """Goes from the hosts' rows straight to columns, with no info dict of its own per env."""

    def reset(self, ids: np.ndarray, **kwargs: object) -> tuple[Columns, dict[str, Any]]:
        listed = rows.check_ids(ids, self.num_envs)
        return self._first_columns(self.venv._reset(listed, kwargs), np.array(ids, np.int64))

    def _first_columns(
        self, results: Sequence[tuple[object, dict[Any, Any]]], ids: np.ndarray
    ) -> tuple[Columns, dict[str, Any]]:
        obs, infos = zip(*results, strict=True)
        info = rows.stack_infos(infos) if any(infos) else {}
        info["env_id"] = ids
        return stack(obs, self.observation_space), info

    def step(self, actions: Columns, ids: np.ndarray) -> Step:
        asked = ids.tolist()
        split = rows.split_actions(actions, self.action_space) if asked else []
        if len(split) != len(asked):
            raise rows.count_error(len(split), len(asked))
        ready, results = self.venv._step(split, asked)
        return self._step_of(results, ids if ready is asked else np.array(ready, np.int64))

    def _step_of(self, results: Sequence[Transition], ids: np.ndarray) -> Step:
        obs, rew, terminated, truncated, infos = zip(*results, strict=True)
        info = rows.stack_infos([each or {} for each in infos]) if any(infos) else {}
        info["env_id"] = ids
        columns = stack(obs, self.observation_space), rows.stack_rewards(rew, ids.tolist())
        ends = np.array(terminated), np.array(truncated)
        return read_marks(Step(ids, *columns, *ends, info, gaps=partial(rows.gaps_in, infos)))
