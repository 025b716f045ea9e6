"""A vector env whose envs run as actors of a Ray cluster."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from rlkit.env.backends.host import EnvHost
from rlkit.env.backends.hosted import EnvFn
from rlkit.env.backends.subproc import SubprocVectorEnv
from rlkit.env.backends.worker import Factories, answer, decode, encode, open_hosts
from rlkit.env.cluster import Cluster
from rlkit.env.process import Request, WorkerProcess
from rlkit.env.resuming.replay import Replay


class RayVectorEnv(SubprocVectorEnv):
    """A `SubprocVectorEnv` whose workers are Ray actors, each of which takes one core.

    It uses the cluster that this process has joined, or else joins the one at `address`.
    """

    _own: ClassVar[tuple[str, ...]] = ("_cluster",)

    def __init__(
        self,
        env_fns: Sequence[EnvFn],
        wait_num: int | None = None,
        timeout: float | None = None,
        *,
        address: str | None = None,
        step_timeout: float | None = None,
        max_restarts: int = 0,
        envs_per_worker: int = 1,
        replay: bool | int | None = None,
    ) -> None:
        self._cluster = Cluster(address)
        try:
            super().__init__(
                env_fns,
                wait_num,
                timeout,
                step_timeout=step_timeout,
                max_restarts=max_restarts,
                envs_per_worker=envs_per_worker,
                replay=replay,
            )
        except BaseException:
            self._cluster.close([])
            raise

    def _start(self, ids: Sequence[int]) -> WorkerProcess:
        functions = {env_id: self._functions[env_id] for env_id in ids}
        return _Actor(self._cluster, functions, self._replay_limit)

    def _stopper(self) -> Callable[[list[Any]], None]:
        cluster = self._cluster
        return lambda workers: cluster.close([worker.server for worker in workers])

    def _answering(self, workers: list[Any], seconds: float) -> list[Any]:
        ready = self._cluster.ready([worker.server for worker in workers], seconds)
        return [worker for worker in workers if worker.server in ready]


class _Actor(WorkerProcess):
    """A process's queue of requests, with Ray in place of the pipe."""

    def __init__(self, cluster: Cluster, functions: dict[int, Any], replay: Replay) -> None:
        self.ids, self._shared, self._cluster = list(functions), None, cluster
        start = encode(("start", Factories(functions), (self.ids, replay)))
        self.server = cluster.start(_Server, {})
        self.requests = deque([Request("start", self.ids, start)])
        self._send()

    @property
    def whereabouts(self) -> str:
        return "a Ray actor, which needs a free core to start"

    def has_died(self) -> bool:
        return False  # Ray tells of a death in place of the answer.

    def has_answer(self) -> bool:
        return bool(self._cluster.ready([self.server], 0.0))

    def _send(self) -> None:
        self.sent_at, self.warned = time.monotonic(), False
        self.server.send(self.requests[0].data)

    def _read(self) -> bytes | None:
        return self.server.receive()

    def cause_of_death(self) -> str:
        return self.server.cause_of_death

    def kill(self) -> None:
        self.server.kill()


class _Server:
    """The actor's side."""

    def __init__(self) -> None:
        self._hosts: dict[int, EnvHost] = {}

    def answer(self, request: bytes) -> bytes:
        method, first, second = decode(request)
        if method == "start":
            return encode(open_hosts(self._hosts, first, *second))
        return answer(self._hosts, method, first, second, None)

    def close(self) -> None:
        for host in self._hosts.values():
            host.close()
