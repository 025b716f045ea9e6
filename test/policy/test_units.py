"""Learning does not depend on the units of observations or rewards."""

import pickle
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from torch import nn

import rlkit
from rlkit import checkpoint
from rlkit.nn.encoders import LeafReader
from rlkit.nn.normalizer import Normalizer
from rlkit.nn.reward_scale import RewardScale, summarize
from rlkit.policy import A2C, BC, C51, DQN, SAC
from rlkit.policy.built_in.c51 import sampled_returns
from rlkit.spaces import ObservationLeaf
from rlkit.testing import RandomEnv
from test.policy.support import buffer_of, filled, make, weights

QUIET = {"seed": 0, "progress": False, "eval_every": None}
# The warm-up overshoots, so that the first update comes before the policy first acts.
SMALL = {"hidden": (8,), "batch_size": 8, "num_envs": 2, "learning_starts": 31}
SMALL |= {"iteration_steps": 32}


def test_the_unit_of_reward_leaves_zeros_out():
    scale = RewardScale()
    assert scale.observe(*summarize(np.zeros(9))) == 1
    assert scale.observe(*summarize(np.array([0, -7.0])), keep=False) == 7 and scale() == 1
    assert scale.observe(*summarize(np.array([0, -7.0, 0]))) == 7
    assert scale.observe(*summarize(np.array([1.0]))) == 5 == scale()  # (49 + 1) / 2 is 25


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_standardising_has_no_unit_and_a_constant_input_stays_at_zero(unit):
    rows = (unit * np.array([[1, 0.1, 0], [3, 0.1, 0]] * 7)).astype(np.float32)
    normalizer = Normalizer((3,))
    normalizer.record(rows)
    normalizer.merge()
    np.testing.assert_allclose(normalizer(torch.tensor(rows[:2])), [[-1, 0, 0], [1, 0, 0]], 0, 1e-5)


def test_counts_and_fields_are_standardised_but_not_bits_pixels_or_an_own_encoders_inputs():
    space = Dict(
        bits=MultiBinary(2),
        counts=Box(0, 9000, (2,), np.int32),
        field=Box(250, 350, (2, 6, 6), np.float32),
        flags=Box(0, 1, (2,), np.int8),
        own=Box(0, 9, (2,), np.float32),
        pixels=Box(0, 255, (6, 6), np.uint8),
    )
    policy = DQN(Discrete(2), space, encoder={"own": nn.Identity()}, capture=False, batch_size=4)
    buffer = filled(policy)
    policy.update(buffer)
    normalizers, obs = dict(policy.normalizers), buffer[buffer.sample_indices(0)].obs
    assert list(normalizers) == [("counts",), ("field",)]
    np.testing.assert_allclose(normalizers["counts",].mean, obs.counts.mean(0))
    by_channel = obs.field.astype(float).mean((0, 2, 3))
    np.testing.assert_allclose(normalizers["field",].mean.ravel(), by_channel)


def test_a_field_in_small_units_is_standardised_unless_it_was_saved_before_such_were(monkeypatch):
    build = partial(DQN, Discrete(2), Box(0, 1e-6, (2, 6, 6), np.float32), hidden=(4,))
    assert build().normalizers and not DQN(Discrete(2), Box(0, 1, (2, 6, 6))).normalizers
    with monkeypatch.context() as older:
        older.setattr(ObservationLeaf, "has_units", False)
        older.setattr(LeafReader, "_version", 2)
        saved = checkpoint.save(old := build())
    checkpoint.read(saved).restore(new := build())
    obs = {"obs": torch.full((1, 2, 6, 6), 20.0)}  # which a normaliser would clip
    assert torch.equal(new.actor(obs).scores, old.actor(obs).scores) and not new.normalizers


@pytest.mark.parametrize(
    ("algorithm", "env", "extra"),
    [
        ("dqn", "CartPole-v1", {"previous_reward": True, "prioritized": True}),
        ("c51", "CartPole-v1", {}),
        ("sac", "Pendulum-v1", {"curiosity": "rnd"}),
    ],
)
def test_other_units_give_the_same_weights_and_values_in_those_units(algorithm, env, extra):
    def trained(obs_unit, reward_unit):
        def make_env():
            scaled = gymnasium.wrappers.TransformObservation(
                plain := gymnasium.make(env),
                lambda obs: obs * np.float32(obs_unit),
                Box(-np.inf, np.inf, plain.observation_space.shape),
            )
            return gymnasium.wrappers.TransformReward(scaled, lambda rew: rew * reward_unit)

        settings = {**QUIET, **SMALL, **extra, "capture": False}
        policy = rlkit.train(algorithm, make_env, 64, **settings).policy
        obs = np.full(policy.observation_space.shape, 0.01 * obs_unit, np.float32)
        return weights(policy), policy.act(obs, details=True)[2].value / reward_unit

    # Powers of two change no rounding.
    for ours, theirs in zip(trained(2.0**-20, 2.0**20), trained(1, 1), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_buffer_filled_by_hand_gives_the_statistics_and_q_is_reported_in_env_units():
    rows = [{"obs": np.float32([x]), "obs_next": np.float32([x]), "rew": 500.0} for x in (280, 300)]
    policy = DQN(Discrete(1), Box(0, 400, (1,)), lr=0.0, capture=False, batch_size=2)
    policy.actor.head.output.weight.data.zero_()
    policy.actor.head.output.bias.data.fill_(2)
    assert policy.update(buffer_of(*rows))["q"] == pytest.approx(1000)
    ((_, normalizer),) = policy.normalizers
    assert (normalizer.mean.item(), normalizer.var.item()) == (290, 100)


def test_cloning_reads_the_previous_reward_in_units_of_a_typical_one():
    build = partial(BC, Discrete(2), Box(0, 1, (1,)), capture=False, batch_size=8, seed=0)
    policy, obs = build(previous_reward=True, normalize_obs=False), np.zeros(1, np.float32)
    policy.update(buffer_of({"obs": obs, "obs_next": obs, "prev_act": 0, "prev_rew": 500.0}))
    view = {"obs": torch.zeros(1, 1), "prev_rew": torch.tensor([1000.0])}
    assert policy.actor.trunk(view).tolist() == [[0, 2]]
    assert not build().scale_rewards
    with pytest.raises(ValueError, match="without previous_reward"):
        build(scale_rewards=True)


def test_workers_that_send_gradients_report_their_rewards():
    def env():
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: 40 * r)

    with rlkit.train("a3c", env, 64, iteration_steps=64, capture=False, **QUIET) as trainer:
        assert trainer.policy.reward_scale() == 40


