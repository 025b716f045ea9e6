import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from rlkit import DatasetError
from rlkit.atomic import replace_file
from rlkit.experiment.datasets import with_absolute_paths
from rlkit.offline import Dataset, read_dataset, write_dataset
from rlkit.offline.formats import json_lines
from rlkit.spaces import object_array
from test.offline.samples import FILES, NESTED, PLAIN, content, make, spaces_of, two_rings

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::UserWarning:minari.utils")
LOSSLESS = [name for name in FILES if name != "csv"]


@pytest.mark.parametrize("both", [PLAIN, NESTED], ids=["plain", "nested"])
@pytest.mark.parametrize("kind", FILES)
def test_every_format_gives_back_the_same_bits(kind, both, tmp_path):
    dataset = make(both, info={"speed": np.linspace(0, 1, 8), "lives": np.arange(8)})
    write_dataset(dataset, tmp_path / FILES[kind])
    again = read_dataset(tmp_path / FILES[kind], **spaces_of(dataset) if kind == "csv" else {})
    assert content(again) == content(dataset)
    assert spaces_of(again) == spaces_of(dataset)
    assert again.lengths.tolist() == [3, 1, 4]


@pytest.mark.parametrize("kind", LOSSLESS)
def test_odd_columns_survive(kind, tmp_path):
    text = object_array(["=1+1", "é\n", "", "BCJNG", *"abcd"])
    info = {
        "text": text,
        "a/b": np.arange(8, dtype=np.int8),
        "mixed": object_array([None, 1, "x", np.ones(2), {"k": 1}, (1,), 2.5, None]),
        "deep": {"big": np.full(8, 2**64 - 1, np.uint64), "gap": np.full(8, np.nan, np.float16)},
    }
    both = spaces.Dict(word=spaces.Text(4), x=spaces.Box(-np.inf, np.inf, ())), spaces.Discrete(2)
    masks = {"mask": np.ones((8, 2), bool), "mask_next": np.eye(8, 2, dtype=bool)}
    dataset = make(both, info=info, rew=np.arange(16.0).reshape(8, 2), t=np.arange(8), **masks)
    write_dataset(dataset, tmp_path / FILES[kind])
    again = read_dataset(tmp_path / FILES[kind])
    assert content(again) == content(dataset)
    assert again.returns.tolist() == [[6, 9], [6, 7], [44, 48]]


