import json
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest

import rlkit
from rlkit.cli import main
from rlkit.data import Collector
from rlkit.env import make_envs
from test.trainer.toys import Adder, PaysAction, Ticks, hook, make_trainer

SMALL = {"num_envs": 2, "rollout_steps": 8, "epochs": 1, "capture": False, "progress": False}


class Errands(Ticks):
    """Step t costs t. Every third episode succeeds; the others only seem to, before their end."""

    def __init__(self, key="is_success", is_terse=False):
        super().__init__()
        self.key, self.is_terse, self.episodes = key, is_terse, 0

    def reset(self, **keywords):
        return super().reset(**keywords)[0], {"cost": 100}

    def step(self, action):
        obs, reward, done, truncated, _ = super().step(action)
        self.episodes += done
        success = not done or self.episodes % 3 == 0
        said = {} if self.is_terse and not success else {self.key: success}
        return obs, reward, done, truncated, {"cost": self.time, **said}


class Narrow(PaysAction):
    """Only the actions 3 and 4 succeed. The action is also the cost."""

    def step(self, action):
        return *super().step(action)[:4], {"is_success": action in (3, 4), "cost": action}


class Fixed(Ticks):
    def __init__(self, succeeds=True):
        super().__init__(length=1)
        self.succeeds = succeeds

    def step(self, action):
        obs, _, done, truncated, _ = super().step(action)
        return obs, 1.0 if self.succeeds else 5.0, done, truncated, {"success": self.succeeds}


class Lengths(rlkit.Callback):
    def __init__(self):
        self.count = 0

    def on_episode_end(self, trainer, episode):
        self.count += 1
        trainer.add_metric("count", self.count)
        episode.metrics["twice"] = 2 * episode.length
        episode.metrics["at"] = trainer.iteration


def collect(envs, episodes, **options):
    policy = Adder(Ticks.observation_space, Ticks().action_space)
    return Collector(policy, envs, **options).collect(n_episode=episodes).metrics


@pytest.mark.parametrize("is_terse", [False, True])
@pytest.mark.parametrize("key", ["is_success", "success"])
@pytest.mark.parametrize("hooks", [None, type("Hooks", (), {"on_episode_end": lambda *_: None})()])
def test_success_is_read_at_the_last_step_and_costs_are_summed(key, is_terse, hooks):
    metrics = collect(Errands(key, is_terse), 7, info_metrics=["cost"], hooks=hooks)
    assert metrics["success_rate"].tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert metrics["cost"].tolist() == [15] * 7


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_info_of_an_automatic_reset_is_not_counted(mode):
    envs = gymnasium.vector.SyncVectorEnv([Errands] * 2, autoreset_mode=mode)
    metrics = collect(envs, 6, info_metrics=["cost"])
    assert metrics["success_rate"].tolist() == [0, 0, 0, 0, 1, 1]
    assert metrics["cost"].tolist() == [15] * 6


def test_envpool_infos_are_summed():
    pytest.importorskip("envpool")
    envs = make_envs("envpool:CartPole-v1", 3, seed=0)
    policy = Adder(envs.single_observation_space, envs.single_action_space)
    stats = Collector(policy, envs, info_metrics=["elapsed_step"]).collect(150)
    assert len(stats.lens) > 6
    assert stats.metrics["elapsed_step"].tolist() == [n * (n + 1) / 2 for n in stats.lens]


def test_an_episode_cut_at_the_horizon_has_its_metrics():
    metrics = collect(Errands(), 2, info_metrics=["cost"], horizon=3)
    assert metrics["cost"].tolist() == [6, 6]


def test_a_key_that_is_misspelt_or_no_number_is_named():
    with pytest.warns(UserWarning, match="'cots'.*Did you mean 'cost'"):
        collect(Errands(), 1, info_metrics=["cots"])
    wordy = type("Wordy", (Ticks,), {"step": lambda s, a: (*Ticks.step(s, a)[:4], {"cost": "x"})})
    with pytest.raises(TypeError, match=r"info\['cost'\]"):
        collect(wordy(), 1, info_metrics=["cost"])


