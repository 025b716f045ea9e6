"""RLlib's, D4RL's and CSV files as their writers make them, good and bad."""

import base64
import json
import os
import pickle
import sys
import zipfile

import h5py
import lz4.frame
import numpy as np
import pytest
from gymnasium import spaces

from rlkit import DatasetError
from rlkit.offline import read_dataset
from rlkit.offline.formats import csv_table, pickled
from test.offline.samples import content

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def batch(first=0, count=2, episode=7, ends=True, **changes):
    """Steps whose observations count up from `first`."""
    steps = list(range(first, first + count))
    columns = {
        "type": "SampleBatch",
        "obs": [[step, 0.5] for step in steps],
        "new_obs": [[step + 1, 0.5] for step in steps],
        "actions": [step % 2 for step in steps],
        "rewards": [1.0] * count,
        "terminateds": [False] * (count - 1) + [ends],
        "truncateds": [False] * count,
        "eps_id": [episode] * count,
    }
    return {key: value for key, value in (columns | changes).items() if value is not None}


def lines(*batches):
    return "".join(json.dumps(each) + "\n" for each in batches)


def compressed(value, protocol=5):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol))).decode()


@pytest.fixture
def read(tmp_path):
    def read(text, name="log.json", **options):
        (tmp_path / name).write_bytes(text if type(text) is bytes else text.encode())
        return read_dataset(tmp_path / name, **options)

    return read


