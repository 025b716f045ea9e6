import io
import json

import numpy as np
import pytest

import rlkit
from rlkit.data import Collector
from test.trainer.toys import Adder, ReplayAdder, Ticks, hook, make_trainer


def test_record_holds_hand_computed_values():
    trainer = make_trainer(env=lambda: Ticks(length=4))
    trainer.step()
    result = trainer.step()
    times = result.pop("time")
    assert times["iteration"] >= times["sampling"] + times["learning"] > 0
    assert times["total"] > times["iteration"]
    assert result.pop("steps_per_second") > 0
    assert result["since_restore"].pop("seconds") == times["total"]
    assert result == {
        "iteration": 2,
        "env_steps": 20,
        "agent_steps": 20,
        "gradient_steps": 2,
        "episodes": 4,
        "new_episodes": 2,
        "return_mean": 4,
        "return_min": 4,
        "return_max": 4,
        "length_mean": 4,
        "recent_returns": [4] * 4,
        "recent_lengths": [4] * 4,
        "metrics": {},
        "losses": {"loss": 2},
        "schedules": {},
        "data_age": 0,
        "since_restore": {"iterations": 2, "env_steps": 20},
        "evaluation": None,
    }
    assert trainer.policy.sizes == [10, 10]


def test_record_is_plain_json_and_has_no_return_before_an_episode_ends():
    result = make_trainer(env=lambda: Ticks(length=99)).step()
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert result["return_mean"] is None
    assert result.keys() == rlkit.trainer.Result.__required_keys__


def test_recent_episodes_are_the_last_hundred_or_a_whole_iteration():
    assert len(make_trainer().run(600)["recent_returns"]) == 100
    assert len(make_trainer(size=600).step()["recent_returns"]) == 120


@pytest.mark.parametrize("num_envs", [1, 2, 3, 8])
@pytest.mark.parametrize("train_every", [1, 4, 7, 150])
def test_updates_keep_their_ratio_to_env_steps(num_envs, train_every):
    trainer = make_trainer(ReplayAdder, num_envs=num_envs, iteration_steps=100)
    trainer.policy.train_every = train_every
    for _ in range(4):
        result = trainer.step()
        assert result["gradient_steps"] == (result["env_steps"] - 20) // train_every
    assert 400 <= trainer.env_steps < 400 + 4 * num_envs


def test_warm_up_is_random_and_may_span_iterations():
    trainer = make_trainer(ReplayAdder, num_envs=1, iteration_steps=8)
    assert [trainer.step()["gradient_steps"] for _ in range(5)] == [0, 0, 1, 3, 5]
    actions = trainer.collector.buffer.act
    assert set(actions[:20]) == {0, 1}
    assert set(actions[20:40]) == {0}


def test_losses_are_means_and_data_age_follows_the_buffer():
    trainer = make_trainer(ReplayAdder, iteration_steps=20, size=40)
    results = [trainer.step() for _ in range(6)]
    assert [r["losses"] for r in results[:3]] == [{}, {"loss": 3}, {"loss": 8}]
    # The buffer holds 40 steps, over which 10 updates were made.
    assert results[-1]["data_age"] == 5


def test_steps_kept_out_of_learning_skip_the_update():
    class Hidden(Ticks):
        def step(self, action):
            return *super().step(action)[:4], {"training_enabled": False}

    assert make_trainer(env=Hidden).run(20)["gradient_steps"] == 0
    assert make_trainer(ReplayAdder, env=Hidden, iteration_steps=40).step()["gradient_steps"] == 0


@pytest.mark.parametrize(
    ("limits", "env_steps", "reason"),
    [
        ({"steps": 25}, 30, "steps"),
        ({"steps": 1e2, "iterations": 2}, 20, "iterations"),
        ({"steps": 500, "target_return": 5}, 50, "target_return"),
        ({"steps": 80, "target_return": 6}, 80, "steps"),
        ({"seconds": 1e-9}, 10, "seconds"),
    ],
)
def test_run_stops_at_the_first_limit(limits, env_steps, reason):
    trainer = make_trainer()
    trainer.run(**limits)
    trainer.run()
    assert (trainer.env_steps, trainer.stop_reason) == (env_steps, reason)


def test_callbacks_see_everything_in_order_and_can_add_metrics_and_stop():
    events = []

    class Watch(rlkit.Callback):
        def on_episode_start(self, trainer, episode):
            events.append("start")

        def on_episode_step(self, trainer, episode):
            events.append("step")

        def on_episode_end(self, trainer, episode):
            events.append("end")
            episode.metrics["double"] = 2 * episode.length

        def on_sample_end(self, trainer, stats):
            events.append("sample")
            trainer.add_metric("mixed", 1)

        def on_update_end(self, trainer, losses):
            events.append("update")
            trainer.add_metric("mixed", 2)

        def on_result(self, trainer, result):
            events.append("result")
            trainer.add_metric("late", 7)
            trainer.stop()

    trainer = make_trainer(env=lambda: Ticks(length=2), num_envs=1, size=2, callbacks=Watch())
    result = trainer.run(100)
    assert events == ["start", "step", "step", "end", "sample", "update", "result"]
    assert result["metrics"] == {"double": 4, "mixed": 1.5, "late": 7}
    assert trainer.stop_reason == "stop"


