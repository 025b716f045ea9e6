"""benchmarks/learning.py stops and resumes, and the docs show what it measured."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import rlkit

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

import learning
from scores.catalogue import FROM_DATASETS, Row

ROOT = Path(__file__).parents[1]
ROW = Row("pg", "CartPole-v1", 512, 450, 2, {"rollout_steps": 16, "capture": False})


def test_a_stopped_run_goes_on_to_the_same_results(tmp_path, monkeypatch):
    learning.run(ROW, tmp_path / "unbroken", tmp_path / "work")
    results, run = tmp_path / "results", rlkit.Trainer.run

    def stop_in_the_second_seed(trainer, steps):
        if trainer.run_dir.name == "0":
            return run(trainer, steps)
        run(trainer, steps // 2)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rlkit.Trainer, "run", stop_in_the_second_seed)
        learning.run(ROW, results, tmp_path / "work")
    assert "(short) (1 of 2 seeds)" in learning.table([ROW], results)
    starts, start = [], learning.start
    monkeypatch.setattr(learning, "start", lambda *a, **k: starts.append(k) or start(*a, **k))
    learning.run(ROW, results, tmp_path / "work")
    assert not any("run_dir" in keywords for keywords in starts)
    resumed, unbroken = (learning.read(ROW, each) for each in (results, tmp_path / "unbroken"))
    runs = [*resumed["runs"].values(), *unbroken["runs"].values()]
    assert [run.pop("seconds", None) is None for run in runs] == [False, True, False, False]
    assert resumed == unbroken
    assert ElementTree.fromstring(learning.curves([ROW], results)).findall(".//{*}polyline")


def test_results_of_another_preset_are_replaced(tmp_path):
    old = {"settings": {"lr": 9}, "runs": {"0": {"score": 999}, "1": {"score": 999}}}
    (tmp_path / f"{ROW.stem}.json").write_text(json.dumps(old))
    learning.run(ROW, tmp_path, tmp_path / "work")
    assert all(run["score"] <= 500 for run in learning.read(ROW, tmp_path)["runs"].values())


def test_a_row_without_results_says_so(tmp_path):
    assert "| not run |" in learning.table([ROW], tmp_path)


def test_the_docs_hold_the_table_of_the_committed_results():
    results = ROOT / "benchmarks" / "results" / "learning"
    page = (ROOT / "docs" / "algorithms.md").read_text("utf-8")
    for table in (learning.table, learning.mujoco_table):
        assert table(learning.ROWS, results) in page, "Run `python benchmarks/learning.py docs`."


def test_every_built_in_algorithm_has_a_row():
    presets = {path.stem for path in (ROOT / "rlkit" / "experiment" / "presets").glob("*.toml")}
    presets.remove("mappo")  # It needs many agents, and so is in benchmarks/multiagent.py.
    assert presets == {row.algorithm for row in learning.ROWS} | FROM_DATASETS.keys()
