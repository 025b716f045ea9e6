import json
import random
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch

import rlkit
from rlkit.env import make_envs
from rlkit.experiment.preset import named_tables, preset
from rlkit.offline import record
from rlkit.policy import PPO, algorithms
from test.trainer.toys import Adder, Ticks


def build(algorithm="ppo", env="CartPole-v1", **keywords):
    return rlkit.train(algorithm, env, steps=0, progress=False, **keywords)


def test_importing_rlkit_is_lazy_and_every_name_resolves():
    code = (
        "import sys, rlkit; assert not {'torch', 'numpy', 'numba'} & set(sys.modules); "
        "rlkit.env.make_envs, rlkit.CheckpointError; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(getattr(rlkit, name).__name__ == name for name in rlkit.__all__)
    assert {"train", "data", "policy"} <= set(dir(rlkit))
    assert not hasattr(rlkit, "nothing")


def test_zero_steps_builds_without_running_or_writing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = build()
    assert (trainer.env_steps, trainer.result, trainer.schedule_steps) == (0, None, None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", sorted(algorithms()))
def test_every_preset_table_holds_only_known_keywords(name):
    from rlkit.experiment.config import OPTIONS

    cls = algorithms()[name]
    for table in ["default", *named_tables(cls)]:
        values = preset(cls, "any id", {"preset": table, "prioritized": True})
        assert "steps" in values
        assert values.keys() <= OPTIONS.keys() | cls.hyperparameters.keys()


@pytest.mark.parametrize(
    ("name", "table"),
    [
        (name, table)
        for name, cls in sorted(algorithms().items())
        for table in named_tables(cls)
        if table in gymnasium.registry and not table.startswith("LunarLander")  # needs Box2D
    ],
)
def test_classic_control_presets_build(name, table):
    if algorithms()[name].needs_dataset:
        data = record(build("ppo", table, capture=False).policy, table, steps=2)
        assert build(name, table, dataset=data).config["data"]["transitions"] == 2
    else:
        assert build(name, table).config["num_envs"] >= 1


def test_keywords_override_the_preset_and_a_number_ends_its_schedule():
    assert "lr" in build().scheduler.schedules
    trainer = build(lr=0.125, num_envs=3)
    assert "lr" not in trainer.scheduler.schedules
    assert (trainer.policy.lr, trainer.collector.env_num) == (0.125, 3)
    assert build(lr="cosine:0.5,0").policy.lr == 0.5


def test_a_default_that_a_subclass_sets_beats_the_preset():
    class Slow(PPO):
        lr = 1e-6

    trainer = build(Slow)
    assert (trainer.policy.lr, "lr" in trainer.scheduler.schedules) == (1e-6, False)
    assert trainer.policy.gamma == build().policy.gamma != PPO.hyperparameters["gamma"].default


def test_a_built_in_policy_that_diverges_leaves_good_weights_and_checkpoints(tmp_path):
    class Diverges(PPO):
        poison = 1.0

        def actor_loss(self, ratio, advantage):
            return super().actor_loss(ratio, advantage) * self.poison

    trainer = build(Diverges, run_dir=tmp_path, checkpoint_every=1, epochs=1)
    trainer.step()
    trainer.policy.poison = float("nan")
    with pytest.raises(rlkit.NonFiniteError):
        trainer.run(10_000)
    saved = rlkit.load_policy(tmp_path, algorithm=Diverges)
    assert saved.poison == 1
    assert all(map(torch.equal, saved.parameters(), trainer.policy.parameters()))


def test_presets_reach_subclasses_and_named_tables_reach_factories():
    class Mine(PPO):
        pass

    def make():
        return gymnasium.make("CartPole-v1")

    tuned = build().policy.settings()
    assert build(Mine).policy.settings() == tuned
    assert build(env="CartPole").policy.settings() == tuned
    assert build(env=make, preset="CartPole-v1").policy.settings() == tuned
    assert build(env=make).policy.settings() == build(preset="default").policy.settings() != tuned


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"learning_rate": 0.1}, "Did you mean 'lr'"),
        ({"eval_evry": 5}, "Did you mean 'eval_every'"),
        ({"algorithm": "POO"}, "Did you mean 'ppo'"),
        ({"algorithm": 3}, "name such as 'ppo'"),
        ({"preset": "atary"}, "Did you mean 'atari'"),
        ({"checkpoint_every": 5}, "without a run_dir"),
        ({"keep_checkpoints": 3}, "without a run_dir"),
        ({"iteration_steps": 64}, "Set rollout_steps"),
        ({"target_return": 5}, "no effect with steps=0"),
        ({"eval_every": None, "eval_parallel": True}, "no effect without eval_every"),
        ({"epochs": rlkit.Linear(9, 1)}, "cannot be scheduled"),
        ({"gamma": rlkit.Linear(0.9, 2)}, "gamma"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"env_kwargs": "g=1"}, "must be a dict"),
    ],
)
def test_bad_keywords_are_explained(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(**keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_envs": 4}, "has 2"),
        ({"env_kwargs": {}}, "already made"),
        ({"vectorize": "subprocess"}, "already made"),
        ({"eval_every": 100}, "no env to evaluate on"),
    ],
)
def test_keywords_that_contradict_a_live_env_are_refused_and_leave_it_open(keywords, message):
    envs = make_envs("CartPole-v1", 2)
    with pytest.raises(ValueError, match=message):
        build(env=envs, **keywords)
    assert not envs.is_closed


