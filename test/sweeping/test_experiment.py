import sys
from pathlib import Path

import pytest

import rlkit
from rlkit.sweeping.experiment import Experiment

TOML = """# Zoë's
algorithm = "ppo"
env = "CartPole-v1"
seeds = [3, 10]
steps = 1e4
eval_every = "none"
hidden = [8, 8]
env_kwargs = { tilt = 1e-3 }

[grid]
lr = [1e-3, "linear:3e-4,0"]
"""
YAML = """# Zoë's
algorithm: ppo
env: CartPole-v1
seeds: [3, 010]
steps: 1e4
eval_every: null
hidden: [8, 8]
env_kwargs: {tilt: 1e-3}

grid:
  lr:
    - 1e-3
    - linear:3e-4,0
"""
START = 'algorithm = "ppo"\nenv = "CartPole-v1"\n'


def trials_of(tmp_path, text, name="a.toml", **overrides):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Experiment(tmp_path / name, overrides, ()).trials()


@pytest.mark.parametrize(
    ("name", "text"), [("a.toml", TOML), ("a.YML", YAML)], ids=["toml", "yaml"]
)
@pytest.mark.parametrize(
    ("encoding", "end"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, text, encoding, end):
    named = {} if encoding.startswith("utf-8") else {"encoding": encoding}
    trials = trials_of(tmp_path, text.replace("\n", end).encode(encoding), name, **named)
    shared = {"steps": 10_000, "eval_every": None, "hidden": (8, 8), "env_kwargs": {"tilt": 0.001}}
    assert [(trial.seed, trial.keywords) for trial in trials] == [
        (seed, {**shared, "lr": lr}) for lr in (0.001, "linear:0.0003,0.0,100%") for seed in (3, 10)
    ]
    assert trials[0].folder.as_posix() == "CartPole-v1/ppo,lr=0.001/seed-3"


def test_a_file_of_version_1_means_what_it_did():
    trials = Experiment(Path(__file__).with_name("version_1") / "experiment.toml", {}, ()).trials()
    shared, fast = {"steps": 16, "eval_every": None}, {"min_return": 5, "max_seconds": 60}
    assert [(each.folder.as_posix(), each.keywords, each.criteria) for each in trials] == [
        ("CartPole-v1/clipped,lr=0.001/seed-3", {**shared, "lr": 0.001}, fast),
        ("CartPole-v1/clipped,lr=0.01/seed-3", {**shared, "lr": 0.01}, fast),
        ("CartPole-v1/plain/seed-3", shared, {**fast, "max_steps": 99}),
    ]


def test_named_experiments_and_overrides_are_laid_over_the_shared_keys(tmp_path):
    text = START + "gamma = 0.5\n[grid]\nepochs = [1, 2]\n[experiments.plain]\n"
    text += (
        '[experiments."../up"]\nepochs = 3\ngrid = { gamma = [0.7] }\ncriteria = { min_return = 5 }'
    )
    trials = trials_of(tmp_path, text, lr=0.25)
    assert [(trial.method, trial.keywords, trial.criteria) for trial in trials] == [
        ("plain epochs=1", {"gamma": 0.5, "lr": 0.25, "epochs": 1}, {}),
        ("plain epochs=2", {"gamma": 0.5, "lr": 0.25, "epochs": 2}, {}),
        ("../up gamma=0.7", {"gamma": 0.7, "lr": 0.25, "epochs": 3}, {"min_return": 5}),
    ]
    assert trials[2].home.parts == ("CartPole-v1", "_._up,gamma=0.7")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (START + "gama = 0.9", "a.toml: .*Did you mean 'gamma'"),
        (START + "[grd]\nlr = [1]", "Did you mean 'grid'"),
        (START + "[grid]\nepoch = [1]", "Did you mean 'epochs'"),
        (START + "[criteria]\nmin_retrun = 1", "Did you mean 'min_return'"),
        (START + "[experiments.b]\ngamma = 3", "experiment b: gamma must be"),
        (START.replace("Pole", "Pol"), "Did you mean 'CartPole-v1'"),
        (START.replace("ppo", "pop"), "Did you mean 'ppo'"),
        (START.replace("rithm", "ritm"), "'algoritm'"),
        (START.replace("env", "evn"), "Did you mean 'env'"),
        (START + "[pass]\nmin_return = 1", "Did you mean 'criteria'"),
        (START + "version = 2", "a.toml: .*version 1 only"),
        (START + "[experiments.b]\nversion = 1", "at the top"),
        (START + "seed = 1", "has `seeds`"),
        (START + "seeds = [1, 1]", "share the folder"),
        (START + "seeds = 1e9", "10,000"),
        (START + "steps = -1", "at least 0"),
        (START + "[grid]\nlr = 0.1", "must be a list"),
        (START + "lr = 0.1\n[grid]\nlr = [0.1]", "both"),
        (START + 'lr = "0,001"', "must be a number"),
        (START + "lr = 2024-01-01", "lr is a date"),
        (START + "lr =", "line 3|end of document"),
        (START + "memory = “gru”", "Line 3 has curly quotes"),
        (START.encode() + "# é".encode("cp1252"), "[Ll]ine 3.* UTF-8"),
        (START + "a = " + "[" * 5000 + "]" * 5000, "16 levels"),
        (START + "#" * 2**20, "larger than"),
        (START + 'worker_variables = { LD_PRELOAD = "a" }', "never taken from a file"),
        (START + '[grid]\neval_env = ["this:s"]', "--import this"),
        (START.replace("CartPole-v1", "this:s"), "--import this"),
        ("", "nothing"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_a_mistake_is_named_before_anything_runs(tmp_path, text, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trials_of(tmp_path, text)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nlr: 2", "line 2 repeats 'lr'"),
        ("env: !!python/object/apply:os.getcwd []", "cannot be read"),
        ("a: &a [*a]", "16 levels"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9)),
            "values",
        ),
        ("- 1", "keys with values"),
    ],
    ids=range(5),
)
def test_yaml_builds_plain_data_of_a_bounded_size(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        trials_of(tmp_path, text, "a.yaml")


def test_a_preset_file_replaces_the_algorithms_own(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text(
        "algorithm: ppo\ndefault: {lr: 1e-2, num_envs: 2}\nenv: {CartPole-v1: {epochs: 3}}"
    )
    trainer = rlkit.train("ppo", "CartPole-v1", 0, preset=file, num_envs=1)
    policy = trainer.policy
    assert (policy.lr, policy.epochs, policy.gamma, trainer.collector.env_num) == (0.01, 3, 0.99, 1)
    with pytest.raises(ValueError, match="is for ppo, not DQN"):
        rlkit.train("dqn", "CartPole-v1", 0, preset=file)
    for text, message in [
        ("lr: 1", r"under \[default\]"),
        ("default: {gama: 1}", "Did you mean 'gamma'"),
        ("default: {eval_env: 'this:s'}", "never imports"),
        ("version: 2", "version 1 only"),
    ]:
        file.write_text(text)
        with pytest.raises(ValueError, match=message):
            rlkit.train("ppo", "CartPole-v1", 0, preset=file)
    assert rlkit.load(trainer.save()).policy.lr == 0.01
