"""Ctrl-C, SIGTERM and SIGHUP stop a run or a sweep where it can be saved."""

import os
import select
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from types import FrameType
from typing import Any

_HANG_UP = getattr(signal, "SIGHUP", None)  # Windows has none
_ENDINGS = (signal.SIGTERM,) if _HANG_UP is None else (signal.SIGTERM, _HANG_UP)
_ECHO_SECONDS = 1.0
_NOTICE = b"\nStopping at the end of this iteration. Interrupt again to stop at once.\n"


class HeldSignals:
    """A context in which the first signal is noted, to be delivered on leaving; a second is not."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "HeldSignals":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, *_ENDINGS):
                # What is ignored, as SIGHUP is under nohup, stays so.
                # None is a handler set from outside Python, which could not be put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.received is not None and error_type is None:
            self._deliver(self.received, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == _HANG_UP:
            _drop_closed_output()
        # The shell and the system each send a SIGHUP. `timeout` sends its SIGTERM twice: to the
        # process, and then to its group.
        is_echo = number == _HANG_UP or monotonic() - self._received_at <= _ECHO_SECONDS
        if self.received is None:
            self.received, self._received_at = number, monotonic()
            with suppress(OSError):  # print() may be in mid-call, and is not reentrant
                os.write(2, _NOTICE)
        elif number == signal.SIGINT or not is_echo:
            self._deliver(number, frame)

    def _deliver(self, number: int, frame: FrameType | None) -> None:
        if not callable(handler := self._previous[number]):
            # The default action would kill the process without closing envs or shared memory.
            raise SystemExit(128 + number)
        handler(number, frame)


@contextmanager
def exiting_cleanly() -> Iterator[None]:
    """SIGTERM and SIGHUP raise `SystemExit`, once, where they would have killed the process."""
    is_leaving = False

    def leave(number: int, _: FrameType | None) -> None:
        nonlocal is_leaving
        if number == _HANG_UP:
            _drop_closed_output()
        if not is_leaving:  # another would cut the cleaning up short
            is_leaving = True
            raise SystemExit(128 + number)

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in _ENDINGS:
                if signal.getsignal(number) == signal.SIG_DFL:
                    restore.callback(signal.signal, number, signal.signal(number, leave))
        yield


def _drop_closed_output() -> None:
    """Printing to a terminal that has gone would raise, in the user's code too, before the save."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLHUP | select.POLLERR)
    with open(os.devnull, "wb") as nowhere:
        for descriptor, _ in outputs.poll(0):
            os.dup2(nowhere.fileno(), descriptor)
