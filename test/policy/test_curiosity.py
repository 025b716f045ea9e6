"""Curiosity changes what an algorithm learns from, and nothing that is stored or reported."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import rlkit
from rlkit.data import Batch
from rlkit.nn.normalizer import Normalizer
from rlkit.policy import A2C, DQN, PG, PPO, SAC, BasePolicy, SimbaV2, shared
from rlkit.policy.curiosity import CuriosityBonus
from rlkit.testing import ConstantRewardEnv, MazeEnv, policy_checks
from test.policy.support import buffer_of, filled, make, weights


def walk(*places, ends=()):
    """A step from each place to the next, each with the reward 10."""
    return buffer_of(
        *(
            {
                "obs": np.float32([a]),
                "obs_next": np.float32([b]),
                "rew": 10.0,
                "truncated": b in ends,
            }
            for a, b in pairwise(places)
        )
    )


def rewards_learnt_from(cls, buffer, **settings):
    """By first place, when the surprise of a step is the place that it reaches."""
    seen = {}

    class Spy(cls):
        def process_fn(self, batch, buffer, indices):
            seen.update(zip(batch.obs[:, 0].tolist(), batch.rew.tolist(), strict=True))
            return super().process_fn(batch, buffer, indices)

    policy = make(Spy, Box(0, 9, (1,)), curiosity="rnd", curiosity_weight=2, **settings)
    policy.curious.surprise = lambda batch: batch.obs_next[:, 0]
    policy.update(buffer)
    assert (buffer.gather(buffer.sample_indices(0), "rew") == 10).all()
    return seen


def test_each_step_of_a_rollout_gets_its_own_bonus():
    assert rewards_learnt_from(PPO, walk(0, 1, 2, 3)) == {0: 12, 1: 14, 2: 16}


def test_bonuses_are_discounted_over_n_steps_and_stop_with_the_episode():
    buffer = walk(0, 1, 2, 3, 4, ends=[2])
    seen = rewards_learnt_from(DQN, buffer, n_step=2, gamma=0.5, batch_size=64)
    assert seen == {0: 12 + 14 / 2, 1: 14, 2: 16 + 18 / 2, 3: 18}


def test_no_one_step_stands_in_for_all_the_filler_rows_of_sequences():
    policy = make(DQN, Box(0, 9, (1,)), curiosity="rnd", curiosity_weight=1)
    policy.curious.surprise = lambda batch: batch.obs_next[:, 0]
    slots = np.array([0, 1, -1, -1, -1, -1])
    bonus = CuriosityBonus(policy, policy.learner.steps, policy.learner.inputs)
    metrics = bonus.add_to_sample(Batch(rew=np.zeros(6)), walk(0, 1, 3), slots, policy.batch_spec())
    assert metrics["curiosity_bonus"] == 2


@pytest.mark.parametrize("kind", ["rnd", "icm"])
def test_familiar_steps_surprise_less_than_new_ones(kind):
    policy = make(PG, Discrete(8), curiosity=kind, curiosity_hidden=(32,), curiosity_lr=3e-3)
    buffer = buffer_of(*({"obs": x, "obs_next": x + 1, "act": x % 2} for x in range(4)))
    for _ in range(60):
        policy.update(buffer)
    places = torch.arange(7)
    error = policy.curious.error({"obs": places, "obs_next": places + 1, "act": places % 2})
    assert 5 * error[:4].max() < error[4:].min()


def test_surprise_is_in_units_of_the_root_mean_square_so_far():
    curious = make(PPO, curiosity="rnd").curious
    curious.error = lambda batch: batch["error"]
    found = [
        curious.surprise({"obs_next": torch.zeros(2, 3), "error": torch.tensor(error)}).tolist()
        for error in ([1.0, 7.0], [1.0, 7.0], [2.0, 2.0])
    ]
    np.testing.assert_allclose(found, [[0.2, 1.4], [0.2, 1.4], [2 / 18**0.5] * 2], rtol=1e-6)


def test_absorbed_statistics_are_those_of_all_rows():
    rows = torch.randn(20, 3, generator=torch.Generator().manual_seed(0)).double() + 1000
    normalizer = Normalizer((3,))
    for part in rows.split([1, 12, 7]):
        normalizer.absorb(part)
    torch.testing.assert_close(normalizer.mean, rows.mean(0))
    torch.testing.assert_close(normalizer.var, rows.var(0, correction=0))


def test_only_the_predictor_of_rnd_learns():
    policy = make(SAC, curiosity="rnd")
    target, predictor = weights(policy.curious.target), weights(policy.curious.predictor)
    policy.update(filled(policy))
    assert torch.equal(weights(policy.curious.target), target)
    assert not torch.equal(weights(policy.curious.predictor), predictor)


@pytest.mark.parametrize("algorithm", ["a2c", "dqn"])
def test_reported_returns_are_the_envs_own(algorithm):
    settings = {"curiosity": "icm", "curiosity_weight": 5.0, "capture": False, "progress": False}
    settings |= {"learning_starts": 20, "iteration_steps": 40} if algorithm == "dqn" else {}
    with rlkit.train(algorithm, ConstantRewardEnv, 40, seed=0, **settings) as trainer:
        assert trainer.result["return_mean"] == 3
        assert trainer.result["losses"]["curiosity_bonus"] > 1


def test_without_curiosity_nothing_is_built_or_run():
    policy = make(PPO)
    metrics = policy.update(filled(policy))
    names = [*metrics, *policy.state_dict(), *policy.capture_report()]
    assert not [name for name in names if "curio" in name or "surprise" in name]
    assert torch.equal(weights(make(PPO).actor), weights(make(PPO, curiosity="icm").actor))


@pytest.mark.parametrize(
    ("algorithm", "kind", "check"),
    [
        ("ppo", "rnd", "capture[plain]"),
        ("ppo", "rnd", "resume[plain]"),
        ("ppo", "icm", "resume[combined-dict]"),
        ("ppo", "icm", "spaces[nested-box]"),
        ("dqn", "icm", "capture[plain]"),
        ("dqn", "rnd", "resume[combined-multi_discrete_start]"),
    ],
)
def test_conforms_with_curiosity(algorithm, kind, check):
    policy_checks(algorithm, curiosity=kind, curiosity_hidden=(8,))[check]()


def test_ppo_finds_the_end_of_the_maze_with_rnd():
    settings = {"rollout_steps": 128, "epochs": 10, "lr": 3e-4, "seed": 0, "progress": False}
    settings |= {"normalize_returns": False, "clip_apart": False}
    with rlkit.train("ppo", MazeEnv, 50_000, curiosity="rnd", **settings) as trainer:
        assert trainer.result["return_mean"] > 0.5


def test_curiosity_that_would_have_no_effect_is_refused():
    class Plain(BasePolicy):
        includes = (shared.ROLLOUT,)

    with pytest.raises(ValueError, match="needs an Actor"):
        Plain(Discrete(2), curiosity="rnd")
    with pytest.raises(ValueError, match="no effect without curiosity"):
        make(PPO, curiosity_weight=1)
    policy = make(A2C, curiosity="rnd", batch_size=None)
    with pytest.raises(ValueError, match="worker_gradients=False"):
        policy.compute_gradient(filled(policy))


@pytest.mark.parametrize("reward", [0.0, 1e-6])
def test_simbav2s_atoms_hold_the_return_of_a_lasting_bonus_in_any_units(reward):
    policy = make(SimbaV2, Box(-9, 9, (1,)), curiosity="rnd", scale_rewards=True)
    row = {"obs": [0.0], "obs_next": [0.0], "act": np.zeros(2), "terminated": True}
    policy.update(buffer_of(row))
    policy.gradient_steps = 100
    policy.update(buffer_of(row | {"rew": reward}))
    # The last atom is 5 units. The bonus is 0.01 for 100 steps, and a typical reward is 1.
    assert policy.return_unit.item() == pytest.approx((1 + bool(reward)) / 5)
