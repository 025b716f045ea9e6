"""Gymnasium's Atari games: preprocessed as envpool's are, and left alone where the user says."""

import sys

import envpool
import gymnasium
import numpy as np
import pytest

import rlkit
from rlkit.data import Collector, ReplayBuffer
from rlkit.env import VectorEnvWrapper, atari, atari_ids, make_envs
from rlkit.experiment.training import over_preset
from rlkit.multiagent.scripted import ScriptedPolicy
from rlkit.policy import PPO
from rlkit.trainer.envs import time_limit

BREAKOUT = "atari:BreakoutNoFrameskip-v4"
LIVES = {"episodic_life": True, "reward_clip": True}
TINY = {"img_height": 8, "img_width": 8}
SMALL = {"num_envs": 1, "rollout_steps": 32, "epochs": 1, "seed": 0, "capture": False}
SMALL |= {"eval_every": None, "progress": False, "schedule_steps": 10_000}


@pytest.mark.parametrize(
    "keywords", [{}, {"gray_scale": False, "stack_num": 2, "frame_skip": 3, "img_width": 60}]
)
def test_frames_rewards_and_lives_are_envpools(keywords):
    keywords = {**LIVES, **keywords, "noop_max": 1}
    pool = envpool.make_gymnasium("Breakout-v5", num_envs=1, **keywords)
    game = atari.make(atari_ids.spec(BREAKOUT), **keywords)
    assert game.observation_space == pool.observation_space
    np.testing.assert_array_equal(game.reset()[0], pool.reset()[0][0])
    lives = []
    for action in np.random.default_rng(0).integers(4, size=(1000, 1)):
        obs, reward, done, _, info = game.step(action[0])
        theirs = pool.step(action)
        assert (reward, done, info["lives"]) == (theirs[1], theirs[2], theirs[4]["lives"])
        if not info["lives"]:
            break
        np.testing.assert_array_equal(obs, theirs[0][0])
        if done:
            lives.append(info["lives"])
            np.testing.assert_array_equal(game.reset()[0], pool.step(action)[0][0])
    assert lives == [4, 3, 2, 1]


@pytest.mark.parametrize("how", ["dummy", "subprocess", "wrapped"])
def test_a_buffer_has_lives_and_clipped_rewards_and_a_report_whole_games(how):
    vectorize, name = how if how == "subprocess" else None, "atari:ALE/SpaceInvaders-v5"
    with make_envs(name, 1, 0, vectorize=vectorize, env_kwargs=LIVES | TINY) as envs:
        policy, buffer = (
            PPO(envs.single_action_space, envs.single_observation_space),
            ReplayBuffer(2000),
        )
        collector = Collector(
            policy, VectorEnvWrapper(envs) if how == "wrapped" else envs, buffer, seed=0
        )
        stats = collector.collect(n_episode=1, random=True)
    rows = buffer[buffer.sample_indices(0)]
    assert rows.info.lives[rows.done].tolist() == [2, 1, 0]
    assert stats.lens.tolist() == [len(buffer)]
    # Each alien is worth 5 points or more.
    assert rows.rew.max() == 1
    assert stats.returns[0] >= 5 * rows.rew.sum()


def test_a_horizon_that_falls_on_a_lost_life_starts_a_new_game():
    keywords = {**LIVES, **TINY, "noop_max": 0}
    with make_envs(BREAKOUT, 1, 0, env_kwargs=keywords) as envs:
        envs.reset()
        horizon = next(n for n in range(1, 200) if envs.step([0])[2][0])
        policy = ScriptedPolicy(
            envs.single_action_space, envs.single_observation_space, 0, lambda _: 0
        )
        buffer = ReplayBuffer(400)
        envs.seed(0)
        Collector(policy, envs, buffer, seed=0, horizon=horizon).collect(n_episode=2)
    assert buffer.info.lives[: len(buffer)][buffer.done[: len(buffer)]].tolist() == [4, 4]


def test_the_time_limit_counts_the_steps_of_all_lives():
    game = atari.make(atari_ids.spec(BREAKOUT), **LIVES, **TINY, max_episode_steps=60)
    game.reset()
    ends = []
    for _ in range(60):
        _, _, terminated, truncated, _ = game.step(0)
        if terminated or truncated:
            ends.append((truncated, game.reset()[1]["lives"]))
    assert ends == [(False, 4), (False, 3), (True, 5)]


@pytest.mark.filterwarnings("error::rlkit.errors.InexactResumeWarning")
def test_a_run_with_sticky_actions_resumes_exactly_and_is_judged_by_whole_games():
    unbroken = rlkit.train("ppo", "ALE/Breakout-v5", 64, env_kwargs=TINY, **SMALL)
    resumed = rlkit.load(saved := unbroken.save(), env="ALE/Breakout-v5", capture=False)
    records = [each.run(steps=448) for each in (unbroken, resumed)]
    assert records[0]["length_mean"] == records[1]["length_mean"] > 100
    assert all(map(np.array_equal, *(x.policy.state_dict().values() for x in (unbroken, resumed))))
    assert rlkit.evaluate(saved, 1, capture=False).lens[0] > 100


