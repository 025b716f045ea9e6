"""Trains a table of algorithms, tasks and seeds from their presets, and reports the scores.

    python benchmarks/learning.py run              # every row; or name rows: ppo 'dqn/Cart*'
    python benchmarks/learning.py table            # the Markdown table of docs/algorithms.md
    python benchmarks/learning.py docs             # put it there, and draw the curves

A score is the mean return of 20 evaluation episodes after the last step. Each row has one JSON
file under benchmarks/results/learning/. Stop `run` at any time: finished seeds are kept, and an
unfinished one goes on from its checkpoint. A row whose preset has changed is run anew.
"""

import json
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import rlkit
from doc_tables import publish
from files import DOCS, RESULTS, ROOT
from scores.catalogue import ROWS, Row
from scores.command import run_rows
from scores.report import CURVE_POINTS, curves, mujoco_table, table
from scores.results import add_run, describe, is_outdated, read, seeds_to_run

EPISODES = 20


def start(row: Row, seed: int, **keywords: Any) -> rlkit.Trainer:
    return rlkit.train(
        row.algorithm,
        row.env,
        steps=0,
        schedule_steps=row.steps,
        seed=seed,
        eval_every=row.eval_every,
        progress=False,
        **row.keywords,
        **keywords,
    )


def train(row: Row, seed: int, run_dir: Path) -> dict[str, Any]:
    """One seed, from its checkpoint if it has one. Only an unbroken run is timed."""
    if resumes := any(run_dir.glob("checkpoints/*.ckpt")):
        trainer = rlkit.load(run_dir)
    else:
        shutil.rmtree(run_dir, ignore_errors=True)
        trainer = start(row, seed, run_dir=run_dir, keep_checkpoints=1)
    with trainer:
        early = {} if row.stop_at is None else {"target_return": row.stop_at}
        began = time.process_time()
        trainer.run(steps=row.steps, **early)
        timed = {} if resumes else {"seconds": round(time.process_time() - began, 1)}
        score = float(trainer.evaluate(EPISODES).returns.mean())
    with open(run_dir / "progress.jsonl", encoding="utf-8") as lines:
        records = [json.loads(line) for line in lines]
    evaluations = [record["evaluation"] for record in records if record["evaluation"]]
    return {
        "score": round(score, 1),
        "best": round(max([score, *(each["return_mean"] for each in evaluations)]), 1),
        "training": records[-1]["return_mean"] and round(records[-1]["return_mean"], 1),
        "steps": trainer.env_steps,
        **timed,
        "curve": curve(records, row.steps),
    }


def curve(records: Sequence[dict[str, Any]], steps: int) -> list[float | None]:
    """The mean return of recent training episodes, as it stood at evenly spaced steps."""
    points = []
    for point in range(1, CURVE_POINTS + 1):
        earlier = [r for r in records if r["env_steps"] <= steps * point / CURVE_POINTS]
        reached = records[-1]["env_steps"] > steps * (point - 1) / CURVE_POINTS
        value = earlier[-1]["return_mean"] if earlier and reached else None
        points.append(None if value is None else round(value, 1))
    return points


def run(row: Row, results: Path, work: Path) -> None:
    with start(row, 0) as trainer:
        settings = describe(trainer, row.steps)
    if is_outdated(read(row, results), settings):
        shutil.rmtree(work / row.stem, ignore_errors=True)
    for seed in seeds_to_run(row, results, settings, range(row.seeds)):
        run_dir = work / row.stem / str(seed)
        add_run(row, results, seed, done := train(row, seed, run_dir))
        shutil.rmtree(run_dir)
        print(f"{row.name}, seed {seed}: {done['score']}", flush=True)


def write_docs(rows: Sequence[Row], results: Path) -> None:
    publish("algorithms.md", "scores", table(rows, results))
    publish("algorithms.md", "mujoco", mujoco_table(rows, results))
    (DOCS / "images" / "learning.svg").write_text(curves(rows, results), "utf-8")


if __name__ == "__main__":
    folders = {"results": RESULTS / "learning", "work": ROOT / "runs" / "learning"}
    run_rows(__doc__, ROWS, run, table, write_docs, **folders)
