"""Supervises children: takes in their replies, notices hangs and deaths, and leaves none behind."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import closing, suppress
from multiprocessing.util import Finalize
from time import monotonic
from typing import Any, ClassVar, NamedTuple

from rlkit.errors import EnvWorkerError
from rlkit.process.child import Call, Child, Launcher, Lost
from rlkit.process.serving import Program
from rlkit.process.shipping import Failure

_POLL_SECONDS = 0.25
_SECONDS_TO_CLOSE = 10.0


class Patience(NamedTuple):
    """The seconds that a call may take before there is a warning, and before its child is lost."""

    task: str
    """Such as "step of env 3"."""
    warn_after: float
    limit: float


class Pool:
    """Owns a launcher and its children, which end on `close`, on garbage collection and at exit.

    Args:
        grace: The seconds that a busy child then has to finish its call, before it is killed.
        interrupts: Whether it is first sent SIGTERM.
    """

    def __init__(self, launcher: Launcher, grace: float = 2.0, interrupts: bool = False) -> None:
        self.launcher = launcher
        self.children: list[Child] = []
        self._poll_seconds = _POLL_SECONDS
        # It never runs in a forked child, and must not keep this object alive.
        self._stop = Finalize(self, _stop, (launcher, self.children, grace, interrupts), None, 10)

    @property
    def is_closed(self) -> bool:
        return not self._stop.still_active()

    def start(self, program: Program) -> Child:
        self.children.append(self.launcher.start(program))
        return self.children[-1]

    def dismiss(self, child: Child) -> None:
        """End a child that has done its work."""
        _end(self.launcher, [child], 0.0, False)
        self.children.remove(child)

    def poll(self, seconds: float = math.inf) -> None:
        """Wait briefly, and at most so long, for replies; then check on those that owe one."""
        self._check_open()
        busy = [child for child in self.children if child.calls]
        ready = self.launcher.wait(busy, min(seconds, self._poll_seconds))
        now = monotonic()
        for child in busy:
            is_late = now - child.sent_at > self._poll_seconds
            if child in ready or (is_late and child.has_died()):
                self._take_reply(child)
            elif is_late:
                self._check_delay(child, now - child.sent_at)

    def wait(self, calls: Collection[Call]) -> None:
        for call in calls:
            while not call.is_done:
                self.poll()

    def results(self, calls: Collection[Call]) -> list[Any]:
        """Wait for all of the calls, and return their results or raise the first's error."""
        self.wait(calls)
        return [call.result() for call in calls]

    def close(self) -> None:
        self._stop()

    def _check_open(self) -> None:
        if self.is_closed:
            raise ValueError("These workers have been closed.")

    def _take_reply(self, child: Child) -> None:
        try:
            reply = child.receive()
        except Lost as lost:
            return self._lose(child, lost)
        except BaseException:  # a reply that is half read leaves no way to stay in step
            child.kill()
            self.close()
            raise
        call = child.calls[0]
        child.finish_call(reply)
        if call.is_setup and isinstance(call.outcome, Failure):
            self.close()
            raise call.outcome.rebuild()

    def _check_delay(self, child: Child, waited: float) -> None:
        patience = self._patience(child)
        if waited > patience.warn_after and not child.was_warned_of:
            child.was_warned_of = True
            report = f"The {patience.task} has taken {waited:.1f} s so far ({child.whereabouts})."
            warnings.warn(report + self._advice(), RuntimeWarning, stacklevel=2)
        if waited > patience.limit and not self.launcher.wait([child], 0.0):
            self._lose(child, Lost(self._lateness(child, waited)))

    def _patience(self, child: Child) -> Patience:
        """For the call that it is working on. By default, that may take as long as it likes."""
        return Patience(child.calls[0].method, math.inf, math.inf)

    def _advice(self) -> str:
        """What ends the warning of a slow call."""
        return ""

    def _lateness(self, child: Child, waited: float) -> str:
        """Why a child whose call is past its limit is lost."""
        return f"did not answer in {waited:.0f} s ({child.whereabouts})"

    def _lose(self, child: Child, lost: Lost) -> None:
        for call in child.calls:
            call.outcome, call.is_done = lost, True
        child.kill()


