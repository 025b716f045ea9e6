"""Records datasets from rlkit's own PPO, trains on them from the presets, and reports the scores.

    python benchmarks/offline.py run               # every row; or name some: iql '*/pendulum-*'
    python benchmarks/offline.py table             # the Markdown table of docs/offline.md
    python benchmarks/offline.py docs              # put it there

A score is the mean return of 20 evaluation episodes after the last step. Datasets are kept under
runs/offline/, and each row has one JSON file under benchmarks/results/offline/. Stop `run` at any
time: finished datasets and seeds are kept. A row whose preset or dataset has changed is run anew.
"""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import rlkit
from doc_tables import markdown, publish
from files import RESULTS, ROOT
from learning import EPISODES
from rlkit.data import ReplayBuffer
from rlkit.offline import Dataset, read_dataset, record, write_dataset
from scores.command import run_rows
from scores.results import add_run, describe, read, seeds_to_run

SEEDS = 3


@dataclass(frozen=True)
class Recipe:
    """PPO is trained from its preset, and plays `episodes` after each number of steps."""

    env: str
    stages: tuple[int, ...]
    episodes: int
    deterministic: bool = False


DATASETS = {
    "cartpole-expert": Recipe("CartPole-v1", (100_000,), 10, deterministic=True),
    "cartpole-random": Recipe("CartPole-v1", (0,), 500),
    "pendulum-expert": Recipe("Pendulum-v1", (200_000,), 20, deterministic=True),
    "pendulum-mixed": Recipe("Pendulum-v1", (0, 20_000, 40_000, 60_000, 120_000), 40),
    "reacher-mixed": Recipe("envpool:Reacher-v5", (0, 10_000, 20_000, 40_000, 80_000), 200),
}


@dataclass(frozen=True)
class Row:
    algorithm: str
    dataset: str
    steps: int

    @property
    def name(self) -> str:
        return f"{self.algorithm}/{self.dataset}"

    @property
    def stem(self) -> str:
        return self.name.replace("/", "_")


OFFLINE = ("bc", "td3bc", "cql", "iql", "awac", "crr", "bcq", "td7")
FOR_BOX_ONLY = ("td3bc", "td7")
ROWS = [
    Row("bc", "cartpole-expert", 5_000),
    Row("cql", "cartpole-expert", 5_000),
    Row("gail", "cartpole-expert", 100_000),
    *(Row(name, "cartpole-random", 5_000) for name in OFFLINE if name not in FOR_BOX_ONLY),
    Row("gail", "pendulum-expert", 200_000),
    *(Row(name, "pendulum-mixed", 15_000 if name == "td3bc" else 5_000) for name in OFFLINE),
    *(Row(name, "reacher-mixed", 5_000) for name in OFFLINE),
]

# The MuJoCo presets are for a million steps. These changes fit them to short runs, and to
# Reacher's small rewards.
_SMALL = {"hidden": (64, 64), "batch_size": 128, "lr": "cosine:2e-3,0"}
_NEAR = {**_SMALL, "gamma": 0.95, "tau": 0.02}
SHORT_RUNS: dict[str, dict[str, Any]] = {
    "bc": _SMALL,
    "td3bc": _NEAR,
    "cql": {**_NEAR, "lr": 1e-3, "penalty_samples": 2, "penalty_weight": 0.3, "temperature": 0.1},
    "iql": {**_NEAR, "advantage_scale": 10.0, "expectile": 0.8},
    "awac": {**_NEAR, "advantage_scale": 10.0},
    "bcq": _NEAR,
    "crr": {**_SMALL, "gamma": 0.95, "advantage_scale": 10.0},
    "td7": {**_SMALL, "gamma": 0.95, "embedding_size": 64, "target_every": 50},
}


