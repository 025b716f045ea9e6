"""Experiment and preset files as people type and save them."""

import pytest

from rlkit.cli import main
from rlkit.experiment import files
from rlkit.experiment.preset import preset, to_toml
from rlkit.policy import C51, PPO
from rlkit.sweeping import running
from rlkit.sweeping.experiment import Experiment

START = 'algorithm = "ppo"\nenv = "CartPole-v1"\n'


@pytest.fixture
def trials(tmp_path):
    def trials(text, name="a.toml", **overrides):
        (tmp_path / name).write_text(text, overrides.get("encoding", "utf-8"))
        return Experiment(tmp_path / name, overrides, ()).trials()

    return trials


@pytest.mark.parametrize("name", ["PPO", "Rainbow", "Apex-DQN"])
def test_an_algorithm_is_named_in_any_case(trials, name):
    assert trials(START.replace("ppo", name)) == trials(START.replace("ppo", name.lower()))


def test_a_variant_in_another_case_keeps_its_own_preset():
    found = preset(C51, "CartPole-v1", {}, "Rainbow")
    assert found == preset(C51, "CartPole-v1", {}, "rainbow") != preset(C51, "CartPole-v1", {})


def test_numbers_may_stand_in_quotes(trials):
    text = START + 'version = "1"\nseeds = ["3"]\nsteps = "50"\n[criteria]\nmin_return = "9.5"\n'
    assert trials(text) == trials(START + text.removeprefix(START).replace('"', ""))


def test_the_encoding_of_a_file_changes_no_trial(trials):
    assert trials("# Zoë\n" + START, encoding="utf-16") == trials(START)


@pytest.mark.parametrize("flag", [["--encoding", "utf-16"], ["--encoding=utf-16"]])
def test_the_command_line_names_a_files_encoding(tmp_path, monkeypatch, capsys, flag):
    (tmp_path / "a.toml").write_text(START, "utf-16")
    assert main(["sweep", str(tmp_path / "a.toml"), "--smoke"]) == 1
    assert "--encoding" in capsys.readouterr().err
    planned = []
    monkeypatch.setattr(
        running.Runner, "run", lambda _, trials, retries: planned.extend(trials) or []
    )
    assert main(["sweep", *flag, str(tmp_path / "a.toml"), "--smoke", "--lr", "0.5"]) == 0
    assert [trial.keywords for trial in planned] == [{"lr": 0.5}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "algorithm: ppo\nenv_kwargs: {api_key: hunter22: 1\n"),
        ("a.yaml", "env_kwargs: {api_key: hunter22, api_key: b}\n"),
        ("a.yaml", "- api_key: hunter22\n"),
        ("a.toml", START + 'env_kwargs = \'{"api_key": "hunter22"\'\n'),
        ("a.toml", START + "[grid]\nenv_kwargs = { api_key = 'hunter22' }\n"),
    ],
    ids=range(5),
)
def test_an_error_in_a_file_shows_no_secret(trials, name, text):
    with pytest.raises(ValueError, match=name) as caught:
        trials(text, name)
    assert "hunter22" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("no", False), ("On", True), ("'no'", "no"), ("!!str no", "no"), ("n", "n")],
        *[("1e-3", 0.001), (".5e3", 500.0), ("010", 10), ("1_000", 1000)],
        *[("1:30", "1:30"), ("2024-01-02", "2024-01-02")],
    ],
)
def test_yaml_words_mean_what_they_did_in_version_1(tmp_path, text, value):
    (tmp_path / "a.yaml").write_text(f"key: {text}")
    assert repr(files.read(tmp_path / "a.yaml")["key"]) == repr(value)


def test_yaml_merge_keys_are_refused(trials):
    with pytest.raises(ValueError, match="line 2: put shared keys at the top"):
        trials("a: &a {lr: 1}\nb: {<<: *a}", "a.yaml")


def test_a_written_preset_reads_back(tmp_path):
    values = {"lr": 1e-5, "hidden": (8, 8), "eval_every": None, "score": '"é\x7f'}
    values |= {"env_kwargs": {"a b": [1, None], "word": "none"}, "eval_env_kwargs": {"g": 1.5}}
    (tmp_path / "a.toml").write_text(to_toml("ppo", {**values, "eval_wrappers": None}), "utf-8")
    assert preset(PPO, "CartPole-v1", {"preset": tmp_path / "a.toml"}) == values
