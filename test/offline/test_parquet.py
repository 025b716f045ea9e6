"""Parquet tables, RLlib's two Parquet forms, and Minari's Arrow and Parquet forms."""

import base64
import pickle

import numpy as np
import pytest
from gymnasium import spaces

from rlkit import DatasetError
from rlkit.offline import read_dataset
from rlkit.offline.formats import arrow
from rlkit.spaces import leaves_with_paths

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

SEEN = np.arange(14, dtype=np.float32).reshape(7, 2) / 4
STEPS = {
    "episode": [0, 0, 0, 0, 1, 1],
    "obs": SEEN[:-1].tolist(),
    "next_obs": SEEN[1:].tolist(),
    "action": [0, 1, 2, 0, 1, 0],
    "reward": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
    "terminated": [False, False, False, True, False, False],
    "truncated": [False] * 5 + [True],
}
STEPS["next_obs"][3] = [9.0, 9.0]
RAN = []


def mark():
    RAN.append(True)


class Harmful:
    def __reduce__(self):
        return mark, ()


def table(**changes):
    return pa.table({key: part for key, part in (STEPS | changes).items() if part is not None})


@pytest.fixture
def read(tmp_path):
    def write_and_read(data, **options):
        pq.write_table(data, tmp_path / "a.parquet", row_group_size=4)
        return read_dataset(tmp_path / "a.parquet", **options)

    yield write_and_read
    assert not RAN


def assert_whole(dataset):
    assert dataset.returns.tolist() == [10, 11] and dataset.buffer.act.tolist() == STEPS["action"]
    np.testing.assert_array_equal(dataset.buffer.obs, SEEN[:-1], strict=True)
    np.testing.assert_array_equal(dataset.buffer.obs_next, STEPS["next_obs"])
    assert dataset.buffer.terminated.tolist() == STEPS["terminated"]


def test_lists_numbered_columns_and_chosen_names_follow_the_rules_of_csv(read):
    assert_whole(read(table()))
    assert_whole(read(table(obs=None, Obs_2=SEEN[:-1, 1], Obs_1=SEEN[:-1, 0])))
    sensors = [{"x": x, "v": v} for x, v in STEPS["obs"]]
    columns = {"obs": ["sensors.x", "sensors.v"], "act": "force"}
    data = table(obs=None, action=None, sensors=sensors, force=STEPS["action"])
    assert_whole(read(data, columns=columns))


def test_structs_are_dicts_and_other_columns_go_under_info(read):
    obs, after = ([{"joint_1": x, "grid": [x, x]} for x in STEPS[k]] for k in ("obs", "next_obs"))
    data = table(
        obs=obs,
        next_obs=after,
        info=[{"cost": n, "note": None if n else "a"} for n in range(6)],
        city=list("aabbcc"),
        timestamp=np.arange(6).astype("datetime64[s]"),
        action_mask=[[True] * 3] * 6,
    )
    buffer = read(data.take([5, 4, 3, 2, 1, 0])).buffer
    assert buffer.obs["grid"].shape == (6, 2, 2) and buffer.mask.shape == (6, 3)
    np.testing.assert_array_equal(buffer.obs["joint_1"], SEEN[:-1])
    assert buffer.info["cost"].tolist() == list(range(6))
    assert buffer.info["note"].tolist() == ["a", *[None] * 5]
    assert buffer.info["city"].tolist() == list("aabbcc")


def test_an_episode_goes_on_in_the_next_part_but_not_in_another_log(tmp_path):
    for folder, names in (("parts", ("part-2", "part-10")), ("logs", ("a", "b"))):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "_SUCCESS").touch()
        for name, rows in zip(names, (table()[:2], table()[2:]), strict=True):
            pq.write_table(rows, tmp_path / folder / f"{name}.parquet")
    assert_whole(read_dataset(tmp_path / "parts"))
    assert read_dataset(tmp_path / "logs").returns.tolist() == [3, 7, 11]


def test_folders_of_partitions_are_columns(tmp_path):
    pq.write_to_dataset(table(day=[7, 7, 7, 7, 8, 8]), tmp_path, ["day", "episode"])
    assert_whole(dataset := read_dataset(tmp_path))
    assert dataset.buffer.info["day"].tolist() == [7, 7, 7, 7, 8, 8]


@pytest.mark.parametrize(
    ("name", "value", "fault"),
    [
        ("reward", None, "'reward' is null"),
        ("episode", None, "'episode' is null"),
        ("obs", None, "'obs' is null"),
        ("obs", [0.5, None], "'obs' holds a null"),
        ("obs", [0.5], "'obs' is ragged"),
        ("reward", np.inf, "'reward' has inf"),
    ],
)
@pytest.mark.parametrize("row", [2, 5])
def test_bad_values_are_named_by_row_and_column(read, name, value, fault, row):
    column = [value if n == row else each for n, each in enumerate(STEPS[name])]
    # Of the two rows in the second group, neither has the usual length.
    where = "[45]" if (row, value) == (5, [0.5]) else row
    with pytest.raises(DatasetError, match=f"a.parquet, row {where}: {fault}"):
        read(table(**{name: column}))


