"""ES and ARS: their formulas, the population that acts at once, and its scores."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import rlkit
from rlkit.data import Collector, VectorReplayBuffer
from rlkit.env import make_envs
from rlkit.errors import NonFiniteError
from rlkit.policy import ARS, ES
from rlkit.policy.built_in.es import centered_ranks
from rlkit.policy.families.population import noise, play, searched
from rlkit.testing import BanditEnv, RandomEnv, assert_close

OBS, BOX = Box(-1, 1, (2,)), Box(-1, 1, (1,))
RANDOM = partial(RandomEnv, OBS, BOX, length=6, termination_probability=0.3)
BANDIT = partial(BanditEnv, BOX, contexts=1)


def weights(policy):
    return parameters_to_vector(searched(policy.actor).values()).detach().numpy().copy()


def make(cls, env=RANDOM, num_envs=4, **settings):
    envs = make_envs(env, num_envs, seed=0)
    spaces = envs.single_action_space, envs.single_observation_space
    policy = cls(*spaces, **{"seed": 0, "capture": False, "population_size": 4, **settings})
    return policy, Collector(policy, envs, policy.make_buffer(num_envs))


def scored(policy, returns):
    scores = policy.make_buffer(1)
    scores.add(policy.population.members[: len(returns)], returns)
    return scores


def moved(policy, member):
    """A plain policy with the weights of that member."""
    twin, start = copy.deepcopy(policy), weights(policy)
    vector = torch.tensor(start + policy.noise_std * noise(member, len(start)))
    vector_to_parameters(vector, searched(twin.actor).values())
    return twin


def test_centered_ranks_share_ties():
    np.testing.assert_allclose(
        centered_ranks(np.array([[7, -1], [3, 900]])), np.array([[1, -3], [-1, 3]]) / 6
    )
    np.testing.assert_allclose(centered_ranks(np.array([5, 1, 5])), [0.25, -0.5, 0.25])
    np.testing.assert_allclose(centered_ranks(np.ones(4)), 0)


def test_es_steps_along_the_rank_weighted_noise():
    policy, _ = make(ES, hidden=(), lr=0.1, weight_decay=0.5)
    start, (a, b) = weights(policy), (noise(m, 3) for m in policy.population.members[::2])
    policy.update(scored(policy, [7, -1, 3, 900]))
    gradient = 0.5 * start - (4 / 6 * a - 4 / 6 * b) / 4
    np.testing.assert_allclose(policy.optimizer.first[-3:], 0.1 * gradient, rtol=1e-5)
    np.testing.assert_allclose(weights(policy), start - 0.1 * np.sign(gradient), atol=1e-5)


def test_ars_steps_along_its_best_directions_in_units_of_their_spread():
    policy, _ = make(ARS, population_size=6, top_fraction=2 / 3, lr=0.1)
    a, _, c = (noise(m, 3) for m in policy.population.members[::2])
    assert not weights(policy).any()
    policy.update(scored(policy, [5, 1, 4, -90, 1, 5]))
    np.testing.assert_allclose(weights(policy), 0.1 / (2 * 2) * (4 * a - 4 * c), rtol=1e-5)


@pytest.mark.parametrize("cls", [ES, ARS])
def test_captured_and_eager_agree_over_100_generations(cls):
    captured, eager = (make(cls, hidden=(4,), capture=capture)[0] for capture in (True, False))
    for returns in np.random.default_rng(0).normal(size=(100, 4)):
        for policy in (captured, eager):
            policy.update(scored(policy, returns))
    np.testing.assert_allclose(weights(captured), weights(eager), atol=1e-4)
    assert captured.capture_report()["gradient_step"].startswith("native")


def test_equal_returns_leave_ars_where_it_is():
    policy, _ = make(ARS)
    policy.update(scored(policy, [500] * 4))
    assert not weights(policy).any()


@pytest.mark.parametrize("capture", [False, True])
def test_each_env_is_played_with_the_weights_of_its_member(capture):
    policy, _ = make(ES, capture=capture, noise_std=0.3)
    obs, ids = np.float32([[0.5, -1], [1, 0], [0.2, 0.3]]), np.array([3, 0, 1])
    decision = policy.decide(obs, {"env_id": ids}, None, None, None, False)
    members = policy.population.members
    assert members[0] == -members[1] > 0
    expected = [moved(policy, m).act(row)[0] for m, row in zip(members[ids], obs, strict=True)]
    np.testing.assert_allclose(decision.env_act, expected, atol=1e-5)


@pytest.mark.parametrize("num_envs", [1, 3, 4, 7])
def test_returns_do_not_depend_on_the_number_of_envs(num_envs):
    policy, collector = make(ARS, BANDIT, num_envs)
    members = policy.population.members
    returns, stats = play(collector, members)
    actions = [moved(policy, member).act(np.ones(1, np.float32))[0] for member in members]
    np.testing.assert_allclose(returns, 1 - (np.ravel(actions) + 0.5) ** 2, rtol=1e-5)
    assert sum(each.n_collected_episodes for each in stats) == 4


def test_another_copy_needs_to_send_only_members_and_returns():
    settings = {"population_size": 4, "normalize_obs": False, "capture": False}
    alone = rlkit.train("es", BANDIT, steps=0, seed=0, num_envs=4, **settings)
    learner = copy.deepcopy(alone.policy)
    scores = learner.make_buffer(1)
    for share in np.split(learner.population.members, [3])[::-1]:
        worker, collector = make(ES, BANDIT, 2, seed=9, **settings)
        worker.actor.load_state_dict(learner.actor.state_dict())
        scores.add(share, play(collector, share)[0])
    learner.update(scores)
    alone.step()
    assert_close(learner.state_dict(), alone.policy.state_dict(), atol=1e-6)


def test_a_plain_collector_loop_makes_the_same_step_as_play():
    (one, collector), (other, others_collector) = make(ES), make(ES)
    collector.collect(n_episode=4, equal_share=True)
    one.update(collector.buffer)
    other.update(scored(other, play(others_collector, other.population.members)[0]))
    assert_close(one.state_dict(), other.state_dict(), atol=0, rtol=0)
    with pytest.raises(ValueError, match="not those of the present generation"):
        one.update(collector.buffer)


def test_the_filter_is_frozen_through_a_generation_and_sees_each_step_once():
    policy, collector = make(ARS, num_envs=2)
    ((_, normalizer),) = policy.normalizers
    returns, stats = play(collector, policy.population.members)
    assert normalizer.count == 0
    policy.update(scored(policy, returns))
    assert normalizer.count == sum(each.n_collected_steps for each in stats)


@pytest.mark.parametrize("env", ["CartPole-v1", "envpool:CartPole-v1"])
def test_scores_are_the_returns_of_whole_episodes(env):
    if env.startswith("envpool"):
        pytest.importorskip("envpool")
    policy, collector = make(ARS, env, population_size=8)
    returns, stats = play(collector, policy.population.members)
    assert sorted(returns) == sorted(np.concatenate([each.returns for each in stats]))
    assert len(set(returns)) > 1


def test_a_pair_that_lacks_a_half_is_left_out():
    (one, _), (other, _) = make(ES), make(ES)
    one.update(scored(one, [1, 2, 99]))
    other.update(scored(other, [1, 2]))
    np.testing.assert_array_equal(weights(one), weights(other))
    with pytest.raises(ValueError, match="No mirrored pair"):
        one.update(scored(one, [1]))


def test_process_fn_and_post_process_fn_surround_learn():
    seen = []

    class Own(ES):
        def process_fn(self, batch, buffer, indices):
            batch.returns = -batch.returns
            return batch

        def post_process_fn(self, batch, buffer, indices):
            seen.append(batch.returns[indices].tolist())

    (own, _), (plain, _) = make(Own), make(ES)
    own.update(scored(own, [1, 2, 3, 4]))
    plain.update(scored(plain, [-1, -2, -3, -4]))
    assert seen == [[[-1, -2], [-3, -4]]] and np.array_equal(weights(own), weights(plain))


def test_frozen_weights_are_not_searched():
    encoder = torch.nn.Linear(2, 2).requires_grad_(False)
    before = encoder.weight.clone()
    policy, collector = make(ES, encoder=encoder, hidden=())
    policy.update(scored(policy, play(collector, policy.population.members)[0]))
    assert len(weights(policy)) == 3 and torch.equal(encoder.weight, before)


def test_mistakes_are_named():
    policy, collector = make(ES)
    with pytest.raises(ValueError, match="must be even"):
        ES(Discrete(2), OBS, population_size=5)
    with pytest.raises(TypeError, match="make_buffer"):
        policy.update(VectorReplayBuffer(4, 4))
    with pytest.raises(TypeError, match="make_buffer"):
        rlkit.Trainer(policy, Collector(policy, collector.env, VectorReplayBuffer(4, 4)))
    with pytest.raises(ValueError, match="population_size"):
        rlkit.Trainer(policy, collector, iteration_steps=10)
    with pytest.raises(ValueError, match="nobody to credit"):
        collector.collect(n_step=4, random=True)
    with pytest.raises(NonFiniteError):
        scored(policy, [1, np.nan])
    with pytest.raises(ValueError, match="one return per member"):
        scored(policy, [1] * 5)
    with pytest.raises(ValueError, match="Keep it in preprocess_fn"):
        policy.decide(np.zeros((1, 2), np.float32), {}, None, None, None, False)
    policy.map_action = lambda act: act
    with pytest.raises(TypeError, match="skip your forward, map_action"):
        collector.collect(n_step=4)
