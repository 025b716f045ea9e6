"""Each missing extra gives the command that installs it.

`scripts/check-install` also runs this file alone, where the packages are really absent.
"""

import configparser
import importlib.util
import sys
from pathlib import Path

import pytest

import rlkit
from rlkit.cli import main

# By extra: a package of it, and a command line that needs it.
USES = {
    "atari": ("ale_py", "train ppo ALE/Pong-v5"),
    "envpool": ("envpool", "train ppo envpool:Pong-v5"),
    "multiagent": ("pettingzoo", "train ppo my_game:make_env"),
    "offline": ("h5py", "record {run} a.hdf5 --episodes 1"),
    "onnx": ("onnx", "export {run} a.onnx"),
    "plot": ("matplotlib", "report {run} --out a.html"),
    "ray": ("ray", "train ppo CartPole-v1 --vectorize ray"),
    "tune": ("optuna", "tune ppo CartPole-v1 --out a.toml --run-dir tuning"),
    "video": ("imageio_ffmpeg", "eval {run} --video a.mp4"),
    "wandb": ("wandb", "train ppo CartPole-v1 --wandb mine"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extras") / "run"
    small = {"num_envs": 1, "rollout_steps": 64, "epochs": 1, "capture": False, "progress": False}
    rlkit.train("ppo", "CartPole-v1", steps=64, seed=0, run_dir=folder, **small).close()
    return folder


@pytest.mark.parametrize("extra", USES)
def test_a_missing_extra_gives_its_install_command(extra, run, tmp_path, monkeypatch, capsys):
    package, line = USES[extra]
    if importlib.util.find_spec(package):
        for name in {package, *(name for name in sys.modules if name.startswith(f"{package}."))}:
            monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_game.py").write_text("import pettingzoo")
    assert main([word.format(run=run) for word in line.split()]) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert f'needs the extra `{extra}`: run `pip install ".[{extra}]"` in a clone of rlkit' in last


def test_every_extra_for_users_is_tried_above():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg", "utf-8")
    assert set(setup["options.extras_require"]) - {"dev", "docs"} == set(USES)
