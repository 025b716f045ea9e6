"""Runs of uneventful steps of envs in this process, with no array or dict made for any of them.

A step is uneventful if each env returns a finite observation and reward, no end and no info. Any
other step goes to `Rollout.absorb`, which is where every rule about episodes lives.
"""

from typing import Any

import numpy as np
from numba import carray

from rlkit.data.buffers.addresses import (
    DATA,
    TYPE,
    data,
    is_row_like,
    item,
    item_bytes,
    length,
    pointer,
    row_bytes,
    word_at,
)
from rlkit.data.buffers.addresses import copy as copy_bytes
from rlkit.data.buffers.appender import append
from rlkit.data.buffers.replay import ReplayBuffer
from rlkit.data.collect.rollout import Rollout
from rlkit.data.collect.step_check import finite
from rlkit.data.jit import kernel
from rlkit.env.rows import split_actions

_FLOAT_VALUE = object.__basicsize__
_INT64 = np.dtype(np.int64)
# What became of a step: nothing; it is counted, and waits to be stored; or it is stored too, and
# its next observations are the present ones.
_EVENTFUL, _STAGED, _STORED = range(3)


def sprint(rollout: Rollout, steps: int) -> int:
    """Take up to so many steps of all envs, and return how many are left."""
    env, now, tally, envs = rollout.env, rollout.now, rollout.tally, rollout.all_envs
    repeater, example, recorder = rollout.repeater, rollout.obs_example, rollout.recorder
    if (
        repeater is None
        or example is None
        or not (steppers := env.steppers())
        or not rollout.options.leaves_steps_alone
        or rollout.render
        or not (recorder.buffer is None or isinstance(recorder.buffer, ReplayBuffer))
    ):
        return steps
    if rollout.staged is None:
        rollout.staged = _staging(example, envs), np.empty_like(envs)
    rows, slots = rollout.staged
    obs, obs_next, act = rows["obs"], rows["obs_next"], repeater.act
    results: tuple[Any, ...] | None
    first, count, space = steppers[0], len(envs), env.action_space
    while steps and _is_plain(rollout, obs):
        obs[...], results, before = now.obs, None, steps
        counts = tally.returns, tally.lens
        parts = (obs_next, rows["rew"], *counts, float, False, None, obs, rows, envs, slots)
        appender, observe = recorder.appender(), recorder.observe
        stored: list[np.ndarray] = []
        seen = obs
        try:
            while steps:
                rows["act"], actions = act(obs)
                if count > 1:
                    # Not `map`, which would take an env's StopIteration for the end of the envs.
                    split = split_actions(actions, space)
                    results = tuple([step(split[n]) for n, step in enumerate(steppers)])
                elif actions.dtype is _INT64 and actions.ndim == 1:
                    results = (first(actions.item()),)
                else:
                    results = (first(split_actions(actions, space)[0]),)
                if observe:
                    seen = obs.copy()  # a normaliser may keep what it is shown
                outcome = _stage(id(results), id(parts), appender.address if appender else 0)
                if outcome == _EVENTFUL:
                    break
                if outcome == _STAGED:
                    recorder.write({**rows, "obs": seen}, envs)
                    obs[...], appender = obs_next, recorder.appender()
                elif observe:
                    stored.append(seen)
                results = None
                steps -= 1
        finally:
            tally.steps += (before - steps) * count
            now.obs = obs.copy()
            if observe and stored:
                observe(np.concatenate(stored))
        if results is not None:
            steps -= 1
            known = {"obs": now.obs, "act": rows["act"].copy()}
            rollout.absorb(envs, known, env.columns(results, envs))
    return steps


def _staging(example: np.ndarray, envs: np.ndarray) -> dict[str, Any]:
    obs = example.repeat(len(envs), 0)
    flags = np.zeros(len(envs), bool)
    return {
        "obs": obs,
        "act": None,
        "rew": np.zeros(len(envs)),
        "terminated": flags,
        "truncated": flags,
        "obs_next": obs.copy(),
        "info": {"env_id": envs},
    }


def _is_plain(rollout: Rollout, obs: np.ndarray) -> bool:
    """Whether the last step was plain but for its ends, so that the next one is likely to be."""
    now = rollout.now
    return (
        now.mask is None
        and len(now.info) == 1
        and type(now.obs) is np.ndarray
        and now.obs.dtype is obs.dtype
        and now.obs.shape == obs.shape
        and rollout.tally.returns.ndim == 1
    )


@kernel
def _stage(results: int, parts: int, appender: int) -> int:
    """Copy, count and if possible store the transitions of an uneventful step.

    Takes the addresses of a tuple of the hosts' transitions, of `parts` above and of any Appender.
    """
    obs_next, count = item(parts, 0), length(item(parts, 0))
    rew, width = carray(data(item(parts, 1)), count, np.float64), row_bytes(obs_next)
    number, false, none = item(parts, 4), item(parts, 5), item(parts, 6)
    for row in range(count):
        result = item(results, row)
        obs, reward = item(result, 0), item(result, 1)
        ordinary = item(result, 2) == false == item(result, 3) and item(result, 4) == none
        if not (ordinary and word_at(reward + TYPE) == number and is_row_like(obs, obs_next)):
            return _EVENTFUL
        copy_bytes(word_at(obs_next + DATA) + row * width, word_at(obs + DATA), width)
        rew[row] = carray(pointer(reward + _FLOAT_VALUE), 1, np.float64)[0]
    if item_bytes(obs_next) == 4:
        sound = finite(carray(data(obs_next), count * width // 4, np.float32))
    else:
        sound = finite(carray(data(obs_next), count * width // 8, np.float64))
    if not (sound and finite(rew)):
        return _EVENTFUL
    returns = carray(data(item(parts, 2)), count, np.float64)
    lens = carray(data(item(parts, 3)), count, np.int64)
    for row in range(count):
        returns[row] += rew[row]
        lens[row] += 1
    if not (appender and append(appender, item(parts, 8), item(parts, 9), item(parts, 10), 0, 0)):
        return _STAGED
    copy_bytes(word_at(item(parts, 7) + DATA), word_at(obs_next + DATA), count * width)
    return _STORED
