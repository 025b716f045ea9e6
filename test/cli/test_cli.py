import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import gymnasium
import pytest

import rlkit
from rlkit.cli import main
from rlkit.policy import PPO

SMALL = "--num-envs 2 --rollout-steps 8 --epochs 1 --no-capture --no-progress --eval-episodes 2"

MODULE = """
import gymnasium, rlkit

def make():
    return gymnasium.make("CartPole-v1", max_episode_steps=3)

def broken():
    return int("x")

class Count(rlkit.Callback):
    def on_result(self, trainer, result):
        trainer.add_metric("seen", 1)

callbacks = [Count()]
gymnasium.register("Short-v0", gymnasium.spec("CartPole-v1").entry_point, max_episode_steps=4)
"""


def forget_module():
    sys.modules.pop("own_envs", None)
    gymnasium.registry.pop("Short-v0", None)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    (tmp_path / "own_envs.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])

    def run(line):
        forget_module()
        try:
            status = main(line.split())
        except SystemExit as ending:
            status = ending.code
        return status, *capsys.readouterr()

    yield run
    forget_module()


def lines(run_dir):
    with open(f"{run_dir}/progress.jsonl") as file:
        return [json.loads(line) for line in file]


def test_version_and_help_do_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "rlkit", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == f"rlkit {rlkit.__version__}\n"
    assert "torch" not in done.stderr


def test_help_lists_commands_and_the_algorithms_hyperparameters(cli):
    assert all(name in cli("--help")[1] for name in ("train", "resume", "eval", "check-env"))
    status, out, _ = cli("train ppo --help")
    assert status == 0
    for name, declared in PPO.hyperparameters.items():
        assert (f"--{name.replace('_', '-')} " in out) == (declared.kind is not object)
    assert [cli(f"{name} --help")[0] for name in ("train", "resume", "eval", "list")] == [0] * 4


def test_list_shows_algorithms_and_presets(cli):
    status, out, _ = cli("list")
    assert status == 0
    assert all(word in out for word in ("ppo", "dqn", "sac", "CartPole-v1", "atari"))


def test_train_resume_and_eval(cli):
    flags = "--lr linear:1e-3,0 --hidden 8,8 --clip-rewards -1,1 --target-return 1e3"
    status, out, err = cli(f"train ppo CartPole-v1 --steps 3.2e1 --run-dir a {SMALL} {flags}")
    assert (status, err) == (0, "")
    assert "Trained for 32 env steps" in out
    assert [line["schedules"]["lr"] for line in lines("a")] == [1e-3, 5e-4]
    assert cli("eval a")[1] == out.splitlines(keepends=True)[-1]
    assert "over 5 episodes" in cli("eval a --episodes 5")[1]
    assert "length 2.0" in cli("eval a --steps 8 --horizon 2 --num-envs 1 --no-deterministic")[1]
    assert "raise --steps.\nTrained for 32 " in cli("resume a")[1]
    assert cli("resume a --steps 48")[2].startswith("rlkit: warning: The schedule of lr")
    status, _, err = cli("resume a --steps 64 --lr 1e-4 --clip 0.2")
    assert (status, err, len(lines("a"))) == (0, "", 4)
    assert rlkit.load_policy("a").lr == 1e-4


def test_an_own_id_needs_its_module_imported_again(cli):
    assert "length 4.0" in cli(f"train ppo own_envs:Short-v0 --steps 16 --run-dir a {SMALL}")[1]
    status, _, err = cli("eval a")
    assert (status, "--import" in err, "own_envs" in sys.modules) == (1, True, False)
    assert "length 4.0" in cli("eval a --import own_envs")[1]


def test_an_own_factory_and_callbacks_are_slots(cli):
    start = f"train ppo own_envs:make --import own_envs --steps 16 --run-dir a {SMALL}"
    assert "length 3.0" in cli(start)[1]
    error = cli("resume a")[2]
    assert "env was own_envs:make; callbacks was own_envs:Count" in error
    assert "--env MODULE:FUNCTION and --import a module that defines `callbacks`" in error
    assert cli("resume a --steps 32 --env own_envs:make --import own_envs")[0] == 0
    assert [line["metrics"] for line in lines("a")] == [{"seen": 1}] * 2
    assert "length 3.0" in cli("eval a --env own_envs:make")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fly", "no command 'fly'"),
        ("train", "required"),
        ("train pop CartPole-v1", "Did you mean 'ppo'"),
        ("train own_envs:Mine CartPole-v1", "--import MODULE"),
        ("train ppo CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --gama 1", "Did you mean '--gamma'"),
        ("train ppo CartPole-v1 --steps many", "--steps"),
        ("train ppo CartPole-v1 --steps inf", "whole number"),
        ("train ppo CartPole-v1 --lr linear:1", "not a schedule"),
        ("train ppo CartPole-v1 --gamma 3", "gamma"),
        ("train ppo CartPole-v1 --env-kwargs [", "JSON object"),
        ('train ppo CartPole-v1 --env-kwargs {"wings":2}', "wings"),
        ("train ppo CartPole-v1 --checkpoint-every 5", "run_dir"),
        ("train ppo CartPole-v1 --run-dir own_envs.py", "is a file"),
        ("train dqn Pendulum-v1", "Box"),
        ("train ppo absent:Env-v0", "No module named 'absent'"),
        ("train ppo own_envs:nothing", "neither defines"),
        ("resume absent", "absent"),
        ("eval own_envs.py", "own_envs.py"),
        ("check-env Absent-v0", "Absent-v0"),
    ],
)
def test_a_users_error_is_one_line(cli, line, message):
    status, out, err = cli(line)
    assert (status in (1, 2), out, err.count("\n")) == (True, "", 1)
    assert err.startswith("rlkit: error: ")
    assert message in err


def test_a_fault_in_the_users_code_keeps_its_traceback(cli):
    with pytest.raises(ValueError, match="invalid literal"):
        cli("train ppo own_envs:broken")


def test_check_env_reports_through_its_status(cli):
    assert cli("check-env own_envs:make --steps 20")[0] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="looks for leftovers in /proc")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run_and_leaves_nothing_behind(tmp_path, number):
    line = f"train ppo CartPole-v1 --steps 1e9 --run-dir {tmp_path} --vectorize shmem {SMALL}"
    process = subprocess.Popen(
        [sys.executable, "-m", "rlkit", *line.split()],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A test runner in the background ignores Ctrl-C, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while not (tmp_path / "progress.jsonl").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        with open(f"/proc/{process.pid}/maps") as maps:
            shared = {row.split()[5] for row in maps if "/dev/shm/" in row}
        os.killpg(process.pid, number)  # as a terminal or a job scheduler does
        # The pipe ends only when every process that inherited it has.
        _, err = process.communicate(timeout=120)
    finally:
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 128 + number, err
    assert f"rlkit resume {tmp_path}" in err
    assert "Traceback" not in err
    assert not any(map(os.path.exists, shared))
    assert rlkit.load(tmp_path, vectorize="dummy").env_steps == lines(tmp_path)[-1]["env_steps"]
