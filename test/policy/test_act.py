"""`policy.act` in all its forms."""

import math

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from rlkit.data import Batch, Collector
from rlkit.env import make_envs
from rlkit.errors import NonFiniteError, UnsupportedSpaceError
from rlkit.policy import DQN, PPO, SAC, algorithms
from rlkit.testing import RandomEnv, assert_close
from test.policy.support import CORE, VECTOR, collector_for, make, set_linear, train, weights

OBS = np.float32([0.1, 0.2, 0.3])
MANY = np.tile(OBS, (200, 1))
MASK = np.int8([0, 0, 1])


def test_nested_observations_in_every_form():
    space = Dict(items=Tuple([VECTOR, Discrete(2)]), keys=Discrete(3))
    policy = make(PPO, space, Tuple([VECTOR, Dict(items=Discrete(2))]))
    one = {"items": (OBS, 1), "keys": 2}
    action, state = policy.act(one)
    assert state is None
    assert policy.action_space.contains(action)
    columns = {"items": (MANY[:2], np.array([1, 1])), "keys": [2, 2]}
    batch = Batch({**columns, "items": dict(zip("01", columns["items"], strict=True))})
    expected = np.stack([action[0]] * 2), {"items": [action[1]["items"]] * 2}
    for many in ([one, one], np.array([one, one]), columns, batch):
        assert_close(policy.act(many)[0], expected, atol=1e-6)


def test_a_list_of_tuples_is_a_batch():
    policy = make(DQN, Tuple([Discrete(5), Discrete(5)]))
    rows = [(0, 1), (2, 3), (4, 0)]
    values = [policy.act(row, details=True)[2].value for row in rows]
    for count in (2, 3):
        assert_close(policy.act(rows[:count], details=True)[2].value, values[:count], atol=1e-6)


@pytest.mark.parametrize("cls", CORE)
def test_a_discrete_start_reaches_the_env(cls):
    policy = make(cls, action_space=Discrete(3, start=-1), **{"epsilon": 1.0} if cls is DQN else {})
    assert set(policy.act(MANY, deterministic=False)[0]) == {-1, 0, 1}


def test_an_unbounded_box_gets_finite_actions_or_a_refusal():
    space = Box(-np.inf, np.inf, (2,))
    actions = make(PPO, action_space=space).act(MANY, deterministic=False)[0]
    assert np.isfinite(actions).all()
    assert actions.max() > 1
    with pytest.raises(UnsupportedSpaceError, match=r"no finite bounds.*ppo"):
        make(SAC, action_space=space)


def test_a_refusal_names_the_leaf():
    with pytest.raises(UnsupportedSpaceError, match=r"action\.arm\.1 is Box.*ppo"):
        make(DQN, action_space=Dict(arm=Tuple([Discrete(2), VECTOR])))


def test_details_are_the_log_probability_the_value_and_the_unscaled_action():
    policy = make(PPO, action_space=Box(10, 20, (1,)), hidden=())
    set_linear(policy.actor.head.leaves[0].output, 0.0, 0.5)
    set_linear(policy.critic.output, 0.0, 7.0)
    action, _, details = policy.act(OBS, details=True)
    assert_close(action, [17.5])
    expected = {"unscaled": [0.5], "log_prob": -0.5 * math.log(2 * math.pi), "value": 7}
    assert_close(details, expected)


@pytest.mark.parametrize("cls", CORE)
def test_a_mask_in_every_form(cls):
    policy, masks = make(cls, action_space=Discrete(3)), np.tile(MASK, (200, 1))
    for given in ({"mask": MASK}, {"mask": [False, False, True]}, {"info": {"mask": MASK}}):
        assert policy.act(OBS, **given)[0] == 2
    infos = [{"action_mask": MASK}] * 200
    for given in (
        {"mask": masks},
        {"info": infos},
        {"info": tuple(infos)},
        {"info": {"mask": masks}},
    ):
        assert set(policy.act(MANY, deterministic=False, **given)[0]) == {2}


def test_an_env_that_gives_no_mask_forbids_nothing():
    policy = make(PPO)
    flagged = {"action_mask": np.int8([MASK, 0 * MASK]), "_action_mask": np.array([True, False])}
    for info in (flagged, [{"action_mask": MASK}, {}]):
        assert policy.act(MANY[:2], info=info)[0].tolist() == [2, policy.act(OBS)[0]]


def test_a_mask_may_have_one_part_for_each_choice():
    policy = make(DQN, action_space=MultiDiscrete([2, 3]))
    assert policy.act(OBS, mask=(np.int8([0, 1]), MASK))[0].tolist() == [1, 2]
    parts = np.int8([[0, 1], [1, 0]]), np.int8([MASK, MASK[::-1]])
    assert policy.act(MANY[:2], mask=parts)[0].tolist() == [[1, 2], [0, 0]]


def test_a_policy_trained_with_masks_refuses_to_act_without_one():
    policy = make(DQN)
    train(policy, 1, collector_for(policy, lambda: RandomEnv(VECTOR, Discrete(3), mask="info")))
    with pytest.raises(ValueError, match="trained with action masks"):
        policy.act(OBS)
    assert policy.act(OBS, info={})[0] in range(3)


