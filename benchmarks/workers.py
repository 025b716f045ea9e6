"""Measures what workers and learners cost, and estimates from that how a run scales.

    python benchmarks/workers.py [costs] [timings] [speed-ups]

`costs` goes by processor time. The others go by the clock, and need two idle cores. Each takes
under a minute, and writes benchmarks/results/workers.json and the tables in docs/workers.md. The
learning scores of A3C, IMPALA and Ape-X come from benchmarks/learning.py.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import rlkit
from command_line import add_names, make_parser
from doc_tables import markdown, publish
from files import RESULTS, read_json, write_json
from rlkit.capture.exchanges import among
from rlkit.distributed import RolloutWorkers, WorkerCollector
from rlkit.distributed.group import Group, Link
from rlkit.policy import PPO
from scaling_model import MOST_CORES, Network, Split, Workload, best_split, estimate, saturation

SAVED = RESULTS / "workers.json"
REPEATS = 7
WARM_UP = 3
"""The first calls of a step trace it and check it."""
ENVS, STEPS = 8, 32
"""A fragment whose cost is measured has so many envs, and so many steps of each."""
SLOW_STEP = 0.005
LEARNERS = 8
"""An update is timed whole, and as one of so many learners makes it."""
LARGE_BYTES = 2**23
CORES = (8, 64, 512)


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


class Run(NamedTuple):
    algorithm: str
    env: Any
    repeats: int
    background: bool
    fragments: int = 1
    """In the rollout whose update is timed."""

    def start(self, **settings: Any) -> rlkit.Trainer:
        if self.algorithm == "apex-dqn":  # whose fragments have STEPS by default
            settings["learning_starts"] = ENVS * STEPS
        else:
            settings["rollout_steps"] = STEPS
        common = {"seed": 0, "preset": "default", "eval_every": None, "progress": False}
        return rlkit.train(self.algorithm, self.env, 0, schedule_steps=10**7, **common, **settings)


RUNS = {
    "IMPALA, CartPole": Run("impala", "CartPole-v1", 60, background=True, fragments=8),
    "PPO, CartPole": Run("ppo", "CartPole-v1", 30, background=False, fragments=8),
    "Ape-X DQN, CartPole": Run("apex-dqn", "CartPole-v1", 60, background=True),
    "IMPALA, 4×84×84 frames": Run("impala", Frames, 3, background=True),
}


class Twins:
    """Stands in for other learners that hold the same numbers, and notes each reduction's size."""

    rank, count = 0, LEARNERS

    def __init__(self) -> None:
        self.sizes: list[int] = []

    def reduce(self, tensor: torch.Tensor, how: str) -> None:
        self.sizes.append(tensor.nbytes)
        if how == "sum":
            tensor.mul_(self.count)

    def gather(self, value: object) -> list[object]:
        self.sizes += [0, 0]  # the sizes go round, and then the values
        return [value] * self.count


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


def median_time(
    action: Callable[[], Any], repeats: int, clock: Callable[[], float] = time.process_time
) -> float:
    for _ in range(WARM_UP):
        action()
    return statistics.median(seconds(action, clock) for _ in range(repeats))


def fragment_costs(run: Run) -> dict[str, Any]:
    """The processor seconds that one fragment takes, in the learner and in the worker."""
    with run.start(num_workers=1, num_envs=ENVS, background=False) as trainer:
        collector, median = trainer.collector, partial(median_time, repeats=run.repeats)

        def worker_clock() -> float:
            return collector.env.foreach_worker(lambda worker: time.process_time())[0]

        whole = median(partial(collector.collect, ENVS * STEPS))
        with_weights = median(partial(collector.foreach_worker, bool))
        broadcast = with_weights - median(partial(collector.env.foreach_worker, bool))
        # Reading a worker's clock takes some of its time.
        reading = median_time(bool, 3, worker_clock)
        collector.fragment_steps = STEPS
        many = seconds(partial(collector.sample, run.repeats * ENVS * STEPS), worker_clock)
        return {
            "weight_bytes": collector._sender.pack().tensors.nbytes,
            "broadcast": broadcast,
            "fragment": whole - broadcast,
            "sampling": (many - reading) / run.repeats,
        }


