"""Calls to a fixed number of workers, any of which may die or hang and is then replaced."""

import contextlib
import multiprocessing.util
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rlkit.distributed.backend import Backend, Link, Lost
from rlkit.env.backends.worker import Failure
from rlkit.errors import EnvWorkerError

Request = tuple[str, tuple[Any, ...]]

_POLL_SECONDS = 0.25
_WARN_SECONDS = 60.0
# Starting means imports, and on a cluster a wait for a free core, whatever the user's timeout.
_SECONDS_TO_START = 120.0
_SECONDS_TO_FINISH = 2.0


class Call:
    """A request and, once `is_done`, what came of it. One that nobody awaits is simply dropped."""

    def __init__(self, worker: int, request: Request, is_setup: bool = False) -> None:
        self.worker, self.request, self.is_setup = worker, request, is_setup
        self.is_done = False
        self.outcome: Any = None

    def result(self) -> Any:
        if isinstance(self.outcome, Failure):
            raise self.outcome.rebuild()
        return self.outcome


class Pool:
    """Each worker answers its calls in order. Workers are counted from 0 here, from 1 by users.

    `setup(worker, restarts)` gives the requests that bring a new worker up to date. The calls
    that a lost worker owed are then put to its successor.
    """

    def __init__(
        self,
        backend: Backend,
        count: int,
        setup: Callable[[int, int], Iterable[Request]],
        variables: Mapping[str, str],
        timeout: float | None,
        max_restarts: int,
    ) -> None:
        self.timeout, self.max_restarts = timeout, max_restarts
        self.lost: list[int] = []
        """The worker of each restart so far."""
        self.restarts = 0
        """Also counts those before a resume, so that no successor repeats another's seeds."""
        self._backend, self._setup, self._variables = backend, setup, variables
        self._links: list[Link] = []
        self._calls: list[deque[Call]] = [deque() for _ in range(count)]
        self._sent_at = [0.0] * count
        self._warned: set[int] = set()
        # Also runs on garbage collection and at exit, and never in a forked child.
        self._stop = multiprocessing.util.Finalize(self, backend.close, (self._links,), None, 10)
        try:
            for worker in range(count):
                self._links.append(backend.start(f"rlkit worker {worker + 1}", variables))
                self._prepare(worker, [])
        except BaseException:
            self._stop()
            raise

    @property
    def healthy(self) -> int:
        """How many workers are not known to be lost, or still starting."""
        return sum(not (calls and calls[0].is_setup) for calls in self._calls)

    @property
    def is_closed(self) -> bool:
        return not self._stop.still_active()

    def submit(self, worker: int, method: str, *arguments: Any) -> Call:
        if not self._stop.still_active():
            raise ValueError("These workers have been closed.")
        call, calls = Call(worker, (method, arguments)), self._calls[worker]
        if not calls:
            self._send(call)
        calls.append(call)
        return call

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """What a method of every worker returns."""
        return self.results([self.submit(w, method, *arguments) for w in range(len(self._calls))])

    def results(self, calls: list[Call]) -> list[Any]:
        while not all(call.is_done for call in calls):
            self.poll()
        return [call.result() for call in calls]

    def poll(self, seconds: float = _POLL_SECONDS) -> None:
        """Take in the replies that come within so long, and look after the workers that owe one."""
        if not self._stop.still_active():
            raise ValueError("These workers have been closed.")
        busy = [worker for worker, calls in enumerate(self._calls) if calls]
        now = time.monotonic()
        ready = self._backend.ready([self._links[worker] for worker in busy], seconds)
        for worker in busy:
            if self._links[worker] in ready:
                self._take_reply(worker)
            else:
                self._check_delay(worker, now - self._sent_at[worker])

    def close(self) -> None:
        """A worker in mid-fragment gets a moment to finish, so that it can close its envs."""
        if not self._stop.still_active():
            return
        try:
            busy = [link for link, calls in zip(self._links, self._calls, strict=True) if calls]
            deadline = time.monotonic() + _SECONDS_TO_FINISH
            while busy and (left := deadline - time.monotonic()) > 0:
                for link in self._backend.ready(busy, left):
                    busy.remove(link)
                    with contextlib.suppress(Lost):
                        link.receive()
        finally:
            self._stop()

    def _send(self, call: Call) -> None:
        self._links[call.worker].send(call.request)
        self._sent_at[call.worker] = time.monotonic()
        self._warned.discard(call.worker)

    def _prepare(self, worker: int, owed: list[Call]) -> None:
        setup = [Call(worker, request, True) for request in self._setup(worker, self.restarts)]
        self._calls[worker] = deque([*setup, *owed])
        self._send(setup[0])

    def _take_reply(self, worker: int) -> None:
        calls = self._calls[worker]
        try:
            outcome, notices = self._links[worker].receive()
        except Lost as lost:
            self._replace(worker, str(lost))
            return
        except BaseException:
            # A reply that is half read, or unreadable, leaves no way to stay in step.
            self._stop()
            raise
        call = calls.popleft()
        call.outcome, call.is_done = outcome, True
        if call.is_setup and isinstance(outcome, Failure):
            self.close()
            raise outcome.rebuild()
        if calls:
            self._send(calls[0])
        for category, message in notices:
            warnings.warn(f"Worker {worker + 1}: {message}", category, stacklevel=2)

    def _check_delay(self, worker: int, waited: float) -> None:
        is_starting, limit = self._calls[worker][0].is_setup, self.timeout
        if limit is not None and is_starting:
            limit = max(limit, _SECONDS_TO_START)
        if limit is not None and waited > limit:
            what = "start" if is_starting else "answer"
            self._replace(worker, f"did not {what} within {limit:g} s (see worker_timeout)")
        elif waited > _WARN_SECONDS and worker not in self._warned:
            self._warned.add(worker)
            advice = " On a cluster, each worker waits for a free core." if is_starting else ""
            warnings.warn(
                f"Worker {worker + 1} has not answered for {waited:.0f} s.{advice}",
                RuntimeWarning,
                stacklevel=2,
            )

    def _replace(self, worker: int, cause: str) -> None:
        report = f"Worker {worker + 1} {cause}."
        owed = [call for call in self._calls[worker] if not call.is_setup]
        self._calls[worker].clear()
        self._links[worker].kill()
        if len(self.lost) >= self.max_restarts:
            self.close()
            raise EnvWorkerError(
                f"{report} The limit of worker_restarts={self.max_restarts} is used up."
            )
        self.lost.append(worker)
        self.restarts += 1
        self._links[worker] = self._backend.start(f"rlkit worker {worker + 1}", self._variables)
        self._prepare(worker, owed)
        warnings.warn(
            f"{report} It is replaced (restart {len(self.lost)} of {self.max_restarts}), and its "
            "open episodes are lost.",
            RuntimeWarning,
            stacklevel=2,
        )
