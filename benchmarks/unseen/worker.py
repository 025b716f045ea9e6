"""Trains one seed of one row in a process of its own, with the interpreter of its library."""

import importlib
import json
import sys
import time
from typing import Any

from timing.process import BenchmarkError, output_of
from unseen.catalogue import TASKS, Row
from unseen.scoring import mean_return, rounded


def launch(python: str, row: Row, seed: int, keywords: dict[str, Any]) -> dict[str, Any] | None:
    """The result; or None if the run failed, whose traceback has then gone to stderr."""
    job = json.dumps([row.library, row.algorithm, row.task.name, row.steps, seed, keywords])
    try:
        return json.loads(output_of([python, "-m", "unseen.worker", job]).splitlines()[-1])
    except BenchmarkError:
        return None


def train(row: Row, seed: int, keywords: dict[str, Any]) -> dict[str, Any]:
    """The seconds are those of building and training, without imports or the test episodes."""
    library = importlib.import_module(f"unseen.with_{row.library.partition('-')[0]}")
    wall, cpu = time.perf_counter(), time.process_time()
    act, steps = library.learn(row, seed, keywords)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return {
        "return": rounded(mean_return(row.task, act)),
        "steps": steps,
        "seconds": round(wall, 1),
        "cpu_seconds": round(cpu, 1),
    }


def main(job: str) -> None:
    library, algorithm, name, steps, seed, keywords = json.loads(job)
    task = next(task for task in TASKS if task.name == name)
    print(json.dumps(train(Row(library, algorithm, task, steps), seed, keywords)))


if __name__ == "__main__":
    main(sys.argv[1])
