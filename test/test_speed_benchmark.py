"""The speed benchmark reports as it says, and the docs show what it measured."""

import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import pytest

import rlkit

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

from timing import pages, report, results, solving, split
from timing.chart import chart
from timing.rich_env import RichCartPole
from timing.runners import Job
from timing.tasks import TASKS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The benchmark is for Linux.")


def test_the_docs_hold_the_tables_and_the_chart_of_the_committed_results():
    rendered = pages.render(results.FOLDER)
    for path, text in rendered.items():
        assert path.read_text("utf-8") == text, "Run `python benchmarks/speed.py docs`."
    assert all(f"<!-- speed:{name} -->" in "".join(rendered.values()) for name in pages.TABLES)


def saved_rates(path, row, rates):
    figures = {
        name: {"rounds": [{"work": n, "seconds": 1} for n in each], "versions": {}, "note": ""}
        for name, each in rates.items()
    }
    results.merge(path, row, figures)
    return results.read(path)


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


def test_a_profile_charges_a_long_native_call_its_whole_time(monkeypatch):
    signal, ticks = mock.Mock(), []
    monkeypatch.setattr(split, "signal", signal)
    monkeypatch.setattr(split, "_INTERVAL", 1)
    monkeypatch.setattr(split, "perf_counter", lambda: sum(ticks))

    def spend(duration, file):
        """Time passes in one call, and only then does Python handle the timer's signal."""
        ticks.append(duration)
        number, handler = signal.signal.call_args.args
        handler(number, SimpleNamespace(f_code=SimpleNamespace(co_filename=file), f_back=None))

    def advance():
        for _ in range(10):
            spend(1, "/rlkit/env/backends/dummy.py")
        spend(30, "/rlkit/policy/learner.py")

    shares = split.profile(Job(advance, lambda: 0), "/rlkit", 80)["shares"]
    assert (shares["env"], shares["updating"]) == (0.25, 0.75)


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


def test_the_profile_names_files_that_exist():
    package = Path(rlkit.__file__).parent
    names = (*split._UPDATING, *split._SAMPLING, *split._STORING)
    assert all((package / name).exists() for name in names)
    rollout = "/data/collect/rollout.py /data/collector.py"
    stacks = (f"/data/collect/writer.py {rollout}", f"/env/backends/host.py {rollout}", rollout)
    assert [split.part_of(stack) for stack in stacks] == ["storing", "env", "other"]
