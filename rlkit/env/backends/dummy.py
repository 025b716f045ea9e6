"""A vector env whose envs take turns in this process."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlkit.env import rows
from rlkit.env.agents import has_agents
from rlkit.env.backends.host import EnvHost, check_distinct
from rlkit.env.backends.hosted import EnvFn, HostedAdapter, HostedVectorEnv
from rlkit.env.protocol import ColumnarEnv
from rlkit.env.rows import Transition
from rlkit.env.sharing import SharedEnvError
from rlkit.env.step_buffer import StepBuffer
from rlkit.spaces import Columns


class DummyVectorEnv(HostedVectorEnv):
    """Steps its envs one after another. For cheap envs this beats worker processes.

    With `wait_num` or `timeout` it has the async interface, and every env is ready at once.
    `replay` is as for `make_envs`.
    """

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
            return _DummyAdapter(self)
        return super()._as_columnar()


class _DummyAdapter(HostedAdapter):
    """Copies what each env returns straight into its row of the step buffer."""

    def __init__(self, venv: DummyVectorEnv) -> None:
        super().__init__(venv)
        self._hosts, self._numbered_hosts = venv._hosts, list(enumerate(venv._hosts))
        self._actions: Columns = None  # A bound acting step fills the same arrays at every step.
        self._split: Callable[[], list[Any]] = list

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_actions": None, "_split": list}

    def restart(self, ids: np.ndarray) -> tuple[Columns, dict[str, Any]]:
        return self._first_columns([self._hosts[env].reset({}) for env in ids.tolist()], ids)

    def step_into(self, actions: Columns, steps: StepBuffer) -> None:
        if not (writers := steps.layout.row_writers) or steps.moved is not steps.all_envs:
            writers = steps.bind_rows()
        if actions is not self._actions:
            self._actions, self._split = actions, rows.splitter(actions, self.action_space)
        split = self._split()
        if len(split) != len(writers) or self.venv.is_closed:
            return super().step_into(actions, steps)
        odd: dict[int, Transition] = {}
        for env, host in self._numbered_hosts:
            # Copying makes arrays of lists and tensors, which may then fit.
            write, result = writers[env], host.advance(split[env])
            if not (write(result) or write(result := host.copied(result))):
                odd[env] = result
        if odd:
            self._put_in_new_layout(odd, steps)

    def bind_step(self, actions: Columns, steps: StepBuffer) -> Callable[[], bool]:
        """For one env, the loop of `step_into` would be a twentieth of a cheap step."""
        general = super().bind_step(actions, steps)
        if self.num_envs > 1:
            return general
        venv, (host,), (write,) = self.venv, self._hosts, steps.bind_rows()
        split = rows.splitter(actions, self.action_space)

        def step() -> bool:
            if venv.is_closed or steps.moved is not steps.all_envs:
                return general()
            if write(result := host.advance(split()[0])) or write(result := host.copied(result)):
                return False
            self._put_in_new_layout({0: result}, steps)
            return True

        return step

    def _put_in_new_layout(self, odd: dict[int, Transition], steps: StepBuffer) -> None:
        space, envs = self.observation_space, steps.all_envs
        results = [odd.get(env) or steps.transition(env, space) for env in range(len(envs))]
        steps.put_step(self._step_of(results, envs), envs)