def update_costs(run: Run) -> dict[str, Any]:
    """The processor seconds of an update, by one learner and by one of several, in turns."""
    envs, twins = ENVS * run.fragments, Twins()
    with ExitStack() as stack:
        updates = []
        for count, peers in ((envs, None), (envs // LEARNERS, twins)):
            trainer = stack.enter_context(run.start(num_workers=0, num_envs=count))
            trainer.collector.collect(count * STEPS)
            updates.append(partial(_update, trainer, peers))
        times = [
            [seconds(update, time.process_time) for update in updates]
            for _ in range(WARM_UP + run.repeats)
        ]
        twins.sizes.clear()
        updates[1]()
        policy = trainer.policy
    alone, as_one_of_several = np.median(times[WARM_UP:], 0).tolist()
    per_fragment = 1 / run.fragments if policy.on_policy else ENVS * STEPS / policy.train_every
    return {
        "update_alone": alone,
        "update_shared": as_one_of_several,
        "updates": per_fragment,
        "is_one_batch": policy.on_policy and getattr(policy, "batch_size", None) is None,
        "reductions": len(twins.sizes),
        "reduced_bytes": sum(twins.sizes),
        "background": run.background,
    }


def _update(trainer: rlkit.Trainer, peers: Twins | None) -> None:
    with among(peers):
        trainer.policy.update(trainer.collector.buffer)


def reduction_times() -> dict[str, float]:
    """The seconds in which two learners on this machine sum one number, and `LARGE_BYTES`."""
    with tempfile.TemporaryDirectory() as folder:
        other = multiprocessing.Process(target=_reduce, args=(1, f"{folder}/store"))
        other.start()
        times = _reduce(0, f"{folder}/store")
        other.join()
    return times


def _reduce(rank: int, file: str) -> dict[str, float]:
    store, times = torch.distributed.FileStore(file, 2), {}
    with closing(Group(store, rank, Link(2, 60.0, False), "127.0.0.1", 60.0)) as group:
        for name, numbers, repeats in (("small", 1, 1000), ("large", LARGE_BYTES // 4, 30)):
            reduce = partial(group.reduce, torch.zeros(numbers), "sum")
            times[name] = median_time(reduce, repeats, time.perf_counter)
    return times


def throughput(run: Run) -> float:
    """The env steps in a second of a whole run with one learner and one worker."""
    with run.start(num_workers=1, num_envs=ENVS, background=run.background) as trainer:
        trainer.run(iterations=2)
        steps, started = trainer.env_steps, time.perf_counter()
        trainer.run(seconds=trainer.totals.seconds + 1.5)
        return (trainer.env_steps - steps) / (time.perf_counter() - started)


def workload(row: dict[str, Any], step_seconds: float = 0.0) -> Workload:
    """An update takes `fixed + rest` alone, and `fixed + rest / LEARNERS` as one of several."""
    alone = row["update_alone"]
    rest = min(alone, max(0.0, (alone - row["update_shared"]) * LEARNERS / (LEARNERS - 1)))
    return Workload(
        steps=ENVS * STEPS,
        sampling=row["sampling"] + ENVS * STEPS * step_seconds,
        intake=row["broadcast"] + row["fragment"],
        shared=rest * row["updates"],
        fixed=alone - rest,
        updates=None if row["is_one_batch"] else row["updates"],
        reductions=row["reductions"],
        reduced_bytes=row["reduced_bytes"],
        background=row["background"],
    )


def network(times: dict[str, float]) -> Network:
    return Network(times["small"], (times["large"] - times["small"]) / LARGE_BYTES)


def measured_tables(results: dict[str, Any]) -> str:
    speed_ups = []
    for row in results["scaling"]:
        rates = f"{row['one']:,.0f}", f"{row['many']:,.0f}", f"{row['many'] / row['one']:.2f}"
        speed_ups.append([row["env"], row["workers"], *rates])
    costs = []
    for row in results["costs"]:
        work = workload(row)
        times = [row["sampling"], work.intake, work.shared, work.fixed * row["updates"]]
        cells = [row["run"], f"{row['weight_bytes'] / 1000:,.0f} kB"]
        cells += [f"{1000 * each:,.2f} ms" for each in times]
        costs.append([*cells, f"{row['reductions'] * row['updates']:.3g}"])
    small, large = (1000 * results["reduction"][size] for size in ("small", "large"))
    parts = [
        markdown(["Env", "Workers", "Steps/s with one", "With all", "Speed-up"], speed_ups),
        markdown(
            ["Run", "Weights", "Sampling", "Intake", "Arithmetic", "Fixed cost", "Reductions"],
            costs,
        ),
        f"Two learners sum one number in {small:.2f} ms, and {LARGE_BYTES >> 20} MiB in "
        f"{large:.1f} ms, over gloo on loopback. The machine has {results['cores']} cores.",
    ]
    return "\n\n".join(parts)


def estimated_tables(results: dict[str, Any]) -> str:
    link, rows, checks = network(results["reduction"]), [], []
    works = {row["run"]: workload(row) for row in results["costs"]}
    for name, rate in results["throughput"].items():
        expected = estimate(works[name], link, 1, 1).steps_per_second
        checks.append([name, _rounded(expected), _rounded(rate), f"{rate / expected:.2f}"])
    for row in results["costs"][:3]:
        works[row["run"].replace("CartPole", "5 ms steps")] = workload(row, SLOW_STEP)
    for name, work in works.items():
        splits = [best_split(work, link, cores) for cores in CORES]
        end = saturation(work, link)
        saturated = f"over {MOST_CORES // 2:,}" if end is None else f"{end[0]:,}: {end[1]}"
        grown = "" if work.updates is None else _cell(best_split(work, link, CORES[-1], True))
        rows.append([name, *map(_cell, splits), saturated, grown])
    heads = ["Run", *(f"{cores} cores" for cores in CORES), "Cores that saturate it"]
    parts = [
        markdown([*heads, f"{CORES[-1]} cores, a whole batch each"], rows),
        markdown(["One learner and one worker", "Estimated", "Measured", "Ratio"], checks),
    ]
    return "\n\n".join(parts)


def _cell(split: Split) -> str:
    return f"{_rounded(split.steps_per_second)} ({split.learners} + {split.workers})"


def _rounded(rate: float) -> str:
    return f"{float(f'{rate:.2g}'):,.0f}"


def tables(results: dict[str, Any]) -> dict[str, str]:
    """By their marks in docs/workers.md."""
    return {"measured": measured_tables(results), "estimated": estimated_tables(results)}


def measure_costs() -> dict[str, Any]:
    return {
        "costs": [
            {"run": name, **fragment_costs(run), **update_costs(run)} for name, run in RUNS.items()
        ]
    }


def measure_timings() -> dict[str, Any]:
    return {
        "cores": os.cpu_count(),
        "reduction": reduction_times(),
        "throughput": {name: throughput(run) for name, run in list(RUNS.items())[:3]},
    }


def measure_speed_ups() -> dict[str, Any]:
    return {
        "scaling": [
            scaling("Computes at each step", partial(Slow, work=30_000), 2, 128),
            scaling("Sleeps 5 ms a step", partial(Slow, sleep=SLOW_STEP), 16, 100),
        ],
    }


def main() -> None:
    parts = {"costs": measure_costs, "timings": measure_timings, "speed-ups": measure_speed_ups}
    parser = make_parser(__doc__)
    add_names(parser, "part", parts)
    parser.add_argument("--dry-run", action="store_true", help="print, and write no file")
    options = parser.parse_args()
    torch.set_num_threads(1)
    results = read_json(SAVED)
    for part in options.parts or parts:
        results |= parts[part]()
    if not options.dry_run:
        write_json(SAVED, results)
    for mark, text in tables(results).items():
        print(text, end="\n\n")
        if not options.dry_run:
            publish("workers.md", mark, text)


if __name__ == "__main__":
    main()
