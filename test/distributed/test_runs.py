"""Whole runs over workers: they repeat, resume, load, export and conform."""

import numpy as np
import pytest

import rlkit
from rlkit.cli import main
from rlkit.errors import CheckpointError, InexactResumeWarning
from rlkit.experiment.preset import variants
from rlkit.testing import assert_close, policy_checks
from test.distributed.test_faults import assert_no_episode_runs_into_another
from test.distributed.toys import Counter, small_run

PRESETS = [name for name, file in sorted(variants().items()) if "num_workers" in file["default"]]
ALGORITHMS = ["ppo", "dqn", "sac", "pg", "a2c", "ddpg", "td3", "impala", "es", "ars", *PRESETS]
# The checks of capture use no workers, and so are those of the presets' own algorithms.
CHECKS = {
    f"{preset}-{name}": check
    for preset in PRESETS
    for name, check in policy_checks(preset).items()
    if not name.startswith("capture")
}


def outcome(trainer):
    return trainer.policy.state_dict(), trainer.env_steps, trainer.result["recent_returns"]


@pytest.mark.filterwarnings("error::rlkit.errors.InexactResumeWarning")
@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_synchronous_runs_repeat_and_resume_bit_for_bit(algorithm, num_workers, tmp_path):
    settings = {"num_workers": num_workers, "normalize_obs": True}
    if algorithm == "a3c" and not num_workers:
        settings["iteration_steps"] = None
    with small_run(algorithm, **settings) as unbroken:
        unbroken.run(iterations=4)
    with small_run(algorithm, **settings) as first:
        first.run(iterations=2)
        first.save(tmp_path / "saved")
        as_bytes = first.save()
    assert first.policy.gradient_steps

    obs = np.random.default_rng(0).normal(size=(20, *first.policy.observation_space.shape))
    for saved in (tmp_path / "saved", as_bytes):
        assert np.array_equal(rlkit.load_policy(saved).act(obs)[0], first.policy.act(obs)[0])
    with rlkit.load(tmp_path / "saved") as resumed:
        resumed.run(iterations=4)
        assert_close(outcome(resumed), outcome(unbroken), rtol=0, atol=0)
        resumed.restore(as_bytes)
        resumed.run(iterations=4)
        assert_close(outcome(resumed), outcome(unbroken), rtol=0, atol=0)


def test_a_background_run_resumes_with_a_warning_and_joins_no_episodes():
    with small_run("apex-dqn", Counter, background=True, fragment_steps=8) as trainer:
        trainer.run(iterations=3)
        saved = trainer.save()
        trainer.step()
        assert not trainer.collector.buffer[:].truncated.any()
    with pytest.warns(InexactResumeWarning, match="background"):
        resumed = rlkit.load(saved, env=Counter)
    with resumed:
        resumed.run(iterations=8)
        assert_no_episode_runs_into_another(resumed.collector.buffer)


def test_a_file_sets_no_environment_variable_and_keeps_its_number_of_workers():
    with small_run("ppo", worker_variables={"RLKIT_TOY": "1"}) as trainer:
        saved = trainer.save()
    with pytest.raises(CheckpointError, match="worker_variables="):
        rlkit.load(saved)
    with pytest.raises(ValueError, match="num_workers is part of the saved run"):
        rlkit.load(saved, num_workers=1, worker_variables=None)


def test_a_run_over_workers_exports(tmp_path):
    with small_run("a3c", normalize_obs=True) as trainer:
        trainer.step()
        assert list(rlkit.export(trainer, tmp_path / "policy.pt2")["outputs"]) == ["action"]


def test_the_command_line_knows_the_presets_and_workers(tmp_path, capsys):
    assert not main(["list"])
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert {"a3c", "apex-dqn", "apex-ddpg"} <= set(listed)
    folder = str(tmp_path / "run")
    flags = ["--num-workers", "3", "--no-background", "--no-capture", "--eval-horizon", "5"]
    assert not main(["train", "a3c", "CartPole-v1", "--steps", "9", "--run-dir", folder, *flags])
    assert not main(["resume", folder, "--iterations", "2", "--steps", "5000"])
    assert '"healthy": 3' in (tmp_path / "run" / "progress.jsonl").read_text().splitlines()[1]


@pytest.mark.parametrize("name", CHECKS)
def test_presets_conform(name):
    CHECKS[name]()
