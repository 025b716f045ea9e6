"""Experiment and preset files as people type and save them."""

import pytest

from rlkit.cli import main
from rlkit.experiment.preset import preset
from rlkit.policy import C51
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
        ("a.yaml", "- api_key: hunter22\n"),
        ("a.toml", START + 'env_kwargs = \'{"api_key": "hunter22"\'\n'),
        ("a.toml", START + "[grid]\nenv_kwargs = { api_key = 'hunter22' }\n"),
    ],
    ids=range(4),
)
def test_an_error_in_a_file_shows_no_secret(trials, name, text):
    with pytest.raises(ValueError, match=name) as caught:
        trials(text, name)
    assert "hunter22" not in str(caught.value)
