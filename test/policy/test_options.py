"""Every hyperparameter has an effect, or is refused."""

import functools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import rlkit
from rlkit.data import Mixture
from rlkit.errors import UnsupportedSpaceError
from rlkit.nn import PolicyHead
from rlkit.policy import DDPG, DQN, ES, NPG, PPO, SAC, TD3BC, TD7, algorithms, shared
from rlkit.spaces import ActionCodec
from rlkit.testing import BanditEnv, MazeEnv, RandomEnv, RecallEnv
from test.policy.support import AS_GIVEN, CORE, TORQUE, VECTOR, collector_for, filled, make, weights

NO_FLOATS = Dict(task=Discrete(3), image=Box(0, 1, (5, 5, 1)), action_mask=Box(0, 1, (3,)))
CHANGES = {
    "hidden": (5,),
    "activation": "elu",
    "encoder": nn.Sequential(nn.Tanh()),
    "network": lambda size: nn.Linear(size, 8),
    "normalize_obs": False,
    "scale_rewards": False,
    "layer_norm": False,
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
    "n_step": 2,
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
    "center_returns": True,
    "clip_apart": True,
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
    "temperature": 0.3,
    "tune_temperature": False,
    "target_entropy": 5.0,
    "coordinate_entropy": 5.0,
    "action_noise": 0.5,
    "target_noise": 0.05,
    "target_noise_clip": 0.01,
    "ou_noise": True,
    "ou_theta": 0.9,
    "num_atoms": 7,
    "v_min": -5.0,
    "v_max": 5.0,
    "num_quantiles": 5,
    "dropped_quantiles": 1,
    "acting_quantiles": 1,
    "num_cosines": 4,
    "embedding_size": 4,
    "cloning_weight": 5.0,
    "kappa": 0.01,
    "fraction_lr": 0.1,
    "prior_count": 5.0,
    "prior_std": 5.0,
    "norm_momentum": 0.5,
    "norm_warmup": 0,
    "bootstrap": False,
    "rho_clip": 0.5,
    "trace_clip": 0.5,
    "damping": 5.0,
    "cg_steps": 1,
    "line_search": 1,
    "shrink": 0.3,
    "population_size": 6,
    "noise_std": 2.0,
    "weight_decay": 5.0,
    "optimizer": "muon",
    "critic_lr": 0.007,
    "top_fraction": 1.0,
    "q_weight": 0.1,
    "penalty_weight": 0.5,
    "penalty_samples": 2,
    "expectile": 0.5,
    "candidates": 3,
    "max_perturbation": 0.5,
    "pessimism": 0.0,
    "kl_weight": 5.0,
    "min_likelihood": 1.0,
    "logit_penalty": 5.0,
    "advantage_samples": 1,
    "advantage_scale": 9.0,
    "max_weight": 1.0,
    "discriminator_lr": 0.1,
    "discriminator_steps": 1,
    "imitation_weight": 0.5,
    "reward_weight": 1.0,
}
# The first two change how a run is computed and stored; the others need a multi-agent env.
TESTED_ELSEWHERE = {"cnn", "threads", "single_frames", "central_critic", "state_space"}
TESTED_ELSEWHERE |= {"mask_key", "min_cnn_side"}  # with masks, and with grids
TESTED_ELSEWHERE |= {"optimizer_options", "graph_rounds", "text_key"}  # the last two, with picking
TESTED_ELSEWHERE |= {"critic_only", "memory_window", "memory_layers"}  # in files of their own
TESTED_ELSEWHERE |= {"cost_limit", "cost_margin", "cost_kp", "cost_ki", "cost_kd"}  # likewise
TESTED_ELSEWHERE |= {"noise_correlation"}
SWITCHES = {"memory": "lstm", "prioritized": True, "hidden": (8,), "tune_temperature": True}
SWITCHES |= {"noisy": True, "curiosity": "icm", "normalize_returns": True, "max_grad_norm": 0.01}
BASE = {"lr": 0.05, "batch_size": 8, "rollout_steps": 8, "epochs": 2, "epsilon": 0.1}
BASE |= {"learning_starts": 8, "train_every": 8, "buffer_size": 100}
BASE |= dict.fromkeys(("normalize_returns", "center_returns", "clip_apart", "dueling"), False)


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


OTHERS = [
    cls
    for _, cls in sorted(algorithms().items())
    # DDPG and NPG only change defaults of TD3 and TRPO.
    if cls.__module__.startswith("rlkit.") and cls not in (*CORE, DDPG, NPG)
]
# A whole natural step must overshoot, or the line search has nothing to do.
PREPARED = {"lr": 0.05, "target_kl": 5.0, "population_size": 4}


def own_hyperparameters(cls):
    """All but those that the same code reads for every algorithm, and the core's tests cover."""
    common = {*shared.NETWORK, *shared.REPLAY, "rollout_steps", "mask_key", "optimizer_options"}
    if cls.evolves:  # it takes longer episodes, which test_units.py plays
        common |= {"scale_rewards"}
    if not cls.on_policy:
        common |= {"gamma", "batch_size", "epsilon", "double", "target_every", "noisy", "noisy_std"}
    return [name for name in cls.hyperparameters if name not in common]


