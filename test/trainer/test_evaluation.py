import os
import random
import time

import gymnasium
import numpy as np
import pytest
import torch

import rlkit
from rlkit import Evaluation
from rlkit.env import DummyVectorEnv, make_envs
from test.trainer.toys import Ticks, hook, make_trainer


def test_each_env_gives_an_equal_share():
    envs = DummyVectorEnv([lambda: Ticks(1), lambda: Ticks(10)])
    stats = make_trainer(evaluation=Evaluation(envs)).evaluate(episodes=10)
    assert sorted(stats.lens) == [1] * 5 + [10] * 5


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda: Ticks(noise=1),
        lambda: Ticks(noise=1),
        lambda: make_envs(lambda: Ticks(noise=1), 3),
        lambda: gymnasium.vector.SyncVectorEnv([lambda: Ticks(noise=1)] * 2),
    ],
)
def test_results_repeat_unless_the_seed_changes(make):
    trainer = make_trainer(evaluation=Evaluation(make()))
    first = trainer.evaluate(20).returns
    assert len(set(first)) == 20
    assert np.array_equal(trainer.evaluate(20).returns, first)
    assert not set(trainer.evaluate(20, seed=1).returns) & set(first)


def test_the_latest_result_is_attached_to_each_record():
    heard = []
    trainer = make_trainer(
        evaluation=Evaluation(lambda: Ticks(3), every_iterations=2, episodes=4),
        callbacks=hook(on_evaluation=lambda trainer, stats: heard.append(len(stats.returns))),
    )
    attached = [trainer.step()["evaluation"] for _ in range(4)]
    assert [each and each["env_steps"] for each in attached] == [None, 20, 20, 40]
    assert (attached[1]["return_mean"], attached[1]["episodes"], heard) == (3, 4, [4, 4])


def test_evaluation_by_steps_with_its_own_hooks():
    class Success:
        def on_episode_end(self, episode):
            episode.metrics["success"] = episode.id % 2

    evaluation = Evaluation(Ticks, every=10, steps=22, hooks=Success())
    result = make_trainer(evaluation=evaluation).step()["evaluation"]
    assert (result["episodes"], result["metrics"]) == (4, {"success": 0.5})


def test_target_return_is_judged_by_evaluation_where_there_is_one():
    trainer = make_trainer(evaluation=Evaluation(lambda: Ticks(9), every=30))
    assert trainer.run(100, target_return=9)["env_steps"] == 30


def test_global_generators_are_lent_and_given_back():
    class Sloppy(Ticks):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, np.random.rand() + random.random() + torch.rand(()).item(), *rest

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    trainer = make_trainer(evaluation=Evaluation(Sloppy))
    before = states()
    first = trainer.evaluate().returns
    assert states() == before
    np.random.rand()
    assert np.array_equal(trainer.evaluate().returns, first)


def test_an_endless_episode_is_cut_aloud(monkeypatch):
    monkeypatch.setattr("rlkit.trainer.evaluation.evaluator.FALLBACK_HORIZON", 50)
    with pytest.warns(UserWarning, match="cut after 50 steps"):
        stats = make_trainer(evaluation=Evaluation(lambda: Ticks(-1))).evaluate(2)
    assert stats.lens.tolist() == [50, 50]


def test_evaluation_that_cannot_work_is_explained():
    trainer = make_trainer()
    with pytest.raises(ValueError, match="no env to evaluate on"):
        trainer.evaluate()
    with pytest.raises(ValueError, match="envs of its own"):
        rlkit.Trainer(
            trainer.policy, trainer.collector, evaluation=Evaluation(trainer.collector.env)
        )
    with pytest.raises(ValueError, match="not both"):
        Evaluation(Ticks, episodes=1, steps=1)
    with pytest.raises(ValueError, match="live one"):
        Evaluation(Ticks(), every=1, parallel=True)


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline, f"{path.name} never appeared"
        time.sleep(0.01)


def test_parallel_evaluation_overlaps_training(tmp_path):
    """Each side waits for the other in mid-work, which could not end if they took turns."""

    class Gated(Ticks):
        def step(self, action):
            print("an env may print")
            (tmp_path / "evaluating").write_text(str(os.getpid()))
            wait_for(tmp_path / "trained")
            return super().step(action)

    def meet(trainer, losses):
        if trainer.iteration == 2:
            wait_for(tmp_path / "evaluating")
            (tmp_path / "trained").touch()

    evaluation = Evaluation(Gated, every=20, episodes=1, parallel=True)
    result = make_trainer(evaluation=evaluation, callbacks=hook(on_update_end=meet)).run(30)
    assert (result["evaluation"]["env_steps"], result["evaluation"]["return_mean"]) == (20, 5)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "evaluating").read_text()), 0)


@pytest.mark.parametrize(
    ("fail", "message"),
    [(lambda: 1 / 0, "(?s)in step.*ZeroDivisionError"), (lambda: os._exit(3), "exit code 3")],
)
def test_a_failure_in_the_evaluation_process_reaches_the_caller(fail, message):
    class Fails(Ticks):
        def step(self, action):
            fail()

    with pytest.raises(rlkit.EnvWorkerError, match=message):
        make_trainer(evaluation=Evaluation(Fails, every=10, parallel=True)).run(10)


def test_a_policy_reads_the_same_clipped_rewards_as_in_training():
    class Pays(Ticks):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, 50.0, *rest

    def played(trainer, clip_rewards):
        actions = []
        noted = type("Noted", (), {"on_episode_step": lambda _, e: actions.append(e.act)})()
        if clip_rewards == "as trained":
            rlkit.evaluate(trainer.save(), 1, env=Pays, eval_hooks=noted)
        elif clip_rewards == "from parts":
            evaluation = Evaluation(Pays, hooks=noted)
            rlkit.Trainer(trainer.policy, trainer.collector, evaluation=evaluation).evaluate(1)
        else:
            Evaluation(Pays, hooks=noted, clip_rewards=clip_rewards).run(trainer.policy, 1)
        return np.ravel(actions).tolist()

    Pays.action_space = property(lambda _: gymnasium.spaces.Box(-1, 1, (1,)), lambda *_: None)
    settings = {"previous_reward": True, "clip_rewards": "sign", "capture": False}
    trainer = rlkit.train("ppo", Pays, 0, seed=0, **settings)
    clipped = played(trainer, "sign")
    assert played(trainer, "as trained") == played(trainer, "from parts") == clipped
    assert played(trainer, None) == clipped != played(trainer, (-99, 99))
    assert trainer.evaluate(1).returns.tolist() == [250]
