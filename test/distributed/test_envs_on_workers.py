"""Runs whose simulator can be neither imported nor built in the driver's process."""

import json
import multiprocessing
import os
import signal
import sys
import time

import gymnasium
import pytest

import rlkit
from rlkit.cli import main
from rlkit.errors import CheckpointError
from rlkit.experiment import training
from rlkit.testing import assert_close
from test.distributed.toys import small_run

MODULE = "test.distributed.simulator"
DOORS, GAME = f"{MODULE}:Doors-v0", f"{MODULE}:game"
BEST = "checkpoints/best.ckpt"
APART = {"envs_only_on_workers": True, "num_workers": 1}
FAST = {"lr": 0.03, "eval_every": 64, "eval_episodes": 3}


@pytest.fixture(autouse=True)
def no_licence(monkeypatch):
    monkeypatch.setenv("TOY_DRIVER", str(os.getpid()))
    before = {*multiprocessing.active_children()}
    yield
    assert MODULE not in sys.modules and "Doors-v0" not in gymnasium.registry
    assert {*multiprocessing.active_children()} <= before


def evaluating_process(trainer):
    trainer.evaluation.info_metrics = ("process",)
    return int(trainer.evaluate(1).metrics["process"][0]) // 4


def test_the_driver_is_refused_the_simulator():
    with pytest.raises(PermissionError):
        small_run("ppo", DOORS)


@pytest.mark.parametrize("parallel", [False, True])
def test_a_run_learns_is_evaluated_resumes_and_exports(parallel, tmp_path):
    folder = tmp_path / "run"
    with small_run("ppo", DOORS, run_dir=folder, eval_parallel=parallel, **APART, **FAST) as run:
        run.run(128)
        saved = run.save()
        result = run.run(256)
        stats = run.evaluate()
    assert stats.lens.tolist() == [4] * 3 and stats.returns.min() > 4
    assert result["evaluation"]["return_mean"] == pytest.approx(stats.returns.mean())
    assert_close(run.evaluate().returns, stats.returns)
    assert_close(rlkit.evaluate(folder, env=DOORS).returns, stats.returns)
    assert rlkit.evaluate(folder / BEST, env=DOORS).returns.min() > 4
    with rlkit.load(saved, env=DOORS) as resumed:
        resumed.run(256)
    assert_close(resumed.policy.state_dict(), run.policy.state_dict(), rtol=0, atol=0)
    if not parallel:
        assert "mask" in rlkit.export(folder, tmp_path / "policy.pt2")["inputs"]


def test_many_agents_are_evaluated_with_their_present_members(tmp_path):
    pytest.importorskip("pettingzoo")
    with small_run("ppo", GAME, run_dir=tmp_path, **APART, **FAST) as trainer:
        assert "against_random/return" in trainer.run(64)["evaluation"]["metrics"]
        trainer.policy.add("guest", "random")
        trainer.policy.policy_mapping = {"player_1": "shared", "player_2": "guest"}
        saved, stats = trainer.save(), trainer.evaluate()
        assert "policy/guest/return" in stats.metrics
        trainer.run(128)
    assert (tmp_path / BEST).exists()
    assert_close(rlkit.evaluate(saved, env=GAME).metrics, stats.metrics)
    with rlkit.load(saved, env=GAME) as resumed:
        resumed.run(128)
    assert_close(resumed.policy.state_dict(), trainer.policy.state_dict(), rtol=0, atol=0)


def test_a_worker_evaluates_as_the_driver_would_with_its_wrappers_and_callbacks():
    class Lengths(rlkit.Callback):
        def on_episode_end(self, trainer, episode):
            episode.metrics["at"] = trainer.env_steps

    settings = {"wrappers": ["NormalizeObservation"], "callbacks": Lengths(), "num_workers": 1}
    found = []
    for is_apart in (False, True):
        with small_run("ppo", envs_only_on_workers=is_apart, **settings) as trainer:
            trainer.run(32)
            stats = trainer.evaluate(4, deterministic=False, seed=3)
            found.append((stats.returns, stats.metrics["at"]))
    assert_close(*found, rtol=0, atol=0)
    assert_close(found[1][1], [32] * 4)


def test_copies_as_agents_and_hyperparameters_for_evaluation_reach_the_worker():
    settings = {"eval_hyperparameters": {"epsilon": 1}, "eval_deterministic": False}
    with small_run("dqn", DOORS, num_agents=2, **settings, **APART) as trainer:
        exploring, greedy = (trainer.evaluate(hyperparameters=x) for x in (None, {"epsilon": 0}))
    assert greedy.returns.std() < 0.1 < 0.5 < exploring.returns.std()


def test_the_evaluation_worker_stays_and_is_replaced_when_it_dies():
    with small_run("ppo", DOORS, **APART) as trainer:
        process = evaluating_process(trainer)
        assert process == evaluating_process(trainer) != os.getpid()
        os.kill(process, signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="evaluation worker was killed by SIGKILL"):
            assert evaluating_process(trainer) != process


def test_an_evaluation_may_take_longer_than_a_fragment_may():
    def slow():
        time.sleep(0.1)
        return gymnasium.make("CartPole-v1")

    with small_run("ppo", **APART) as trainer:
        saved = trainer.save()
    impatient = {"worker_timeout": 0.01, "worker_restarts": 0}
    assert len(rlkit.evaluate(saved, 1, env=slow, **impatient).returns) == 1


