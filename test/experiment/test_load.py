import sys

import gymnasium
import numpy as np
import pytest
import torch

import rlkit
from rlkit import checkpoint
from rlkit.policy import PPO
from test.trainer.toys import Ticks, make_trainer

SMALL = {"num_envs": 2, "rollout_steps": 8, "epochs": 1, "capture": False, "progress": False}


def small(env="CartPole-v1", steps=16, algorithm="ppo", **keywords):
    return rlkit.train(algorithm, env, steps, seed=0, **{**SMALL, **keywords})


def altered(trainer, **changes):
    """A valid checkpoint whose description of the run was edited."""
    trainer.recipe.update(changes)
    return trainer.save()


def same_weights(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


def test_a_run_goes_on_in_its_own_folder_and_a_loose_file_in_none(tmp_path):
    trainer = small(run_dir=tmp_path / "run", lr=1e-3)
    trainer.save(tmp_path / "loose")
    assert rlkit.load(tmp_path / "loose").run_dir is None
    assert rlkit.load(tmp_path / "run", run_dir=None).run_dir is None
    (tmp_path / "run").rename(tmp_path / "moved")
    rlkit.load(tmp_path / "moved").run(32)
    assert rlkit.load(tmp_path / "moved").env_steps == 32
    rlkit.load(tmp_path / "loose", run_dir=tmp_path / "branch").run(48)
    assert len((tmp_path / "branch/progress.jsonl").read_text().splitlines()) == 2
    assert not (tmp_path / "run").exists()


def test_a_policy_loads_from_a_run_or_alone_with_no_env(tmp_path):
    trainer = small(Ticks, callbacks=rlkit.Callback())
    trainer.policy.save(tmp_path / "policy")
    for saved in (trainer.save(), tmp_path / "policy"):
        assert same_weights(rlkit.load_policy(saved), trainer.policy)
    with pytest.raises(rlkit.CheckpointError, match="load_policy reads it"):
        rlkit.load(tmp_path / "policy")
    with pytest.raises(ValueError, match="Pass env="):
        rlkit.evaluate(tmp_path / "policy")
    assert rlkit.evaluate(tmp_path / "policy", 2, env=Ticks()).returns.tolist() == [5, 5]


def test_a_saved_run_evaluates_as_the_live_one_did():
    trainer = small(
        eval_episodes=3, env_kwargs={"max_episode_steps": 12}, callbacks=rlkit.Callback()
    )
    assert np.array_equal(rlkit.evaluate(trainer.save()).returns, trainer.evaluate().returns)


@pytest.mark.parametrize("own_env", [{}, {"eval_env": "CartPole-v1"}])
def test_evaluate_names_its_settings_as_evaluation_does_and_ignores_none(own_env):
    saved = small(steps=0, eval_env_kwargs={"max_episode_steps": 4}, **own_env).save()
    assert rlkit.evaluate(saved, 2).lens.tolist() == [4, 4]
    assert rlkit.evaluate(saved, 1, env_kwargs={"max_episode_steps": 3}).lens.tolist() == [3]
    stats = rlkit.evaluate(saved, steps=6, num_envs=1, horizon=2, deterministic=False)
    assert stats.lens.tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="not both"):
        rlkit.evaluate(saved, 1, steps=6)
    with pytest.raises(TypeError, match="eval_episodes is called episodes"):
        rlkit.evaluate(saved, 1, eval_episodes=2)


def test_empty_slots_are_named_and_refilled():
    def rate(env_steps):
        return 1e-3 / (1 + env_steps)

    objects = {"env": Ticks, "callbacks": [rlkit.Callback()], "lr": rate}
    trainer = small(**objects)
    saved = trainer.save()
    for name in objects:
        with pytest.raises(rlkit.CheckpointError, match=rf"Pass {name}=\.\.\."):
            rlkit.load(saved, **{key: value for key, value in objects.items() if key != name})
    loaded = rlkit.load(saved, **objects)
    assert loaded.step()["schedules"] == trainer.step()["schedules"] == {"lr": 1e-3 / 17}
    assert same_weights(loaded.policy, trainer.policy)
    assert rlkit.load(saved, env=Ticks, callbacks=[], lr=0.5).step()["schedules"] == {}


