"""The batch that `learn` gets has a row for each step, or refuses to be taken for rows."""

import gymnasium
import numpy as np
import pytest

from rlkit.data import Batch, Collector
from rlkit.env import make_envs
from rlkit.policy import DQN, PPO


class Clock(gymnasium.Env):
    """Observes the time. Episodes take turns to terminate at 5 and to be truncated at 7."""

    observation_space = gymnasium.spaces.Box(0, 7, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    terminates = False

    def reset(self, *, seed=None, options=None):
        self.time, self.terminates = 0, not self.terminates
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        ends = self.terminates and self.time == 5, self.time == 7
        return np.array([self.time], np.float32), 1.0, *ends, {}


def batch_for_learn(base, steps, **settings):
    class Watching(base):
        def learn(self, batch):
            seen.append(batch)

    seen, envs = [], make_envs(Clock, 4, seed=0)
    spaces = envs.single_action_space, envs.single_observation_space
    policy = Watching(*spaces, seed=0, hidden=(4,), capture=False, **settings)
    collector = Collector(policy, envs, policy.make_buffer(4))
    collector.collect(steps)
    policy.update(collector.buffer)
    return policy, seen[0]


def test_the_parts_of_a_rollout_hold_every_row_with_its_own_next():
    _, batch = batch_for_learn(PPO, 512, rollout_steps=128, previous_action=True)
    parts = list(batch.split(64))
    assert len(batch) == 512 and [len(part) for part in parts] == [64] * 8
    for part in parts:
        assert (part.next.obs == part.obs + 1).all()
        assert (part.next.prev_act == part.act).all()


@pytest.mark.parametrize("settings", [{"memory": "gru"}, {"frame_stack": 3}])
def test_next_carries_the_state_that_each_row_leads_to(settings):
    policy, batch = batch_for_learn(PPO, 64, rollout_steps=16, normalize_obs=False, **settings)
    after = policy.captured(policy.assess, training=False)(
        {"obs": batch.obs, "act": batch.act, "state": dict(batch.state.items())}
    )["state"]
    assert len(batch) == 64 and after.keys() == batch.next.state.keys()
    for name, expected in after.items():
        np.testing.assert_allclose(batch.next.state[name], expected, atol=1e-6)


@pytest.mark.parametrize("use", [len, list, lambda b: b[:8], lambda b: b.split(8)])
def test_a_short_key_that_was_added_to_a_rollout_is_named(use):
    _, batch = batch_for_learn(PPO, 64, rollout_steps=16)
    batch.per_env = np.zeros(4)
    with pytest.raises(ValueError, match=r"'per_env' has 4 rows and '.*' has 64"):
        use(batch)
    assert len(Batch(batch)) == 4


def test_a_sample_of_sequences_is_not_split_as_if_it_were_rows():
    _, batch = batch_for_learn(DQN, 64, memory="gru", batch_size=32, sequence_length=4)
    with pytest.raises(ValueError, match="cannot be counted, indexed or split"):
        batch.split(8)
