"""The scaling model against values worked out by hand, and its page against its results."""

import importlib
import json
from dataclasses import replace
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def model(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("scaling_model")


@pytest.fixture
def work(model):
    costs = {"sampling": 24, "intake": 2, "shared": 6, "fixed": 0.5, "updates": 2}
    return model.Workload(100, **costs, reductions=3, reduced_bytes=1000, background=False)


@pytest.mark.parametrize(
    ("changes", "split", "seconds", "limit"),
    [
        ({}, (1, 4), 6 + 2 + 6 + 1, "arithmetic"),
        ({}, (1, 0), 24 + 6 + 1, "sampling"),
        # Each of two updates has 3 x 0.1 x 3 of latency, and 1000 x 0.001 x 1.5 for its bytes.
        ({}, (4, 8), 3 + 0.5 + 1.5 + 1 + 2 * (0.9 + 1.5), "reductions"),
        ({}, (4, 8, True), 3 + 0.5 + 1.5 + (1 + 4.8) / 4, "sampling"),
        ({"updates": None}, (4, 8), 3 + 0.5 + 1.5 + (0.5 + 2.4) / 8, "sampling"),
        ({"background": True}, (1, 2), 12, "sampling"),
        ({"background": True}, (1, 3), 9, "arithmetic"),
        ({"background": True}, (2, 0), 12 + 3 + 1 + 2 * (0.3 + 1), "sampling"),
    ],
)
def test_a_fragment_takes_the_time_worked_out_by_hand(model, work, changes, split, seconds, limit):
    found = model.estimate(replace(work, **changes), model.Network(0.1, 0.001), *split)
    assert (found.steps_per_second, found.limit) == (pytest.approx(100 / seconds), limit)


def test_the_best_split_takes_no_cores_that_it_cannot_use(model, work):
    work, slow = replace(work, background=True), model.Network(10, 0)
    assert model.best_split(work, slow, 3)[:3] == (1, 2, 100 / 12)
    assert model.best_split(work, slow, 64)[:3] == (1, 3, 100 / 9)
    assert model.saturation(work, slow) == (4, "arithmetic")
    # With free reductions, 2 + 6 take max(4, 5), and 4 + 4 take max(6, 3), and 8 + 0 take 4.75.
    assert model.best_split(work, model.Network(0, 0), 8)[:3] == (8, 0, 100 / 4.75)
    assert model.saturation(replace(work, updates=None), model.Network(0, 0)) is None


def test_an_update_is_split_into_what_learners_share_and_what_each_pays(model):
    row = {"sampling": 1, "broadcast": 2, "fragment": 3, "update_alone": 10, "update_shared": 3}
    row |= {"updates": 4, "is_one_batch": False, "reductions": 1, "reduced_bytes": 8}
    found = importlib.import_module("workers").workload(row | {"background": True}, 0.5)
    assert found == model.Workload(256, 129, 5, 8 * 4, 2, 4, 1, 8, True)


def test_the_page_shows_the_results(model):
    workers = importlib.import_module("workers")
    page = (ROOT / "docs" / "workers.md").read_text("utf-8")
    tables = workers.tables(json.loads(workers.SAVED.read_text()))
    assert list(tables) == ["measured", "estimated"]
    for mark, text in tables.items():
        assert f"<!-- {mark} -->\n{text}\n<!-- end -->" in page
