"""An experiment that a module holds, by `--import`."""

import json
import sys
from pathlib import Path

import pytest

from rlkit.cli import main

MODULE = """
from pathlib import Path

import rlkit
from test.trainer.toys import Ticks

Path("imported").touch()
callbacks = "no part of the experiment"


class Mark(rlkit.Callback):
    def on_result(self, trainer, result):
        trainer.add_metric("mark", 3)


experiment = {
    "algorithm": "a2c", "env": lambda: Ticks(4), "steps": 8, "num_envs": 1, "rollout_steps": 8,
    "capture": False, "callbacks": [Mark()], "lr": lambda steps: 0.25, "eval_episodes": 1, MORE
}
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda more="": Path("my_study.py").write_text(MODULE.replace("MORE", more))
    sys.modules.pop("my_study", None)


def last_record(folder):
    return json.loads(Path(folder, "progress.jsonl").read_text().splitlines()[-1])


def test_train_runs_it_under_the_flags_and_resume_takes_its_code(write, capsys):
    write()
    assert (
        main(["train", "--import", "my_study", "--progress", "--steps", "16", "--run-dir=a"]) == 0
    )
    Path("imported").unlink()
    del sys.modules["my_study"]
    assert main(["resume", "a", "--steps=24"]) == 1
    assert "needs it back" in capsys.readouterr().err and not Path("imported").exists()
    assert main(["resume", "a", "--steps=24", "--import=my_study"]) == 0
    record = last_record("a")
    assert (record["env_steps"], record["return_mean"], record["metrics"]) == (24, 4, {"mark": 3})
    assert record["schedules"]["lr"] == 0.25
    assert main(["eval", "a", "--import=my_study"]) == 0


def test_sweep_runs_its_grid_in_a_folder_of_its_name(write, capsys):
    write('"grid": {"gamma": [0.5, 0.6]}')
    assert main(["train", "--import", "my_study"]) == 2
    assert "rlkit sweep --import my_study" in capsys.readouterr().err
    assert main(["sweep", "--import", "my_study", "--grid", "gamma", "0.7", "0.8", "--jobs=1"]) == 0
    folders = sorted(Path("runs/my_study").glob("*/*/seed-0"))
    assert [each.parent.name for each in folders] == ["a2c,gamma=0.7", "a2c,gamma=0.8"]
    assert last_record(folders[0])["metrics"] == {"mark": 3}


def test_a_python_file_is_not_run_without_import(write, capsys):
    write()
    assert main(["sweep", "my_study.py"]) == 2
    assert "--import my_study" in capsys.readouterr().err and not Path("imported").exists()


def test_a_flag_of_weights_and_biases_needs_its_project(capsys):
    assert main(["train", "ppo", "CartPole-v1", "--wandb-checkpoints"]) == 2
    assert "no effect without --wandb" in capsys.readouterr().err
