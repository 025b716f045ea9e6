"""Ray is started only where no address but 127.0.0.1 exists: by default it probes others."""

import importlib.util
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest

import rlkit
from rlkit.env import RayVectorEnv
from test.distributed.toys import Counter

ROOT = Path(__file__).parents[2]
STAGES = ["ppo", "es", "fork", "vector env", "apart", "impala", "node removal", "nothing left"]


def test_runs_train_on_two_nodes_survive_the_loss_of_one_and_leave_nothing(tmp_path):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("ray is not installed")
    isolated = str(ROOT / "scripts/loopback-only")
    if sys.platform != "linux" or subprocess.run([isolated, "true"]).returncode:
        pytest.skip("Ray runs only without a network, and no network namespace can be made here")
    log = tmp_path / "log"
    with log.open("w") as output:
        command = [isolated, sys.executable, "-m", "test.distributed.on_ray"]
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True
        )
        try:
            process.wait(900)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    passed = [line for line in log.read_text().splitlines() if line in STAGES]
    assert (process.returncode, passed) == (0, STAGES), log.read_text()


def test_a_missing_ray_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"\[ray\]"):
        RayVectorEnv([lambda: Counter(0, 0)])


@pytest.fixture
def mock_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", ray := mock.Mock())
    return ray


@pytest.mark.parametrize("address", [None, "auto"])
def test_the_environment_cannot_have_a_cluster_started(address, mock_ray, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    mock_ray.is_initialized.return_value = False
    with pytest.raises(ValueError, match="RAY_ADDRESS=local"):
        RayVectorEnv([lambda: Counter(0, 0)], address=address)
    mock_ray.init.assert_not_called()


def test_actors_reserve_the_gpus_that_they_need(mock_ray, tmp_path):
    mock_ray.remote.side_effect = LookupError  # by then it has been asked
    trial = {"algorithm": "ppo", "env": "CartPole-v1", "device": "cuda"}
    starts = {
        0.5: lambda: RayVectorEnv([lambda: Counter(0, 0)], worker_gpus=0.5),
        2: lambda: rlkit.train("ppo", "CartPole-v1", num_workers=1, backend="ray", worker_gpus=2),
        1: lambda: rlkit.sweep(trial, tmp_path, jobs=1, cluster="auto", progress=False),
    }
    for gpus, start in starts.items():
        with pytest.raises(LookupError):
            start()
        assert mock_ray.remote.call_args.kwargs == {"num_cpus": 1, "num_gpus": gpus}
    with pytest.raises(LookupError):
        RayVectorEnv([lambda: Counter(0, 0)], worker_cpus=0.1)
    assert mock_ray.remote.call_args.kwargs["num_cpus"] == 0.1
