"""The transformer's window, and how buffers keep it. `test_memory.py` holds it to acting."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from torch.nn import functional as F

import rlkit
from rlkit.data import Batch, ReplayBuffer, Sampler, VectorReplayBuffer
from rlkit.nn.transformer import Transformer
from rlkit.policy import A2C, DQN, PPO
from rlkit.spaces import leaves, tree_map
from rlkit.testing import RandomEnv, assert_close
from test.multiagent.envs import Copies
from test.policy.support import VECTOR, collector_for, filled, make, tensors, train

SMALL = {"memory": "transformer", "memory_size": 8, "memory_window": 5}
LONG = partial(RandomEnv, VECTOR, Discrete(3), length=11, termination_probability=0.05)


def step_by_step(memory, x):
    state, outputs = torch.zeros(1, memory.state_size), []
    for row in x:
        output, state = memory(row[None], state)
        outputs.append(output[0])
    return torch.stack(outputs)


def test_it_equals_a_plain_transformer_with_a_banded_mask():
    torch.manual_seed(0)
    memory, inputs = Transformer(3, 8, window=4, layers=2), torch.randn(9, 3)
    norm = partial(F.rms_norm, normalized_shape=(8,), eps=1e-6)
    distance = torch.arange(9)[:, None] - torch.arange(9)
    x = memory.input(inputs)
    for block in memory.blocks:
        maps = block.query, block.key, block.value
        q, k, v = (each(norm(x)).reshape(9, 4, 2).transpose(0, 1) for each in maps)
        bias = 8 * block.distance_bias[:, distance.clamp(0, 3)]
        mean = torch.stack([norm(x)[max(step - 3, 0) : step + 1].mean(0) for step in range(9)])
        bias = bias - block.novelty[:, None] * (mean @ norm(x).T) / 8
        bias = bias.masked_fill((distance < 0) | (distance > 3), -torch.inf)
        mixed = F.scaled_dot_product_attention(q, k, v, bias)
        x = x + block.output(mixed.transpose(0, 1).flatten(1))
        x = x + torch.arange(1, 10).clamp(max=4)[:, None] / 4 * block.fullness
        x = x + block.narrow(block.widen(norm(x)).relu())
    assert_close(step_by_step(memory, inputs), norm(x), atol=1e-5)


@pytest.mark.parametrize("layers", [1, 2])
def test_an_output_depends_on_just_the_steps_within_reach(layers):
    memory, x = Transformer(3, 8, 4, layers), torch.randn(10, 3, requires_grad=True)
    step_by_step(memory, x)[8, 0].backward()
    assert x.grad.any(1).nonzero().flatten().tolist() == list(range(8 - 3 * layers, 9))


def test_nothing_crosses_the_end_of_an_episode():
    memory, x = Transformer(3, 8, 4, 2), torch.randn(6, 3)
    restart = torch.tensor([[False]] * 2 + [[True]] + [[False]] * 3)
    outputs = memory.unroll(x, torch.ones(1, *memory.queue_shape), restart)
    assert_close(outputs[2:], step_by_step(memory, x[2:]), atol=1e-5)


def stored_bytes(buffer):
    columns = list(leaves(buffer._store.table.columns))
    held = [x for column in columns if column.dtype == object for x in column if x is not None]
    return sum(np.asarray(each).nbytes for each in (*columns, *held))


def test_buffers_do_not_hold_a_window_for_each_step():
    def second_rollout(cls, **settings):
        collector = collector_for(make(cls, **settings), LONG, VectorReplayBuffer(128, 2))
        collector.collect(n_step=6)
        collector.reset_buffer()
        collector.collect(n_step=128)
        return stored_bytes(collector.buffer)

    assert second_rollout(DQN, memory="transformer") == second_rollout(DQN)
    entry = (
        4 * 4
    )  # three inputs and a flag: one for each step, with a pointer, and 63 more for each env
    extra = second_rollout(PPO, memory="transformer") - second_rollout(PPO)
    assert extra == 128 * (entry + 8) + 2 * 63 * entry


@pytest.mark.parametrize("steps", [1, 3, 7, 8])
def test_rollouts_of_any_length_count_each_step_once_with_the_memory_that_it_had(steps):
    policy = make(A2C, batch_size=None, sequence_length=4, **SMALL)
    policy.stores_log_prob = True
    with torch.no_grad():
        policy.actor.head.leaves[0].output.weight.mul_(300)
    collector = collector_for(policy, LONG, num_envs=3)
    for _ in range(4):
        collector.collect(n_step=3 * steps)
        batch = policy.learner.preview(collector.buffer)
        batch.row = np.arange(3 * steps)
        view = tree_map(torch.as_tensor, policy.learner.whole(batch, "log_prob", "row"))
        assert_close(policy.actor(view).log_prob(view["act"]), view["log_prob"], atol=1e-4)
        counts = np.bincount(view["row"], view["weight"])
        assert_close(counts, np.full(3 * steps, len(view["row"]) / (3 * steps)))
        collector.reset_buffer()


def test_an_overwritten_start_of_a_rollout_is_reported():
    policy = make(PPO, **SMALL)
    with pytest.warns(UserWarning, match="has been overwritten"):
        policy.update(filled(policy, 18, env=LONG))


def test_single_slots_are_read_with_their_whole_window():
    policy = make(DQN, **SMALL)
    buffer, state, values = filled(policy, 12, env=LONG, num_envs=1), None, []
    for slot in range(12):
        _, state, details = policy.act(buffer.obs[slot], state, details=True)
        values.append(details.value)
        state = None if buffer.done[slot] else state
    batch = Sampler(buffer, policy.batch_spec(), policy.learner.inputs).read(np.arange(12))
    assert_close(policy.actor(tensors(batch)).scores.amax((1, 2)), values, atol=1e-5)


class Exact(PPO):
    """Refuses to learn from other probabilities than those that it acted with."""

    stores_log_prob = True

    def estimate_advantages(self, batch, value, value_next):
        assert_close(self.learner.assess(batch)[2], batch.log_prob, atol=1e-6)
        super().estimate_advantages(batch, value, value_next)


@pytest.mark.parametrize(("env", "workers"), [(LONG, 1), (Copies, 0), (Copies, 1)])
def test_workers_and_agents_hand_over_the_windows_of_open_episodes(env, workers):
    settings = {"rollout_steps": 3, "batch_size": 6, "epochs": 1, "num_envs": 2, "lr": 0.01}
    settings |= {"capture": False, "progress": False, "eval_every": None, "num_workers": workers}
    settings |= {"normalize_obs": False, "seed": 0}
    if env is Copies:  # an agent's last move may be completed, and learnt from, a rollout later
        settings["lr"] = 0.0
    with rlkit.train(Exact, env, 30, **SMALL, **settings) as trainer:
        assert trainer.iteration >= 3


@pytest.mark.parametrize("frames", [1, 2])
def test_a_users_algorithm_may_give_its_networks_any_rows_of_a_rollout(frames):
    class Shuffling(PPO):
        def value_of(self, view):
            return {"value": self.critic(self.actor.trunk(view))[:, 0]}

        def learn(self, batch):
            rows, step = self.rng.permutation(len(batch.rew)), self.captured(self.value_of)
            value, value_next, _ = self.learner.assess(batch)
            goes_on = ~batch.terminated
            assert_close(step(batch[rows])["value"], value[rows], atol=1e-5)
            assert_close(step(batch.next)["value"][goes_on], value_next[goes_on], atol=1e-5)
            return super().learn(batch)

    own, built_in = (make(cls, frame_stack=frames, **SMALL) for cls in (Shuffling, PPO))
    for policy in own, built_in:
        policy.batch_size = 16  # one step on all rows, so that their order plays no part
        train(policy, collector=collector_for(policy, LONG))
    assert_close(own.critic.state_dict(), built_in.critic.state_dict(), atol=1e-5)


def test_a_rollout_may_be_added_by_hand():
    policy, buffer, env = make(Exact, **SMALL), ReplayBuffer(3), LONG(termination_probability=0)
    obs, state = env.reset(seed=0)[0][None], policy.actor.trunk.initial_state(1)
    for _ in range(3):
        for _ in range(3):
            chosen = policy(Batch(obs=obs), state)
            following, rew, *_ = env.step(chosen.act[0])
            row = Batch(obs=obs, act=chosen.act, state=state, policy=chosen.policy)[0]
            row.update(rew=rew, terminated=False, truncated=False, obs_next=following)
            buffer.add(row)
            obs, state = following[None], chosen.state
        policy.update(buffer)
        buffer.reset()
    assert policy.gradient_steps == 3


def test_a_size_that_the_heads_cannot_share_is_refused():
    with pytest.raises(ValueError, match="multiple of 4"):
        make(PPO, memory="transformer", memory_size=6)
