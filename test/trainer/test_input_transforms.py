import copy
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

import rlkit
from rlkit.data import Collector
from rlkit.env import VectorEnvNormObs, VectorEnvWrapper, make_envs
from rlkit.exporting import format_of

SHORT = {
    **{"steps": 128, "rollout_steps": 32, "epochs": 1, "hidden": (8,), "seed": 0},
    **{"normalize_obs": False, "capture": False, "progress": False},
}
LEVELS = np.float32([[98.5], [99.5], [100.5], [101.5]])


class Levels(gymnasium.Env):
    """Pays 1 for saying whether a level is above 100."""

    observation_space = Box(0, 200, (1,), np.float32)
    action_space = Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._look(), {}

    def step(self, action):
        reward = float(action == (self.level > 100))
        self.steps += 1
        return self._look(), reward, False, self.steps == 4, {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)

    def _look(self):
        self.level = 100 + self.np_random.choice([-1, 1]) * self.np_random.uniform(0.7, 1.5)
        return np.float32([self.level])


class Centered(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = Box(-np.inf, np.inf, (1,), np.float32)
        self.total, self.seen = np.zeros(1), 0

    def observation(self, obs):
        self.total, self.seen = self.total + obs, self.seen + 1
        return np.float32(obs - self.total / self.seen)


class CenteredEnvs(VectorEnvWrapper):
    def __init__(self, venv):
        super().__init__(venv)
        self.middle, self.seen = np.zeros(1), 0

    def reset(self, id=None, **kwargs):
        obs, infos = self.venv.reset(id, **kwargs)
        return self._centered(obs), infos

    def step(self, action, id=None):
        obs, *rest = self.venv.step(action, id)
        return self._centered(obs), *rest

    def _centered(self, obs):
        self.seen += len(obs)
        self.middle = self.middle + (obs - self.middle).sum(0) / self.seen
        return np.float32(obs - self.middle)


class Judge(rlkit.policy.PPO):
    """Says whether its last input is positive, which is always right if that is centred."""

    def choose(self, view, explore, details=False):
        if explore:
            return super().choose(view, explore, details)
        act = (view["obs"].flatten(1)[:, -1] > 0).long()
        return {"act": act, "env_act": act}


def normalized():
    return wrappers.NormalizeObservation(Levels())


def train(env, **settings):
    return rlkit.train(Judge, env, **{**SHORT, **settings})


def load(saved):
    return rlkit.load_policy(saved, algorithm=Judge, capture=False)


def is_perfect(stats):
    return stats.returns.tolist() == [4] * len(stats.returns)


def acts_right(policy):
    return policy.act(LEVELS)[0].tolist() == [0, 0, 1, 1]


def vector_of(cls, make=Levels):
    return cls([make] * 2)


NORMALIZED = {
    "VectorEnvNormObs": lambda: {"env": VectorEnvNormObs(make_envs(Levels, 2))},
    "NormalizeObservation": lambda: {"env": normalized, "num_envs": 2},
    "an instance": lambda: {"env": normalized()},
    "subprocess": lambda: {"env": normalized, "num_envs": 2, "vectorize": "subprocess"},
    "workers": lambda: {"env": normalized, "num_envs": 2, "num_workers": 2},
    "vector wrapper": lambda: {
        "env": wrappers.vector.NormalizeObservation(vector_of(gymnasium.vector.SyncVectorEnv))
    },
    "SyncVectorEnv": lambda: {"env": vector_of(gymnasium.vector.SyncVectorEnv, normalized)},
    "AsyncVectorEnv": lambda: {"env": vector_of(gymnasium.vector.AsyncVectorEnv, normalized)},
}


@pytest.mark.parametrize("kind", NORMALIZED)
def test_statistics_reach_evaluation_and_saved_policies(kind, tmp_path):
    settings = {"eval_env": Levels, "eval_every": 128, "run_dir": tmp_path / "run"}
    with train(**NORMALIZED[kind](), **settings) as trainer:
        assert trainer.result["evaluation"]["return_mean"] == 4
    trainer.policy.save(tmp_path / "policy.ckpt")
    assert is_perfect(trainer.evaluate())
    assert acts_right(trainer.policy) and acts_right(copy.deepcopy(trainer.policy))
    for saved in ("run", "run/checkpoints/best.ckpt", "policy.ckpt"):
        assert acts_right(load(tmp_path / saved))
    for env in (Levels, normalized):
        assert is_perfect(rlkit.evaluate(tmp_path / "policy.ckpt", env=env, algorithm=Judge))


@pytest.fixture(scope="module")
def saved():
    with train(VectorEnvNormObs(make_envs(Levels, 2))) as trainer:
        return trainer.save()


def test_act_normalises_by_the_wrappers_formula():
    envs = VectorEnvNormObs(make_envs(Levels, 2))
    policy = rlkit.train("ppo", envs, **SHORT).policy
    levels = np.float32([[50], [99.7], [103]])
    expected = policy.act(envs.get_obs_rms().norm(levels), details=True, raw=False)[2]
    np.testing.assert_array_equal(policy.act(levels, details=True)[2].value, expected.value)
    with pytest.raises(rlkit.errors.NonFiniteError):
        policy.act([np.inf])


def test_observations_that_look_normalised_are_pointed_out(saved):
    with pytest.warns(UserWarning, match="been through VectorEnvNormObs"):
        load(saved).act(LEVELS - 100)
    with pytest.warns(UserWarning, match="been through VectorEnvNormObs"):
        Collector(load(saved), wrappers.TransformObservation(Levels(), lambda x: x - 100, None))


@pytest.mark.parametrize("make", [normalized, lambda: Centered(Levels())])
def test_a_resumed_run_equals_an_unbroken_one(make):
    unbroken = train(make, num_envs=2)
    resumed = rlkit.load(unbroken.save(), env=make, algorithm=Judge, capture=False)
    for trainer in (unbroken, resumed):
        trainer.step()
    assert all(map(torch.equal, unbroken.policy.parameters(), resumed.policy.parameters()))
    np.testing.assert_equal(*(t.policy.input_transforms.describe() for t in (unbroken, resumed)))


def test_statistics_of_several_envs_are_pooled():
    def shifted(vector_index):
        env = wrappers.TransformObservation(Levels(), lambda x: x + 20 * vector_index, None)
        return wrappers.NormalizeObservation(env)

    (learnt,) = train(shifted, num_envs=2).policy.input_transforms.present().learnt
    np.testing.assert_allclose(learnt.moments.mean, 110, atol=0.5)
    np.testing.assert_allclose(learnt.moments.var, 101.3, rtol=0.1)


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_exported_files_take_raw_observations(saved, suffix, tmp_path):
    path = tmp_path / f"policy{suffix}"
    rlkit.export(saved, path, algorithm=Judge)
    run = format_of(path).load(path.read_bytes())
    assert run({"obs": LEVELS})["action"].tolist() == [0, 0, 1, 1]


def test_shared_statistics_are_applied_once():
    envs = VectorEnvNormObs(make_envs(Levels, 2))
    frozen = VectorEnvNormObs(make_envs(Levels, 2), update_obs_rms=False)
    frozen.set_obs_rms(envs.get_obs_rms())
    trainer = train(envs, eval_env=frozen, eval_every=64)
    count = envs.get_obs_rms().count
    assert is_perfect(trainer.evaluate())
    assert is_perfect(Collector(load(trainer.save()).eval(), frozen).collect(n_episode=4))
    assert frozen.get_obs_rms() is envs.get_obs_rms() and envs.get_obs_rms().count == count


@pytest.mark.parametrize(
    "make",
    [Levels, normalized, lambda: VectorEnvNormObs(make_envs(Levels, 2), update_obs_rms=False)],
)
def test_a_collector_gives_a_loaded_policy_its_inputs(saved, make):
    assert is_perfect(Collector(load(saved).eval(), make()).collect(n_episode=4))


def test_a_policy_that_is_trained_by_hand_follows_its_collector(tmp_path):
    with VectorEnvNormObs(make_envs(Levels, 2, 0, vectorize="subprocess")) as envs:
        policy = Judge(Discrete(2), envs.single_observation_space, capture=False, seed=0)
        collector = Collector(policy, envs, policy.make_buffer(2))
        watcher = Collector(policy.evaluator(), Levels())
        collector.collect(128)
    watcher.reset_env()
    assert is_perfect(watcher.collect(n_episode=4))
    policy.save(tmp_path / "policy.ckpt")
    assert acts_right(load(tmp_path / "policy.ckpt"))


def test_evaluation_changes_neither_the_run_nor_a_live_env():
    live = normalized()
    watched, alone = train(normalized, eval_env=live, eval_every=64), train(normalized)
    assert live.obs_rms.count < 1 and live.update_running_mean
    assert all(map(torch.equal, watched.policy.parameters(), alone.policy.parameters()))


def test_background_evaluation_and_videos_get_the_statistics(tmp_path):
    settings = {"eval_env": Levels, "eval_every": 64, "eval_parallel": True}
    with train(normalized, num_envs=2, **settings) as trainer:
        assert trainer.result["evaluation"]["return_mean"] == 4
        assert is_perfect(trainer.evaluation.film(trainer.policy, tmp_path / "a.gif"))


def test_a_recording_holds_the_observations_of_its_env(saved):
    rows = rlkit.offline.record(load(saved), Levels, episodes=3).buffer[:]
    assert (rows.rew == 1).all() and (abs(rows.obs - 100) < 2).all()


def test_a_run_goes_on_with_its_statistics(saved):
    with rlkit.load(saved, env=VectorEnvNormObs(make_envs(Levels, 2)), algorithm=Judge) as trainer:
        trainer.run(192)
        assert acts_right(trainer.policy)
        assert trainer.collector.env.get_obs_rms().count > 192


def test_a_run_is_not_restored_into_envs_without_its_wrapper(saved):
    policy = Judge(Discrete(2), Box(-np.inf, np.inf, (1,)), hidden=(8,), normalize_obs=False)
    trainer = rlkit.Trainer(policy, Collector(policy, make_envs(Levels, 2), policy.make_buffer(2)))
    with pytest.raises(ValueError, match="saved with VectorEnvNormObs"):
        trainer.restore(saved)


def test_a_version_1_run_has_the_statistics_of_its_envs():
    policy = rlkit.load_policy(Path(__file__).with_name("normalized_version_1.ckpt"))
    (learnt,) = policy.input_transforms.present().learnt
    np.testing.assert_allclose(learnt.moments.mean, 100, atol=0.5)
    values = policy.act(LEVELS, details=True)[2].value
    expected = policy.act(learnt.moments.norm(LEVELS), details=True, raw=False)[2].value
    np.testing.assert_array_equal(values, expected)


def test_frames_may_be_stacked_after_normalising(tmp_path):
    def stacked(make):
        return wrappers.FlattenObservation(wrappers.FrameStackObservation(make(), 3))

    trainer = train(partial(stacked, normalized), eval_env=partial(stacked, Levels), num_envs=2)
    assert is_perfect(trainer.evaluate())
    assert trainer.policy.act(LEVELS.repeat(3, 1))[0].tolist() == [0, 0, 1, 1]


def clipped():
    env = wrappers.TransformObservation(normalized(), lambda obs: obs.clip(-5, 5), None)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: np.clip(r, -0.1, 0.1))


