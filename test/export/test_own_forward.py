"""A policy with its own `forward` exports if it can be traced, and is otherwise refused."""

import importlib.util

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import rlkit
from rlkit import checkpoint
from rlkit.data import Batch
from rlkit.exporting import format_of
from rlkit.policy import PPO, BasePolicy

VECTOR = Box(-9, 9, (2,))
needs_onnx = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="no onnx extra")


def exported(policy, path, **options):
    rlkit.export(policy, path, **options)
    return format_of(path).load(path.read_bytes())


class Summing(BasePolicy):
    """Acts by twice the sum of the episode's observations."""

    first = 0.0

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.net = nn.Sequential(nn.Linear(2, 1, bias=False), nn.Dropout(0.5))
        self.critic = nn.Linear(2, 12345)
        nn.init.constant_(self.net[0].weight, 2.0)

    def forward(self, batch, state=None):
        self.net.last = total = self.net(torch.as_tensor(batch.obs.x, dtype=torch.float32))
        total = total + (self.first if state is None else state[0].total)
        return {"act": total.cpu().numpy(), "state": (Batch(total=total),)}


@pytest.mark.parametrize(
    ("suffix", "scaling", "actions"),
    [
        (".pt2", False, [[0.5], [10], [1], [10]]),
        pytest.param(".onnx", True, [[7.5], [10], [10], [10]], marks=needs_onnx),
    ],
)
def test_forward_with_a_state_and_scaling_is_exported(tmp_path, suffix, scaling, actions):
    policy = Summing(Box(0, 10, (1,)), Dict(x=VECTOR), scaling)
    before, path = checkpoint.save(policy), tmp_path / f"policy{suffix}"
    run = exported(policy, path)
    inputs = {"obs.x": np.float32([[0.25, 0], [3, 3]])}
    first = run({**inputs, "state.0.total": np.zeros((2, 1), np.float32)})
    second = run({**inputs, "state.0.total": first["next_state.0.total"]})
    assert [*first["action"].tolist(), *second["action"].tolist()] == actions
    assert checkpoint.save(policy) == before and path.stat().st_size < 4 * 12345


class Masked(BasePolicy):
    def forward(self, batch, state=None):
        scores = torch.as_tensor(batch.obs).masked_fill(~torch.as_tensor(batch.mask), -torch.inf)
        return Batch(act=scores.argmax(1))


def test_forward_gets_the_mask(tmp_path):
    run = exported(Masked(Discrete(2), VECTOR), tmp_path / "policy.pt2", mask=True)
    inputs = {"obs": np.float32([[1, 2], [1, 2]]), "mask": np.array([[1, 1], [1, 0]], bool)}
    assert run(inputs)["action"].tolist() == [1, 0]


class Planning(PPO):
    def build(self):
        super().build()
        self.model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.5))

    def choose(self, view, explore, details=False):
        act = self.model(view.obs).argmax(1)
        return {"act": act, "env_act": act}


def test_choose_may_use_modules_beside_the_actor(tmp_path):
    policy = Planning(Discrete(3), VECTOR, seed=0, capture=False)
    obs = np.random.default_rng(0).uniform(-9, 9, (20, 2)).astype(np.float32)
    actions = exported(policy, tmp_path / "policy.pt2")({"obs": obs})["action"]
    assert actions.tolist() == policy.model[0](torch.tensor(obs)).argmax(1).tolist()


class StartsAtOne(Summing):
    first = 1.0


class LayersFirst(Summing):
    def forward(self, batch, state=None):
        return Batch(act=batch.obs.x[:, :1], state=torch.zeros(2, batch.obs.x.shape[0], 3))


class Noisy(Summing):
    def forward(self, batch, state=None):
        return Batch(act=batch.obs.x[:, :1] + np.random.rand())


class InNumPy(Summing):
    def forward(self, batch, state=None):
        return Batch(act=batch.obs.x[:, :1].astype(float))


@pytest.mark.parametrize(
    ("cls", "cause"),
    [
        (StartsAtOne, "does not start as zeros"),
        (LayersFirst, "state must have a row for each observation"),
        (Noisy, "draws noise of its own"),
        (InNumPy, "'astype'. Its `forward` gets tensors here"),
    ],
)
def test_forward_that_no_file_can_follow_is_refused_with_the_cause(tmp_path, cls, cause):
    with pytest.raises(ValueError, match=cause):
        rlkit.export(cls(Box(0, 10, (1,)), Dict(x=VECTOR)), tmp_path / "policy.pt2")
    assert not list(tmp_path.iterdir())
