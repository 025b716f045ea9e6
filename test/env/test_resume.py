import os
import random
import re
from collections import deque

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import torch

from rlkit import checkpoint
from rlkit.env import (
    DummyVectorEnv,
    SubprocVectorEnv,
    VectorEnvNormObs,
    VectorEnvWrapper,
    make_envs,
)
from rlkit.env.adapting import as_columnar, as_vector_env
from rlkit.env.state import fingerprint, is_plain
from rlkit.utils import RunningMeanStd
from test.env.toys import Counter, Scripted

BOTH = np.arange(2)


def play(envs, steps):
    """Everything that random actions bring, first observations of later episodes included."""
    seen = []
    for _ in range(steps):
        step = envs.step(np.array([space.sample() for space in envs.action_spaces]), BOTH)
        done = BOTH[step.terminated | step.truncated]
        first = envs.restart(done) if len(done) else None
        seen.append(fingerprint([step[:5], first and first[0]]))
    return seen


def started(envs):
    envs = as_columnar(envs)
    envs.reset(BOTH)
    return envs


def assert_resumes(make, before=13):
    unbroken, saved, resumed = started(make(0)), started(make(0)), started(make(99))
    expected = play(unbroken, before + 30)[before:]
    play(saved, before)
    tree = saved.snapshot()
    digest = fingerprint(tree)
    assert is_plain(tree) and play(saved, 30) == expected
    for _ in range(2):
        assert resumed.restore(tree) == {}
        assert fingerprint(resumed.snapshot()) == digest
        assert play(resumed, 30) == expected
    assert fingerprint(tree) == digest
    for envs in (unbroken, saved, resumed):
        envs.close()


def reasons(make, steps=2):
    saved, resumed = started(make()), started(make())
    play(saved, steps)
    return resumed.restore(saved.snapshot())


@pytest.mark.parametrize("vectorize", ["dummy", "subprocess"])
@pytest.mark.parametrize("before", [0, 4, 13])
@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Hopper-v5"])
def test_resumed_envs_equal_unbroken_ones(task, before, vectorize):
    if task == "Hopper-v5":
        pytest.importorskip("mujoco")
    limit = {"max_episode_steps": 9}
    assert_resumes(lambda s: make_envs(task, 2, s, vectorize=vectorize, env_kwargs=limit), before)


class Holder:
    def __init__(self, tree):
        self.tree = tree


@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1"])
def test_snapshot_survives_a_checkpoint(task):
    saved, resumed = (started(VectorEnvNormObs(make_envs(task, 2, seed))) for seed in (0, 9))
    play(saved, 25)
    loaded = Holder(None)
    checkpoint.read(checkpoint.save(Holder(saved.snapshot()))).restore(loaded)
    assert resumed.restore(loaded.tree) == {}
    assert play(resumed, 30) == play(saved, 30)


def test_unseeded_envs_resume():
    saved, resumed = started(make_envs("CartPole-v1", 2)), started(make_envs("CartPole-v1", 2))
    play(saved, 3)
    assert resumed.restore(saved.snapshot()) == {}
    assert play(resumed, 50) == play(saved, 50)


def test_pending_seeds_options_and_assigned_attributes_are_kept():
    saved, resumed = make_envs("CartPole-v1", 2, 0), make_envs("CartPole-v1", 2, 1)
    saved.set_env_attr("gravity", 3.0)
    saved.reset(options={"low": 0.1, "high": 0.11})
    saved.step([0, 1])
    saved.seed(7)
    assert as_columnar(resumed).restore(as_columnar(saved).snapshot()) == {}
    assert resumed.step([1, 1])[0].tolist() == saved.step([1, 1])[0].tolist()
    assert resumed.reset()[0].tolist() == make_envs("CartPole-v1", 2, 7).reset()[0].tolist()


def test_normaliser_statistics_are_kept():
    assert_resumes(lambda seed: VectorEnvNormObs(make_envs("CartPole-v1", 2, seed)))


