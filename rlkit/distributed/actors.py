"""Workers as actors of a Ray cluster."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rlkit.distributed.backend import Lost
from rlkit.distributed.worker import RolloutWorker, answer
from rlkit.env.backends.worker import decode, encode
from rlkit.env.cluster import Cluster, RemoteServer


class Server:
    """The actor's side."""

    def __init__(self) -> None:
        torch.set_num_threads(1)
        self._worker = RolloutWorker()

    def answer(self, request: bytes) -> bytes:
        return answer(self._worker, decode(request), encode)

    def close(self) -> None:
        self._worker.close()


class Actor:
    def __init__(self, server: RemoteServer) -> None:
        self.server = server

    def send(self, request: Any) -> None:
        self.server.send(encode(request))

    def receive(self) -> Any:
        if (reply := self.server.receive()) is None:
            raise Lost(self.server.cause_of_death)
        return decode(reply)

    def kill(self) -> None:
        self.server.kill()


class RayBackend:
    def __init__(self, address: str | None) -> None:
        self._cluster = Cluster(address)

    def start(self, name: str, variables: Mapping[str, str]) -> Actor:
        return Actor(self._cluster.start(Server, variables))

    def ready(self, links: Sequence[Actor], seconds: float) -> list[Actor]:
        ready = self._cluster.ready([link.server for link in links], seconds)
        return [link for link in links if link.server in ready]

    def close(self, links: Sequence[Actor]) -> None:
        self._cluster.close([link.server for link in links])
