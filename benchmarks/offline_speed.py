"""Gradient steps per second of BC and IQL, in rlkit and in d3rlpy.

    python benchmarks/offline_speed.py

Both learn from the same 100,000 random transitions (17 observations, 6 actions), with 64-64 ReLU
networks, batches of 256 and one thread. They take turns on one core, and time is the process's CPU
time. rlkit is timed through its Trainer. d3rlpy is timed on what its `fit` does in each step,
sampling and updating, and also on updating alone. It gets an environment of its own under .peers/.
"""

import argparse
import importlib.metadata
import json
import os
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np

from command_line import make_parser
from doc_tables import markdown
from files import RESULTS, write_json
from timing.measure import turns
from timing.process import Process
from timing.worker import open_replies

TRANSITIONS, EPISODE, OBSERVATIONS, ACTIONS = 100_000, 1000, 17, 6
HIDDEN, BATCH = (64, 64), 256
ALGORITHMS = ("bc", "iql")
ENTRANTS = ("rlkit", "d3rlpy", "d3rlpy, no sampling")

Job = tuple[Callable[[], int], int]
"""A function that trains for a while and gives its number of steps; and the count of weights."""


def columns() -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    obs = rng.standard_normal((TRANSITIONS + 1, OBSERVATIONS), np.float32)
    act = rng.uniform(-1, 1, (TRANSITIONS, ACTIONS)).astype(np.float32)
    ends = np.arange(1, TRANSITIONS + 1) % EPISODE == 0
    return obs, act, rng.standard_normal(TRANSITIONS), ends


def rlkit_jobs(algorithm: str) -> dict[str, Job]:
    from gymnasium.spaces import Box

    import rlkit
    from rlkit.data import ReplayBuffer
    from rlkit.offline import Dataset

    obs, act, rew, ends = columns()
    buffer = ReplayBuffer.from_data(obs[:-1], act, rew, np.zeros_like(ends), ends, ends, obs[1:])
    data = Dataset(buffer, Box(-np.inf, np.inf, (OBSERVATIONS,)), Box(-1, 1, (ACTIONS,)))
    settings = {"hidden": HIDDEN, "batch_size": BATCH, "normalize_obs": False}
    trainer = rlkit.train(algorithm, dataset=data, steps=0, seed=0, **settings)

    def advance() -> int:
        before = trainer.policy.gradient_steps
        return trainer.step()["gradient_steps"] - before

    weights = sum(p.numel() for p in trainer.policy.parameters() if p.requires_grad)
    return {"rlkit": (advance, weights)}


def d3rlpy_jobs(algorithm: str) -> dict[str, Job]:
    import d3rlpy

    obs, act, rew, ends = columns()
    data = d3rlpy.dataset.MDPDataset(obs[:-1], act, rew, np.zeros_like(ends), ends)
    layers = d3rlpy.models.VectorEncoderFactory(list(HIDDEN))
    if algorithm == "bc":
        config = d3rlpy.algos.BCConfig(batch_size=BATCH, encoder_factory=layers)
    else:
        encoders = {f"{part}_encoder_factory": layers for part in ("actor", "critic", "value")}
        config = d3rlpy.algos.IQLConfig(batch_size=BATCH, **encoders)
    learner = config.create(device="cpu:0")
    learner.build_with_dataset(data)
    fixed = data.sample_transition_batch(BATCH)

    def advance(samples: bool) -> int:
        before = learner.grad_step
        for _ in range(20):
            learner.update(data.sample_transition_batch(BATCH) if samples else fixed)
        return learner.grad_step - before

    optimizers = [m.optim for m in vars(learner.impl.modules).values() if hasattr(m, "optim")]
    weights = sum(p.numel() for o in optimizers for g in o.param_groups for p in g["params"])
    return {
        "d3rlpy": (lambda: advance(True), weights),
        "d3rlpy, no sampling": (lambda: advance(False), weights),
    }


def serve(library: str) -> None:
    """Time one stretch for each request on standard input."""
    reply = open_replies()
    make = rlkit_jobs if library == "rlkit" else d3rlpy_jobs
    jobs = {algorithm: make(algorithm) for algorithm in ALGORITHMS}
    versions = {name: importlib.metadata.version(name) for name in (library, "torch")}
    for line in sys.stdin:
        algorithm, entrant, seconds = json.loads(line)
        (advance, weights), started = jobs[algorithm][entrant], process_time()
        steps = advance()
        while process_time() - started < seconds:
            steps += advance()
        rate = round(steps / (process_time() - started))
        reply({"rate": rate, "weights": weights, "versions": versions})


def measure(rounds: int, seconds: float) -> dict[str, Any]:
    core = [max(os.sched_getaffinity(0))]
    with ExitStack() as stack:
        workers = {
            library: stack.enter_context(
                closing(Process(library, ["offline_speed", "--serve", library], core))
            )
            for library in ("rlkit", "d3rlpy")
        }

        def ask(algorithm: str, entrant: str, seconds: float) -> dict[str, Any]:
            return workers[entrant.partition(",")[0]].ask([algorithm, entrant, seconds])

        figures: dict[str, Any] = {}
        for algorithm in ALGORITHMS:
            row = figures[algorithm] = {}
            for entrant in ENTRANTS:
                warm_up = ask(algorithm, entrant, 0.2)
                row[entrant] = {key: warm_up[key] for key in ("weights", "versions")} | {
                    "rates": []
                }
            for entrant in turns(ENTRANTS, rounds):
                row[entrant]["rates"].append(ask(algorithm, entrant, seconds)["rate"])
    return figures


def table(figures: dict[str, Any]) -> str:
    lines = []
    for algorithm, row in figures.items():
        ours, *others = (statistics.median(row[entrant]["rates"]) for entrant in ENTRANTS)
        cells = [f"{ours:,.0f}", *(f"{rate:,.0f} ({ours / rate:.1f}×)" for rate in others)]
        lines.append([f"`{algorithm}`", *cells])
    return markdown(["Gradient steps per CPU second", *ENTRANTS], lines)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each turn")
    parser.add_argument("--results", type=Path, default=RESULTS / "offline" / "speed.json")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve)
        return
    figures = measure(options.rounds, options.seconds)
    write_json(options.results, figures, indent=None)
    print(table(figures))


if __name__ == "__main__":
    main()
