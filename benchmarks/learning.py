"""Trains a table of algorithms, tasks and seeds from their presets, and reports the scores.

    python benchmarks/learning.py run              # every row; or name rows: ppo 'dqn/Cart*'
    python benchmarks/learning.py table            # the Markdown table of docs/algorithms.md
    python benchmarks/learning.py docs             # put it there, and draw the curves

A score is the mean return of 20 evaluation episodes after the last step. Each row has one JSON
file under benchmarks/results/learning/. Stop `run` at any time: finished seeds are kept, and an
unfinished one goes on from its checkpoint. A row whose preset has changed is run anew.
"""

import argparse
import fnmatch
import json
import os
import re
import shutil
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium

import rlkit
from rlkit.experiment.training import find_algorithm
from rlkit.policy.registry import ANY_ACTION

HERE = Path(__file__).resolve().parent
EPISODES = 20
CURVE_POINTS = 25
gymnasium.register("BitFlip15-v0", "rlkit.testing:BitFlipEnv", max_episode_steps=15)
gymnasium.register("Maze-v0", "rlkit.testing:MazeEnv")
_BITS: dict[str, Any] = {"hidden": (256,), "gamma": 0.9}


@dataclass(frozen=True)
class Row:
    algorithm: str
    env: str
    steps: int
    target: float
    """What the median over seeds should reach."""
    seeds: int = 5
    keywords: dict[str, Any] = field(default_factory=dict)
    eval_every: int | None = None
    """To report the best of periodic evaluations too, as some sources do."""
    stop_at: float | None = None
    """A mean return in evaluation that ends the run early."""
    control: bool = False
    """It shows what happens without an add-on, and is not meant to reach the target."""

    @property
    def name(self) -> str:
        extras = [f"{key}={value}" for key, value in self.keywords.items()]
        return "/".join([self.algorithm, self.env, *extras])

    @property
    def stem(self) -> str:
        return re.sub(r"[^\w.=-]+", "_", self.name)


ROWS = [
    Row("ppo", "CartPole-v1", 100_000, 475),
    Row("ppo", "envpool:CartPole-v1", 100_000, 475),
    Row("dqn", "CartPole-v1", 100_000, 450),
    Row("dqn", "Acrobot-v1", 50_000, -100),
    Row("c51", "CartPole-v1", 50_000, 450),
    Row("c51", "Acrobot-v1", 50_000, -100),
    Row("rainbow", "CartPole-v1", 50_000, 450),
    Row("rainbow", "Acrobot-v1", 50_000, -100),
    Row("qrdqn", "CartPole-v1", 50_000, 450),
    Row("qrdqn", "Acrobot-v1", 50_000, -100),
    Row("iqn", "CartPole-v1", 50_000, 450),
    Row("iqn", "Acrobot-v1", 50_000, -100),
    Row("sac", "Pendulum-v1", 20_000, -200),
    Row("es", "CartPole-v1", 200_000, 450, seeds=3),
    Row("ars", "CartPole-v1", 200_000, 450, seeds=3),
    Row("pg", "CartPole-v1", 250_000, 450),
    Row("a2c", "CartPole-v1", 200_000, 450),
    Row("npg", "CartPole-v1", 100_000, 450),
    Row("trpo", "CartPole-v1", 100_000, 450),
    Row("pqn", "CartPole-v1", 200_000, 450),
    Row("pqn", "Acrobot-v1", 100_000, -100),
    Row("dqn", "BitFlip15-v0", 30_000, -8, keywords={**_BITS, "hindsight": "future"}),
    Row("dqn", "BitFlip15-v0", 30_000, -8, keywords=_BITS, control=True),
    Row("ppo", "Maze-v0", 100_000, 0.9, keywords={"curiosity": "rnd"}),
    Row("ppo", "Maze-v0", 100_000, 0.9, keywords={"curiosity": "icm"}),
    Row("ppo", "Maze-v0", 100_000, 0.9, control=True),
    Row("ddpg", "Pendulum-v1", 20_000, -200),
    Row("td3", "Pendulum-v1", 20_000, -200),
    Row("ddpg", "MountainCarContinuous-v0", 20_000, 90),
    Row("tqc", "Pendulum-v1", 10_000, -200),
    Row("crossq", "Pendulum-v1", 10_000, -200),
    Row("simba", "Pendulum-v1", 10_000, -200),
    Row("redq", "Pendulum-v1", 3_000, -200),
    Row("droq", "Pendulum-v1", 3_000, -200),
    Row("impala", "CartPole-v1", 300_000, 450, seeds=3, keywords={"num_workers": 2}),
    Row("a3c", "CartPole-v1", 150_000, 150, seeds=3),
    Row("apex-dqn", "CartPole-v1", 150_000, 150, seeds=3),
    Row("apex-ddpg", "Pendulum-v1", 50_000, -300, seeds=3),
    Row("ppo", "envpool:LunarLander-v3", 1_000_000, 200),
    # The targets are CleanRL's means. It lists no Ant: that is Tianshou's less one deviation.
    Row("ppo", "envpool:HalfCheetah-v4", 1_000_000, 1443, seeds=3, eval_every=100_000),
    Row("ppo", "envpool:Hopper-v4", 1_000_000, 2383, seeds=3, eval_every=100_000),
    Row("ppo", "envpool:Walker2d-v4", 1_000_000, 2288, seeds=3, eval_every=100_000),
    Row("ppo", "envpool:Ant-v4", 1_000_000, 2179, seeds=3, eval_every=100_000),
    Row("sac", "envpool:HalfCheetah-v4", 100_000, 2000, seeds=1),
    Row("crossq", "envpool:HalfCheetah-v4", 100_000, 2000, seeds=1),
    Row("ppo", "envpool:Pong-v5", 2_000_000, 0, seeds=1, eval_every=100_000, stop_at=5),
]

