"""The worker's side of a subprocess vector env, and the messages that both sides exchange."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import numpy as np

from rlkit.env.backends.host import EnvHost, check_distinct
from rlkit.env.resuming.replay import Replay

# A smaller array crosses the pipe in less time than two more system calls take.
_SHARED_FROM_BYTES = 8192
_GRACE_SECONDS = 2.0


class Factories:
    """Env functions on their way to a worker. A fork inherits them, so nothing need pickle."""

    def __init__(self, functions: dict[int, Callable[[], Any]]) -> None:
        self._functions: Any = functions

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(self._functions)

    def __setstate__(self, pickled: bytes) -> None:
        # Opened later, when a failure can be reported to the parent.
        self._functions = pickled

    def open(self) -> dict[int, Callable[[], Any]]:
        pickled = isinstance(self._functions, bytes)
        return pickle.loads(self._functions) if pickled else self._functions


def encode(message: Any, shared: int | None = None) -> bytes:
    """Pickle a message, leaving its large arrays in the shared memory with descriptor `shared`.

    Each array carries its own shape and dtype, so none is ever cast or broadcast to fit a slot.
    """
    large: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if shared is None or buffer.raw().nbytes < _SHARED_FROM_BYTES:
            return True
        large.append(buffer.raw())
        return False

    try:
        body = pickle.dumps(message, 5, buffer_callback=in_band)
    except (pickle.PicklingError, AttributeError, TypeError):  # Lambdas and local classes.
        large.clear()
        body = cloudpickle.dumps(message, 5, buffer_callback=in_band)
    offset = 0
    for view in large:
        while shared is not None and view.nbytes:
            written = os.pwrite(shared, view, offset)
            view, offset = view[written:], offset + written
    return pickle.dumps(([view.nbytes for view in large], body), 5)


def decode(data: bytes, shared: int | None = None) -> Any:
    sizes, body = pickle.loads(data)
    buffers, offset = [np.empty(size, np.uint8) for size in sizes], 0
    for buffer in buffers:
        view = memoryview(buffer.data)
        while shared is not None and view.nbytes:
            read = os.preadv(shared, [view], offset)
            view, offset = view[read:], offset + read
    return pickle.loads(body, buffers=buffers)


class Failure:
    """An exception on its way to the parent, which may be unable to rebuild it."""

    def __init__(self, error: BaseException, env_id: int) -> None:
        self.note = f"Raised by env {env_id} in its worker process:\n" + "".join(
            traceback.format_exception(error)
        )
        self.summary = f"{type(error).__name__}: {error}"
        self.pickled = b""
        with contextlib.suppress(Exception):
            self.pickled = cloudpickle.dumps(error)

    def rebuild(self) -> Exception:
        try:
            error = pickle.loads(self.pickled)
        except Exception:
            error = RuntimeError(self.summary)
        error.add_note(self.note)
        return error


def serve(
    pipe: Connection, factories: Factories, ids: list[int], replay: Replay, share: bool
) -> None:
    """Host envs and answer `(method, ids, arguments)` requests until told to close."""
    isolate()
    hosts: dict[int, EnvHost] = {}
    try:
        shared = reduction.recv_handle(pipe) if share else None
        failures = open_hosts(hosts, factories, ids, replay)
        pipe.send_bytes(encode(failures))
        if failures:
            return
        while (request := decode(pipe.recv_bytes())) is not None:
            pipe.send_bytes(answer(hosts, *request, shared))  # type: ignore[call-arg]
    except (EOFError, ConnectionError):
        pass  # The parent is gone.
    finally:
        for host in hosts.values():
            host.close()


def open_hosts(
    hosts: dict[int, EnvHost], factories: Factories, ids: list[int], replay: Replay
) -> list[Failure]:
    """Make the envs, and return the answer to the request "start"."""
    env_id = ids[0]
    try:
        for env_id, make in factories.open().items():
            hosts[env_id] = EnvHost(make, env_id, replay)
        check_distinct(hosts.values())
    except Exception as error:
        return [Failure(error, env_id)]
    return []


def answer(
    hosts: dict[int, EnvHost], method: str, ids: list[int], arguments: list[Any], shared: int | None
) -> bytes:
    results = []
    for env_id, each in zip(ids, arguments, strict=True):
        try:
            results.append(getattr(hosts[env_id], method)(*each))
        except Exception as error:
            results.append(Failure(error, env_id))
    try:
        return encode(results, shared)
    except Exception:
        pairs = zip(ids, results, strict=True)
        return encode([_sendable(method, *pair) for pair in pairs], shared)


def _sendable(method: str, env_id: int, result: Any) -> Any:
    """Keep a run going when only a live object in `info` cannot leave the process."""
    if method in ("step", "reset") and not isinstance(result, Failure) and result[-1]:
        for key, value in result[-1].items():
            if _pickling_error(value):
                warnings.warn(
                    f"info[{key!r}] cannot be pickled, so it leaves its worker process as text.",
                    stacklevel=1,
                )
                result[-1][key] = repr(value)
    error = _pickling_error(result)
    return Failure(error, env_id) if error else result


def _pickling_error(value: Any) -> Exception | None:
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        return error
    return None


def isolate() -> None:
    """Undo what a worker inherits from its parent but must not share with it."""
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
    # Forked workers would all draw the same numbers from the global generator.
    np.random.seed()
    # torch's thread pool does not survive a fork: the first large operation would hang.
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


def _exit_with_parent(parent_id: int) -> None:
    """A closed pipe is not enough: the env may be stuck, or a sibling may hold the pipe open."""
    parent = multiprocessing.parent_process()
    while parent is not None and os.getppid() == parent_id and not wait([parent.sentinel], 0.5):
        pass
    time.sleep(_GRACE_SECONDS)  # An idle worker notices too, and closes its envs properly.
    os._exit(1)