UNREPRODUCIBLE = {
    "Centered": lambda: Centered(Levels()),
    "TransformObservation": clipped,
}


@pytest.mark.parametrize("vectorize", ["dummy", "subprocess"])
@pytest.mark.parametrize("name", UNREPRODUCIBLE)
def test_other_wrappers_are_lent_their_state_and_refused_without_it(name, vectorize, tmp_path):
    make = UNREPRODUCIBLE[name]
    with train(make, num_envs=2, vectorize=vectorize) as trainer:
        saved = trainer.save()
        assert is_perfect(trainer.evaluate())
    assert is_perfect(rlkit.evaluate(saved, env=make, algorithm=Judge, vectorize=vectorize))
    policy = load(saved)
    for use in (
        lambda: policy.act(LEVELS),
        lambda: rlkit.export(policy, tmp_path / "policy.pt2"),
        lambda: rlkit.evaluate(saved, env=Levels, algorithm=Judge),
        lambda: Collector(policy, Levels()),
    ):
        with pytest.raises(ValueError, match=name):
            use()
    assert not (tmp_path / "policy.pt2").exists()
    with policy.input_transforms.lend(env := make()):
        for seed in range(4):
            action = policy.act(env.reset(seed=seed)[0], raw=False)[0]
            assert action == (env.unwrapped.level > 100)


