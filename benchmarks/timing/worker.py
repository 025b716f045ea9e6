"""One entrant's process: `python -m timing.worker ROW ENTRANT`, in the entrant's environment.

It warms up and says so. Then it reads lines with a number of seconds to work for, and is idle in
between. Replies are lines of JSON.
"""

import importlib
import importlib.metadata
import json
import os
import sys
import warnings
from collections.abc import Callable
from time import perf_counter, process_time
from typing import Any

from timing.runners import Job
from timing.workloads import WORKLOADS

_WARM_UP_SECONDS = 0.3


def stretch(job: Job, seconds: float, least_updates: int = 0) -> dict[str, Any]:
    work, updates, cpu, start = job.work(), job.updates(), process_time(), perf_counter()
    while True:
        job.advance()
        counts = {"work": job.work() - work, "updates": job.updates() - updates}
        elapsed = perf_counter() - start
        if elapsed >= seconds and counts["updates"] >= least_updates:
            return {**counts, "seconds": elapsed, "cpu_seconds": process_time() - cpu}


def open_replies() -> Callable[[dict[str, Any]], None]:
    """What sends a reply. Whatever a library prints then goes to standard error instead."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return lambda message: print(json.dumps(message), file=replies, flush=True)


def main(row: str, entrant: str) -> None:
    reply = open_replies()
    warnings.filterwarnings("ignore", ".*precision lowered")  # envpool's CartPole declares this
    warnings.filterwarnings("ignore", "Stacking arrays")  # Tianshou, on envpool's info
    workload = WORKLOADS[row]
    library, _, variant = entrant.partition(":")
    runner = importlib.import_module(f"timing.runners.{library}")
    job = runner.build(workload, variant)
    try:
        first = stretch(job, 0, least_updates=int(workload.updates_per_step(entrant) > 0))
        if not workload.startup:
            stretch(job, _WARM_UP_SECONDS)  # the first chunk went on compiling
        reply(first)
        versions = {name: importlib.metadata.version(name) for name in runner.PACKAGES}
        reply({"parameters": job.parameters, "versions": versions, "note": job.note()})
        least_updates = workload.least_updates if library == "rlkit" else 0
        for seconds in sys.stdin:
            reply({**stretch(job, float(seconds), least_updates), "note": job.note()})
    finally:
        job.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
