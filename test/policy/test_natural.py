"""TRPO and NPG: their linear algebra by hand, and their steps against explicit matrices."""

import copy
import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from rlkit.errors import NonFiniteError
from rlkit.nn.distributions import Bernoulli, Categorical, Gaussian, Joint
from rlkit.policy import NPG, TRPO
from rlkit.policy.families.natural import conjugate_gradient, line_search, natural_step
from test.policy.support import buffer_of, filled, make, weights

MATRIX, B = np.array([[4.0, 1.0], [1.0, 3.0]]), np.array([1.0, 2.0])


@pytest.mark.parametrize(
    ("iterations", "x"), [(1, [1 / 4, 1 / 2]), (2, [1 / 11, 7 / 11]), (50, [1 / 11, 7 / 11])]
)
def test_conjugate_gradient_by_hand(iterations, x):
    # The first step is along b, by b·b / b·Ab = 5 / 20.
    np.testing.assert_allclose(conjugate_gradient(MATRIX.dot, B, iterations), x)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_conjugate_gradient_solves_random_systems_of_any_scale(scale):
    rng = np.random.default_rng(0)
    for size in range(1, 9):
        root, b = rng.normal(size=(size, size)), scale * rng.normal(size=size)
        matrix = root @ root.T + np.eye(size)
        x = conjugate_gradient(matrix.dot, b, 2 * size)
        np.testing.assert_allclose(matrix @ x, b, atol=1e-4 * scale)


def test_the_natural_step_by_hand():
    # F⁻¹g = (1, 7) / 11 has the curvature 15 / 11, so a divergence of 30 / 11 doubles it.
    np.testing.assert_allclose(natural_step(MATRIX.dot, B, 30 / 11, 2), [2 / 11, 14 / 11])


def test_no_gradient_or_no_curvature_gives_no_step():
    assert not natural_step(MATRIX.dot, 0 * B, 0.01, 2).any()
    assert not natural_step(lambda x: 0 * x, B, 0.01, 2).any()


@pytest.mark.parametrize(
    ("outcome", "fraction"),
    [
        (lambda f: (f, 0.01 * f**2), 1),
        (lambda f: (f, 0.1 * f**2), 0.25),  # divergences 0.1, 0.025, 0.00625
        (lambda f: (f * (0.5 - f), 0), 0.25),  # gains -0.5, 0, 0.0625
        (lambda f: (f, math.nan if f == 1 else 0), 0.5),
        (lambda f: (f, 0.1 * f), 0),  # 1 / 16 would do, but is the fifth try
        (lambda f: (-f, 0), 0),
    ],
)
def test_line_search_takes_the_longest_step_that_gains_inside_the_region(outcome, fraction):
    assert line_search(outcome, max_kl=0.01, shrink=0.5, tries=4) == fraction


def test_divergences_equal_those_of_pytorch():
    first, second = torch.randn(2, 5, 6, generator=torch.Generator().manual_seed(0))
    legal, known = torch.tensor([True, True, False]).expand(5, 2, 3), torch.distributions

    def ours(x):
        return [
            Categorical(x.view(5, 2, 3), legal, (2,)),
            Bernoulli(x, (6,)),
            Gaussian(x, x[0] / 2, (6,)),
        ]

    def theirs(x):
        choices = known.Categorical(logits=x.view(5, 2, 3)[..., :2])
        return [choices, known.Bernoulli(logits=x), known.Normal(x, (x[0] / 2).exp())]

    expected = [kl.sum(1) for kl in map(known.kl_divergence, theirs(first), theirs(second))]
    for old, new, kl in zip(ours(first), ours(second), expected, strict=True):
        torch.testing.assert_close(old.kl(new), kl)
    old, new = (Joint([("a",), ("b",), ("c",)], ours(x)) for x in (first, second))
    torch.testing.assert_close(old.frozen().kl(new), sum(expected))


