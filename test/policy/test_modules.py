"""A policy is a PyTorch module that users copy, load, change and subclass, captured or not."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import rlkit
from rlkit.capture import step as capture_step
from rlkit.data import Collector, Mixture
from rlkit.env import make_envs
from rlkit.policy import DQN, PPO, SAC, algorithms
from rlkit.testing import assert_close
from test.policy.support import CORE, VECTOR, filled, make, train, weights

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")

OBS = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)
WITH_GRADIENTS = [
    name
    for name, cls in algorithms().items()
    if hasattr(cls, "gradient_step") and cls.__module__.startswith("rlkit.")
    if not cls.evolves  # those refuse to learn twice from one generation; see test_evolution.py
]


def is_native(policy):
    report = policy.capture_report()
    return len(report) > 1 and all(line.startswith("native") for line in report.values())


def agree(captured, eager, buffer, updates):
    """Both learn from equal copies of `buffer`, and then act."""
    eager.refresh()
    start = weights(eager)
    for policy in (captured, eager):
        own = copy.deepcopy(buffer)
        for _ in range(updates):
            policy.update(own)
    assert (weights(captured) - weights(eager)).norm() < 0.01 * (weights(eager) - start).norm()
    assert_close(*(p.act(OBS, details=True)[2] for p in (captured, eager)), rtol=1e-3, atol=1e-3)
    assert is_native(captured)


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_captured_and_eager_agree_over_100_updates(name):
    captured, eager = (make(algorithms()[name], capture=capture) for capture in (True, False))
    buffer = filled(make(algorithms()[name]))
    if captured.on_policy and captured.needs_dataset:
        buffer = Mixture(buffer, filled(make(algorithms()[name], seed=1)), 0.5)
    agree(captured, eager, buffer, 100)


def replace_body(policy):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        policy.actor.body = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 8))
    return policy


def load_state(policy, **options):
    policy.load_state_dict(make(type(policy), seed=1).state_dict(), **options)
    return policy


CHANGES = {
    "load_state_dict": load_state,
    "assign": lambda policy: load_state(policy, assign=True),
    "deepcopy": copy.deepcopy,
    "pickle": lambda policy: pickle.loads(pickle.dumps(policy)),
    "to": lambda policy: policy.to("cpu", torch.float32).share_memory(),
    "replace": replace_body,
}


@pytest.mark.parametrize("cls", CORE)
def test_training_and_acting_follow_every_change_to_the_module(cls):
    captured, eager, buffer = make(cls, capture=True), make(cls), filled(make(cls))
    agree(captured, eager, buffer, 4)
    for change in CHANGES.values():
        old, captured, eager = captured, change(captured), change(eager)
        before = weights(old), weights(captured.actor.body)
        agree(captured, eager, buffer, 4)
        assert not weights(captured.actor.body).equal(before[1])
        assert old is captured or weights(old).equal(before[0])


@pytest.mark.parametrize("cls", CORE)
def test_a_replaced_part_saves_and_loads(cls, tmp_path):
    trained, fresh, restored = (replace_body(make(cls, seed=seed)) for seed in range(3))
    train(trained)
    fresh.load_state_dict(trained.state_dict())
    trained.save(tmp_path / "policy")
    rlkit.checkpoint.read(tmp_path / "policy").restore(restored)
    for policy in (fresh, restored):
        assert_close(policy.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_a_replaced_encoder_gets_the_statistics():
    policy = make(PPO, normalize_obs=True)
    train(policy, 1)
    policy.actor.trunk.encoder = make(PPO, normalize_obs=True).actor.trunk.encoder
    train(policy, 2)
    assert policy.actor.trunk.encoder.readers[0].transform.count == 32


def test_a_cast_spares_what_is_held_in_float64_or_is_refused():
    space = Box(0.1, 0.3, (1,), np.float64)
    policy = make(PPO, action_space=space, log_std=3).float()
    assert all(map(space.contains, policy.act(OBS.repeat(9, 0), deterministic=False)[0]))
    with pytest.raises(TypeError, match="float32"):
        policy.double()
    assert weights(policy).dtype == torch.float32


@pytest.mark.parametrize(
    ("cls", "values"),
    [
        (PPO, {"lr": 0.01, "clip": 0.01, "entropy_weight": 0.5, "max_grad_norm": 0.1}),
        (DQN, {"lr": 0.01, "epsilon": 0.9, "gamma": 0.1}),
        (SAC, {"lr": 0.01, "tau": 0.5, "temperature": 0.1}),
    ],
)
def test_an_assigned_hyperparameter_takes_effect_with_no_new_trace(cls, values, monkeypatch):
    captured, eager, buffer = make(cls, capture=True), make(cls), filled(make(cls))
    agree(captured, eager, buffer, 4)
    monkeypatch.setattr(capture_step, "Program", None)
    for policy in (captured, eager):
        for name, value in values.items():
            setattr(policy, name, value)
    agree(captured, eager, buffer, 4)


def layers(size):
    return nn.Sequential(nn.Linear(size, 8), nn.LayerNorm(8), nn.SiLU())


@pytest.mark.parametrize(
    ("cls", "name", "loss"),
    [
        (PPO, "actor_loss", lambda self, ratio, advantage: (ratio - 1) ** 2 - ratio * advantage),
        (DQN, "td_loss", lambda self, error: error.cosh().log()),
        (SAC, "critic_loss", lambda self, q, target: (q - target).abs()),
    ],
)
def test_own_losses_networks_and_encoders_stay_captured(cls, name, loss):
    own, encoder = type("Own", (cls,), {name: loss}), layers(3)
    captured, eager, plain = (
        make(kind, capture=capture, network=layers, encoder=copy.deepcopy(encoder))
        for kind, capture in ((own, True), (own, False), (cls, False))
    )
    buffer = filled(make(cls))
    agree(captured, eager, buffer, 5)
    for _ in range(5):
        plain.update(buffer)
    assert not weights(plain).equal(weights(eager))
    assert not weights(captured.encoder).equal(weights(encoder))


def test_one_leaf_takes_its_own_encoder(tmp_path):
    space = Dict(inner=Dict(vector=VECTOR), task=Discrete(4))
    policy = make(PPO, space, encoder={"inner.vector": layers(3)})
    assert policy.actor.trunk.size == 8 + 4
    train(policy)
    policy.save(tmp_path / "policy")
    with pytest.raises(rlkit.CheckpointError, match="encoder="):
        rlkit.load_policy(tmp_path / "policy")
    loaded = rlkit.load_policy(tmp_path / "policy", encoder={"inner.vector": layers(3)})
    assert weights(loaded).equal(weights(policy))
    with pytest.raises(ValueError, match=r"Did you mean 'inner\.vector'"):
        make(PPO, space, encoder={"vector": layers(3)})
    with pytest.raises(ValueError, match=r"obs\.task failed on rows of \(4,\)"):
        make(PPO, space, encoder={"task": layers(3)})


def test_twin_critics_from_one_module_start_apart():
    policy = make(SAC, action_space=Discrete(2), network=layers(3))
    bodies = [policy.actor.body, *(member.body for member in policy.critics.members)]
    assert len({weights(body).sum().item() for body in bodies}) == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("cls", "capture"), [(PPO, False), (SAC, False), (DQN, True)])
def test_torch_settings_neither_matter_nor_change(cls, capture, mode):
    def run():
        policy = make(cls, capture=capture, normalize_obs=True)
        train(policy)
        policy.act(OBS, deterministic=False)
        return weights(policy)

    def settings():
        state = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(), state

    expected, threads = run(), torch.get_num_threads()
    torch.set_num_threads(3)
    torch.set_default_dtype(torch.float64)
    try:
        with mode():
            before = settings()
            assert run().equal(expected)
            assert settings() == before
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(torch.float32)


def test_positional_arguments_survive_a_constructor_that_hands_them_on(tmp_path):
    class Relay(PPO):
        def __init__(self, label, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.label = label

    Relay("mine", Discrete(2), VECTOR).save(tmp_path / "policy")
    assert rlkit.load_policy(tmp_path / "policy", algorithm=Relay).observation_space == VECTOR


@pytest.mark.parametrize("num_envs", [1, 3, 4])
def test_long_collect_acts_as_single_steps_do(num_envs):
    def actions(calls, steps):
        envs = make_envs("CartPole-v1", num_envs=num_envs, seed=0)
        policy = DQN(envs.single_action_space, envs.single_observation_space, seed=0, epsilon=0.5)
        collector = Collector(policy, envs, policy.make_buffer(num_envs))
        for _ in range(calls):
            collector.collect(n_step=steps * num_envs)
        return collector.buffer[:].act.tolist()

    assert actions(1, 40) == actions(40, 1)


def test_hook_that_replaces_a_layer_is_heard_on_the_next_step():
    envs = make_envs("CartPole-v1", num_envs=1, seed=0)
    policy = DQN(envs.single_action_space, envs.single_observation_space, seed=0, epsilon=0.0)
    steps = []

    def prefer(action):
        layer = torch.nn.Linear(64, 2).requires_grad_(False)
        layer.weight.zero_(), layer.bias.copy_(torch.eye(2)[action])
        policy.actor.head.output = layer

    class Hooks:
        def on_episode_step(self, episode):
            steps.append(episode)
            if len(steps) == 6:
                prefer(1)

    prefer(0)
    collector = Collector(policy, envs, policy.make_buffer(1), hooks=Hooks())
    collector.collect(n_step=9)
    assert collector.buffer[:].act.tolist() == [0] * 6 + [1] * 3


def test_a_policy_saved_before_a_hyperparameter_existed_loads_with_its_default(tmp_path):
    policy = make(DQN)
    recipe, path = policy.recipe(), tmp_path / "policy.ckpt"
    del vars(policy)["noisy"]
    rlkit.checkpoint.save(policy, path, meta={"kind": "policy", "policy": recipe})
    assert rlkit.load_policy(path).settings()["noisy"] is False
