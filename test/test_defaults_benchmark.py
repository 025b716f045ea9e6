"""The tasks of benchmarks/defaults.py are sound, and its runner and tables are right."""

import dataclasses
import sys
from collections import Counter
from pathlib import Path

import pytest

import rlkit.testing
from rlkit.experiment.env_ids import family

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

import defaults
from scores.results import read, write
from unseen import worker
from unseen.catalogue import SPLITS, TASKS, Row
from unseen.report import table
from unseen.scoring import mean_return, measure_references, read_references, score

BY_NAME = {task.name: task for task in TASKS}
OWN = [task.name for task in TASKS if not isinstance(task.env, str)]


@pytest.mark.parametrize("name", OWN)
def test_own_envs_pass_the_env_check(name):
    report = rlkit.testing.check_env(BY_NAME[name].env, steps=250)
    assert report.ok, str(report)


@pytest.mark.parametrize("name", OWN)
def test_good_policies_beat_random_play(name):
    measured = measure_references(dataclasses.replace(BY_NAME[name], episodes=2))
    assert measured["good"] > measured["random"]


@pytest.mark.parametrize("name", OWN)
def test_good_policies_score_one_against_the_stored_references(name):
    task = BY_NAME[name]
    value = mean_return(task, task.good_action)
    assert score(value, read_references()[name]) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("split", SPLITS)
def test_each_split_is_balanced_and_has_references(split):
    tasks = [task for task in TASKS if task.split == split]
    assert Counter(task.actions for task in tasks) == {"Discrete": 3, "Box": 3}
    assert sum(task.name in OWN for task in tasks) == 3
    assert {task.name for task in tasks} <= read_references().keys()


def test_no_task_has_a_preset():
    presets = (Path(rlkit.__file__).parent / "experiment" / "presets").glob("*.toml")
    text = "".join(path.read_text("utf-8") for path in presets)
    for env in (task.env for task in TASKS if task.name not in OWN):
        assert family(env) is None
        assert env.partition(":")[2] not in text


def test_the_table_has_medians_over_seeds_and_then_over_tasks(tmp_path):
    returns = {
        ("dqn", "inventory"): [-100, 50, 300],
        ("sac", "thermostat"): [0, 200],
        ("sac", "battery"): [-120],
        ("sac", "swingup"): [],
        ("sac", "reactor"): [80],
    }
    rows = []
    for (algorithm, name), values in returns.items():
        rows += [Row(library, algorithm, BY_NAME[name], 10) for library in ("sb3", "rlkit")]
        runs = {
            str(i): {"return": v, "cpu_seconds": 10 * len(values)} for i, v in enumerate(values)
        }
        write(rows[-1], tmp_path, {"settings": {}, "runs": runs})
    references = {name: {"random": -100, "good": 100} for name in BY_NAME}
    tuning, held_out = table(rows, tmp_path, references).split("\n\n")
    assert tuning.splitlines() == [
        "| Tuning task | DQN or SAC: rlkit |",
        "|---|---|",
        "| inventory | 0.75 |",
        "| thermostat | 1.00 |",
        "| battery | -0.10 |",
        "| swingup | not run |",
        "| **Median** | **0.75** (3 of 4 tasks) |",
        "| **Minimum** | **-0.10** (3 of 4 tasks) |",
        "| CPU seconds of a run | 20 |",
        "| Seeds | 1 to 3 |",
    ]
    assert "| **Median** | **0.90** |" in held_out


def test_only_missing_failed_and_outdated_seeds_are_run(tmp_path, monkeypatch):
    row, seen = Row("rlkit", "ppo", BY_NAME["admission"], 64), []

    def launch(python, row, seed, keywords):
        seen.append(seed)
        return None if len(seen) == 2 else {"return": 0.5, "cpu_seconds": 1}

    monkeypatch.setattr(defaults, "launch", launch)
    assert defaults.run([row], [0, 1], tmp_path, {}) == ["rlkit-ppo-admission, seed 1"]
    assert defaults.run([row], [0, 1, 2], tmp_path, {}) == []
    assert seen == [0, 1, 1, 2]
    defaults.run([row], [0], tmp_path, {"gamma": 0.5})
    result = read(row, tmp_path)
    assert (list(result["runs"]), result["settings"]["gamma"]) == (["0"], 0.5)


def test_a_run_reports_its_return_and_steps():
    task = dataclasses.replace(BY_NAME["battery"], episodes=1)
    keywords = {"num_envs": 2, "rollout_steps": 32, "capture": False}
    done = worker.train(Row("rlkit", "ppo", task, 64), 0, keywords)
    assert done["steps"] == 64
    assert abs(done["return"]) < 50


@pytest.mark.parametrize(
    "flags",
    [["--set", "lr=1"], ["--steps", "9"], ["--set", "lr=1", "--scratch", str(defaults.PUBLISHED)]],
)
def test_tuning_cannot_write_to_the_published_results(flags, capsys):
    with pytest.raises(SystemExit):
        defaults.parse(["run", *flags])
    assert "--scratch" in capsys.readouterr().err.splitlines()[-1]


def test_a_missing_package_is_named():
    task = dataclasses.replace(BY_NAME["cards"], env="no_such_package:Env-v0")
    with pytest.raises(ModuleNotFoundError, match="pip install no_such_package"):
        task.check_installed()
