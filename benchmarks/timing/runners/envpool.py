"""A limit, not a peer: envpool stepped with ready-made actions, and nothing stored."""

from itertools import cycle

import numpy as np

from timing.runners import Job, make_pool, repeat
from timing.workloads import Workload

PACKAGES = ("envpool",)


def build(workload: Workload, variant: str) -> Job:
    pool = make_pool(workload.env, workload.num_envs)
    pool.reset()
    shape = (1000, workload.num_envs)
    actions = cycle(list(np.random.default_rng(0).integers(pool.action_space.n, size=shape)))
    return repeat(lambda: pool.step(next(actions)), workload.steps, worth=workload.num_envs)
