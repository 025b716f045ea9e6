import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkit.env import (
    ContinuousToDiscrete,
    DummyVectorEnv,
    MultiDiscreteToDiscrete,
    VectorEnvNormObs,
    VectorEnvWrapper,
    make_envs,
)
from rlkit.env.adapting import as_columnar
from rlkit.env.step_buffer import StepBuffer
from rlkit.errors import NonFiniteError
from rlkit.utils import RunningMeanStd
from test.env.toys import Counter, Scripted, transitions


def shifted(base):
    class Shifted(base):
        def reset(self, id=None, **kwargs):
            obs, infos = super().reset(id, **kwargs)
            return obs - 5, infos

        def step(self, action, id=None):
            obs, rew, *rest = super().step(action, id)
            return obs + 5, -rew, *rest

    return Shifted


class Forwarding:
    def __init__(self, venv):
        self.venv = venv

    def __getattr__(self, name):
        return getattr(self.venv, name)

    def reset(self, id=None):
        return self.venv.reset(id)

    def step(self, action, id=None):
        return self.venv.step(action, id)


@pytest.mark.parametrize(
    "make",
    [
        lambda: shifted(DummyVectorEnv)([lambda: Counter(1)]),
        lambda: shifted(VectorEnvWrapper)(make_envs(lambda: Counter(1))),
        lambda: shifted(VectorEnvNormObs)(make_envs(lambda: Counter(1)), update_obs_rms=False),
        lambda: VectorEnvNormObs(shifted(DummyVectorEnv)([lambda: Counter(1)]), False),
        lambda: shifted(Forwarding)(make_envs(lambda: Counter(1))),
    ],
)
def test_overridden_step_and_reset_are_honoured(make):
    seen = [(*old, rew, *new) for old, rew, new, *_ in transitions(make(), 2)[0]]
    assert np.allclose(seen, [(-5, -10, 6)] * 2)


def test_observations_are_normalised_by_all_seen_so_far():
    envs = VectorEnvNormObs(make_envs(Counter, 2))
    assert envs.reset()[0].tolist() == [[0], [0]]
    obs = envs.step([0, 0])[0]
    assert np.allclose(obs, 1) and envs.single_observation_space.contains(obs[0])
    frozen = VectorEnvNormObs(make_envs(Counter), update_obs_rms=False)
    frozen.set_obs_rms(envs.get_obs_rms())
    assert np.allclose([each[2] for each in transitions(frozen, 3)[0]], [[1], [3], [5]])
    assert envs.get_obs_rms().count == 4


@pytest.mark.parametrize(
    ("bad", "error"), [(np.array([np.inf, 0]), NonFiniteError), (np.zeros(1), ValueError)]
)
def test_normaliser_hides_no_fault_and_keeps_its_statistics(bad, error):
    envs = VectorEnvNormObs(make_envs(lambda: Scripted([np.ones(2), bad].__getitem__)))
    envs.reset()
    with pytest.raises(error):
        envs.step([0])
    assert envs.get_obs_rms().mean.tolist() == [1, 1]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.lists(st.floats(-1e3, 1e3), max_size=5), min_size=1, max_size=5))
def test_updated_and_merged_statistics_equal_those_of_all_rows(batches):
    updated, merged = RunningMeanStd(), RunningMeanStd(mean=3, std=7)
    for batch in [*batches, [1.0]]:
        updated.update(batch)
        part = RunningMeanStd()
        part.update(batch)
        merged.merge(part)
    values = np.concatenate([*batches, [1.0]])
    for each in (updated, merged):
        assert each.count == len(values)
        assert np.allclose([each.mean, each.var], [values.mean(), values.var()], 1e-12, 1e-9)


def test_norm_scales_by_the_given_std_and_clips():
    assert np.allclose(RunningMeanStd(1, 2, clip_max=3).norm([3, 99, -99]), [1, 3, -3])


def with_actions(space):
    env = Counter()
    env.action_space = space
    return env


def test_continuous_actions_become_an_even_grid():
    box = spaces.Box(np.float32([-1, 0]), np.float32([1, 3]))
    env = ContinuousToDiscrete(with_actions(box), [3, 4])
    assert env.action_space == spaces.MultiDiscrete([3, 4])
    assert env.action([[0, 3], [1, 1], [2, 0]]).tolist() == [[-1, 3], [0, 1], [1, 0]]
    with pytest.raises(ValueError, match="not in"):
        env.action([-1, 0])
    with pytest.raises(TypeError, match="bounded"):
        ContinuousToDiscrete(with_actions(spaces.Box(-np.inf, 0, (1,))), 3)


def test_every_combination_has_one_number():
    env = MultiDiscreteToDiscrete(with_actions(spaces.MultiDiscrete([2, 3], start=[0, -1])))
    assert env.action_space == spaces.Discrete(6) and env.action(5).tolist() == [1, 1]
    assert env.action(np.arange(6)).tolist() == [[a, b] for a in (0, 1) for b in (-1, 0, 1)]
    pendulum = MultiDiscreteToDiscrete(ContinuousToDiscrete(gym.make("Pendulum-v1"), 5))
    pendulum.reset()
    pendulum.step(3)
    assert pendulum.unwrapped.last_u == 1


def test_a_vector_env_that_inherits_nothing_gives_and_takes_attributes():
    class Forwarding:
        def __init__(self, venv):
            self.venv = venv

        def __getattr__(self, name):
            return getattr(self.venv, name)

    envs = VectorEnvWrapper(Forwarding(make_envs("CartPole-v1", 2)))
    envs.set_env_attr("gravity", 1.0, id=1)
    assert envs.get_env_attr("gravity") == [9.8, 1.0]


@pytest.mark.parametrize(
    ("declared", "given"), [("f4", "f4"), ("f8", "f8"), ("i8", "i8"), ("f4", "i8"), ("f4", "f8")]
)
def test_normalised_steps_are_the_same_in_a_step_buffer(declared, given):
    def make():
        space = gym.spaces.Box(-np.inf, np.inf, (4,), np.dtype(declared))
        env = gym.make("CartPole-v1")
        return gym.wrappers.TransformObservation(env, lambda x: (x * 1e9).astype(given), space)

    public, other = (VectorEnvNormObs(make_envs(make, 3, seed=0)) for _ in range(2))
    columnar, steps, actions = as_columnar(other), StepBuffer(3), np.array([0, 1, 0])
    public.reset()
    columnar.reset(steps.all_envs)
    for _ in range(4):
        columnar.step_into(actions, steps)
        expected = public.step(actions)[0]
        np.testing.assert_array_equal(steps.layout.columns["obs_next"], expected, strict=True)