def test_fragments_of_an_episode_join_across_lines_and_zipped_files(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("out-10.json", lines(batch(12, episode=9), batch(2, 1, ends=False)))
        archive.writestr("out-9.json", lines(batch(0, ends=False), batch(10, 2, 9, ends=False)))
    dataset = read_dataset(tmp_path / "a.zip")
    assert dataset.buffer.obs[:, 0].tolist() == [0, 1, 2, 10, 11, 12, 13]
    assert dataset.buffer.truncated.tolist() == [0, 0, 1, 0, 0, 0, 0]
    assert dataset.buffer.terminated.tolist() == [0, 0, 0, 0, 0, 0, 1]
    assert dataset.action_space == spaces.Discrete(2)


def test_an_id_that_another_file_uses_again_is_another_episode(tmp_path):
    (tmp_path / "a.json").write_text(lines(batch(0, ends=False), batch(20, episode=8)))
    (tmp_path / "b.json").write_text(lines(batch(10, 3)))
    assert read_dataset(tmp_path).buffer.obs[:, 0].tolist() == [0, 1, 20, 21, 10, 11, 12]


def test_old_dones_become_truncations_at_the_time_limit(read):
    def old(count, **more):
        dones = [False] * (count - 1) + [True]
        return batch(0, count, terminateds=None, truncateds=None, dones=dones, **more)

    with pytest.warns(UserWarning, match=r"line 1, step 2 .*time_limit=3"):
        assert read(lines(old(3), old(2), old(3))).buffer.terminated.sum() == 3
    buffer = read(lines(old(3), old(2), old(3)), time_limit=3).buffer
    assert np.flatnonzero(buffer.truncated).tolist() == [2, 7]
    assert np.flatnonzero(buffer.terminated).tolist() == [4]
    buffer = read(lines(old(2, infos=[{}, {"TimeLimit.truncated": True}]))).buffer
    assert buffer.truncated.tolist() == [0, 1] and not buffer.terminated.any()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_compressed_columns_equal_plain_ones(read, protocol):
    obs = np.asfortranarray(np.array(batch()["obs"], ">f4"))
    packed = batch(obs=compressed(obs, protocol), action_prob=compressed(np.ones(2), protocol))
    assert content(read(lines(packed))) == content(read(lines(batch(action_prob=[1.0, 1.0]))))
    nested = compressed({"a": (np.array([True, False]), obs)}, protocol)
    dataset = read(lines(batch(obs=nested, new_obs=None)))
    assert dataset.buffer.obs_next.a["1"].tolist() == [[1, 0.5], [1, 0.5]]


def test_a_pickle_is_never_run(read, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for value in (Marker(), np.array([Marker(), 1]), np.array(["a", "b"]), [1, 2], 3):
        with pytest.raises(DatasetError, match=r"line 1: 'obs' is a pickle .* nothing was run"):
            read(lines(batch(obs=compressed(value))))
    np.savez(tmp_path / "a.npz", observations=np.array([Marker()]))
    with pytest.raises(DatasetError, match="'observations' is a pickle"):
        read_dataset(tmp_path / "a.npz")
    with pytest.raises(DatasetError, match="it is a pickle"):
        read(pickle.dumps(Marker()), "a.pkl")
    assert not (tmp_path / "ran").exists()


def test_size_and_nesting_have_limits(read, tmp_path, monkeypatch):
    zeros = lines(batch(obs=compressed(np.zeros((2, 10**5))), new_obs=None))
    with pytest.raises(DatasetError, match=r"'obs' is too large.*max_bytes"):
        read(zeros, max_bytes=10**6)
    monkeypatch.setattr(pickled, "MAX_BYTES", 10**6)
    with pytest.raises(DatasetError, match="'obs' unpacks to more than the limit of 1,000,000"):
        read(zeros)
    shared = np.zeros(2)
    for _ in range(60):
        shared = (shared, shared)
    with pytest.raises(DatasetError, match="'obs' is"):
        read(lines(batch(obs=compressed(shared))))
    for depth in (70, 100_000):
        for opening, closing in (("[", "]"), ('{"a":', "}")):
            text = lines(batch(obs="X")).replace('"X"', opening * depth + "1" + closing * depth)
            with pytest.raises(DatasetError, match=r"line 1: .*nested more than 64 levels"):
                read(text)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("observations", (10**9, 10**6), "f4", chunks=(1, 10))
    with pytest.raises(DatasetError, match="4,000,000,000,000,000 bytes"):
        read_dataset(tmp_path / "a.h5")


def test_agents_and_policies_keep_their_own_episodes(read):
    both = batch(0, 4, agent_index=[0, 1, 0, 1], terminateds=[False, False, True, True])
    both |= {"obs": [[0, 0], [5, 0], [1, 0], [6, 0]], "new_obs": [[1, 0], [6, 0], [2, 0], [7, 0]]}
    line = {"type": "MultiAgentBatch", "count": 2, "policy_batches": {"a": both, "b": batch(9)}}
    assert read(lines(line), policy_id="a").buffer.obs[:, 0].tolist() == [0, 1, 5, 6]
    with pytest.warns(UserWarning, match=r"policies \['a', 'b'\] are joined"):
        assert read(lines(line)).lengths.tolist() == [2, 2, 2]
    with pytest.raises(DatasetError, match="but no 'c'"):
        read(lines(line), policy_id="c")
    line["policy_batches"]["b"]["actions"] = [[0.5], [0.5]]
    with pytest.raises(DatasetError, match=r"line 1, policy 'b': .*shape.*policy_id="):
        read(lines(line))


@pytest.mark.parametrize(
    "obs",
    [
        [[2, 0, 1], [[0.5], [1.5], [2.5]]],
        [[2, [0.5]], [0, [1.5]], [1, [2.5]]],
        [[0, 0, 1, 0.5], [1, 0, 0, 1.5], [0, 1, 0, 2.5]],
    ],
    ids=["columns", "rows", "flattened"],
)
def test_tuples_are_read_however_they_are_laid_out(read, obs):
    space = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 9, (1,))])
    found = read(lines(batch(0, 3, obs=obs, new_obs=None)), observation_space=space).buffer.obs
    assert found["0"].tolist() == [2, 0, 1] and found["1"].tolist() == [[0.5], [1.5], [2.5]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": None}, "line 3: the column 'rewards' is missing"),
        ({"new_obs": {}}, "line 3: 'new_obs' holds no values"),
        ({"actions": [0]}, "line 3: 'actions' has 1 rows, but 'rewards' has 2"),
        ({"obs": [[0, 1], [1]]}, "line 3, step 1: 'obs' is ragged"),
        ({"obs": [[0], [1]], "new_obs": [[1], [2]]}, r"line 3: 'obs' has the shape \(1,\)"),
        ({"new_obs": [[1, 0], [np.inf, 0]]}, "line 3, step 1: 'new_obs' has inf"),
        ({"rewards": [1, None]}, "line 3, step 1: 'rewards' has None"),
        ({"obs": [[0, 1], [None, 1]]}, "line 3, step 1: 'obs' has None"),
        ({"actions": [0, "left"]}, "line 3, step 1: 'actions' has 'left'"),
        ({"actions": [2, 0]}, r"line 3, step 0: 'actions' has 2, which is outside Discrete\(2\)"),
        ({"actions": [0, 0.5]}, "line 3, step 1: 'actions' has 0.5, which is outside"),
        ({"truncateds": [0, 2]}, "line 3, step 1: 'truncateds' has 2, but a flag"),
        ({"Rewards": [1, 1]}, "line 3: 'rewards' and 'Rewards' mean the same"),
    ],
)
def test_bad_json_names_the_file_the_line_and_the_field(read, changes, message):
    with pytest.raises(DatasetError, match=f"log.json, {message}"):
        read(lines(batch()) + "\n" + lines(batch(**changes)), action_space=spaces.Discrete(2))