PAPERS = {
    "ppo": "Schulman et al. 2017",
    "dqn": "Mnih et al. 2015",
    "c51": "Bellemare et al. 2017",
    "rainbow": "Hessel et al. 2018",
    "qrdqn": "Dabney et al. 2018a",
    "iqn": "Dabney et al. 2018b",
    "sac": "Haarnoja et al. 2018",
    "es": "Salimans et al. 2017",
    "ars": "Mania et al. 2018",
    "pg": "Williams 1992",
    "a2c": "Mnih et al. 2016",
    "npg": "Kakade 2001",
    "trpo": "Schulman et al. 2015",
    "pqn": "Gallici et al. 2025",
    "ddpg": "Lillicrap et al. 2016",
    "td3": "Fujimoto et al. 2018",
    "tqc": "Kuznetsov et al. 2020",
    "crossq": "Bhatt et al. 2024",
    "simba": "Lee et al. 2025",
    "redq": "Chen et al. 2021",
    "droq": "Hiraoka et al. 2022",
    "impala": "Espeholt et al. 2018",
    "a3c": "Mnih et al. 2016",
    "apex-dqn": "Horgan et al. 2018",
    "apex-ddpg": "Horgan et al. 2018",
}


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


def settings_of(row: Row) -> dict[str, Any]:
    """What the row and its preset come to, as JSON would give it back."""
    with start(row, 0) as trainer:
        settings = {
            "steps": row.steps,
            "num_envs": trainer.collector.env_num,
            **trainer.policy.settings(),
            **trainer.scheduler.describe(),
        }
    return json.loads(json.dumps(settings))


