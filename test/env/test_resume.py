import gymnasium as gym
import numpy as np
import pytest

from rlkit import checkpoint
from rlkit.env import DummyVectorEnv, VectorEnvNormObs, VectorEnvWrapper, make_envs
from rlkit.env.columnar import as_columnar
from rlkit.env.state import fingerprint, is_plain
from test.env.toys import Counter, Scripted

BOTH = np.arange(2)


def play(envs, steps):
    """Everything that random actions bring, first observations of later episodes included."""
    seen = []
    for _ in range(steps):
        step = envs.step(np.array([space.sample() for space in envs.action_spaces]), BOTH)
        done = BOTH[step.terminated | step.truncated]
        first = envs.restart(done)[0] if len(done) else None
        seen.append(fingerprint([step[:5], first]))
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
            self.steps, self.extra = 0, extra

        def step(self, action, id=None):
            self.steps += 1
            obs, *rest = super().step(action, id)
            return obs + self.steps, *rest

    assert_resumes(lambda seed: Drifting(make_envs("CartPole-v1", 2, seed)))
    assert "['extra']" in reasons(lambda: Drifting(make_envs(Counter, 2), object()))[0]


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


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (Odometer, {}, "other results"),
        (lambda: Scripted(lambda t: np.random.default_rng().random(1)), {}, "other results"),
        (Counter, {"replay": False}, "turned off"),
        (lambda: Counter(99), {"replay": 3}, "longer than the 3 steps"),
        (lambda: gym.wrappers.NormalizeObservation(Counter()), {}, "NormalizeObservation"),
        (lambda: gym.wrappers.NormalizeReward(Counter()), {}, "NormalizeReward"),
        (lambda: gym.Wrapper(Hooked()), {}, "wrappers around Hooked"),
    ],
)
def test_inexact_resume_says_why(make, options, reason):
    found = reasons(lambda: make_envs(make, 2, **options), steps=4)
    assert list(found) == [0, 1] and reason in found[1]


def test_replay_turned_off_sends_no_action():
    saved, resumed = started(make_envs(Counter, 2)), make_envs(Counter, 2, replay=False)
    play(saved, 2)
    assert len(as_columnar(resumed).restore(saved.snapshot())) == 2
    assert resumed.get_env_attr("t") == [None, None]


def test_only_the_env_that_changed_is_reported():
    saved = started(DummyVectorEnv([Counter, Counter]))
    play(saved, 2)
    found = started(DummyVectorEnv([Counter, lambda: Counter(1)])).restore(saved.snapshot())
    assert list(found) == [1] and "stepped after the end" in found[1]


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
