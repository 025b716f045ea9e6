"""A buffer that comes to serve another number of envs."""

import numpy as np
import pytest

from rlkit.data import (
    CachedReplayBuffer,
    PrioritizedVectorReplayBuffer,
    ReplayBuffer,
    VectorReplayBuffer,
)


def fill(buffer, steps, end_chance, first=0):
    """Observations count up, so the true next one is always one more. `act` is the time."""
    rng, count = np.random.default_rng(first), buffer.buffer_num
    obs = first + 10_000 * np.arange(count)
    for time in range(first, first + steps):
        terminated, truncated = rng.random((2, count)) < end_chance / 2
        flags = {"terminated": terminated, "truncated": truncated}
        buffer.add({"obs": obs, "act": [time] * count, "rew": obs, "obs_next": obs + 1, **flags})
        obs = obs + 1 + 5 * (terminated | truncated)
    return buffer


def contents(buffer):
    slots = buffer.sample_indices(0)
    columns = [buffer.gather(slots, key).tolist() for key in ("obs", "act", "rew", "terminated")]
    return sorted(zip(*columns, buffer.gather_next_obs(slots).tolist(), strict=True))


def check_time_is_unbroken(buffer):
    slots = buffer.sample_indices(0)
    following = buffer.next(slots)
    goes_on = following != slots
    assert (buffer.obs[following] == buffer.obs[slots] + goes_on).all()
    assert (buffer.gather_next_obs(slots) == buffer.obs[slots] + 1).all()


@pytest.mark.parametrize("ignore_obs_next", [False, True])
@pytest.mark.parametrize("end_chance", [0, 0.2, 2])
@pytest.mark.parametrize("steps", [0, 7, 50])
@pytest.mark.parametrize(("before", "after"), [(2, 4), (4, 1), (3, 7)])
def test_every_transition_stays_and_no_episode_runs_into_another(
    before, after, steps, end_chance, ignore_obs_next, tmp_path
):
    buffer = VectorReplayBuffer(60, before, ignore_obs_next=ignore_obs_next)
    expected = contents(fill(buffer, steps, end_chance)) if steps else None
    buffer.regroup(after, 60)
    assert (buffer.buffer_num, len(buffer)) == (after, min(60, steps * before))
    assert not len(buffer.unfinished_index())
    assert not steps or contents(buffer) == expected
    check_time_is_unbroken(fill(buffer, 3, end_chance, first=500))
    buffer.save(tmp_path / "buffer")
    assert VectorReplayBuffer.load(tmp_path / "buffer")[:] == buffer[:]


def test_episodes_that_fit_stay_whole_with_their_frame_stacks():
    buffer = fill(VectorReplayBuffer(400, 2, stack_num=3), 40, 0.2)
    stacks = sorted(buffer[:].obs.tolist())
    buffer.regroup(4, 400)
    assert sorted(buffer[:].obs.tolist()) == stacks


def test_the_oldest_transitions_are_still_the_first_to_go():
    buffer = fill(VectorReplayBuffer(40, 2), 30, 2)
    buffer.regroup(4, 40)
    fill(buffer, 5, 2, first=500)
    assert sorted(set(buffer[:].act.tolist())) == [*range(20, 30), *range(500, 505)]


def test_priorities_move_with_their_transitions():
    buffer = fill(PrioritizedVectorReplayBuffer(40, 2, alpha=1, beta=1), 25, 0.2)
    slots = buffer.sample_indices(0)
    buffer.update_weight(slots, buffer.rew[slots])
    buffer.regroup(3, 40)
    slots = buffer.sample_indices(0)
    np.testing.assert_allclose(buffer.weight[slots], buffer.rew[slots])
    assert buffer.weight.reduce() == pytest.approx(buffer.rew[slots].sum())


def test_transitions_stay_in_their_lane():
    buffer = fill(VectorReplayBuffer(120, 4), 10, 0.3)
    buffer.regroup(6, 120, lanes=2)
    for number, ring in enumerate(buffer.buffers):
        assert set(ring[:].obs // 10_000 % 2) == {number % 2}


def test_a_cached_buffer_changes_its_number_of_caches():
    main = ReplayBuffer(100)
    buffer = fill(CachedReplayBuffer(main, 2, 20), 15, 0.3)
    expected = contents(buffer)
    buffer.regroup(3, buffer.maxsize)
    assert contents(main) == expected and buffer.maxsize == 160
    check_time_is_unbroken(fill(buffer, 5, 0.3, first=500))
