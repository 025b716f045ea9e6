import warnings

import gymnasium as gym
import numpy as np
import pytest

from rlkit.env import VectorEnvNormObs, VectorEnvWrapper, make_envs
from rlkit.env.adapting import as_columnar
from rlkit.env.step_buffer import StepBuffer
from test.env.toys import transitions

envpool = pytest.importorskip("envpool")
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
BOTH = np.arange(2)


def pool(task="CartPole-v1", num_envs=2, **kwargs):
    return envpool.make_gymnasium(task, num_envs=num_envs, seed=3, **kwargs)


def naive(task, seed, steps, action, **kwargs):
    """One env of a pool, through envpool's own API and reset by hand."""
    env, seen = envpool.make_gymnasium(task, num_envs=1, seed=seed, **kwargs), []
    obs = env.reset()[0]
    for _ in range(steps):
        new, rew, terminated, truncated, _ = env.step(action)
        seen.append((obs[0].tolist(), rew.item(), new[0].tolist(), terminated[0], truncated[0]))
        obs = env.reset()[0] if terminated[0] or truncated[0] else new
    return seen


@pytest.mark.parametrize("batch_size", [3, 2])
@pytest.mark.parametrize(
    ("task", "action", "limit"),
    [
        ("CartPole-v1", np.ones(1, int), 500),
        ("Pendulum-v1", np.ones((1, 1)), 3),
        ("HalfCheetah-v4", np.full((1, 6), 0.5, np.float32), 3),
    ],
)
def test_transitions_are_those_of_envs_reset_by_hand(task, action, limit, batch_size):
    envs = pool(task, 4 if batch_size == 2 else 3, batch_size=batch_size, max_episode_steps=limit)
    seen = transitions(envs, 60, lambda ids: action.repeat(len(ids), axis=0))
    assert sum(map(len, seen)) >= 80
    for i, each in enumerate(seen):
        assert each == naive(task, 3 + i, len(each), action, max_episode_steps=limit)


def test_wrapper_with_its_own_step_gets_the_same_transitions():
    seen = transitions(VectorEnvWrapper(pool(max_episode_steps=3)), 6)
    assert seen[1] == naive("CartPole-v1", 4, 6, np.zeros(1, int), max_episode_steps=3)


def test_stepping_one_env_leaves_the_other_where_it_was():
    envs = as_columnar(pool(max_episode_steps=2))
    envs.reset(BOTH)
    assert [envs.step(BOTH[:1], BOTH[1:]).truncated.item() for _ in range(2)] == [False, True]
    step = envs.step(BOTH, BOTH[::-1])
    assert step.real.tolist() == [False, True] and step.info["elapsed_step"].tolist() == [0, 1]
    assert set(step.info) == {"elapsed_step", "env_id"} and envs.max_episode_steps == 2


def test_async_pool_resets_with_steps_in_flight_and_a_ragged_last_batch():
    envs, ids = as_columnar(pool(num_envs=5, batch_size=2)), np.arange(5)
    for _ in range(20):
        _, info = envs.reset(ids[::-1])
        assert info["env_id"].tolist() == [4, 3, 2, 1, 0] and not info["elapsed_step"].any()
        step = envs.step(np.zeros(5, int), ids)
        assert step.info["elapsed_step"].tolist() == [1, 1] and step.real is None
    flying = np.setdiff1d(ids, step.ids)
    with pytest.raises(ValueError, match="not been returned"):
        envs.step(BOTH[:1], flying[:1])
    with pytest.raises(ValueError, match="fewer than its batch_size"):
        envs.reset(ids[:1])
    envs.reset(step.ids)
    returned = []
    while len(returned) < 3:
        returned += envs.step(BOTH[:0], BOTH[:0]).ids.tolist()
    assert sorted(returned) == flying.tolist()
    with pytest.raises(ValueError, match="nothing to wait for"):
        envs.step(BOTH[:0], BOTH[:0])


def test_async_pool_never_hangs_on_fewer_envs_than_its_batch():
    envs = as_columnar(pool(batch_size=2, num_envs=3))
    envs.reset(np.arange(3))
    assert envs.step(BOTH[:1], np.array([2])).ids.tolist() == [2]
    with pytest.raises(ValueError, match="lost their episodes"):
        envs.step(BOTH, BOTH)


@pytest.mark.parametrize("wrap", [lambda envs: envs, VectorEnvWrapper])
def test_atari_plays_later_lives_and_reports_whole_unclipped_games(wrap):
    envs = as_columnar(wrap(pool("SpaceInvaders-v5", 1, episodic_life=True, reward_clip=True)))
    ids, fire = BOTH[:1], np.ones(1, int)
    assert not {"ram", "players"} & envs.reset(ids)[1].keys()
    lives, score, rew, raw = [], 0, [], 0
    while len(lives) < 4:
        step = envs.step(fire, ids)
        score, raw = score + step.score.item(), raw + step.info["reward"].item()
        rew.append(step.rew.item())
        if step.terminated[0]:
            lives.append(step.info["lives"].item())
            if step.game_over is None or step.game_over[0]:
                break
            envs.restart(ids)
    assert lives == [2, 1, 0]
    assert set(rew) == {0, 1} and score == raw >= 5 * sum(rew)


def test_dict_observations_are_columns_inside_and_dicts_outside():
    expected = pool("MiniGrid-Empty-5x5-v0").reset()[0]
    obs, _ = as_columnar(pool("MiniGrid-Empty-5x5-v0")).reset(BOTH)
    assert obs.keys() == expected.keys() and all((obs[k] == expected[k]).all() for k in obs)
    with make_envs("MiniGrid-Empty-5x5-v0", 2, 0) as envs:
        envs.reset()
        obs, *_, infos = envs.step([0, 1])
    assert obs[1]["image"].shape == (7, 7, 3) and infos[1]["env_id"] == 1