def test_tensor_columns_keep_their_shape(read):
    frames = np.arange(42, dtype=np.uint8).reshape(7, 3, 2)
    obs, after = map(pa.FixedShapeTensorArray.from_numpy_ndarray, (frames[:-1], frames[1:]))
    ends = {"episode": None, "terminated": [False] * 6}
    found = read(table(obs=obs, next_obs=after, **ends)).buffer.obs
    np.testing.assert_array_equal(found, frames[:-1], strict=True)


class Pickling(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.list_(pa.float64()), "test.pickling")

    def __arrow_ext_serialize__(self):
        return pickle.dumps(Harmful())

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, serialized):
        pickle.loads(serialized)
        return cls()


def test_a_registered_extension_type_is_never_built(tmp_path):
    column = pa.ExtensionArray.from_storage(Pickling(), pa.array(STEPS["obs"]))
    pq.write_table(table(obs=column), tmp_path / "obs.parquet")
    pq.write_table(table(extra=column), tmp_path / "info.parquet")
    with pa.ipc.new_file(tmp_path / "a.arrow", table(obs=column).schema) as file:
        file.write(table(obs=column))
    pa.register_extension_type(Pickling())
    try:
        RAN.clear()
        with pytest.raises(DatasetError, match=r"'obs' has the extension type 'test\.pickling'"):
            read_dataset(tmp_path / "obs.parquet")
        assert_whole(read_dataset(tmp_path / "info.parquet"))
        with pytest.raises(DatasetError, match="extension type"):
            arrow.read_whole(tmp_path / "a.arrow", None)
        assert not RAN
        pq.read_schema(tmp_path / "obs.parquet")
        assert RAN  # pyarrow by itself does build it.
    finally:
        RAN.clear()
        pa.unregister_extension_type("test.pickling")


def test_declared_size_past_the_limit_and_cut_files_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({key: np.zeros(10**5) for key in STEPS}), path)
    assert path.stat().st_size < 10**5
    monkeypatch.delattr(arrow.ParquetFile, "batches")
    with pytest.raises(DatasetError, match="at least 5,600,000 bytes"):
        read_dataset(path, max_bytes=10**6)
    for data in (path.read_bytes()[:-9], b"PAR1", b"PAR1" + bytes(40) + b"\x10\0\0\0PAR1"):
        path.write_bytes(data)
        with pytest.raises(DatasetError, match="cut off"):
            read_dataset(path)


def packed(value):
    frame = pytest.importorskip("lz4.frame")
    return base64.b64encode(frame.compress(pickle.dumps(value))).decode()


def test_rllib_rows_with_compressed_observations(read):
    obs, after = ([packed(np.float32(row)) for row in STEPS[key]] for key in ("obs", "next_obs"))
    rllib = {"episode": None, "next_obs": None, "eps_id": list("aaaabb"), "agent_id": [None] * 6}
    assert_whole(read(table(**rllib, obs=obs, new_obs=after, action_logp=[-1.0] * 6)))
    obs[4] = packed(Harmful())
    with pytest.raises(DatasetError, match="row 4: 'obs' is a pickle that holds"):
        read(table(**rllib, obs=obs, new_obs=after))


def as_msgpack(value):
    """As msgpack-numpy spells arrays and NumPy's numbers."""
    data = pickle.dumps(value) if value.dtype.hasobject else value.tobytes()
    shape = {b"shape": value.shape} if isinstance(value, np.ndarray) else {}
    return {b"nd": bool(shape), b"type": value.dtype.str, b"data": data} | shape


def piece(id_, start, stop, t=0, **changes):
    """Steps of an episode. One that goes on from another piece looks back one step."""
    back = min(t, 1)
    rows = slice(start - back, stop)
    buffers = {
        "observations": [*SEEN[rows], np.float32(STEPS["next_obs"][stop - 1])],
        "actions": list(np.int32(STEPS["action"][rows])),
        "rewards": STEPS["reward"][rows],
        "infos": [{"n": n} for n in range(start - back, stop + 1)],
    }
    state = {key: {"data": data, "lookback": back} for key, data in (buffers | changes).items()}
    state |= {f"is_{key}": STEPS[key][stop - 1] for key in ("terminated", "truncated")}
    state |= {"id_": id_, "t_started": t, "extra_model_outputs": None}
    return pytest.importorskip("msgpack").packb(state, default=as_msgpack)


