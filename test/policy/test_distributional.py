"""C51, QR-DQN and IQN against values worked out by hand, and against known distributions."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import rlkit
from rlkit.data import Batch
from rlkit.policy import C51, IQN, QRDQN
from rlkit.policy.built_in.c51 import project
from rlkit.testing import assert_close
from test.policy.support import AS_GIVEN, buffer_of, filled, make, sampled, set_linear, tensors

FAMILY = [C51, QRDQN, IQN]
NUMBER = Box(-10, 10, (1,), np.float32)
ROW = {"obs": [0.0], "obs_next": [0.0], "rew": 1.0}
T = torch.tensor


def constant(cls, atoms, actions=None, observations=NUMBER, **settings):
    """Whatever it sees, its head gives `atoms`: `[options, atoms]`."""
    atoms = T(atoms)
    size = {"num_quantiles": atoms.shape[1]}
    if cls is C51:
        size = {"num_atoms": atoms.shape[1], "v_min": 0, "v_max": 4}
        atoms = atoms.clamp_min(1e-20).log()
    actions = actions or Discrete(len(atoms))
    policy = make(cls, observations, actions, hidden=(), gamma=0.5, **size, **settings)
    set_linear(policy.actor.head.output, 0.0, atoms.flatten())
    policy.target.follow()
    return policy


def sample(policy, row):
    return tensors(sampled(policy, buffer_of(row))[0])


@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ([-2.0, 0, 2], [0.2, 0.5, 0.3]),  # on the atoms, where floor and ceiling coincide
        ([-0.5, 0.5, 1.5], [0.05, 0.15 + 0.375 + 0.075, 0.125 + 0.225]),
        ([1.0, 1, 1], [0, 0.5, 0.5]),
        ([-9.0, 2, 1e30], [0.2, 0, 0.8]),
    ],
)
def test_projection_shares_probability_between_the_nearest_atoms(returns, expected):
    assert_close(project(T(returns), T([0.2, 0.5, 0.3]), T([-2.0, 0, 2])), expected, atol=1e-6)


@pytest.mark.parametrize("atoms", [2, 5, 51])
def test_projection_is_the_papers_sum_and_keeps_the_mean(atoms):
    generator, support = torch.Generator().manual_seed(atoms), torch.linspace(-3, 7, atoms)
    returns = 2 + 5 * torch.randn(40, atoms, generator=generator)
    probabilities = torch.randn(40, atoms, generator=generator).softmax(-1)
    inside = returns.clamp(-3, 7)
    share = (1 - (inside.unsqueeze(1) - support.unsqueeze(1)).abs() * (atoms - 1) / 10).clamp(0, 1)
    projected = project(returns, probabilities, support)
    assert_close(projected, (share * probabilities.unsqueeze(1)).sum(-1), atol=1e-5)
    assert_close(projected @ support, (inside * probabilities).sum(-1), atol=1e-5)


@pytest.mark.parametrize(
    ("ending", "target"),
    [
        # The second action is the better, and 1 + (0, 2, 4) / 2 is (1, 2, 3).
        ({}, [0.125, 0.625, 0.25]),
        ({"truncated": True}, [0.125, 0.625, 0.25]),
        ({"terminated": True}, [0.5, 0.5, 0]),
    ],
)
def test_c51_priority_is_the_divergence_from_the_projected_target(ending, target):
    policy = constant(C51, [[0.5, 0.25, 0.25], [0.25, 0.25, 0.5]])
    divergence = sum(p * np.log(p / q) for p, q in zip(target, [0.5, 0.25, 0.25], strict=True) if p)
    metrics = policy.gradient_step(sample(policy, ROW | ending))
    assert_close(metrics["priority"].detach(), [divergence] * 8)
    assert_close([metrics["loss"].item(), metrics["q"].item()], [divergence, 1.5])


def test_qrdqn_bootstraps_from_the_action_with_the_best_mean():
    policy = constant(QRDQN, [[-8.0, 9], [2, 4]])
    assert_close(policy.td_target(sample(policy, ROW))[0], [2, 3])
    assert_close(policy.td_target(sample(policy, ROW | {"terminated": True}))[0], [1, 1])
    # Errors of 10 and 11 at 1/4, and of -7 and -6 at 3/4.
    assert_close(policy.td_error(sample(policy, ROW))[0].detach(), [0.25 * 32 / 4])


@pytest.mark.parametrize(("double", "target"), [(True, [1, 1]), (False, [2, 3])])
def test_the_online_network_picks_the_next_action_only_if_double(double, target):
    policy = constant(QRDQN, [[0.0, 0], [2, 4]], double=double)
    set_linear(policy.actor.head.output, 0.0, [9.0, 9, 0, 0])
    assert_close(policy.td_target(sample(policy, ROW))[0], target)


@pytest.mark.parametrize("double", [False, True])
def test_a_forbidden_next_action_is_not_bootstrapped_from(double):
    space = Dict(x=NUMBER, action_mask=MultiBinary(2))
    policy = constant(QRDQN, [[9.0, 9], [0, 2]], observations=space, double=double)
    obs = [{"x": [0.0], "action_mask": np.array(mask, np.int8)} for mask in ([1, 1], [0, 1])]
    row = ROW | {"obs": obs[0], "obs_next": obs[1]}
    assert_close(policy.td_target(sample(policy, row))[0], [1, 2])


def test_branches_share_one_target():
    row, actions = ROW | {"act": [0, 0]}, MultiDiscrete([1, 2])
    policy = constant(QRDQN, [[0.0, 4], [0, 0], [4, 8]], actions)
    assert_close(policy.td_target(sample(policy, row))[0], [2, 4])
    policy = constant(C51, [[1.0, 0, 0], [0, 1, 0], [0, 0, 1]], actions)
    assert_close(policy.td_target(sample(policy, row))[1][0], [0.5, 0, 0.5], atol=1e-6)


def test_dueling_centres_each_atom_over_the_options_that_exist():
    policy = constant(QRDQN, [[7.0, 7], [1, 2], [3, 6]], MultiDiscrete([1, 2]), dueling=True)
    set_linear(policy.actor.head.value, 0.0, [10.0, 20])
    returns = policy.actor({"obs": torch.zeros(1, 1)})
    assert_close(returns.atoms_of(T([[0, 1]])).detach(), [[[10, 20], [11, 22]]])


@pytest.mark.parametrize("dueling", [False, True])
def test_iqn_values_are_the_mean_of_evenly_spaced_quantiles(dueling):
    policy = make(IQN, NUMBER, MultiDiscrete([2, 3]), acting_quantiles=4, dueling=dueling)
    returns, act = policy.actor({"obs": T([[1.0], [-2]])}), T([[1, 2], [0, 1]])
    quantiles = returns.quantiles_of(act, T([[1.0, 3, 5, 7]] * 2) / 8).detach()
    assert quantiles.std(-1).min() > 1e-3
    assert_close(returns.of(act).detach(), quantiles.mean(-1), atol=1e-6)


class Lottery(gymnasium.Env):
    """The first action pays 0 or, one time in four, 4. The second always pays 0.5."""

    observation_space, action_space = NUMBER, Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        reward = 0.5 if action else 4.0 * (self.np_random.random() < 0.25)
        return np.ones(1, np.float32), reward, True, False, {}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("c51", {"num_atoms": 5, "v_min": 0, "v_max": 4}),
        ("qrdqn", {"num_quantiles": 4, "kappa": 0.01}),
        ("iqn", {"num_cosines": 8, "kappa": 0.01}),
    ],
)
def test_it_learns_the_distribution_of_a_lottery_and_acts_on_its_mean(name, settings):
    common = {"hidden": (16,), "epsilon": 1.0, "lr": "linear:1e-2,0", "train_every": 2}
    common |= AS_GIVEN
    quiet = {"seed": 0, "eval_every": None, "progress": False}
    with rlkit.train(name, Lottery, 4000, **common, **quiet, **settings) as trainer:
        policy = trainer.policy.requires_grad_(False)
    returns, first = policy.actor({"obs": torch.ones(1, 1)}), T([0])
    if name == "c51":
        assert_close(returns.atoms_of(first).softmax(-1)[0, 0], [0.75, 0, 0, 0, 0.25], atol=0.04)
    elif name == "qrdqn":
        assert_close(returns.atoms_of(first)[0, 0], [0, 0, 0, 4], atol=0.1)
    else:
        assert_close(returns.quantiles_of(first, T([[0.1, 0.5, 0.9]]))[0, 0], [0, 0, 4], atol=0.3)
    assert policy.act([1.0])[0] == 0


@pytest.mark.parametrize("cls", FAMILY)
def test_a_row_without_weight_teaches_nothing(cls):
    def learnt(reward):
        policy = make(cls, NUMBER, Discrete(2))
        batch = sampled(policy, buffer_of(ROW))[0]
        batch.rew[0] = reward
        policy.learn(Batch({**vars(batch), "weight": np.arange(8.0)}))
        return policy.optimizer.first

    assert learnt(0).equal(learnt(50))


@pytest.mark.parametrize("cls", FAMILY)
def test_workers_get_the_priority_of_a_gradient_step(cls):
    policy = make(cls, prioritized=True)
    buffer = filled(policy)
    batch, slots = sampled(policy, buffer)
    policy.learning_noise.manual_seed(0)
    found = policy.learner.priorities(buffer, slots)
    policy.learning_noise.manual_seed(0)
    assert_close(found, policy.learn(batch)["priority"], atol=1e-6)


def test_c51_says_when_the_returns_leave_its_support():
    policy = make(C51, NUMBER, Discrete(2), v_min=0, v_max=1)
    assert policy.update(buffer_of(ROW | {"terminated": True}))["clipped"] == 0
    with pytest.warns(UserWarning, match="outside v_min=0 to v_max=1"):
        assert policy.update(buffer_of(ROW))["clipped"] == 1


def test_c51_refuses_an_empty_support():
    with pytest.raises(ValueError, match="v_min must be below v_max"):
        make(C51, v_min=5, v_max=5)
