"""Rows are read in the order in which they happened, however the file lists them."""

import json
import random

import pytest

from rlkit import DatasetError
from rlkit.offline import read_dataset
from test.offline.samples import content

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*time_limit=")


def steps(lengths=(3,) * 10, first=0):
    rows = []
    for episode, length in enumerate(lengths):
        for step in range(length):
            count = len(rows)
            rows.append(
                {
                    "obs": 10 * episode + step + 0.5,
                    "action": count % 2,
                    "reward": count,
                    "done": int(step == length - 1),
                    "next_obs": 10 * episode + step + 1.5,
                    "episode": episode,
                    "step": step + first,
                    "timestep": count,
                    "t": step / 4,
                    "timestamp": f"2024-03-01T10:{count:02}:00",
                    "time": 1e9 + count,
                }
            )
    return rows


@pytest.fixture(params=["a.csv", "a.jsonl"])
def read(request, tmp_path):
    def read(rows, *more, **options):
        keys, path = ("obs", "action", "reward", "done", *more), tmp_path / request.param
        if request.param == "a.csv":
            lines = [",".join(keys), *(",".join(str(row[key]) for key in keys) for row in rows)]
        else:
            lines = [json.dumps({key: row[key] for key in keys}) for row in rows]
        path.write_text("\n".join([*lines, ""]))
        return read_dataset(path, **options)

    return read


@pytest.mark.parametrize("lengths", [(3,) * 10, (2,) * 4, (1, 5, 2, 1, 4)], ids=str)
@pytest.mark.parametrize(
    "more", ["step", "episode step", "episode", "next_obs", "timestep", "t", "timestamp", "time"]
)
def test_a_log_with_the_newest_row_first_reads_like_the_others(read, lengths, more):
    rows = steps(lengths)
    dataset = read(rows[::-1], *more.split())
    assert dataset.buffer.rew.tolist() == list(range(sum(lengths)))
    assert tuple(dataset.lengths) == lengths
    assert content(dataset) == content(read(rows, *more.split()))


def test_flags_alone_that_suggest_the_newest_row_first_are_asked_about(read):
    with pytest.raises(DatasetError, match=r"first row ends an episode.*newest_first=True"):
        read(steps()[::-1])
    assert content(read(steps()[::-1], newest_first=True)) == content(read(steps()))
    with pytest.warns(UserWarning, match="cut off here"):
        assert read(steps()[2:-1], newest_first=False).lengths[0] == 1


def test_episodes_that_never_end_and_count_down_are_asked_about(read):
    with pytest.raises(DatasetError, match="numbered downwards"):
        read([row | {"done": 0} for row in steps()[::-1]], "episode")


@pytest.mark.parametrize("first", [0, 1])
def test_shuffled_rows_are_sorted_by_their_episode_and_step(read, first):
    rows = steps((4, 2, 5), first)
    random.Random(0).shuffle(rows)
    dataset = read(rows, "episode", "step")
    assert sorted(dataset.returns) == [6, 9, 40]
    goes_on = ~dataset.buffer.done
    assert (dataset.buffer.obs_next[goes_on] == dataset.buffer.obs[goes_on] + 1).all()


def test_steps_out_of_order_with_no_episode_ids_are_refused(read):
    rows = steps((6,))
    rows[3]["step"] = 1
    with pytest.raises(DatasetError, match="step 1 follows step 2"):
        read(rows, "step")


def test_a_clock_that_runs_out_does_not_turn_a_log_around(read):
    rows = [row | {"time": 3 - row["step"]} for row in steps()]
    assert read(rows, "time").buffer.rew.tolist() == list(range(30))


def test_episodes_listed_by_a_falling_date_keep_their_steps_in_order(read):
    rows = [row | {"start_date": f"2024-01-{20 - row['episode']}"} for row in steps()[:-1]]
    with pytest.warns(UserWarning, match="cut off here"):
        assert read(rows, "start_date").buffer.rew.tolist() == list(range(28))


def test_steps_may_be_padded_with_zeros(tmp_path):
    (tmp_path / "a.csv").write_text("step,obs,action,reward,done\n00,1,0,1,0\n02,2,0,1,1\n")
    with pytest.raises(DatasetError, match="step 2 follows step 0"):
        read_dataset(tmp_path / "a.csv")


def test_a_time_limit_never_bootstraps_from_the_observation_of_a_reset(read):
    rows = [row | {"obs": n + 0.5, "next_obs": n + 1.5} for n, row in enumerate(steps((3,) * 3))]
    with pytest.warns(UserWarning, match=r"reset itself|cut off here"):
        assert read(rows, "next_obs", time_limit=3).buffer.rew.tolist() == [0, 1, 3, 4, 6, 7, 8]


def test_an_episode_is_cut_where_a_row_is_missing(read):
    rows = steps((5,))
    with pytest.warns(UserWarning, match="taken as truncated"):
        assert read(rows[:2] + rows[3:], "episode", "next_obs").lengths.tolist() == [2, 2]


def test_a_falling_date_that_may_be_no_clock_is_asked_about(read):
    rows = [row | {"expiry_date": f"2025-01-{31 - row['reward']:02}"} for row in steps()]
    with pytest.raises(DatasetError, match=r"expiry_date falls.*newest_first"):
        read(rows[:-1], "expiry_date")


def test_a_countdown_in_a_log_that_starts_on_an_end_does_not_turn_it_around(read):
    rows = [row | {"time": 3 - row["step"]} for row in steps()][2:-1]
    with pytest.warns(UserWarning, match="cut off here"):
        rewards = read(rows, "time", "episode").buffer.rew.tolist()
    assert rewards[:25] == list(range(2, 27))
