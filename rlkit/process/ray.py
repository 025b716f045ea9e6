"""Children as actors of a Ray cluster, each of which reserves its program's resources."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

from rlkit.extras import require
from rlkit.process.child import Child, Lost
from rlkit.process.serving import Program, Session
from rlkit.process.shipping import decode, encode


class _Actor(Session):
    def __init__(self, program: bytes) -> None:
        super().__init__(*decode(program))


def _connected_ray() -> Any:
    """Without a connection, most of Ray's functions would start a cluster."""
    ray = require("ray", "ray", "Running on Ray")
    if not ray.is_initialized():
        raise ConnectionError("This process has left its Ray cluster. Call ray.shutdown() last.")
    return ray


class RayChild(Child):
    """`handle` refers to the reply that is due."""

    whereabouts = "a Ray actor, which cannot start until a node has its CPUs and GPUs free"

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        variables = dict(program.variables)
        options = {"runtime_env": {"env_vars": variables}} if variables else {}
        cpus, gpus = program.resources.cpus, program.resources.gpus
        actor_class = _connected_ray().remote(num_cpus=cpus, num_gpus=gpus, **options)(_Actor)
        self._actor = actor_class.remote(encode((program,)))
        self._closing: object = None
        self._is_killed = False

    def _send(self, request: bytes) -> None:
        _connected_ray()
        self.handle = self._actor.answer.remote(request)

    def receive(self) -> bytes:
        ray = _connected_ray()
        try:
            return ray.get(self.handle)
        except ray.exceptions.RayError as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            raise Lost(f"was lost by Ray ({lines[-1][:300] if lines else repr(error)})") from None

    def ask_to_close(self, interrupt: bool) -> None:
        if interrupt:
            self.kill()  # Ray has no gentler way
        elif not self._is_killed:
            with suppress(_connected_ray().exceptions.RayError):
                self._closing = self._actor.close.remote()

    def join(self, seconds: float) -> None:
        if self._closing is not None:
            _connected_ray().wait([self._closing], timeout=seconds)

    def kill(self) -> None:
        self.calls.clear()
        self._is_killed = True
        with suppress(ConnectionError):  # its actors ended with the connection
            _connected_ray().kill(self._actor)


class RayLauncher:
    """One user's hold on this process's connection to Ray. It never starts a cluster.

    A connection that the caller made is used and left open. Otherwise the first hold connects to
    `address`, or to the cluster that Ray finds by itself, and the last one disconnects.

    Raises:
        ConnectionError: No cluster is running there.
        ValueError: This process has joined another cluster.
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
            if address in (None, "auto") and os.environ.get("RAY_ADDRESS") == "local":
                raise ValueError(
                    "RAY_ADDRESS=local asks for a new Ray cluster, and rlkit starts none. Unset "
                    "it, give the address= of a running cluster, or call ray.init() first."
                )
            try:
                ray.init(address=address or "auto")
            except ConnectionError as error:
                where = f"at {address}" if address else "running"
                raise ConnectionError(
                    f"There is no Ray cluster {where}, and rlkit starts none. Give the address= "
                    "of yours, or call ray.init() first."
                ) from error
            RayLauncher._is_ours, RayLauncher._address = True, address
        else:
            present = ray.get_runtime_context().gcs_address
            if address not in (None, "auto", RayLauncher._address, present):
                raise ValueError(
                    f"address is {address!r}, but this process has already joined the Ray cluster "
                    f"at {present}. Leave address out to use that one."
                )
        RayLauncher._holds += 1

    def start(self, program: Program) -> Child:
        return RayChild(program)

    def wait(self, children: Sequence[Child], seconds: float) -> list[Child]:
        ray, due = _connected_ray(), [child.handle for child in children]
        if not due or not ray.wait(due, num_returns=1, timeout=seconds)[0]:
            return []
        done = ray.wait(due, num_returns=len(due), timeout=0)[0]
        return [child for child in children if child.handle in done]

    def cpus(self) -> int:
        return int(_connected_ray().cluster_resources().get("CPU", 0))

    def close(self) -> None:
        RayLauncher._holds -= 1
        if not RayLauncher._holds and RayLauncher._is_ours:
            RayLauncher._is_ours, RayLauncher._address = False, None
            self._ray.shutdown()
