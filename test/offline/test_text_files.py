"""Encodings, and CSV and JSON as NumPy, pandas and people write them."""

import gzip
import json

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlkit
from rlkit import DatasetError
from rlkit.cli import main
from rlkit.offline import read_dataset
from test.offline.samples import content

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
HEADER = "obs_0,obs_1,action,reward,done\n"
ROWS = "0.5,1.0,0,1.5,0\n-2.25,3.0,1,2.5,1\n"
CITIES = "obs,action,reward,done,city\n0.5,0,1,0,Bern\n1.5,1,1,1,Zürich\n"
POSITIONS = {"obs": [0, 1], "act": 2, "rew": 3, "done": 4}
STEPS = [
    {"obs": [0.5, 1.0], "action": 0, "reward": 1.5, "done": False},
    {"obs": [-2.25, 3.0], "action": 1, "reward": 2.5, "done": True},
]


@pytest.fixture
def read(tmp_path):
    def read(text, name="a.csv", **options):
        (tmp_path / name).write_bytes(text if type(text) is bytes else text.encode())
        return read_dataset(tmp_path / name, **options)

    return read


def assert_is_clean(dataset):
    buffer = dataset.buffer
    assert buffer.obs.tolist() == [[0.5, 1], [-2.25, 3]] and buffer.act.tolist() == [0, 1]
    assert buffer.rew.tolist() == [1.5, 2.5] and buffer.terminated.tolist() == [False, True]
    assert dataset.action_space == spaces.Discrete(2)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("before", [0, 2000])
def test_a_bad_byte_names_its_line_and_the_keyword(read, before, end):
    text = (CITIES + "0.5,0,1,1,Genève\n" * before).replace("\n", end).encode()
    text += "0.5,0,1,1,Zürich".encode() + b"\xff" + end.encode()
    with pytest.raises(DatasetError, match=rf"line {4 + before}: .*0xff.*encoding="):
        read(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-32", "mac-roman"])
def test_another_encoding_is_refused_until_it_is_named(read, encoding):
    step = json.dumps(STEPS[1] | {"city": "Zürich"}, ensure_ascii=False)
    for name, text in {"a.csv": CITIES, "a.jsonl": step, "a.csv.gz": CITIES}.items():
        data = gzip.compress(text.encode(encoding)) if "gz" in name else text.encode(encoding)
        with pytest.raises(DatasetError, match=r"line \d: it is not UTF-8.*encoding="):
            read(data, name)
        assert read(data, name, encoding=encoding).buffer.info.city[-1] == "Zürich"


@pytest.mark.parametrize("encoding", ["utf-9", "hex", 8])
def test_an_encoding_that_does_not_exist_is_named(read, encoding):
    with pytest.raises(ValueError, match="encoding must name a text encoding"):
        read(CITIES, encoding=encoding)


def test_a_run_and_the_command_line_take_the_encoding(tmp_path, capsys):
    path, preset = tmp_path / "a.csv", tmp_path / "mine.toml"
    path.write_text(CITIES, "cp1252")
    preset.write_text('# Zoë\'s\nalgorithm = "BC"\n[default]\nlr = 0.125\n', "cp1252")
    small = {"dataset": path, "steps": 0, "capture": False}
    for named in ({}, {"preset": preset}):
        with pytest.raises(ValueError, match="encoding="):
            rlkit.train("bc", **small, **named)
    trainer = rlkit.load(rlkit.train("bc", preset=preset, encoding="cp1252", **small).save())
    assert trainer.policy.lr == 0.125 and trainer.source.buffer.info.city[1] == "Zürich"
    assert main(["inspect", str(path)]) == 1 and "--encoding" in capsys.readouterr().err
    assert main(["inspect", str(path), "--encoding", "cp1252"]) == 0
    with pytest.raises(ValueError, match="encoding has no effect"):
        rlkit.train("ppo", "CartPole-v1", steps=0, encoding="cp1252")


@pytest.mark.parametrize(
    "options",
    [{}, {"delimiter": ","}, {"delimiter": "\t", "header": "Run 5 of 10"}, {"header": "a b c d e"}],
    ids=str,
)
def test_a_file_from_savetxt_loads_by_position(tmp_path, options):
    np.savetxt(tmp_path / "a.txt", [[0.5, 1, 0, 1.5, 0], [-2.25, 3, 1, 2.5, 1]], **options)
    with pytest.raises(DatasetError, match=r"it has 5 cells, but no header.*'obs': \[0, 1\]"):
        read_dataset(tmp_path / "a.txt")
    assert_is_clean(read_dataset(tmp_path / "a.txt", columns=POSITIONS))


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROWS,
        "x,v,u,r,end\nm,m,N,-,-\n" + ROWS,
        "0,1,2,3,4\n" + ROWS,
        "Trial 7, 2024\n\n" + ROWS,
        ROWS.replace("\n", ",\n"),
        ROWS.replace(",", ";").replace(".", ","),
    ],
    ids=["header", "other names", "numbered", "title", "trailing", "semicolons"],
)
def test_positions_keep_every_row_and_no_other_line(read, text):
    dataset = read(text, columns=POSITIONS | {"obs": range(2)})
    assert_is_clean(dataset)
    assert not dataset.buffer.has("info")