def test_a_recurrent_policys_sequence_columns_are_left_out_aloud(read):
    with pytest.warns(UserWarning, match="'(seq_lens|state_in_0)' is left out"):
        dataset = read(lines(batch(seq_lens=[2], state_in_0=[[0.0, 1.0]])))
    assert content(dataset) == content(read(lines(batch())))


def test_a_cut_off_last_line_is_an_error(read):
    with pytest.raises(DatasetError, match=r"log.json, line 2: .*eps_id.*seems cut off"):
        read(lines(batch(), batch())[:-5])


D4RL = {
    "observations": np.float32([[0], [1], [10], [11], [12], [20], [21]]),
    "actions": np.float32([[-0.5], [0], [0], [0], [0], [0.75], [0]]),
    "rewards": np.float32([1, 2, 3, 4, 5, 6, 7]),
    "terminals": np.array([0, 1, 0, 0, 0, 0, 1], bool),
    "timeouts": np.array([0, 0, 0, 0, 1, 0, 0], bool),
    "infos/qpos": np.arange(7),
    "metadata/policy/weight": np.ones((3, 3)),
}
NEXT = {"next_observations": D4RL["observations"] + 1}


@pytest.fixture(params=["a.hdf5", "a.npz"])
def read_arrays(request, tmp_path):
    def read(arrays, **options):
        arrays = {key: value for key, value in arrays.items() if value is not None}
        if request.param == "a.npz":
            np.savez_compressed(tmp_path / "a.npz", **arrays)
        else:
            with h5py.File(tmp_path / "a.hdf5", "w") as file:
                file.update(arrays)
        return read_dataset(tmp_path / request.param, **options)

    return read


def test_d4rl_with_next_observations_keeps_every_row(read_arrays):
    dataset = read_arrays(D4RL | NEXT | {"rewards": D4RL["rewards"][:, None]})
    assert dataset.returns.tolist() == [3, 12, 13] and dataset.buffer.obs_next[4] == 13
    assert dataset.buffer.info.qpos.tolist() == list(range(7))
    assert dataset.action_space == spaces.Box(-0.5, 0.75, (1,))
    with pytest.warns(UserWarning, match=r"row 4: .*taken as truncated"):
        assert content(read_arrays(D4RL | NEXT | {"timeouts": None})) == content(dataset)


