"""Reductions among several processes as operations of a step, each made exactly once per call.

Tracing and checking run a step several times, and more often in one process than in another. Those
runs are rehearsals: they reduce as if every other process held the same numbers.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol, TypeVar

import torch
from torch import Tensor

from rlkit.capture.requirements import Reduce, active

T = TypeVar("T")
How = Literal["sum", "max", "min"]


class Peers(Protocol):
    """Processes that make the same calls in the same order."""

    rank: int
    count: int

    def reduce(self, tensor: Tensor, how: How) -> None:
        """Replace a contiguous tensor with the sum, the largest or the least of all of theirs."""

    def gather(self, value: T) -> list[T]:
        """The value of each."""


@dataclass
class ReductionCounter:
    """How many reductions have been made, or rehearsed, in a block."""

    is_rehearsal: bool = False
    reductions: int = 0


class _Present(threading.local):
    peers: Peers | None = None
    counter = ReductionCounter()


present = _Present()
if os.name == "posix":  # a worker that is forked in mid-update is nobody's peer
    os.register_at_fork(after_in_child=lambda: setattr(present, "peers", None))


@contextmanager
def among(peers: Peers | None) -> Iterator[None]:
    """In this block, this thread reduces with these peers."""
    outer, present.peers = present.peers, peers
    try:
        yield
    finally:
        present.peers = outer


@contextmanager
def counting_reductions(rehearse: bool = False) -> Iterator[ReductionCounter]:
    """Count the reductions of a block. With `rehearse`, no peer hears of them."""
    outer = present.counter
    counter = present.counter = ReductionCounter(rehearse or outer.is_rehearsal)
    try:
        yield counter
    finally:
        present.counter = outer
        outer.reductions += counter.reductions


def reducer(how: How) -> Reduce:
    """What reduces in place as part of the present run, on any thread of a backward pass."""
    now = partial(_reduce_with, present.peers, present.counter, how)
    log = active.log
    return now if log is None else partial(log.reduce, now, partial(_reduce, how))


def _reduce(how: How, tensor: Tensor) -> None:
    _reduce_with(present.peers, present.counter, how, tensor)


def _reduce_with(peers: Peers | None, counter: ReductionCounter, how: How, tensor: Tensor) -> None:
    if peers is None:
        raise RuntimeError("A step that reduces among learners was called outside their update.")
    counter.reductions += 1
    if counter.is_rehearsal:
        tensor.mul_(peers.count if how == "sum" else 1)
    elif not active.watched:
        peers.reduce(tensor, how)
    else:  # The transport is no part of the step, and must not be followed as such.
        observer = sys.gettrace()
        sys.settrace(None)
        try:
            with torch._C.DisableTorchFunction():
                peers.reduce(tensor, how)
        finally:
            sys.settrace(observer)