def test_iterations_without_a_word_of_success_count_as_failures():
    trainer = make_trainer(env=partial(Errands, is_terse=True), score="success_rate")
    rates = [trainer.step()["metrics"].get("success_rate") for _ in range(6)]
    assert rates == [None, None, 1, 0, 0, 1]
    assert trainer.score.of_training(trainer.totals) == pytest.approx(1 / 3)


@pytest.mark.parametrize("workers", [0, 2])
def test_sums_go_on_across_a_resume_and_reach_evaluation(workers):
    keywords = {"info_metrics": ["cost"], "score": "-cost", "num_workers": workers, **SMALL}
    with rlkit.train("ppo", Errands, 16, seed=0, **keywords) as first:
        saved, expected = first.save(), first.step()["metrics"]
    with rlkit.load(saved, env=Errands) as second:
        assert second.step()["metrics"] == expected == {"cost": 15, "success_rate": 0.5}
        assert second.evaluate(2).metrics["cost"].tolist() == [15, 15]
    assert rlkit.evaluate(saved, 1, env=Errands).metrics["cost"].tolist() == [15]


def climbing(tmp_path, score, **keywords):
    """It acts 1 in its first evaluation, 2 in its second, and so on."""
    climb = hook(on_update_end=lambda t, losses: setattr(t.policy, "action", t.iteration + 1))
    evaluation = rlkit.Evaluation(Narrow, every_iterations=1, episodes=1)
    keywords.update(evaluation=evaluation, callbacks=climb, run_dir=tmp_path, score=score)
    return make_trainer(env=Narrow, options={"info_metrics": ["cost"]}, **keywords)


@pytest.mark.parametrize(("score", "best"), [(None, 6), ("success_rate", 4), ("-cost", 1)])
def test_the_best_checkpoint_goes_by_the_score_also_after_a_resume(tmp_path, score, best):
    climbing(tmp_path, score).run(iterations=4)
    climbing(tmp_path, score, resume=tmp_path).run(iterations=6)
    assert json.loads((tmp_path / "checkpoints/best.json").read_text())["return_mean"] == best


def test_the_target_goes_by_the_score(tmp_path):
    trainer = climbing(tmp_path, "success_rate")
    trainer.run(iterations=9, target_return=1)
    assert (trainer.stop_reason, trainer.iteration) == ("target_return", 3)
    trainer = make_trainer(env=Errands, score="success_rate")
    trainer.run(iterations=9, target_return=0.3)
    assert (trainer.stop_reason, trainer.iteration) == ("target_return", 6)