@pytest.mark.parametrize("changes", [{}, {"timeouts": None}])
def test_a_timeout_without_a_next_observation_never_bootstraps_from_a_reset(read_arrays, changes):
    with pytest.warns(UserWarning, match=r"row 4: .*action and reward are left out"):
        buffer = read_arrays(D4RL | changes, time_limit=3 if changes else None).buffer
    assert buffer.obs[:, 0].tolist() == [0, 1, 10, 11, 20, 21]
    assert buffer.obs_next[:, 0].tolist() == [1, 1, 11, 12, 21, 21]
    assert buffer.truncated.tolist() == [0, 0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"terminals": None}, ": the column 'terminals' .* is missing"),
        ({"actions": np.zeros((6, 1))}, ": 'actions' has 6 rows, but 'rewards' has 7"),
        ({"rewards": np.array([0, 0, 0, np.nan, 0, 0, 0])}, ", row 3: 'rewards' has nan"),
        ({"actions": np.eye(7)[:, 5:6] * 1.25}, ", row 5: 'actions' has 1.25, which is outside"),
    ],
)
def test_bad_arrays_name_the_row_and_the_field(read_arrays, changes, message):
    with pytest.raises(DatasetError, match=f"a.(hdf5|npz){message}"):
        read_arrays(D4RL | NEXT | changes, action_space=spaces.Box(-1, 1, (1,)))


