"""The parent's handle on one worker process: its requests, its health and its end."""

import contextlib
import gc
import os
import signal
import tempfile
import time
from collections import deque
from collections.abc import Callable
from multiprocessing import reduction, util
from typing import Any, NamedTuple

from rlkit.env.backends.worker import Factories, decode, encode, serve
from rlkit.env.resuming.replay import Replay

# How long a worker gets to end. An idle one is closing its envs; a busy one may be stuck.
_IDLE_SECONDS = 10.0
_BUSY_SECONDS = 2.0


class Request(NamedTuple):
    method: str
    ids: list[int]
    data: bytes
    as_step: bool = False
    """Whether it is a reset that nobody waits for, whose result comes back as a step's does."""


def name_envs(ids: list[int]) -> str:
    return f"env {ids[0]}" if len(ids) == 1 else f"envs {', '.join(map(str, ids))}"


def _shared_memory() -> int:
    """Memory with no name, which the system frees however its processes end."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rlkit-env")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def start(process: Any) -> None:
    """Start a process that calls `isolate`, with no garbage collection in it before that."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        process.start()
    finally:
        if was_enabled:
            gc.enable()


def cause_of_death(process: Any) -> str:
    process.join(_BUSY_SECONDS)
    code = process.exitcode
    if code is None:
        return "closed its pipe"
    if code >= 0:
        return f"died with exit code {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, 'a signal')} (signal {-code})"


class ChildProcess:
    """A process that runs `target(pipe, *args)`, the pipe to it, and maybe memory that both share.

    With `share`, the first thing on the pipe is the handle of that memory.
    """

    def __init__(
        self, context: Any, name: str, share: bool, target: Callable[..., None], *args: Any
    ) -> None:
        self.pipe, far_end = context.Pipe()
        # Not a daemon, because a daemon's envs could not start processes of their own.
        self.process = context.Process(target=target, args=(far_end, *args), name=name)
        self._shared: int | None = None
        # A forked worker that kept these ends open would not notice the parent's death.
        util.register_after_fork(self, ChildProcess._release)
        with far_end:
            start(self.process)
        if share:
            self._shared = _shared_memory()
            with contextlib.suppress(ConnectionError):  # A death shows when its answer is due.
                reduction.send_handle(self.pipe, self._shared, self.process.pid)

    def cause_of_death(self) -> str:
        return cause_of_death(self.process)

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self._release()

    def _release(self) -> None:
        self.pipe.close()
        if self._shared is not None:
            os.close(self._shared)
            self._shared = None


class WorkerProcess(ChildProcess):
    """Sends one request at a time, so that neither side can block the other on a full pipe."""

    def __init__(
        self, context: Any, functions: dict[int, Any], replay: Replay, share: bool
    ) -> None:
        self.ids = list(functions)
        name = f"rlkit {name_envs(self.ids)}"
        super().__init__(context, name, share, serve, Factories(functions), self.ids, replay, share)
        self.requests = deque([Request("start", self.ids, b"")])
        self.sent_at = time.monotonic()
        self.warned = False

    def submit(self, request: Request) -> None:
        self.requests.append(request)
        if len(self.requests) == 1:
            self._send()

    def _send(self) -> None:
        self.sent_at, self.warned = time.monotonic(), False
        with contextlib.suppress(ConnectionError):
            self.pipe.send_bytes(self.requests[0].data)

    def receive(self) -> tuple[Request, list[Any] | Exception] | None:
        """The oldest request with its results, or None if the worker has died."""
        if (data := self._read()) is None:
            return None
        request = self.requests.popleft()
        try:
            results = decode(data, self._shared)
        except Exception as error:
            error.add_note(f"While unpickling the {request.method} of {name_envs(request.ids)}.")
            results = error
        if self.requests:
            self._send()
        return request, results

    def _read(self) -> bytes | None:
        try:
            return self.pipe.recv_bytes()
        except (EOFError, OSError):
            return None

    @property
    def whereabouts(self) -> str:
        return f"process {self.process.pid}"

    def has_answer(self) -> bool:
        return self.pipe.poll()

    def has_died(self) -> bool:
        # An env's own child processes can hold its pipe open after its death.
        return not self.process.is_alive() and not self.has_answer()


def stop(workers: list[WorkerProcess]) -> None:
    """Let workers close their envs, and kill those that do not in time."""
    try:
        for worker in workers:
            with contextlib.suppress(OSError):
                worker.pipe.send_bytes(encode(None))
        began = time.monotonic()
        for worker in workers:
            deadline = began + (_BUSY_SECONDS if worker.requests else _IDLE_SECONDS)
            while worker.process.is_alive() and time.monotonic() < deadline:
                # An unread answer could keep the worker from ever seeing the request to close.
                with contextlib.suppress(EOFError, OSError):
                    if worker.pipe.poll():
                        worker.pipe.recv_bytes()
                worker.process.join(0.02)
    finally:
        for worker in workers:
            worker.kill()
