"""Every hyperparameter has an effect, or is refused."""

import functools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import rlkit
from rlkit.policy import DQN, PPO, SAC
from rlkit.testing import RandomEnv, RecallEnv
from test.policy.support import CORE, TORQUE, make, weights

CHANGES = {
    "hidden": (5,),
    "activation": "elu",
    "encoder": nn.Sequential(nn.Tanh()),
    "network": lambda size: nn.Linear(size, 8),
    "normalize_obs": True,
    "frame_stack": 2,
    "previous_action": True,
    "previous_reward": True,
    "memory": "gru",
    "memory_size": 4,
    "sequence_length": 2,
    "lr": 0.02,
    "gamma": 0.5,
    "batch_size": 6,
    "max_grad_norm": 1e-3,
    "rollout_steps": 4,
    "gae_lambda": 0.5,
    "buffer_size": 8,
    "learning_starts": 16,
    "train_every": 4,
    "updates": 2,
    "n_step": 3,
    "prioritized": True,
    "priority_alpha": 1.0,
    "priority_beta": 1.0,
    "burn_in": 0,
    "epochs": 3,
    "clip": 0.001,
    "dual_clip": 1.0,
    "value_clip": 0.001,
    "target_kl": 1e-9,
    "value_weight": 5.0,
    "entropy_weight": 1.0,
    "normalize_advantage": False,
    "recompute_advantage": True,
    "normalize_returns": True,
    "log_std": -1.0,
    "epsilon": 1.0,
    "target_every": 1,
    "double": False,
    "dueling": True,
    "noisy": True,
    "noisy_std": 2.0,
    "architecture": "simba",
    "num_critics": 3,
    "critic_hidden": (4,),
    "critic_dropout": 0.5,
    "critic_layer_norm": True,
    "critic_subset": 1,
    "actor_every": 2,
    "actor_value": "mean",
    "curiosity": "rnd",
    "curiosity_weight": 50.0,
    "curiosity_lr": 0.5,
    "curiosity_hidden": (4,),
    "tau": 0.5,
    "temperature": 0.1,
    "tune_temperature": False,
    "target_entropy": 5.0,
}
# The first two change how a run is computed and stored; the others need a multi-agent env.
TESTED_ELSEWHERE = {"cnn", "threads", "single_frames", "central_critic", "state_space"}
SWITCHES = {"memory": "lstm", "prioritized": True, "hidden": (8,), "tune_temperature": True}
SWITCHES |= {"noisy": True, "curiosity": "icm"}
BASE = {"lr": 0.05, "batch_size": 8, "rollout_steps": 8, "epochs": 2, "epsilon": 0.1}
BASE |= {"learning_starts": 8, "train_every": 8, "buffer_size": 100}


@functools.cache
def learnt(cls, *changes):
    settings = {name: value for name, value in BASE.items() if name in cls.hyperparameters}
    settings |= {} if cls.on_policy else {"iteration_steps": 8}
    settings |= {"hidden": (8,)} if "network" not in dict(changes) else {}

    def env():
        return RandomEnv(Box(-1, 1, (3,)), Discrete(3) if cls is DQN else TORQUE)

    keywords = {"seed": 0, "num_envs": 2, "capture": False, "eval_every": None, "progress": False}
    with rlkit.train(cls, env, 48, **keywords, **{**settings, **dict(changes)}) as trainer:
        return weights(trainer.policy)


@pytest.mark.parametrize(
    ("cls", "name"),
    [(cls, name) for cls in CORE for name in cls.hyperparameters if name not in TESTED_ELSEWHERE],
)
def test_a_hyperparameter_changes_what_is_learnt(cls, name):
    needs = cls.hyperparameters[name].needs
    base = [(needs, SWITCHES[needs])] if needs else []
    base += [("sequence_length", 2)] if name == "burn_in" else []
    assert not learnt(cls, *base, (name, CHANGES[name])).equal(learnt(cls, *base))


def test_threads_apply_while_an_eager_step_runs():
    seen = []
    policy = make(PPO, threads=3)
    policy.actor.body.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    policy.act(np.zeros(3))
    assert seen == [3]


@pytest.mark.parametrize(
    ("cls", "settings", "message"),
    [
        (PPO, {"network": nn.Identity(), "hidden": (4,)}, "hidden has no effect beside network"),
        (DQN, {"network": nn.Identity(), "activation": "elu"}, "activation has no effect beside"),
        (DQN, {"hidden": (), "activation": "elu"}, "activation has no effect without hidden"),
        (PPO, {"log_std": -1}, "log_std has no effect without a Box action"),
        (DQN, {"burn_in": 1}, "burn_in has no effect without memory"),
        (DQN, {"priority_beta": 1}, "without prioritized"),
        (SAC, {"tune_temperature": False, "target_entropy": 1}, "without tune_temperature"),
        (SAC, {"action_bound_method": "tanh"}, "bounds its actions itself"),
        (PPO, {"gamma": 1.5}, "gamma must be between 0 and 1"),
        (PPO, {"lr": float("nan")}, "lr must be finite"),
        (PPO, {"memory": "rnn"}, "one of 'lstm', 'gru'"),
        (PPO, {"device": "abacus"}, "cannot use the device"),
    ],
)
def test_a_value_that_cannot_work_is_refused(cls, settings, message):
    with pytest.raises(ValueError, match=message):
        make(cls, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"hidden": 64}, "tuple"),
        ({"epochs": True}, "whole"),
    ],
)
def test_a_wrong_name_or_type_is_refused(settings, message):
    with pytest.raises(TypeError, match=message):
        make(PPO, **settings)


def test_assignments_are_checked_too():
    policy = make(DQN)
    with pytest.raises(ValueError, match="epsilon must be"):
        policy.epsilon = 2
    with pytest.raises(ValueError, match="without memory"):
        policy.burn_in = 9
    with pytest.raises(AttributeError, match="fixed"):
        policy.hidden = (4,)
    assert policy.settings() == make(DQN).settings()


def test_a_preset_leaves_out_what_cannot_take_effect():
    # That preset has a `log_std`, and the other has `hidden` and `activation`.
    rlkit.train("ppo", "CartPole-v1", 0, preset="mujoco").close()
    with rlkit.train("ppo", RecallEnv, 0, preset="atari", network=nn.Identity()) as trainer:
        assert isinstance(trainer.policy.actor.body, nn.Identity)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("hidden", "32,16", (32, 16)),
        ("epochs", "1e1", 10),
        ("memory", "None", None),
        ("normalize_obs", "true", True),
    ],
)
def test_values_parse_from_the_command_line(name, text, value):
    assert PPO.hyperparameters[name].parse(text) == value
