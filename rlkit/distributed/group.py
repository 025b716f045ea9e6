"""The learners of a run as a process group of `torch.distributed`, whose waits can be ended."""

import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

from rlkit.capture.exchanges import How
from rlkit.errors import LearnerError

T = TypeVar("T")

FOR_EVER = 1e8
"""In seconds."""
LOOPBACK = "127.0.0.1"
_POLL = timedelta(seconds=0.25)
_OPERATIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_CALLS = ("gather", "broadcast", *_OPERATIONS)


class Disconnected(LearnerError):
    """Another learner has gone, or has not answered in time. Its starter may know more."""


class Link(NamedTuple):
    """What all learners of a group are told alike."""

    size: int
    timeout: float
    """The seconds that one waits for the others."""
    uses_nccl: bool


class Group:
    """Connects to the others through `store`. All must then make the same calls in the same order.

    Args:
        host: The only address to listen on; None for that which gloo chooses.
        patience: The seconds in which all must connect.

    Attributes:
        watch: Called a few times a second during a wait, which it may end by raising.
        checks_order: Whether each reduction first sees that all have come to the same one.
    """

    def __init__(
        self, store: dist.Store, rank: int, link: Link, host: str | None, patience: float
    ) -> None:
        self.rank, self.count, self.timeout = rank, link.size, link.timeout
        self.watch: Callable[[], None] = lambda: None
        self.checks_order = False
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._threads = timedelta(seconds=patience), 1
        with _threads_that_wait_their_turn():
            options._devices = [gloo.create_device(host) if host else gloo.create_default_device()]
            self._gloo = gloo(dist.PrefixStore("gloo", store), rank, self.count, options)
        self._nccl: Any = None
        if link.uses_nccl:
            if host == LOOPBACK:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            nccl: Any = dist.ProcessGroupNCCL
            self._nccl = nccl(dist.PrefixStore("nccl", store), rank, self.count, nccl.Options())

    def reduce(self, tensor: Tensor, how: How) -> None:
        """Replace a contiguous tensor with the sum, the largest or the least of all of theirs."""
        on_gpu = self._nccl is not None and tensor.is_cuda
        # NCCL cannot be asked whether a peer is there, so gloo is asked first.
        if self.checks_order or on_gpu:
            sizes = self._meet(how, tensor.nbytes)
            if len(set(sizes)) > 1:
                raise _out_of_step([f"a reduction of {size:,} bytes" for size in sizes])
        options = dist.AllreduceOptions()
        options.reduceOp = _OPERATIONS[how]  # type: ignore[assignment]
        if on_gpu:
            self._nccl.allreduce([tensor], options).wait()
        else:
            self._run(self._gloo.allreduce, options, [tensor])

    def gather(self, value: T, only_to_first: bool = False) -> list[T]:
        """The value of each learner, with this one's own as it is."""
        data = pickle.dumps(value, 5)
        sizes = self._meet("gather", len(data))
        own = torch.zeros(max(sizes), dtype=torch.uint8)
        own.numpy()[: len(data)] = np.frombuffer(data, np.uint8)
        if only_to_first and self.rank:
            self._run(self._gloo.gather, dist.GatherOptions(), [], [own])
            return []
        parts = [torch.empty_like(own) for _ in sizes]
        if only_to_first:
            self._run(self._gloo.gather, dist.GatherOptions(), [parts], [own])
        else:
            self._run(self._gloo.allgather, AllgatherOptions(), [parts], [own])
        return [
            value if rank == self.rank else pickle.loads(part.numpy().data)
            for rank, part in enumerate(parts)
        ]

    def broadcast(self, value: object = None, timeout: float | None = None) -> Any:
        """The first learner's value. `timeout` replaces the group's, for it to come."""
        data = bytearray() if self.rank else bytearray(pickle.dumps(value, 5))
        size = self._meet("broadcast", len(data), timeout)[0]
        data = bytearray(size) if self.rank else data
        tensor = torch.frombuffer(data, dtype=torch.uint8)
        self._run(self._gloo.broadcast, dist.BroadcastOptions(), [tensor])
        return pickle.loads(data) if self.rank else value

    def close(self) -> None:
        """Drop the connections. A wait that was ended lasts until its peers have gone."""
        self._gloo = self._nccl = None

    def _meet(self, call: str, size: int, timeout: float | None = None) -> list[int]:
        """Each one's size. Gloo would abort the process if they went on to different calls."""
        table = np.zeros((2, self.count), np.int64)
        table[:, self.rank] = _CALLS.index(call), size
        tensors = [torch.from_numpy(table)]
        self._run(self._gloo.allreduce, dist.AllreduceOptions(), tensors, timeout=timeout)
        calls, sizes = table.tolist()
        if len(set(calls)) > 1:
            raise _out_of_step([f"a {_CALLS[each]}" for each in calls])
        return sizes

    def _run(
        self, start: Callable[..., Any], options: Any, *args: object, timeout: float | None = None
    ) -> None:
        timeout = timeout or self.timeout
        options.timeout = timedelta(seconds=timeout + 5)  # gloo's own would close the connections
        work, started = start(*args, options), monotonic()
        while True:
            # It may complete just after a wait has run out.
            was_completed = work.is_completed()
            try:
                work.wait(_POLL)
                return
            except RuntimeError as error:
                if was_completed:
                    raise Disconnected("The connection to another learner was lost.") from error
            self.watch()
            if monotonic() - started > timeout:
                raise Disconnected(f"Another learner did not answer within {timeout:g} s.")


@contextmanager
def _threads_that_wait_their_turn() -> Iterator[None]:
    """Those that are started in this block do not push another off its core when they wake.

    Gloo's reader spins on a lock that its writer holds while it sends. With no core to spare, it
    would take the writer's, and each such reduction would lose a time slice of milliseconds.
    """
    with ExitStack() as stack:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):  # a sandbox may not allow it
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _out_of_step(calls: list[str]) -> LearnerError:
    places = ", ".join(f"learner {rank} to {call}" for rank, call in enumerate(calls))
    return LearnerError(
        f"The learners are out of step: they have come, {places}. All must take the same gradient "
        "steps and reductions, so an algorithm may not choose them by its own part of the data. "
        "Decide by what rlkit.capture.across gives, such as across.mean(x)."
    )
