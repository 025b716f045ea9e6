"""Steps as CUDA graphs. The stand-in runs each graph's operations anew."""

import gc
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import rlkit
from rlkit.capture import CapturedStep, require
from rlkit.capture.cuda.driver import CudaGraphs
from rlkit.nn import Adam
from test.policy.support import weights

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")

X = {"x": np.ones((4, 3), np.float32)}
ROLLOUTS = {"rollout_steps": 16, "batch_size": 8, "epochs": 1, "num_envs": 1}
REPLAY = {"learning_starts": 42, "batch_size": 8, "iteration_steps": 48, "num_envs": 1}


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
        ("ppo", "CartPole-v1", {**ROLLOUTS, "clip": "linear:0.2,0.1", "optimizer": "muon"}),
        (
            "sac",
            "Pendulum-v1",
            {**REPLAY, "optimizer": "rmsprop", "optimizer_options": {"eps": 0.1}},
        ),
    ],
)
def test_graphs_train_as_eager_pytorch_does(name, env, settings, graph_device):
    settings = {**settings, "seed": 0, "hidden": (8,), "progress": False, "device": graph_device}
    taped, eager = (
        rlkit.train(name, env, 48, capture=capture, **settings).policy for capture in (True, False)
    )
    assert all("CUDA graph" in how for how in taped.capture_report().values())
    torch.testing.assert_close(
        taped.cpu().state_dict(), eager.cpu().state_dict(), rtol=1e-4, atol=1e-5
    )


def test_a_float_is_an_input_and_a_failed_requirement_changes_nothing(graph_device):
    (model, fit), x = regression(graph_device), np.ones((4, 3), np.float32)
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
        (lambda y: y if y.sum() > 0 else -y, "branches on data"),
        (lambda y: y[y > 0], "depends on data"),
        (torch.rand_like, "draws noise on the device"),
        (lambda y: torch.normal(y, 1.0), "draws noise on the device"),
    ],
)
def test_what_a_graph_cannot_hold_runs_eagerly_with_a_warning(function, reason, graph_device):
    net = nn.Linear(3, 2).to(graph_device)
    captured = CapturedStep(lambda batch: {"y": function(net(batch["x"]))}, net)
    with pytest.warns(rlkit.CaptureWarning, match=reason):
        captured(X)
    assert captured.report().startswith("eager")


def test_unchecked_indexing_and_running_statistics_are_replayed(graph_device):
    def results(capture):
        norm, order = nn.BatchNorm1d(3).to(graph_device), torch.tensor([2, 0]).to(graph_device)

        def function(batch):  # deterministic interpolation indexes in this way
            return {"y": torch.ops.aten._unsafe_index(norm(batch["x"]), [order])}

        step, x = CapturedStep(function, norm, capture=capture), np.eye(3, dtype=np.float32)
        return [step({"x": x * n})["y"] for n in (1, 1, 1, 1, -1)], norm.running_mean.cpu()

    torch.testing.assert_close(results(True), results(False))


def test_a_float_that_bounds_a_tensor_is_an_input_too(graph_device):
    net, traced = nn.Linear(3, 2).to(graph_device), mock.Mock()

    def bounded(batch):
        chosen = F.one_hot(batch["x"][:, 0].long(), 3)
        return {"y": (batch["x"] * chosen).clamp(-net.limit, net.limit)}

    step = CapturedStep(bounded, net, prepare=traced)
    for net.limit in np.linspace(0.1, 0.9, 12).tolist():
        assert step(X)["y"][0].tolist() == pytest.approx([0, net.limit, 0])
    assert step.report() == "1 CUDA graph(s)" and traced.call_count < 6


def test_dropout_repeats_by_its_generator_and_differs_between_calls(graph_device):
    net = nn.Linear(3, 50).to(graph_device)

    def masks(capture, state=None):
        generator = torch.Generator().manual_seed(0)
        generator.set_state(generator.get_state() if state is None else state)
        step = CapturedStep(
            lambda batch: {"y": F.dropout(net(batch["x"]))},
            net,
            generator=generator,
            capture=capture,
        )
        with pytest.warns(rlkit.CaptureWarning) if capture else nullcontext():
            return [(step(X)["y"].tolist(), generator.get_state()) for _ in range(2)]

    (first, state), (second, _) = masks(False)
    assert first != second
    assert masks(True)[0][0] == first and masks(True, state)[0][0] == second


def test_garbage_is_collected_before_recording_and_never_during_it(monkeypatch):
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    monkeypatch.setattr(gc, "collect", collect := mock.Mock())
    graphs, enabled = CudaGraphs(torch.device("cuda")), []
    graphs.record(lambda: enabled.append(gc.isenabled()))
    assert collect.called and enabled == [False] and gc.isenabled()


def test_a_tensor_env_runs_on_the_device_of_its_policy(graph_device):
    settings = {**ROLLOUTS, "seed": 0, "hidden": (8,), "progress": False, "eval_every": None}
    ours, expected = (
        rlkit.train("ppo", "tensor:CartPole-v1", 32, **settings, **options)
        for options in ({"device": graph_device}, {"capture": False})
    )
    assert {x.device.type for x in ours.collector.env.state.values()} == {graph_device}
    torch.testing.assert_close(weights(ours.policy).cpu(), weights(expected.policy))


@pytest.mark.parametrize("foreach", [False, True])  # on CUDA, PyTorch chooses the second
def test_a_compiled_update_equals_the_plain_one_and_a_refused_one_counts_no_step(
    foreach, graph_device
):
    def learnt(wrap):
        torch.manual_seed(0)
        net = nn.Linear(3, 2).to(graph_device)
        optimizer = torch.optim.AdamW(net.parameters(), 0.1, foreach=foreach)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        @wrap
        def update(x):
            optimizer.zero_grad()
            loss = (net(x) - 1).square().mean()
            require(loss.isfinite(), FloatingPointError)
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
            return loss.detach()

        for x in torch.randn(8, 4, 3).to(graph_device):
            assert update(x.clone()).device == x.device
            scheduler.step()
        with pytest.raises(FloatingPointError):
            update(x * torch.nan)
        assert optimizer.state[net.bias]["step"] == 8
        return update, weights(net).cpu()

    (compiled, ours), (_, expected) = learnt(rlkit.compile), learnt(lambda update: update)
    assert "CUDA graph" in compiled.report()
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("given", ["nothing", "an array", "the CPU's", "the device's"])
def test_a_compiled_function_finds_its_device_and_leaves_arguments_on_it(
    given, graph_device, monkeypatch
):
    if given == "the CPU's":
        monkeypatch.setattr("rlkit.capture.arguments.Tensor", torch.Tensor)
    net, fixed = nn.Linear(3, 2).to(graph_device), torch.ones(4, 3).to(graph_device)

    def predict(x):
        return net(fixed if x is None else torch.as_tensor(x).to(graph_device)).detach()

    compiled = rlkit.compile(predict)
    for x in torch.randn(6, 4, 3):
        forms = {"nothing": None, "an array": x.numpy(), "the CPU's": x}
        x = forms.get(given, x.to(graph_device))
        torch.testing.assert_close(compiled(x).cpu(), predict(x).cpu())
    (binding,) = compiled._step._bindings.values()
    assert compiled.report() == "1 CUDA graph(s)"
    assert len(binding.site.inputs) == (given in ("an array", "the CPU's"))
