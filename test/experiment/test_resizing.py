"""A saved run goes on with another number of envs."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

import rlkit
from rlkit.env import VectorEnvNormObs, VectorEnvWrapper, make_envs
from rlkit.errors import InexactResumeWarning
from rlkit.spaces import take
from rlkit.testing import BitFlipEnv, assert_close
from test.policy.support import weights

SMALL = {"seed": 0, "hidden": (8,), "capture": False, "progress": False, "eval_every": None}
SMALL |= {"schedule_steps": 10_000}
REPLAY = {"learning_starts": 24, "iteration_steps": 48, "buffer_size": 80, "train_every": 12}
REPLAY |= {"batch_size": 8}
PPO = {"rollout_steps": 8, "epochs": 1}
BITS = partial(BitFlipEnv, bits=4)


def load(saved, before, after, **objects):
    with pytest.warns(InexactResumeWarning) as caught:
        trainer = rlkit.load(saved, num_envs=after, **objects)
    [message] = [str(each.message) for each in caught]
    assert f"with {before} envs and goes on with {after}" in message
    return trainer


def transitions(buffer):
    """Of each: all its columns but the flags that a cut sets, and its priority."""
    slots, found = buffer.sample_indices(0), []
    columns = {
        k: v for k, v in buffer._store.table.columns.items() if k not in ("done", "truncated")
    }
    for slot in slots:
        with np.printoptions(floatmode="unique"):
            found.append(repr(take(columns, slot)))
        found[-1] += str(buffer.weight[slot]) if hasattr(buffer, "weight") else ""
    return sorted(found)


def check_episodes_are_unbroken(buffer):
    slots = buffer.sample_indices(0)
    slots = slots[buffer.next(slots) != slots]
    assert len(slots)
    assert_close(buffer.obs_next[slots], buffer.obs[buffer.next(slots)])


@pytest.mark.parametrize(
    ("env", "before", "after", "settings"),
    [
        ("CartPole-v1", 2, 4, {}),
        ("CartPole-v1", 4, 1, {"n_step": 3}),
        ("CartPole-v1", 2, 3, {"prioritized": True}),
        ("CartPole-v1", 2, 4, {"frame_stack": 3}),
        ("CartPole-v1", 4, 2, {"memory": "gru", "sequence_length": 4}),
        ("CartPole-v1", 2, 3, {"num_workers": 2, "fragment_steps": 6}),
        (BITS, 2, 4, {"hindsight": "future"}),
    ],
)
def test_a_replay_run_keeps_every_transition(env, before, after, settings):
    with rlkit.train("dqn", env, 96, num_envs=before, **SMALL, **REPLAY, **settings) as old:
        saved = old.save()
    with load(saved, before, after, env=env) as trainer:
        buffer = trainer.collector.buffer
        assert (trainer.collector.env_num, buffer.buffer_num) == (after, after)
        assert (trainer.env_steps, trainer.collector.collect_step) == (96, 96)
        assert torch.equal(weights(trainer.policy), weights(old.policy))
        assert transitions(buffer) == transitions(old.collector.buffer)
        assert len(buffer) == 80 and not len(buffer.unfinished_index())
        trainer.step()
        check_episodes_are_unbroken(buffer)
        assert trainer.policy.gradient_steps > old.policy.gradient_steps
        assert set(buffer.gather(buffer.unfinished_index(), "info")["env_id"]) <= set(range(after))


@pytest.mark.parametrize(
    ("algorithm", "before", "after", "settings"),
    [
        ("ppo", 2, 4, PPO),
        ("ppo", 4, 1, {**PPO, "memory": "lstm", "normalize_obs": True}),
        ("ppo", 2, 4, {**PPO, "num_workers": 2}),
        ("a3c", 2, 4, {"rollout_steps": 8, "background": False, "iteration_steps": 32}),
    ],
)
def test_a_rollout_grows_and_shrinks_with_the_envs(algorithm, before, after, settings):
    with rlkit.train(algorithm, "CartPole-v1", 32, num_envs=before, **SMALL, **settings) as old:
        saved = old.save()
    with load(saved, before, after) as trainer:
        assert trainer.step()["env_steps"] == 32 + 8 * after


def test_a_population_is_shared_out_anew():
    with rlkit.train("es", "CartPole-v1", 1, num_envs=2, population_size=4, **SMALL) as old:
        saved = old.save()
    with load(saved, 2, 4) as trainer:
        trainer.step()
        assert trainer.collector.collect_episode == 2 * old.collector.collect_episode


def test_the_new_run_repeats_and_then_resumes_exactly_from_its_folder(tmp_path):
    rlkit.train("dqn", "CartPole-v1", 48, num_envs=2, run_dir=tmp_path, **SMALL, **REPLAY).close()
    with load(tmp_path, 2, 4, run_dir=None) as unbroken, load(tmp_path, 2, 4) as broken:
        unbroken.run(144)
        broken.run(96)
    with rlkit.load(tmp_path) as resumed:
        resumed.run(144)
    assert resumed.collector.env_num == 4
    assert torch.equal(weights(resumed.policy), weights(unbroken.policy))


def test_a_checkpoint_without_its_buffer_goes_on_too():
    with rlkit.train("dqn", "CartPole-v1", 48, num_envs=2, **SMALL, **REPLAY) as old:
        saved = old.save(buffer=False)
    with pytest.warns(InexactResumeWarning), rlkit.load(saved, num_envs=4) as trainer:
        trainer.step()
        assert [len(ring) for ring in trainer.collector.buffer.buffers] == [12] * 4


@pytest.mark.parametrize(("before", "after", "workers"), [(2, 4, 0), (4, 1, 0), (2, 3, 2)])
def test_each_agents_transitions_stay_in_that_agents_rings(before, after, workers):
    pytest.importorskip("pettingzoo")
    from test.multiagent.envs import Turns

    replay = {"learning_starts": 4, "buffer_size": 400, "batch_size": 4, "hidden": (8,)}
    policies = {"a": ("ppo", {**PPO, "hidden": (8,)}), "b": ("dqn", replay)}
    settings = {**SMALL, "num_workers": workers, "iteration_steps": 7 * before}
    del settings["hidden"]
    with rlkit.train("ppo", Turns, 1, num_envs=before, policies=policies, **settings) as old:
        saved = old.save()
    with load(saved, before, after, env=Turns) as trainer:
        buffers = trainer.collector.buffer
        for name in policies:
            assert transitions(buffers[name]) == transitions(old.collector.buffer[name]) != []
        trainer.collector.collect(after)  # the last step of the rollout overwrites none
        assert set(transitions(old.collector.buffer["a"])) <= set(transitions(buffers["a"]))
        trainer.run(trainer.env_steps + 16 * after)
        assert trainer.policy["a"].gradient_steps
        assert [len(ring) > 0 for ring in buffers["b"].buffers] == [False, True] * after
        check_episodes_are_unbroken(buffers["b"])


class Levels(gymnasium.Env):
    """Observes 100 and some noise, from Gymnasium's generator and from one of its own."""

    observation_space = gymnasium.spaces.Box(0, 200, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.level, self.steps, self.dice = 0, 0, np.random.default_rng(0)

    def observe(self):
        return np.float32([self.np_random.random(), self.dice.random()]) + 100

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), 0.0, False, False, {}


