"""Hindsight replay as a setting of a run."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.wrappers import TimeLimit, TransformReward

import rlkit
from rlkit.errors import CheckpointError
from rlkit.testing import BitFlipEnv, MazeEnv, RandomEnv, check_env
from test.policy.support import weights

BITS = partial(BitFlipEnv, bits=4)
SMALL = {"learning_starts": 20, "iteration_steps": 40, "hidden": (8,), "capture": False}


def start(env=BITS, steps=40, **settings):
    settings = {**SMALL, "hindsight": "future", "seed": 0, "progress": False, **settings}
    return rlkit.train("dqn", env, steps, **settings)


def reward(achieved, desired):
    return (achieved == desired).all(1) - 1.0


def test_dqn_learns_to_flip_ten_bits():
    settings = {"hindsight": "future", "hidden": (128,), "gamma": 0.9, "progress": False}
    with rlkit.train("dqn", partial(BitFlipEnv, bits=10), 8000, seed=0, **settings) as trainer:
        assert trainer.evaluate(20).returns.mean() > -6  # -4 at best; -10 without a success


@pytest.mark.parametrize("where", [{}, {"vectorize": "subprocess"}, {"num_workers": 1}])
def test_the_envs_own_reward_and_time_limit_are_used(where):
    with start(lambda: TimeLimit(BITS(), 3), **where) as trainer:
        buffer = trainer.collector.buffer
        batch, slots = buffer.sample(200)
    assert buffer.horizon == 3
    np.testing.assert_array_equal(
        batch.rew, reward(batch.obs_next.achieved_goal, batch.obs.desired_goal)
    )
    assert batch.rew.mean() > buffer.gather(slots, "rew").mean() + 0.2


class Costly(BitFlipEnv):
    """Charges for each action, and says how much only in `info`."""

    def __init__(self, read):
        super().__init__(bits=4)
        self.read = read

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        info = {"cost": {"energy": 0.25 * action}}
        paid = reward(obs["achieved_goal"][None], obs["desired_goal"][None])[0]
        return obs, paid - info["cost"]["energy"], terminated, truncated, info

    def compute_reward(self, achieved, desired, details=None):
        if details is None:
            return super().compute_reward(achieved, desired, details)
        return reward(achieved, desired) - self.read(details)


class Crashing(BitFlipEnv):
    """Has a key in one late `info` only, and charges for its presence."""

    calls = 0

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        self.calls += 1
        info = {"crash": True} if self.calls == 60 else {}
        goals = obs["achieved_goal"][None], obs["desired_goal"][None]
        return obs, self.compute_reward(*goals, [info])[0], terminated, truncated, info

    def compute_reward(self, achieved, desired, infos=None):
        if infos is None:
            return super().compute_reward(achieved, desired)
        return reward(achieved, desired) - ["crash" in info for info in infos]


def test_a_late_key_of_info_that_would_change_the_rewards_of_other_steps_is_refused():
    trainer = start(partial(Crashing, bits=4), num_envs=1)
    with trainer, pytest.raises(ValueError, match="only some steps have"):
        trainer.run(120)


def by_key(info):
    return info["cost"]["energy"] + info.get("absent", 0)


def by_row(infos):
    return np.array([info["cost"]["energy"] for info in infos])


@pytest.mark.filterwarnings("error:The env paid")
@pytest.mark.parametrize(
    ("read", "settings"),
    [
        (by_key, {}),
        (by_row, {"frame_stack": 2, "n_step": 2}),
        (by_key, {"num_workers": 1}),
        (None, {"compute_reward_fn": lambda a, d, info=None: reward(a, d) - by_key(info)}),
    ],
)
def test_the_reward_for_another_goal_is_computed_from_the_stored_infos(read, settings):
    with start(partial(Costly, read), **settings) as trainer:
        batch, _ = trainer.collector.buffer.sample(200)
    goals = [batch.obs_next.achieved_goal, batch.obs.desired_goal]
    goals = [each[:, -1] if each.ndim == 3 else each for each in goals]
    np.testing.assert_array_equal(batch.rew, reward(*goals) - 0.25 * batch.act)


def test_a_third_parameter_with_another_purpose_keeps_its_default():
    with start(compute_reward_fn=lambda a, d, scale=1: scale * reward(a, d)) as trainer:
        assert set(trainer.collector.buffer.sample(50)[0].rew) == {-1, 0}


def test_settings_reach_the_buffer():
    settings = {"hindsight": "final", "hindsight_goals": 1, "hindsight_horizon": 2}
    with start(frame_stack=2, n_step=2, curiosity="rnd", **settings) as trainer:
        buffer = trainer.collector.buffer
    assert (buffer.strategy, buffer.future_p, buffer.horizon) == ("final", 0.5, 2)


@pytest.mark.parametrize("code", [{}, {"compute_reward_fn": reward}])
def test_a_run_resumes_exactly_and_only_a_given_function_is_a_slot(code):
    with start(**code) as unbroken:
        saved = unbroken.save()
        unbroken.run(steps=80)
    with rlkit.load(saved, env=BITS, **code) as resumed:
        resumed.run(steps=80)
    assert torch.equal(weights(resumed.policy), weights(unbroken.policy))
    assert rlkit.load_policy(saved).gradient_steps
    with pytest.raises(ValueError, match="hindsight is part of the saved run"):
        rlkit.load(saved, env=BITS, hindsight=None)
    if code:
        with pytest.raises(CheckpointError, match="Pass compute_reward_fn="):
            rlkit.load(saved, env=BITS)


@pytest.mark.parametrize(
    "settings",
    [{"prioritized": True}, {"memory": "gru"}, {"memory": "gru", "prioritized": True, "n_step": 2}],
)
def test_a_run_with_priorities_or_memory_resumes_exactly(settings):
    with start(batch_size=16, **settings) as unbroken:
        saved = unbroken.save()
        unbroken.run(steps=60)
    with rlkit.load(saved, env=BITS) as resumed:
        resumed.run(steps=60)
    assert torch.equal(weights(resumed.policy), weights(unbroken.policy))
    buffer = resumed.collector.buffer
    assert buffer.relabels
    if "prioritized" in settings:
        assert len(set(buffer.weight[buffer.sample_indices(0)])) > 10


def test_a_function_that_disagrees_with_the_env_is_named():
    def halved():
        return TransformReward(BITS(), lambda paid: paid / 2)

    message = "paid -0.5 for a step for which hindsight computes -1"
    with pytest.raises(ValueError, match=message):
        start(halved)
    with pytest.warns(UserWarning, match=message):
        start(halved, compute_reward_fn=reward).close()


@pytest.mark.filterwarnings("error:The env paid")
def test_relabelled_rewards_are_clipped_like_the_real_ones():
    with start(clip_rewards=(-0.5, 0.5)) as trainer:
        assert set(trainer.collector.buffer.sample(50)[0].rew) == {-0.5, 0}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hindsight": True}, "'future' or 'final'"),
        ({"hindsight": None, "hindsight_goals": 2}, "no effect without hindsight"),
        ({"hindsight_goals": -1}, "hindsight_goals must"),
        ({"hindsight_horizon": 0}, "hindsight_horizon must"),
        ({"memory": "gru", "previous_reward": True}, "cannot be used with previous_reward"),
        ({"env": MazeEnv}, "a Dict with achieved_goal"),
        ({"env": partial(RandomEnv, BITS().observation_space, BITS().action_space)}, "compute_rew"),
    ],
)
def test_what_cannot_work_is_refused_before_training(settings, message):
    with pytest.raises(ValueError, match=message):
        start(steps=0, **settings)


def test_an_on_policy_algorithm_is_refused():
    with pytest.raises(ValueError, match="PPO does not have"):
        rlkit.train("ppo", BITS, 0, hindsight="future")


@pytest.mark.parametrize("env", [BitFlipEnv, MazeEnv])
def test_the_sparse_envs_are_sound(env):
    assert not check_env(env).findings


def test_the_maze_pays_at_the_end_of_its_shortest_path():
    env = MazeEnv()
    env.reset()
    moves = [2] * 2 + [1] * 8 + [2] * 6 + [3] * 8 + [2] * 2
    assert [env.step(move)[1:3] for move in moves] == [(0, False)] * 25 + [(1, True)]
