"""The processes of a run's further learners: children here or on Ray, or those of `torchrun`.

The user's own process is learner 0. Each other one joins its `Group`, is sent a job, and does it.
"""

import atexit
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import cache
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist

from rlkit.distributed.group import FOR_EVER, LOOPBACK, Disconnected, Group, Link
from rlkit.distributed.site import SECONDS_TO_START, WARN_SECONDS
from rlkit.extras import require
from rlkit.process.child import Call, Child, Launcher, Lost
from rlkit.process.pool import Patience, Pool
from rlkit.process.ray import RayLauncher
from rlkit.process.resources import Resources
from rlkit.process.serving import Program, Server
from rlkit.process.shipping import Failure, Packed

Job = Packed[Callable[[Group], None]]
_Place = str | tuple[str, int]
"""A file on this machine, or a host and a port."""

_SECONDS_TO_REPORT = 2.0
_SECONDS_TO_CLOSE = 10.0


class Learners:
    """Learner 0's hold on the others.

    Attributes:
        threads: How many each learner computes on.
        on_replacement: Ends their jobs, when another run needs the same processes.
    """

    group: Group
    threads: int
    on_replacement: Callable[[], object]
    is_closed = False

    def explain(self, error: Disconnected) -> Exception:
        """The error that says what became of the others."""
        return error

    def close(self, at_once: bool) -> None:
        """Unless `at_once`, their jobs have been told to end."""
        self.is_closed = True
        self.group.close()