def dataset(name: str, work: Path) -> Dataset:
    recipe, path = DATASETS[name], work / f"{name}.rlkit"
    if not path.exists():
        span = recipe.stages[-1] or None
        settings = {"schedule_steps": span, "eval_every": None, "progress": False}
        parts = []
        with rlkit.train("ppo", recipe.env, steps=0, seed=0, **settings) as trainer:
            for number, steps in enumerate(recipe.stages):
                if steps:
                    trainer.run(steps=steps)
                how = {"episodes": recipe.episodes, "deterministic": recipe.deterministic}
                parts.append(record(trainer.policy, recipe.env, seed=1000 + number, **how))
                print(f"{name}, after {steps} steps: {parts[-1].returns.mean():.0f}", flush=True)
        joined = ReplayBuffer(sum(len(part.buffer) for part in parts))
        for part in parts:
            joined.update(part.buffer)
        work.mkdir(parents=True, exist_ok=True)
        write_dataset(Dataset(joined, parts[0].observation_space, parts[0].action_space), path)
    return read_dataset(path)


def start(row: Row, data: Dataset, seed: int, **keywords: Any) -> rlkit.Trainer:
    """Offline algorithms get no env, only the name of their preset. GAIL gets no rewards."""
    env = DATASETS[row.dataset].env
    if row.algorithm == "gail":
        keywords.update(env=env, eval_every=None, clip_rewards=(0, 0))
    elif env.startswith("envpool:"):
        keywords = {"preset": "mujoco", **SHORT_RUNS[row.algorithm], **keywords}
    else:
        keywords.update(preset=env)
    keywords.update(steps=0, schedule_steps=row.steps, seed=seed, progress=False)
    return rlkit.train(row.algorithm, dataset=data, **keywords)


def score(row: Row, trainer: rlkit.Trainer, seed: int) -> float:
    evaluation = rlkit.Evaluation(DATASETS[row.dataset].env, episodes=EPISODES, seed=seed)
    return round(float(evaluation.run(trainer.policy).returns.mean()), 1)


def run(row: Row, results: Path, work: Path) -> None:
    data = dataset(row.dataset, work)
    with start(row, data, 0) as trainer:
        about = {**trainer.config["data"], "return": round(np.mean(data.returns), 1)}
        settings = describe(trainer, row.steps, about)
    for seed in seeds_to_run(row, results, settings, range(SEEDS)):
        with start(row, data, seed) as trainer:
            began = time.process_time()
            trainer.run(steps=row.steps)
            seconds = round(time.process_time() - began, 1)
            done = {"score": score(row, trainer, seed), "seconds": seconds}
        add_run(row, results, seed, done)
        print(f"{row.name}, seed {seed}: {done['score']} in {seconds} s", flush=True)


def table(rows: Sequence[Row], results: Path) -> str:
    head = ["Dataset", "Transitions", "Mean return", "Algorithm", "Steps", "Median score"]
    lines, before = [], None
    for row in rows:
        result = read(row, results)
        if scores := [each["score"] for each in result["runs"].values()]:
            data = result["settings"]["dataset"]
            cells = [row.dataset, f"{data['transitions']:,}", f"{data['return']:.1f}"]
            # By contents, so that rows of different recordings never pass for one dataset's.
            cells, before = [""] * 3 if before == data else cells, data
            cells += [f"`{row.algorithm}`", f"{result['settings']['steps'] // 1000}k"]
            cells += [f"**{statistics.median(scores):.1f}**", ", ".join(f"{s:.1f}" for s in scores)]
            seconds = [each["seconds"] for each in result["runs"].values() if "seconds" in each]
            cells.append(f"{statistics.median(seconds):.1f}" if seconds else "")
            lines.append(cells)
    return markdown([*head, "Each seed", "CPU seconds"], lines)


def write_docs(rows: Sequence[Row], results: Path) -> None:
    publish("offline.md", "scores", table(rows, results))


if __name__ == "__main__":
    folders = {"results": RESULTS / "offline", "work": ROOT / "runs" / "offline"}
    run_rows(__doc__, ROWS, run, table, write_docs, **folders)