def test_a_users_vector_wrapper_is_lent_its_state():
    live = CenteredEnvs(make_envs(Levels, 1))
    trainer = train(CenteredEnvs(make_envs(Levels, 2)), eval_env=live)
    assert is_perfect(trainer.evaluate()) and live.seen == 0
    with pytest.raises(ValueError, match=r"CenteredEnvs.*raw=False"):
        trainer.policy.act(LEVELS)


def rescale(obs=None, obs_next=None, **others):
    return {"obs": obs - 100} if obs is not None else {"obs_next": obs_next - 100}


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1}])
def test_a_preprocess_fn_that_changes_observations_is_not_left_out(workers, tmp_path):
    with train(Levels, num_envs=2, preprocess_fn=rescale, **workers) as trainer:
        assert is_perfect(trainer.evaluate())
    trainer.policy.save(path := tmp_path / "policy.ckpt")
    for use in (
        lambda: load(path).act(LEVELS),
        lambda: rlkit.export(path, tmp_path / "policy.pt2", algorithm=Judge),
        lambda: rlkit.evaluate(path, env=Levels, algorithm=Judge),
        lambda: rlkit.offline.record(load(path), Levels, episodes=1),
    ):
        with pytest.raises(ValueError, match="preprocess_fn"):
            use()
    assert load(path).act(LEVELS - 100, raw=False)[0].tolist() == [0, 0, 1, 1]
    assert is_perfect(rlkit.evaluate(path, env=Levels, algorithm=Judge, preprocess_fn=rescale))
    (policy := load(path)).input_transforms.clear()
    assert policy.act(LEVELS - 100)[0].tolist() == [0, 0, 1, 1]


