"""Algorithms from their presets: they learn, and a trained one restores and exports."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import rlkit
from rlkit.testing import BanditEnv

QUICK = {
    "pg": {"steps": 3000, "rollout_steps": 8, "lr": 0.01, "log_std": -1.5},
    "a2c": {"steps": 3000, "rollout_steps": 4, "lr": 0.01, "log_std": -1.5},
    "impala": {"steps": 3000, "rollout_steps": 4, "lr": 0.01, "log_std": -1.5},
    "ddpg": {"steps": 1000, "learning_starts": 200, "batch_size": 32, "lr": 3e-3, "hidden": (64,)},
    "td3": {"steps": 1000, "learning_starts": 200, "batch_size": 32, "lr": 3e-3, "hidden": (64,)},
    "es": {"steps": 3000},
    "ars": {"steps": 3000},
}


@pytest.mark.parametrize("algorithm", QUICK)
def test_learns_a_bandit_then_restores_and_exports_to_the_same_actions(algorithm, tmp_path):
    env = partial(BanditEnv, Box(2, 6, (1,)), contexts=2)
    settings = {"seed": 0, "hidden": (16,), "normalize_obs": True, "progress": False}
    obs = np.eye(2, dtype=np.float32)
    with rlkit.train(algorithm, env, **settings | QUICK[algorithm]) as trainer:
        actions = trainer.policy.act(obs)[0]
        trainer.save(tmp_path / "run")
        copies = [rlkit.load(saved, env=env) for saved in (tmp_path / "run", trainer.save())]
    np.testing.assert_allclose(actions, env().best_action(obs), atol=0.5)
    for restored in copies:
        np.testing.assert_array_equal(restored.policy.act(obs)[0], actions)
    rlkit.export(trainer.policy, tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()({"obs": torch.tensor(obs)})
    np.testing.assert_allclose(exported["action"].numpy(), actions, atol=1e-5)
