import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

from rlkit.testing import (
    BanditEnv,
    ConstantRewardEnv,
    HiddenVelocityCartPole,
    ImageVectorEnv,
    RandomEnv,
    RecallEnv,
    assert_close,
    check_env,
)

VECTOR = Box(-1, 1, (2,))
NESTED = Dict(b=Tuple([Discrete(3, start=-1), Box(0, 1, ())]), a=MultiDiscrete([[2, 3]]))


def mean_return(env, act, episodes=1000):
    total = 0.0
    env.reset(seed=0)
    for _ in range(episodes):
        (obs, _), terminated = env.reset(), False
        while not terminated:
            obs, reward, terminated, _, _ = env.step(act(obs))
            total += reward
    return total / episodes


@pytest.mark.parametrize(
    "make",
    [
        ConstantRewardEnv,
        functools.partial(ConstantRewardEnv, NESTED, ending="truncated"),
        BanditEnv,
        functools.partial(BanditEnv, Box(1e-4, 2e-4, (2, 2))),
        RecallEnv,
        ImageVectorEnv,
        HiddenVelocityCartPole,
        functools.partial(RandomEnv, NESTED, MultiBinary([2, 2])),
        functools.partial(RandomEnv, NESTED, NESTED, mask="obs", blank_final_mask=True),
        functools.partial(RandomEnv, VECTOR, Discrete(4), mask="info", mask_key="mask"),
    ],
)
def test_every_toy_env_is_faultless(make):
    assert check_env(make, steps=100).findings == ()


def test_random_env_replays_from_its_generator_alone():
    space = Tuple([NESTED, Text(3), Sequence(VECTOR)])
    first, second = (RandomEnv(space, Discrete(1), termination_probability=0) for _ in range(2))
    first.reset(seed=1)
    second.reset(seed=2)
    second.np_random.bit_generator.state = first.np_random.bit_generator.state
    assert_close(second.reset(), first.reset(), rtol=0, atol=0)
    for step in range(10):
        second.observation_space.sample()
        result = first.step(0)
        assert_close(second.step(0), result, rtol=0, atol=0)
        assert result[2:4] == (False, step == 9)
    with pytest.raises(RuntimeError, match="reset it first"):
        first.step(0)


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (Discrete(3, start=-1), 2),
        (Discrete(3), 1.0),
        (Discrete(3), 2**70),
        (VECTOR, np.float32([0, 1.01])),
        (VECTOR, np.float32([0, np.nan])),
        (VECTOR, np.float32([[0, 0]])),
        (VECTOR, np.float64([0, 0])),
        (Box(0, 3, (1,), np.int64), [0.5]),
        (NESTED, {"a": np.array([[0, 0]])}),
        (NESTED, {"a": np.array([[0, 0]]), "b": (0, 2.0)}),
    ],
)
def test_action_outside_the_space_raises(space, action):
    env = RandomEnv(VECTOR, space)
    env.reset(seed=0)
    with pytest.raises(ValueError, match="is not in"):
        env.step(action)


@pytest.mark.parametrize("key", ["action_mask", "mask"])
@pytest.mark.parametrize("place", ["obs", "info"])
def test_exactly_the_masked_actions_raise(place, key):
    space = MultiDiscrete([2, 3], start=[-1, 5])
    env = RandomEnv(VECTOR, space, length=1, mask=place, mask_key=key, blank_final_mask=True)
    legal = 0
    for seed in range(60):
        obs, info = env.reset(seed=seed)
        mask, i, j = (obs if place == "obs" else info)[key], seed % 2, seed % 3
        assert mask[:2].any() and mask[2:].any()
        if mask[i] and mask[2 + j]:
            obs, *_, info = env.step(np.array([i - 1, j + 5]))
            assert not (obs if place == "obs" else info)[key].any()
            legal += 1
        else:
            with pytest.raises(ValueError, match="illegal"):
                env.step(np.array([i - 1, j + 5]))
    assert 15 < legal < 45


@pytest.mark.parametrize(
    ("ending", "values"), [("terminated", [3.5, 3, 2]), ("truncated", [4, 4, 4])]
)
def test_constant_reward_env_knows_its_values(ending, values):
    env = ConstantRewardEnv(reward=2, ending=ending)
    assert [env.value(0.5, step) for step in range(3)] == values
    assert env.reset()[0].tolist() == [1, 0, 0]
    expected = [
        ([0, 1, 0], 2, False, False, {}),
        ([0, 0, 1], 2, False, False, {}),
        ([1, 0, 0], 2, ending == "terminated", ending == "truncated", {}),
    ]
    assert_close([env.step(0) for _ in range(3)], expected)


def test_bandit_pays_most_for_its_best_action():
    discrete, box = BanditEnv(Discrete(3, start=-1)), BanditEnv(Box(0, 4, (2,)), contexts=2)
    assert discrete.best_action(np.eye(3)).tolist() == [0, 1, -1]
    assert box.best_action(np.eye(2)).tolist() == [[1, 3], [3, 1]]
    assert mean_return(discrete, discrete.best_action) == mean_return(box, box.best_action) == 1
    assert mean_return(discrete, lambda obs: 0) == pytest.approx(1 / 3, abs=0.05)
    assert mean_return(box, lambda obs: [2.0, 2.0], episodes=10) == 0.75


def test_recall_pays_for_the_cue_and_shows_nothing_of_it_later():
    env, later = RecallEnv(cues=3, delay=2), {}
    for seed in range(20):
        cue = int(env.reset(seed=seed)[0]["cue"].argmax())
        with pytest.raises(ValueError, match="illegal"):
            env.step(cue)
        later[cue] = [env.step(3) for _ in range(3)]
        with pytest.raises(ValueError, match="illegal"):
            env.step(3)
        assert env.step(0)[1:3] == (float(cue == 0), True)
    assert_close([later[1], later[2]], [later[0]] * 2, rtol=0, atol=0)
    memoryless = mean_return(env, lambda obs: obs["action_mask"].argmax())
    assert memoryless == pytest.approx(env.chance_return, abs=0.05)


def test_image_and_vector_are_both_needed():
    env = ImageVectorEnv()
    assert mean_return(env, env.best_action, episodes=50) == env.best_return
    no_image = mean_return(env, lambda obs: {**env.best_action(obs), "quadrant": 0})
    no_vector = mean_return(env, lambda obs: {**env.best_action(obs), "arm": ([0.0],)})
    assert_close([no_image, no_vector], [0.625, env.one_leaf_return], atol=0.02)


def test_cartpole_shows_position_and_angle_only():
    hidden, full = HiddenVelocityCartPole(), gymnasium.make("CartPole-v1")
    assert_close(hidden.reset(seed=0)[0], full.reset(seed=0)[0][[0, 2]])
    assert_close(hidden.step(1)[0], full.step(1)[0][[0, 2]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RandomEnv(VECTOR, 3), "two Gymnasium spaces"),
        (lambda: RandomEnv(VECTOR, VECTOR, mask="obs"), "needs Discrete"),
        (lambda: RandomEnv(VECTOR, Discrete(2), mask=True), "mask must be one of"),
        (lambda: RandomEnv(VECTOR, Discrete(2), blank_final_mask=True), "need mask="),
        (lambda: RandomEnv(VECTOR, VECTOR, length=0), "at least 1"),
        (lambda: ConstantRewardEnv(ending="truncated").value(1), "below 1"),
        (lambda: BanditEnv(Box(0, np.inf, (1,))), "finite bounds"),
        (lambda: BanditEnv(NESTED), "Discrete or a float Box"),
        (lambda: RecallEnv(delay=1.5), "must be a whole number"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
