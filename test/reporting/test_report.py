import base64
import csv
import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

import rlkit
from rlkit.cli import main


def write_run(folder, returns, seed=0, algorithm="PPO", env="Toy-v0", every=10, final=None, **own):
    """Each iteration takes 3 s, of which 1 s is evaluation."""
    folder.mkdir(parents=True)
    config = {"algorithm": f"rlkit:{algorithm}", "env": env, "seed": seed, "hyperparameters": own}
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "progress.jsonl").open("w") as file:
        for i, value in enumerate(returns, 1):
            evaluated = final is not None and i == len(returns)
            record = {
                "env_steps": every * i,
                "return_mean": value,
                "new_episodes": int(value is not None),
                "recent_returns": [each for each in returns[:i] if each is not None],
                "losses": {"loss": 1 / i, "broken": None},
                "metrics": {"agent/a/return": seed},
                "time": {"total": 3.0 * i, "evaluation": 1.0},
                "evaluation": {"env_steps": every * i, "return_mean": final} if evaluated else None,
            }
            print(json.dumps(record), file=file)
    return folder


def columns(rows, *keys):
    return [tuple(row[key] for key in keys) for row in rows]


@pytest.fixture
def runs(tmp_path):
    for seed, (one, other) in enumerate(
        zip([500, 10, 20, 60, 0], [5, 10, 15, 25, 30], strict=True)
    ):
        write_run(tmp_path / f"runs/a{seed}", [None, 0, one], seed, final=one + 1, lr=0.1)
        write_run(tmp_path / f"runs/b{seed}", [None, 0, other], seed, "DQN", final=other + 1)
    return tmp_path / "runs"


def test_scores_and_comparisons_match_hand_computed_values(runs):
    report = rlkit.report(runs)
    rows = columns(report.table("scores"), "method", "runs", "score", "iqm", "mean", "seconds")
    assert rows == [
        ("ppo", 5, "evaluation", 31, 119, 6),
        ("dqn", 5, "evaluation", pytest.approx(53 / 3), 18, 6),
    ]
    # 500 and 60 beat five each, 20 beats three, and 10 beats one and ties with one.
    assert report.table("comparisons")[0]["probability"] == pytest.approx(14.5 / 25)
    assert rlkit.report([runs, runs / "a0"], score="training").table()[0]["iqm"] == 30
    assert report.notes == []


def test_curves_are_interpolated_over_the_stretch_that_all_runs_cover(tmp_path):
    write_run(tmp_path / "a", [0, 10, 20, 30], 0, every=10)
    write_run(tmp_path / "b", [0, 30], 1, every=15)
    report = rlkit.report(tmp_path)
    rows = [row for row in report.table("curves") if row["curve"] == "training"]
    assert columns(rows, "axis", "x", "iqm") == [
        *[("steps", 15, 2.5), ("steps", 20, 10), ("steps", 30, 25)],
        *[("seconds", 2, 0), ("seconds", 4, 20)],
    ]
    assert report.figure("steps").axes[0].lines[-1].get_ydata().tolist() == [2.5, 10, 25]
    assert report.figure("metrics").axes[0].lines[-1].get_ydata().tolist() == [0.5] * 3
    assert "unequal budgets" in report.notes[0]


def test_a_training_curve_shows_the_episodes_of_each_interval_and_does_not_lag(tmp_path):
    log = write_run(tmp_path / "a", [0] * 100) / "progress.jsonl"
    ends = {1: [-21], 2: [-20, -16], 50: [0, None], 99: [8], 100: [12]}
    recent, records = [], [json.loads(line) for line in log.read_text().splitlines()]
    for number, record in enumerate(records, 1):
        recent = recent + (new := ends.get(number, []))
        record.update(recent_returns=recent, new_episodes=len(new), return_mean=-6)
    log.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    report = rlkit.report(tmp_path)
    rows = [row for row in report.table("curves") if row["curve"] == "training"]
    assert columns(rows, "x", "iqm")[:3] == [(20, -19), (500, 0), (1000, 10)]
    assert report.table("runs")[0]["training_return"] == -6


