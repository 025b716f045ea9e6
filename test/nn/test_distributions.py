"""Our distributions against those of `torch.distributions`."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch import distributions as D

from rlkit.capture.settings import drawing_from
from rlkit.nn import PolicyHead, QHead
from rlkit.nn.distributions import ActionValues, Bernoulli, Categorical, Gaussian, Squashed
from rlkit.spaces import ActionCodec
from rlkit.testing import assert_close

ROWS = 20_000


@pytest.fixture(autouse=True)
def seeded():
    with drawing_from(torch.Generator().manual_seed(0)):
        yield


def frequencies(act, options):
    return act.flatten().bincount(minlength=options) / act.numel()


def test_a_masked_categorical_is_the_categorical_of_its_legal_options():
    logits = torch.randn(4, requires_grad=True)
    legal = torch.tensor([True, False, True, True])
    ours = Categorical(logits.expand(ROWS, 1, 4), legal.expand(ROWS, 1, 4), ())
    theirs = D.Categorical(logits=logits.masked_fill(~legal, -torch.inf))
    act = ours.sample()
    assert_close(frequencies(act, 4), theirs.probs, atol=0.01)
    assert legal[act].all()
    assert_close(ours.log_prob(act), theirs.log_prob(act))
    assert_close(ours.entropy()[0], theirs.entropy())
    assert ours.mode()[0] == theirs.mode
    (gradient,) = torch.autograd.grad(ours.entropy()[0] + ours.log_prob(act)[0], logits)
    assert gradient.isfinite().all()
    assert gradient[1] == 0


def test_a_huge_logit_cannot_beat_the_mask():
    ours = Categorical(torch.tensor([[[1e20, -1e20]]]), torch.tensor([[[False, True]]]), ())
    assert ours.sample() == ours.mode() == 1
    assert ours.entropy() == ours.log_prob(ours.mode()) == 0


def test_bernoulli():
    logits = torch.tensor([-2.0, 0.5, 30]).expand(ROWS, 3)
    ours, theirs = Bernoulli(logits, (3,)), D.Independent(D.Bernoulli(logits=logits), 1)
    act = ours.sample()
    assert_close(act.mean(0), theirs.mean[0], atol=0.01)
    assert_close(ours.log_prob(act), theirs.log_prob(act))
    assert_close(ours.entropy(), theirs.entropy())
    assert ours.mode()[0].tolist() == [0, 1, 1]


def test_gaussian():
    mean, log_std = torch.randn(2).expand(ROWS, 2), torch.tensor([-1.0, 0.2])
    ours, theirs = Gaussian(mean, log_std, (2,)), D.Independent(D.Normal(mean, log_std.exp()), 1)
    act = ours.sample()
    assert_close([act.mean(0), act.std(0)], [mean[0], log_std.exp()], atol=0.03)
    assert_close(ours.log_prob(act), theirs.log_prob(act), atol=1e-5)
    assert_close(ours.entropy(), theirs.entropy())


def test_squashed_gaussian():
    mean, log_std = torch.rand(100, 2), -torch.rand(100, 2) - 0.5
    ours = Squashed(mean, log_std, (2,))
    theirs = D.TransformedDistribution(D.Normal(mean, log_std.exp()), D.TanhTransform())
    act, _, log_prob = ours.outcomes()
    assert_close(log_prob[:, 0], theirs.log_prob(act).sum(1), atol=1e-3)
    assert_close(ours.log_prob(act), log_prob[:, 0], atol=1e-3)
    saturated = Squashed(100 + mean, log_std, (2,))
    assert saturated.outcomes()[2].isfinite().all()
    assert saturated.log_prob(saturated.mode()).isfinite().all()


def test_epsilon_greedy_spreads_over_the_legal_options():
    q, legal = torch.tensor([9.0, 2, 1]), torch.tensor([False, True, True])
    ours = ActionValues(q.expand(ROWS, 1, 3), legal.expand(ROWS, 1, 3), ())
    act = ours.sample(0.4)
    assert_close(frequencies(act, 3), [0, 0.8, 0.2], atol=0.01)
    assert_close(ours.log_prob(act, 0.4).exp(), torch.where(act == 1, 0.8, 0.2))


def test_a_nested_action_is_the_product_of_its_parts():
    space = Dict(a=MultiDiscrete([2, 3]), b=Box(-1, 1, (1,)), c=MultiBinary(2), d=Discrete(4))
    head = PolicyHead(1, ActionCodec(space), gain=1.0)
    mask = torch.tensor([[1, 1, 1, 1, 1, 0, 1, 1, 0]]).bool()
    joint, normal = head(torch.zeros(1, 1), mask), D.Normal(0, 1)
    act, choices = joint.sample(), np.log(2 * 3 * 4 * 2)
    assert_close(joint.entropy(), [choices + normal.entropy()])
    assert_close(joint.log_prob(act), normal.log_prob(act["b"][0]) - choices)


def test_a_blank_final_mask_gives_finite_numbers():
    codec, blank = ActionCodec(MultiDiscrete([2, 3])), torch.zeros(1, 5, dtype=torch.bool)
    assert PolicyHead(1, codec)(torch.ones(1, 1), blank).entropy().isfinite()
    values = QHead(1, codec)(torch.ones(1, 1), blank)
    assert values.of(values.mode()).isfinite().all()
    assert values.count_legal().tolist() == [[2, 3]]


def test_dueling_advantages_have_mean_zero_in_each_branch():
    head, features = QHead(2, ActionCodec(MultiDiscrete([2, 3])), dueling=True), torch.randn(1, 2)
    q, value = head(features).scores[0], head.value(features).item()
    assert_close([q[0, :2].mean(), q[1].mean()], [value, value], atol=1e-6)
