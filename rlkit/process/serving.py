"""The child's side: it answers requests one at a time, and ends with its parent."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from multiprocessing import reduction
from multiprocessing.connection import Connection, wait
from typing import Any
from warnings import catch_warnings

import numpy as np

from rlkit.process.resources import Resources
from rlkit.process.shipping import Failure, Notice, Packed, decode, encode

CLOSE = b""
"""The request that ends a child."""
_GRACE_SECONDS = 2.0


class Server:
    """The object in a child whose methods the parent calls."""

    def answer(self, method: str, arguments: tuple[Any, ...]) -> object:
        return getattr(self, method)(*arguments)

    def salvage(self, result: object) -> object:
        """What to send in place of a result that cannot be pickled."""
        return result

    def close(self) -> None:
        """Called as the child ends, unless it is killed."""


@dataclass
class Program:
    """What a child runs. A fork inherits it, so then `make_server` need not pickle."""

    name: str
    """For messages, such as "worker 2"."""
    make_server: Callable[[], Server] | Packed[Callable[[], Server]]
    variables: Mapping[str, str] = field(default_factory=dict)
    """Environment variables, set before the server is made."""
    shares_memory: bool = False
    """Whether large arrays cross in shared memory, on systems that have it."""
    relays_warnings: bool = False
    """Whether the child's warnings are raised in the parent, in place of being printed."""
    remark: str = ""
    """Follows the name above a traceback."""
    resources: Resources = field(default_factory=Resources)
    """Its launcher sees to them, but for PyTorch's threads, which the server sets."""

    def __getstate__(self) -> dict[str, object]:
        # Opened with the first request, when a failure can be reported to the parent.
        return {**vars(self), "make_server": Packed(self.make_server)}


class Session:
    """Answers encoded requests with encoded `(result or Failure, warnings)`, on any transport."""

    def __init__(self, program: Program) -> None:
        self._program, self._server, self._is_open = program, Server(), False

    def answer(self, request: bytes, shared: int | None = None) -> bytes:
        relays = self._program.relays_warnings
        with catch_warnings(record=True, action="default") if relays else nullcontext(()) as caught:
            outcome = self._outcome(request, shared)
        notices = [Notice.of(each.category, str(each.message)) for each in caught]
        with suppress(Exception):
            return encode((outcome, notices), shared)
        try:
            return encode((self._server.salvage(outcome), notices), shared)
        except Exception as error:
            error.add_note("All that leaves a process must be picklable, an env's `info` included.")
            return encode((self._failure(error), []))

    def close(self) -> None:
        self._server.close()

    def _outcome(self, request: bytes, shared: int | None) -> object:
        try:
            if not self._is_open:
                make = self._program.make_server
                self._server = (make.open() if isinstance(make, Packed) else make)()
                self._is_open = True
            return self._server.answer(*decode(request, shared))
        except Exception as error:
            return self._failure(error)

    def _failure(self, error: Exception) -> Failure:
        return Failure(error, f"Raised in {self._program.name}{self._program.remark}")


def serve(pipe: Connection, program: Program) -> None:
    """The main function of a child on the parent's machine."""
    _isolate()
    os.environ.update(program.variables)
    session = Session(program)
    try:
        shares = program.shares_memory and os.name == "posix"
        shared = reduction.recv_handle(pipe) if shares else None
        while (request := pipe.recv_bytes()) != CLOSE:
            pipe.send_bytes(session.answer(request, shared))
    except (EOFError, ConnectionError):
        pass  # the parent is gone
    finally:
        session.close()


def _isolate() -> None:
    """Undo what a child inherits from its parent but must not share with it."""
    # The parent's garbage is the parent's to finalise. Collected here, what is left of a Ray client
    # would take apart connections that both processes hold.
    gc.freeze()
    gc.enable()
    # Ctrl-C, `timeout` and a closing terminal signal a whole process group. The parent needs its
    # envs alive to write a checkpoint, and ends them itself afterwards.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if os.name == "posix":
        os.setpgid(0, 0)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under `nohup`
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
    # Forked children would all draw the same numbers from the global generator.
    np.random.seed()
    # torch's thread pool does not survive a fork: the first large operation would hang.
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


def _exit_with_parent(parent_id: int) -> None:
    """A closed pipe is not enough: the server may be stuck, or a sibling may hold the pipe open."""
    parent = multiprocessing.parent_process()
    sentinels = [] if parent is None else [parent.sentinel]
    while os.getppid() == parent_id and not wait(sentinels, 0):
        time.sleep(0.5)
    time.sleep(_GRACE_SECONDS)  # an idle child notices too, and closes its server properly
    os._exit(1)
