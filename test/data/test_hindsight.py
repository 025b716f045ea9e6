import numpy as np
import pytest

from rlkit.data import HERReplayBuffer, compute_nstep_return
from test.data.transitions import goal_reward, goal_step, step


def with_episodes(buffer, *lengths):
    for number, length in enumerate(lengths):
        for t in range(length):
            buffer.add(goal_step(100 * number + t, truncated=t == length - 1))
    return buffer


def pairs(batch):
    return set(zip(batch.obs.achieved_goal.flat, batch.obs.desired_goal.flat, strict=True))


@pytest.mark.parametrize("ignore_obs_next", [False, True])
def test_goals_come_from_later_in_an_episode_that_wraps(ignore_obs_next):
    buffer = HERReplayBuffer(15, goal_reward, 10, seed=0, ignore_obs_next=ignore_obs_next)
    before = with_episodes(buffer, 10, 10)[:]
    batch, _ = buffer.sample(9000)
    starts = [*range(5, 10), *range(100, 110)]
    later = {(at, goal) for at in starts for goal in (-1, *range(at + 1, at // 100 * 100 + 11))}
    assert pairs(batch) == later
    assert np.mean(batch.obs.desired_goal == -1) == pytest.approx(1 / 9, abs=0.015)
    assert (batch.rew == goal_reward(batch.obs.achieved_goal + 1, batch.obs.desired_goal)).all()
    assert buffer[:] == before


@pytest.mark.parametrize("ignore_obs_next", [False, True])
def test_final_takes_the_goal_reached_at_the_end(ignore_obs_next):
    options = {"strategy": "final", "ignore_obs_next": ignore_obs_next}
    buffer = with_episodes(HERReplayBuffer(9, goal_reward, 3, seed=0, **options), 3)
    buffer.future_p = 1
    rows = buffer.relabel(np.arange(3))
    assert rows["obs"]["desired_goal"].tolist() == [[3]] * 3
    assert rows["obs_next"]["desired_goal"].tolist() == [[3]] * 3
    assert rows["obs_next"]["achieved_goal"].tolist() == [[1], [2], [3]]
    assert rows["rew"].tolist() == [-1, -1, 0]


def test_the_horizon_bounds_how_far_goals_lie():
    batch, _ = with_episodes(HERReplayBuffer(9, goal_reward, 2, seed=0), 9).sample(500)
    assert {goal - at for at, goal in pairs(batch) if goal != -1} == {1, 2}


def test_nstep_targets_use_the_goals_of_the_sample():
    buffer = with_episodes(HERReplayBuffer(9, goal_reward, 3, strategy="final", seed=0), 3)
    buffer.future_p = 1
    batch, slots = buffer.sample(0)

    def goal_as_value(buffer, last):
        return buffer[last].obs_next.desired_goal[:, 0] * 4.0

    compute_nstep_return(batch, buffer, slots, goal_as_value, gamma=0.5, n_step=2)
    assert batch.returns.tolist() == [-1 - 0.5 + 3, -1 + 0 + 3, 0 + 6]


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="achieved_goal"):
        HERReplayBuffer(9, goal_reward, 3).add(step(1, obs_next=2))
    with pytest.raises(ValueError, match="strategy"):
        HERReplayBuffer(9, goal_reward, 3, strategy="episode")
    with pytest.raises(ValueError, match="one reward per row"):
        with_episodes(HERReplayBuffer(9, lambda achieved, desired: 0.0, 3, seed=0), 3).sample(20)