@pytest.mark.parametrize(
    ("task", "actions", "ids", "error"),
    [
        ("CartPole-v1", [0], [0, 1], ValueError),
        ("CartPole-v1", [0, 0, 0], [0, 1], ValueError),
        ("CartPole-v1", [[0, 1], [0, 1]], [0, 1], ValueError),
        ("CartPole-v1", [0, 2], [0, 1], ValueError),
        ("CartPole-v1", [-1, 0], [0, 1], ValueError),
        ("CartPole-v1", [2**32, 0], [0, 1], ValueError),
        ("CartPole-v1", [0.9, 0], [0, 1], ValueError),
        ("CartPole-v1", [np.nan, 0], [0, 1], ValueError),
        ("CartPole-v1", ["a", "b"], [0, 1], TypeError),
        ("CartPole-v1", 0, [0], ValueError),
        ("CartPole-v1", [0, 0], [0, 10**6], IndexError),
        ("CartPole-v1", [0, 0], [0, -1], IndexError),
        ("CartPole-v1", [0, 0], [1, 1], ValueError),
        ("CartPole-v1", [0, 0], [False, True], TypeError),
        ("CartPole-v1", [], [], ValueError),
        ("Pendulum-v1", [[0.0], [np.nan]], [0, 1], ValueError),
        ("Pendulum-v1", [[np.inf], [0.0]], [0, 1], ValueError),
        ("Pendulum-v1", [[-2.1], [0.0]], [0, 1], ValueError),
        ("Pendulum-v1", [[0.0, 0.0]] * 2, [0, 1], ValueError),
    ],
)
def test_bad_actions_and_ids_never_reach_the_pool(task, actions, ids, error):
    envs = as_columnar(pool(task))
    envs.reset(BOTH)
    with pytest.raises(error):
        envs.step(np.array(actions), np.array(ids))
    assert envs.step(np.ones(2), BOTH).info["elapsed_step"].tolist() == [1, 1]


def test_bound_rounded_to_float32_is_in_range():
    envs = as_columnar(pool("Humanoid-v4"))
    envs.reset(BOTH)
    actions = np.tile(envs.action_space.high.astype(np.float32), (2, 1))
    assert np.isfinite(envs.step(actions, BOTH).rew).all()


def test_gymnasium_wrapper_around_a_pool_is_guarded_too():
    envs = as_columnar(gym.vector.VectorWrapper(pool()))
    envs.reset(BOTH)
    with pytest.raises(ValueError, match="not in Discrete"):
        envs.step(np.array([0, 5]), BOTH)
    with pytest.raises(TypeError, match="vector env"):
        as_columnar(gym.Wrapper(pool()))


def test_what_a_pool_cannot_do_is_refused():
    with pytest.raises(ValueError, match="players"):
        as_columnar(pool("TicTacToe-v1"))
    with pytest.raises(ValueError, match="takes no seed"):
        as_columnar(pool()).reset(BOTH, seed=1)
    for vectorize in ("dummy", "subprocess"):
        with pytest.raises(ValueError, match="takes no vectorize"):
            make_envs("envpool:CartPole-v1", vectorize=vectorize)
    for replay in (True, 100, 0):
        with pytest.raises(ValueError, match=f"replay={replay} has no effect"):
            make_envs("envpool:CartPole-v1", replay=replay)
    with pytest.raises(ValueError, match="Did you mean 'envpool:Pong-v5'"):
        make_envs("envpool:Pnog-v5")
    envs = as_columnar(VectorEnvNormObs(pool()))
    assert "envpool" in envs.restore(envs.snapshot())[1]


def test_seeds_repeat_and_nearby_seeds_share_no_stream():
    def start(seed):
        envs = make_envs("envpool:CartPole-v1", 4, seed)
        actions = [envs.action_space[1].sample() for _ in range(30)]
        return {tuple(obs) for obs in envs.reset()[0]}, actions

    with warnings.catch_warnings(action="error"):
        assert start(0) == start(0)
    assert len(start(0)[0] | start(1)[0] | start(None)[0] | start(None)[0]) == 16
    envs = make_envs("envpool:CartPole-v1", 4, 9)
    columnar = as_columnar(envs)
    envs.seed(0)
    assert {tuple(obs) for obs in columnar.reset(np.arange(4))[0]} == start(0)[0]


def test_a_pool_takes_whole_floats_and_replay_turned_off():
    with (
        make_envs("envpool:CartPole-v1", 2.0, 1.0, replay=False) as envs,
        make_envs("envpool:CartPole-v1", 2, 1) as plain,
    ):
        np.testing.assert_array_equal(envs.reset()[0], plain.reset()[0])


def test_steps_copied_into_a_step_buffer_equal_those_that_are_returned():
    direct, plain = (as_columnar(pool(max_episode_steps=12)) for _ in range(2))
    steps, expected, actions = StepBuffer(2), StepBuffer(2), np.array([0, 1])
    for envs in (direct, plain):
        envs.reset(BOTH)
    ends = np.zeros(3, int)
    for number in range(60):
        actions[1] = number % 2  # Env 0 falls over, and env 1 reaches the time limit.
        direct.step_into(actions, steps)
        expected.put_step(step := plain.step(actions, BOTH), expected.all_envs)
        np.testing.assert_equal(steps.layout.columns, expected.layout.columns)
        assert steps.fresh.tolist() == expected.fresh.tolist()
        ends += step.terminated.sum(), step.truncated.sum(), len(steps.fresh)
    assert ends.all()