def test_hdf5_is_not_followed_into_other_files(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["observations"] = h5py.ExternalLink("other.h5", "/x")
    with pytest.raises(DatasetError, match="'observations' is missing, or is a link"):
        read_dataset(tmp_path / "a.h5")


CSV = """episode,step,obs_0,obs_1,action,action_prob,reward,terminated,truncated
1,0,0.5,-1.25,0,0.5,1.5,0,0
1,1,1.5,-2.25,2,0.25,2.5,1,0
2,0,2.5,1e-05,1,0.75,0.125,1,0
"""
ROWS = CSV.splitlines(keepends=True)
SAVED_AS = {
    "bom": "\ufeff" + CSV,
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "tabs": CSV.replace(",", "\t"),
    "blank": "\n" + CSV.replace("\n", "\n\n,,,,,,,,\n"),
    "upper": CSV.upper().replace("ACTION_PROB", "action_prob"),
    "semicolons": CSV.replace(",", ";").replace(".", ","),
    "title": "Café log: obs, action and reward\nsep=,\n\n" + CSV,
    "spaced": CSV.replace(",", " , "),
    "quoted": "".join('"' + row.strip().replace(",", '","') + '"\n' for row in ROWS),
    "words": CSV.replace(",1,0\n", ",TRUE,no\n"),
    "brackets": CSV.replace("obs_0,obs_1", "Observation[1],Observation[2]"),
    "named": CSV.replace("obs_0,obs_1", "state_x,state_speed"),
    "joined": "".join([*ROWS[:3], ROWS[0], ROWS[3]]),
    "interleaved": "".join([*ROWS[:2], ROWS[3], ROWS[2]]),
    "trailing": CSV.replace("\n", ",\n"),
    "unended": CSV.strip(),
    "savetxt": "# " + CSV.replace(",", " "),
    "worded": CSV.replace("obs_0,obs_1", "obs_p,obs_distance"),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_csv_reads_alike_however_it_was_saved(read, way):
    clean = read(CSV, "log.csv")
    assert clean.buffer.obs.tolist() == [[0.5, -1.25], [1.5, -2.25], [2.5, 1e-05]]
    assert clean.returns.tolist() == [4, 0.125] and clean.action_space == spaces.Discrete(3)
    assert content(read(SAVED_AS[way], "log.csv")) == content(clean)


def test_csv_columns_can_be_chosen_or_hold_lists(read):
    text = 'v,x,force,gain,done,who\n1,2,0.5,1,0,"A, B"\n3,4,-0.5,1,1,=C\n'
    columns = {"obs": ["x", "V"], "act": "force", "rew": "gain"}
    dataset = read(text, "log.csv", columns=columns)
    assert dataset.buffer.obs.tolist() == [[2, 1], [4, 3]]
    assert dataset.buffer.info.who.tolist() == ["A, B", "=C"]
    text = 'obs,action,reward,done\n"[2, 1]",0.5,1,False\n[ 4  3],-0.5,1,True\n'
    assert content(read(text, "log.csv")) == content(dataset, without=["info"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("reward", "gain"), "line 1: the column 'reward' is missing"),
        (CSV.replace("obs_1", "obs_2"), "line 1: the column 'obs_1' is missing"),
        (CSV.replace("obs_1", "OBS_0"), "line 1: 2 columns are named 'obs_0'"),
        ("Title\n\n" + CSV.replace("-2.25", "nan"), "line 5: 'obs_1' has nan"),
        (CSV.replace("\n1,1", "\n\n1,1").replace("0.125", "-inf"), "line 5: 'reward' has -inf"),
        (CSV.replace("-2.25", ""), "line 3: 'obs_1' is empty"),
        (CSV.replace("-2.25", "n/a"), "line 3: 'obs_1' has 'n/a', which is not a number"),
        (CSV.replace(",2,0.25", ",3,0.25"), "line 3: 'action' has 3, which is outside"),
        ("obs,action,reward,done\n1,1,(5),1\n", r"line 2: 'reward' has '\(5\)', which is not a"),
        ("".join([ROWS[1], ROWS[0], *ROWS[2:]]), "line 1: it looks like a step.*line 2"),
        (CSV[:-7], "line 4: .*'terminated' is missing. The last line seems cut off"),
        (CSV.replace("-2.25", "-2,25"), "line 3: it has 10 cell.*decimal commas"),
        (CSV.replace("1,1,1.5", "1,2,1.5"), "line 3: step 2 follows step 0"),
        (SAVED_AS["semicolons"].replace("-2,25", "1.250"), "line 3: 'obs_1' has '1.250', but line"),
        ("obs;action;reward;done\n1,250;1;1;1\n", "line 2: 'obs' has '1,250', where .*thousands"),
        ("obs;action;reward;done\n1,250,000;1;1;1\n", "line 2: 'obs' has .*of thousands"),
        ("obs;action;reward;done\n[0,5 1,5];1;1;1\n", "line 2: 'obs' has .*may mark decimals"),
    ],
)
def test_bad_csv_names_the_line_and_the_column(read, text, message):
    with pytest.raises(DatasetError, match=f"log.csv, {message}"):
        read(text, "log.csv", action_space=spaces.Discrete(3))


def test_csv_doubts_are_settled_by_an_option_or_said_aloud(read):
    assert read("obs;action;reward;done\n1,250;1;1;1\n", "a.csv", decimal=",").buffer.obs == 1.25
    with pytest.warns(UserWarning, match=r"line 2: .*'reward' may be cut off"):
        read("obs,action,done,reward\n1,1,1,0.1", "a.csv")


def with_column(name, obs, *cells, separator=";"):
    rows = [("obs", "action", "reward", "done", name), *((obs, 0, 1, 1, cell) for cell in cells)]
    return "".join(separator.join(f'"{cell}"' for cell in row) + "\n" for row in rows)


@pytest.mark.parametrize("name", ["cost", "info.cost", "step"])
@pytest.mark.parametrize(
    ("obs", "cell", "separator"),
    [
        ("1", "1,250", ","),
        ("1", "1.250", ";"),
        ("0.5", "1,250", ","),
        ("0.5", "3,4", "\t"),
        ("[0.5, 1]", "1,250", ","),
        ("[0.5, 1]", "3,4", ","),
        ("0,5", "1.250", "\t"),
    ],
)
def test_a_doubtful_mark_is_refused_in_any_csv_column(read, name, obs, cell, separator):
    with pytest.raises(DatasetError, match=f"line 3: '{name}' has '{cell}'.*thousands.*decimal="):
        read(with_column(name, obs, "7", cell, separator=separator), "a.csv")


@pytest.mark.parametrize("cells_at_once", [1, 100])
@pytest.mark.parametrize(
    ("obs", "cells", "decimal", "expected"),
    [
        ("0,5", ["1,250"], None, [1.25]),
        ("0.5", ["1.250"], None, [1.25]),
        ("0,5", ["0.5"], None, [0.5]),
        ("1", ["1,250", "0,5"], None, [1.25, 0.5]),
        ("1", ["1,250"], ",", [1.25]),
        ("0.5", ["1,250"], ".", ["1,250"]),
        ("1", ["1_2"], None, ["1_2"]),
    ],
)
def test_an_info_column_reads_as_its_file_or_the_option_says(
    read, monkeypatch, obs, cells, decimal, expected, cells_at_once
):
    monkeypatch.setattr(csv_table, "_BLOCK_CELLS", cells_at_once)
    dataset = read(with_column("cost", obs, *cells), "a.csv", decimal=decimal)
    assert dataset.buffer.info.cost.tolist() == expected


@pytest.mark.parametrize("name", ["obs_speed", "obs_time", "action_force"])
def test_a_csv_column_that_is_left_out_of_its_field_is_named(read, name):
    text = CSV.replace("action_prob", name)
    with pytest.warns(UserWarning, match=rf"\['{name}'\] went under info"):
        read(text, "a.csv")
    read(text, "a.csv", columns={"obs": ["obs_0", "obs_1"], "act": "action"})


@pytest.fixture(params=["csv", "json", "npz"])
def read_columns(request, read, tmp_path):
    def read_columns(columns, **options):
        if request.param == "json":
            return read(lines(columns), **options)
        if request.param == "npz":
            np.savez(tmp_path / "a.npz", **columns)
            return read_dataset(tmp_path / "a.npz", **options)
        header = [
            "_".join((name, *map(str, index)))
            for name, values in columns.items()
            for index in np.ndindex(np.shape(values)[1:])
        ]
        rows = [header, *np.column_stack(list(columns.values())).tolist()]
        return read("".join(",".join(map(str, row)) + "\n" for row in rows), "a.csv", **options)

    return read_columns


STEPS = {"obs": [0.5, 10.5, 1.5, 11.5], "action": [0, 1, 1, 0], "reward": [1, 2, 3, 4]}


@pytest.mark.parametrize("more", [{}, {"episode": [0] * 4, "step": [0, 0, 1, 1]}])
@pytest.mark.parametrize("name", ["env_id", "Agent_ID"])
def test_envs_or_agents_that_share_a_log_keep_their_own_episodes(read_columns, name, more):
    dataset = read_columns(STEPS | {"done": [0, 0, 1, 1], name: [0, 1, 0, 1], **more}, time_limit=9)
    assert dataset.returns.tolist() == [4, 6]
    assert dataset.buffer.obs_next[:, 0].tolist() == [1.5, 1.5, 11.5, 11.5]


def test_a_mask_column_belongs_to_the_observation_of_its_row(read_columns):
    masks = [[1, 0], [0, 1], [1, 1], [1, 0]]
    columns = STEPS | {"done": [0, 0, 0, 1], "action_mask": masks}
    assert read_columns(columns).buffer.mask.tolist() == masks
    buffer = read_columns(columns | {"next_action_mask": masks[::-1]}).buffer
    assert buffer.mask_next.tolist() == masks[::-1] and not buffer.has("info")
    buffer = read_columns(STEPS | {"done": [0, 0, 0, 1], "mask": [1, 1, 1, 0]}).buffer
    assert not buffer.has("mask") and list(buffer.info.keys()) == ["mask_column"]


def test_a_column_and_an_info_of_one_name_are_both_kept(read):
    own, following = [[1, 0], [0, 1]], [[0, 1], [1, 1]]
    infos = [{"action_mask": mask, "x": 1} for mask in following]
    buffer = read(lines(batch(action_mask=own, x=[2, 2], infos=infos))).buffer
    assert buffer.mask.tolist() == own and buffer.info.action_mask.tolist() == following
    assert buffer.info.x.tolist() == [1, 1] and buffer.info.x_column.tolist() == [2, 2]


def test_gyms_time_limit_flag_tells_truncations(read_columns):
    columns = {"next_obs": [10.5, 0, 11.5, 0], "done": [0, 1, 0, 1]}
    buffer = read_columns(STEPS | columns | {"TimeLimit.truncated": [0, 1, 0, 0]}).buffer
    assert buffer.terminated.tolist() == [0, 0, 0, 1] and buffer.truncated.tolist() == [0, 1, 0, 0]


def test_a_time_limit_overrules_truncation_flags_that_are_never_set(read_columns):
    columns = STEPS | {"next_obs": [10.5, 0, 11.5, 0], "terminated": [0, 1, 0, 1]}
    assert not read_columns(columns | {"truncated": [0] * 4}, time_limit=2).buffer.terminated.any()
    buffer = read_columns(columns | {"truncated": [0, 0, 0, 1]}, time_limit=2).buffer
    assert buffer.terminated.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({"terminated": [0] * 8, "truncated": [0, 1, 0, 0, 1, 0, 0, 1]}, [0, 2, 3, 5, 6, 7]),
        (
            {"terminated": [0, 1, 0, 0, 1, 0, 0, 1], "reward": [1, 1, 0, 1, 1, 0, 1, 1]},
            [0, 1, 3, 4, 6, 7],
        ),
    ],
    ids=["same step", "next step"],
)
def test_no_step_across_a_reset_is_kept_from_an_env_that_resets_itself(read_columns, changes, kept):
    seen = (np.arange(9) + 0.5).tolist()
    columns = {"obs": seen[:-1], "next_obs": seen[1:], "action": [0] * 8, "reward": [1] * 8}
    with pytest.warns(UserWarning, match=r"and 1 more.*(reset itself|cut off here)"):
        dataset = read_columns(columns | {"truncated": [0] * 8} | changes)
    assert (dataset.buffer.obs[:, 0] - 0.5).tolist() == kept and len(dataset.lengths) == 3
    assert (dataset.buffer.obs_next == dataset.buffer.obs + 1).all()


