"""Short runs from the presets. `benchmarks/learning.py` has the full ones."""

import numpy as np
import pytest
import torch
from torch import nn

import rlkit
from rlkit.data import Batch, Collector, VectorReplayBuffer
from rlkit.env import make_envs
from rlkit.policy import PPO, BasePolicy

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")

QUIET = {"seed": 0, "progress": False, "eval_every": None}


@pytest.mark.parametrize(
    ("algorithm", "env", "steps", "threshold"),
    [
        ("ppo", "CartPole-v1", 50_000, 450),
        ("ppo", "envpool:CartPole-v1", 50_000, 450),
        ("dqn", "CartPole-v1", 40_000, 150),
        ("sac", "Pendulum-v1", 10_000, -400),
    ],
)
def test_preset_learns(algorithm, env, steps, threshold):
    """Random play scores about 22 on CartPole and -1,200 on Pendulum."""
    with rlkit.train(algorithm, env, steps=steps, **QUIET) as trainer:
        assert trainer.evaluate(episodes=10).returns.mean() > threshold


def test_ppo_learns_from_parts():
    envs = make_envs("CartPole-v1", num_envs=8, seed=0)
    policy = PPO(
        observation_space=envs.single_observation_space,
        action_space=envs.single_action_space,
        seed=0,
    )
    collector = Collector(policy, envs, VectorReplayBuffer(1024, 8))
    for _ in range(25):
        collector.collect(n_step=1024)
        policy.update(collector.buffer)
        collector.reset_buffer()
    assert collector.collect(n_episode=8, equal_share=True).returns.mean() > 150


SMALL_REPLAY = {"learning_starts": 100, "iteration_steps": 120, "buffer_size": 1000}


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("ppo", "envpool:Pong-v5", {"num_envs": 2, "rollout_steps": 16, "epochs": 1}),
        ("dqn", "envpool:Pong-v5", SMALL_REPLAY),
        ("ppo", "envpool:HalfCheetah-v4", {"num_envs": 2}),
        ("sac", "envpool:HalfCheetah-v4", SMALL_REPLAY),
    ],
)
def test_preset_runs_on_atari_and_mujoco(algorithm, env, settings):
    with rlkit.train(
        algorithm, env, steps=0, schedule_steps=10_000, **settings, **QUIET
    ) as trainer:
        before = nn.utils.parameters_to_vector(trainer.policy.actor.parameters()).clone()
        losses = trainer.step()["losses"]
        after = nn.utils.parameters_to_vector(trainer.policy.actor.parameters())
    assert losses and np.isfinite(list(losses.values())).all()
    assert after.isfinite().all() and not torch.equal(before, after)


class Reinforce(BasePolicy):
    on_policy = True

    def __init__(self, observation_space, action_space):
        super().__init__(action_space, observation_space)
        self.net = nn.Linear(4, 2)
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.01)

    def distribution(self, batch):
        return torch.distributions.Categorical(logits=self.net(torch.as_tensor(batch.obs)))

    def forward(self, batch, state=None):
        return Batch(act=self.distribution(batch).sample())

    def learn(self, batch):
        loss = -self.distribution(batch).log_prob(torch.as_tensor(batch.act)).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}


def test_seed_fixes_a_policy_that_draws_from_the_global_generator():
    state = torch.get_rng_state()
    first, second = (rlkit.train(Reinforce, "CartPole-v1", steps=300, **QUIET) for _ in range(2))
    assert torch.equal(first.policy.net.weight, second.policy.net.weight)
    assert torch.equal(torch.get_rng_state(), state)
