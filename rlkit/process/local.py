"""Children as processes on this machine."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing import reduction, util
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from rlkit._garbage import without_collection
from rlkit.process.child import Child, Lost
from rlkit.process.cores import usable_cores
from rlkit.process.resources import Resources
from rlkit.process.serving import CLOSE, Program, serve

_SECONDS_TO_DIE = 2.0
_MAIN = """
import sys
from multiprocessing import connection
kind, handle, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
pipe = getattr(connection, kind)(int(handle))
from rlkit.process.serving import serve
serve(pipe, pipe.recv())
"""


class _Interpreter(subprocess.Popen[bytes]):
    """A new Python that waits for its `Program`, behind the interface of a `Process`."""

    def __init__(self, pipe: Connection, variables: Mapping[str, str]) -> None:
        handle, paths = pipe.fileno(), map(str, sys.path)
        command = [sys.executable, "-c", _MAIN, type(pipe).__name__, str(handle), *paths]
        # Libraries read some variables only as they load, which is before the program arrives.
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "env": {**os.environ, **variables}}
        if sys.platform == "win32":
            os.set_handle_inheritable(handle, True)
            super().__init__(command, close_fds=False, **options)
        else:
            super().__init__(command, pass_fds=[handle], process_group=0, **options)

    @property
    def exitcode(self) -> int | None:
        return self.poll()

    def join(self, timeout: float | None = None) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(timeout)


_Process = BaseProcess | _Interpreter


class LocalChild(Child):
    """A process, the pipe to it, and maybe memory that both share."""

    def __init__(self, program: Program, spawn: Callable[[Connection, Program], _Process]) -> None:
        super().__init__(program)
        self.handle, far_end = multiprocessing.Pipe()
        # A forked child that kept these ends open would not notice the parent's death.
        util.register_after_fork(self, LocalChild._release)
        with far_end:
            self._process = spawn(far_end, program)
        self.whereabouts = f"process {self._process.pid}"
        _children[id(self)] = self
        with suppress(ConnectionError):  # a death shows when the first reply is due
            if isinstance(self._process, _Interpreter):
                self.handle.send(program)
            if program.shares_memory and os.name == "posix":
                self._shared = _shared_memory()
                reduction.send_handle(self.handle, self._shared, self._process.pid)

    def _send(self, request: bytes) -> None:
        with suppress(ConnectionError):
            self.handle.send_bytes(request)

    def receive(self) -> bytes:
        with suppress(EOFError, OSError):
            return self.handle.recv_bytes()
        self.join(_SECONDS_TO_DIE)
        if (code := self._process.exitcode) is None:
            raise Lost("closed its pipe")
        if code >= 0:
            raise Lost(f"died with exit code {code}")
        names = {member.value: member.name for member in signal.Signals}
        raise Lost(f"was killed by {names.get(-code, 'a signal')} (signal {-code})")

    def has_died(self) -> bool:
        # The child's own children can hold its pipe open after its death.
        if self._process.exitcode is not None and not self.handle.poll():
            self.handle.close()
        return self.handle.closed

    def ask_to_close(self, interrupt: bool) -> None:
        if interrupt:
            self._process.terminate()
        with suppress(OSError):
            self.handle.send_bytes(CLOSE)

    def join(self, seconds: float) -> None:
        # In short waits, as its own children can also hold open what a long one would wait on.
        deadline = time.monotonic() + seconds
        while self._process.exitcode is None and time.monotonic() < deadline:
            self._process.join(0.02)

    def kill(self) -> None:
        self.calls.clear()
        self._process.kill()
        self._process.join()
        self._release()

    def _release(self) -> None:
        _children.pop(id(self), None)
        self.handle.close()
        if self._shared is not None:
            os.close(self._shared)
            self._shared = None


_children: WeakValueDictionary[int, LocalChild] = WeakValueDictionary()


def spare_cores() -> int:
    """The usable cores, less one for each child that is at work. One is always this process's."""
    children = [reference() for reference in _children.valuerefs()]
    return max(1, usable_cores() - sum(bool(child and child.calls) for child in children))


class LocalLauncher:
    """Starts children with `multiprocessing`. `context` is its start method, or None for Python's.

    Children that ask for GPUs share the `gpus` that this process sees. Neither CUDA nor a pool of
    threads survives a fork, so a child that asks for either is a new Python by default.

    Raises:
        ValueError: This system has no such start method; or, from `start`, a child cannot have
            its resources.
    """

    def __init__(self, context: str | None = None, gpus: int = 0) -> None:
        if context not in (None, *(methods := multiprocessing.get_all_start_methods())):
            raise ValueError(f"context must be None or one of {methods}, got {context!r}.")
        self._context: Any = multiprocessing.get_context(context)
        self._start_method, self._gpus = context, gpus
        self._shares: WeakKeyDictionary[Child, dict[int, float]] = WeakKeyDictionary()
        """Each child's share of each of its GPUs."""
        self._own_shares: dict[int, float] = {}
        self.first_gpu = 0
        """Of equally used GPUs, children take this one first, counting round."""

    def reserve(self, resources: Resources) -> None:
        """Count this process among the users of the GPUs. It takes the first."""
        self._own_shares = resources.choose_gpus(self._gpus, ())

    def start(self, program: Program) -> Child:
        (resources := program.resources).check_local()
        living = [shares for child, shares in self._shares.items() if not child.handle.closed]
        taken = (share for each in (self._own_shares, *living) for share in each.items())
        shares = resources.choose_gpus(self._gpus, taken, self.first_gpu)
        spawn: Callable[[Connection, Program], _Process] = self._spawn
        if variables := resources.variables(shares):
            program = replace(program, variables={**variables, **program.variables})
            if self._start_method == "fork":
                raise ValueError(
                    f"A {resources.role} with a GPU or several CPUs cannot be forked, since CUDA "
                    "and pools of threads do not survive that. Leave context out."
                )
            spawn = _start_python if self._start_method is None else spawn
        child = LocalChild(program, spawn)
        if shares:
            self._shares[child] = shares
        return child

    def wait(self, children: Sequence[Child], seconds: float) -> list[Child]:
        readable = wait([child.handle for child in children], seconds)
        return [child for child in children if child.handle in readable]

    def cpus(self) -> int:
        return usable_cores()

    def close(self) -> None:
        """It holds nothing."""

    def _spawn(self, pipe: Connection, program: Program) -> _Process:
        # Not a daemon, because a daemon cannot start processes of its own.
        name = f"rlkit: {program.name}"
        process = self._context.Process(target=serve, args=(pipe, program), name=name)
        with without_collection():  # until the child has frozen the garbage that it inherits
            process.start()
        return process


class InterpreterLauncher(LocalLauncher):
    """Starts a new Python for each child, so that the user's script needs no `__main__` guard."""

    def _spawn(self, pipe: Connection, program: Program) -> _Process:
        return _start_python(pipe, program)


def _start_python(pipe: Connection, program: Program) -> _Process:
    return _Interpreter(pipe, program.variables)


def _shared_memory() -> int:
    """Memory with no name, which the system frees however its processes end."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rlkit-child")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