def test_plain_attributes_of_a_users_wrapper_are_kept_and_others_are_named():
    class Drifting(VectorEnvWrapper):
        def __init__(self, venv, extra=None):
            super().__init__(venv)
            self.steps, self.extra, self.api_key = 0, extra, "hunter2-hunter2"
            self.statistics = RunningMeanStd()

        def step(self, action, id=None):
            self.steps += 1
            obs, *rest = super().step(action, id)
            self.statistics.update(obs)
            return self.statistics.norm(obs) + self.steps, *rest

    assert_resumes(lambda seed: Drifting(make_envs("CartPole-v1", 2, seed)))
    assert "hunter2" not in repr(started(Drifting(make_envs(Counter, 2))).snapshot())
    found = reasons(lambda: Drifting(make_envs(Counter, 2), (each for each in "ab")))
    assert "Drifting.extra is a generator" in found[0]


class Odometer(Counter):
    """Observes its steps over all episodes, which no replay of one episode can bring back."""

    total = 0

    def observe(self):
        self.total += 1
        return np.float32([self.total + self.np_random.random()])


class Hooked(Odometer):
    def state_dict(self):
        return {"t": self.t, "total": self.total}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_envs_own_hooks_replace_replay_also_under_a_time_limit():
    def make():
        return gym.wrappers.TimeLimit(Hooked(length=99), 5)

    assert_resumes(lambda seed: make_envs(make, 2, seed, replay=False))


def test_hooks_are_used_within_a_users_wrapper():
    assert_resumes(lambda seed: make_envs(lambda: Bonus(Hooked()), 2, seed))


class Bonus(gym.Wrapper):
    """Pays a bonus that grows over all episodes, and notes each action."""

    def __init__(self, env, ledger=os.devnull):
        super().__init__(env)
        self.ledger, self.bonus = ledger, 0.0

    def step(self, action):
        with open(self.ledger, "a") as file:
            file.write("order\n")
        obs, reward, *rest = super().step(action)
        self.bonus += 1
        return obs, reward + self.bonus, *rest


class Streaming(Counter):
    """Its prices come from a generator object, whose state nobody can read."""

    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.prices = (self.episodes * 10 + t for t in range(100))
        return super().reset(seed=seed, options=options)

    def observe(self):
        return np.float32([next(self.prices)])


class Sampling(Counter):
    noise = observation_space = gym.spaces.Box(0, 1, (1,))

    def observe(self):
        return self.noise.sample()


def test_the_generator_of_a_space_that_a_class_declares_is_kept():
    saved = started(make_envs(Sampling, 2))
    play(saved, 2)
    tree, expected = saved.snapshot(), play(saved, 9)
    resumed = started(make_envs(Sampling, 2))
    assert resumed.restore(tree) == {} and play(resumed, 9) == expected


def lander(**kwargs):
    pytest.importorskip("Box2D")
    return gym.make("LunarLander-v3", max_episode_steps=9, **kwargs)


def normalised(env):
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))


def hopper():
    pytest.importorskip("mujoco")
    return gym.make("Hopper-v5", max_episode_steps=9)


@pytest.mark.parametrize(
    ("make", "replay"),
    [
        (Odometer, None),
        (Odometer, False),
        (Odometer, True),
        (Streaming, True),
        (lambda: normalised(Counter()), None),
        (lambda: gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 3), False),
        (lambda: gym.wrappers.StickyAction(gym.make("CartPole-v1"), 0.5), False),
        (lambda: Bonus(normalised(hopper())), None),
        (lander, None),
        (lambda: normalised(lander()), None),
        (lambda: Bonus(lander()), True),
    ],
)
def test_envs_and_wrappers_that_remember_resume_exactly(make, replay):
    assert_resumes(lambda seed: make_envs(make, 2, seed, replay=replay))


@pytest.mark.parametrize("vectorize", ["dummy", "subprocess"])
def test_what_foreach_env_changed_is_kept(vectorize):
    def weaken(env):
        env.unwrapped.model.opt.gravity[2] = -1
        env.unwrapped.model.opt.timestep /= 2

    with (
        make_envs(hopper, 2, 0, vectorize=vectorize) as saved,
        make_envs(hopper, 2, 1, vectorize=vectorize) as resumed,
    ):
        saved.foreach_env(weaken)
        saved, resumed = started(saved), started(resumed)
        play(saved, 4)
        assert resumed.restore(saved.snapshot()) == {}
        assert play(resumed, 20) == play(saved, 20)


def unrepeatable(time):
    return [float(int.from_bytes(os.urandom(3)))]


