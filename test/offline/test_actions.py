"""A dataset's actions are those that the env took, or the user is asked."""

import json

import numpy as np
import pytest
from gymnasium import spaces

import rlkit
from rlkit import DatasetError
from rlkit.errors import CheckpointError
from rlkit.offline import DatasetSource, read_dataset, write_dataset
from rlkit.policy import BC

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TORQUE = spaces.Box(-2, 2, (1,))
SMALL = {"steps": 0, "capture": False, "progress": False}


@pytest.fixture
def logged(tmp_path):
    def logged(*actions):
        rows = [
            f"{n},{action},1,{int(n == len(actions) - 1)}\n" for n, action in enumerate(actions)
        ]
        (tmp_path / "a.csv").write_text("obs,action,reward,done\n" + "".join(rows))
        return tmp_path / "a.csv"

    return logged


@pytest.fixture
def rllib(tmp_path):
    def rllib(*actions, **more):
        count = len(actions)
        batch = {
            "type": "SampleBatch",
            "obs": [[1, 0, n] for n in range(count)],
            "new_obs": [[1, 0, n + 1] for n in range(count)],
            "actions": [[action] for action in actions],
            "action_logp": [-1.0] * count,
            "rewards": [1.0] * count,
            "dones": [False] * (count - 1) + [True],
            "eps_id": [7] * count,
        }
        batch = {key: value for key, value in (batch | more).items() if value is not None}
        (tmp_path / "a.json").write_text(json.dumps(batch) + "\n")
        return tmp_path / "a.json"

    return rllib


@pytest.mark.parametrize(
    ("space", "actions", "taken"),
    [
        (TORQUE, [2.0001, 0.5, -2.01], [2, 0.5, -2]),
        (spaces.Box(-np.pi, np.pi, (1,), np.float64), [3.142, 1], [np.pi, 1]),
        (spaces.Box(0, np.inf, (1,)), [-1e-7, 1e6], [0, 1e6]),
    ],
)
def test_an_action_just_past_its_bound_is_clipped(logged, space, actions, taken):
    assert read_dataset(logged(*actions), action_space=space).buffer.act[:, 0].tolist() == taken


def test_an_action_far_past_its_bound_is_clipped_only_on_request(logged):
    path = logged(0.5, 2.75)
    with pytest.raises(
        DatasetError, match=r"line 3: 'action' has 2.75.*clip_actions=True"
    ) as caught:
        read_dataset(path, action_space=TORQUE)
    assert "scaled_actions" not in str(caught.value)
    dataset = read_dataset(path, action_space=TORQUE, clip_actions=True)
    assert dataset.buffer.act.tolist() == [[0.5], [2]]


def test_scaling_is_advised_where_it_would_fit(logged):
    with pytest.raises(DatasetError, match="scaled_actions=True"):
        read_dataset(logged(0.5, -0.5), action_space=spaces.Box(0, 10, (1,)))


def test_a_run_says_where_a_keyword_of_reading_goes(rllib):
    path = rllib(0.5, 30, type=None, eps_id=None)
    with pytest.raises(DatasetError, match=r"dataset=rlkit.offline.read_dataset\(path, clip_act"):
        rlkit.train("bc", "Pendulum-v1", dataset=path, **SMALL)


@pytest.mark.parametrize("more", [{}, {"type": None}], ids=["batches", "Ray Data"])
@pytest.mark.parametrize(("low", "high", "taken"), [(-2, 2, [1, -1.5]), (0, 1, [0.75, 0.125])])
def test_an_rllib_policys_actions_are_mapped(rllib, more, low, high, taken):
    with pytest.warns(UserWarning, match="mapped to Box"):
        dataset = read_dataset(rllib(0.5, -0.75, **more), action_space=spaces.Box(low, high, (1,)))
    assert dataset.buffer.act[:, 0].tolist() == taken


@pytest.mark.parametrize(
    ("actions", "high", "more"),
    [((0.5, -1.25), 2, {}), ((0.25, -0.125), 0.4, {}), ((0.5, -0.75), 2, {"action_logp": None})],
    ids=["unclipped draws", "a narrow space", "no sign of a policy"],
)
def test_actions_that_fit_both_readings_are_asked_about(rllib, actions, high, more):
    path, space = rllib(*actions, **more), spaces.Box(-high, high, (1,))
    with pytest.raises(DatasetError, match=r"may be the env's.*scaled_actions=True"):
        read_dataset(path, action_space=space)
    dataset = read_dataset(path, action_space=space, scaled_actions=False)
    assert tuple(dataset.buffer.act[:, 0]) == actions


def test_actions_that_no_policy_would_store_are_the_envs(rllib):
    dataset = read_dataset(rllib(0.5, 5000), action_space=spaces.Box(0, 10_000, (1,)))
    assert dataset.buffer.act.tolist() == [[0.5], [5000]]


def test_with_no_space_normalised_actions_never_pass_for_the_envs(rllib, tmp_path):
    path = rllib(0.5, -0.75)
    with pytest.warns(UserWarning, match="Pass the action_space"):
        dataset = read_dataset(path)
    assert dataset.buffer.act.tolist() == [[0.5], [-0.75]]
    with pytest.raises(DatasetError, match="Pass the action_space"):
        write_dataset(dataset, tmp_path / "a.rlkit")
    with pytest.raises(DatasetError, match="Pass the action_space"):
        DatasetSource(BC(dataset.action_space, dataset.observation_space), dataset)
    with pytest.warns(UserWarning), pytest.raises(DatasetError, match="Pass the action_space"):
        rlkit.train("bc", dataset=path, **SMALL)
    with pytest.warns(UserWarning, match="mapped to Box"):
        trainer = rlkit.train("bc", "Pendulum-v1", dataset=dataset, **SMALL)
    assert trainer.policy.map_action(trainer.source.buffer.act).tolist() == [[1], [-1.5]]


@pytest.mark.parametrize(("scaled", "taken"), [(True, [[1], [-1.5]]), (False, [[0.5], [-0.75]])])
def test_a_run_takes_the_answer_and_keeps_it(rllib, scaled, taken):
    path = rllib(0.5, -0.75)
    trainer = rlkit.train("bc", "Pendulum-v1", dataset=path, scaled_actions=scaled, **SMALL)
    for each in (trainer, rlkit.load(trainer.save())):
        assert each.policy.map_action(each.source.buffer.act).tolist() == taken


def test_a_run_that_took_the_actions_unmapped_is_told_how_to_go_on(rllib):
    path = rllib(0.5, -0.75, type=None, eps_id=None)
    saved = rlkit.train("bc", "Pendulum-v1", dataset=path, **SMALL).save()
    rllib(0.5, -0.75)
    with pytest.warns(UserWarning), pytest.raises(CheckpointError, match="scaled_actions=False"):
        rlkit.load(saved)
    assert rlkit.load(saved, scaled_actions=False).source.buffer.act.tolist() == [[0.25], [-0.375]]
