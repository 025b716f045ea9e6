import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import rlkit
from rlkit.cli import main
from rlkit.testing import assert_close

ROOT = Path(__file__).parents[2]
SMALL = {"num_envs": 1, "rollout_steps": 8, "epochs": 1, "capture": False, "eval_episodes": 1}
TINY = {"algorithm": "ppo", "env": "CartPole-v1", "steps": 16, **SMALL}


class Pays(gymnasium.Env):
    """One step, whose reward is its setting."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, reward=1.0, fault=None):
        self.reward, self.fault = reward, fault

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "raise":
            raise RuntimeError("The arm fell off.")
        return np.zeros(1, np.float32), self.reward, True, False, {}


@pytest.fixture(autouse=True, scope="module")
def kernels_loaded():
    """Once here, and not again in each forked trial."""
    rlkit.train(**TINY, progress=False).evaluate()


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("a.yaml").write_text(json.dumps(TINY))
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_a_trial_is_the_run_that_train_gives_and_is_not_run_twice(tmp_path):
    outcomes = rlkit.sweep(TINY, tmp_path, seeds=[4])
    alone = rlkit.train(**TINY, seed=4)
    assert_close(
        rlkit.load_policy(outcomes[0].run_dir).state_dict(),
        alone.policy.state_dict(),
        rtol=0,
        atol=0,
    )
    assert outcomes[0].evaluation_return == alone.evaluate().returns.mean()
    more = rlkit.sweep(TINY, tmp_path, seeds=[4, 5], jobs=2)
    assert more[0] == outcomes[0]  # its seconds too
    rows = rlkit.report(tmp_path).table("runs")
    assert [row["evaluation_return"] for row in rows] == [each.evaluation_return for each in more]
    with pytest.raises(FileExistsError, match=r"gamma = 0\.98, and now that is 0\.5"):
        rlkit.sweep(TINY, tmp_path, seeds=[3, 4], gamma=0.5)
    assert not list(tmp_path.glob("*/*/seed-3"))


def test_failed_trials_stop_no_others_and_are_left_out_of_the_report(tmp_path):
    grid = {"env_kwargs": [{"fault": "kill"}, {"fault": "raise"}, {"reward": 7}]}
    killed, raised, good = rlkit.sweep(TINY, tmp_path, env=Pays, grid=grid)
    assert "SIGKILL" in killed.error
    assert raised.error.startswith("RuntimeError: The arm fell off.")
    assert "Traceback" in (raised.run_dir / "log.txt").read_text()
    assert (good.evaluation_return, good.passed) == (7, True)
    report = rlkit.report(tmp_path)
    assert (len(report.table()), len(report.notes)) == (1, 2)
    rlkit.sweep(TINY, tmp_path, env=Pays, grid={"env_kwargs": [{"fault": "raise"}]})
    assert (raised.run_dir / "superseded/1/log.txt").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_an_interrupted_sweep_goes_on_to_the_same_weights(tmp_path):
    class Interrupt(rlkit.Callback):
        def on_result(self, trainer, result):
            if result["iteration"] == 1:
                os.kill(os.getppid(), signal.SIGUSR1)
                time.sleep(1.5)  # the sweep's SIGTERM arrives meanwhile

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            rlkit.sweep(TINY, tmp_path, steps=32, callbacks=[Interrupt()])
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert multiprocessing.active_children() == []
    assert rlkit.load(next(tmp_path.glob("*/*/seed-0")), callbacks=[]).env_steps == 8
    (outcome,) = rlkit.sweep(TINY, tmp_path, steps=32, callbacks=[Interrupt()])
    unbroken = rlkit.train(**{**TINY, "steps": 32}, seed=0).policy
    assert_close(
        rlkit.load_policy(outcome.run_dir).state_dict(), unbroken.state_dict(), rtol=0, atol=0
    )


def test_a_test_fails_unless_the_criteria_are_met_and_retries_on_new_seeds(cli):
    assert cli("sweep a.yaml --as-test --min-return 5")[:2] == (0, "1 of 1 trials passed.\n")
    assert not Path("runs").exists()
    status, out, err = cli("sweep --as-test a.yaml --max-steps 15 --retries 2 --seeds 4,")
    assert (status, err.count("MISSED")) == (1, 3)
    assert "seed 14: 16 steps are more than 15\n0 of 1 trials passed." in out
    assert cli("sweep a.yaml --as-test")[0] == 2
    assert cli("sweep a.yaml --min-return 600")[0] == 0
    assert "(done before)" in cli("sweep a.yaml --as-test --run-dir runs/a --min-return 5")[2]


def test_a_retry_that_passes_ends_the_trial(tmp_path):
    class FirstSeedFails(rlkit.Callback):
        def on_result(self, trainer, result):
            assert trainer.config["seed"] != 0

    (outcome,) = rlkit.sweep(TINY, tmp_path, retries=5, callbacks=[FirstSeedFails()])
    assert (outcome.seed, outcome.passed, len(list(tmp_path.glob("*/*/seed-*")))) == (1, True, 2)


def test_smoke_runs_one_iteration_of_each_setting_and_keeps_nothing(cli):
    status, out, err = cli("sweep a.yaml --smoke --seeds 9 --steps 1e9 --grid rollout-steps 4 6")
    assert (status, out) == (0, "2 of 2 trials ran one iteration.\n")
    assert " 4 steps" in err and " 6 steps" in err and os.listdir() == ["a.yaml"]
    assert cli("sweep dqn Pendulum-v1 --smoke")[0] == 1


def test_trials_run_under_spawn_on_an_env_of_the_users_module(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    spawn = multiprocessing.get_context("spawn")
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: spawn)
    entry = "gymnasium.spec('CartPole-v1').entry_point"
    Path("swept.py").write_text(
        f"import gymnasium\ngymnasium.register('Two-v0', {entry}, max_episode_steps=2)"
    )
    Path("a.yaml").write_text(json.dumps({**TINY, "env": "swept:Two-v0"}))
    try:
        assert "--import swept" in cli("sweep a.yaml")[2] and "swept" not in sys.modules
        assert "return 2.00" in cli("sweep a.yaml --import swept")[2]
    finally:
        gymnasium.registry.pop("Two-v0", None)
        sys.modules.pop("swept", None)


def test_a_folder_of_version_1_counts_as_done(tmp_path):
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)
    experiment = {"algorithm": "ppo", "env": "CartPole-v1", "preset": tmp_path / "tuned.toml"}
    recorded = json.loads(next(tmp_path.glob("*/*/*/trial.json")).read_text())["result"]
    (outcome,) = rlkit.sweep(experiment, tmp_path, criteria={"min_return": 9})
    assert (outcome.seconds, outcome.shortfalls) == (recorded["seconds"], ("return 8 is below 9",))
    assert rlkit.report(tmp_path).table()[0]["iqm"] == outcome.evaluation_return == 8


def test_a_search_of_version_1_goes_on_with_its_candidates(tmp_path):
    shutil.copytree(Path(__file__).with_name("version_1") / "candidates", tmp_path / "candidates")
    search = {"gamma": [0.5, 0.6, 0.7], "lr": "log:1e-4,1e-2"}
    rlkit.tune(TINY, tmp_path / "best.toml", tmp_path, candidates=1, search=search)
    settings = json.loads(next(tmp_path.glob("*/candidate-1/*/trial.json")).read_text())["settings"]
    assert (settings["gamma"], settings["lr"]) == (0.7, 0.00123)


def test_tuning_finds_the_best_value_goes_on_and_writes_a_preset_that_train_takes(tmp_path):
    choices = [{"fault": "raise"}, {"reward": 9}, {"reward": 3}]
    search = {"env_kwargs": choices, "lr": "log:1e-4,1e-2", "batch_size": "uniform:2,8"}
    experiment, out = {**TINY, "env": Pays, "search": search}, tmp_path / "best.toml"
    rlkit.tune(experiment, out, tmp_path / "runs", candidates=2, jobs=2)
    before = {path: path.read_text() for path in tmp_path.glob("runs/*/*/*/trial.json")}
    best = rlkit.tune(experiment, out, tmp_path / "runs", candidates=6, jobs=1)
    assert len(before) == 3 and all(path.read_text() == text for path, text in before.items())
    assert best["env_kwargs"] == {"reward": 9} and 1e-4 <= best["lr"] <= 1e-2
    assert tomllib.loads(out.read_text())["default"].items() >= best.items()
    trainer = rlkit.train("ppo", Pays, preset=out)
    assert (trainer.env_steps, trainer.policy.lr) == (16, best["lr"])
    assert trainer.evaluate().returns.tolist() == [9]
    with pytest.raises(FileExistsError, match="another search"):
        rlkit.tune(experiment, out, tmp_path / "runs", search={"gamma": [0.5]})


def test_a_tuned_preset_keeps_wrappers_and_init_from(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wrappers = [{"wrapper": gymnasium.wrappers.TimeLimit, "max_episode_steps": 3}]
    rlkit.train(**TINY, hidden=(5,), progress=False).save("source.ckpt")
    given = {"wrappers": wrappers, "init_from": "source.ckpt", "eval_wrappers": [lambda env: env]}
    rlkit.tune(TINY, "best.toml", "runs", candidates=1, search={"gamma": [0.5]}, **given)
    assert "# eval_wrappers has no place in a preset" in Path("best.toml").read_text()
    best = next(Path("runs").glob("*/candidate-0/seed-100"))
    assert rlkit.load_policy(best).hidden == (5,)
    monkeypatch.chdir("runs")
    trainer = rlkit.train("ppo", "CartPole-v1", preset="../best.toml", progress=False)
    assert (trainer.policy.hidden, trainer.result["return_mean"]) == ((5,), 3)


def test_the_tune_command_overwrites_only_its_own_files(cli, monkeypatch):
    line = "tune a.yaml --candidates 1 --search hidden 4,4 --search lr log:1e-4,1e-3 --out b.toml"
    assert cli(line)[0] == 0
    assert "Trained for 16 env steps" in cli("train ppo CartPole-v1 --preset b.toml")[1]
    Path("b.toml").write_text("mine = 1")
    assert "did not write it" in cli(line)[2]
    assert "log:LOW,HIGH" in cli("tune a.yaml --out c.toml --search lr log:1")[2]
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert 'pip install ".[tune]"' in cli(line)[2]


ON_RAY = """
import ray, rlkit, sys
from test.sweeping.test_running import Pays, TINY
ray.init("local", _node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=1,
         object_store_memory=100 * 2**20)
grid = {"env_kwargs": [{"fault": "kill"}, {"reward": 7}]}
lost, good = rlkit.sweep(TINY, sys.argv[1], env=Pays, grid=grid, cluster="auto")
ray.shutdown()
assert "lost by Ray" in lost.error and good.evaluation_return == 7, (lost, good)
"""


def test_trials_run_on_ray_and_survive_the_loss_of_one(tmp_path):
    isolated = str(ROOT / "scripts/loopback-only")
    if sys.platform != "linux" or subprocess.run([isolated, "true"]).returncode:
        pytest.skip("Ray runs only without a network, and no network namespace can be made here")
    command = [isolated, sys.executable, "-c", ON_RAY, str(tmp_path)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
