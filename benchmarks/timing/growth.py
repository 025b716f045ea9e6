"""`python -m timing.growth FILE ROUNDS`: time per step with ten times the envs, or the buffer."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from timing import results
from timing.runners import Job
from timing.runners.rlkit import build
from timing.worker import stretch
from timing.workloads import BUFFER_SIZE, ROWS


def _with_envs(row: str) -> Callable[[int], tuple[int, Job]]:
    def start(times: int) -> tuple[int, Job]:
        count = times * ROWS[row].num_envs
        return count, build(replace(ROWS[row], num_envs=count), "")

    return start


def _with_buffer(**changes: bool) -> Callable[[int], tuple[int, Job]]:
    # Many envs fill the buffer in seconds, and leave more of the time to sampling from it.
    workload = replace(ROWS["dqn"], vectorize="envpool", num_envs=64, steps=32)

    def start(times: int) -> tuple[int, Job]:
        size = times * BUFFER_SIZE
        return size, build(workload, "", buffer_size=size, learning_starts=size, **changes)

    return start


CASES = {
    "`ppo-8`: envs": _with_envs("ppo-8"),
    "`ppo-64`: envs": _with_envs("ppo-64"),
    "`dqn` on 64 envs: slots of a full buffer": _with_buffer(),
    "`dqn` on 64 envs, prioritised: slots of a full buffer": _with_buffer(prioritized=True),
}


def main(path: Path, rounds: int) -> None:
    warnings.filterwarnings("ignore", ".*precision lowered")
    for row, start in CASES.items():
        figures, jobs = {}, {}
        for name, times in (("small", 1), ("large", 10)):
            size, jobs[name] = start(times)
            figures[name] = {"size": size, "rounds": []}
            stretch(jobs[name], 0, least_updates=100)
        for _ in range(rounds):
            for name, job in jobs.items():
                figures[name]["rounds"].append(stretch(job, 0.4))
        for job in jobs.values():
            job.close()
        results.merge(path, row, figures)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