def test_trajectory_hooks_edit_in_turn_after_the_collectors_own():
    def adding(amount):
        def edit(*arguments):
            batch = arguments[-1]
            batch.rew = batch.rew * 2 + amount
            return batch

        return edit

    own = type("Own", (), {"on_trajectory": staticmethod(adding(1))})()
    trainer = make_trainer(options={"hooks": own}, callbacks=[hook(on_trajectory=adding(0))])
    assert trainer.step()["return_mean"] == 5
    assert trainer.policy.reward_seen == 10 * 6


def test_unused_hooks_never_reach_the_collector():
    assert make_trainer(callbacks=hook(on_result=print)).collector.hooks is None


def test_a_policy_left_in_eval_mode_trains_in_train_mode():
    modes = []
    watch = hook(on_sample_end=lambda trainer, stats: modes.append(trainer.policy.training))
    trainer = make_trainer(callbacks=watch)
    trainer.policy.eval()
    trainer.step()
    assert (modes, trainer.policy.training) == ([True], False)


def test_saving_in_mid_iteration_is_refused():
    trainer = make_trainer(callbacks=hook(on_update_end=lambda trainer, losses: trainer.save()))
    with pytest.raises(RuntimeError, match="middle of an iteration"):
        trainer.step()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"checkpoint_every": 10}, "need a run_dir"),
        ({"checkpoint_buffer": False}, "no replay buffer"),
        ({"iteration_steps": 11}, "holds only 10"),
        ({"callbacks": hook(on_episode_ended=print)}, "Did you mean 'on_episode_end'"),
        ({"callbacks": [print]}, "instances of rlkit.Callback"),
        ({"loggers": "wandb"}, "instances of rlkit.Logger"),
        ({"schedule_steps": 0}, "at least 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_trainer(**keywords)


def test_misuse_is_explained():
    trainer = make_trainer()
    with pytest.raises(ValueError, match="Say when to stop"):
        trainer.run()
    with pytest.raises(TypeError, match="whole number"):
        trainer.run(np.nan)
    other = Adder(Ticks.observation_space, Ticks().action_space)
    with pytest.raises(ValueError, match="another policy"):
        rlkit.Trainer(other, trainer.collector)
    with pytest.raises(ValueError, match="no buffer"):
        rlkit.Trainer(other, Collector(other, Ticks()))
    trainer.close()
    with pytest.raises(ValueError, match="closed"):
        trainer.step()


def test_assigned_checkpoint_settings_take_effect(tmp_path):
    trainer = make_trainer(ReplayAdder, iteration_steps=10, run_dir=tmp_path)
    trainer.checkpoint_every, trainer.checkpoint_buffer = 20, False
    trainer.run(50)
    files = sorted(tmp_path.glob("checkpoints/step-*"))
    assert [int(file.stem[5:]) for file in files] == [20, 40, 50]
    for saved in (*files, trainer.save()):
        assert not rlkit.checkpoint.read(saved).meta["has_buffer"]


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("checkpoint_every", 10, ValueError, "need a run_dir"),
        ("checkpoint_every", "10", TypeError, "whole number"),
        ("checkpoint_buffer", False, ValueError, "no replay buffer"),
        ("keep_checkpoints", 5, AttributeError, "fixed once"),
        ("callbacks", [], AttributeError, "fixed once"),
        ("policy", None, AttributeError, "fixed once"),
    ],
)
def test_an_assignment_that_could_not_take_effect_is_refused(name, value, error, message):
    with pytest.raises(error, match=message):
        setattr(make_trainer(), name, value)


def test_loggers_may_come_from_any_iterable():
    logger = rlkit.Logger()
    assert make_trainer(loggers=iter([logger])).loggers == (logger,)


def test_piped_progress_is_whole_lines(capsys):
    make_trainer(progress=True).run(25)
    captured = capsys.readouterr()
    assert captured.out == ""
    assert "\r" not in captured.err
    assert captured.err.startswith("100%")
    assert captured.err.endswith(" steps/s, return=5]\n")


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    make_trainer(progress=True).run(25)
    last = capsys.readouterr().err.split("\r")[-1]
    assert last.startswith("100%|")
    assert "steps/s, return=5" in last


def test_a_notebook_gets_a_bar(monkeypatch):
    stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr("sys.stderr", stream)
    make_trainer(progress=True).run(25)
    assert stream.getvalue().split("\r")[-1].startswith("100%|")
