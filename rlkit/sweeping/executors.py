"""Where trials run: each in a new process, on this machine or on a Ray cluster."""

import multiprocessing
import os
import pickle
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from rlkit import naming
from rlkit.env.backends.worker import isolate
from rlkit.env.cluster import Cluster
from rlkit.env.process import cause_of_death, start
from rlkit.sweeping.attempt import carry_out
from rlkit.sweeping.trial import Trial

_SECONDS_TO_SAVE = 60.0


def request_for(trial: Trial, folder: Path, smoke: bool, modules: Sequence[str]) -> bytes:
    """Pickled twice: the user's modules must be there before what refers to them is opened."""
    return pickle.dumps((modules, cloudpickle.dumps((trial, folder, smoke))))


class Server:
    """The trial's side."""

    def answer(self, request: bytes) -> bytes:
        # One thread, so that a result does not depend on how many trials run beside it.
        torch.set_num_threads(1)
        modules, work = pickle.loads(request)
        for module in modules:
            naming.import_module(module)
        return pickle.dumps(carry_out(*pickle.loads(work)))

    def close(self) -> None:
        """A trial closes all that it opened."""


class Cores:
    def __init__(self) -> None:
        # CUDA does not survive a fork.
        self._context: Any = multiprocessing.get_context(
            "spawn" if torch.cuda.is_initialized() else None
        )

    def cpus(self) -> int:
        return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1

    def start(self, request: bytes) -> Any:
        pipe, far_end = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_serve, args=(far_end, request), name="rlkit trial")
        with far_end:
            start(process)
        return process, pipe

    def ready(self, jobs: Sequence[Any], seconds: float) -> list[Any]:
        readable = wait([pipe for _, pipe in jobs], seconds)
        # A trial's own workers can hold its pipe open after its death.
        return [job for job in jobs if job[1] in readable or not job[0].is_alive()]

    def finish(self, job: Any) -> dict[str, Any]:
        process, pipe = job
        try:
            with suppress(EOFError, OSError):
                if pipe.poll():
                    return pickle.loads(pipe.recv_bytes())
            return {"error": f"Its process {cause_of_death(process)}."}
        finally:
            process.join(5)
            process.kill()
            process.join()
            pipe.close()

    def close(self, jobs: Sequence[Any]) -> None:
        """Running trials get the time to end their iteration and write a checkpoint."""
        try:
            for process, _ in jobs:
                process.terminate()
            deadline = time.monotonic() + _SECONDS_TO_SAVE
            for process, _ in jobs:
                process.join(max(0.0, deadline - time.monotonic()))
        finally:
            for process, pipe in jobs:
                process.kill()
                process.join()
                pipe.close()


def _serve(pipe: Connection, request: bytes) -> None:
    isolate()
    pipe.send_bytes(Server().answer(request))


class Actors:
    def __init__(self, address: str) -> None:
        self._cluster = Cluster(address)
        self.cpus, self.ready, self.close = (
            self._cluster.cpus,
            self._cluster.ready,
            self._cluster.close,
        )

    def start(self, request: bytes) -> Any:
        actor = self._cluster.start(Server, {})
        actor.send(request)
        return actor

    def finish(self, job: Any) -> dict[str, Any]:
        reply = job.receive()
        job.kill()
        return pickle.loads(reply) if reply else {"error": f"Its process {job.cause_of_death}."}