def test_a_long_episode_spans_lines_and_stays_one(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_LINE_BYTES", 70)
    dataset = make(lengths=(7, 2))
    write_dataset(dataset, tmp_path / "a.jsonl")
    assert len((tmp_path / "a.jsonl").read_text().splitlines()) == 5
    assert content(read_dataset(tmp_path / "a.jsonl")) == content(dataset)


def test_what_a_format_cannot_hold_is_named(tmp_path):
    with pytest.raises(DatasetError, match="episode 0: Minari stores each observation once"):
        write_dataset(make(obs_next=np.zeros((8, 2), np.float32)), tmp_path / "a-v0")
    with pytest.raises(DatasetError, match="cannot store Sequence"):
        write_dataset(make((spaces.Sequence(spaces.Discrete(2)), PLAIN[1])), tmp_path / "a.jsonl")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("kind", ["rlkit", "minari"])
def test_a_dataset_is_replaced_only_on_request(kind, tmp_path):
    path = tmp_path / FILES[kind]
    write_dataset(make(), path)
    with pytest.raises(FileExistsError, match="overwrite"):
        write_dataset(make(lengths=(2,)), path)
    assert len(read_dataset(path)) == 8
    write_dataset(make(lengths=(2,)), path, overwrite=True)
    assert len(read_dataset(path)) == 2


def test_a_folder_or_glob_joins_formats_in_natural_order(tmp_path):
    for name, length in {"p-10.jsonl": 4, "p-2.csv": 2, "p-1-v0": 1, "p-3/b.npz": 3}.items():
        write_dataset(make(lengths=(length,)), tmp_path / name)
    assert read_dataset(tmp_path).lengths.tolist() == [1, 2, 3, 4]
    assert read_dataset(f"{tmp_path}/p-1*").lengths.tolist() == [1, 4]
    (tmp_path / "README.md").write_text("Logs")
    with pytest.warns(UserWarning, match=r"left out.*README.md"):
        read_dataset(tmp_path)
    write_dataset(make((PLAIN[0], spaces.Box(-1, 1, (1,)))), tmp_path / "q.rlkit")
    with pytest.raises(DatasetError, match=r"q.rlkit: its action_space is .* pass action_space="):
        read_dataset(tmp_path)
    with pytest.raises(FileNotFoundError, match="No file or folder matches"):
        read_dataset(tmp_path / "*.zip")


def test_minari_loads_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = make(NESTED, info={"lives": np.arange(1, 9)}, mask=np.ones((8, 10), bool))
    write_dataset(dataset, tmp_path / "team" / "ours-v1")
    theirs = minari.load_dataset("team/ours-v1")
    assert (theirs.id, theirs.total_episodes, theirs.total_steps) == ("team/ours-v1", 3, 8)
    assert (theirs.observation_space, theirs.action_space) == NESTED
    episode, buffer = theirs[2], dataset.buffer
    assert (episode.observations["pair"][0][:-1] == buffer.obs.pair["0"][4:]).all()
    assert (episode.observations["Image"][1:] == buffer.obs_next.Image[4:]).all()
    assert (episode.actions[1] == buffer.act["1"][4:]).all()
    assert (episode.rewards == buffer.rew[4:]).all()
    assert episode.terminations.tolist() == episode.truncations.tolist() == [0, 0, 0, 1]
    assert episode.infos["lives"].tolist() == [0, 5, 6, 7, 8]


def write_with_minari(both, observations, actions, infos=None, **options):
    count = len(actions[0] if type(actions) is tuple else actions)
    episode = EpisodeBuffer(
        observations=observations,
        actions=actions,
        rewards=[0.5] * count,
        terminations=[False] * count,
        truncations=[False] * (count - 1) + [True],
        infos=infos or {},
    )
    minari.create_dataset_from_buffers(
        "team/theirs-v0", [episode] * 11, observation_space=both[0], action_space=both[1], **options
    )


class TestWrittenByMinari:
    @pytest.fixture(autouse=True)
    def home(self, tmp_path, monkeypatch):
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def test_nested_spaces_and_masks_load(self, tmp_path):
        both = (
            spaces.Dict(x=spaces.Box(-np.inf, np.inf, (1,)), word=spaces.Text(3)),
            spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (1,))]),
        )
        observations = {"x": np.float32([[0], [1], [2]]), "word": ["a", "bb", "c"]}
        infos = {"action_mask": np.int8([[1, 0], [0, 1], [1, 1]])}
        write_with_minari(both, observations, ([0, 1], np.float32([[0.25], [1]])), infos)
        for source in ("team/theirs-v0", tmp_path, tmp_path / "team/theirs-v0/data"):
            dataset = read_dataset(source)
            assert (dataset.observation_space, dataset.action_space) == both
            assert dataset.returns.tolist() == [1] * 11
        last = dataset.buffer[np.array([20, 21])]
        assert last.obs.x.tolist() == [[0], [1]] and last.obs_next.word.tolist() == ["bb", "c"]
        assert last.act["1"].tolist() == [[0.25], [1]] and last.truncated.tolist() == [0, 1]
        assert last.mask.tolist() == [[1, 0], [0, 1]] and last.mask_next.tolist() == [
            [0, 1],
            [1, 1],
        ]

    @pytest.mark.parametrize("jpeg", [True, False])
    def test_frames_are_those_that_minari_reads(self, jpeg):
        space = spaces.Box(0, 255, (32, 40, 3), np.uint8, seed=0)
        frames = np.stack([space.sample() for _ in range(3)])
        write_with_minari((space, spaces.Discrete(2)), frames, [0, 1], jpeg_encoding=jpeg)
        expected = minari.load_dataset("team/theirs-v0")[0].observations
        assert (read_dataset("team/theirs-v0").buffer.obs_next[:2] == expected[1:]).all()

    def test_a_missing_final_observation_is_refused(self):
        write_with_minari(PLAIN, np.zeros((2, 2), np.float32), np.zeros((2, 1), np.float32))
        with pytest.raises(
            DatasetError, match=r"hdf5, episode 0: 'observations' has 2 rows.*need 3"
        ):
            read_dataset("team/theirs-v0")

    def test_an_entry_that_is_not_read_is_named(self, tmp_path):
        write_with_minari(PLAIN, np.zeros((3, 2), np.float32), np.zeros((2, 1), np.float32))
        with h5py.File(tmp_path / "team/theirs-v0/data/main_data.hdf5", "a") as file:
            file["episode_4/costs"] = [0, 1]
        with pytest.warns(UserWarning, match="'costs' is not read"):
            read_dataset(tmp_path)

    def test_a_lost_episode_is_noticed(self, tmp_path):
        write_with_minari(PLAIN, np.zeros((3, 2), np.float32), np.zeros((2, 1), np.float32))
        with h5py.File(tmp_path / "team/theirs-v0/data/main_data.hdf5", "a") as file:
            del file["episode_4"]
        with pytest.raises(DatasetError, match="it has 10, but its 'total_episodes' is 11"):
            read_dataset(tmp_path)


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_buffer_files_keep_episodes_apart_and_their_final_observations(save, lean, tmp_path):
    getattr(two_rings(ignore_obs_next=lean), save)(tmp_path / "buffer")
    with pytest.warns(UserWarning, match=r"may be a policy's own.*Pass the action_space"):
        dataset = read_dataset(tmp_path)
    assert dataset.buffer.obs_next[:, 0].tolist() == [2, 3, 4, 5, 6, 7]
    assert dataset.buffer.truncated.tolist() == [0, 0, 0, 1, 0, 1]
    assert dataset.returns.tolist() == [3, 7, 11]
    assert content(Dataset(two_rings(ignore_obs_next=lean))) == content(dataset)


