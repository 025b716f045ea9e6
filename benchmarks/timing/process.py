"""Starts an entrant's worker, pinned and with a set number of threads, and talks to it."""

import json
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from files import ROOT
from timing.venvs import python_for
from timing.workloads import ON_TWO

_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
_VARIABLES = {
    **dict.fromkeys(_THREADS, "1"),
    "JAX_PLATFORMS": "cpu",  # XLA sizes its thread pools by the cores that it is pinned to
    "PYTHONDONTWRITEBYTECODE": "",  # or a clone would be compiled at each start, and a peer not
}


class BenchmarkError(Exception):
    """An entrant failed, or did other work than the workload asks for."""


def output_of(command: Sequence[str], cores: Sequence[int] = ()) -> str:
    """Run a command to its end on one thread, and on `cores` if any are given."""
    done = subprocess.run(
        command,
        cwd=ROOT / "benchmarks",
        env={**os.environ, **_VARIABLES},
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=(lambda: os.sched_setaffinity(0, cores)) if cores else None,
    )
    if done.returncode:
        raise BenchmarkError(f"{' '.join(command[1:])} failed; its error is printed above.")
    return done.stdout


class Process:
    """A module that runs in the entrant's environment, and answers lines of JSON with the same."""

    def __init__(
        self,
        entrant: str,
        words: Sequence[str],
        cores: Sequence[int],
        variables: Mapping[str, str] = {},
    ) -> None:
        self.entrant = entrant
        threads = dict.fromkeys(_THREADS, "2") if entrant.endswith(ON_TWO) else {}
        self._child = subprocess.Popen(
            [python_for(entrant), "-m", *words],
            cwd=ROOT / "benchmarks",
            env={**os.environ, **_VARIABLES, **threads, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            process_group=0,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )

    def read(self) -> dict[str, Any]:
        if not (line := self._child.stdout.readline()):
            raise BenchmarkError(f"{self.entrant} ended early; its error is printed above.")
        return json.loads(line)

    def ask(self, request: object) -> dict[str, Any]:
        print(json.dumps(request), file=self._child.stdin, flush=True)
        return self.read()

    def move(self, cores: Sequence[int]) -> None:
        for thread in Path(f"/proc/{self._child.pid}/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._child.stdin.close()
        try:
            self._child.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(self._child.pid, signal.SIGKILL)  # with any env workers of its own
            self._child.wait()
        self._child.stdout.close()