@pytest.mark.filterwarnings("ignore::rlkit.errors.InexactResumeWarning")
def test_a_run_on_raw_frames_stays_raw_when_it_is_loaded_with_its_id():
    keywords = {"env_kwargs": {"obs_type": "ram"}, **SMALL}
    with rlkit.train("ppo", "ALE/Pong-v5", 0, **keywords) as trainer:
        loaded = rlkit.load(trainer.save(), env="ALE/Pong-v5", capture=False)
    assert loaded.collector.env.single_observation_space.shape == (128,)


def test_a_policy_keeps_its_frames_in_evaluation_and_as_the_start_of_a_run(tmp_path):
    small = {"cnn": "small", "hidden": (2,), **SMALL}
    raw = rlkit.train("ppo", "ALE/Pong-v5", 0, env_kwargs={"obs_type": "rgb"}, **small)
    raw.policy.save(alone := tmp_path / "policy.rlkit")
    assert rlkit.evaluate(alone, 1, env="ALE/Pong-v5", horizon=2, capture=False).lens == [2]
    stacking = rlkit.train("ppo", "ALE/Pong-v5", 0, **small)
    sources = raw, raw.policy, alone, stacking, stacking.policy, stacking.save()
    envs = [over_preset("ppo", {"env": "ALE/Pong-v5", "init_from": x}).config.env for x in sources]
    assert envs == ["ALE/Pong-v5"] * 3 + ["atari:ALE/Pong-v5"] * 3
    with pytest.raises(ValueError, match='write "atari:ALE/Pong-v5"'):
        rlkit.offline.record(stacking.policy, "ALE/Pong-v5", steps=1)


def test_a_game_takes_the_emulators_frameskip_and_declares_its_time_limit():
    with make_envs(BREAKOUT, env_kwargs={"frameskip": 3, "noop_max": 0}) as envs:
        envs.reset()
        before = envs.get_env_attr("ale")[0].getEpisodeFrameNumber()
        envs.step([0])
        assert envs.get_env_attr("ale")[0].getEpisodeFrameNumber() == before + 3
        assert time_limit(envs) == 27_000  # or evaluation would cut a game at 10,000 steps


@pytest.mark.parametrize("env", ["ALE/Pong-v5", "ALE/Pong", "PongNoFrameskip-v4", "atari:Pong-v4"])
def test_a_game_gets_the_preset_that_it_has_on_envpool(env):
    ours, theirs = (over_preset("ppo", {"env": each}).merged for each in (env, "envpool:Pong-v5"))
    assert ours["env"].startswith("atari:")
    assert ours == {**theirs, "env": ours["env"]}


@pytest.mark.parametrize(
    "keywords",
    [
        {"env_kwargs": {"obs_type": "rgb"}},
        {"wrappers": ["AtariPreprocessing"], "env_kwargs": {"frameskip": 1}, "preset": "atari"},
        {"preprocess_fn": print},
    ],
)
def test_a_game_whose_frames_the_user_sees_to_is_left_alone(keywords):
    config = over_preset(
        "ppo", {"env": "ALE/Pong-v5", "eval_env": "ALE/Pong-v5", **keywords}
    ).config
    assert (config.env, config.eval_env) == ("ALE/Pong-v5", "ALE/Pong-v5")
    assert config.env_kwargs == keywords.get("env_kwargs")


@pytest.mark.parametrize(
    ("env", "keywords", "message"),
    [
        (BREAKOUT, {"env_kwargs": {"frameskip": (2, 5)}}, "Give frame_skip"),
        (BREAKOUT, {"env_kwargs": {"obs_type": "ram"}}, "sets obs_type itself"),
        (BREAKOUT, {"env_kwargs": {"stack_num": 0}}, "stack_num"),
        (BREAKOUT, {"wrappers": ["AtariPreprocessing"]}, "preprocessed already"),
        (BREAKOUT, {"env_kwargs": LIVES, "num_agents": 2}, "whole unclipped games"),
        ("ALE/Pong-v5", {"env_kwargs": LIVES}, 'write "atari:ALE/Pong-v5"'),
        ("atari:ALE/Pnog-v5", {}, "atari:ALE/Pong-v5"),
    ],
)
def test_what_cannot_work_is_refused(env, keywords, message):
    with pytest.raises(ValueError, match=message):
        make_envs(env, **keywords)


@pytest.mark.parametrize("module", ["ale_py", "cv2"])
def test_a_missing_package_names_the_extra(module, monkeypatch):
    atari_ids.register("ALE/Pong-v5")
    monkeypatch.setitem(sys.modules, module, None)
    if module == "ale_py":
        monkeypatch.delitem(gymnasium.registry, "ALE/Pong-v5")
    with pytest.raises(ImportError, match="needs the extra `atari`"):
        rlkit.train("ppo", "ALE/Pong-v5", 0)