def test_a_collectors_actions_are_mapped_to_the_envs(tmp_path):
    two_rings().save(tmp_path / "b")
    with pytest.warns(UserWarning, match=r"taken as a policy's own.*scaled_actions"):
        assert read_dataset(tmp_path / "b", action_space=PLAIN[1]).buffer.act[0] == 1
    for scaled, act in ((True, 1), (False, 0.5)):
        dataset = read_dataset(tmp_path / "b", action_space=PLAIN[1], scaled_actions=scaled)
        assert dataset.buffer.act[0] == act
        assert Dataset(two_rings(), None, PLAIN[1], scaled_actions=scaled).buffer.act[0] == act
    with pytest.raises(DatasetError, match=r"may be the env's.*scaled_actions=True"):
        Dataset(two_rings(), None, PLAIN[1])


@pytest.mark.parametrize("name", ["buffer", "a.csv"])
def test_data_reads_the_same_under_the_spaces_that_were_inferred_from_it(name, tmp_path):
    """A resumed run reads it so."""
    two_rings().save(tmp_path / "buffer")
    (tmp_path / "a.csv").write_text("obs,action,reward,done\n0.5,True,1,0\n1,False,1,1\n")
    first = read_dataset(tmp_path / name, scaled_actions=False)
    assert content(read_dataset(tmp_path / name, **spaces_of(first))) == content(first)


def test_a_run_finds_minari_ids_and_globs_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    write_dataset(make(), tmp_path / "team/ours-v1")
    write_dataset(make(lengths=(2,)), tmp_path / "run [1]/a.rlkit")
    monkeypatch.chdir(tmp_path / "run [1]")
    source = with_absolute_paths({"dataset": ["team/ours-v1", "*.rlkit", "a.rlkit"]})["dataset"]
    monkeypatch.chdir(tmp_path / "team")
    assert read_dataset(source).lengths.tolist() == [3, 1, 4, 2, 2]


@pytest.mark.parametrize("full_at", ["main_data.hdf5", "metadata.json"])
def test_a_failed_write_leaves_the_old_minari_dataset(full_at, tmp_path, monkeypatch):
    def replace(path, fill):
        if path.name == full_at:
            raise OSError("No space left on device")
        replace_file(path, fill)

    write_dataset(make(), tmp_path / "a-v0")
    for module in ("rlkit.data.hdf5", "rlkit.offline.formats.minari"):
        monkeypatch.setattr(f"{module}.replace_file", replace)
    with pytest.raises(OSError, match="No space"):
        write_dataset(make(lengths=(2,)), tmp_path / "a-v0", overwrite=True)
    assert content(read_dataset(tmp_path / "a-v0")) == content(make())
