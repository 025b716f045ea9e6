"""A vector env whose envs take turns in this process."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from rlkit.env import rows
from rlkit.env.agents import has_agents
from rlkit.env.backends.host import EnvHost, Transition, check_distinct
from rlkit.env.backends.hosted import EnvFn, HostedAdapter, HostedVectorEnv
from rlkit.env.protocol import ColumnarEnv, Step
from rlkit.env.sharing import SharedEnvError
from rlkit.spaces import Columns, stack

_INT64 = np.dtype(np.int64)
# The columns of one false and one true flag, which all steps share.
_FLAGS = (np.frombuffer(b"\0", bool), np.frombuffer(b"\1", bool))


class DummyVectorEnv(HostedVectorEnv):
    """Steps its envs one after another. For cheap envs this beats worker processes.

    With `wait_num` or `timeout` it has the async interface, and every env is ready at once.
    `replay` is as for `make_envs`.
    """

    _own: ClassVar[tuple[str, ...]] = ("_hosts",)

    def __init__(
        self,
        env_fns: Sequence[EnvFn],
        wait_num: int | None = None,
        timeout: float | None = None,
        *,
        replay: bool | int | None = None,
    ) -> None:
        super().__init__(env_fns, wait_num, timeout, replay)
        self._hosts: list[EnvHost] = []
        try:
            for env_id, make in enumerate(env_fns):
                self._hosts.append(EnvHost(make, env_id, self._replay_limit))
            check_distinct(self._hosts)
        except SharedEnvError:
            raise
        except BaseException:
            self.close()
            raise
        self._read_spaces()

    def _call(self, method: str, ids: list[int], arguments: list[tuple[Any, ...]]) -> list[Any]:
        hosts = self._hosts
        return [getattr(hosts[i], method)(*each) for i, each in zip(ids, arguments, strict=True)]

    def _step(self, actions: list[Any], ids: list[int]) -> tuple[list[int], list[Transition]]:
        self._check_open()
        if self.is_async and not ids:
            raise ValueError("No env is being stepped, so there is nothing to wait for.")
        hosts = self._hosts
        return ids, [hosts[env_id].step(actions[row]) for row, env_id in enumerate(ids)]

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            for host in self._hosts:
                host.close()

    def _as_columnar(self) -> ColumnarEnv:
        if self._behaves_like(HostedVectorEnv) and not has_agents(self):
            return _SingleAdapter(self) if self.env_num == 1 else _DummyAdapter(self)
        return super()._as_columnar()


class _DummyAdapter(HostedAdapter):
    def __init__(self, venv: DummyVectorEnv) -> None:
        super().__init__(venv)
        self._steppers = [] if venv.is_async else [host.step for host in venv._hosts]

    def steppers(self) -> Sequence[Callable[[Any], Transition]]:
        return () if self.venv.is_closed else self._steppers


class _SingleAdapter(_DummyAdapter):
    """One env, as off-policy training has: transposing rows would cost as much as a cheap step."""

    def __init__(self, venv: DummyVectorEnv) -> None:
        super().__init__(venv)
        self._host = venv._hosts[0]

    def restart(self, ids: np.ndarray) -> tuple[Columns, dict[str, Any]] | None:
        if ids.tolist() != [0] or self.venv.is_closed:
            return super().restart(ids)
        obs, info = self._host.reset({})
        columns = rows.stack_infos([info]) if info else {}
        columns["env_id"] = ids
        return stack([obs], self.observation_space), columns

    def step(self, actions: Columns, ids: np.ndarray) -> Step:
        if type(actions) is np.ndarray and actions.dtype is _INT64 and actions.ndim == 1:
            split = actions.tolist()
        else:
            split = rows.split_actions(actions, self.action_space) if len(ids) else []
        if len(split) != 1 or not len(ids) or self.venv.is_closed:
            return super().step(actions, ids)
        return self.columns((self._host.step(split[0]),), ids)

    def columns(self, results: Sequence[Transition], ids: np.ndarray) -> Step:
        obs, reward, terminated, truncated, info = results[0]
        if type(reward) is float:
            rew = np.empty(1)
            rew[0] = reward
        else:
            rew = reward[None]
        fields = (
            ids,
            obs[None] if type(obs) is np.ndarray else stack([obs], self.observation_space),
            rew,
            _FLAGS[terminated],
            _FLAGS[truncated],
            {**rows.stack_infos([info]), "env_id": ids} if info else {"env_id": ids},
            None,
            None,
            None,
        )
        return tuple.__new__(Step, fields)  # Skips a constructor that is written in Python.
