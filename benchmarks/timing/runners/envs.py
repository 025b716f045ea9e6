"""A limit, not a peer: the envs stepped with ready-made actions, and nothing stored."""

from itertools import cycle

import gymnasium

from timing.runners import Job, make_pool, repeat
from timing.workloads import Workload

PACKAGES = ("envpool", "gymnasium")


def build(workload: Workload, variant: str) -> Job:
    count = workload.num_envs
    if workload.vectorize == "envpool":
        pool = make_pool(workload.env, count)
        pool.reset()
        space = gymnasium.vector.utils.batch_space(pool.action_space, count)
        batches = cycle([space.sample() for _ in range(1000)])
        return repeat(lambda: pool.step(next(batches)), workload.steps, worth=count)
    env = gymnasium.make(workload.env)
    env.reset(seed=0)
    samples = [env.action_space.sample() for _ in range(1000)]
    # Gymnasium checks a plain int faster than one of NumPy's.
    actions = cycle([action if action.ndim else int(action) for action in samples])

    def step() -> None:
        _, _, terminated, truncated, _ = env.step(next(actions))
        if terminated or truncated:
            env.reset()

    return repeat(step, workload.chunk)
