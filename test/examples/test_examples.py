"""The examples run natively, learn, and resume bit for bit."""

import pytest
import torch

import rlkit
from examples.planner import Planner
from examples.ppg import PPG

QUIET = {"seed": 0, "progress": False, "eval_every": None}


def assert_native(trainer, steps):
    report = trainer.policy.capture_report()
    assert set(report) == steps
    assert all(how.startswith("native") for how in report.values()), report


def assert_resumes(trainer, steps):
    resumed = rlkit.load(trainer.save(), algorithm=type(trainer.policy))
    trainer.run(steps=steps)
    resumed.run(steps=steps)
    assert resumed.result["losses"] == trainer.result["losses"]
    assert all(map(torch.equal, resumed.policy.parameters(), trainer.policy.parameters()))


def test_ppg_is_native_learns_and_resumes():
    trainer = rlkit.train(PPG, "CartPole-v1", steps=75 * 128, **QUIET)
    assert_native(trainer, {"act", "assess", "policy_step", "copy_step", "aux_step"})
    assert trainer.evaluate(episodes=5).returns.mean() > 100  # random play gets about 22

    assert len(trainer.policy.rollouts) == 3  # the next auxiliary phase needs these
    assert_resumes(trainer, 80 * 128)
    assert "aux_loss" in trainer.result["losses"]


def test_ppg_clone_weight_holds_the_actions():
    def drift(weight):
        settings = {"clone_weight": weight, "capture": False}
        trainer = rlkit.train(PPG, "CartPole-v1", steps=8 * 128, **settings, **QUIET)
        return trainer.result["losses"]["aux_kl"]

    assert 2 * drift(100.0) < drift(0.0)


def test_planner_is_native_learns_and_resumes():
    # 2,500 steps end in the middle of an episode, so there is a plan to restore.
    trainer = rlkit.train(Planner, "Pendulum-v1", steps=2_500, iteration_steps=50, **QUIET)
    assert_native(trainer, {"act", "gradient_step"})
    assert trainer.evaluate(episodes=5).returns.mean() > -800  # random play gets about -1,200
    assert_resumes(trainer, 2_550)


def test_planner_refuses_n_step():
    with pytest.raises(ValueError, match="n_step"):
        rlkit.train(Planner, "Pendulum-v1", steps=0, n_step=3, **QUIET)
