"""What `rlkit.export` takes, refuses and leaves alone."""

import importlib.util
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import nn

import rlkit
from rlkit import checkpoint
from rlkit.cli import main
from rlkit.data import Batch
from rlkit.policy import DQN, PPO, SAC, BasePolicy

VECTOR = Box(-9, 9, (2,))
SHORT = {"steps": 8, "num_envs": 1, "rollout_steps": 8, "epochs": 1, "capture": False, "seed": 0}


def small(cls=PPO, observations=VECTOR, actions=None, **settings):
    actions = Discrete(3) if actions is None else actions
    return cls(actions, observations, seed=0, capture=False, **settings)


def run(path, inputs):
    module = torch.export.load(path).module()
    outputs = module({name: torch.as_tensor(value) for name, value in inputs.items()})
    return {name: value.numpy() for name, value in outputs.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.pt2"


@pytest.fixture
def old_file(path):
    path.write_bytes(b"old")
    yield path
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"old"


def test_raw_observation_in_and_the_scaled_env_action_out(path):
    policy = small(PPO, Box(0, 200, (1,)), Box(10, 30, (1,)), hidden=(), normalize_obs=True)
    ((_, normalizer),) = policy.normalizers
    normalizer.mean.fill_(100), normalizer.var.fill_(16)
    nn.init.constant_(policy.actor.head.leaves[0].output.weight, 0.5)
    rlkit.export(policy, path)
    action = run(path, {"obs": [[100.0], [104.0], [98.0], [200.0]]})["action"]
    np.testing.assert_allclose(action, [[20], [25], [17.5], [30]], atol=1e-5)


def test_export_changes_nothing_and_holds_only_the_actor(path):
    policy = small(SAC, network=lambda n: nn.Sequential(nn.Linear(n, 4), nn.Dropout(0.5)))
    before, noise = checkpoint.save(policy), torch.get_rng_state()
    policy.capture = True
    rlkit.export(policy, path)
    assert checkpoint.save(policy) == before and torch.equal(torch.get_rng_state(), noise)
    assert policy.capture and policy.capture_report() == {}
    assert all(module.training for module in policy.actor.modules())
    assert all(weight.requires_grad for weight in policy.actor.parameters())
    program = torch.export.load(path)
    assert {name.split(".")[0] for name in (*program.state_dict, *program.constants)} == {"actor"}


def test_trainer_folder_bytes_and_command_line_give_the_same_file(tmp_path, path, capsys):
    folder = tmp_path / "run"
    trainer = rlkit.train("ppo", "Pendulum-v1", run_dir=folder, normalize_obs=True, **SHORT)
    obs = np.float32([[0.6, 0.8, -3], [1, 0, 7]])
    for export in (
        lambda: rlkit.export(trainer, path),
        lambda: rlkit.export(trainer.save(), path),
        lambda: main(["export", str(folder), str(path)]),
    ):
        export()
        found = run(path, {"obs": obs})["action"]
        np.testing.assert_allclose(found, trainer.policy.act(obs)[0], atol=1e-6)
        path.unlink()
    assert "obs     float32[batch, 3]" in capsys.readouterr().out


def test_saved_policy_takes_its_slots_and_remembers_masks(tmp_path, path):
    policy = small(DQN, encoder=nn.Linear(2, 5))
    policy.actor.trained_with_masks = True
    policy.save(tmp_path / "policy.ckpt")
    about = rlkit.export(tmp_path / "policy.ckpt", path, encoder=nn.Linear(2, 5))
    extra = {"rlkit.json": ""}
    torch.export.load(path, extra_files=extra)
    assert json.loads(extra["rlkit.json"]) == about
    assert {n: (p["dtype"], p["shape"]) for n, p in about["inputs"].items()} == {
        "obs": ("float32", ["batch", 2]),
        "mask": ("bool", ["batch", 3]),
    }
    assert list(rlkit.export(policy, path, mask=False)["inputs"]) == ["obs"]


def test_mask_in_parts_is_joined_in_the_order_of_the_choices(path):
    space = Dict(x=VECTOR, action_mask=Tuple([MultiBinary(2)] * 11))
    rlkit.export(small(PPO, space, MultiDiscrete([2] * 11)), path)
    legal = [0, 1, 1, 0, 0, 0, 1, 0, 1, 1, 0]
    masks = {f"obs.action_mask.{n}": np.eye(2, dtype=np.int8)[[k]] for n, k in enumerate(legal)}
    assert run(path, {"obs.x": [[0.0, 1.0]], **masks})["action"].tolist() == [legal]


@pytest.mark.parametrize(
    ("keys", "actions"),
    [
        (["2", "10"], MultiDiscrete([2, 2])),
        ([str(n) for n in range(11)], Dict({str(n): Discrete(2) for n in range(11)})),
    ],
)
def test_mask_with_numbers_for_keys_is_joined_as_the_policy_joins_it(path, keys, actions):
    space = Dict(x=VECTOR, action_mask=Dict({key: MultiBinary(2) for key in keys}))
    rlkit.export(small(PPO, space, actions), path)
    masks = {f"obs.action_mask.{key}": np.int8([[key != "10", key == "10"]]) for key in keys}
    chosen = run(path, {"obs.x": [[0.0, 1.0]], **masks})
    options = chosen["action"][0] if "action" in chosen else [chosen[f"action.{k}"] for k in keys]
    assert np.ravel(options).tolist() == [key == "10" for key in keys]


def test_previous_action_alone_makes_a_state_that_marks_the_start(path):
    policy = small(PPO, VECTOR, Box(2, 6, (1,)), previous_action=True)
    rlkit.export(policy, path)
    inputs = {"obs": torch.ones(2, 2), "prev_act": [[5.0], [5.0]], "state.started": [False, True]}
    outputs = run(path, inputs)
    expected = [policy.act(np.ones(2))[0], policy.act(np.ones(2), prev_act=[5.0])[0]]
    np.testing.assert_allclose(outputs["action"], expected, atol=1e-6)
    assert outputs["next_state.started"].all() and abs(expected[0] - expected[1]) > 1e-5


def test_sampling_file_explores_among_legal_actions_only(path):
    rlkit.export(small(DQN, epsilon=1.0), path, deterministic=False, mask=True)
    inputs = {"obs": torch.zeros(200, 2), "mask": [[True, False, True]] * 200}
    assert set(run(path, inputs)["action"]) == {0, 2}


def test_overridden_choose_is_exported(path):
    class Shifted(PPO):
        def choose(self, view, explore, details=False):
            outputs = super().choose(view, explore, details)
            return {**outputs, "env_act": outputs["env_act"] * 0 + 2}

    policy = small(Shifted)
    policy.lock = threading.Lock()  # cannot be copied
    rlkit.export(policy, path)
    assert run(path, {"obs": torch.zeros(3, 2)})["action"].tolist() == [2, 2, 2]


class Aliasing(nn.Module):
    """Reaches its layers by other ways than their names, and keeps notes."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Sequential(nn.Linear(2, 2), nn.Dropout()) for _ in range(2))
        self.stages, self.notes = [self.first, self.second.forward], {"rows": []}

    def forward(self, x):
        self.notes["rows"].append(2)
        return self.stages[1](self.stages[0](x))


def test_lists_and_methods_of_a_module_lead_to_the_copy_and_not_to_the_source(path):
    policy = small(PPO, VECTOR, Box(-9, 9, (1,)), encoder=Aliasing())
    (encoder,) = (module for module in policy.actor.modules() if isinstance(module, Aliasing))
    encoder.notes["rows"].clear()
    rlkit.export(policy, path)
    assert encoder.notes == {"rows": []}
    obs = np.float32([[1, -2], [3, 4]])
    np.testing.assert_allclose(run(path, {"obs": obs})["action"], policy.act(obs)[0], atol=1e-6)


class Own(BasePolicy):
    def forward(self, batch, state=None):
        return Batch(act=np.zeros(len(batch.obs), int))


class OwnForward(PPO):
    def forward(self, batch, state=None):
        return super().forward(batch, state)


class OwnMapping(PPO):
    def map_action(self, act):
        return 2 - act


class OwnAct(PPO):
    def act(self, *args, **kwargs):
        action, state = super().act(*args, **kwargs)
        return (action + 1) % 3, state


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class FixedBatch(nn.Module):
    def forward(self, x):
        return x.reshape(len(x), -1)


def diverged():
    policy = small()
    nn.init.constant_(next(policy.actor.parameters()), np.nan)
    return policy


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (lambda: BasePolicy(Discrete(2)), {}, TypeError, "BasePolicy has no Actor"),
        (lambda: Own(Discrete(2)), {}, TypeError, "without an observation_space"),
        (lambda: small(Own), {}, ValueError, r"in place of `len\(x\)`"),
        (lambda: small(Own), {"deterministic": False}, TypeError, "noise from NumPy"),
        (lambda: small(OwnForward), {}, ValueError, "to NumPy, as the built-in forward does"),
        (lambda: small(OwnMapping), {}, TypeError, "its own map_action"),
        (lambda: small(OwnAct), {}, ValueError, "would not act as the policy does: action is"),
        (lambda: small(encoder=Branching()), {}, ValueError, "no `if` on a tensor"),
        (lambda: small(encoder=FixedBatch()), {}, ValueError, r"in place of `len\(x\)`"),
        (diverged, {}, rlkit.NonFiniteError, "actor.body.* holds NaN"),
        (lambda: small(PPO, Dict({"a.b": VECTOR, "a": Dict(b=VECTOR)})), {}, ValueError, "obs.a.b"),
        (lambda: small(actions=VECTOR), {"mask": True}, ValueError, "no choice to mask"),
        (small, {"mask": [1, 0, 1]}, TypeError, "mask must be True, False or None"),
        (small, {"deterministic": "no"}, TypeError, "deterministic must be"),
        (small, {"opset": 17}, TypeError, "no option 'opset'"),
        (lambda: nn.Linear(1, 1), {}, TypeError, "not a Linear"),
    ],
)
def test_refusal_is_clear_quiet_and_keeps_the_file(old_file, capfd, make, options, error, message):
    with pytest.raises(error, match=message):
        rlkit.export(make(), old_file, **options)
    assert capfd.readouterr() == ("", "")


def test_full_disk_keeps_the_file(old_file, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    policy = small()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"policy\.pt2: No space left"):
        rlkit.export(policy, old_file)


def test_unknown_suffix_names_the_known_ones(tmp_path, capsys):
    with pytest.raises(ValueError, match=r"policy\.pt'.*\.onnx.*\.pt2"):
        rlkit.export(small(), tmp_path / "policy.pt")
    assert main(["export", "no-such-run", "policy"]) == 1
    assert ".onnx" in capsys.readouterr().err


@pytest.mark.parametrize("package", ["onnx", "onnxscript", "onnxruntime"])
def test_missing_extra_names_the_install_command(tmp_path, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"extra `onnx`.*pip install.*{package}"):
        rlkit.export(small(), tmp_path / "policy.onnx")


FIRST_USE = """
import sys, rlkit
from gymnasium.spaces import Discrete

policy = rlkit.policy.DQN(Discrete(2), Discrete(3), hidden=())
for name in sys.argv[1:]:
    rlkit.export(policy, name)
import rlkit.exporting, rlkit.experiment.exports
from rlkit import export

assert export is rlkit.export is rlkit.experiment.export and callable(export)
"""


def test_first_and_later_calls_work_and_print_nothing(tmp_path):
    names = ["a.pt2", "b.onnx" if importlib.util.find_spec("onnxruntime") else "b.pt2"]
    done = subprocess.run(
        [sys.executable, "-c", FIRST_USE, *(tmp_path / name for name in names)],
        env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert sorted(os.listdir(tmp_path)) == names


@pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="needs the onnx extra")
def test_telemetry_is_off_before_anything_is_loaded(tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    with pytest.raises(TypeError):
        rlkit.export(None, tmp_path / "policy.onnx")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_a_file_describes_itself_as_version_1_did(tmp_path, monkeypatch):
    """Programs that run exported files depend on these keys, names, shapes and types."""
    monkeypatch.setenv("HOME", str(tmp_path))
    observations = Dict(position=VECTOR, room=Discrete(2))
    reads = {"memory": "gru", "memory_size": 4, "previous_action": True, "previous_reward": True}
    about = rlkit.export(small(PPO, observations, hidden=(4,), **reads), "~/a.pt2", mask=True)
    pinned = json.loads(Path(__file__).with_name("version_1.json").read_text("utf-8"))
    for description in (about, pinned):
        description["rlkit"] = "any"
        for port in (*description["inputs"].values(), *description["outputs"].values()):
            del port["meaning"]
    assert json.dumps(about) == json.dumps(pinned)  # in order too
    assert (tmp_path / "a.pt2").exists()
