"""A limit, not a peer: the envs stepped with ready-made actions, and nothing stored."""

from itertools import cycle

import gymnasium

from timing.runners import Job, make_pool, repeat
from timing.workloads import Workload

PACKAGES = ("envpool", "gymnasium")


def build(workload: Workload, variant: str) -> Job:
    count = workload.num_envs
    if workload.vectorize in ("envpool", "tensor"):
        pool = make_pool(workload.env, count)
        pool.reset()
        space = gymnasium.vector.utils.batch_space(pool.action_space, count)
        batches = cycle([space.sample() for _ in range(1000)])
        return repeat(lambda: pool.step(next(batches)), workload.steps, worth=count)
    # Without its wrappers, since rlkit passes them by and counts for the time limit itself.
    env = gymnasium.make(workload.env).unwrapped
    limit = gymnasium.spec(workload.env).max_episode_steps
    env.reset(seed=0)
    samples = [env.action_space.sample() for _ in range(1000)]
    # Gymnasium checks a plain int faster than one of NumPy's.
    actions = cycle([action if action.ndim else int(action) for action in samples])
    length = 0

    def step() -> None:
        nonlocal length
        length += 1
        if env.step(next(actions))[2] or length == limit:
            env.reset()
            length = 0

    return repeat(step, workload.chunk)
