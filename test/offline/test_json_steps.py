"""Steps that are read many at a time give what they give one by one."""

import json

import numpy as np
import pytest
from gymnasium import spaces

from rlkit import DatasetError
from rlkit.offline import read_dataset
from rlkit.offline.formats import json_lines
from rlkit.spaces import leaves_with_paths


def save(path, steps):
    path.write_text("".join(json.dumps(step) + "\n" for step in steps))
    return path


def step(n, **more):
    fields = {"obs": [n + 0.1, 0.5], "next_obs": [n + 1.1, 0.5], "action": n % 2, "reward": n / 2}
    return fields | {"terminated": n % 7 == 6, "truncated": False} | more


@pytest.mark.parametrize("seed", range(4))
def test_irregular_steps_read_as_they_do_one_by_one(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    infos = [{}, None, {"cost": 1.5}, {"cost": 2, "who": "a"}, {"at": [1, 2]}, {"in": {"x": True}}]
    steps = [step(n, episode=n // 7, info=infos[rng.integers(6)]) for n in range(70)]
    path = save(tmp_path / "a.jsonl", steps)
    together = read_dataset(path)._columns()
    monkeypatch.setattr(json_lines, "_BLOCK_CHARACTERS", 0)
    apart = read_dataset(path)._columns()
    found = dict(leaves_with_paths(together))
    for keys, values in leaves_with_paths(apart):
        np.testing.assert_array_equal(found.pop(keys), values, err_msg=str(keys), strict=True)
    assert not found


def test_two_steps_of_a_pair_are_not_taken_for_its_two_columns(tmp_path):
    pair = spaces.Tuple([spaces.Discrete(9), spaces.Discrete(9)])
    steps = [step(0, action=[1, 2]), step(1, action=[3, 4], terminated=True)]
    act = read_dataset(save(tmp_path / "a.jsonl", steps), action_space=pair).buffer.act
    assert (act["0"].tolist(), act["1"].tolist()) == ([1, 3], [2, 4])


@pytest.mark.parametrize("fault", [{"reward": float("nan")}, {"obs": [1, [2]]}, {"obs": [1]}])
def test_a_fault_among_many_steps_is_named_by_its_line(fault, tmp_path):
    steps = [step(n, **fault if n == 40 else {}) for n in range(70)]
    with pytest.raises(DatasetError, match=r"line 41(, step 0)?: '(reward|obs|next_obs)'"):
        read_dataset(save(tmp_path / "a.jsonl", steps))


def test_among_quoted_numbers_the_one_that_is_none_is_named(tmp_path):
    steps = [step(n, reward="N/A" if n == 5 else "0.5") for n in range(7)]
    with pytest.raises(DatasetError, match=r"line 6, step 0: 'reward' has 'N/A'"):
        read_dataset(save(tmp_path / "a.jsonl", steps))


def test_a_step_without_a_number_does_not_keep_other_episodes_from_being_sorted(tmp_path):
    steps = [step(n, episode=0, t=n) for n in (3, 0, 6, 1, 5, 2, 4)] + [step(13, episode=1, t=None)]
    assert read_dataset(save(tmp_path / "a.jsonl", steps)).lengths.tolist() == [7, 1]


def test_the_flag_of_a_time_limit_speaks_only_for_its_own_step(tmp_path):
    infos = [{"TimeLimit.truncated": True} if n == 6 else {} for n in range(14)]
    fields = [
        {"obs": [n + 0.5], "next_obs": [n + 1.5 + (n % 7 == 6)], "action": 0, "reward": 1}
        | {"done": n % 7 == 6, "info": info}
        for n, info in enumerate(infos)
    ]
    assert not read_dataset(
        save(tmp_path / "a.jsonl", fields), time_limit=7
    ).buffer.terminated.any()
