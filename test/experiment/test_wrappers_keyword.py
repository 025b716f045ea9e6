import json
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import FlattenObservation, TransformReward

import rlkit
from rlkit.cli import main
from rlkit.env import make_envs
from rlkit.errors import CheckpointError
from rlkit.offline import record

STACK = {"wrapper": "gymnasium.wrappers:FrameStackObservation", "stack_size": 3}
SMALL = {"seed": 0, "num_envs": 2, "epochs": 1, "progress": False, "capture": False}
DOUBLED = f"{__name__}:doubled"


def doubled(env, factor=2):
    return TransformReward(env, lambda reward: factor * reward)


def reward_per_step(stats):
    return stats.returns.sum() / stats.lens.sum()


def test_the_first_wrapper_is_innermost():
    with make_envs("CartPole-v1", 2, wrappers=[STACK, "FlattenObservation"]) as envs:
        assert envs.single_observation_space.shape == (12,)
    with make_envs("CartPole-v1", 2, wrappers=[FlattenObservation, STACK]) as envs:
        assert envs.single_observation_space.shape == (3, 4)


def test_lists_stand_for_gymnasiums_tuples_and_arrays():
    wrappers = [
        {"wrapper": "ReshapeObservation", "shape": [3, 1]},
        {"wrapper": "RescaleAction", "min_action": [0], "max_action": [5]},
    ]
    with make_envs("Pendulum-v1", wrappers=wrappers) as envs:
        assert envs.single_observation_space.shape == (3, 1)
        assert envs.single_action_space.high == 5


def test_a_function_still_gets_its_keywords_and_index():
    def make(vector_index, g):
        return gymnasium.make("Pendulum-v1", g=g + vector_index)

    with make_envs(make, 2, env_kwargs={"g": 5}, wrappers=doubled) as envs:
        assert envs.get_env_attr("g") == [5, 6]


def test_the_id_keeps_its_preset_and_gymnasiums_wrappers_resume_without_code():
    wrappers = [STACK, FlattenObservation, "NormalizeObservation"]
    trainer = rlkit.train("ppo", "CartPole-v1", 128, wrappers=wrappers, schedule_steps=999, **SMALL)
    assert trainer.policy.gamma == rlkit.train("ppo", "CartPole-v1", 0).policy.gamma
    saved = trainer.save()
    assert np.array_equal(rlkit.evaluate(saved, 2).returns, trainer.evaluate(2).returns)
    assert rlkit.load(saved).step()["losses"] == trainer.step()["losses"]


@pytest.mark.parametrize("where", [{}, {"num_workers": 1}])
def test_wrappers_reach_training_and_evaluation(where):
    with rlkit.train("ppo", "CartPole-v1", 128, wrappers=[doubled], **SMALL, **where) as trainer:
        assert trainer.result["return_mean"] == 2 * trainer.result["length_mean"]
        assert reward_per_step(trainer.evaluate(2)) == 2


def test_other_wrappers_are_a_slot():
    saved = rlkit.train("ppo", "CartPole-v1", 0, wrappers=[DOUBLED], **SMALL).save()
    for load in (rlkit.load, rlkit.evaluate):
        with pytest.raises(CheckpointError, match=r"wrappers was .*doubled"):
            load(saved)
    assert reward_per_step(rlkit.load(saved, wrappers=[doubled]).evaluate(2)) == 2


def test_evaluation_can_have_wrappers_of_its_own():
    trainer = rlkit.train("ppo", "CartPole-v1", 0, wrappers=doubled, eval_wrappers=[], **SMALL)
    assert reward_per_step(rlkit.evaluate(trainer.save(), 2)) == 1
    assert reward_per_step(rlkit.evaluate(trainer.save(), 2, wrappers=doubled)) == 2


