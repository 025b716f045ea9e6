"""No byte that a run, a sweep or a report writes, and no name of a file, holds a secret."""

import json
import shutil
import warnings
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import rlkit
from rlkit.cli import main

KEY, PASSWORD = "k3yOfOurs77", "p4ssOfOurs"
URL = f"postgres://me:{PASSWORD}@db.example/prices"
SECRET = {"api_key": KEY, "db": {"url": URL, "pool": 2}}
SMALL = {"num_envs": 1, "rollout_steps": 8, "epochs": 1, "capture": False, "eval_episodes": 1}
TINY = {"algorithm": "ppo", "env": "Market-v0", "steps": 16, **SMALL}


class Market(gymnasium.Env):
    """Pays `size` a step, and is careless with its key."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, api_key, db=None, size=1, fails=False):
        self.api_key, self.db, self.size = api_key, db, size
        if fails:
            print("connecting with", api_key)
            warnings.warn(f"{api_key} is about to expire", stacklevel=1)
            raise ValueError(f"{api_key} was refused by {db['url']}")

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.size, True, False, {}


@pytest.fixture(autouse=True, scope="module")
def market():
    gymnasium.register("Market-v0", Market)
    rlkit.train(**TINY, env_kwargs=SECRET, progress=False).evaluate()  # trials fork with kernels
    yield
    del gymnasium.registry["Market-v0"]


def leaks(*things):
    """Where a secret is found, in folders or in anything that prints."""
    texts = {str(each): str(each).encode() for each in things}
    for folder in (each for each in things if isinstance(each, Path)):
        for path in folder.rglob("*"):
            texts[str(path)] = bytes(path) + (path.read_bytes() if path.is_file() else b"")
    return [name for name, text in texts.items() if b"OfOurs" in text]


def report_in_full(runs, out):
    report = rlkit.report(runs)
    for part in ("scores", "runs", "curves", "settings"):
        report.save(out / f"{part}.csv", part)
    report.save(out / "page.html")
    return report


def test_a_run_and_its_loggers_get_no_secret(tmp_path):
    configs = []

    class Listener(rlkit.Logger):
        def start(self, config, run_dir):
            configs.append(config)

        def write(self, result):
            pass

    class Timer(rlkit.Callback):
        def on_sample_end(self, trainer, stats):
            trainer.add_metric(f"latency of {URL}", 1)

    keywords = {"env_kwargs": {**SECRET, "size": 3}, "eval_env_kwargs": {"api_key": KEY * 2}}
    watchers = {"loggers": [Listener()], "callbacks": [Timer()], "eval_every": 8}
    rlkit.train(**TINY, **keywords, **watchers, run_dir=tmp_path, progress=False).close()
    assert configs[0]["env_kwargs"] == {
        "api_key": "<hidden>",
        "db": {"url": "postgres://me:<hidden>@db.example/prices", "pool": 2},
        "size": 3,
    }
    assert leaks(tmp_path, configs, report_in_full(tmp_path, tmp_path)) == []


def test_loading_asks_for_the_secrets_alone_and_keeps_the_other_keywords():
    saved = rlkit.train(**TINY, env_kwargs={**SECRET, "size": 3}, progress=False).save()
    with pytest.raises(rlkit.CheckpointError) as refusal:
        rlkit.load(saved)
    assert """--env-kwargs '{"api_key": "...", "db": {"url": "..."}}'""" in str(refusal.value)
    with pytest.raises(rlkit.CheckpointError, match=r'env_kwargs=\{"db": \{"url": "\.\.\."\}\}'):
        rlkit.load(saved, env_kwargs={"api_key": KEY})
    refill = {"api_key": "a-new-key", "db": {"url": URL}}
    trainer = rlkit.load(saved, env_kwargs=refill)
    envs = trainer.collector.env
    assert [envs.get_env_attr(name)[0] for name in SECRET] == ["a-new-key", SECRET["db"]]
    assert trainer.run(24)["return_mean"] == 3
    assert rlkit.evaluate(trainer.save(), env_kwargs=refill).returns.tolist() == [3]
    assert rlkit.load_policy(saved).act(np.zeros(1))[0] in (0, 1)


@pytest.mark.parametrize("keywords", [{"api_key": KEY, "size": 3}, {"size": 3, "api_key": KEY}])
def test_one_secret_beside_one_keyword_comes_back_alone(keywords):
    saved = rlkit.train(**{**TINY, "steps": 0}, env_kwargs=keywords).save()
    assert rlkit.evaluate(saved, env_kwargs={"api_key": KEY}).returns.tolist() == [3]


def test_a_sweep_keeps_secrets_out_of_names_logs_errors_and_reports(tmp_path, capfd):
    choices = [SECRET, {**SECRET, "api_key": KEY + "2"}, {**SECRET, "fails": True}]
    with pytest.warns(UserWarning, match="<hidden> is about to expire"):
        outcomes = rlkit.sweep(TINY, tmp_path, grid={"env_kwargs": choices})
    assert [each.passed for each in outcomes] == [True, True, False]
    assert outcomes[0].method.endswith("pool:2 #1")
    assert "connecting with <hidden>" in (outcomes[2].run_dir / "log.txt").read_text()
    report = report_in_full(tmp_path, tmp_path)
    assert len(report.table()) == 2
    assert leaks(tmp_path, outcomes, report, capfd.readouterr()) == []


@pytest.mark.parametrize("bound", [False, True])
def test_a_sweep_resumes_with_a_new_key(tmp_path, bound):
    def sweep(key):
        keywords = {"api_key": key, "db": {"auth": ("me", PASSWORD)}, "size": 3}
        env = {"env": partial(Market, **keywords)} if bound else {"env_kwargs": keywords}
        return rlkit.sweep(TINY, tmp_path, progress=False, **env)[0]

    first = sweep(f"{KEY} and more")
    assert sweep(KEY * 2) == first
    record = json.loads((file := first.run_dir / "trial.json").read_text())
    del record["result"]
    file.write_text(json.dumps(record))
    resumed = sweep(KEY * 2)
    assert (resumed.evaluation_return, resumed.seconds) == (3, first.seconds)
    assert leaks(tmp_path) == []


def test_tuning_writes_no_secret_and_its_preset_takes_one_back(tmp_path, capfd):
    pytest.importorskip("optuna")
    search = {"env_kwargs": [{"api_key": KEY, "size": 5}]}
    for _ in range(2):  # the second goes on from the records of the first
        rlkit.tune(
            TINY, tmp_path / "a.toml", tmp_path, candidates=1, search=search, env_kwargs=SECRET
        )
    assert leaks(tmp_path, capfd.readouterr()) == []
    assert "'api_key' of env_kwargs is a secret" in (tmp_path / "a.toml").read_text()
    tuned = rlkit.train("ppo", "Market-v0", preset=tmp_path / "a.toml", env_kwargs=SECRET)
    assert tuned.result["return_mean"] == 5


def as_first_release(outcome):
    """Put back what version 1 wrote, in its files and in the name of its folder."""
    for name in ("trial.json", "config.json"):
        file = outcome.run_dir / name
        text = file.read_text().replace("me:<hidden>", f"me:{PASSWORD}").replace("<hidden>", KEY)
        file.write_text(text)
    home = outcome.run_dir.parent
    shutil.move(home, home.with_name(f"ppo,env_kwargs=api_key_{KEY},db_url_me_{PASSWORD}"))


def test_an_older_sweep_that_holds_secrets_is_reported_without_them_and_goes_on(tmp_path):
    runs, grid = tmp_path / "runs", {"env_kwargs": [SECRET, {**SECRET, "fails": True}]}
    with pytest.warns(UserWarning, match="expire"):
        good, failed = rlkit.sweep(TINY, runs, grid=grid, progress=False)
    as_first_release(good)
    record = json.loads((file := failed.run_dir / "trial.json").read_text())
    record["settings"]["env_kwargs"]["api_key"], record["error"] = KEY, f"{KEY} was refused"
    file.write_text(json.dumps(record))
    assert leaks(runs)
    report = report_in_full(runs, tmp_path / "out")
    assert leaks(tmp_path / "out", report) == [] and "<hidden> was refused" in report.notes[0]
    assert rlkit.sweep(TINY, runs, grid={"env_kwargs": [SECRET]}, progress=False) == [good]


def test_an_error_on_the_command_line_repeats_no_secret(capsys):
    keywords = json.dumps({"api_key": KEY, "url": URL})
    assert main(["train", "ppo", "CartPole-v1", "--env-kwargs", keywords]) == 1
    said = capsys.readouterr().err
    assert "api_key" in said and leaks(said) == []