def train(row: Row, seed: int, run_dir: Path) -> dict[str, Any]:
    """One seed, from its checkpoint if it has one."""
    if any(run_dir.glob("checkpoints/*.ckpt")):
        trainer = rlkit.load(run_dir)
    else:
        shutil.rmtree(run_dir, ignore_errors=True)
        trainer = start(row, seed, run_dir=run_dir, keep_checkpoints=1)
    with trainer:
        early = {} if row.stop_at is None else {"target_return": row.stop_at}
        trainer.run(steps=row.steps, **early)
        score = float(trainer.evaluate(EPISODES).returns.mean())
    with open(run_dir / "progress.jsonl", encoding="utf-8") as lines:
        records = [json.loads(line) for line in lines]
    evaluations = [record["evaluation"] for record in records if record["evaluation"]]
    return {
        "score": round(score, 1),
        "best": round(max([score, *(each["return_mean"] for each in evaluations)]), 1),
        "training": records[-1]["return_mean"] and round(records[-1]["return_mean"], 1),
        "steps": trainer.env_steps,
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


def read(row: Row, results: Path) -> dict[str, Any]:
    path = results / f"{row.stem}.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else {"settings": None, "runs": {}}


def write(row: Row, results: Path, result: dict[str, Any]) -> None:
    runs = ",\n".join(f'  "{seed}": {json.dumps(run)}' for seed, run in result["runs"].items())
    results.mkdir(parents=True, exist_ok=True)
    partial = results / f"{row.stem}.partial"
    text = f'{{"settings": {json.dumps(result["settings"])},\n "runs": {{\n{runs}\n}}}}\n'
    partial.write_text(text, "utf-8")
    os.replace(partial, partial.with_suffix(".json"))


def run(row: Row, results: Path, work: Path) -> None:
    result, settings = read(row, results), settings_of(row)
    # A hyperparameter that is newer than the result does not outdate it.
    if result["settings"] is None or any(
        settings.get(name) != value for name, value in result["settings"].items()
    ):
        result = {"settings": settings, "runs": {}}
        shutil.rmtree(work / row.stem, ignore_errors=True)
        write(row, results, result)
    for seed in range(row.seeds):
        if str(seed) not in result["runs"]:
            run_dir = work / row.stem / str(seed)
            done = result["runs"][str(seed)] = train(row, seed, run_dir)
            write(row, results, result)
            shutil.rmtree(run_dir)
            print(f"{row.name}, seed {seed}: {done['score']}", flush=True)


def description(algorithm: str) -> list[str]:
    """The cells that say what an algorithm declares, and the conformance suite checks."""
    cls = find_algorithm(algorithm)
    supports = cls.supports
    actions = "any" if supports.actions == ANY_ACTION else ", ".join(supports.actions)
    flags = ["yes" if flag else "no" for flag in (supports.masks, supports.memory, cls.has_actor)]
    return [PAPERS[algorithm], actions, *flags]


def table(rows: Sequence[Row], results: Path) -> str:
    head = ["Name", "Paper", "Actions", "Masks", "Memory", "Captured"]
    head += ["Task", "Steps", "Target", "Median score", "Each seed"]
    lines = [f"| {' | '.join(head)} |", "|---" * len(head) + "|"]
    for row in rows:
        runs = read(row, results)["runs"].values()
        scores = [each["score"] for each in runs]
        steps = max((each["steps"] for each in runs), default=row.steps)
        verdict = "not run"
        if scores:
            median = statistics.median(scores)
            note = " (control)" if row.control else " (short)" * (median < row.target)
            verdict = f"**{median:.0f}**{note}"
            verdict += f" ({len(scores)} of {row.seeds} seeds)" * (len(scores) < row.seeds)
        label = ", ".join(f"`{part}`" for part in [row.algorithm, *row.name.split("/")[2:]])
        cells = [label, *description(row.algorithm), row.env, f"{steps / 1000:.0f}k"]
        cells += [f"{row.target:g}", verdict, ", ".join(f"{score:.0f}" for score in scores)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def curves(rows: Sequence[Row], results: Path) -> str:
    """An SVG with one panel for each row that has results, and one line for each seed."""
    panels = []
    for row in rows:
        lines = [each["curve"] for each in read(row, results)["runs"].values()]
        values = [row.target, *(y for line in lines for y in line if y is not None)]
        low, high = min(values), max(values)
        if low == high:
            continue
        left, top = len(panels) % 3 * 280 + 50, len(panels) // 3 * 170 + 30
        parts = [
            f'<g transform="translate({left},{top})">',
            '<rect width="210" height="110" fill="none" stroke="#999"/>',
            f'<text y="-8">{row.name.replace("/", ", ")}</text>',
            f'<g text-anchor="end"><text x="-4" y="8">{high:.0f}</text>',
            f'<text x="-4" y="110">{low:.0f}</text>',
            f'<text x="210" y="124">{row.steps // 1000}k steps</text></g>',
        ]
        for line in lines:
            points = " ".join(
                f"{210 * x / CURVE_POINTS:.0f},{110 * (high - y) / (high - low):.0f}"
                for x, y in enumerate(line, 1)
                if y is not None
            )
            parts.append(f'<polyline points="{points}" fill="none" stroke="#2166ac99"/>')
        panels.append("".join(parts) + "</g>")
    size = f'width="840" height="{-(-len(panels) // 3) * 170}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *panels, "</svg>\n"])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["run", "table", "docs"])
    parser.add_argument("rows", nargs="*", help="algorithms, or patterns of ALGORITHM/TASK")
    parser.add_argument("--results", type=Path, default=HERE / "results" / "learning")
    parser.add_argument("--work", type=Path, default=HERE.parent / "runs" / "learning")
    options = parser.parse_args(arguments)
    rows = [] if options.rows else ROWS
    for pattern in options.rows:
        found = [r for r in ROWS if pattern == r.algorithm or fnmatch.fnmatch(r.name, pattern)]
        if not found:
            parser.error(f"no row matches {pattern!r}; there are {', '.join(r.name for r in ROWS)}")
        rows += [row for row in found if row not in rows]
    if options.command == "docs":
        page = HERE.parent / "docs" / "algorithms.md"
        text, new = page.read_text("utf-8"), table(rows, options.results) + "\n"
        page.write_text(re.sub(r"^\| Name .*\n(\|.*\n)*", new, text, count=1, flags=re.M), "utf-8")
        (page.parent / "images" / "learning.svg").write_text(curves(rows, options.results), "utf-8")
        return
    for row in rows if options.command == "run" else ():
        run(row, options.results, options.work)
    print(table(rows, options.results))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")