def double_rewards(**columns):
    return {**columns, "rew": 2 * columns["rew"]} if "rew" in columns else columns


def test_edited_rewards_matter_only_to_a_policy_that_reads_them():
    load(train(Levels, preprocess_fn=double_rewards).save()).act(LEVELS)
    for env, settings, name in (
        (Levels, {"preprocess_fn": double_rewards}, "preprocess_fn"),
        (lambda: wrappers.NormalizeReward(Levels()), {}, "NormalizeReward"),
    ):
        policy = rlkit.train("ppo", env, previous_reward=True, **SHORT, **settings).policy
        with pytest.raises(ValueError, match=f"previous reward.*{name}"):
            policy.act(LEVELS)


def test_the_previous_reward_is_clipped_as_in_training(tmp_path):
    settings = {"previous_reward": True, "clip_rewards": (0, 0.5), "memory": "gru"}
    policy = rlkit.load_policy(rlkit.train("ppo", Levels, **SHORT, **settings).save())
    state = policy.act([0.1])[1]
    large, limit, small = (policy.act([0.1], state, prev_rew=r)[1]["memory"] for r in (9, 0.5, 0))
    assert np.array_equal(large, limit) and not np.array_equal(limit, small)
    rlkit.export(policy, tmp_path / "policy.pt2")  # which checks the file against `act`


def test_the_zero_before_an_episodes_first_reward_is_not_clipped():
    settings = {"previous_reward": True, "clip_rewards": (2, 3), "memory": "gru"}
    policy = rlkit.train("ppo", Levels, **SHORT, **settings).policy

    def memory(state, **given):
        return policy.act([0.1], state, **given)[1]["memory"].tolist()

    assert memory(None) == memory(None, prev_rew=0) == memory(None, prev_rew=0, raw=False)
    assert memory(None) != memory(None, prev_rew=2)
    state = policy.act([0.1])[1]
    assert memory(state, prev_rew=0) == memory(state, prev_rew=2, raw=False)


def test_evaluation_returns_are_in_the_envs_own_units():
    trainer = train(lambda: wrappers.NormalizeReward(normalized()), num_envs=2)
    assert is_perfect(trainer.evaluate()) and acts_right(trainer.policy)


class ShiftsAndScales(gymnasium.Wrapper):
    """Learns the size of rewards, and the middle of observations at this `rate`."""

    def __init__(self, env, rate):
        super().__init__(env)
        self.rate, self.middle, self.size = rate, 100.0, 9.0

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        return obs - self.middle, info

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.middle += self.rate * (float(obs[0]) - self.middle)
        self.size += 0.01 * (reward - self.size)
        return obs - self.middle, reward / self.size, *rest


@pytest.mark.parametrize("rate", [0, 0.01])
def test_a_wrapper_that_scales_rewards_does_all_else_in_evaluation(rate):
    assert is_perfect(train(lambda: ShiftsAndScales(Levels(), rate), num_envs=2).evaluate())


class Centering:
    def __init__(self):
        self.total, self.seen = np.zeros(1), 0

    def __call__(self, obs=None, obs_next=None, **others):
        key, rows = ("obs", obs) if obs_next is None else ("obs_next", obs_next)
        self.total += rows.sum(0)
        self.seen += len(rows)
        return {key: np.float32(rows - self.total / self.seen)}


