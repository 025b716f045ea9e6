"""Times one workload: entrants take turns on the same cores, and their work is counted."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from timing.process import BenchmarkError, Process
from timing.results import Figures
from timing.workloads import Workload


def measure(
    workload: Workload, entrants: Sequence[str], rounds: int, seconds: float | None
) -> Figures:
    seconds = seconds or workload.seconds
    available = sorted(os.sched_getaffinity(0))
    if len(available) < (needed := max(map(workload.cores_of, entrants))):
        raise BenchmarkError(f"It needs {needed} cores, and there are {len(available)}.")
    # The last ones, because the first core serves most interrupts.
    cores = {entrant: available[-workload.cores_of(entrant) :] for entrant in entrants}
    if workload.startup:
        return _measure_startup(workload, entrants, rounds, available[-1:])
    with ExitStack() as stack:
        processes = {}
        for i, entrant in enumerate(entrants):
            # Warm-up is not timed, so it is spread over the machine.
            first = [available[i % len(available)]] if len(cores[entrant]) == 1 else cores[entrant]
            process = _start(workload, entrant, first)
            processes[entrant] = stack.enter_context(closing(process))
        figures = {}
        for entrant, process in processes.items():
            process.read()
            figures[entrant] = _describe(workload, process)
            process.move(cores[entrant])
        for entrant in turns(entrants, rounds):
            stretch = processes[entrant].ask(seconds)
            _check_counts(workload, entrant, stretch)
            figures[entrant]["note"] = stretch.pop("note")
            figures[entrant]["rounds"].append(stretch)
    return figures


def _measure_startup(
    workload: Workload, entrants: Sequence[str], rounds: int, cores: Sequence[int]
) -> Figures:
    def start(entrant: str) -> tuple[float, dict[str, Any]]:
        with TemporaryDirectory() as empty:
            caches = ("NUMBA_CACHE_DIR", "RLKIT_CACHE_DIR") if workload.startup == "cold" else ()
            began = perf_counter()
            process = _start(workload, entrant, cores, **dict.fromkeys(caches, empty))
            with closing(process):
                first = process.read()
                elapsed = perf_counter() - began
                _check_counts(workload, entrant, first)
                return elapsed, _describe(workload, process)

    # Once untimed, to fill the caches: for a cold start, only the operating system's.
    figures = {entrant: start(entrant)[1] for entrant in entrants}
    for entrant in turns(entrants, rounds):
        figures[entrant]["rounds"].append({"work": 1, "seconds": start(entrant)[0]})
    return figures


def _start(workload: Workload, entrant: str, cores: Sequence[int], **variables: str) -> Process:
    return Process(entrant, ["timing.worker", workload.name, entrant], cores, variables)


def turns(entrants: Sequence[str], rounds: int) -> Iterator[str]:
    """Every other round runs backwards, so that a drift in the machine favours nobody."""
    for number in range(rounds):
        yield from reversed(entrants) if number % 2 else entrants


def _describe(workload: Workload, process: Process) -> dict[str, Any]:
    facts, expected = process.read(), workload.parameters_of(process.entrant)
    if facts["parameters"] != expected:
        raise BenchmarkError(
            f"{process.entrant} trains {facts['parameters']:,} parameters, not {expected:,}."
        )
    return {**facts, "rounds": []}


def _check_counts(workload: Workload, entrant: str, stretch: dict[str, Any]) -> None:
    work, updates = stretch["work"], stretch["updates"]
    if work <= 0 or work % (workload.chunk or 1):
        raise BenchmarkError(f"{entrant} took {work} env steps, in chunks of {workload.chunk}.")
    if updates != (expected := work * workload.updates_per_step(entrant)):
        raise BenchmarkError(
            f"{entrant} took {updates} gradient steps in {work} env steps, not {expected}."
        )
