from functools import partial

import numpy as np
import pytest
from pettingzoo import ParallelEnv

import rlkit
from test.multiagent.envs import BOX, TWO, Copies, number, tic_tac_toe
from test.trainer.test_metrics import Errands, Fixed

SMALL = {"num_envs": 2, "rollout_steps": 8, "epochs": 1, "capture": False, "progress": False}


class Higher(ParallelEnv):
    """Both name 0 or 1, and the higher number wins 1. The other gets `other` times that."""

    metadata = {"name": "higher"}  # noqa: RUF012
    possible_agents = ("a", "b")

    def __init__(self, other=-1):
        self.other = other

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return TWO

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return {agent: number(0) for agent in "ab"}, {"a": {}, "b": {}}

    def step(self, actions):
        lead, self.agents = int(actions["a"]) - int(actions["b"]), []
        ends = dict.fromkeys("ab", True), dict.fromkeys("ab", False), {"a": {}, "b": {}}
        return {agent: number(0) for agent in "ab"}, {"a": lead, "b": self.other * lead}, *ends


def against_random(env, action, **keywords):
    policies = {"main": None, "fixed": lambda obs: action}
    mapping = {"a": "fixed", "b": "fixed"}
    trainer = rlkit.train("ppo", env, 0, policies=policies, policy_mapping=mapping, **keywords)
    return trainer.evaluate(200).metrics


@pytest.mark.parametrize(("action", "wins", "losses"), [(1, 0.5, 0), (0, 0, 0.5)])
def test_a_zero_sum_game_is_also_played_against_chance_in_every_seat(action, wins, losses):
    metrics = against_random(Higher, action, seed=0)
    assert len(metrics["against_random/return"]) == 400
    assert metrics["against_random/win_rate"].mean() == pytest.approx(wins, rel=0.2)
    assert metrics["against_random/loss_rate"].mean() == pytest.approx(losses, rel=0.2)
    for seat in "ab":
        mean = metrics[f"against_random/{seat}/return"].mean()
        assert mean == pytest.approx(wins - losses, abs=0.12)


def test_other_games_are_played_against_chance_only_on_request():
    shared = partial(Higher, 1)
    assert "against_random/return" not in against_random(shared, 1, seed=0)
    assert "against_random/return" in against_random(shared, 1, score="against_random/win_rate")
    assert "against_random/return" not in against_random(Higher, 1, eval_against_random=False)
    with pytest.raises(ValueError, match="need a PettingZoo env"):
        rlkit.train("ppo", Fixed, 0, eval_against_random=True).evaluate()


def test_self_play_stops_and_is_reported_by_its_play_against_chance(tmp_path):
    keywords = {"eval_every": 16, "eval_episodes": 50, "run_dir": tmp_path, "lr": 0.01, **SMALL}
    trainer = rlkit.train("ppo", Higher, 2_000, seed=0, target_return=0.3, **keywords)
    evaluation = trainer.result["evaluation"]
    assert (trainer.stop_reason, evaluation["return_mean"]) == ("target_return", 0)
    (row,) = rlkit.report(tmp_path).table()
    assert row["iqm"] == evaluation["metrics"]["against_random/return"] >= 0.3


def test_a_target_in_a_zero_sum_game_needs_evaluation_or_a_score():
    with pytest.raises(ValueError, match=r"zero-sum game.*eval_every"):
        rlkit.train("ppo", Higher, 64, seed=0, target_return=0, eval_every=None, **SMALL)
    for env, score in ((Higher, "agent/a/return"), (partial(Higher, 1), None)):
        keywords = {"target_return": -5, "eval_every": None, "score": score, **SMALL}
        assert rlkit.train("ppo", env, 64, seed=0, **keywords).stop_reason == "target_return"


class Teams(Higher):
    """Each of a and b has a partner who shares its reward. "spare" never takes part."""

    possible_agents = ("a", "b", "with_a", "with_b", "spare")

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents[:4])
        return {agent: number(0) for agent in self.agents}, {}

    def step(self, actions):
        pay = super().step(actions)[1]
        rewards = {agent: pay[agent[-1]] for agent in actions}
        return dict.fromkeys(actions, number(0)), rewards, dict.fromkeys(actions, True), {}, {}


def test_a_team_wins_together_and_an_absent_agent_has_no_result():
    metrics = rlkit.train("ppo", Teams, 0, seed=0, **SMALL).evaluate(20).metrics
    returns = metrics["against_random/return"]
    assert len(returns) == 4 * 20 and {-1, 1} <= set(returns)
    assert metrics["against_random/win_rate"].tolist() == (returns > 0).tolist()
    assert metrics["against_random/loss_rate"].tolist() == (returns < 0).tolist()


class Forbidden(Higher):
    """Action 1 is illegal, as `info["legal"]` says."""

    def reset(self, seed=None, options=None):
        return super().reset()[0], {agent: {"legal": np.array([1, 0])} for agent in "ab"}


def test_random_opponents_read_masks_where_the_learner_does():
    policies = {"a": None, "b": lambda obs: 0}
    keywords = {"mask_key": "info.legal", "eval_against_random": True, **SMALL}
    trainer = rlkit.train("ppo", Forbidden, 0, policies=policies, **keywords)
    assert not trainer.evaluate(20).metrics["against_random/return"].any()


def test_random_opponents_keep_to_legal_moves_and_repeat():
    mapping = rlkit.multiagent.SelfPlay(every=16)
    trainer = rlkit.train("ppo", tic_tac_toe, 32, seed=0, policy_mapping=mapping, **SMALL)
    first, second = (trainer.evaluate(20).metrics["against_random/return"] for _ in range(2))
    assert first.tolist() == second.tolist()
    assert {-1, 1} <= set(first)


@pytest.mark.parametrize("workers", [0, 2])
def test_infos_of_many_agents_are_measured_across_a_resume(workers):
    env = partial(Copies, (Errands, Errands))
    keywords = {"info_metrics": ["cost"], "num_workers": workers, **SMALL}
    with rlkit.train("ppo", env, 16, seed=0, **keywords) as first:
        saved = first.save()
    with rlkit.load(saved, env=env) as second:
        metrics = second.step()["metrics"]
    assert (metrics["cost"], metrics["success_rate"]) == (30, 0.5)
    assert metrics["agent/agent_1/success_rate"] == 0.5


def test_ppo_keeps_exploring_in_a_game_of_turns_unless_told_otherwise():
    def entropy_weight(env, **keywords):
        with rlkit.train("ppo", env, 0, num_envs=1, **keywords) as trainer:
            return trainer.policy["shared"].entropy_weight

    assert entropy_weight(tic_tac_toe) == 0.2
    assert entropy_weight(tic_tac_toe, entropy_weight=0.0) == entropy_weight(Higher) == 0
