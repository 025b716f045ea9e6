"""Short ways to write transitions in tests."""

import numpy as np


def step(obs=0, rew=0.0, terminated=False, truncated=False, **extra):
    flags = {"terminated": terminated, "truncated": truncated}
    return {"obs": obs, "act": 0, "rew": rew, **flags, **extra}


def steps(obs, rew=0.0, terminated=False, truncated=False, **extra):
    """One row per item of `obs`; the scalars are repeated."""
    rows = {"act": 0, "rew": rew, "terminated": terminated, "truncated": truncated}
    rows = {key: np.broadcast_to(value, len(obs)).copy() for key, value in rows.items()}
    return {"obs": np.asarray(obs), **rows, **extra}


def goal_step(position, goal=-1, **kwargs):
    def obs(at):
        return {"observation": [at * 10.0], "achieved_goal": [at], "desired_goal": [goal]}

    return step(obs(position), rew=-1.0, obs_next=obs(position + 1), **kwargs)


def goal_reward(achieved, desired):
    return (achieved == desired).all(-1) - 1.0
