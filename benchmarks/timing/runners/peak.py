"""A limit, not a peer: the multiply-adds of a workload's networks, as one large matrix product."""

import math

import torch

from timing.runners import Job, repeat
from timing.workloads import Workload

PACKAGES = ("torch",)
_WIDTH, _LEAST_ROWS = 512, 2048


def build(workload: Workload, variant: str) -> Job:
    rows = workload.chunk * workload.multiply_adds / _WIDTH**2
    chunks = math.ceil(_LEAST_ROWS / rows)
    left, right = torch.randn(round(rows * chunks), _WIDTH), torch.randn(_WIDTH, _WIDTH)
    out = torch.empty_like(left)
    return repeat(lambda: torch.mm(left, right, out=out), 1, worth=chunks * workload.chunk)