def test_numbered_episodes_do_not_go_on_in_another_file(tmp_path):
    for name, first in (("a", 0), ("b", 10)):
        steps = [
            {"episode": n // 2, "obs": first + n, "action": 0, "reward": 1, "done": n == 1}
            for n in range(4)
        ]
        (tmp_path / f"{name}.jsonl").write_text(lines(*steps))
    with pytest.warns(UserWarning, match="cut off here"):
        buffer = read_dataset(tmp_path, time_limit=9).buffer
    assert buffer.obs.tolist() == [0, 1, 2, 10, 11, 12]
    assert buffer.obs_next.tolist() == [1, 1, 3, 11, 11, 13]


def test_rllibs_normalised_actions_are_mapped_on_request(read):
    space, text = spaces.Box(-2, 2, (1,)), lines(batch(actions=[[0.5], [-1.0]], action_logp=[0, 0]))
    text = text.replace("-1.0", "-2.5")
    with pytest.raises(DatasetError, match=r"may be the env's.*scaled_actions=True"):
        read(text, action_space=space)
    assert read(text, action_space=space, scaled_actions=True).buffer.act.tolist() == [[1], [-2]]
    with pytest.raises(DatasetError, match=r"step 1: 'actions' has 0.5, which is no choice"):
        read(lines(batch(actions=[0, 0.5])), action_space=spaces.Discrete(2), scaled_actions=True)


@pytest.mark.parametrize("text", ["", "\n\n", ROWS[0]])
def test_an_empty_file_is_an_error(read, text):
    with pytest.raises(DatasetError, match=r"a.csv holds no transitions"):
        read(text, "a.csv")


def test_a_missing_extra_gives_the_command_that_installs_it(read, monkeypatch):
    text = lines(batch(obs=compressed(np.zeros((2, 2)))))
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.setitem(sys.modules, "lz4.frame", None)
    for data, name in ((text, "a.json"), (b"\x89HDF\r\n\x1a\n", "a.h5")):
        with pytest.raises(ImportError, match=r'pip install "\.\[offline\]"'):
            read(data, name)
