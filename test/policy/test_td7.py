"""TD7's targets, losses, priorities and copies, worked out by hand."""

import math

import pytest
import torch
from gymnasium.spaces import Box

from rlkit.data import Batch
from rlkit.policy import TD7
from rlkit.policy.built_in.td7 import mean_normalized
from test.policy.support import filled, make, set_linear, weights


def by_hand(**settings):
    """Every embedding of a state is 1, and that of a pair is 3a.

    Online: act 0.5, Q = 3a + 1 and 3a - 1. Targets: act -0.5, Q = 6a + 9 and 6a + 7.
    """
    settings = {"target_noise": 0.0, **settings}
    settings |= {"network": lambda size: torch.nn.Identity(), "embedding_size": 1}
    policy = make(TD7, Box(-9, 9, (1,)), Box(-2, 2, (1,)), **settings)
    target = policy.target_actor.module
    for embeddings in policy.embeddings, policy.actor.body.embeddings, target.body.embeddings:
        set_linear(embeddings.of_state.output, [0.0], 7.0)
        set_linear(embeddings.of_pair.output, [0.0, 3.0], 0.0)
    set_linear(policy.actor.head.output, [0.0, 0.0], math.atanh(0.5))
    set_linear(target.head.output, [0.0, 0.0], math.atanh(-0.5))
    for number in range(2):  # a critic reads its own first layer, the pair and the state
        online, old = policy.critics, policy.target_critics.module
        set_linear(online.members[number].output, [0.0, 1.0, 1 - 2 * number], 0.0)
        set_linear(old.members[number].output, [0.0, 2.0, 9 - 2 * number], 0.0)
    return policy


def step(policy, act=1.0, discount=0.5):
    obs, one = torch.zeros(1, 1), torch.ones(1)
    batch = Batch(obs=obs, act=obs + act, rew=one, discount=one * discount, next=Batch(obs=obs + 3))
    return {name: value.item() for name, value in policy.gradient_step(batch).items()}


def test_a_vector_is_divided_by_its_mean_size():
    rows = mean_normalized(torch.tensor([[1.0, -3.0], [0.0, 0.0]]))
    assert rows.tolist() == [[0.5, -1.5], [0, 0]]


@pytest.mark.parametrize(
    ("limits", "discount", "critic_loss", "priority"),
    [
        # Q is 4 and 2, and the lower target critic gives 4.
        ((-9, 9), 0.5, 0.5 + 0.5, 1),  # the target is 3
        ((-9, 3), 0.5, 1 + 0.125, 1.5),  # 2.5
        ((0, 0), 0.5, 2.5 + 0.5, 3),  # 1, as before the first copy
        ((-9, 9), 0.0, 2.5 + 0.5, 3),
    ],
)
def test_critics_aim_at_a_clipped_target(limits, discount, critic_loss, priority):
    policy = by_hand()
    policy.target_range[1] = torch.tensor(limits)
    metrics = step(policy, discount=discount)
    assert metrics["priority"] == pytest.approx(priority)
    assert metrics["critic_loss"] == pytest.approx(critic_loss)
    assert metrics["embedding_loss"] == pytest.approx((3 - 1) ** 2)
    assert metrics["actor_loss"] == pytest.approx(-1.5)


def test_no_priority_is_below_one():
    policy = by_hand()
    for critic in policy.critics.members:
        set_linear(critic.output, [0.0, 0.0, 0.0], 1.25)
    assert step(policy)["priority"] == 1


def test_cloning_is_weighted_by_the_size_of_the_values():
    metrics = step(by_hand(cloning_weight=0.1), act=-0.5)
    assert metrics["actor_loss"] == pytest.approx(0.1 * 1.5 * (0.5 + 0.5) ** 2 - 1.5)


def test_the_actor_learns_through_the_frozen_embedding_of_the_pair():
    policy = by_hand(lr=0.1)
    step(policy)
    assert policy.actor.head.output.bias.item() == pytest.approx(math.atanh(0.5) + 0.1)


def test_each_copy_hands_embeddings_down_a_generation_and_renews_the_range():
    policy = make(TD7, embedding_size=4, target_every=3, lr=0.01)
    generations = policy.embeddings, policy.actor.body.embeddings
    generations += (policy.target_actor.module.body.embeddings,)
    buffer, history = filled(policy), [weights(policy.embeddings)] * 2
    for count in range(1, 7):
        policy.update(buffer)
        learning, frozen, older = map(weights, generations)
        seen, in_use = policy.target_range.tolist()
        if count % 3 == 0:
            history.append(learning)
            assert in_use == seen
            assert weights(policy.target_critics).equal(weights(policy.critics))
        assert frozen.equal(history[-1])
        assert older.equal(history[-2])
        assert (in_use == [0, 0]) == (count < 3)
    assert not history[-1].equal(history[-2])
