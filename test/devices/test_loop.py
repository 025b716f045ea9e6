"""The native loop launches the graphs of a policy and a tensor env that are on another device."""

import pytest
import torch

import rlkit
from rlkit.testing import assert_close
from test.trainer.test_native_loop import ROLLOUTS, Q, python_calls, stored

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("dqn", Q | {"learning_starts": 8, "iteration_steps": 24, "target_every": 2}),
        ("ppo", ROLLOUTS | {"rollout_steps": 8}),
    ],
)
def test_a_run_on_a_tensor_env_equals_that_on_the_cpu(graph_device, algorithm, options):
    outcomes = []
    for device, capture in (("cpu", False), (graph_device, True)):
        trainer = rlkit.train(
            algorithm, "tensor:CartPole-v1", **options, device=device, capture=capture
        )
        trainer.step()
        with python_calls() as calls:
            losses = trainer.step()["losses"]
        trainer.collector.collect(n_step=16)
        outcomes.append([losses, stored(trainer.collector.buffer)])
    assert_close(*outcomes, rtol=1e-3, atol=1e-4)
    envs = trainer.collector.env
    reports = trainer.policy.capture_report() | envs.capture_report()
    assert all("CUDA graph" in how for how in reports.values())
    assert {x.device.type for x in envs.state.values()} == {torch.device(graph_device).type}
    assert calls["step_columns"] == calls["views"] == 0
