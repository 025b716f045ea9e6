"""Parts of the observation that only critics read."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Sequence, Text, Tuple
from torch import nn

import rlkit
from examples.ppg import PPG
from rlkit.data import Mixture
from rlkit.policy import DQN, PPO, SAC, TRPO, algorithms
from rlkit.spaces import tree_map
from rlkit.testing import RandomEnv, assert_close
from test.multiagent.envs import Copies
from test.policy.support import TORQUE, VECTOR, collector_for, filled, make, sampled, tensors, train

SEEN = Dict(position=VECTOR, arm=Dict(angle=VECTOR))
SPACE = Dict(position=VECTOR, arm=Dict(angle=VECTOR, force=VECTOR), a_goal=Discrete(3))
HIDDEN = {"critic_only": ["arm.force", "a_goal"]}
ONES = np.ones(3, np.float32)
OBS = {"position": ONES, "arm": {"angle": ONES}}
WITH_CRITICS = ["a2c", "awac", "cql", "crossq", "ddpg", "gail", "impala", "iql", "npg", "ppo"]
WITH_CRITICS += ["crr", "sac", "td3", "td3bc", "tqc", "trpo"]
WITHOUT = ["ars", "bc", "bcq", "c51", "dqn", "es", "iqn", "pg", "pqn", "qrdqn"]


def whole(force, goal=0):
    return {"position": ONES, "arm": {"angle": ONES, "force": force * ONES}, "a_goal": goal}


@pytest.mark.parametrize("name", WITH_CRITICS)
def test_values_depend_on_those_parts_and_actions_never_do(name):
    cls, force = algorithms()[name], nn.Linear(3, 2)
    before = force.weight.clone()
    settings = {"memory": "gru", "memory_size": 4, "sequence_length": 2, "frame_stack": 2}
    policy = make(cls, SPACE, TORQUE, encoder={"arm.force": force}, **settings, **HIDDEN)
    buffer = filled(policy)
    policy.update(Mixture(buffer, buffer, 0.5) if name == "gail" else buffer)
    assert not torch.equal(force.weight, before)
    action, state, details = policy.act(OBS, details=True)
    assert "value" not in details
    values = set()
    for obs in whole(1), whole(-1), whole(1, 2):
        other, other_state, details = policy.act(obs, details=True)
        assert_close((other, other_state), (action, state), rtol=0, atol=0)
        values.add(float(details.value))
    assert len(values) == 3
    assert_close(policy.act(whole(np.nan, None))[0], action, rtol=0, atol=0)


@pytest.mark.parametrize("name", WITHOUT)
def test_an_algorithm_with_no_critic_refuses_it_by_name(name):
    cls = algorithms()[name]
    with pytest.raises(ValueError, match=f"critic_only has no effect on {cls.__name__}"):
        make(cls, SPACE, **HIDDEN)


@pytest.mark.parametrize(
    ("space", "names", "complaint"),
    [
        (VECTOR, ["speed"], "parts of a Dict"),
        (SPACE, ["arm.forc"], "arm.force"),
        (SPACE, ["arm", "position", "a_goal"], "the whole observation"),
        (Dict(x=VECTOR, action_mask=MultiBinary(3)), ["action_mask"], "the action mask"),
    ],
)
def test_names_that_cannot_be_hidden_are_refused(space, names, complaint):
    with pytest.raises(ValueError, match=complaint):
        make(PPO, space, critic_only=names)


def test_it_is_read_from_a_flag_and_names_positions_of_a_tuple():
    declared = DQN.hyperparameters["critic_only"]
    for text in "a, b.C", '["a", "b.C"]':
        assert declared.parse(text) == ("a", "b.C")
    policy = make(PPO, Tuple([VECTOR, TORQUE]), TORQUE, critic_only=[0])
    assert_close(policy.act((None, ONES[:2]))[0], policy.act((ONES, ONES[:2]))[0])


def test_replayed_critics_read_the_newest_frame():
    policy = make(SAC, SPACE, frame_stack=3, **HIDDEN)
    batch, _ = sampled(policy, filled(policy))
    assert_close(policy.actor.trunk(tensors(batch))[:, -3:], batch.obs.arm.force[:, -1])


@pytest.mark.parametrize("cls", [PPO, TRPO, SAC])
def test_those_parts_are_standardised_too(cls):
    space = Dict(seen=VECTOR, secret=Box(1000, 1002, (2,)))
    policy = make(cls, space, normalize_obs=True, critic_only=["secret"])
    train(policy, 2, collector_for(policy))
    assert_close(dict(policy.normalizers)["secret",].mean, [1001, 1001], atol=0.5)


@pytest.mark.parametrize("part", [Sequence(VECTOR), Sequence(VECTOR, stack=True), Text(8)])
def test_a_set_or_text_for_critics_gives_a_value_and_acting_does_without_it(part):
    space = Dict(position=VECTOR, secret=part, seed=0)
    policy, obs = make(PPO, space, TORQUE, critic_only=["secret"]), space.sample()
    action, _, details = policy.act(obs, details=True)
    assert "value" in details
    assert_close(policy.act({"position": obs["position"]})[0], action, rtol=0, atol=0)


def test_a_central_critic_reads_them_beside_the_global_state():
    class WithState(Copies):
        state_space = VECTOR

        def state(self):
            return ONES

    env = partial(WithState, [partial(RandomEnv, SPACE, TORQUE)] * 2)
    settings = {"num_envs": 1, "rollout_steps": 6, "epochs": 1, "capture": False, "progress": False}
    settings |= {"memory": "transformer", "memory_size": 4, "memory_window": 3, "eval_every": None}
    with rlkit.train("mappo", env, 12, **settings, **HIDDEN) as trainer:
        policy = trainer.policy.only()
    assert policy.gradient_steps
    assert_close(policy.act(whole(1))[:2], policy.act(OBS)[:2], rtol=0, atol=0)

    def value(obs, global_state):
        view = {"obs": obs, "global_state": global_state, "act": ONES[:2]}
        view = tree_map(lambda x: torch.tensor(x)[None], view)
        view["state"] = tree_map(torch.as_tensor, policy.actor.trunk.initial_state(1))
        return float(policy.assess(view)["value"])

    assert len({value(whole(1), ONES), value(whole(-1), ONES), value(whole(1), -ONES)}) == 3


def test_the_example_with_a_second_output_takes_it():
    assert "aux_loss" in train(make(PPG, SPACE, aux_every=1, aux_epochs=1, **HIDDEN), 1)


def test_evaluation_and_export_do_without_them(tmp_path):
    env, seen = (partial(RandomEnv, space, Discrete(3)) for space in (SPACE, SEEN))
    settings = {"num_envs": 2, "rollout_steps": 8, "epochs": 1, "capture": False, "progress": False}
    settings["encoder"] = {"arm.force": nn.Linear(3, 7)}
    trainer = rlkit.train("ppo", env, 16, eval_env=seen, **settings, **HIDDEN)
    assert len(trainer.evaluate(2).returns) == 2
    about = rlkit.export(trainer.policy, tmp_path / "policy.pt2")
    assert list(about["inputs"]) == ["obs.arm.angle", "obs.position"]
    assert not any("critic" in key for key in torch.export.load(tmp_path / "policy.pt2").state_dict)
    loaded = rlkit.load_policy(trainer.save(), encoder={"arm.force": nn.Linear(3, 7)})
    assert_close(*(p.act(whole(1), details=True)[2] for p in (loaded, trainer.policy)))
