"""Times one gradient step at growing sizes: natively and eagerly, on one thread and on two.

With `--busy N`, so many other processes compute all the while. It needs two cores.

    python benchmarks/capture.py
"""

import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn

from command_line import make_parser
from doc_tables import markdown, table_row
from rlkit.capture import CapturedStep
from rlkit.nn import Adam
from rlkit.nn.encoders import cnn
from rlkit.nn.mlp import MLP

CASES = {
    "MLP 64-64, batch 64": (lambda: MLP(17, (64, 64)), (64, 17)),
    "MLP 256-256, batch 256": (lambda: MLP(17, (256, 256)), (256, 17)),
    "MLP 512-512, batch 512": (lambda: MLP(17, (512, 512)), (512, 17)),
    "MLP 1024-1024, batch 512": (lambda: MLP(17, (1024, 1024)), (512, 17)),
    "CNN 3×12×12, batch 64": (lambda: cnn((3, 12, 12)), (64, 3, 12, 12)),
    "CNN 3×32×32, batch 64": (lambda: cnn((3, 32, 32)), (64, 3, 32, 32)),
    "CNN 4×84×84, batch 4": (lambda: cnn((4, 84, 84)), (4, 4, 84, 84)),
    "CNN 4×84×84, batch 32": (lambda: cnn((4, 84, 84)), (32, 4, 84, 84)),
}
COLUMNS = {
    "Captured, 1 thread, µs": {"threads": 1},
    "2 threads": {"threads": 2},
    "Eager, 1 thread": {"threads": 1, "capture": False},
    "Eager, 2 threads": {"threads": 2, "capture": False},
}
ROUNDS = 3


def gradient_step(make, **options):
    torch.manual_seed(0)
    owner = nn.Module()
    owner.network = make()
    owner.optimizer = Adam(owner, "network")

    def descend(inputs):
        owner.optimizer.minimize((owner.network(inputs["x"]) - 1).square().mean(), 1e-5)
        return {}

    return CapturedStep(descend, owner, **options)


def microseconds(step, inputs, seconds):
    """The mean of a stretch of calls, so that waits for a core count in full."""
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        step(inputs)
        calls += 1
    return 1e6 * elapsed / calls


def row(name, seconds):
    make, shape = CASES[name]
    inputs = {"x": np.random.default_rng(0).random(shape, np.float32)}
    steps = [gradient_step(make, **options) for options in COLUMNS.values()]
    for step in steps * 4:  # past the trace and the first checks
        step(inputs)
    rounds = [[microseconds(step, inputs, seconds) for step in steps] for _ in range(ROUNDS)]
    times = (f"{time:,.0f}" for time in np.median(rounds, 0))
    return [name, *times, steps[0].report().partition(",")[0]]


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--busy", type=int, default=0, help="processes that compete for the cores")
    parser.add_argument("--only", default="", help="the steps whose names have this text")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each timed stretch")
    args = parser.parse_args()
    print(markdown(["Step", *COLUMNS, "Runs"]))
    with ExitStack() as stack:
        for _ in range(args.busy):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        for name in (name for name in CASES if args.only in name):
            print(table_row(row(name, args.seconds)), flush=True)


if __name__ == "__main__":
    main()
