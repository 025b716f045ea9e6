"""What is judged by a score also asks that limits on cost are kept."""

import dataclasses
import json

import gymnasium
import pytest

import rlkit
from rlkit.errors import NotLearningWarning
from rlkit.sweeping import Outcome, criteria, tuning
from rlkit.testing import ConstantRewardEnv

SMALL = {"seed": 0, "progress": False, "hidden": (), "capture": False, "num_envs": 1, "epochs": 1}
SMALL |= {"rollout_steps": 10, "eval_episodes": 1, "cost_limit": 5}


class Scripted(gymnasium.Wrapper):
    """One step, with whatever return and cost the test has set."""

    now = 0, 0

    def __init__(self):
        super().__init__(ConstantRewardEnv(length=1))

    def step(self, action):
        obs, _, terminated, truncated, _ = self.env.step(action)
        return obs, float(self.now[0]), terminated, truncated, {"cost": self.now[1]}


def test_the_best_checkpoint_is_the_nearest_to_the_limit_and_then_the_best_within_it(tmp_path):
    trainer = rlkit.train("ppo", Scripted, 0, run_dir=tmp_path, eval_every=10, **SMALL)
    bests = []
    for Scripted.now in [(9, 8), (10, 9), (2, 6), (1, 5), (20, 6), (3, 1), (4, 4)]:
        trainer.step()
        bests.append(json.loads((tmp_path / "checkpoints/best.json").read_text())["return_mean"])
    assert bests == [9, 9, 2, 1, 1, 3, 4]
    trainer.policy.cost_limit, Scripted.now = 2, (0, 2)  # The old best is over this one.
    trainer.step()
    best = json.loads((tmp_path / "checkpoints/best.json").read_text())
    assert (best["return_mean"], best["cost_limits"]) == (0, {"cost": 2})


@pytest.mark.parametrize("eval_every", [None, 10])
@pytest.mark.parametrize(("cost", "reason"), [(5, "target_return"), (6, "steps")])
def test_a_target_counts_only_within_the_limit(eval_every, cost, reason):
    Scripted.now = 9, cost
    trainer = rlkit.train("ppo", Scripted, 20, target_return=1, eval_every=eval_every, **SMALL)
    assert trainer.stop_reason == reason


def test_criteria_and_tuning_rank_a_broken_limit_below_any_score():
    kept = Outcome("ppo", None, 0, None, 1.0, metrics={"cost": 5}, cost_limits={"cost": 5})
    broken = dataclasses.replace(kept, evaluation_return=9.0, metrics={"cost": 6})
    assert criteria.shortfalls({"min_return": 1}, kept) == ()
    assert criteria.shortfalls({"min_return": 1}, broken) == ("cost 6 is over its limit of 5",)
    scores = [tuning._score([each]) for each in (kept, broken)]
    assert scores[0] > scores[1]
    assert tuning._objective(scores[0], [1, 9]) == 1 > tuning._objective(scores[1], [1, 9])


def test_a_report_shows_costs_and_says_which_runs_broke_their_limit(tmp_path):
    for seed, Scripted.now in enumerate([(1, 4), (9, 8)]):
        rlkit.train("ppo", Scripted, 10, run_dir=tmp_path / str(seed), **SMALL | {"seed": seed})
    report = rlkit.report(tmp_path)
    (row,) = report.table()
    assert (row["cost"], row["runs_within_limits"]) == (6, 1)
    assert [each["cost"] for each in report.table("runs")] == [4, 8]
    assert "cost 6.00" in repr(report)
    assert "over its limit on cost in 1 of 2 runs" in report.notes[0]


def test_a_cost_that_is_named_like_a_column_of_a_report_has_one_of_its_own(tmp_path):
    def renamed(info, **_):
        return {"info": {"steps": info["cost"]}} if "cost" in info else None

    Scripted.now, settings = (1, 4), SMALL | {"cost_limit": {"steps": 5}}
    rlkit.train("ppo", Scripted, 10, run_dir=tmp_path, preprocess_fn=renamed, **settings)
    report = rlkit.report(tmp_path)
    for (row,) in (report.table(), report.table("runs")):
        assert (row["steps"], row["info.steps"]) == (10, 4)
    assert "steps 4.00" in repr(report)


def test_a_limit_that_cannot_be_kept_gives_a_warning():
    Scripted.now = 1, 50
    with pytest.warns(NotLearningWarning, match="mean cost of 50, over the limit of 5"):
        rlkit.train("ppo", Scripted, 70, cost_ki=10.0, **SMALL)
