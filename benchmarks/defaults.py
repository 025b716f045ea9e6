"""Scores default settings on twelve tasks that have no preset, beside Stable-Baselines3's.

    python benchmarks/defaults.py run --split held-out --jobs 2
    python benchmarks/defaults.py run --libraries sb3 sb3-normalized
    python benchmarks/defaults.py run --split tuning --algorithms ppo --set lr=1e-3 --scratch DIR
    python benchmarks/defaults.py table
    python benchmarks/defaults.py references      # measure random play and the good policies

A score is 0 for random play and 1 for a good policy or the best known return. It comes from the
deterministic policy after the last step, on test episodes that are the same for every library.
Tune on the tuning split only. Stop `run` at any time: finished seeds are kept. A row whose
settings have changed is run anew; after any other change to rlkit, pass --again.

Five tasks need envpool, and `cards` needs `pip install popgym==1.0.7`. Stable-Baselines3 gets a
virtual environment under .peers/, which is built on first use.
"""

import argparse
import sys
import tomllib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from command_line import make_parser, resumable
from files import write_json
from scores.results import add_run, read, seeds_to_run
from timing import venvs
from unseen import with_rlkit
from unseen.catalogue import ALGORITHMS, LIBRARIES, SPLITS, STEPS, TASKS, Row, Task
from unseen.report import table
from unseen.scoring import REFERENCES, measure_references, read_references, score
from unseen.worker import launch

PUBLISHED = REFERENCES.parent


def settings_of(row: Row, keywords: dict[str, Any]) -> dict[str, Any]:
    is_ours = row.library == "rlkit"
    settings = with_rlkit.settings_of(row, keywords) if is_ours else {"steps": row.steps}
    return settings | {"keywords": keywords}


def run(
    rows: Sequence[Row],
    seeds: Sequence[int],
    results: Path,
    keywords: dict[str, Any],
    jobs: int = 1,
    again: bool = False,
) -> list[str]:
    """Train the seeds that have no result yet, and return the names of those that failed."""
    settings = {row: settings_of(row, keywords) for row in rows}
    pythons = {row.library: venvs.python_for(row.library.partition("-")[0]) for row in rows}
    missing = {}
    for row in rows:
        # Defaults are what is scored, so here a new hyperparameter outdates a result too.
        anew = again or read(row, results)["settings"] != settings[row]
        missing[row] = seeds_to_run(row, results, settings[row], seeds, anew)
    references, failed, pool = read_references(), [], ThreadPoolExecutor(jobs)
    try:
        started = {
            pool.submit(launch, pythons[row.library], row, seed, keywords): (row, seed)
            for seed in dict.fromkeys(seeds)
            for row in rows
            if seed in missing[row]
        }
        for future in as_completed(started):
            row, seed = started[future]
            name = f"{row.stem}, seed {seed}"
            if (done := future.result()) is None:
                failed.append(name)
                print(f"{name}: failed", flush=True)
                continue
            add_run(row, results, seed, done)
            value = score(done["return"], references[row.task.name])
            print(f"{name}: {value:.2f} in {done['cpu_seconds']:.0f} s of CPU", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return failed


def store_references(tasks: Sequence[Task]) -> None:
    references = read_references()
    for task in tasks:
        references[task.name] = measure_references(task)
        print(task.name, references[task.name], flush=True)
    write_json(REFERENCES, references)


def keyword(text: str) -> tuple[str, Any]:
    """`name=value`, where the value is TOML, as in an experiment file, or else a string."""
    name, value = text.split("=", 1)
    try:
        return name, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name, {"None": None, "True": True, "False": False}.get(value, value)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("command", choices=["run", "table", "references"])
    add("--tasks", nargs="+", choices=[task.name for task in TASKS])
    add("--split", choices=SPLITS)
    add("--algorithms", nargs="+", choices=list(STEPS), default=list(STEPS))
    add("--libraries", nargs="+", choices=list(LIBRARIES), help="default: rlkit, or all for table")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--jobs", type=int, default=1, help="runs at a time")
    add("--again", action="store_true", help="drop the results of these rows first")
    add("--scratch", type=Path, help="a folder for results that are not to be published")
    add("--set", nargs="+", action="extend", type=keyword, default=[], metavar="NAME=VALUE")
    add("--steps", type=int, help="another budget than the benchmark's")
    options = parser.parse_args(arguments)
    if options.scratch and options.scratch.resolve().is_relative_to(PUBLISHED):
        parser.error(f"{PUBLISHED} holds the published results. Give --scratch another folder.")
    if (options.set or options.steps is not None) and not options.scratch:
        parser.error(
            "--set and --steps give results that are not the defaults'. Add --scratch DIR."
        )
    if options.jobs < 1 or (options.steps is not None and options.steps < 1):
        parser.error("--jobs and --steps must be at least 1.")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    tasks = [
        task
        for task in TASKS
        if options.split in (None, task.split) and task.name in (options.tasks or [task.name])
    ]
    libraries = options.libraries or (LIBRARIES if options.command == "table" else ["rlkit"])
    rows = [
        Row(library, algorithm, task, options.steps or STEPS[algorithm])
        for task in tasks
        for algorithm in ALGORITHMS[task.actions]
        if algorithm in options.algorithms
        for library in dict.fromkeys(libraries)
    ]
    if not rows:
        sys.exit("No task fits that choice of --tasks, --split and --algorithms.")
    for row in rows if options.command != "table" else ():
        row.task.check_installed()
    if options.command == "references":
        return store_references(tasks)
    results, failed = options.scratch or PUBLISHED, []
    if options.command == "run":
        failed = run(rows, options.seeds, results, dict(options.set), options.jobs, options.again)
    print(table(rows, results, read_references()))
    if failed:
        sys.exit(f"These runs failed, with the errors above: {'; '.join(failed)}.")


if __name__ == "__main__":
    with resumable():
        main()
