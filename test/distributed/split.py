"""Runs the same updates twice: in one learner on all of some data, and in two on half each."""

import copy
import multiprocessing
from unittest import mock

import numpy as np
import torch.distributed as dist

from rlkit.capture.exchanges import among
from rlkit.data import Collector, VectorReplayBuffer
from rlkit.distributed.group import Group, Link
from rlkit.env import make_envs

STEPS = 16
"""Of each of four envs."""


def in_two_learners(function, folder):
    """What `function(rank)` returns in this process and in a fork, as a group of two."""

    def learner(rank):
        store = dist.FileStore(str(folder / "store"), 2)
        group = Group(store, rank, Link(2, 120, False), "127.0.0.1", 120)
        group.checks_order = True
        with among(group):
            return group.gather(function(rank))

    child = multiprocessing.get_context("fork").Process(target=learner, args=(1,))
    child.start()
    try:
        return learner(0)
    finally:
        child.kill()
        child.join()


class WholeBuffer(VectorReplayBuffer):
    def sample_indices(self, batch_size):
        assert batch_size in (0, len(self)), "a learner's batch is its share of batch_size"
        return super().sample_indices(0)


def noise_by_row(mean):
    """In place of random noise, so that a row has the same in any learner's batch."""
    return (7 * mean.detach() + 1).sin()


def random_steps(policy, env, numbers):
    """Each env's are the same, whichever others are there."""
    buffer = WholeBuffer(STEPS * len(numbers), len(numbers))
    for ring, number in enumerate(numbers):
        own = VectorReplayBuffer(STEPS, 1)
        with make_envs(env, 1, number) as envs:
            Collector(copy.deepcopy(policy), envs, own, seed=number).collect(STEPS, random=True)
        own.rew[:] *= 1 + number  # the halves differ in their statistics
        for slot in range(STEPS):
            keys = ("obs", "act", "rew", "terminated", "truncated", "obs_next")
            buffer.add({key: getattr(own, key)[slot : slot + 1] for key in keys}, [ring])
    return buffer


@mock.patch("rlkit.nn.distributions.normal_like", noise_by_row)
def updated(cls, env, settings, numbers, updates=5):
    """A policy's state before and after updates on every step of those envs; how its steps ran."""
    with among(None), make_envs(env, 1) as envs:
        policy = cls(envs.single_action_space, envs.single_observation_space, seed=0, **settings)
        buffer = random_steps(policy, env, numbers)
    before = copy.deepcopy(policy.state_dict())
    for _ in range(updates):
        policy.record_observations(np.array(buffer.obs))
        policy.update(buffer)
    return before, policy.state_dict(), policy.capture_report()