def test_runs_are_pooled_only_if_they_differ_by_seed_alone(tmp_path):
    for name, seed, lr in [("a", 0, 0.1), ("b", 1, 0.1), ("c", 0, 0.2), ("d", 0, 0.2)]:
        write_run(tmp_path / name, [1], seed, lr=lr)
    report = rlkit.report(tmp_path)
    assert columns(report.table(), "method", "runs") == [("ppo lr=0.1", 2), ("ppo lr=0.2", 2)]
    assert report.notes == ["ppo lr=0.2 on Toy-v0 repeats a seed, so its interval is too narrow."]


def test_evaluation_and_training_returns_are_never_mixed(runs):
    write_run(runs / "c", [1, 2, 3], 0, "A2C")
    report = rlkit.report(runs)
    assert {row["score"] for row in report.table()} == {"training"}
    assert f"training returns, because the log of {runs / 'c'} has no" in report.notes[0]
    with pytest.raises(ValueError, match="c has no final evaluation return"):
        rlkit.report(runs, score="evaluation")


def test_several_envs_also_get_a_mean_probability(tmp_path):
    for env, one, other in [("A-v0", 2, 1), ("B-v0", 5, 5)]:
        write_run(tmp_path / env / "1", [one], env=env)
        write_run(tmp_path / env / "2", [other], env=env, algorithm="DQN")
    rows = columns(rlkit.report(tmp_path).table("comparisons"), "env", "probability")
    assert rows == [("A-v0", 1), ("B-v0", 0.5), ("all envs", 0.75)]


def test_a_resaved_or_growing_log_is_read_and_a_damaged_one_is_named(runs):
    expected = rlkit.report(runs).table()
    log = runs / "a0/progress.jsonl"
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n\r\n") + b'{"env_st')
    assert rlkit.report(runs).table() == expected
    log.write_text("{\n" + log.read_text())
    report = rlkit.report(runs)
    assert report.table()[0]["runs"] == 4
    assert report.notes == [f"{log.parent} was left out: line 1 of its progress.jsonl is not JSON."]


def test_names_stay_text_in_the_page_the_figures_and_the_tables(runs, tmp_path):
    names = ["<script>alert(1)</script>", "=1+1", "_$x^$ & 日本"]
    report = rlkit.report(dict(zip(names, [runs / "a0", runs / "a1", runs / "b0"], strict=True)))
    report.save(tmp_path / "a.html")
    page, tags, texts = (tmp_path / "a.html").read_text("utf-8"), set(), set()
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.add
    parser.feed(page)
    assert "script" not in tags and texts >= set(names)
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 6 and all(each.startswith("data:image/svg") for each in sources)
    first = ElementTree.fromstring(base64.b64decode(sources[0].partition(",")[2]))
    assert set(first.itertext()) >= set(names)
    report.save(tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8") as file:
        assert [row["method"] for row in csv.DictReader(file)] == [names[0], "'=1+1", names[2]]


def test_the_command_writes_figures_and_tables(runs, tmp_path, capsys):
    for name, start in [("a.png", b"\x89PNG"), ("b/a.PDF", b"%PDF"), ("a.csv", b"env,method,runs")]:
        words = [f"mine={runs}", "--out", str(tmp_path / name), "--part", "scores"]
        assert main(["report", *words]) == 0
        assert (tmp_path / name).read_bytes().startswith(start)
    assert "mine algorithm=rlkit:PPO lr=0.1" in capsys.readouterr().out


def test_wrong_requests_say_why(runs, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match="no run in or under"):
        rlkit.report([runs, tmp_path / "empty"])
    with pytest.raises(ValueError, match=r"must end in \.html"):
        rlkit.report(runs, tmp_path / "a.docx")
    with pytest.raises(ValueError, match="no table 'steps'"):
        rlkit.report(runs).save(tmp_path / "a.csv", "steps")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        rlkit.report(runs, tmp_path / "a.html")
    rlkit.report(runs, tmp_path / "a.csv")
    assert [path.name for path in tmp_path.glob("a.*")] == ["a.csv"]


def test_a_report_does_not_wait_for_torch(runs):
    code = "import sys; from rlkit.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code, "report", runs], text=True).split()
    assert "ppo" in words and "torch" not in words