class RestartingPool(Pool, ABC):
    """A fixed number of children. One that dies or hangs is replaced, and its calls are repeated.

    One loss more than `max_restarts` closes the pool, and raises `EnvWorkerError`.
    """

    _keywords: ClassVar[tuple[str, str]]
    """What the user calls `timeout` and `max_restarts`."""

    def __init__(
        self, launcher: Launcher, count: int, timeout: float | None, max_restarts: int
    ) -> None:
        super().__init__(launcher)
        self.timeout, self.max_restarts = timeout, max_restarts
        self.replaced: list[int] = []
        """The index of the child at each restart so far."""
        self._poll_seconds = min(_POLL_SECONDS, timeout or math.inf)
        try:
            for index in range(count):
                self.start(self._program(index))
                self._set_up(index, [])
        except BaseException:
            self.close()
            raise

    def submit(self, index: int, call: Call) -> Call:
        self._check_open()
        return self.children[index].submit(call)

    @abstractmethod
    def _program(self, index: int) -> Program: ...

    @abstractmethod
    def _setup_calls(self, index: int) -> list[Call]:
        """Those that bring a new child up to date."""

    @abstractmethod
    def _patience(self, child: Child) -> Patience: ...

    def _hand_over(self, index: int, owed: list[Call]) -> None:
        """Adapt the calls that a lost child owed, before they go to its successor."""

    def _set_up(self, index: int, owed: list[Call]) -> None:
        for call in self._setup_calls(index):
            self.children[index].submit(call).is_setup = True
        for call in owed:
            self.children[index].submit(call)

    def _advice(self) -> str:
        return "" if self.timeout else f" Set {self._keywords[0]} to give up on one that is stuck."

    def _lateness(self, child: Child, waited: float) -> str:
        limit = f"{self._keywords[0]}={self.timeout:g}"
        return f"did not answer within {limit} s, nor in {waited:.1f} s"

    def _lose(self, child: Child, lost: Lost) -> None:
        index = self.children.index(child)
        report = f"{child.title} {lost} (in {child.calls[0].method})."
        owed = [call for call in child.calls if not call.is_setup]
        child.kill()
        if len(self.replaced) >= self.max_restarts:
            self.close()
            raise EnvWorkerError(
                f"{report} The limit of {self._keywords[1]}={self.max_restarts} is used up. Raise "
                "it to replace more dead workers and go on."
            )
        self.replaced.append(index)
        self.children[index] = self.launcher.start(self._program(index))
        self._hand_over(index, owed)
        self._set_up(index, owed)
        count = f"restart {len(self.replaced)} of {self.max_restarts}"
        report += f" It is replaced ({count}), and its open episodes are lost."
        warnings.warn(report, RuntimeWarning, stacklevel=2)


def _stop(launcher: Launcher, children: list[Child], grace: float, interrupts: bool) -> None:
    with closing(launcher):
        _end(launcher, children, grace, interrupts)


def _end(launcher: Launcher, children: list[Child], grace: float, interrupts: bool) -> None:
    """Let children close their servers, and kill those that do not in time."""
    try:
        with suppress(ConnectionError):  # the cluster may have gone first, as at exit
            for child in children:
                child.ask_to_close(interrupts and bool(child.calls))
            busy, deadline = [child for child in children if child.calls], monotonic() + grace
            while busy and (left := deadline - monotonic()) > 0:
                ready = launcher.wait(busy, min(left, _POLL_SECONDS))
                for child in [each for each in busy if each in ready or each.has_died()]:
                    busy.remove(child)
                    with suppress(Lost):
                        child.receive()  # an unread reply could keep it from its next request
            deadline = monotonic() + _SECONDS_TO_CLOSE
            for child in children:
                if child not in busy:
                    child.join(max(0.0, deadline - monotonic()))
    finally:
        for child in children:
            child.kill()