def test_gradients_that_are_applied_by_hand_bring_their_statistics():
    rows = [{"obs": np.float32([x]), "obs_next": np.float32([x]), "rew": 500.0} for x in (280, 300)]
    build, buffer = partial(A2C, Discrete(2), Box(0, 400, (1,)), capture=False), buffer_of(*rows)
    gradient, blind = build().compute_gradient(buffer)[0], build()
    sent = pickle.loads(pickle.dumps((gradient + gradient) / 2))
    for arguments in [(np.array(gradient), buffer), (gradient,), (sent,)]:
        (learner := build()).apply_gradient(*arguments)
        normalizer = learner.normalizers[0][1]
        assert (normalizer.mean, normalizer.count, learner.reward_scale()) == (290, 2, 500)
    assert type(gradient.sum()) is np.float32
    with pytest.raises(ValueError, match="set normalize_obs=False and scale_rewards=False"):
        blind.apply_gradient(np.array(gradient))
    assert not blind.gradient_steps


@pytest.mark.parametrize(("name", "workers"), [("es", 0), ("ars", 2)])
def test_a_population_reads_its_last_reward_in_units_of_a_typical_one(name, workers):
    def env():
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: 64 * r)

    settings = {"previous_reward": True, "population_size": 4, "num_envs": 4, "capture": False}
    with rlkit.train(name, env, iterations=2, num_workers=workers, **settings, **QUIET) as trainer:
        actor = trainer.policy.actor
        features = actor.trunk({"obs": torch.zeros(1, 4), "prev_rew": torch.tensor([64.0])})
        assert features[0, -1] == 1
        assert not workers or trainer.collector.weights_sent == 0  # they have kept in step


def test_explained_variance_is_that_of_the_values_before_the_update():
    policy = make(A2C, Box(0, 9, (1,)), Discrete(1), hidden=(), gamma=0.0, batch_size=None)
    policy.critic.output.weight.data.fill_(0.5)
    policy.critic.output.bias.data.zero_()
    rows = [{"obs": np.float32([x]), "obs_next": np.float32([0]), "rew": x} for x in (2.0, 6.0)]
    # The returns have a variance of 4, and their errors, 1 and 3, of 1.
    assert policy.update(buffer_of(*rows))["explained_variance"] == pytest.approx(0.75)


def test_sampled_returns_fill_a_cut_future_with_the_mean():
    obs = {"obs": np.zeros(1), "obs_next": np.zeros(1)}
    buffer = buffer_of({**obs, "rew": 4.0, "terminated": True}, {**obs, "rew": 2.0})
    # The mean m solves m = (4 + 2 + m / 2) / 2.
    assert sampled_returns(buffer, np.arange(2), 0.5).tolist() == [4, 2 + 4 / 2]


class Gamble(gymnasium.Env):
    """A safe 90, or an even chance of 1,000."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = 1000.0 * self.np_random.integers(2) if action else 90.0
        return np.zeros(1, np.float32), reward, True, False, {}


@pytest.mark.parametrize("algorithm", ["c51", "rainbow"])
def test_a_categorical_learner_takes_a_gamble_that_is_worth_more(algorithm):
    policy = rlkit.train(algorithm, Gamble, 4000, **QUIET).policy
    action, _, details = policy.act(np.zeros(1, np.float32), details=True)
    assert action == 1 and details.value == pytest.approx(500, abs=100)


def test_a_given_range_is_in_the_envs_units():
    build = partial(C51, Discrete(2), Box(0, 1, (1,)), v_min=-5, v_max=7)
    policy = build(capture=False, batch_size=4)
    policy.update(filled(policy))
    assert policy.actor.head.support[[0, -1]].tolist() == [-5, 7] and not policy.scale_rewards
    with pytest.raises(ValueError, match="scale_rewards has no effect"):
        build(scale_rewards=True)


def test_an_older_checkpoint_names_the_settings_that_a_policy_built_by_hand_needs():
    env = RandomEnv(Box(-1, 1, (2,)), Box(-1, 1, (1,)))
    build = partial(SAC, env.action_space, env.observation_space, hidden=(4,))
    state = {"normalize_obs": False, "training": True}
    with pytest.raises(ValueError, match="normalize_obs=False, scale_rewards=False"):
        build()._migrate(state, 1)
    build(normalize_obs=False, scale_rewards=False)._migrate(state, 1)
