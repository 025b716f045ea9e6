"""Whole runs on users' envs are loaded without acting in them, and go on as unbroken ones do."""

import functools
import os
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import rlkit
from rlkit.env import make_envs
from test.env.toys import Broker, Counter

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.InexactResumeWarning")

SMALL = {"rollout_steps": 8, "batch_size": 8, "epochs": 1, "hidden": (4,), "capture": False}
SMALL |= {"seed": 0, "schedule_steps": 64, "progress": False}


def orders(ledger):
    return len(ledger.read_text().split())


def assert_go_on_alike(unbroken, resumed):
    with unbroken, resumed:
        unbroken.run(steps=48)
        resumed.run(steps=48)
    assert all(map(torch.equal, unbroken.policy.parameters(), resumed.policy.parameters()))


@pytest.mark.parametrize("options", [{}, {"vectorize": "subprocess"}, {"num_workers": 1}], ids=str)
def test_loading_sends_no_order_and_keeps_counters_and_changed_attributes(options, tmp_path):
    def make():
        return Broker(tmp_path / "orders")

    unbroken = rlkit.train("ppo", make, num_envs=2, steps=0, **SMALL, **options)
    unbroken.collector.env.foreach_env(lambda env: setattr(env, "fee", 0.5))
    unbroken.run(steps=16)
    saved = unbroken.save()
    resumed = rlkit.load(saved, env=make, capture=False)
    assert orders(tmp_path / "orders") == 16 and b"sk-live" not in saved
    assert_go_on_alike(unbroken, resumed)


@pytest.mark.parametrize("replay", [None, False, True])
@pytest.mark.parametrize(
    "host",
    [
        lambda make: make(),
        make_envs,
        lambda make: rlkit.env.VectorEnvNormObs(make_envs(make)),
        lambda make: gym.vector.SyncVectorEnv([make]),
    ],
)
def test_replay_is_taken_with_an_env_that_is_already_made(host, replay, tmp_path):
    make = functools.partial(Broker, tmp_path / "orders")
    unbroken = rlkit.train("ppo", host(make), steps=16, replay=replay, **SMALL)
    resumed = rlkit.load(unbroken.save(), env=host(make), capture=False)
    assert orders(tmp_path / "orders") == (17 if replay else 16)
    assert_go_on_alike(unbroken, resumed)


def test_version_1_checkpoint_is_replayed_only_if_that_is_asked_for(tmp_path):
    """It is of PPO after 16 steps in one `Counter(5)`, which was one step into an episode."""
    saved = Path(__file__).with_name("version_1.ckpt")

    class Noting(Counter):
        def step(self, action):
            actions.append(action)
            return super().step(action)

    actions = []
    with pytest.warns(rlkit.InexactResumeWarning, match="not a known simulator"):
        rlkit.load(saved, env=lambda: Noting(5), capture=False).close()
    assert actions == []
    with rlkit.load(saved, env=Noting(5), replay=True, capture=False) as resumed:
        assert len(actions) == 1 and resumed.collector.env.get_env_attr("t") == [1]


def test_version_2_checkpoint_has_the_values():
    """It is of PPO after 16 steps in one `Broker`, whose fee had been set to 0.5."""
    saved = Path(__file__).with_name("version_2.ckpt")
    with rlkit.load(saved, env=Broker(os.devnull), capture=False) as resumed:
        (env,) = resumed.collector.env.foreach_env(lambda env: env)
        assert (env.t, env.episodes, env.fee) == (1, 4, 0.5)
