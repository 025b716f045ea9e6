"""Estimates for saved runs, on the command line, and as the score of an offline run."""

import json

import gymnasium
import pytest
from gymnasium.spaces import Discrete

import rlkit
from rlkit.cli import main
from rlkit.offline import estimate, write_dataset
from rlkit.testing import RandomEnv
from test.offline.test_estimating import corridor

SMALL = {"hidden": (8,), "lr": 0.03, "seed": 0, "capture": False, "progress": False}


def test_a_run_lends_its_time_limit_and_its_way_of_acting(tmp_path, capsys):
    keywords = {"env_kwargs": {"max_episode_steps": 3}, "eval_deterministic": False}
    with rlkit.train("ppo", "FrozenLake-v1", 0, **keywords, **SMALL) as trainer:
        trainer.save(saved := tmp_path / "run.ckpt")
        env = gymnasium.make("FrozenLake-v1", max_episode_steps=5)
        rlkit.offline.record(trainer.policy, env, tmp_path / "a", episodes=60, deterministic=False)
        found = estimate(trainer, tmp_path / "a")
    assert (found.horizon, found.deterministic) == (3, False)
    assert estimate(saved, tmp_path / "a") == found
    assert main(["estimate", str(saved), str(tmp_path / "a")]) == 0
    assert capsys.readouterr().out == found.summary() + "\n"
    assert main(["estimate", str(saved), str(tmp_path / "a"), "--estimators=wis", "--horizon=9"])
    assert "wis is refused: the logged episodes break off" in capsys.readouterr().err


def test_a_run_with_no_env_keeps_the_checkpoint_with_the_best_estimate(tmp_path):
    write_dataset(corridor(100, chance=0.7), path := tmp_path / "logs.rlkit")
    keywords = {"dataset": path, "score": "estimate", "eval_every": 20, "iteration_steps": 20}
    with rlkit.train("bc", steps=40, run_dir=tmp_path / "run", **keywords, **SMALL) as trainer:
        evaluation = trainer.result["evaluation"]
        with pytest.raises(ValueError, match="plays no episodes"):
            trainer.evaluate(5)
    assert evaluation["return_mean"] == evaluation["metrics"]["estimate"] == pytest.approx(-3)
    best = tmp_path / "run" / "checkpoints" / "best.ckpt"
    record = json.loads(best.with_suffix(".json").read_text())
    assert estimate(best, path)["fqe"].value == record["metrics"]["estimate"] == pytest.approx(-3)
    with rlkit.load(tmp_path / "run") as resumed:
        resumed.run(steps=100, target_return=-3.5)
        assert resumed.stop_reason == "target_return"
    rlkit.report(tmp_path / "run")


def test_weights_that_the_logs_cannot_judge_are_never_the_best(tmp_path, capsys):
    write_dataset(corridor(20, chance=1.0), path := tmp_path / "logs.rlkit")
    keywords = {"dataset": path, "score": "estimate", "eval_deterministic": False, "eval_every": 1}
    with pytest.warns(UserWarning, match="no estimate.*never tried"):
        rlkit.train(
            "bc", steps=1, iteration_steps=1, run_dir=tmp_path / "run", **keywords, **SMALL
        ).close()
    assert not (tmp_path / "run" / "checkpoints" / "best.ckpt").exists()
    flags = ["--score=estimate", "--steps=20", "--iteration-steps=20", "--no-capture", "--lr=0.03"]
    assert main(["train", "bc", "--dataset", str(path), *flags]) == 0
    assert "Estimated return -3 (90%: -3 to -3)" in capsys.readouterr().out


def limited():
    return gymnasium.wrappers.TimeLimit(RandomEnv(Discrete(4), Discrete(2)), 40)


@pytest.mark.parametrize(
    ("keywords", "horizon"),
    [
        ({}, 6),
        ({"horizon": 2}, 2),
        ({"env": limited}, 40),
        ({"eval_env": limited, "eval_horizon": 50}, 40),
        ({"env": limited, "horizon": 9, "eval_horizon": 20}, 20),
    ],
)
def test_an_estimate_has_the_time_limit_that_an_evaluation_would(keywords, horizon):
    keywords = {"dataset": corridor(50), "score": "estimate", "steps": 0, **keywords}
    with rlkit.train("bc", **keywords, **SMALL) as trainer:
        assert trainer.evaluation.horizon == horizon


def test_an_estimate_is_made_under_the_hyperparameters_of_evaluation():
    data, keywords = corridor(100), {"score": "estimate", "eval_hyperparameters": {"epsilon": 1.0}}
    with rlkit.train(
        "bcq", dataset=data, steps=0, eval_deterministic=False, **keywords, **SMALL
    ) as trainer:
        at_random = pytest.approx(-(3 * 4 + 4 * 6 + 5 * 6 + 6 * 16) / 32)
        assert trainer.evaluate().returns[0] == at_random
        assert estimate(trainer, data)["fqe"].value == at_random
        assert trainer.evaluate(hyperparameters={"epsilon": 0.0}).returns[0] != at_random
        assert trainer.policy.epsilon == 0.1
    with pytest.raises(ValueError, match="Only exploring reads it"):
        rlkit.train("bcq", dataset=data, steps=0, **keywords, **SMALL)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"score": "estimate", "eval_episodes": 3}, "no effect on an estimate"),
        ({"eval_every": 10}, "pass score='estimate'"),
    ],
)
def test_settings_that_an_estimate_cannot_follow_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        rlkit.train("bc", dataset=corridor(10), steps=0, **keywords)