def test_positions_mix_with_names_and_reach_the_command_line(read, tmp_path):
    assert_is_clean(read("x,v,action,reward,done\n" + ROWS, columns={"obs": [0, "v"]}))
    assert_is_clean(
        read(
            ",0,1,2,3,4\n0,0.5,1.0,0,1.5,0\n1,-2.25,3.0,1,2.5,1\n",
            columns={"obs": ["0", "1"], "act": "2", "rew": "3", "done": -1},
        )
    )
    read(ROWS, columns=POSITIONS)
    flags = [f"--column={each}" for each in ("obs=0,1", "act=2", "rew=3", "done=4")]
    assert main(["inspect", str(tmp_path / "a.csv"), *flags, f"--write={tmp_path}/a.npz"]) == 0
    assert_is_clean(read_dataset(tmp_path / "a.npz"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROWS.replace("0.5", "n/a"), "line 1: 'column 0' has 'n/a'"),
        ("0.5,1.0,0\n" + ROWS, "line 1: there is no column 3"),
    ],
)
def test_a_bad_first_row_is_not_taken_for_a_header(read, text, message):
    with pytest.raises(DatasetError, match=message):
        read(text, columns=POSITIONS)


@pytest.mark.parametrize(
    "show",
    [
        lambda value: str(np.array(value)),
        lambda value: repr(np.float32(value)),
        lambda value: repr(list(np.float32(value)) if np.ndim(value) else np.array(value)[()]),
        lambda value: str(torch.tensor(value)),
        lambda value: str(torch.tensor(value, dtype=torch.float64, requires_grad=True) * 1),
        lambda value: str(torch.tensor(value))[:-1] + ", device='cuda:0')",
        lambda value: f"tf.Tensor({np.array(value)}, shape={np.shape(value)}, dtype=float32)",
    ],
    ids=["str", "repr", "scalars", "tensor", "grad_fn", "device", "tensorflow"],
)
def test_cells_that_hold_printed_arrays_read_like_plain_ones(read, show):
    rows = [",".join(f'"{show(value)}"' for value in step.values()) for step in STEPS]
    assert_is_clean(read("\n".join(["obs,action,reward,done", *rows, ""])))


def test_printed_matrices_and_batches_of_one_are_read(read):
    matrix = np.arange(6.0).reshape(2, 3)
    text = f'obs,action,reward,done\n"{matrix}",0,tensor([1.]),0\n"{matrix + 1!r}",1,2,[True]\n'
    buffer = read(text).buffer
    assert (buffer.obs == [matrix, matrix + 1]).all() and buffer.rew.tolist() == [1, 2]
    text = 'obs,action,reward,done\n"tensor([[0.5, 1.0]])",0,1,1\n'
    assert read(text, observation_space=spaces.Box(0, 1, (2,))).buffer.obs.tolist() == [[0.5, 1]]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (str(np.arange(2000)), "printed with values left out"),
        ("[1 2 3]", "same shape"),
        ("[[1], [2, 3]]", "not a list of numbers"),
        ("tensor([1, 2]", "not a list of numbers"),
        ("[1,,2]", "not a list of numbers"),
        ("[1 2]]", "not a list of numbers"),
        ("(array([1., 2.]), {})", "not a list of numbers"),
    ],
)
def test_a_printed_array_that_is_not_whole_is_refused(read, cell, message):
    with pytest.raises(DatasetError, match=f"line 3: 'obs' has .*{message}"):
        read(f'obs,action,reward,done\n[1 2],0,1,0\n"{cell}",0,1,1\n')