def test_a_failed_build_leaves_the_run_folder_free(tmp_path):
    with pytest.raises(ValueError, match="gamma"):
        build(run_dir=tmp_path / "run", gamma=7.0)
    assert not (tmp_path / "run").exists()


def test_a_drawn_seed_is_recorded_and_rebuilds_the_run(tmp_path):
    first = build(run_dir=tmp_path)
    seed = json.loads((tmp_path / "config.json").read_text())["seed"]
    assert all(map(torch.equal, build(seed=seed).policy.parameters(), first.policy.parameters()))
    assert build().config["seed"] != seed


@pytest.mark.parametrize(
    "make",
    [
        lambda: gymnasium.make("CartPole-v1"),
        lambda: make_envs("CartPole-v1", 2),
        lambda: gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync"),
    ],
)
def test_the_seed_also_fixes_a_live_env(make):
    def observations(seed):
        trainer = build(env=make(), seed=seed)
        trainer.collector.collect(4, random=True)
        return trainer.collector.buffer[:].obs

    assert np.array_equal(observations(0), observations(0))
    assert not np.array_equal(observations(0), observations(1))


def test_global_generators_and_torch_settings_are_left_alone():
    def state():
        generators = random.getstate(), np.random.get_state()[1], torch.get_rng_state()
        return repr([list(each) for each in generators]), torch.get_num_threads()

    before = state()
    rlkit.train("ppo", "CartPole-v1", steps=1, progress=False).evaluate(1)
    assert state() == before


def test_a_users_own_policy_class_trains_with_its_own_keywords():
    class Own(Adder):
        rollout_steps = 5

    trainer = rlkit.train(Own, Ticks, 20, num_envs=2, lr=2.0, progress=False)
    assert trainer.policy.weight.item() == 4
    with pytest.raises(ValueError, match="Give steps"):
        rlkit.train(Own, Ticks)


def test_other_limits_replace_the_presets_steps_but_not_its_schedules():
    trainer = rlkit.train("ppo", "CartPole-v1", iterations=1, capture=False, progress=False)
    assert trainer.limits.given() == {"iterations": 1}
    assert trainer.schedule_steps == preset(PPO, "CartPole-v1", {})["steps"]


def test_collector_options_pass_through():
    options = {"whole_episodes": True, "horizon": 4, "clip_rewards": (0, 0.5)}
    trainer = build(env=Ticks, num_envs=2, rollout_steps=6, capture=False, **options)
    result = trainer.step()
    assert (result["env_steps"], result["return_mean"]) == (16, 4)
    assert trainer.evaluate(1).lens.tolist() == [4]


def test_asynchronous_envs_train():
    options = {"vectorize": "subprocess", "wait_num": 1, "num_envs": 2, "rollout_steps": 8}
    with build(env=Ticks, capture=False, **options) as trainer:
        assert trainer.run(32)["gradient_steps"] > 0


def test_atari_presets_train_on_lives_and_evaluate_whole_games():
    pytest.importorskip("envpool")
    with build("dqn", "Breakout-v5", buffer_size=100, env_kwargs={"noop_max": 5}) as trainer:
        config = {
            key: trainer.collector.env.get_env_attr(key)[0] for key in ("episodic_life", "noop_max")
        }
        assert config == {"episodic_life": True, "noop_max": 5}
        assert trainer.policy.single_frames
        evaluated = trainer.evaluation.env_options["env_kwargs"]
        assert (evaluated["episodic_life"], evaluated["noop_max"]) == (False, 5)
