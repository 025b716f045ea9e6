"""benchmarks/offline.py keeps what it has done, and the docs show what was measured."""

import importlib
import json
from pathlib import Path

import pytest

from rlkit.policy import algorithms

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "offline"


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("offline")


def test_a_second_run_keeps_the_dataset_and_the_finished_seeds(offline, tmp_path, monkeypatch):
    monkeypatch.setitem(offline.DATASETS, "tiny", offline.Recipe("CartPole-v1", (0, 1), 2))
    monkeypatch.setattr(offline, "SEEDS", 1)
    row = offline.Row("bc", "tiny", 1)
    offline.run(row, tmp_path, tmp_path)
    offline.add_run(row, tmp_path, 0, {"score": -1})
    monkeypatch.setattr(offline, "SEEDS", 2)
    monkeypatch.delattr(offline, "record")
    offline.run(row, tmp_path, tmp_path)
    first, second = (run["score"] for run in offline.read(row, tmp_path)["runs"].values())
    assert first == -1 and second > 0


def test_the_docs_hold_the_tables_of_the_committed_results(offline):
    page = (ROOT / "docs" / "offline.md").read_text("utf-8")
    assert offline.table(offline.ROWS, RESULTS) in page, "Run `python benchmarks/offline.py docs`."
    speed = json.loads((RESULTS / "speed.json").read_text("utf-8"))
    assert importlib.import_module("offline_speed").table(speed) in page


def test_every_built_in_algorithm_that_needs_a_dataset_has_a_row(offline):
    built_in = {n: cls for n, cls in algorithms().items() if cls.__module__.startswith("rlkit.")}
    needy = {name for name, cls in built_in.items() if cls.needs_dataset}
    assert needy <= {row.algorithm for row in offline.ROWS}
