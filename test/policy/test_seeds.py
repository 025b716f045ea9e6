"""One seed fixes what the user's code draws from the global generators."""

import random

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import rlkit
from rlkit.data import Batch
from rlkit.policy import DQN, BasePolicy
from test.policy.support import VECTOR, make, train, weights

SMALL = {"hidden": (8,), "batch_size": 8, "learning_starts": 8, "buffer_size": 200, "updates": 1}
RUN = {"seed": 3, "progress": False, "num_envs": 2, "iteration_steps": 16, "capture": False}


def draw():
    return (random.gauss(0, 1) + np.random.normal() + float(torch.randn(()))) / 100


def global_states():
    return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()


def disturb():
    draw()
    return global_states()


class Restless(DQN):
    """Draws in each method that rlkit calls."""

    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.extra = nn.Parameter(torch.tensor(draw()))

    def build(self):
        super().build()
        self.nudge()

    @torch.no_grad()
    def nudge(self):
        self.actor.head.output.bias[0] += draw()

    def explore(self, distribution):
        return distribution.sample(float(draw() > 0))

    def exploration_noise(self, act, batch):
        return act if draw() > 0 else np.zeros_like(act)

    def process_fn(self, batch, buffer, indices):
        batch.rew = batch.rew + draw()
        return batch

    def learn(self, batch):
        if self.gradient_steps % 3 == 1:
            self.actor.body[0].reset_parameters()
        return super().learn(batch)

    def post_process_fn(self, batch, buffer, indices):
        self.nudge()


class Nudges(rlkit.Callback):
    def on_episode_end(self, trainer, episode):
        trainer.policy.nudge()

    def on_result(self, trainer, result):
        trainer.policy.nudge()

    def on_checkpoint(self, trainer, path):
        draw()


def noisy_reward(**given):
    return {"rew": given["rew"] + draw()} if "rew" in given else {"obs": given["obs"] + draw()}


CODE = {"callbacks": [Nudges()], "preprocess_fn": noisy_reward}


def restless_run(steps, **keywords):
    settings = {**SMALL, **RUN, **CODE, "train_every": 4, "schedule_steps": 96, **keywords}
    return rlkit.train(Restless, "CartPole-v1", steps, **settings)


def test_a_run_repeats_resumes_exactly_and_spares_the_callers_generators(tmp_path):
    before = disturb()
    unbroken = restless_run(96)
    restless_run(48, run_dir=tmp_path / "run")
    assert global_states() == before
    before = disturb()
    resumed = rlkit.load(tmp_path / "run", algorithm=Restless, **CODE)
    resumed.run(steps=96)
    assert global_states() == before
    assert unbroken.policy.gradient_steps > 6
    assert torch.equal(weights(resumed.policy), weights(unbroken.policy))


def test_each_iteration_and_each_seed_draws_other_numbers():
    drawn = []

    class Draws(rlkit.Callback):
        def on_result(self, trainer, result):
            drawn.extend([random.random(), np.random.random(), float(torch.rand(()))])

    for seed in (0, 1):
        rlkit.train("dqn", "CartPole-v1", 48, **SMALL, **RUN | {"seed": seed}, callbacks=Draws())
    assert len(set(drawn)) == len(drawn) == 18


def test_a_loop_of_the_users_own_is_seeded_too():
    def trained():
        before = disturb()
        policy = make(Restless)
        train(policy)
        assert global_states() == before
        return weights(policy)

    assert torch.equal(trained(), trained())


class Planner(BasePolicy):
    on_policy = True

    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.norm = nn.BatchNorm1d(3)
        self.noises = []

    def plan(self, batch):
        return {"act": self.norm(batch.obs)[:, :1] / 10 + torch.randn(len(batch.obs), 1) / 4}

    def forward(self, batch, state=None):
        act = self.captured(self.plan)({"obs": batch.obs})["act"]
        return Batch(act=act + draw() + self.rng.normal() / 10)

    def learn(self, batch):
        self.noises.append(float(self.captured(self.plan)({"obs": np.zeros((2, 3))})["act"][0, 0]))
        return {}


@pytest.mark.parametrize("deterministic", [True, False])
def test_evaluating_a_captured_plan_repeats_and_changes_nothing(deterministic):
    def env():
        return rlkit.testing.RandomEnv(VECTOR, Box(-1, 1, (1,)), length=30)

    class Actions:
        def __init__(self):
            self.seen = []

        def on_trajectory(self, episode, batch):
            self.seen.append(batch.act.ravel().tolist())

    hooks = Actions()
    trainer = rlkit.train(Planner, env, 16, **RUN | {"capture": True}, eval_hooks=hooks)
    saved = rlkit.checkpoint.save(trainer.policy)
    for _ in range(2):
        trainer.evaluate(episodes=1, deterministic=deterministic)
        trainer.policy.act(np.zeros(3), deterministic=deterministic)
    first, second = hooks.seen
    assert first == second and len(set(first)) > 1
    assert rlkit.checkpoint.save(trainer.policy) == saved


def test_a_captured_step_in_learn_draws_new_noise_in_each_update():
    policy = Planner(observation_space=VECTOR, action_space=Box(-1, 1, (1,)), seed=0, capture=False)
    train(policy)
    assert len(set(policy.noises)) == 3


def test_the_seed_fixes_the_networks_of_a_constructor():
    class Own(BasePolicy):
        def __init__(self, seed):
            self_made = nn.Linear(2, 2)
            super().__init__(Discrete(2), seed=seed)
            self.net = self_made

    first, again, other = (weights(Own(seed)) for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