@pytest.mark.parametrize(
    ("obs", "given", "error", "message"),
    [
        ((OBS, {}), {}, ValueError, "returns a pair"),
        (OBS[:1], {}, ValueError, r"shape \(1,\).*\(3,\)"),
        (MANY[:0], {}, ValueError, "positive number of rows"),
        ("abc", {}, ValueError, "shape"),
        (None, {}, ValueError, "shape"),
        ({"x": OBS}, {}, ValueError, "needs an observation"),
        ([OBS, OBS * np.nan], {}, NonFiniteError, "in row 1"),
        (OBS, {"mask": [0, 0, 0]}, ValueError, "forbids every action"),
        (OBS, {"mask": [1, 1]}, ValueError, "3 options"),
        (OBS, {"mask": [1, 2, 0]}, ValueError, "holds 2"),
        (MANY, {"mask": [MASK]}, ValueError, "200 observation"),
        (MANY[:3], {"mask": MASK}, ValueError, "3 options"),
        (OBS, {"info": MASK}, TypeError, "info must be"),
        (OBS, {"state": True}, ValueError, "state must be None"),
    ],
)
def test_bad_input_is_named(obs, given, error, message):
    with pytest.raises(error, match=message):
        make(PPO).act(obs, **given)


@pytest.mark.parametrize("obs", [OBS, MANY])
def test_a_policy_without_memory_misses_its_previous_action_too(obs):
    policy = make(PPO, previous_action=True)
    action, state = policy.act(obs)
    with pytest.raises(ValueError, match="reads prev_act"):
        policy.act(obs, state)
    assert policy.act(obs, state, prev_act=action)[1] == state


@pytest.mark.parametrize("name", [str, int])
def test_numbered_parts_of_a_mask_reach_the_right_choice(name):
    best = [int(n in (2, 11)) for n in range(12)]
    parts = [np.int8([1 - option, option]) for option in best]
    numbered = make(PPO, action_space=Dict({name(n): Discrete(2) for n in range(12)}))
    mask = {name(n): part for n, part in enumerate(parts)}
    assert numbered.act(OBS, mask=mask)[0] == {name(n): best[n] for n in range(12)}
    actions = numbered.act(MANY[:2], info=[{"mask": mask}, {}])[0]
    assert [actions[name(n)][0] for n in range(12)] == best
    ordered = make(PPO, action_space=Tuple([Discrete(2)] * 12))
    assert list(ordered.act(OBS, mask=tuple(parts))[0]) == best


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_the_largest_integer_action_does_not_wrap_round(dtype):
    largest = np.iinfo(dtype).max
    policy = make(PPO, action_space=Box(0, largest, (1,), dtype), hidden=())
    set_linear(policy.actor.head.leaves[0].output, 0.0, 2.0)
    assert largest - 4096 < int(policy.act(OBS)[0][0]) <= largest


def test_bad_recurrent_input_is_named():
    policy = make(PPO, memory="gru", previous_action=True, previous_reward=True)
    good = {"state": policy.act(OBS)[1], "prev_act": 1, "prev_rew": 0.5}
    assert policy.act(OBS, **good)[1]["memory"].shape == (64,)
    bad = {
        "state": [policy.act(MANY)[1], {"memory": np.full(64, np.nan)}, {"h": OBS}],
        "prev_act": [None, 3, -1, 1.5, [1, 1], "left", "1"],
        "prev_rew": [None, np.inf, [1, 2]],
    }
    for name, values in bad.items():
        for value in values:
            with pytest.raises(ValueError, match=name):
                policy.act(OBS, **{**good, name: value})


@pytest.mark.parametrize("cls", CORE)
def test_acting_and_evaluating_leave_training_as_it_was(cls):
    watched, alone = (make(cls, normalize_obs=True) for _ in range(2))
    watched.act(MANY, deterministic=False)
    envs = make_envs(lambda: RandomEnv(VECTOR, watched.action_space), 2, seed=0)
    Collector(watched.evaluator(deterministic=False), envs).collect(n_episode=2)
    train(watched)
    train(alone)
    assert weights(watched).equal(weights(alone))


def test_forward_explores_in_training_mode_only():
    policy, batch = make(PPO), Batch(obs=MANY, info={})
    assert len(set(policy(batch).act)) == 3
    assert set(policy.eval()(batch).act) == {policy.act(OBS)[0]}


@pytest.mark.parametrize("name", algorithms())
def test_acting_and_evaluation_need_no_network_but_the_actor(name):
    cls = algorithms()[name]
    space, obs = (Discrete(4), np.arange(4)) if cls.supports.table_size else (VECTOR, MANY)
    policy = make(cls, space)
    expected = policy.act(obs)[0]
    for part in [part for part in policy._modules if part != "actor"]:
        del policy._modules[part]
    np.testing.assert_array_equal(policy.act(obs)[0], expected)
    envs = make_envs(lambda: RandomEnv(space, policy.action_space), 2, seed=0)
    Collector(policy.evaluator(), envs).collect(n_step=4)
