import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import rlkit
from rlkit.cli import main
from test.multiagent.support import same, weights

GAME = "test.multiagent.doomed_game"
TRAIN = (
    f"train ppo {GAME}:make_env --import {GAME} --steps 84 --seed 0 --num-envs 2 --hidden 8 "
    "--rollout-steps 7 --epochs 1 --checkpoint-every 28 --eval-every none --no-capture "
    "--no-progress --run-dir"
).split()


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGKILL")
@pytest.mark.parametrize(("name", "saved_at"), [("SIGINT", 56), ("SIGKILL", 28)])
def test_self_play_resumes_exactly_after_a_signal(tmp_path, capsys, name, saved_at):
    broken, whole = str(tmp_path / "broken"), str(tmp_path / "whole")
    ended = subprocess.run(
        [sys.executable, "-m", "rlkit", *TRAIN, broken],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GAME_SIGNAL": name},
        stderr=subprocess.PIPE,
        text=True,
        timeout=300,
        # A test runner in the background ignores Ctrl-C, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    newest = max(Path(broken, "checkpoints").glob("step-*.ckpt"), default=None)
    assert newest and newest.name == f"step-{saved_at:010}.ckpt", ended.stderr
    resume = ["resume", broken, "--import", GAME, "--env", f"{GAME}:make_env"]
    if name == "SIGINT":
        assert ended.stderr.endswith(f"Go on with: rlkit {shlex.join(resume)}\n")
    assert main(resume) == main([*TRAIN, whole]) == 0
    resumed, unbroken = rlkit.load_policy(broken), rlkit.load_policy(whole)
    assert resumed.ids == ("shared", "shared_v5", "shared_v6")
    assert same(weights(resumed), weights(unbroken))
    assert resumed.policy_mapping.pool == unbroken.policy_mapping.pool
    out = capsys.readouterr().out
    assert "\n  agent/player_1/return " in out and "\n  self_play/win_rate " in out