def test_rllib_episodes_are_joined_and_their_pickles_never_loaded(read):
    dataset = read(pa.table({"item": [piece("a", 0, 2), piece("b", 4, 6), piece("a", 2, 4, t=2)]}))
    assert_whole(dataset)
    assert dataset.buffer.info["n"].tolist() == [1, 2, 3, 4, 5, 6]
    objects = np.array([Harmful()] * 5)
    with pytest.warns(UserWarning, match="'infos' holds pickled objects"):
        assert read(pa.table({"item": [piece("a", 0, 4, infos=objects)]})).returns.tolist() == [10]
    with pytest.raises(DatasetError, match="row 0: 'observations' holds pickled objects"):
        read(pa.table({"item": [piece("a", 0, 4, observations=objects)]}))
    with pytest.raises(DatasetError, match="row 0: 'item' is not one of RLlib's episodes"):
        read(pa.table({"item": [b"\x93junk"]}))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["arrow", "parquet"])
def test_minari_tables_read_as_its_hdf5_does(form, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    rng, episodes = np.random.default_rng(0), []
    parts = {"camera": spaces.Box(0, 255, (32, 32, 3), np.uint8), "grid": spaces.Box(0, 1, (2, 3))}
    both = {
        "observation_space": spaces.Dict(parts),
        "action_space": spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (1,))]),
    }
    for steps in (3, 2):
        camera = rng.integers(256, size=(steps + 1, 32, 32, 3), dtype=np.uint8)
        episode = minari.data_collector.EpisodeBuffer(
            observations={"camera": camera, "grid": rng.random((steps + 1, 2, 3), np.float32)},
            actions=(rng.integers(3, size=steps), rng.random((steps, 1), np.float32)),
            rewards=rng.random(steps).tolist(),
            terminations=[False] * (steps - 1) + [True],
            truncations=[False] * steps,
            infos={"cost": rng.random(steps + 1), "pose": rng.random((steps + 1, 2, 2))},
        )
        episodes.append(episode)
    read = []
    for each in ("hdf5", form):
        minari.create_dataset_from_buffers(f"{each}-v0", episodes, data_format=each, **both)
        read.append(dict(leaves_with_paths(read_dataset(f"{each}-v0")._columns())))
    assert read[0].keys() == read[1].keys() and ("info", "pose") in read[1]
    for keys, values in read[0].items():
        np.testing.assert_array_equal(read[1][keys], values, err_msg=str(keys), strict=True)


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_text_in_the_encodings_of_version_2_is_read(encoding, tmp_path):
    options = {"use_dictionary": False, "column_encoding": {"episode": encoding}}
    pq.write_table(table(episode=list("aaaabb")), tmp_path / "a.parquet", **options)
    assert_whole(read_dataset(tmp_path / "a.parquet"))


def test_long_decimal_ids_and_steps_as_text_put_rows_in_order(read):
    for first in (10**18, 10**30):
        ids = pa.array([first + n for n in STEPS["episode"]], pa.decimal128(38, 0))
        assert_whole(read(table(episode=ids, step=list("012301")).take([2, 0, 5, 1, 4, 3])))


def test_info_with_nulls_reads_as_it_does_without(read):
    when = pa.array([1, None, 1, 1, 1, 1], pa.timestamp("ns", "UTC"))
    hour = pa.array([1] * 6, pa.time64("ns"))
    tags = pa.array([[("a", 1)], None, [], [], [], [("b", None)]], pa.map_(pa.string(), pa.int8()))
    info = read(table(seen=when, hour=hour, tags=tags)).buffer.info
    assert set(info["seen"]) == {"1970-01-01T00:00:00.000000001", None}
    assert info["hour"][0] == "00:00:00.000000001" and info["tags"].tolist() == tags.to_pylist()


def test_a_text_that_many_rows_repeat_is_held_once(read):
    text = "x" * 100
    columns = {"a": [text] * 3 + [None] * 3, "b": [{"c": text}] * 6, "d": [[text]] * 3 + [[]] * 3}
    info = read(table(**columns)).buffer.info
    assert info["a"][0] is info["a"][1] and info["b"]["c"][0] is info["b"]["c"][1]
    assert info["d"][0][0] is info["d"][1][0]


def test_folders_of_a_sweep_and_attempts_of_spark_add_nothing(tmp_path):
    folder = tmp_path / "rew=dense" / "Episode=9"
    (folder / "_temporary").mkdir(parents=True)
    for path in (folder, folder / "_temporary"):
        pq.write_table(table(), path / "part-0.parquet")
    with pytest.warns(UserWarning, match="left out.*_temporary"):
        assert_whole(read_dataset(tmp_path))
