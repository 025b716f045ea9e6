"""FQF against values worked out by hand."""

import math

import pytest
import torch
from gymnasium.spaces import Box, Discrete

from rlkit.policy import FQF
from rlkit.testing import assert_close
from test.policy.support import buffer_of, make, sampled, set_linear, tensors, weights

ROW = {"obs": [1.0], "obs_next": [1.0], "rew": 1.0}
LOW = 1 - math.sqrt(3) / 2


def known(**settings):
    """Action 0 has the quantiles 1 - cos(π τ), and action 1 twice those. The widths are 1/3, 2/3.

    So action 0 has LOW and 1.5 at the midpoints 1/6 and 2/3, and 0.5 at 1/3 between them.
    """
    settings |= {"hidden": (), "gamma": 0.5, "num_quantiles": 2, "num_cosines": 2}
    policy = make(FQF, Box(-10, 10, (1,)), Discrete(2), **settings)
    head = policy.actor.head
    set_linear(head.embedding[0], [[1.0, -1]], 0.0)
    set_linear(head.output, [[1.0], [2]], 0.0)
    set_linear(head.proposal[0], 0.0, [0, math.log(2)])
    policy.target.follow()
    return policy


def sample(policy, **changes):
    return tensors(sampled(policy, buffer_of(ROW | changes))[0])


def test_a_value_weighs_each_quantile_by_the_width_of_its_step():
    values = known().requires_grad_(False).actor({"obs": torch.ones(1, 1)})
    assert_close([values.ends[0], values.midpoints[0]], [[1 / 3], [1 / 6, 2 / 3]])
    assert_close(values.scores[0, 0], [LOW / 3 + 1, 2 * LOW / 3 + 2])


@pytest.mark.parametrize(
    ("ending", "returns"),
    [({}, [1 + LOW, 2.5]), ({"truncated": True}, [1 + LOW, 2.5]), ({"terminated": True}, [1, 1])],
)
def test_the_target_is_the_staircase_of_the_target_network(ending, returns):
    policy = known()
    set_linear(policy.actor.head.proposal[0], 0.0, 0.0)
    found = policy.td_target(sample(policy, **ending))
    assert_close([each[0] for each in found], [returns, [1 / 3, 2 / 3]])


def test_the_quantile_loss_weighs_each_target_by_its_probability():
    # The first target is 1 above the first quantile and 0.5 - LOW below the second.
    first = (0.5 / 6 + 0.5 * (0.5 - LOW) ** 2 / 3) / 2
    second = ((2.5 - LOW - 0.5) / 6 + 0.5 * 2 / 3) / 2
    policy, expected = known(), first / 3 + 2 * second / 3
    assert_close(policy.td_error(sample(policy)).detach(), [[expected]] * 8)
    metrics = policy.update(buffer_of(ROW))
    entropy = math.log(3) - 2 / 3 * math.log(2)
    assert_close(metrics, {"loss": expected, "q": LOW / 3 + 1, "fraction_entropy": entropy})


@pytest.mark.parametrize("entropy_weight", [0.0, 2.0])
def test_fractions_descend_the_wasserstein_error_less_the_entropy(entropy_weight):
    policy = known(optimizer="sgd", lr=0.0, fraction_lr=1.0, entropy_weight=entropy_weight)
    policy.update(buffer_of(ROW))
    # The end at 1/3 moves by 1/3 * 2/3 for each unit of the first logit.
    step = -(2 * 0.5 - LOW - 1.5 - entropy_weight * math.log(2)) * 2 / 9
    assert_close(policy.actor.head.proposal[0].bias.detach(), [step, math.log(2) - step])


@pytest.mark.parametrize(("still", "moved"), [("lr", {"proposal"}), ("fraction_lr", {"rest"})])
def test_each_loss_trains_only_its_own_layers(still, moved):
    policy = make(FQF, Box(-10, 10, (1,)), dueling=True, noisy=True, **{still: 0.0})
    before = {name: each.clone() for name, each in policy.actor.named_parameters()}
    policy.update(buffer_of(ROW))
    changed = [n for n, each in policy.actor.named_parameters() if not each.equal(before[n])]
    assert {"proposal" if "proposal" in name else "rest" for name in changed} == moved
    sizes = (*policy.optimizer.sizes.values(), *policy.fraction_optimizer.sizes.values())
    assert sum(sizes) == len(weights(policy.actor))