@functools.cache
def updated(cls, *changes, discrete=False):
    settings = {name: value for name, value in PREPARED.items() if name in cls.hyperparameters}
    actions = TORQUE if "Box" in cls.supports.actions and not discrete else Discrete(3)
    observations = Discrete(4) if cls.supports.table_size else VECTOR
    policy = make(cls, observations, actions, **{**settings, **dict(changes)})
    envs = policy.population_size if cls.evolves else 2
    # Where rewards do not depend on actions, neither do the ranks of a population.
    collector = collector_for(
        policy, (lambda: BanditEnv(actions)) if cls.evolves else None, None, envs
    )
    data = collector.buffer
    if cls.on_policy and cls.needs_dataset:
        data = Mixture(data, filled(make(cls, VECTOR, actions, seed=1)), 0.5)
    for _ in range(3):
        collector.collect(**{"n_episode": envs} if cls.evolves else {"n_step": 16})
        policy.update(data)
        if cls.on_policy:
            collector.reset_buffer()
    return weights(policy)


@pytest.mark.filterwarnings("ignore:Most of C51's targets")
@pytest.mark.parametrize(
    ("cls", "name"),
    [(cls, name) for cls in OTHERS for name in own_hyperparameters(cls)],
)
def test_each_algorithm_reads_the_hyperparameters_that_it_declares(cls, name):
    declared = cls.hyperparameters[name]
    base = [("ou_noise", True)] if declared.needs == "ou_noise" else []
    value = not declared.default if declared.kind is bool else CHANGES[name]
    value = 1 if name == "actor_every" and declared.default == value else value
    # Only the ranking of actions reads it, and that seldom differs while the weights are small.
    base += [("lr", 0.5)] if name == "acting_quantiles" else []
    if name.startswith("target_noise") and "target_every" in cls.hyperparameters:
        base += [("target_every", 1), ("lr", 1e-4)]  # so that TD7 does not clip every value
    if name == "critic_lr":  # TRPO refuses `lr` beside it
        base += [("lr", cls.hyperparameters["lr"].default)]
    if name in AS_GIVEN:  # `make` turns it off
        value = True
        base += [("reward_weight", 1.0)] if "reward_weight" in cls.hyperparameters else []
        base += [("previous_reward", True)] if cls.__name__ == "BC" else []
    after = functools.partial(updated, cls, *base, discrete=declared.for_actions == "Discrete")
    assert not after((name, value)).equal(after())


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
        (SAC, {"action_scaling": False}, "always scales its actions"),
        (DDPG, {"target_noise_clip": 0.1}, "without target_noise"),
        (TD7, {"hidden": ()}, "almost linear in the action"),
        (NPG, {"shrink": 0.5}, "without line_search"),
        (PPO, {"observation_space": NO_FLOATS, "normalize_obs": True}, "no pixels, bits or mask"),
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


def test_normalize_obs_is_refused_only_where_it_is_asked_for_in_vain(tmp_path):
    with rlkit.train("simba", MazeEnv, 0, hidden=(4,), critic_hidden=(4,)) as trainer:
        trainer.policy.save(tmp_path / "policy")
    assert not rlkit.load_policy(tmp_path / "policy").normalize_obs
    assert not make(ES, NO_FLOATS).normalizers
    assert not make(TD3BC, Discrete(3), normalize_obs=False).normalizers
    central = {"normalize_obs": True, "central_critic": True}
    assert make(PPO, NO_FLOATS, **central, state_space=VECTOR).critic.encoder.normalizers()
    with pytest.raises(ValueError, match="normalize_obs has no effect"):
        make(PPO, NO_FLOATS, **central, state_space=Discrete(2))


def test_action_scaling_may_say_what_an_actor_does_anyway():
    scaled, unit = make(SAC, action_scaling=True), make(SAC, VECTOR, VECTOR, action_scaling=False)
    assert scaled.map_action(np.ones((1, 2))).tolist() == [[2, 2]]
    assert unit.map_action(np.ones((1, 3))).tolist() == [[1, 1, 1]]
    with pytest.raises(UnsupportedSpaceError, match="needs a Box with finite bounds"):
        make(DQN, action_scaling=True)


def test_a_squashed_head_has_no_log_std():
    with pytest.raises(ValueError, match="log_std has no effect with squash"):
        PolicyHead(1, ActionCodec(TORQUE), squash=True, log_std=-1)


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


@pytest.mark.parametrize("name", ["ppo", "es", "ars"])
def test_asking_to_normalise_no_floats_is_refused_even_where_that_is_the_default(name):
    with pytest.raises(ValueError, match="normalize_obs has no effect"):
        rlkit.train(name, "FrozenLake-v1", 0, normalize_obs=True)
    rlkit.load(rlkit.train(name, "FrozenLake-v1", 0).save())