@pytest.mark.parametrize("name", ["this:s", "RecordVideo", "gymnasium.wrappers:vector", "this"])
def test_a_checkpoint_runs_no_other_code_that_it_names(name):
    trainer = rlkit.train("ppo", "CartPole-v1", 0, **SMALL)
    trainer.recipe["wrappers"] = [{"wrapper": name}]
    with pytest.raises(CheckpointError, match="never taken from a file"):
        rlkit.load(trainer.save())
    assert "this" not in sys.modules


def test_an_offline_run_takes_the_wrapped_spaces():
    teacher = rlkit.train("ppo", "CartPole-v1", 0, wrappers=STACK, **SMALL).policy
    data = record(teacher, "CartPole-v1", steps=20, wrappers=STACK)
    trainer = rlkit.train("bc", "CartPole-v1", 0, dataset=data, wrappers=STACK, capture=False)
    assert trainer.policy.observation_space.shape == (3, 4)
    assert len(trainer.evaluate(2).returns) == 2


def test_the_command_line_takes_names_and_json(tmp_path):
    run = str(tmp_path / "run")
    listed = json.dumps([STACK, {"wrapper": DOUBLED, "factor": 3}])
    quick = ["--steps", "1", "--no-capture", "--no-progress", "--epochs", "1"]
    assert not main(["train", "ppo", "CartPole-v1", "--wrappers", listed, "--run-dir", run, *quick])
    assert not main(["resume", run, "--wrappers", listed, *quick])
    assert not main(["train", "ppo", "CartPole-v1", "--wrappers", f"{DOUBLED},{DOUBLED}", *quick])


def test_a_preset_file_names_only_gymnasiums_wrappers(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text('[default]\nwrappers = [{wrapper = "FrameStackObservation", stack_size = 2}]')
    saved = rlkit.train("ppo", "CartPole-v1", 0, preset=file).save()
    assert rlkit.load(saved).policy.observation_space.shape == (2, 4)
    file.write_text('[default]\nwrappers = "this:s"')
    with pytest.raises(ValueError, match="names code in this"):
        rlkit.train("ppo", "CartPole-v1", 0, preset=file)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"wrappers": ["FlatenObservation"]}, "FlattenObservation"),
        ({"wrappers": [{"stack_size": 2}]}, "Each of wrappers"),
        ({"wrappers": [lambda env: None]}, "must return an env"),
        ({"env": lambda: gymnasium.make_vec("CartPole-v1", 2)}, "vectorised by itself"),
        ({"env": gymnasium.make("CartPole-v1")}, "already made"),
        ({"eval_env": gymnasium.make("CartPole-v1")}, r"eval_wrappers=\[\]"),
    ],
)
def test_wrappers_that_cannot_work_are_refused(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rlkit.train("ppo", steps=0, **{"env": "CartPole-v1", "wrappers": [STACK], **keywords})


@pytest.mark.parametrize(
    "keywords",
    [
        lambda n: {"wrappers": {"wrapper": doubled, "factor": n}},
        lambda n: {"wrappers": partial(doubled, factor=n)},
        lambda n: {"env_kwargs": {"file": f"data/{n}.csv"}},
    ],
)
def test_reports_keep_runs_apart_whose_code_had_other_keywords(tmp_path, keywords):
    def make(file=None):
        return gymnasium.make("CartPole-v1", max_episode_steps=4)

    for n in (2, 3):
        rlkit.train(
            "ppo", make, 8, rollout_steps=4, run_dir=tmp_path / str(n), **keywords(n), **SMALL
        )
    assert [row["runs"] for row in rlkit.report(tmp_path).table()] == [1, 1]


def test_a_wrappers_secret_or_class_is_described_safely():
    wrappers = [partial(lambda env, api_key, dtype: env, api_key="hunter2222", dtype=np.float32)]
    trainer = rlkit.train("ppo", "CartPole-v1", 0, wrappers=wrappers, **SMALL)
    assert b"hunter2222" not in trainer.save() and "hunter2222" not in str(trainer.config)
