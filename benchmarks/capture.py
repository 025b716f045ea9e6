"""Times one gradient step natively and eagerly at growing sizes, to show where the two cross.

The limits of `rlkit.capture.backend.CpuBackend` come from this table.

    python benchmarks/capture.py
"""

import timeit
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from torch import nn

from rlkit.capture import CapturedStep
from rlkit.capture.backend import CpuBackend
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


def measure(make, shape, **options):
    """Microseconds for a step, and how it ran."""
    torch.manual_seed(0)
    owner = nn.Module()
    owner.network = make()
    owner.optimizer = Adam(owner, "network")

    def descend(inputs):
        owner.optimizer.minimize((owner.network(inputs["x"]) - 1).square().mean(), 1e-5)
        return {}

    step = CapturedStep(descend, owner, **options)
    inputs = {"x": np.random.default_rng(0).random(shape, np.float32)}
    times = timeit.repeat(lambda: step(inputs), number=1, repeat=20)
    return 1e6 * float(np.median(times[5:])), step.report().partition(",")[0]


def main():
    print(
        "| Step | Native, µs | Eager, 1 thread | Eager, 2 threads | Runs |\n|---|---|---|---|---|"
    )
    for name, case in CASES.items():
        unlimited = replace(CpuBackend.costs, max_multiply_adds=float("inf"))
        with mock.patch.object(CpuBackend, "costs", unlimited):
            native, _ = measure(*case)
        one, two = (measure(*case, capture=False, threads=threads)[0] for threads in (1, 2))
        print(f"| {name} | {native:,.0f} | {one:,.0f} | {two:,.0f} | {measure(*case)[1]} |")


if __name__ == "__main__":
    main()
