"""PQN's Q(λ) targets, and its layer norms."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from torch import nn

from rlkit.policy import PQN
from test.policy.support import buffer_of, make, sampled, set_linear


def targets(gae_lambda, ending, **columns):
    """Rewards 1, 2, 3 and γ = 0.5. Q is (x, 2x) at x = 1, 2, 3, 4; the worse action is taken."""
    policy = make(PQN, Box(0, 9, (1,)), Discrete(2), hidden=(), gamma=0.5, gae_lambda=gae_lambda)
    set_linear(policy.actor.head.output, [[1.0], [2.0]], [0.0, 0.0])
    rows = [
        {"obs": np.float32([x]), "obs_next": np.float32([x + 1]), "rew": float(x), **columns}
        for x in (1, 2, 3)
    ]
    rows[-1].update(ending)
    buffer = buffer_of(*rows)
    batch, slots = sampled(policy, buffer)
    return policy.process_fn(batch, buffer, slots).returns.tolist()


@pytest.mark.parametrize(
    ("gae_lambda", "ending", "expected"),
    [
        # 7 = 3 + 8 / 2; 5.25 = 2 + (6 + 7) / 4; 3.3125 = 1 + (4 + 5.25) / 4.
        (0.5, {}, [3.3125, 5.25, 7]),
        (0.5, {"truncated": True}, [3.3125, 5.25, 7]),
        (0.5, {"terminated": True}, [3.0625, 4.25, 3]),
        (0, {}, [3, 5, 7]),
        (1, {"terminated": True}, [2.75, 3.5, 3]),
    ],
)
def test_q_lambda_by_hand(gae_lambda, ending, expected):
    assert targets(gae_lambda, ending) == expected


def test_targets_bootstrap_from_the_best_legal_action():
    only_first = np.array([True, False])
    assert targets(0, {}, mask=only_first, mask_next=only_first) == [2, 3.5, 5]


def test_each_own_layer_is_normalised_before_its_activation():
    policy = make(PQN, Box(0, 255, (8, 8, 3), np.uint8))
    convolution, linear = [nn.Conv2d, nn.GroupNorm, nn.ReLU], [nn.Linear, nn.LayerNorm, nn.ReLU]
    encoder = [*convolution, *convolution, nn.Flatten, *linear]
    assert list(map(type, policy.actor.trunk.encoder.parts[0])) == encoder
    assert list(map(type, policy.actor.body)) == linear


def test_a_users_network_is_left_as_it_is():
    policy = make(PQN, network=lambda size: nn.Sequential(nn.Linear(size, 4), nn.ReLU()))
    assert list(map(type, policy.actor.body)) == [nn.Linear, nn.ReLU]
