"""Parts that are given the same seed draw different numbers, and unseeded ones follow the run."""

import random

import gymnasium
import numpy as np
import pytest
import torch

import rlkit
from rlkit.data import Batch, Collector, ReplayBuffer, VectorReplayBuffer
from rlkit.distributed import RolloutWorkers, WorkerCollector
from rlkit.env import make_envs
from rlkit.policy import DQN, PPO
from rlkit.seeding import derive_seed, stream
from test.policy.support import weights


class Coin(gymnasium.Env):
    """Pays 1 for guessing a coin that it tosses after the guess."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        won = action == self.np_random.integers(2)
        return np.zeros(1, np.float32), float(won), True, False, {}


def policy_for(envs, cls=PPO, seed=0):
    spaces = envs.single_action_space, envs.single_observation_space
    return cls(*spaces, seed=seed, hidden=(4,), capture=False)


def test_streams_repeat_and_differ_by_seed_purpose_and_number():
    names = [("a",), ("b",), ("a", 0), ("a", 0, 0), ("a", 1), ("a", "b")]
    firsts = [stream(seed, *name).random() for seed in (0, 1) for name in names]
    assert firsts == [stream(seed, *name).random() for seed in (0, 1) for name in names]
    assert len({*firsts, np.random.default_rng(0).random()}) == 13
    assert derive_seed(0, "a") == derive_seed(0, "a") != derive_seed(0, "b")


@pytest.mark.parametrize("seed", [0, None])
def test_random_actions_do_not_guess_the_envs_coin(seed):
    envs = make_envs(Coin, seed=0)
    stats = Collector(policy_for(envs), envs, seed=seed).collect(400, random=True)
    assert 0.4 < stats.returns.mean() < 0.6


@pytest.mark.parametrize("seed", [0, 1])
def test_no_two_parts_with_one_seed_share_a_stream(seed):
    envs = make_envs(Coin, 2, seed=seed)
    policy = policy_for(envs, seed=seed)
    collector = Collector(policy, envs, VectorReplayBuffer(8, 2), seed=seed)
    of_envs = envs.foreach_env(lambda env: env.np_random)
    assert [each.bit_generator.seed_seq.entropy for each in of_envs] == [seed, seed + 1]
    generators = [
        *of_envs,
        *(space.np_random for space in envs.action_space),
        policy.rng,
        policy.evaluator(seed=seed).rng,
        policy.make_buffer(2)._rng,
        collector.buffer._rng,
        collector._rollout.random_actions.rng,
        ReplayBuffer(8, seed=seed)._rng,
    ]
    # The increment names a stream, wherever in it the generator now stands.
    assert len({each.bit_generator.state["state"]["inc"] for each in generators}) == len(generators)


def test_the_global_generators_of_workers_all_differ():
    def draw(worker):
        words = random.getstate()[1][1], np.random.get_state()[1][0], torch.initial_seed()
        return list(map(int, words))

    with RolloutWorkers(Coin, 2, seed=0) as workers:
        assert len(set(np.ravel(workers.foreach_worker(draw)))) == 6


def test_a_workers_env_is_built_with_the_numbers_that_stored_runs_had():
    def env():
        coin = Coin()
        coin.drawn = np.random.rand()
        return coin

    with rlkit.train("ppo", env, 0, seed=0, num_workers=1, num_envs=1, capture=False) as trainer:
        assert trainer.collector.foreach_env(lambda env: env.drawn) == [0.8478630721280619]


class OwnBuffer(DQN):
    def make_buffer(self, num_envs):
        return VectorReplayBuffer(500, num_envs)


@pytest.mark.parametrize("where", [{}, {"num_workers": 1}])
def test_a_buffer_from_an_overridden_make_buffer_follows_the_runs_seed(where):
    def start(steps):
        small = {"learning_starts": 50, "iteration_steps": 32, "hidden": (4,), "capture": False}
        settings = {"seed": 3, "lr": 0.01, "schedule_steps": 96, "progress": False}
        return rlkit.train(OwnBuffer, "CartPole-v1", steps, **settings, **small, **where)

    with start(96) as unbroken, start(32) as broken:
        saved = broken.save()
    with rlkit.load(saved, algorithm=OwnBuffer) as resumed:
        resumed.run(96)
    assert unbroken.policy.gradient_steps
    assert torch.equal(weights(resumed.policy), weights(unbroken.policy))


def test_a_buffer_keeps_a_seed_of_its_own_and_a_loaded_generator(tmp_path):
    envs = make_envs(Coin)
    ReplayBuffer(8).save(tmp_path / "buffer")
    for buffer in (ReplayBuffer(8, seed=5), ReplayBuffer.load(tmp_path / "buffer")):
        before = buffer._rng.bit_generator.state
        Collector(policy_for(envs), envs, buffer)
        assert buffer._rng.bit_generator.state == before


def test_an_unseeded_buffer_that_is_filled_by_hand_follows_the_policy():
    def learn():
        policy, buffer = policy_for(make_envs(Coin), DQN), ReplayBuffer(50)
        for t in np.linspace(0, 1, 50, dtype=np.float32):
            buffer.add(Batch(obs=[t], act=0, rew=t, terminated=1, truncated=0, obs_next=[t]))
        policy.update(buffer)
        return buffer.sample_indices(20).tolist()

    assert learn() == learn()


def test_unseeded_collectors_and_workers_follow_the_policy():
    def actions(seed):
        envs = make_envs(lambda: gymnasium.make("CartPole-v1"))
        collector = Collector(policy_for(envs, seed=seed), envs, ReplayBuffer(30))
        collector.collect(30, random=True)
        with RolloutWorkers(Coin, 1) as workers:
            remote = WorkerCollector(policy_for(workers, seed=seed), workers, ReplayBuffer(30))
            remote.collect(30)
        return collector.buffer.act.tolist(), remote.buffer.act.tolist()

    first, again, other = actions(0), actions(0), actions(1)
    assert first == again and first[0] != other[0] and first[1] != other[1]
