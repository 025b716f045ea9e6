"""Learning sees what acting saw: states, frames, and the previous action and reward."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from rlkit.data import ReplayBuffer, VectorReplayBuffer
from rlkit.policy import DQN, PPO
from rlkit.testing import RandomEnv, assert_close
from test.policy.memories import Leaky
from test.policy.support import VECTOR, collector_for, filled, make, sampled, tensors, train

MIXED = Dict(vector=VECTOR, task=Discrete(3, start=1), image=Box(0, 255, (5, 6, 2), np.uint8))
PREVIOUS = {"previous_action": True, "previous_reward": True}
DEEP = {"memory": "transformer", "memory_size": 8, "memory_window": 3, "memory_layers": 2}
INPUTS = [
    {"memory": "lstm", "sequence_length": 3},
    {"memory": "gru", "sequence_length": 4, "frame_stack": 2, **PREVIOUS},
    {"memory": "transformer", "memory_size": 8, "memory_window": 4, "sequence_length": 3},
    {**DEEP, "sequence_length": 4, "frame_stack": 2, **PREVIOUS},
    {"memory": Leaky, "sequence_length": 3},
    {"frame_stack": 3},
    PREVIOUS,
]


def replay(policy, buffer):
    """By slot, one `act` after another: its details there, and those one step on."""
    now, following, state, previous = {}, {}, None, {}
    for slot in buffer.sample_indices(0):
        at = np.array(slot)
        obs, obs_next = buffer.gather(at, "obs"), buffer.gather_next_obs(at[None])
        stacked = buffer.stack_num > 1
        obs = {key: value[-1] if stacked else value for key, value in obs.items()}
        obs_next = {key: value[0, -1] if stacked else value[0] for key, value in obs_next.items()}
        _, state, now[slot] = policy.act(obs, state, details=True, **previous)
        previous = {"prev_act": buffer.act[slot], "prev_rew": buffer.rew[slot]}
        following[slot] = policy.act(obs_next, state, details=True, **previous)[2]
        if buffer.ends(at[None])[0]:
            state, previous = None, {}
    return now, following


@pytest.mark.parametrize("inputs", INPUTS)
def test_the_first_ppo_ratio_is_one_in_rollouts_that_start_mid_episode(inputs):
    ratios = []

    class Watched(PPO):
        def actor_loss(self, ratio, advantage):
            ratios.append(ratio.detach())
            return super().actor_loss(ratio, advantage)

    policy = make(Watched, MIXED, lr=0, normalize_obs=True, **inputs)
    policy.stores_log_prob = True  # so that the ratio is against the very output of collection
    with torch.no_grad():
        policy.actor.head.leaves[0].output.weight.mul_(300)
    train(policy, rounds=4)
    assert_close(torch.cat(ratios), torch.ones(sum(map(len, ratios))), atol=1e-4)


@pytest.mark.parametrize("inputs", INPUTS)
def test_ppo_advantages_use_the_values_of_step_by_step_acting(inputs):
    policy = make(PPO, MIXED, gamma=0.5, gae_lambda=0, rollout_steps=20, **inputs)
    buffer = filled(policy, 40)
    batch, slots = sampled(policy, buffer)
    now, following = replay(policy, buffer)
    expected = [
        buffer.rew[s] + 0.5 * following[s].value * ~buffer.terminated[s] - now[s].value
        for s in slots
    ]
    assert_close(policy.process_fn(batch, buffer, slots).advantage, expected, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        *({**inputs, "n_step": 2} for inputs in INPUTS),
        {"memory": "lstm", "sequence_length": 1, "burn_in": 0},
        {"memory": "lstm", "sequence_length": 5, "burn_in": 0, "n_step": 3},
        {"memory": "gru", "sequence_length": 2, "burn_in": 1, "n_step": 8},
        {"memory": "gru", "sequence_length": 8, "burn_in": 7},
        {**DEEP, "sequence_length": 1},
        {"memory": "transformer", "memory_size": 8, "sequence_length": 2, "n_step": 8},
    ],
)
def test_replayed_values_and_targets_equal_step_by_step_acting(settings):
    policy = make(DQN, MIXED, gamma=0.5, batch_size=120, **settings)
    buffer = filled(policy, 40)
    now, following = replay(policy, buffer)

    def target(slot):
        total = 0
        for step in range(policy.n_step):
            last = slot + step
            total += 0.5**step * buffer.rew[last]
            if buffer.ends(np.array([last]))[0]:
                break
        return total + 0.5 ** (step + 1) * following[last].value * ~buffer.terminated[last]

    batch, slots = sampled(policy, buffer)
    view, real = tensors(batch), slots >= 0
    values = policy.actor(view).scores.amax((1, 2))
    assert_close(values[real], [now[slot].value for slot in slots[real]], atol=1e-5)
    assert_close(policy.td_target(view)[real], list(map(target, slots[real])), atol=1e-5)
    if policy.memory:
        assert ((batch.weight > 0) == real).all()


@pytest.mark.parametrize(
    ("length", "burn_in", "n_step"), [(1, 0, 1), (2, 0, 1), (5, 1, 3), (4, 9, 8), (16, 4, 1)]
)
def test_replayed_sequences_count_every_step_equally(length, burn_in, n_step):
    class EachOnce(ReplayBuffer):
        def sample_indices(self, batch_size):
            return super().sample_indices(0)

    buffer = EachOnce(50)  # it wraps round, and the last episode stays open
    obs = np.zeros(3, np.float32)
    row = {"obs": obs, "obs_next": obs, "act": 0, "rew": 0.0, "truncated": False}
    for steps, ends in ((9, True), (1, True), (35, True), (2, True), (1, True), (6, False)):
        for step in range(steps):
            buffer.add({**row, "terminated": ends and step == steps - 1})
    settings = {"sequence_length": length, "burn_in": burn_in, "n_step": n_step}
    batch, slots = sampled(make(DQN, memory="gru", batch_size=16, **settings), buffer)
    assert_close(np.bincount(slots[slots >= 0], batch.weight[slots >= 0]), [length] * 50)


@pytest.mark.parametrize(("burn_in", "mended"), [(0, False), (6, True)])
def test_burn_in_refreshes_a_state_that_old_weights_made(burn_in, mended):
    settings = {"memory": "gru", "sequence_length": 2, "burn_in": burn_in, "batch_size": 64}
    buffer, policy = filled(make(DQN, MIXED, **settings), 40), make(DQN, MIXED, seed=1, **settings)
    now, _ = replay(policy, buffer)
    batch, slots = sampled(policy, buffer)
    values = policy.actor(tensors(batch)).scores.amax((1, 2)).detach()[slots >= 0]
    assert np.allclose(values, [now[s].value for s in slots[slots >= 0]], atol=1e-5) == mended


def test_gradients_flow_back_through_a_sequence_and_not_across_episodes():
    trunk = make(PPO, memory="lstm", memory_size=4).actor.trunk
    obs = torch.ones(4, 3, requires_grad=True)
    restart = torch.tensor([[True], [True], [False], [False]])
    trunk({"obs": obs, "state": {"memory": torch.zeros(4, 8)}, "restart": restart})[
        3
    ].sum().backward()
    assert obs.grad.any(1).tolist() == [False, True, True, True]


def test_ppo_learns_the_same_from_a_buffer_that_stacks_frames():
    plain, stacking = make(PPO, frame_stack=3), make(PPO, frame_stack=3)
    train(plain)
    train(stacking, 3, collector_for(stacking, buffer=VectorReplayBuffer(16, 2, stack_num=3)))
    assert_close(stacking.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_rollout_without_states_is_refused():
    with pytest.raises(ValueError, match="no column `state`"):
        make(PPO, memory="gru").update(filled(make(PPO)))


def test_on_policy_statistics_stay_frozen_until_after_the_update():
    space = Dict(x=Box(5, 6, (2,)), action_mask=Box(0, 1, (3,)), image=Box(0, 1, (5, 5, 1)))

    def env():
        return RandomEnv(Dict(x=space["x"], image=space["image"]), Discrete(3), mask="obs")

    policy = make(PPO, space, normalize_obs=True)
    ((path, normalizer),) = policy.normalizers
    buffer = filled(policy, env=env)
    assert path == ("x",)
    assert normalizer.count == 0
    policy.update(buffer)
    assert normalizer.count == 16
    assert_close(normalizer.mean, buffer.obs.x.mean(0))