@pytest.mark.parametrize("where", [{}, {"vectorize": "subprocess"}, {"num_workers": 1}])
def test_new_envs_take_after_the_saved_ones_but_draw_their_own_numbers(where):
    def foreach(trainer, function):
        return trainer.collector.env.foreach_env(function)

    with rlkit.train("ppo", Levels, 8, num_envs=1, **SMALL, **PPO, **where) as old:
        foreach(old, lambda env: setattr(env, "level", 3))
        saved = old.save()
    with load(saved, 1, 3, env=Levels) as trainer:
        assert foreach(trainer, lambda env: (env.level, env.steps)) == [(3, 8)] * 3
        trainer.step()
        assert len(np.unique(foreach(trainer, Levels.observe))) == 6


@pytest.mark.parametrize(
    "make",
    [
        lambda count: VectorEnvNormObs(make_envs(Levels, count)),
        lambda count: make_envs(lambda: gymnasium.wrappers.NormalizeObservation(Levels()), count),
        lambda count: gymnasium.wrappers.vector.NormalizeObservation(
            gymnasium.vector.SyncVectorEnv([Levels] * count)
        ),
    ],
)
def test_wrappers_keep_their_statistics(make):
    def moments(trainer):
        return trainer.policy.input_transforms.present(again=True).learnt[0].moments

    with rlkit.train("ppo", make(2), 64, **SMALL, **PPO) as old:
        saved, before = old.save(), moments(old)
    with load(saved, 2, 4, env=make(4)) as trainer:
        assert moments(trainer).count >= before.count > 32
        np.testing.assert_allclose(moments(trainer).mean, before.mean, atol=0.1)
        trainer.step()


def test_a_vector_wrappers_rows_for_the_saved_envs_are_left_out_and_that_is_said():
    class Summing(VectorEnvWrapper):
        def __init__(self, count):
            super().__init__(make_envs(Levels, count))
            self.sums = np.zeros(count)

        def step(self, action, id=None):
            result = super().step(action, id)
            self.sums = self.sums + result[1]
            return result

    with rlkit.train("ppo", Summing(2), 16, **SMALL, **PPO) as old:
        saved = old.save()
    with pytest.warns(InexactResumeWarning) as caught:
        trainer = rlkit.load(saved, env=Summing(3), num_envs=3)
    with trainer:
        trainer.step()
        assert trainer.collector.env.get_env_attr("steps") == [16] * 3
    assert "vector wrapper of your own" in str(caught[0].message)
