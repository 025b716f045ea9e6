"""What the benchmarks share: their command lines, and their files of results."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

import parts
from files import read_json


def first(seeds):
    return seeds


def second(seeds):
    return len(seeds)


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["benchmark", *words])
        parts.run_parts("", (first, second), 2, "saved.json")
        return read_json(tmp_path / "new" / "saved.json")

    monkeypatch.setattr(parts, "RESULTS", tmp_path / "new")
    return run


def test_all_parts_run_by_default_and_a_named_one_replaces_only_its_result(run):
    assert run() == {"first": [0, 1], "second": 2}
    assert run("second", "--seeds", "3") == {"first": [0, 1], "second": 3}


def test_an_unknown_part_is_refused_before_any_runs(run, capsys):
    with pytest.raises(SystemExit):
        run("first", "third")
    printed = capsys.readouterr()
    assert "there is no part 'third'; there are first, second" in printed.err and not printed.out
