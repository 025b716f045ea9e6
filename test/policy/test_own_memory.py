"""A memory of the user's own. `test_memory.py` holds it to step-by-step acting."""

import pytest
import torch
from torch import nn

import rlkit
from rlkit.policy import DQN, PPO
from rlkit.testing import RecallEnv, assert_close
from test.policy.memories import Leaky
from test.policy.support import make, train

SMALL = {"hidden": (8,), "num_envs": 2, "rollout_steps": 6, "batch_size": 6, "epochs": 1}
SMALL |= {"sequence_length": 3, "capture": False, "progress": False, "eval_every": None}


class Broken(Leaky):
    def __init__(self, result):
        super().__init__(3)
        self.result, self.calls = result, 0

    def forward(self, x, state):
        self.calls += 1
        return self.result(self, *super().forward(x, state), state)


@pytest.mark.parametrize(
    ("memory", "complaint"),
    [
        (nn.GRUCell(3, 4), "state_size"),
        (Leaky(4), "on 3 features"),
        (Broken(lambda m, output, after, before: output), "pair of tensors"),
        (Broken(lambda m, output, after, before: (output, after[:, 1:])), r"a state of \[3, 4\]"),
        (Broken(lambda m, output, after, before: (output / before.sum(), after)), "not finite"),
        (Broken(lambda m, output, after, before: (output, before.copy_(after))), "in place"),
        (Broken(lambda m, output, after, before: (output * m.calls, after)), "state of its own"),
        (Broken(lambda m, output, after, before: (output.cumsum(0), after)), "the other rows"),
    ],
)
def test_a_memory_that_breaks_the_protocol_is_refused(memory, complaint):
    with pytest.raises(ValueError, match=f"The memory {type(memory).__name__}.*{complaint}"):
        make(PPO, memory=memory)


def test_settings_of_other_memories_are_refused():
    for memory, name in (
        (Leaky, "memory_size"),
        ("gru", "memory_window"),
        ("transformer", "burn_in"),
    ):
        with pytest.raises(ValueError, match=f"{name} has no effect where memory is"):
            make(DQN, memory=memory, **{name: 8})
    with pytest.raises(TypeError, match=r"must give a torch\.nn\.Module"):
        make(DQN, memory=lambda in_features: in_features)
    with pytest.raises(TypeError, match="called with the number of features alone"):
        make(DQN, memory=nn.GRUCell)


@pytest.mark.parametrize("cls", [PPO, DQN])
def test_the_users_own_module_is_the_one_that_learns(cls):
    memory = Leaky(3)
    before = memory.write.weight.clone()
    train(make(cls, memory=memory), 1)
    assert not torch.equal(memory.write.weight, before)


@pytest.mark.parametrize("memory", [lambda: Leaky, lambda: Leaky(6)])
def test_a_run_resumes_exactly_once_it_is_given_the_memory_again(memory, tmp_path):
    unbroken = rlkit.train("ppo", RecallEnv, 12, memory=memory(), run_dir=tmp_path, **SMALL)
    saved = unbroken.save()
    with pytest.raises(rlkit.errors.CheckpointError, match="memory="):
        rlkit.load(saved, env=RecallEnv)
    resumed = rlkit.load(saved, env=RecallEnv, memory=memory())
    for trainer in unbroken, resumed:
        trainer.run(steps=36)
    assert_close(resumed.policy.state_dict(), unbroken.policy.state_dict(), rtol=0, atol=0)
    heir = rlkit.train("ppo", RecallEnv, 0, init_from=unbroken, **SMALL).policy
    assert heir.actor.trunk.memory is not unbroken.policy.actor.trunk.memory
    assert_close(
        heir.actor.trunk.memory.write.weight, resumed.policy.actor.trunk.memory.write.weight
    )