def test_a_named_function_is_evaluated_here_as_in_a_worker():
    env = "gymnasium.envs.classic_control:CartPoleEnv"
    with small_run("ppo", env, horizon=20, **APART) as trainer:
        saved, stats = trainer.save(), trainer.evaluate(2)
    here = rlkit.evaluate(saved, 2, env=env, envs_only_on_workers=False, device="cpu")
    assert_close(here.returns, stats.returns)
    with pytest.raises(ValueError, match="Give worker_device"):
        rlkit.evaluate(saved, env=env, device="cpu")


def test_an_object_of_the_simulators_in_info_is_named_as_the_cause():
    refused = pytest.raises(PermissionError, match="out of an env's `info`")
    with small_run("ppo", f"{MODULE}:Talkative", **APART) as trainer, refused:
        trainer.step()


@pytest.mark.parametrize("game", ["ALE/Pong-v5", "PongNoFrameskip-v4", "Pong-v4"])
def test_a_game_that_is_named_with_its_module_is_preprocessed(game):
    keywords = {"env": f"ale_py:{game}", "eval_env": f"ale_py:{game}", **APART}
    given = training.over_preset("ppo", keywords).given
    assert given["env"] == given["eval_env"] == f"atari:{game}"


def test_a_video_and_the_simulators_warnings_reach_the_driver(tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    warns = pytest.warns(ResourceWarning, match="evaluation worker: The licence ends soon")
    with small_run("ppo", DOORS, eval_env_kwargs={"warns": True}, **APART) as trainer, warns:
        trainer.evaluate(1, video=tmp_path / "doors.gif")
    assert (tmp_path / "doors.gif").read_bytes().startswith(b"GIF")


def test_the_preset_goes_by_what_a_worker_knows_of_the_env(tmp_path):
    (file := tmp_path / "own.toml").write_text('version = 1\n[env."Doors-v0"]\ngamma = 0.5\n')
    with small_run("ppo", f"{MODULE}:Doors-v0", preset=file, **APART) as trainer:
        assert trainer.policy.gamma == 0.5
    pytest.importorskip("envpool")
    file.write_text("version = 1\n[family.mujoco]\ngamma = 0.25\n")
    with small_run("ppo", "envpool:Hopper-v4", preset=file, **APART) as trainer:
        assert trainer.policy.gamma == 0.25


def test_an_offline_run_has_its_spaces_and_evaluations_from_a_worker():
    with rlkit.distributed.RolloutWorkers(DOORS, 1) as workers:
        record = rlkit.offline.record
        (data,) = workers.foreach_worker(lambda _: record(lambda _: 1, "Doors-v0", episodes=4))
    small = {"hidden": (8,), "batch_size": 8, "capture": False, "progress": False, **FAST}
    with rlkit.train("bc", DOORS, 64, dataset=data, envs_only_on_workers=True, **small) as run:
        assert run.result["evaluation"]["return_mean"] > 4


def test_the_commands_leave_the_module_to_the_workers(tmp_path, capsys):
    flags = ["--num-workers", "1", "--envs-only-on-workers", "--no-capture", "--run-dir"]
    folder, small = str(tmp_path), ["--steps", "16", "--rollout-steps", "2", "--epochs", "1"]
    assert not main(["train", "ppo", DOORS, *small, *flags, folder])
    assert not main(["resume", folder, "--env", DOORS, "--iterations", "3", "--steps", "999"])
    assert not main(["eval", folder, "--env", DOORS, "--worker-restarts", "0"])
    assert capsys.readouterr().out.count("length 4.0") == 3
    assert json.loads((tmp_path / "config.json").read_text())["env"] == DOORS
    for load in (rlkit.load, rlkit.evaluate):
        with pytest.raises(CheckpointError, match="not even in a worker"):
            load(folder)
    with pytest.raises(PermissionError):
        rlkit.evaluate(folder, env=DOORS, envs_only_on_workers=False)
    with pytest.raises(ValueError, match=r"backend has no effect .* without envs_only_on_workers"):
        rlkit.evaluate(folder, env="CartPole-v1", envs_only_on_workers=False, backend="ray")


def test_a_sweep_leaves_the_module_to_the_workers_and_resumes(tmp_path):
    small = {"steps": 16, "rollout_steps": 2, "epochs": 1, "capture": False, **APART}
    experiment = {"algorithm": "ppo", "env": DOORS, **small}
    (outcome,) = rlkit.sweep(experiment, run_dir=tmp_path, progress=False)
    assert outcome.error is None and outcome.score >= 0
    record = json.loads((file := outcome.run_dir / "trial.json").read_text())
    del record["result"]  # as if it had been killed
    file.write_text(json.dumps(record))
    (resumed,) = rlkit.sweep(experiment, run_dir=tmp_path, progress=False)
    assert (resumed.error, resumed.score) == (None, outcome.score)


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"num_workers": 0}, ValueError, "envs_only_on_workers has no effect without num_workers"),
        ({"env": f"{MODULE}:Door-v0"}, ValueError, "Did you mean"),
        ({"eval_every": 8, "eval_env_kwargs": {"colour": 1}}, TypeError, "colour"),
        ({"eval_hyperparameters": {"epsilon": 1}}, ValueError, "Only exploring reads it"),
        ({"hindsight": "final"}, ValueError, "Pass compute_reward_fn"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(settings, error, words):
    with pytest.raises(error, match=words):
        small_run("dqn", **{"env": DOORS, **APART, **settings})


def test_several_learners_leave_the_envs_to_their_workers():
    settings = {**APART, "num_learners": 2, "num_workers": 2, "context": "fork"}
    with small_run("ppo", DOORS, **settings, **FAST) as trainer:
        assert trainer.run(128)["evaluation"]["return_mean"] > 4
