"""Checkpoints outlive the shape of the classes that wrote them."""

import dataclasses
import functools

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import rlkit
from rlkit import checkpoint
from rlkit.errors import CheckpointError
from rlkit.policy import PPO, hyperparameter


def restore(saved, obj):
    with checkpoint.read(saved) as file:
        file.restore(obj)
    return obj


def saved_meter(**attributes):
    class Meter:
        def __init__(self):
            vars(self).update(attributes)

    return checkpoint.save(Meter())


def passing_on(function):
    return functools.wraps(function)(lambda *args: function(*args))


def test_an_attribute_that_the_constructor_gained_keeps_its_first_value():
    class Meter:
        @passing_on
        def __init__(self):
            self.total, self.unit = 0, "kW"
            self.clear()

        def clear(self):
            self.peaks = []

        def read(self):
            self.last = self.total

    meter = Meter()
    meter.read()
    assert vars(restore(saved_meter(total=5), meter)) == {"total": 5, "unit": "kW", "peaks": []}


def test_an_attribute_that_training_has_created_since_the_save_is_removed():
    class Averaging(PPO):
        baseline = 0.0

        def update(self, buffer):  # named like the method of a dict that a constructor calls
            self.baseline += 1

    env = gymnasium.make("CartPole-v1")
    policy = Averaging(env.action_space, env.observation_space)
    saved = checkpoint.save(policy)
    policy.update(None)
    checkpoint.read(saved).restore(policy)
    assert policy.baseline == 0


def test_a_field_that_a_dataclass_gained_keeps_its_default():
    @dataclasses.dataclass(slots=True)
    class Meter:
        total: int = 0
        unit: str = "kW"

    assert restore(saved_meter(total=5), Meter()) == Meter(5, "kW")


def test_a_renamed_attribute_is_refused_without_a_migration():
    class Meter:
        def __init__(self):
            self.energy = 0

    meter = Meter()
    with pytest.raises(CheckpointError, match=r"energy is missing.*'total'.*Meter\._version"):
        restore(saved_meter(total=5), meter)
    assert vars(meter) == {"energy": 0}


def test_a_field_that_a_migration_forgets_is_an_error():
    class Meter:
        _version = 2

        def __init__(self):
            self.total, self.unit = 0, "kW"

        def _migrate(self, state, version):
            pass

    with pytest.raises(CheckpointError, match="unit is missing"):
        restore(saved_meter(total=5), Meter())


def test_an_object_made_from_the_file_needs_all_that_its_constructor_always_sets():
    @checkpoint.register
    class Gauge:
        def __init__(self, label=None):
            self.total, self.unit = 0, "kW"
            if label:
                self.label = label

    gauge = Gauge()
    assert vars(checkpoint.read(checkpoint.save(gauge)).build()) == {"total": 0, "unit": "kW"}
    del gauge.unit
    with pytest.raises(CheckpointError, match="unit is missing"):
        checkpoint.read(checkpoint.save(gauge)).build()


def test_a_field_missing_from_one_of_our_own_classes_is_an_error():
    policy = rlkit.train("ppo", "CartPole-v1", steps=0, preset="default").policy
    fresh = PPO(policy.action_space, policy.observation_space)
    del policy.gradient_steps
    with pytest.raises(CheckpointError, match="incomplete: gradient_steps is missing"):
        restore(checkpoint.save(policy), fresh)


def test_each_base_migrates_its_own_state_once_and_newer_files_are_refused():
    class Base:
        _version = 3

        def _migrate(self, state, version):
            state["log"].append(("base", version))

    class Reader(Base):
        _stored_as = "Meter"
        _version = 2

        def _migrate(self, state, version):
            state["log"].append(("reader", version))

    first = restore(saved_meter(log=[]), Reader())
    assert first.log == [("base", 1), ("reader", 1)]
    saved = checkpoint.save(first)
    assert restore(saved, Reader()).log == first.log
    Base._version = 4
    assert restore(saved, Reader()).log == [*first.log, ("base", 3)]
    Base._version = 2
    with pytest.raises(CheckpointError, match=r"version 3 of Base.*has version 2"):
        restore(saved, Reader())


def test_a_migration_moves_layers_rescales_weights_and_keeps_new_ones():
    class Old(nn.Module):
        _stored_as = "Net"

        def __init__(self):
            super().__init__()
            self.net = nn.Linear(2, 1)
            self.scale = nn.Parameter(torch.tensor(np.e**2, dtype=torch.float32))
            self.optimizer = torch.optim.Adam([self.scale, *self.net.parameters()])

    class Net(nn.Module):
        _version = 2

        def __init__(self):
            super().__init__()
            self.body, self.extra = nn.Linear(2, 1), nn.Linear(1, 1)
            self.log_scale = nn.Parameter(torch.zeros(()))
            self.optimizer = torch.optim.Adam([self.log_scale, *self.body.parameters()])

        def _migrate(self, state, version):
            state["body"], state["extra"] = state.pop("net"), self.extra
            state["log_scale"] = state.pop("scale").load().log()

    old, new = Old(), Net()
    extra = new.extra.weight.clone()
    restore(checkpoint.save(old), new)
    assert torch.equal(new.body.weight, old.net.weight) and torch.equal(new.extra.weight, extra)
    assert new.log_scale.item() == pytest.approx(2)
    assert new.optimizer.param_groups[0]["params"][0] is new.log_scale


def test_a_tree_of_a_class_that_saves_itself_is_migrated():
    class Box:
        def _save_state(self):
            return {"grams": 2000}

        def _load_state(self, tree):
            self.tree = tree

    def migrate(self, state, version):
        state["kilos"] = state.pop("grams") / 1000

    saved = checkpoint.save(Box())
    Box._version, Box._migrate = 2, migrate
    assert restore(saved, Box()).tree == {"kilos": 2}


def test_a_renamed_class_is_told_how_to_open_its_files():
    class Reader:
        pass

    with pytest.raises(CheckpointError, match="_stored_as = 'Meter'"):
        restore(saved_meter(total=5), Reader())


def test_a_policy_with_its_own_constructor_keeps_its_settings_and_gains_an_attribute():
    class Mine(PPO):
        hidden, activation = (4,), "relu"

        def __init__(self, **keywords):
            super().__init__(target_kl=0.1, **keywords)

    trainer = rlkit.train(Mine, "CartPole-v1", steps=0, preset="default")
    saved, obs = trainer.save(), np.ones(4, np.float32)

    class Later(PPO):
        _stored_as = "Mine"
        hidden, activation = (8, 8), "tanh"
        gain = hyperparameter(2.0, "A later addition.", fixed=True, formerly=1.0)

        def __init__(self, **keywords):
            super().__init__(target_kl=0.1, **keywords)
            self.built_with = self.gain

    policy = rlkit.load(saved, algorithm=Later).policy
    assert (policy.hidden, policy.activation, policy.gain, policy.built_with) == (
        (4,),
        "relu",
        1,
        1,
    )
    assert policy.act(obs, details=True)[2].value == trainer.policy.act(obs, details=True)[2].value
