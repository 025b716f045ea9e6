"""SimBa's residual network, and `architecture="simba"` in every algorithm."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn
from torch.nn import functional as F

import rlkit
from rlkit.cli import main
from rlkit.nn.mlp import Simba
from rlkit.policy import PPO, algorithms
from rlkit.testing import assert_close, policy_checks

BUILT_IN = [
    name
    for name, cls in sorted(algorithms().items())
    if cls.__module__.startswith("rlkit.policy.") and "architecture" in cls.hyperparameters
]


def test_each_block_adds_a_wide_layer_of_the_normalised_features():
    network, x = Simba(3, (4, 4)), torch.linspace(-2, 2, 15).reshape(5, 3)
    first, *rest = (layer for layer in network.modules() if isinstance(layer, nn.Linear))
    assert [layer.out_features for layer in rest] == [16, 4, 16, 4]
    features = first(x)
    for wide, narrow in (rest[:2], rest[2:]):
        features = features + narrow(wide(F.layer_norm(features, (4,))).relu())
    assert_close(network(x).detach(), F.layer_norm(features, (4,)).detach())


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_algorithm_trains_it(name):
    checks = policy_checks(name, architecture="simba")
    next(check for label, check in checks.items() if label.startswith("spaces"))()
    cls = algorithms()[name]
    actions = Box(-1, 1, (1,)) if "Box" in cls.supports.actions else Discrete(2)
    policy = cls(actions, Box(-1, 1, (3,)), architecture="simba", hidden=(4,))
    assert any(isinstance(module, Simba) for module in policy.actor.modules())


def test_it_is_named_on_the_command_line_and_loads_and_exports_without_code(tmp_path):
    flags = ["--steps=8", "--architecture=simba", "--hidden=8,8", "--epochs=1", "--no-capture"]
    assert not main(["train", "ppo", "CartPole-v1", *flags, f"--run-dir={tmp_path / 'run'}"])
    policy = rlkit.load_policy(tmp_path / "run")
    assert isinstance(policy.actor.body, Simba)
    assert isinstance(policy.critic.body, Simba)
    rlkit.export(policy, tmp_path / "policy.pt2")
    obs = np.eye(4, dtype=np.float32)
    exported = torch.export.load(tmp_path / "policy.pt2").module()({"obs": torch.tensor(obs)})
    assert exported["action"].tolist() == policy.act(obs)[0].tolist()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden": (8, 4)}, r"must all be equal.*not \(8, 4\)"),
        ({"hidden": ()}, "architecture has no effect without hidden"),
        ({"network": nn.Identity()}, "architecture has no effect beside network"),
    ],
)
def test_sizes_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        PPO(Discrete(2), Box(-1, 1, (3,)), architecture="simba", **settings)
