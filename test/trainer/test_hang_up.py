"""A terminal that closes stops a run or a sweep as SIGTERM does: saved."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import rlkit
from test.trainer.toys import hook, make_trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs terminals and SIGHUP")

IN_A_TERMINAL = """
import fcntl, sys, termios, time
from test.trainer.toys import hook, make_trainer

def chatter(trainer, stats):
    if trainer.iteration == 1:
        print("ready", flush=True)
        while not has_closed():
            time.sleep(0.01)
        time.sleep(0.1)
    print("sampled", flush=True)

def has_closed():
    try:
        termios.tcgetattr(0)
    except termios.error:
        return True

fcntl.ioctl(0, termios.TIOCSCTTY, 0)
make_trainer(run_dir=sys.argv[1], progress=True, callbacks=hook(on_sample_end=chatter)).run(1000)
"""


@pytest.fixture
def on_hang_up():
    previous = signal.getsignal(signal.SIGHUP)
    yield lambda action: signal.signal(signal.SIGHUP, action)
    signal.signal(signal.SIGHUP, previous)


def hang_up(trainer, stats):
    if trainer.iteration == 1:
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGHUP)


def test_a_run_whose_terminal_closes_is_saved_though_it_prints(tmp_path):
    window, terminal = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(
        ["env", "--default-signal=HUP", sys.executable, "-c", IN_A_TERMINAL, str(tmp_path)],
        cwd=Path(__file__).parents[2],
        start_new_session=True,
        **streams,
    ) as process:
        os.close(terminal)
        with open(window, "rb", buffering=0) as screen:
            assert any(b"ready" in line for line in screen)
        assert process.wait(60) == 128 + signal.SIGHUP
    assert make_trainer(resume=tmp_path).env_steps == 20


def test_a_second_hang_up_does_not_break_the_save(tmp_path, on_hang_up, monkeypatch):
    monkeypatch.setattr("rlkit.trainer.interrupts._ECHO_SECONDS", -1)
    on_hang_up(signal.SIG_DFL)
    with pytest.raises(SystemExit, match="129"):
        make_trainer(run_dir=tmp_path, callbacks=hook(on_sample_end=hang_up)).run(50)
    assert make_trainer(resume=tmp_path).env_steps == 20
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL


def test_under_nohup_a_run_goes_on(on_hang_up):
    on_hang_up(signal.SIG_IGN)
    assert make_trainer(callbacks=hook(on_sample_end=hang_up)).run(50)["env_steps"] == 50


@pytest.mark.parametrize("number", [signal.SIGTERM, getattr(signal, "SIGHUP", None)])
def test_a_sweep_lets_its_trials_save(tmp_path, on_hang_up, number):
    def end_the_sweep(trainer, result):
        heard = []
        held = signal.signal(signal.SIGTERM, lambda *arguments: heard.append(arguments))
        os.kill(os.getppid(), number)
        while not heard:  # the sweep sends SIGTERM to its trials
            time.sleep(0.01)
        held(*heard[0])

    on_hang_up(signal.SIG_DFL)
    small = {"num_envs": 1, "rollout_steps": 8, "epochs": 1, "capture": False, "steps": 800}
    experiment = {"algorithm": "ppo", "env": "CartPole-v1", **small}
    with pytest.raises(SystemExit, match=str(128 + number)):
        rlkit.sweep(experiment, tmp_path, callbacks=[hook(on_result=end_the_sweep)])
    assert rlkit.load(next(tmp_path.glob("*/*/seed-0")), callbacks=[]).env_steps == 8
    assert signal.getsignal(number) == signal.SIG_DFL
