"""The CPUs, GPUs and device of workers. Forked workers inherit the stand-in for a GPU."""

import os
from types import SimpleNamespace

import pytest
import torch

import rlkit
from rlkit.checkpoint import document, read, save
from rlkit.distributed import RolloutWorkers
from rlkit.process import local
from rlkit.testing import assert_close
from rlkit.trainer.evaluation import process
from test.devices.conftest import standing_in
from test.distributed.toys import small_run

TURNS = "test.multiagent.envs:Turns"


def device_of(worker):
    return worker.policy.device.type


@pytest.fixture
def device(monkeypatch):
    # Checkpoints take a GPU's tensors, but not the stand-in's, which claim to have no memory.
    through_cpu = SimpleNamespace(save=lambda x: save(process._on_cpu(x)), read=read)
    monkeypatch.setattr(process, "checkpoint", through_cpu)
    monkeypatch.setattr(document, "_check_tensor", lambda *_: None)
    with standing_in(monkeypatch, has_float64=True) as name:
        yield name


def test_a_local_worker_has_its_threads_and_sees_only_its_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with small_run("ppo", num_workers=1, worker_cpus=2, worker_gpus=0.5) as trainer:
        seen = trainer.collector.foreach_worker(
            lambda _: (torch.get_num_threads(), os.environ["CUDA_VISIBLE_DEVICES"])
        )
        assert seen == [(2, "3")]
        assert trainer.step()["env_steps"] == 16


def test_the_evaluation_worker_and_other_learners_workers_take_the_next_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4,5")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(local, "_start_python", local.LocalLauncher("fork")._spawn)  # it is faster

    def gpu(_):
        return int(os.environ["CUDA_VISIBLE_DEVICES"])

    class Look(rlkit.Callback):
        def on_episode_end(self, trainer, episode):
            episode.metrics["gpu"] = gpu(episode)

    with small_run("ppo", worker_gpus=1, envs_only_on_workers=True, callbacks=Look()) as trainer:
        assert trainer.collector.foreach_worker(gpu) == [3, 4]
        assert trainer.evaluate(1).metrics["gpu"].tolist() == [5]
    with RolloutWorkers("CartPole-v1", 2, worker_gpus=0.5, part=(1, 2)) as of_second_learner:
        assert of_second_learner.foreach_worker(gpu) == [5, 3]


@pytest.mark.parametrize("algorithm", ["ppo", "a3c", "apex-dqn"])
def test_workers_act_on_their_device_with_the_learners_present_weights(algorithm, device):
    settings = {"num_workers": 1, "worker_device": device, "normalize_obs": True}
    with small_run(algorithm, **settings) as trainer:
        trainer.run(iterations=2)
        assert trainer.policy.gradient_steps and trainer.policy.device.type == "cpu"
        assert trainer.collector.foreach_worker(device_of) == [device]
        (theirs,) = trainer.collector.foreach_worker(
            lambda worker: [each.detach().cpu() for each in worker.policy.actor.parameters()]
        )
        assert_close(theirs, [each.detach() for each in trainer.policy.actor.parameters()])
        saved = trainer.save()
    with rlkit.load(saved) as resumed:
        assert resumed.collector.foreach_worker(device_of) == ["cpu"]
        resumed.step()


@pytest.mark.parametrize(
    ("env", "is_of_workers"), [("CartPole-v1", True), (TURNS, True), (TURNS, False)]
)
def test_the_evaluation_worker_has_the_workers_device_whatever_the_learners(
    env, is_of_workers, device
):
    if env == TURNS:
        pytest.importorskip("pettingzoo")

    class Look(rlkit.Callback):
        def on_episode_end(self, trainer, episode):
            episode.metrics["on_device"] = trainer.policy.device.type != "cpu"

    settings = {"worker_device" if is_of_workers else "device": device, "callbacks": Look()}
    settings |= {"num_workers": 1, "envs_only_on_workers": True, "horizon": 6}
    with small_run("ppo", env, **settings) as trainer:
        assert trainer.step()["metrics"]["on_device"] == is_of_workers
        assert trainer.evaluate(1).metrics["on_device"].tolist() == [is_of_workers]


def test_a_policy_that_has_moved_still_takes_an_earlier_checkpoint():
    with small_run("ppo", num_workers=0) as trainer:
        saved = trainer.save()
        trainer.step()
        trainer.policy.device = "cpu"
        trainer.restore(saved)
        assert trainer.policy.gradient_steps == 0


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"worker_cpus": 0.5}, "has no effect on this machine"),
        ({"worker_gpus": 64}, "more than there is"),
        ({"worker_device": "cuda"}, "gives a worker no such GPU"),
        ({"worker_device": "cuda:1", "worker_gpus": 1}, "gives a worker no such GPU"),
        ({"worker_device": "abacus"}, "PyTorch does not know"),
        ({"worker_device": "xla"}, "cannot use the device 'xla'"),
        ({"worker_gpus": 1, "worker_variables": {"CUDA_VISIBLE_DEVICES": "0"}}, "Leave it out"),
        ({"num_workers": 0, "worker_cpus": 2}, "without num_workers"),
    ],
)
def test_what_workers_cannot_have_is_refused(settings, words):
    with pytest.raises(ValueError, match=words):
        small_run("ppo", **settings)
