"""Time to solve: from the start of a command until an evaluation first reaches the threshold.

One rule serves every library: after each `every` env steps, and the update that they earn, play 20
episodes on fresh envs with deterministic actions. Evaluating counts as time.
"""

import os
import re
import resource
import sys
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

from timing import results
from timing.process import BenchmarkError, output_of
from timing.tasks import EPISODES, SEEDS, Task
from timing.venvs import python_for

_PEERS = {"sb3": "timing.runners.zoo", "rejax": "timing.runners.rejax_tuned"}
_OUTCOME = re.compile(r"Trained for ([\d,]+) env steps.*?return (-?[\d.]+)", re.DOTALL)


def command(task: Task, entrant: str, seed: int) -> list[str]:
    if entrant in _PEERS:
        return [python_for(entrant), "-m", _PEERS[entrant], task.env, str(seed)]
    flags = (
        f"--seed {seed} --steps {task.steps} --target-return {task.threshold} "
        f"--eval-every {task.every} --eval-episodes {EPISODES} --no-progress"
    )
    env = f"tensor:{task.env}" if entrant == "rlkit:tensor" else task.env
    return [sys.executable, "-m", "rlkit", "train", task.algorithm, env, *flags.split()]


def _cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def solve(task: Task, entrant: str, seed: int) -> dict[str, Any]:
    words = command(task, entrant, seed)
    if not seed:  # to fill the caches: a cold start has a row of its own
        imports = [words[0], "-c", f"import {words[2]}"]
        output_of(imports if entrant in _PEERS else [*words, "--steps", str(task.every)])
    cpu, began = _cpu_seconds(), perf_counter()
    outcome = _OUTCOME.search(output_of(words))
    if outcome is None:
        raise BenchmarkError(f"{entrant} did not say how far it trained.")
    return {
        "seed": seed,
        "solved": float(outcome[2]) >= task.threshold,
        "steps": int(outcome[1].replace(",", "")),
        "seconds": round(perf_counter() - began, 2),
        "cpu_seconds": round(_cpu_seconds() - cpu, 2),
        "load": round(os.getloadavg()[0], 1),
    }


def run(path: Path, task: Task, entrants: Sequence[str], again: bool) -> None:
    """Entrants take turns, seed by seed. Saved seeds are not run, unless `again`."""
    saved = {} if again else results.entrants_here(path, task.env)
    done = {entrant: saved.get(entrant, {}).get("runs", []) for entrant in entrants}
    for seed in range(SEEDS):
        for entrant, runs in done.items():
            if len(runs) == seed:
                runs.append(solve(task, entrant, seed))
                results.merge(path, task.env, {entrant: {"runs": runs}})
                print(f"{task.env}, {entrant}: {runs[-1]}", file=sys.stderr)