class _Learner(Server):
    def prepare(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def follow(self, rank: int, link: Link, place: _Place) -> None:
        """`place` is that of the store through which they find each other."""
        store: dist.Store
        if isinstance(place, str):
            store, host = dist.FileStore(place, link.size), LOOPBACK
        else:
            store, host = dist.TCPStore(*place, is_master=False), _node_address()
        _do_job(Group(store, rank, link, host, SECONDS_TO_START))


def _do_job(group: Group) -> None:
    with closing(group):
        job: Job = group.broadcast(timeout=FOR_EVER)
        job.open([None])(group)


def _node_address() -> str:
    return require("ray", "ray", "Running on Ray").util.get_node_ip_address()


class _LearnerPool(Pool):
    def __init__(self, launcher: Launcher, timeout: float) -> None:
        super().__init__(launcher, _SECONDS_TO_CLOSE)
        self._limit = max(timeout, SECONDS_TO_START)

    def _patience(self, child: Child) -> Patience:
        """Only a start is limited. Later on, the group does the waiting."""
        if child.calls[0].method != "prepare":
            return super()._patience(child)
        return Patience(f"start of {child.name}", WARN_SECONDS, self._limit)

    def _lateness(self, child: Child, waited: float) -> str:
        return f"did not start in {waited:.0f} s ({child.whereabouts})"


class StartedLearners(Learners):
    """Starts them as children of this process.

    Raises:
        LearnerError: One did not start.
    """

    def __init__(self, launcher: Launcher, resources: Resources, link: Link) -> None:
        self.threads, self._cleanup = resources.threads, ExitStack()
        pool = self._pool = _LearnerPool(launcher, link.timeout)
        try:
            for rank in range(1, link.size):
                pool.start(Program(f"learner {rank}", _Learner, resources=resources))
            self._calls = [child.submit(Call("prepare", self.threads)) for child in pool.children]
            pool.wait(self._calls)
            if (error := self._failure()) is not None:
                raise error
            store, place, host = self._open_store(link, isinstance(launcher, RayLauncher))
            self._calls = [
                child.submit(Call("follow", rank, link, place))
                for rank, child in enumerate(pool.children, 1)
            ]
            self.group = Group(store, 0, link, host, SECONDS_TO_START)
        except BaseException:
            self._end(at_once=True)
            raise
        self.group.watch = self._watch

    def explain(self, error: Disconnected) -> Exception:
        deadline = monotonic() + _SECONDS_TO_REPORT
        while (failure := self._failure()) is None and monotonic() < deadline:
            self._pool.poll()
        if failure is not None:
            return failure
        # Those that were only waiting have given up by now, and said so.
        silent = [child.title for child in self._pool.children if child.calls] or ["Learner 0"]
        return Disconnected(
            f"{' and '.join(silent)} did not answer within learner_timeout={self.group.timeout:g} "
            "s. Look for an env or a hook that hangs, or raise that limit."
        )

    def close(self, at_once: bool) -> None:
        with self._cleanup:
            self._end(at_once)
            super().close(at_once)

    def _open_store(self, link: Link, is_on_ray: bool) -> tuple[dist.Store, _Place, str]:
        """The store, where the others find it, and the address for this learner to listen on."""
        if not is_on_ray:
            file = os.path.join(self._cleanup.enter_context(TemporaryDirectory()), "store")
            return dist.FileStore(file, link.size), file, LOOPBACK
        # Left to itself, the store would listen on every address of the machine.
        listener = socket.create_server((host := _node_address(), 0))
        place = host, listener.getsockname()[1]
        options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        return dist.TCPStore(*place, is_master=True, **options), place, host

    def _end(self, at_once: bool) -> None:
        for child in self._pool.children if at_once else ():
            child.kill()
        self._pool.close()

    def _watch(self) -> None:
        # A dead learner's own children may hold its connections open.
        self._pool.poll(0.0)
        if any(call.is_done for call in self._calls):
            raise Disconnected("Another learner has ended.")

    def _failure(self) -> Exception | None:
        """The first that is a cause, and does not merely follow from another's."""
        for child, call in zip(self._pool.children, self._calls, strict=True):
            outcome = call.outcome if call.is_done else None
            if isinstance(outcome, Lost):
                return Disconnected(f"{child.title} {outcome}.")
            error = outcome.rebuild() if isinstance(outcome, Failure) else None
            if not isinstance(error, Disconnected | None):
                return error
        return None


class TorchrunLearners(Learners):
    """The other processes of `torchrun`, which wait in `serve_under_torchrun` for each run."""

    _runs: ClassVar[int] = 0
    _latest: ClassVar[Learners | None] = None

    def __init__(self, resources: Resources, link: Link) -> None:
        self.threads, cls, store = resources.threads, TorchrunLearners, _torchrun_store()
        if cls._latest is None:
            atexit.register(lambda: store.set(f"run {cls._runs}", ""))
        else:
            cls._latest.on_replacement()
        name, cls._runs = f"run {cls._runs}", cls._runs + 1
        store.set(name, f"{link.timeout} {link.uses_nccl:d} {self.threads}")
        self.group, cls._latest = _torchrun_group(name, 0, link), self

    def explain(self, error: Disconnected) -> Exception:
        return Disconnected(f"{error} The output of torchrun says what became of it.")


def is_under_torchrun(count: int) -> bool:
    """Whether `torchrun` has started the learners. Raises `ValueError` unless there are `count`."""
    if (is_under := dist.is_torchelastic_launched()) and count != _torchrun("WORLD_SIZE"):
        raise ValueError(
            f"num_learners is {count}, but torchrun has started {_torchrun('WORLD_SIZE')} "
            "processes. Each is one learner, so make the two equal."
        )
    return is_under


def serve_under_torchrun(count: int) -> None:
    """In all but the first process of `torchrun`: work for the runs of that one, and then exit."""
    if is_under_torchrun(count) and _torchrun("RANK"):
        _serve(count, _torchrun("RANK"))


def _serve(count: int, rank: int) -> NoReturn:
    store, run = _torchrun_store(), 0
    if torch.cuda.is_available():
        torch.cuda.set_device(_torchrun("LOCAL_RANK") % torch.cuda.device_count())
    while True:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        store.wait([name := f"run {run}"], timedelta(seconds=FOR_EVER))
        if not (settings := store.get(name).split()):
            raise SystemExit(0)
        # torchrun signals all of its processes, but the first needs the others to save.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        torch.set_num_threads(int(settings[2]))
        _do_job(_torchrun_group(name, rank, Link(count, float(settings[0]), settings[1] == b"1")))
        run += 1


def _torchrun(name: str) -> int:
    return int(os.environ[name])


@cache
def _torchrun_store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"rlkit {_torchrun('TORCHELASTIC_RESTART_COUNT')}", store)


def _torchrun_group(name: str, rank: int, link: Link) -> Group:
    host = LOOPBACK if _torchrun("LOCAL_WORLD_SIZE") == link.size else None
    store = dist.PrefixStore(name, _torchrun_store())
    return Group(store, rank, link, host, max(link.timeout, SECONDS_TO_START))
