"""Holds Ctrl-C and SIGTERM back until an iteration ends, where the run can be saved."""

import os
import signal
import threading
from contextlib import suppress
from time import monotonic
from types import FrameType
from typing import Any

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
            for number in (signal.SIGINT, signal.SIGTERM):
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
        if self.received is not None:
            # `timeout` sends its SIGTERM twice: to the process, and then to its group.
            if number == signal.SIGINT or monotonic() - self._received_at > _ECHO_SECONDS:
                self._deliver(number, frame)
            return
        self.received, self._received_at = number, monotonic()
        # print() may be in mid-call under this handler, and is not reentrant.
        with suppress(OSError):
            os.write(2, _NOTICE)

    def _deliver(self, number: int, frame: FrameType | None) -> None:
        handler = self._previous[number]
        if not callable(handler):
            # The default action would kill the process without closing envs or shared memory.
            raise SystemExit(128 + number)
        handler(number, frame)
