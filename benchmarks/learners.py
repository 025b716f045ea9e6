"""Times two learners on two cores against one learner on one.

    python benchmarks/learners.py

Needs two idle cores and about 30 s. The runs of a workload take turns, an iteration each, and all
sampling is counted. It writes benchmarks/results/learners.json and the table in docs/learners.md.
"""

import os
import statistics
import time
from contextlib import ExitStack
from typing import Any

import torch

import rlkit
from command_line import make_parser
from doc_tables import markdown, publish
from files import RESULTS, write_json

TURNS = 7
PPO = {"num_envs": 16, "rollout_steps": 256, "batch_size": 4096, "epochs": 8, "hidden": (256, 256)}
SAC = {"num_envs": 2, "batch_size": 2048, "learning_starts": 8, "iteration_steps": 8}
WORKLOADS = {
    "PPO, 256×256, minibatches of 4,096": ("ppo", "CartPole-v1", PPO),
    "SAC, 256×256, batches of 2,048": ("sac", "Pendulum-v1", {**SAC, "hidden": (256, 256)}),
    "PPO, CartPole's preset": ("ppo", "CartPole-v1", {}),
}


def measure(algorithm: str, env: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Env steps a second in each turn, by the number of learners."""
    common = {"seed": 0, "schedule_steps": 10**6, "eval_every": None, "progress": False}
    rates: dict[int, list[float]] = {1: [], 2: []}
    shares = []
    with ExitStack() as stack:
        trainers = {
            count: stack.enter_context(
                rlkit.train(algorithm, env, 0, num_learners=count, **common, **settings)
            )
            for count in rates
        }
        for trainer in trainers.values():
            trainer.run(iterations=2)  # compiles the steps, and makes their first checks
        for _ in range(TURNS):
            for count, trainer in trainers.items():
                before, started = trainer.env_steps, time.perf_counter()
                while time.perf_counter() - started < 0.2:
                    times = trainer.step()["time"]
                rates[count].append((trainer.env_steps - before) / (time.perf_counter() - started))
                shares += [times["learning"] / times["iteration"]] * (count == 1)
    return {"one": rates[1], "two": rates[2], "learning_share": statistics.median(shares)}


def table(results: dict[str, Any]) -> str:
    head, lines = ["Workload", "Time in learning", "One learner", "Two learners", "Ratio"], []
    for name, row in results["workloads"].items():
        ratios = [two / one for one, two in zip(row["one"], row["two"], strict=True)]
        cells = [name, f"{row['learning_share']:.0%}"]
        cells += [f"{statistics.median(row[key]):,.0f}" for key in ("one", "two")]
        cells += [f"{statistics.median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"]
        lines.append(cells)
    return markdown([*head, "Range of the ratio"], lines)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--dry-run", action="store_true", help="print, and write no file")
    options = parser.parse_args()
    torch.set_num_threads(1)
    results: dict[str, Any] = {"cores": os.cpu_count(), "load": os.getloadavg()[0]}
    results["workloads"] = {name: measure(*each) for name, each in WORKLOADS.items()}
    print(text := table(results))
    if not options.dry_run:
        write_json(RESULTS / "learners.json", results)
        publish("learners.md", "measured", text)


if __name__ == "__main__":
    main()
