"""The run folders in `version_1` were written once, by 32 steps of 64. Never write them again."""

import json
import shutil
import warnings
from pathlib import Path

import pytest

import rlkit
from rlkit.cli import main

FOLDERS = Path(__file__).with_name("version_1")


@pytest.mark.parametrize(
    ("name", "weights", "updates"), [("ppo", 0.924472, (4, 8)), ("dqn", 0.674421, (6, 14))]
)
def test_a_run_folder_of_version_1_resumes_exactly_and_is_reported(
    tmp_path, name, weights, updates
):
    folder = shutil.copytree(FOLDERS / name, tmp_path / name)
    policy = rlkit.load_policy(folder)
    total = sum(each.sum().item() for each in policy.actor.parameters())
    assert (total, policy.gradient_steps) == (pytest.approx(weights, abs=1e-5), updates[0])
    (row,) = rlkit.report(folder).table("runs")
    assert (row["method"], row["steps"], row["evaluation_return"]) == (name, 32, 6)

    with warnings.catch_warnings(action="error", category=rlkit.InexactResumeWarning):
        assert main(["resume", str(folder), "--steps", "64"]) == 0
    records = [json.loads(line) for line in (folder / "progress.jsonl").read_text().splitlines()]
    assert [record["env_steps"] for record in records] == [16, 32, 48, 64]
    # Each of the two envs has taken 32 steps, in episodes of 6.
    assert (records[-1]["gradient_steps"], records[-1]["episodes"]) == (updates[1], 10)
    assert records[-1].keys() >= records[0].keys()