def test_a_users_class_and_module_are_slots():
    class Mine(PPO):
        pass

    trainer = small(algorithm=Mine, encoder=torch.nn.Linear(4, 8))
    with pytest.raises(rlkit.CheckpointError, match="algorithm"):
        rlkit.load(trainer.save(), encoder=torch.nn.Linear(4, 8))
    with pytest.raises(rlkit.CheckpointError, match="encoder"):
        rlkit.load_policy(trainer.save(), algorithm=Mine)
    loaded = rlkit.load(trainer.save(), algorithm=Mine, encoder=torch.nn.Linear(4, 8))
    assert type(loaded.policy) is Mine
    assert same_weights(loaded.policy, trainer.policy)


def test_loading_can_change_what_is_not_part_of_the_state():
    saved = small().save()
    trainer = rlkit.load(saved, lr=0.25, gamma="linear:0.5,1,32", eval_every_iterations=1)
    result = trainer.step()
    assert (trainer.policy.lr, trainer.policy.gamma) == (0.25, 0.75)
    assert result["evaluation"]["env_steps"] == 32
    for change in ({"seed": 1}, {"num_workers": 1}, {"hidden": (4,)}, {"memory": "lstm"}):
        with pytest.raises(ValueError, match="cannot be changed"):
            rlkit.load(saved, **change)
    with pytest.raises(TypeError, match="Did you mean 'gamma'"):
        rlkit.load(saved, gama=0.5)
    with pytest.raises(ValueError, match=r"trainer\.run"):
        rlkit.load(saved, steps=100)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": "planted:CartPole-v1"}, "imports nothing"),
        ({"eval_env": "planted:CartPole-v1"}, "imports nothing"),
        ({"env": "Unknown-v0"}, "not a registered id"),
        ({"env_kwargs": {"xml_file": "models/robot.xml"}}, "never taken from a file"),
        ({"eval_env_kwargs": {"a": [{"b": "planted:f"}]}}, "never taken from a file"),
        ({"eval_hooks": "planted"}, "never taken from a file"),
        ({"eval_num_envs": 10**9}, "may ask for 16384"),
        ({"eval_num_envs": 999, "eval_vectorize": "subprocess"}, "may ask for 256"),
        ({"slots": 7}, "malformed"),
    ],
)
def test_a_file_gets_nothing_imported_or_opened(tmp_path, monkeypatch, changes, message):
    (tmp_path / "planted.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    saved = altered(small(steps=0), **changes)
    for load in (rlkit.load, rlkit.evaluate):
        with pytest.raises(rlkit.CheckpointError, match=message):
            load(saved)
    assert "planted" not in sys.modules


def test_a_file_cannot_choose_where_the_run_writes(tmp_path):
    assert rlkit.load(altered(small(steps=0), run_dir=str(tmp_path / "x"))).run_dir is None


def test_env_kwargs_that_could_be_paths_become_a_slot():
    gymnasium.register("Labelled-v0", lambda label: Ticks(), max_episode_steps=9)
    try:
        assert rlkit.load(small("Labelled-v0", 0, env_kwargs={"label": "8x8"}).save())
        saved = small("Labelled-v0", 0, env_kwargs={"label": "maps/a.txt"}).save()
        with pytest.raises(rlkit.CheckpointError, match="Pass env_kwargs="):
            rlkit.load(saved)
        assert rlkit.load(saved, env_kwargs={"label": "maps/a.txt"}).env_steps == 0
    finally:
        del gymnasium.registry["Labelled-v0"]


def test_what_is_not_a_whole_run_is_explained(tmp_path):
    with pytest.raises(rlkit.CheckpointError, match=r"trainer\.restore"):
        rlkit.load(make_trainer().save())
    with pytest.raises(rlkit.CheckpointError, match="something else"):
        rlkit.load_policy(checkpoint.save([1]))
    with pytest.raises(rlkit.CheckpointError, match="Give a run folder"):
        rlkit.load(tmp_path)
    with pytest.raises(rlkit.CheckpointError, match="absent"):
        rlkit.load(tmp_path / "absent")


def test_saved_names_are_part_of_the_format():
    """Renaming any of these breaks old checkpoints, and needs a migration."""
    trainer = rlkit.train("dqn", "CartPole-v1", 0)
    assert set(checkpoint.read(trainer.save()).meta) == {
        *("kind", "policy", "run", "schedules", "has_buffer", "env_steps", "num_envs")
    }
    assert vars(trainer).keys() - set(trainer._unsaved) == {
        *("source", "scheduler", "totals", "limits", "result")
    }
    assert set(vars(trainer.totals)) == {
        *("iterations", "env_steps", "agent_steps", "episodes", "seconds"),
        *("recent_returns", "recent_lengths", "evaluation"),
    }
    assert set(vars(trainer.source)) - set(trainer.source._unsaved) == {
        *("collector", "steps", "warmed", "unspent", "has_learnt"),
        *("batches", "batched_steps", "batched_stamps"),
    }


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"eval_env": "Acrobot-v1"}, r"shape \(6,\)"),
        ({"eval_env_kwargs": {"colour": 1}}, "colour"),
        ({"eval_vectorize": "threads"}, "vectorize must be"),
    ],
)
def test_wrong_evaluation_settings_stop_a_run_before_it_trains(tmp_path, wrong, message):
    with pytest.raises((TypeError, ValueError), match=f"(?s){message}.*env to evaluate on"):
        small(steps=0, eval_every=10**6, run_dir=tmp_path, **wrong)
    assert not list(tmp_path.iterdir())


