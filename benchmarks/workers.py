"""Measures how sampling scales with local workers, and what a worker costs the learner.

    python benchmarks/workers.py

Needs two idle cores and about a minute. It writes benchmarks/results/workers.json and the tables
in docs/workers.md. The learning scores of A3C, IMPALA and Ape-X come from benchmarks/learning.py.
"""

import argparse
import json
import os
import re
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import rlkit
from rlkit.distributed import RolloutWorkers, WorkerCollector
from rlkit.policy import PPO

HERE = Path(__file__).resolve().parent
REPEATS = 7
ENVS, STEPS = 8, 32
"""A fragment whose cost is measured has so many envs, and so many steps of each."""
SLOW_STEP = 0.005


class Slow(gymnasium.Env):
    """Each step does a fixed amount of arithmetic, and sleeps."""

    observation_space = spaces.Box(-1, 1, (4,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, work: int = 0, sleep: float = 0.0) -> None:
        self.work, self.sleep = work, sleep

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.time = 0
        return np.zeros(self.observation_space.shape, self.observation_space.dtype), {}

    def step(self, action: Any) -> Any:
        sum(number * number for number in range(self.work))
        if self.sleep:
            time.sleep(self.sleep)
        self.time += 1
        obs = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        return obs, 1.0, self.time == 100, False, {}


class Frames(Slow):
    observation_space = spaces.Box(0, 255, (4, 84, 84), np.uint8)


def seconds(action: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> float:
    started = clock()
    action()
    return clock() - started


def scaling(name: str, env: Any, many: int, steps: int) -> dict[str, Any]:
    """Steps per second into the learner's buffer, with one env in each worker."""
    rates: dict[int, list[float]] = {1: [], many: []}
    with ExitStack() as stack:
        collectors = {}
        for count in rates:
            workers = stack.enter_context(RolloutWorkers(env, count, seed=0))
            policy = PPO(workers.single_action_space, workers.single_observation_space, seed=0)
            collectors[count] = WorkerCollector(policy, workers, policy.make_buffer(count))
            collectors[count].collect(steps * count)
        for _ in range(REPEATS):  # in turns, so that a change in the machine's load hits both
            for count, collector in collectors.items():
                spent = seconds(partial(collector.collect, steps * count))
                rates[count].append(steps * count / spent)
    one, all_ = (statistics.median(each) for each in rates.values())
    return {"env": name, "workers": many, "one": one, "many": all_}


def costs(name: str, algorithm: str, env: Any, repeats: int, **settings: Any) -> dict[str, Any]:
    """The processor seconds that one fragment takes, in the learner and in the worker."""
    common = {"num_workers": 1, "num_envs": ENVS, "background": False, "preset": "default"}
    with rlkit.train(algorithm, env, 0, seed=0, eval_every=None, **common, **settings) as trainer:
        policy, collector, rows = trainer.policy, trainer.collector, ENVS * STEPS

        def median(action: Callable[[], Any]) -> float:
            action()
            return statistics.median(seconds(action, time.process_time) for _ in range(repeats))

        def worker_clock() -> float:
            return collector.env.foreach_worker(lambda worker: time.process_time())[0]

        whole = median(partial(collector.collect, rows))
        with_weights = median(partial(collector.foreach_worker, bool))
        broadcast = with_weights - median(partial(collector.env.foreach_worker, bool))
        sample = partial(collector.sample, rows)
        sampling = [seconds(sample, worker_clock) for _ in range(repeats)]
        updates = 1 if policy.on_policy else rows / policy.train_every
        return {
            "run": name,
            "weight_bytes": collector._sender.pack().tensors.nbytes,
            "broadcast": broadcast,
            "fragment": whole - broadcast,
            "update": updates * median(partial(policy.update, collector.buffer)),
            "sampling": statistics.median(sampling),
        }


def tables(results: dict[str, Any]) -> str:
    lines = [
        "| Env | Workers | Steps/s with one | With all | Speed-up |",
        "|---" * 5 + "|",
    ]
    for row in results["scaling"]:
        lines.append(
            f"| {row['env']} | {row['workers']} | {row['one']:,.0f} | {row['many']:,.0f} "
            f"| {row['many'] / row['one']:.2f} |"
        )
    heads = ["Run", "Weights", "Broadcast", "Fragment", "Update", "Sampling", "Saturates at"]
    lines += ["", f"| {' | '.join(heads)} | With 5 ms steps |", "|---" * 8 + "|"]
    for row in results["costs"]:
        learner = row["broadcast"] + row["fragment"] + row["update"]
        times = [f"{1000 * row[key.lower()]:.2f} ms" for key in heads[2:6]]
        workers = [(row["sampling"] + ENVS * STEPS * step) / learner for step in (0, SLOW_STEP)]
        cells = [row["run"], f"{row['weight_bytes'] / 1000:,.0f} kB", *times]
        lines.append(f"| {' | '.join([*cells, *(f'{count:,.1f}' for count in workers)])} |")
    machine = f"On {results['cores']} cores, with a load of {results['load']:.1f} at the start."
    return "\n".join([*lines, "", machine])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dry-run", action="store_true", help="print, and write no file")
    options = parser.parse_args()
    torch.set_num_threads(1)
    results: dict[str, Any] = {"cores": os.cpu_count(), "load": os.getloadavg()[0]}
    rollout = {"rollout_steps": STEPS}
    results["costs"] = [
        costs("IMPALA, CartPole", "impala", "CartPole-v1", 100, **rollout),
        costs("PPO, CartPole", "ppo", "CartPole-v1", 50, **rollout),
        costs("Ape-X DQN, CartPole", "apex-dqn", "CartPole-v1", 100, fragment_steps=STEPS),
        costs("IMPALA, 4×84×84 frames", "impala", Frames, 3, **rollout),
    ]
    results["scaling"] = [
        scaling("Computes at each step", partial(Slow, work=30_000), 2, 128),
        scaling("Sleeps 5 ms a step", partial(Slow, sleep=SLOW_STEP), 16, 100),
    ]
    print(text := tables(results))
    if not options.dry_run:
        (HERE / "results" / "workers.json").write_text(json.dumps(results, indent=1) + "\n")
        page = HERE.parent / "docs" / "workers.md"
        marked = r"(?s)(?<=<!-- measured -->\n).*?(?=<!-- end -->)"
        page.write_text(re.sub(marked, text + "\n", page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
