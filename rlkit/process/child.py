"""The parent's handle on one child, and what a way of running children must provide."""

import time
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from rlkit.process.serving import Program
from rlkit.process.shipping import Failure, Notice, decode, encode


class Lost(Exception):
    """The child is gone. The message completes a sentence such as "Worker 2 ..."."""


class Call:
    """A request for a method of a child's server and, once `is_done`, its `outcome`.

    That is the method's result, a `Failure` or `Lost`. A call that nobody awaits is dropped.
    """

    is_done = False
    is_setup = False
    """Whether it readies a new child, which is of no use if it fails."""
    encoded: bytes | None = None
    """The request, if it was pickled before its turn came."""
    outcome: Any = Failure(InterruptedError("The reply was lost to an interrupt."), "In the parent")

    def __init__(self, method: str, *arguments: object) -> None:
        self.method, self.arguments = method, arguments

    def result(self) -> Any:
        """What the method returned. Raises what it raised, or `Lost`."""
        if isinstance(self.outcome, Failure):
            raise self.outcome.rebuild()
        if isinstance(self.outcome, Lost):
            raise self.outcome
        return self.outcome


class Child(ABC):
    """Has one request in flight at a time.

    So neither side can block the other on a full pipe, and one stretch of shared memory serves
    both requests and replies.
    """

    handle: Any
    """What its launcher waits on."""
    whereabouts: str
    _shared: int | None = None

    def __init__(self, program: Program) -> None:
        self.name = program.name
        self.title = self.name[0].upper() + self.name[1:]
        self.calls: deque[Call] = deque()
        """Those that it owes, oldest first."""
        self.sent_at = 0.0
        self.was_warned_of = False

    def submit(self, call: Call) -> Call:
        """Queue a call, without waiting for the child. A death shows when the reply is due."""
        if not self.calls:
            self._send_call(call)
        self.calls.append(call)
        return call

    def finish_call(self, reply: bytes) -> None:
        """Give the oldest call its outcome, and send the next."""
        call = self.calls.popleft()
        notices: list[Notice] = []
        try:
            call.outcome, notices = decode(reply, self._shared)
        except Exception as error:
            error.add_note(
                "This process must be able to import the class of all that another sends it. Keep "
                "other objects out of an env's `info` and spaces."
            )
            call.outcome = Failure(error, f"While unpickling the {call.method} of {self.name}")
        finally:
            call.is_done = True
            if self.calls:
                self._send_call(self.calls[0])
        for notice in notices:
            warnings.warn(f"{self.title}: {notice.message}", notice.category(), stacklevel=2)

    def _send_call(self, call: Call) -> None:
        self._send(call.encoded or encode((call.method, call.arguments), self._shared))
        self.sent_at, self.was_warned_of = time.monotonic(), False

    @abstractmethod
    def _send(self, request: bytes) -> None: ...

    @abstractmethod
    def receive(self) -> bytes:
        """The reply, once the launcher's `wait` or `has_died` says so. Raises `Lost`."""

    def has_died(self) -> bool:
        """Whether it is gone without its launcher's `wait` showing that."""
        return False

    @abstractmethod
    def ask_to_close(self, interrupt: bool) -> None:
        """Have it end after the present call or, with `interrupt`, as on SIGTERM."""

    @abstractmethod
    def join(self, seconds: float) -> None:
        """Wait at most so long for it to close."""

    @abstractmethod
    def kill(self) -> None:
        """End it now and free what it holds. Doing so twice is harmless."""


class Launcher(Protocol):
    """A place where children run."""

    def start(self, program: Program) -> Child:
        """A new child. Does not wait for it to be ready."""

    def wait(self, children: Sequence[Child], seconds: float) -> list[Child]:
        """Those with a reply or a death to report, after waiting at most so long for one."""

    def cpus(self) -> int:
        """How many cores there are for children."""

    def close(self) -> None:
        """Called once, after its children have ended."""
