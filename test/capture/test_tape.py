"""The GPU's back end. Without a GPU, the CPU stands in and runs each graph's operations anew."""

import numpy as np
import pytest
import torch
from torch import nn

import rlkit
from rlkit.capture import CapturedStep
from rlkit.capture.backend import CpuBackend
from rlkit.capture.cuda.tape import TapeRecorder
from rlkit.nn import Adam

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")


class CpuAsDevice:
    device = torch.device("cpu")
    pinned_like = staticmethod(torch.empty_like)

    def record(self, work):
        return work

    def wait(self):
        pass


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(CpuBackend, "tracer", lambda _, floats: TapeRecorder(floats, CpuAsDevice()))
    return request.param


def regression(device):
    torch.manual_seed(0)
    model = nn.Module()
    model.net = nn.Linear(3, 1)
    model.optimizer, model.lr = Adam(model, "net"), 0.1

    def fit(batch):
        loss = (model.net(batch["x"]) - 1).square().mean()
        model.optimizer.minimize(loss, model.lr)
        return {"loss": loss}

    return model.to(device), CapturedStep(fit, model)


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("ppo", "CartPole-v1", {"rollout_steps": 16, "batch_size": 8, "epochs": 1, "num_envs": 1}),
        ("sac", "Pendulum-v1", {"learning_starts": 40, "batch_size": 8, "iteration_steps": 48}),
    ],
)
def test_graphs_train_as_eager_pytorch_does(name, env, settings, device):
    settings = {**settings, "seed": 0, "hidden": (8,), "progress": False, "device": device}
    taped, eager = (
        rlkit.train(name, env, 48, capture=capture, **settings).policy for capture in (True, False)
    )
    assert all("CUDA graph" in how for how in taped.capture_report().values())
    torch.testing.assert_close(taped.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_float_is_an_input_and_a_failed_requirement_changes_nothing(device):
    (model, fit), x = regression(device), np.ones((4, 3), np.float32)
    losses = [fit({"x": x})["loss"] for _ in range(5)]
    assert losses[1] < losses[0]
    before, model.lr = model.net.weight.clone(), 0.0
    fit({"x": x})
    model.lr = 0.1
    with pytest.raises(rlkit.NonFiniteError):
        fit({"x": x * np.nan})
    assert torch.equal(model.net.weight, before) and model.optimizer.steps == 6
    assert fit.report() == "3 CUDA graph(s)"


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda y: y * y.sum().item(), "branches on data"),
        (lambda y: y[y > 0], "depends on data"),
        (torch.rand_like, "draws noise on the device"),
    ],
)
def test_what_a_graph_cannot_hold_runs_eagerly_with_a_warning(function, reason, device):
    net = nn.Linear(3, 2).to(device)
    captured = CapturedStep(lambda batch: {"y": function(net(batch["x"]))}, net)
    with pytest.warns(rlkit.CaptureWarning, match=reason):
        captured({"x": np.ones((4, 3), np.float32)})
    assert captured.report().startswith("eager")
