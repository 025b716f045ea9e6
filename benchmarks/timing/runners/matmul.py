"""A limit, not a peer: only the hidden-layer matrix products of one SAC step."""

import torch

from timing.runners import Job, repeat
from timing.workloads import Workload

PACKAGES = ("torch",)

# Targets: actor 1, critics 2. Critics: forward 2, backward 4.
# Actor: forward 1, backward 2, and through the critics 2 each way.
_PRODUCTS = 16


def build(workload: Workload, variant: str) -> Job:
    inputs, outputs = workload.hidden
    batch, weights = torch.randn(workload.batch_size, inputs), torch.randn(inputs, outputs)
    out = torch.empty(workload.batch_size, outputs)

    def step() -> None:
        for _ in range(_PRODUCTS):
            torch.mm(batch, weights, out=out)

    return repeat(step, workload.steps)
