"""Runs that earlier releases wrote open, act as they did and train on. See `runs.py`."""

import dataclasses
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import rlkit
from rlkit.experiment.preset import variants
from rlkit.nn import Actor
from rlkit.policy import PPO, algorithms
from test.stored import runs

ARCHIVES = sorted(Path(__file__).parent.glob("version_*.zip"))


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda archive: archive.stem)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(request.param, folder)
    return folder


def expectation(folder, name):
    expected = json.loads((folder / "expected.json").read_text())
    if name not in expected:
        pytest.skip("newer than this archive")
    return expected[name]


def assert_gives(policy, expected, when):
    observations = runs.as_observations(policy, expected["observations"])
    outputs = runs.outputs(policy, observations)
    np.testing.assert_allclose(
        np.concatenate(outputs), np.concatenate(expected[when]), rtol=1e-3, atol=1e-3
    )


def assert_goes_on(folder, name):
    expected = expectation(folder, name)
    assert_gives(rlkit.load_policy(folder / name, capture=False), expected, "saved")
    with warnings.catch_warnings():
        is_exact = "trained_on" in expected
        warnings.simplefilter("error" if is_exact else "ignore", rlkit.InexactResumeWarning)
        trainer = rlkit.load(folder / name, run_dir=None, capture=False, **runs.slots(name, folder))
    with trainer:
        assert_gives(trainer.policy, expected, "saved")
        for key, member in runs.members(trainer.policy).items():
            settings = json.loads(json.dumps(member.settings(), default=repr))
            assert settings.items() >= expected["settings"][key].items()
        config = json.loads((folder / name / "config.json").read_text())
        for key in ("every", "episodes", "deterministic", "horizon", "seed"):
            assert trainer.config["evaluation"][key] == config["evaluation"][key]
        updates = trainer.policy.gradient_steps
        trainer.run(expected["steps"] + (1 if is_exact else 4) * runs.STEPS)
        assert trainer.policy.gradient_steps > updates
        if is_exact:
            assert_gives(trainer.policy, expected, "trained_on")


def test_every_algorithm_has_a_run():
    built_in = {name for name, cls in algorithms().items() if cls.__module__.startswith("rlkit.")}
    assert {run[0] for run in runs.RUNS.values()} == {*built_in, *variants()}


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_stored_run_acts_the_same_and_trains_on_as_it_would_have(folder, name):
    assert_goes_on(folder, name)


def test_stored_runs_are_reported(folder):
    assert len(rlkit.report(folder).table("runs")) == len(list(folder.glob("*/config.json")))


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "self-play"])
def test_a_stored_run_keeps_its_settings_when_every_default_changes(folder, name, monkeypatch):
    cls = algorithms()[runs.RUNS[name][0]]
    changed = {}
    for key, each in cls.hyperparameters.items():
        if each.kind is bool:
            changed[key] = not each.default
        elif each.choices:
            changed[key] = next(choice for choice in each.choices if choice != each.default)
        elif each.kind in (int, float) and each.default:
            changed[key] = each.default + 1 if each.kind is int else each.default * 0.9
    known = expectation(folder, name)["settings"].popitem()[1]
    for key in changed.keys() & known.keys():
        declared = dataclasses.replace(cls.hyperparameters[key], default=changed[key])
        monkeypatch.setitem(cls.hyperparameters, key, declared)
    assert_goes_on(folder, name)


def test_a_stored_run_opens_after_a_class_is_renamed(folder, monkeypatch):
    try:
        Actor.__qualname__ = "ActingNetwork"
        with pytest.raises(rlkit.errors.CheckpointError, match=r"was saved as a rlkit\.Actor"):
            rlkit.load_policy(folder / "ppo")
        monkeypatch.setattr(Actor, "_stored_as", "Actor", raising=False)
        assert_goes_on(folder, "ppo")
        assert_goes_on(folder, "self-play")
    finally:
        Actor.__qualname__ = "Actor"


def test_a_stored_run_opens_after_its_class_is_renamed_and_gains_an_attribute(folder, monkeypatch):
    class ClippedPolicyGradient(PPO):
        _stored_as = "PPO"
        _version = getattr(PPO, "_version", 1) + 1

        def build(self):
            super().build()
            self.rollouts = 0

        def _migrate(self, state, version):
            state["rollouts"] = state["gradient_steps"] // 4

    monkeypatch.setitem(rlkit.policy.registry._ALGORITHMS, "ppo", ClippedPolicyGradient)
    assert_goes_on(folder, "ppo")
    # Three rollouts of 16 steps, each with two epochs of two minibatches.
    assert rlkit.load_policy(folder / "ppo").rollouts == 3
