import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkit.data import (
    PrioritizedReplayBuffer,
    ReplayBuffer,
    VectorReplayBuffer,
    compute_episodic_return,
    compute_nstep_return,
)
from rlkit.data.returns import gae
from test.data.model import Model
from test.data.transitions import step, steps


def episode(rewards, buffer=None, **ending):
    buffer = ReplayBuffer(9) if buffer is None else buffer
    for t, rew in enumerate(rewards):
        buffer.add(step(t + 3, rew, obs_next=t + 4, **(ending if t == len(rewards) - 1 else {})))
    batch, slots = buffer.sample(0)
    return batch, buffer, slots


@pytest.mark.parametrize(
    ("ending", "target"), [({}, 4), ({"truncated": True}, 4), ({"terminated": True}, 2)]
)
def test_nstep_stops_at_the_newest_slot(ending, target):
    data = episode([1, 2], **ending)
    batch = compute_nstep_return(*data, lambda _, last: torch.full((2, 1), 8.0), 0.5, 3)
    assert batch is data[0] and batch.returns[0].tolist() == [target]
    assert batch.returns.dtype == torch.float32


def test_truncated_episode_bootstraps_from_final_observation():
    buffer = ReplayBuffer(9, ignore_obs_next=True)
    episode([0, 0], buffer, truncated=True)
    buffer.add(step(0, obs_next=1))
    batch, slots = buffer.sample(0)
    compute_nstep_return(batch, buffer, slots, lambda b, last: b[last].obs_next, gamma=1)
    assert batch.returns.tolist() == [4, 5, 1]
    assert buffer[:].obs_next.tolist() == [4, 4, 0]


def test_nstep_ignores_values_after_termination_and_converts_weights():
    data = episode([0.7], PrioritizedReplayBuffer(9, 1, 1), terminated=True)
    batch = compute_nstep_return(*data, lambda _, last: torch.full((1, 2, 3), np.nan))
    assert torch.equal(batch.returns, torch.full((1, 2, 3), 0.7)) and torch.is_tensor(batch.weight)


def test_gae_bootstraps_a_truncated_episode():
    data = episode([1, 1, 1], truncated=True)
    returns, advantages = compute_episodic_return(*data, [2, 3, 4], [1, 2, 3], 0.5, 1)
    assert (advantages.tolist(), returns.tolist()) == ([1.25, 0.5, 0], [2.25, 2.5, 3])
    returns, advantages = compute_episodic_return(
        *data, torch.tensor([[2], [3], [4]]), None, 0.5, 1
    )
    assert (advantages, returns.tolist()) == (None, [2.25, 2.5, 3])


def test_monte_carlo_returns_keep_fractions():
    data = episode([0, 1], terminated=True)
    returns, advantages = compute_episodic_return(*data, gamma=0.7, gae_lambda=1)
    assert returns.tolist() == advantages.tolist() == [0.7, 1]


def test_vector_rewards():
    data = episode([[1, 10], [2, 20]])
    returns, _ = compute_episodic_return(*data, gamma=0.5, gae_lambda=1)
    assert returns.tolist() == [[2, 20], [2, 20]]
    batch = compute_nstep_return(*data, lambda _, last: torch.tensor([[4.0, 8]] * 2), 0.5, 2)
    assert batch.returns.tolist() == [[3, 22], [4, 24]]


def test_bad_input_is_refused():
    batch, buffer, slots = data = episode([1, 1, 1])
    for call in (
        lambda: compute_episodic_return(*data),
        lambda: compute_episodic_return(*data, [1, 2]),
        lambda: compute_episodic_return(*data, [1, 2, 3], gamma=1.5),
        lambda: compute_episodic_return(batch, buffer, slots[::-1], [1, 2, 3]),
        lambda: compute_nstep_return(*data, lambda *_: torch.zeros(1)),
        lambda: compute_nstep_return(*data, lambda *_: torch.zeros(3), n_step=0),
        lambda: gae(*[np.zeros(3)] * 4, np.zeros(2), 1, 1),
    ):
        with pytest.raises(ValueError):
            call()
    with pytest.raises(IndexError):
        compute_nstep_return(batch, buffer, [0, 1, 5], lambda *_: torch.zeros(3))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 2**32), st.floats(0, 1), st.floats(0, 1), st.integers(1, 6))
def test_returns_match_naive_loops(seed, gamma, gae_lambda, n_step):
    rng = np.random.default_rng(seed)
    buffer, model = VectorReplayBuffer(21, 3), Model([7] * 3)
    for ring in rng.integers(3, size=rng.integers(1, 50)).tolist():
        flags = rng.random(2) < 0.15
        item = {"rew": rng.normal(), "terminated": flags[0], "truncated": flags[1]}
        buffer.add(steps([0], **item), [ring])
        model.add([item], [ring])
    batch, slots = buffer.sample(0)
    value, value_next = rng.normal(size=(2, 21))

    def future(item):
        return 0 if item["terminated"] else value_next[item["slot"]]

    def advantage(ring, place):
        item = ring.items[place]
        rest = 0 if ring.later(place) == place else advantage(ring, place + 1)
        return item["rew"] + gamma * future(item) - value[item["slot"]] + gamma * gae_lambda * rest

    def lambda_return(ring, place):
        item = ring.items[place]
        rest = future(item) if ring.later(place) == place else lambda_return(ring, place + 1)
        return item["rew"] + gamma * ((1 - gae_lambda) * future(item) + gae_lambda * rest)

    def close(actual, naive):
        np.testing.assert_allclose(actual, [naive(*at) for at in model.places()], atol=1e-9)

    def target(ring, place):
        total, discount, last = ring.nstep(place, gamma, n_step)
        return total + discount * value_next[last]

    data = batch, buffer, slots, value_next[slots]
    returns, advantages = compute_episodic_return(*data, value[slots], gamma, gae_lambda)
    close(advantages, advantage)
    close(returns - value[slots], advantage)
    close(compute_episodic_return(*data, None, gamma, gae_lambda)[0], lambda_return)
    compute_nstep_return(batch, buffer, slots, lambda _, last: value_next[last], gamma, n_step)
    close(batch.returns.numpy(), target)