class OwnLander:
    def __new__(cls):
        return type("Mine", (type(lander().unwrapped),), {"__module__": __name__})()


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (Streaming, {}, "Streaming.prices holds a generator.*not a known simulator.*replay=True"),
        (Streaming, {"replay": False}, "turned off"),
        (lambda: Streaming(99), {"replay": 3}, "longer than the 3 steps"),
        (lambda: Scripted(unrepeatable), {"replay": True}, "other res"),
        (lander, {"replay": False}, "turned off"),
        (OwnLander, {}, "not a known simulator"),
        (lambda: Bonus(lander()), {}, "not a known simulator"),
        (lambda: gym.wrappers.TransformReward(lander(), lambda r: r), {}, "not a known simulator"),
    ],
)
def test_inexact_resume_says_why(make, options, reason):
    found = reasons(lambda: make_envs(make, 2, **options), steps=4)
    assert list(found) == [0, 1] and re.search(reason, found[1])


@pytest.mark.parametrize("inner", [Counter, Streaming, lander])
def test_restoring_sends_no_action_through_a_users_wrapper_and_keeps_its_state(inner, tmp_path):
    ledger = tmp_path / "orders"
    saved, resumed = (make_envs(lambda: Bonus(inner(), ledger), 2) for _ in range(2))
    play(started(saved), 2)
    as_columnar(resumed).restore(as_columnar(saved).snapshot())
    assert ledger.read_text().count("order") == 4
    assert resumed.get_env_attr("bonus") == [2, 2]


def test_the_setting_of_replay_when_loading_decides():
    def make(seed, replay):
        return started(as_vector_env(make_envs(lambda: Bonus(lander()), 2, seed), replay))

    def stateless(seed, replay):
        env = make_envs(lambda: gym.wrappers.TransformReward(lander(), abs), 2, seed)
        return started(as_vector_env(env, replay))

    saved, resumed = stateless(0, None), stateless(1, True)
    play(saved, 2)
    assert resumed.restore(saved.snapshot()) == {} and play(resumed, 20) == play(saved, 20)
    play(saved := make(0, True), 2)
    assert "replay=True" in make(1, None).restore(saved.snapshot())[0]


def test_only_the_env_that_was_built_otherwise_is_reported():
    saved = started(DummyVectorEnv([Counter, Counter]))
    play(saved, 2)
    resumed = started(DummyVectorEnv([Counter, lambda: Counter(1)]))
    assert resumed.restore(saved.snapshot()) == {1: "it was built with another Counter.length"}
    assert resumed.venv.get_env_attr("length") == [3, 1]


def test_an_env_that_was_used_before_it_was_handed_over_resumes_in_a_new_one():
    used = [gym.make("CartPole-v1"), Odometer()]
    for env in used:
        env.reset(seed=3)
        env.step(0)
    saved = DummyVectorEnv([lambda env=env: env for env in used])
    resumed = DummyVectorEnv([lambda: gym.make("CartPole-v1"), Odometer])
    saved.reset()
    assert resumed._restore(saved._snapshot()) == {}
    assert fingerprint(resumed.step([1, 1])[0]) == fingerprint(saved.step([1, 1])[0])


class Sloppy(Counter):
    def observe(self):
        return np.float32([np.random.randn() + random.gauss(0, 1) + torch.rand(()).item()])


def test_draws_from_global_generators_are_seeded_and_resumed_and_disturb_nobody():
    def states():
        return fingerprint([random.getstate(), np.random.get_state(), torch.get_rng_state()])

    before = states()
    assert_resumes(lambda seed: make_envs(Sloppy, 2, seed))
    assert states() == before
    first = make_envs(Sloppy, 2, 0).reset()[0]
    assert first[0] != first[1] and first[1] == make_envs(Sloppy, 1, 1).reset()[0][0]


def gymnasium_vector(kind, make=Odometer):
    if kind == "native":
        return gym.make_vec("CartPole-v1", 2, max_episode_steps=9)
    cls = gym.vector.AsyncVectorEnv if kind == "async" else gym.vector.SyncVectorEnv
    return cls([make] * 2)


@pytest.mark.parametrize("before", [3, 9, 13])
@pytest.mark.parametrize("kind", ["sync", "native"])
def test_gymnasium_vector_envs_and_their_wrappers_resume_exactly(kind, before):
    def make(seed):
        inner = gym.wrappers.vector.NormalizeObservation(gymnasium_vector(kind))
        envs = as_vector_env(gym.wrappers.vector.NormalizeReward(inner))
        envs.seed(seed)
        return envs

    assert_resumes(make, before)