@pytest.mark.parametrize("units", ["m,m/s,N,EUR,-", "[m],[m/s^2],[1],,", "(°C),%,,1/s,bool"])
def test_a_row_of_units_is_passed_over(read, units):
    assert_is_clean(read(f"{HEADER}{units}\n{ROWS}"))


@pytest.mark.parametrize("first", ["n/a,n/a,n/a,n/a,n/a", "nan,nan,nan,nan,0", "m,m/s,1,x,y"])
def test_a_first_step_that_lacks_values_is_not_taken_for_units(read, first):
    with pytest.raises(DatasetError, match="line 2"):
        read(f"{HEADER}{first}\n{ROWS}")


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(STEPS),
        json.dumps(STEPS, indent=2),
        "[" + ",\n".join(map(json.dumps, STEPS)) + "]\n",
        "\n".join(json.dumps(step, indent=1) for step in STEPS),
        json.dumps({key: [step[key] for step in STEPS] for key in STEPS[0]}, indent=2),
    ],
    ids=["array", "indented", "a step a line", "indented steps", "indented batch"],
)
def test_json_reads_alike_however_it_is_laid_out(read, text):
    assert_is_clean(read(text, "a.json"))
    assert content(read(text, "a.txt")) == content(read(HEADER + ROWS))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(STEPS).replace("2.5", "null"), "line 1, item 1, step 0: 'reward' has None"),
        (json.dumps(STEPS, indent=1).replace("2.5", "NaN"), "line 11, item 1, step 0: .*nan"),
        (json.dumps(STEPS, indent=1)[:-1], "line 20: the array has no end"),
        (json.dumps(STEPS, indent=1)[:-9], "line 18: it is not JSON.*cut off"),
        ("[1, 2]", "line 1: it has a JSON int"),
        (json.dumps(STEPS).replace("}]", ",}]"), "no comma after the last item"),
        ("```json\n" + json.dumps(STEPS), "line 1: .*Markdown fence"),
    ],
    ids=range(7),
)
def test_a_fault_in_a_json_array_is_placed(read, text, message):
    with pytest.raises(DatasetError, match=message):
        read(text, "a.json")


@pytest.mark.parametrize("written", [[None, "wet"], ["dry", None], [None, 2.5], [None, None]])
@pytest.mark.parametrize("in_info", [False, True])
def test_null_reads_as_none_in_steps_and_batches(read, written, in_info):
    cells = [{"info": {"road": each}} if in_info else {"road": each} for each in written]
    steps = [step | cell for step, cell in zip(STEPS, cells, strict=True)]
    batch = {key: [step[key] for step in steps] for key in steps[0]}
    for text in ("\n".join(map(json.dumps, steps)), json.dumps(batch)):
        assert repr(read(text, "a.jsonl").buffer.info.road.tolist()) == repr(written)


def test_numbers_in_quotes_are_numbers_unless_the_space_is_text(read):
    quoted = [step | {key: str(step[key]) for key in ("action", "reward")} for step in STEPS]
    assert_is_clean(read(json.dumps(quoted), "a.json"))
    text = json.dumps([step | {"obs": "12"} for step in STEPS])
    dataset = read(text, "a.json", observation_space=spaces.Text(2))
    assert dataset.buffer.obs.tolist() == ["12", "12"]


def test_steps_that_are_written_as_floats_still_show_a_lost_row(read):
    with pytest.raises(DatasetError, match="step 2 follows step 0"):
        read(json.dumps([step | {"step": 2.0 * n} for n, step in enumerate(STEPS)]), "a.json")


def test_labels_in_a_csv_column_stay_text(read):
    text = CITIES.replace("Bern", "007").replace("Zürich", "12345678901234567890123")
    assert read(text).buffer.info.city.tolist() == ["007", "12345678901234567890123"]