def coin(cls, **settings):
    """A policy whose only free weights are the logits of two actions, of which the first paid."""
    policy = make(cls, Box(0, 1, (1,)), Discrete(2), hidden=(), damping=0, **settings)
    step = {"obs": np.zeros(1, "f"), "obs_next": np.zeros(1, "f"), "terminated": True}
    metrics = policy.update(buffer_of({**step, "act": 0, "rew": 1.0}, {**step, "act": 1}))
    logits = policy.actor.head.leaves[0].output.bias
    return (logits[0] - logits[1]).item(), metrics


def test_npg_moves_a_coin_by_the_step_computed_by_hand():
    # A gap d between the logits diverges from even odds by log cosh(d / 2), or about d² / 8.
    gap, metrics = coin(NPG, target_kl=0.5)
    assert gap == pytest.approx(2, rel=1e-4)
    assert metrics["kl"] == pytest.approx(math.log(math.cosh(1)), rel=1e-4)


def test_trpo_shortens_a_step_that_overshoots():
    class Bounded(TRPO):
        def actor_loss(self, ratio, advantage):
            return 3 * (ratio - 1).square() - ratio * advantage

    # With t = tanh(d / 2) it gains t - 3 t², which is positive only for d < log 2.
    gap, metrics = coin(Bounded, target_kl=0.5, shrink=0.5)
    assert (gap, metrics["step_fraction"]) == pytest.approx((0.5, 0.25), rel=1e-4)
    gap, metrics = coin(Bounded, target_kl=0.5, shrink=0.5, line_search=2)
    assert (gap, metrics["step_fraction"], metrics["kl"]) == (0, 0, 0)


def test_the_fisher_product_is_that_of_the_explicit_matrix():
    policy = make(TRPO, action_space=Discrete(3), damping=0.25)
    rng, parameters = np.random.default_rng(0), list(policy.actor.parameters())
    obs = rng.normal(size=(4, 3)).astype("f")
    vector = rng.normal(size=len(weights(policy.actor))).astype("f")
    expected = 0.25 * vector
    for log_prob in policy.actor({"obs": torch.tensor(obs)}).log_probs().flatten():
        parts = torch.autograd.grad(log_prob, parameters, retain_graph=True)
        score = torch.cat([part.flatten() for part in parts]).numpy()
        expected += log_prob.exp().item() * score * (score @ vector) / len(obs)
    found = policy.captured(policy.fisher_product)({"obs": obs, "vector": vector})["product"]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_whole_update_stays_in_the_trust_region_though_the_critic_shares_an_encoder():
    actions = Dict(a=Discrete(3), b=Box(-1, 1, (2,)), c=MultiBinary(2))
    policy = make(TRPO, action_space=actions, encoder=torch.nn.Linear(3, 4), lr=0.5, damping=0.001)
    buffer, before = filled(policy), copy.deepcopy(policy)
    metrics = policy.update(buffer)
    view = {"obs": torch.tensor(buffer.gather(buffer.sample_indices(0), "obs"))}
    kl = before.actor(view).kl(policy.actor(view)).mean().item()
    assert 0 < kl <= policy.target_kl and kl == pytest.approx(metrics["kl"], rel=1e-3)
    assert not torch.equal(weights(policy.critic), weights(before.critic))


@pytest.mark.parametrize("part", ["actor.body", "actor"])
def test_frozen_weights_stay(part):
    policy = make(TRPO)
    frozen = policy.get_submodule(part).requires_grad_(False)
    before, everything = weights(frozen), weights(policy)
    policy.update(filled(policy))
    assert torch.equal(weights(frozen), before) and not torch.equal(weights(policy), everything)


def test_a_step_that_is_not_finite_changes_no_weight():
    class Broken(TRPO):
        def actor_loss(self, ratio, advantage):
            return ratio * math.nan

    for policy in make(Broken), make(NPG, action_space=Box(-1, 1, (2,)), target_kl=1e90):
        before = weights(policy)
        with pytest.raises(NonFiniteError, match="changed no weights"):
            policy.update(filled(policy))
        assert torch.equal(weights(policy), before)