@pytest.mark.parametrize(
    ("kind", "make", "reason"),
    [
        ("async", Odometer, "AsyncVectorEnv"),
        ("sync", Streaming, "prices"),
        ("sync", Sloppy, "global"),
    ],
)
def test_gymnasium_vector_envs_that_restart_keep_their_statistics(kind, make, reason):
    saved, resumed = (
        started(gym.wrappers.vector.NormalizeObservation(gymnasium_vector(kind, make)))
        for _ in range(2)
    )
    play(saved, 5)
    assert reason in resumed.restore(saved.snapshot())[1]
    assert fingerprint(vars(resumed.venv.obs_rms)) == fingerprint(vars(saved.venv.obs_rms))
    saved.close()
    resumed.close()


@pytest.mark.parametrize("name", ["classic/tictactoe-v3", "classic/rps-v2", "mpe/simple_spread-v4"])
def test_pettingzoo_envs_resume_by_value(name):
    pytest.importorskip("mpe2")

    def play_legally(envs, steps):
        seen = []
        for _ in range(steps):
            (env,) = envs.foreach_env(lambda env: env)
            obs = env.observe(env.agent_selection)
            action = int(obs["action_mask"].argmax()) if isinstance(obs, dict) else 1
            result = envs.step([action])
            seen.append(fingerprint([result[:4], envs.reset()[0] if result[2][0] else None]))
        return seen

    saved, resumed = (
        make_envs(lambda: pettingzoo.make("aec", name), 1, seed, replay=False) for seed in (0, 1)
    )
    saved.reset()
    play_legally(saved, 4)
    assert resumed._restore(saved._snapshot()) == {}
    assert play_legally(resumed, 90) == play_legally(saved, 90)


def test_async_workers_and_other_layouts_are_inexact():
    tree = started(make_envs(Counter, 2)).snapshot()
    assert "2 envs were saved" in as_columnar(make_envs(Counter, 3)).restore(tree)[2]
    assert "without" in as_columnar(VectorEnvNormObs(make_envs(Counter, 2))).restore(tree)[0]
    with make_envs(Counter, 2, vectorize="subprocess", wait_num=1) as envs:
        envs = started(envs)
        envs.step(BOTH, BOTH)
        found = envs.restore(envs.snapshot())
        assert len(found) == 2 and "timing" in found[0]
        assert envs.reset(BOTH)[0].tolist() == [[0], [0]]


class Trail(gym.Env):
    """Observes a deque, which is a public attribute too."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.trail = deque([0.0], 1)
        return self.trail, {}

    def step(self, action):
        self.trail.append(self.trail[0] + 1)
        return self.trail, 1.0, False, False, {}


@pytest.mark.parametrize(
    ("wrap", "stored"),
    [
        (lambda env: env, "5c3545449e76d177eb7126e5da9de97e586f3287b7e508260fb63a6f5671e6e0"),
        (
            gym.wrappers.NormalizeReward,
            "679e8291eecc1c6dcf6e33352d91e9a75237f9752678f48d2362aa74c3032514",
        ),
    ],
    ids=["bare", "normalised"],
)
def test_a_replay_matches_the_digest_that_older_checkpoints_have_for_a_deque(wrap, stored):
    saved, resumed = (make_envs(lambda: wrap(Trail()), 1, 0, replay=True) for _ in range(2))
    saved.reset()
    saved.step([1])
    tree = saved._snapshot()
    tree["envs"][0]["outcome"] = stored
    assert resumed._restore(tree) == {} and resumed.step([1])[0].tolist() == [[2]]


@pytest.mark.parametrize("cls", [DummyVectorEnv, SubprocVectorEnv])
def test_only_what_a_subclass_adds_to_a_vector_env_is_saved_as_its_state(cls):
    class Counting(cls):
        def step(self, action, id=None):
            self._steps = getattr(self, "_steps", 0) + 1
            return super().step(action, id)

    with Counting([Counter]) as saved, Counting([Counter]) as resumed:
        saved.reset()
        saved.step([0])
        tree = saved._snapshot()
        assert [edits["set"] for _, edits in tree["values"]["edits"]] == [[("_steps", 1)]]
        assert resumed._restore(tree) == {} and resumed._steps == 1
