"""The speed benchmark reports as it says, and the docs show what it measured."""

import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

from files import read_json
from timing import pages, report, results, solving
from timing.chart import chart
from timing.rich_env import RichCartPole
from timing.tasks import TASKS
from timing.workloads import WORKLOADS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The benchmark is for Linux.")


def test_the_docs_hold_the_tables_and_the_chart_of_the_committed_results():
    rendered = pages.render(results.FOLDER)
    for path, text in rendered.items():
        assert path.read_text("utf-8") == text, "Run `python benchmarks/speed.py docs`."
    assert all(f"<!-- {name} -->" in "".join(rendered.values()) for name in pages.TABLES)


def saved_rates(path, row, rates):
    figures = {
        name: {"rounds": [{"work": n, "seconds": 1} for n in each], "versions": {}, "note": ""}
        for name, each in rates.items()
    }
    results.merge(path, row, figures)
    return read_json(path)


def test_a_ratio_is_that_of_the_median_round_against_the_fastest_peer(tmp_path):
    rates = {"rlkit": [28, 29, 40], "sb3": [1] * 3, "sbx": [2] * 3, "tianshou": [1] * 3}
    saved = saved_rates(tmp_path / "rows.json", "dqn", rates)
    assert "| 29 (28–40) | 14.5 (14–20) |" in report.workloads(saved)
    assert "14.5 × SBX" in "".join(ElementTree.fromstring(chart(saved)).itertext())


def test_the_rich_env_has_the_dynamics_and_inputs_of_the_plain_one(tmp_path):
    rich, plain = RichCartPole(), RichCartPole(plain=True)
    rich.reset(seed=0), plain.reset(seed=0)
    (parts, *_, info), (obs, *_, nothing) = rich.step(1), plain.step(1)
    assert [*parts["cart"], *parts["pole"]] == [*obs] and parts in rich.observation_space
    assert len(info) == 4 and "action_mask" in info and not nothing
    rates = {"rlkit": [20_000], "rlkit:plain": [25_000]}
    saved = saved_rates(tmp_path / "rows.json", "dqn-rich", rates)
    assert "| `dqn-rich` | 40.0 | 50.0 | 1.25 (1.25–1.25) |" in report.rich(saved)


def test_the_limit_is_the_time_of_the_env_and_the_arithmetic(tmp_path):
    rates = {"rlkit": [20_000], "envs": [100_000], "peak": [50_000]}
    saved = saved_rates(tmp_path / "rows.json", "dqn", rates)
    assert "| `dqn` | 50.0 | 10.0 | 20.0 | 60% |" in report.limits(saved)
    # 4 * 64 + 64 * 64 + 64 * 2 weights act once, and pass 4 times over 16 sampled rows.
    assert WORKLOADS["dqn"].multiply_adds == 4480 * (1 + 4 * 16)


def test_each_number_of_cores_is_compared_with_its_like(tmp_path):
    rates = {"rlkit": [100], "rlkit:2": [180], "sb3": [50], "sb3:2": [60]}
    saved = saved_rates(tmp_path / "rows.json", "sac-256", rates)
    assert "| 1.8 (1.8–1.8) | 2 (2–2) | 3 (3–3) |" in report.cores(saved)


def test_solving_goes_on_from_the_saved_seeds(tmp_path, monkeypatch):
    path, task, asked = tmp_path / "solve.json", TASKS["CartPole-v1"], []

    def solve(task, entrant, seed):
        asked.append(seed)
        if asked == [0, 1, 2]:
            raise KeyboardInterrupt
        return {"seed": seed}

    monkeypatch.setattr(solving, "solve", solve)
    with pytest.raises(KeyboardInterrupt):
        solving.run(path, task, ["sb3"], again=False)
    solving.run(path, task, ["sb3"], again=False)
    assert asked == [0, 1, 2, 2, 3, 4]
    assert results.entrants_here(path, task.env)["sb3"]["runs"] == [{"seed": n} for n in range(5)]
