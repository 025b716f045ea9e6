"""Workers as processes on this machine. Large arrays cross in shared memory, both ways."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Mapping, Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from rlkit.distributed.backend import Lost
from rlkit.distributed.worker import RolloutWorker, answer
from rlkit.env.backends.worker import decode, encode, isolate
from rlkit.env.process import ChildProcess

_SECONDS_TO_CLOSE = 10.0


class Process(ChildProcess):
    """Requests and replies take turns, so one stretch of shared memory serves both."""

    def __init__(self, context: Any, name: str, variables: Mapping[str, str]) -> None:
        super().__init__(context, name, os.name == "posix", serve, dict(variables))
        self.is_busy = False

    def send(self, request: Any) -> None:
        data = encode(request, self._shared)
        self.is_busy = True
        with contextlib.suppress(ConnectionError):
            self.pipe.send_bytes(data)

    def receive(self) -> Any:
        data = None
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                data = self.pipe.recv_bytes()
        if data is None:
            raise Lost(self.cause_of_death())
        self.is_busy = False
        return decode(data, self._shared)


class LocalBackend:
    def __init__(self, context: str | None) -> None:
        if context not in (None, *(methods := multiprocessing.get_all_start_methods())):
            raise ValueError(f"context must be None or one of {methods}, got {context!r}.")
        self._context = multiprocessing.get_context(context)

    def start(self, name: str, variables: Mapping[str, str]) -> Process:
        return Process(self._context, name, variables)

    def ready(self, links: Sequence[Process], seconds: float) -> list[Process]:
        readable = wait([link.pipe for link in links], seconds)
        # An env's own child processes can hold a dead worker's pipe open.
        return [link for link in links if link.pipe in readable or not link.process.is_alive()]

    def close(self, links: Sequence[Process]) -> None:
        try:
            idle = [link for link in links if not link.is_busy and not link.pipe.closed]
            for link in idle:
                link.send(None)
            deadline = time.monotonic() + _SECONDS_TO_CLOSE
            for link in idle:
                link.process.join(max(0.0, deadline - time.monotonic()))
        finally:
            for link in links:
                link.kill()


def serve(pipe: Connection, variables: dict[str, str]) -> None:
    """The worker's side."""
    isolate()
    os.environ.update(variables)
    torch.set_num_threads(1)
    worker = RolloutWorker()
    try:
        shared = reduction.recv_handle(pipe) if os.name == "posix" else None
        while (request := decode(pipe.recv_bytes(), shared)) is not None:
            pipe.send_bytes(answer(worker, request, lambda reply: encode(reply, shared)))
    except (EOFError, ConnectionError):
        pass  # The parent is gone.
    finally:
        worker.close()