def test_what_callbacks_keep_about_open_episodes_survives_loading():
    class Counts(rlkit.Callback):
        def on_episode_step(self, trainer, episode):
            episode.data["steps"] = episode.data.get("steps", 0) + 1

        def on_episode_end(self, trainer, episode):
            episode.metrics["counted"] = episode.data["steps"]

    def env():
        return Ticks(12)

    saved = small(env, schedule_steps=32, callbacks=[Counts()]).save()
    assert rlkit.load(saved, env=env, callbacks=[Counts()]).step()["metrics"] == {"counted": 12}


def test_a_loaded_run_can_change_to_whole_episodes():
    trainer = rlkit.load(small(lr=1e-3, clip=0.2).save(), whole_episodes=True)
    trainer.step()
    result = trainer.step()
    assert sum(result["recent_lengths"]) == result["env_steps"]


def test_extending_with_a_new_rate_still_warns_of_a_clip_range_at_zero():
    saved = small(lr="linear:1e-3,0", clip="linear:0.2,0").save()
    with pytest.warns(UserWarning, match="of clip has decayed to zero"):
        rlkit.load(saved, lr=1e-4).run(32)


def test_a_run_with_other_envs_is_refused_before_anything_is_loaded():
    trainer, twin = (small(steps=0, num_envs=3, schedule_steps=99) for _ in range(2))
    with pytest.raises(rlkit.CheckpointError, match="saved with 2 envs"):
        trainer.restore(small().save())
    assert trainer.step()["env_steps"] == twin.step()["env_steps"] == 24
    assert same_weights(trainer.policy, twin.policy)


def test_an_env_with_other_actions_is_not_used_silently():
    def wide():
        bound = np.float32(9)
        return gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), -bound, bound)

    saved = small("Pendulum-v1", 0).save()
    message = r"acts in Box\(-2.0, 2.0.*takes Box\(-9.0, 9.0"
    with pytest.raises(ValueError, match=message):
        rlkit.load(saved, env=wide)
    with pytest.raises(ValueError, match=message):
        rlkit.evaluate(saved, 1, env=wide, horizon=2)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"hooks": "my_hooks"}, "Pass one object"),
        ({"eval_hooks": rlkit.Callback()}, "as callbacks="),
        ({"lr": lambda steps: None if steps else 1e-3}, "function that schedules lr"),
    ],
)
def test_code_of_the_wrong_kind_is_named(wrong, message):
    with pytest.raises(TypeError, match=message):
        small(steps=32, **wrong)