def test_a_score_that_no_episode_can_have_is_refused_when_the_run_is_built(tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'success_rate'"):
        climbing(tmp_path, "succes_rate")
    with pytest.raises(ValueError, match="name it in info_metrics"):
        make_trainer(env=Errands, score="-cost", run_dir=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_score_that_hooks_or_the_env_might_give_is_missed_after_ten_episodes():
    evaluation = rlkit.Evaluation(Ticks, every_iterations=6)
    trainer = make_trainer(score="twise", callbacks=Lengths(), evaluation=evaluation)
    with pytest.warns(UserWarning, match="Did you mean 'twice'"):
        trainer.run(iterations=5)
    with pytest.raises(ValueError, match="Did you mean 'twice'"):
        trainer.step()
    with pytest.warns(UserWarning, match="is_success"), pytest.raises(ValueError, match="is_succ"):
        make_trainer(score="success_rate").run(iterations=9, target_return=1)


@pytest.mark.parametrize("parallel", [False, True])
def test_a_callbacks_metrics_reach_evaluation_and_leave_no_trace(parallel):
    seen, lengths = [], Lengths()
    counter = hook(on_episode_end=lambda trainer, episode: seen.append(episode.id))
    evaluation = rlkit.Evaluation(Ticks, every_iterations=2, episodes=3, parallel=parallel)
    with make_trainer(evaluation=evaluation, callbacks=[lengths, counter]) as trainer:
        result = trainer.run(iterations=2)
    assert result["evaluation"]["metrics"] == {"twice": 10, "at": 2}
    assert (lengths.count, len(seen), result["metrics"]["count"]) == (4, 4, 3.5)


def test_a_callback_may_stay_out_of_evaluation():
    lengths = Lengths()
    lengths.lock = threading.Lock()
    trainer = make_trainer(evaluation=rlkit.Evaluation(Ticks), callbacks=lengths)
    with pytest.warns(UserWarning, match="Lengths, which cannot be copied"):
        assert trainer.evaluate().metrics == {}
    del lengths.lock
    lengths.in_evaluation = False
    assert trainer.evaluate().metrics == {}


def test_the_final_evaluation_is_logged_until_the_run_goes_on(tmp_path):
    class Keeper(rlkit.Logger):
        def write(self, result):
            pass

        def write_evaluation(self, evaluation):
            self.final = evaluation

    keeper, evaluation = Keeper(), rlkit.Evaluation(partial(Ticks, 7))
    trainer = make_trainer(evaluation=evaluation, run_dir=tmp_path, loggers=keeper)
    trainer.run(20)
    trainer.evaluate(log=True)
    assert (keeper.final["env_steps"], keeper.final["return_mean"]) == (20, 7)
    assert rlkit.report(tmp_path).table()[0]["iqm"] == 7
    trainer.run(30)
    assert rlkit.report(tmp_path).table()[0]["iqm"] == 5


def test_the_command_line_reports_its_final_success_rate(tmp_path, capsys):
    flags = ["--steps=16", "--num-envs=2", "--rollout-steps=8", "--no-capture"]
    flags += ["--info-metrics", "cost"]
    flags += [
        "--score",
        "-cost",
        "--score",
        "success_rate",
        "--eval-episodes",
        "3",
        "--eval-num-envs",
        "1",
    ]
    assert main(["train", "ppo", f"{__name__}:Errands", *flags, "--run-dir", str(tmp_path)]) == 0
    assert "cost 15.00\n  success_rate 0.33" in capsys.readouterr().out
    (row,) = rlkit.report(tmp_path).table()
    assert (row["score"], row["metric"], row["iqm"]) == ("evaluation", "success_rate", 1 / 3)
    assert rlkit.report(tmp_path, score="cost").table()[0]["iqm"] == 15
    assert "success rate 33%" in repr(rlkit.report(tmp_path, score="return"))
    assert rlkit.report(tmp_path, score="training").table()[0]["iqm"] == 0


def test_criteria_and_reports_of_a_sweep_go_by_the_score(tmp_path):
    experiment = {"algorithm": "ppo", "env": Fixed, "steps": 16, "score": "success_rate", **SMALL}
    grid = {"env_kwargs": [{"succeeds": True}, {"succeeds": False}]}
    good, bad = rlkit.sweep(experiment, tmp_path, jobs=1, grid=grid, criteria={"min_return": 0.5})
    assert (good.score, good.passed, bad.evaluation_return) == (1, True, 5)
    assert bad.shortfalls == ("success_rate 0 is below 0.5",)
    assert sorted(row["iqm"] for row in rlkit.report(tmp_path).table()) == [0, 1]


def test_tuning_goes_by_the_score(tmp_path):
    pytest.importorskip("optuna")
    experiment = {"algorithm": "ppo", "env": Errands, "steps": 16, **SMALL}
    experiment.update(info_metrics=["cost"], score="-cost", search={"horizon": [2]})
    assert rlkit.tune(experiment, tmp_path / "best.toml", candidates=1, jobs=1) == {"horizon": 2}
    assert "mean -cost -3 " in (tmp_path / "best.toml").read_text()


def test_an_env_with_an_empty_info_is_not_searched(monkeypatch):
    monkeypatch.delattr("rlkit.data.collect.rollout.read_success")
    assert np.size(list(collect(Ticks(), 2))) == 0


def test_the_final_evaluation_takes_the_place_of_a_periodic_one_of_that_step(tmp_path):
    trainer = climbing(tmp_path, None)
    trainer.run(iterations=2)
    trainer.policy.action = 9
    trainer.evaluate(log=True)
    assert rlkit.report(tmp_path).table()[0]["iqm"] == 9
    assert rlkit.report(tmp_path, score="cost").table()[0]["iqm"] == 9


def test_an_earlier_checkpoint_has_no_final_evaluation_and_leaves_its_folder_alone(tmp_path):
    climbing(tmp_path, "-cost").run(iterations=3)
    best = climbing(tmp_path, "-cost", resume=tmp_path / "checkpoints/best.ckpt")
    with pytest.raises(ValueError, match="went on past these weights"):
        best.evaluate(log=True)
    assert not (tmp_path / "superseded").exists()
