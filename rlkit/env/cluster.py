"""The way to a Ray cluster: joining it, and actors that answer one request at a time."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from rlkit.extras import require

_SECONDS_TO_CLOSE = 10.0


class RemoteServer:
    """An actor with the methods `answer(bytes) -> bytes` and `close()`."""

    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self.actor = ray, actor
        self.reply: Any = None
        """The reference to the reply that is due."""
        self.cause_of_death = ""

    def send(self, request: bytes) -> None:
        self.reply = self.actor.answer.remote(request)

    def receive(self) -> bytes | None:
        """None if the actor has died."""
        reply, self.reply = self.reply, None
        try:
            return self._ray.get(reply)
        except self._ray.exceptions.RayError as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            self.cause_of_death = f"was lost by Ray ({lines[-1][:300] if lines else repr(error)})"
            return None

    def kill(self) -> None:
        if self._ray.is_initialized():
            self._ray.kill(self.actor)


class Cluster:
    """One user's hold on this process's connection to Ray. It never starts a cluster.

    A connection that the caller made is used and left open. Otherwise the first hold connects to
    `address`, or to the cluster that Ray finds by itself, and the last one disconnects.
    """

    _holds: ClassVar[int] = 0
    _is_ours: ClassVar[bool] = False
    _address: ClassVar[str | None] = None

    def __init__(self, address: str | None) -> None:
        if not isinstance(address, str | None) or address in ("", "local"):
            raise ValueError(
                f"address must be that of a running Ray cluster, such as 'host:6379', not "
                f"{address!r}. To use this machine alone, call ray.init() first."
            )
        ray = self._ray = require("ray", "ray", "Running on Ray")
        if not ray.is_initialized():
            try:
                ray.init(address=address or "auto")
            except ConnectionError as error:
                where = f"at {address}" if address else "running"
                raise ConnectionError(
                    f"There is no Ray cluster {where}, and rlkit starts none. Give the address= "
                    "of yours, or call ray.init() first."
                ) from error
            Cluster._is_ours, Cluster._address = True, address
        else:
            present = ray.get_runtime_context().gcs_address
            if address not in (None, "auto", Cluster._address, present):
                raise ValueError(
                    f"address is {address!r}, but this process has already joined the Ray cluster "
                    f"at {present}. Leave address out to use that one."
                )
        Cluster._holds += 1
        self._is_held = True

    def cpus(self) -> int:
        return int(self._ray.cluster_resources().get("CPU", 0))

    def start(self, server: type, variables: Mapping[str, str]) -> RemoteServer:
        options = {"runtime_env": {"env_vars": dict(variables)}} if variables else {}
        actor = self._ray.remote(num_cpus=1, **options)(server).remote()
        return RemoteServer(self._ray, actor)

    def ready(self, servers: Sequence[RemoteServer], seconds: float) -> list[RemoteServer]:
        due = [server.reply for server in servers]
        if not due or not self._ray.wait(due, num_returns=1, timeout=seconds)[0]:
            return []
        done = self._ray.wait(due, num_returns=len(due), timeout=0)[0]
        return [server for server in servers if server.reply in done]

    def close(self, servers: Sequence[RemoteServer]) -> None:
        """End these actors, letting the idle ones close their envs first, and give up the hold."""
        if not self._is_held:
            return
        ray, self._is_held = self._ray, False
        try:
            if ray.is_initialized():
                with contextlib.suppress(ray.exceptions.RayError):
                    closing = [each.actor.close.remote() for each in servers if each.reply is None]
                    if closing:
                        ray.wait(closing, num_returns=len(closing), timeout=_SECONDS_TO_CLOSE)
                for server in servers:
                    server.kill()
        finally:
            Cluster._holds -= 1
            if not Cluster._holds and Cluster._is_ours:
                Cluster._is_ours, Cluster._address = False, None
                ray.shutdown()