def enclosing():
    inner, calls = Centering(), 0

    def function(**columns):
        nonlocal calls
        calls += 1
        return {key: value + calls * 1e-4 for key, value in inner(**columns).items()}

    return function


@pytest.mark.parametrize("make", [Centering, lambda: Centering().__call__, enclosing])
def test_evaluation_leaves_the_state_of_a_preprocess_fn_alone(make):
    watched = train(Levels, preprocess_fn=make(), eval_every=32)
    alone = train(Levels, preprocess_fn=make())
    assert all(map(torch.equal, watched.policy.parameters(), alone.policy.parameters()))
    assert is_perfect(watched.evaluate())


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1}])
@pytest.mark.parametrize("make", [Centering, enclosing])
def test_the_state_of_a_preprocess_fn_is_saved(make, workers):
    with train(Levels, preprocess_fn=make(), **workers) as unbroken:
        assert is_perfect(unbroken.evaluate())
        saved = unbroken.save()
        unbroken.step()
    settings = {"env": Levels, "algorithm": Judge}
    assert is_perfect(rlkit.evaluate(saved, preprocess_fn=make(), **settings))
    with rlkit.load(saved, preprocess_fn=make(), capture=False, **settings) as resumed:
        resumed.step()
    assert all(map(torch.equal, unbroken.policy.parameters(), resumed.policy.parameters()))


class BuildsLate(gymnasium.ObservationWrapper):
    helper = None

    def observation(self, obs):
        self.helper = self.helper or Centering()
        return self.helper(obs[None])["obs"][0]


def test_a_wrapper_may_make_its_statistics_when_it_first_needs_them():
    settings = {"env": lambda: BuildsLate(Levels()), "algorithm": Judge}
    with rlkit.load(train(settings["env"]).save(), capture=False, **settings) as trainer:
        trainer.step()
        assert is_perfect(trainer.evaluate())


class WithLast(gymnasium.ObservationWrapper):
    """Shows the last level, and never forgets it at a reset."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space, self.last = Box(-np.inf, np.inf, (2,)), np.zeros(1)

    def observation(self, obs):
        last, self.last = self.last, obs
        return np.float32([last[0], obs[0]])


def test_a_wrapper_that_remembers_the_last_step_still_does_with_lent_state():
    policy = train(lambda: WithLast(Levels())).policy
    with policy.input_transforms.lend(env := WithLast(Levels())):
        first = env.reset(seed=0)[0]
        assert env.step(0)[0][0] == first[1]


class TwoLevels(ParallelEnv):
    metadata, possible_agents = {}, ("a", "b")

    def __init__(self):
        self.games = {agent: Levels() for agent in self.possible_agents}

    def observation_space(self, agent):
        return Levels.observation_space

    def action_space(self, agent):
        return Levels.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.games)
        return {agent: game.reset(seed)[0] for agent, game in self.games.items()}, {}

    def step(self, actions):
        results = [self.games[agent].step(action) for agent, action in actions.items()]
        self.agents = [] if results[0][3] else self.agents
        return tuple(dict(zip(actions, each, strict=True)) for each in zip(*results, strict=True))


class CenteredAgents(BaseParallelWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean = np.zeros(1)

    def reset(self, **kwargs):
        observations, infos = self.env.reset(**kwargs)
        return self._centered(observations), infos

    def step(self, actions):
        observations, *rest = self.env.step(actions)
        return self._centered(observations), *rest

    def _centered(self, observations):
        self.mean = self.mean + 0.1 * (observations["a"] - self.mean)
        return {agent: np.float32(obs - self.mean) for agent, obs in observations.items()}


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1}])
def test_statistics_of_a_wrapper_around_many_agents_travel(workers):
    def make():
        return CenteredAgents(TwoLevels())

    with train(make, num_envs=1, **workers) as trainer:
        assert trainer.evaluate().returns.tolist() == [8] * 10
        saved = trainer.save()
    assert rlkit.evaluate(saved, env=make, algorithm=Judge).returns.tolist() == [8] * 10
    with pytest.raises(ValueError, match="CenteredAgents"):
        rlkit.evaluate(saved, env=TwoLevels, algorithm=Judge)
    policies = load(saved)
    with pytest.raises(ValueError, match="CenteredAgents"):
        policies[policies.ids[0]].act(LEVELS)
