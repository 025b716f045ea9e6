"""Many agents with hindsight, and with datasets."""

from functools import partial

import gymnasium
import numpy as np
import pytest

import rlkit
from rlkit.data import HERVectorReplayBuffer
from rlkit.offline import record, write_dataset
from rlkit.testing import BitFlipEnv
from test.multiagent.envs import BOX, TWO, Copies, Turns, number
from test.multiagent.support import SMALL, all_weights, same

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.InexactResumeWarning")

REPLAY = {"learning_starts": 8, "train_every": 8, "batch_size": 8, "iteration_steps": 16}
RUN = {**SMALL, "seed": 0, "preset": "default", "schedule_steps": 100}


def resumes_exactly(trainer, steps, **objects):
    resumed = rlkit.load(trainer.save(), capture=False, **objects)
    before = all_weights(trainer)
    for each in (trainer, resumed):
        each.run(steps)
        each.close()
    return same(all_weights(trainer), all_weights(resumed)) and not same(
        before, all_weights(trainer)
    )


class Goals(Copies):
    """Two agents flip bits, and a third balances a pole."""

    def __init__(self):
        super().__init__((partial(BitFlipEnv, bits=4), partial(BitFlipEnv, bits=4), "CartPole-v1"))

    def compute_reward(self, achieved, desired, info):
        return np.all(achieved == desired, axis=-1) - 1.0


@pytest.mark.parametrize("workers", [0, 1])
def test_hindsight_takes_each_agents_goals_from_its_own_episode(workers):
    mapping = {"agent_0": "flip", "agent_1": "flip", "agent_2": "pole"}
    settings = {"hindsight": "final", "hindsight_goals": 1e9, "num_workers": workers}
    trainer = rlkit.train("dqn", Goals, 64, policy_mapping=mapping, **settings, **REPLAY, **RUN)
    buffer = trainer.collector.buffer["flip"]
    assert not isinstance(trainer.collector.buffer["pole"], HERVectorReplayBuffer)
    batch, slots = buffer.sample(0)
    last = slots
    for _ in range(4):
        last = buffer.next(last)
    goals = buffer[last].obs_next.achieved_goal
    assert (batch.obs.desired_goal == goals).all() and (
        buffer[slots].obs.desired_goal != goals
    ).any()
    assert batch.rew.tolist() == ((batch.obs_next.achieved_goal == goals).all(1) - 1.0).tolist()
    assert resumes_exactly(trainer, 128, env=Goals)


def test_hindsight_that_no_member_could_use_is_refused():
    with pytest.raises(ValueError, match="achieved_goal and desired_goal"):
        rlkit.train("dqn", Turns, 0, hindsight="future", **RUN)
    with pytest.raises(ValueError, match="off-policy algorithm"):
        rlkit.train("ppo", Goals, 0, hindsight="future", **RUN)


class Lever(gymnasium.Env):
    """One step, in which action 1 earns `pay`."""

    observation_space, action_space = BOX, TWO

    def __init__(self, pay=0.0):
        self.pay = pay

    def reset(self, seed=None, options=None):
        return number(0), {}

    def step(self, action):
        return number(0), self.pay * int(action), True, False, {}


LEVERS = partial(Copies, (Lever, Lever))
APART = {"policies": ["agent_0", "agent_1"]}


def always(action, pay=0.0):
    return record(lambda obs: action, partial(Lever, pay), episodes=8)


def actions(policies):
    return {name: int(policies[name].act(number(0))[0]) for name in policies}


def clone(dataset, steps=20, **keywords):
    settings = {name: value for name, value in RUN.items() if name != "num_envs"}
    settings |= {"lr": 0.1, "batch_size": 4, "iteration_steps": 10}
    return rlkit.train("bc", LEVERS, steps, dataset=dataset, **settings, **keywords)


@pytest.mark.parametrize("action", [0, 1])
def test_one_dataset_trains_the_shared_policy(action):
    assert actions(clone(always(action)).policy) == {"shared": action}


def test_each_policy_clones_its_own_file_and_resumes_exactly(tmp_path):
    paths = {f"agent_{n}": tmp_path / f"{n}.npz" for n in (0, 1)}
    for action, path in enumerate(paths.values()):
        write_dataset(always(action), path)
    trainer = clone(paths, **APART)
    assert actions(trainer.policy) == {"agent_0": 0, "agent_1": 1}
    assert trainer.steps == trainer.policy.gradient_steps == 20
    assert trainer.evaluate(1).returns.tolist() == [0]
    saved = trainer.save()
    assert resumes_exactly(trainer, 40, env=LEVERS)
    write_dataset(always(0), paths["agent_1"], overwrite=True)
    with pytest.raises(rlkit.CheckpointError, match="has changed"):
        rlkit.load(saved, env=LEVERS)


@pytest.mark.parametrize("saved_at", [10, 50])
def test_a_dataset_is_mixed_into_its_own_policys_batches_alone(saved_at):
    """Action 1 earns nothing in the env and 1 in the dataset, so half of each is worth 0.5."""
    data = {"agent_1": always(1, pay=1.0)}
    settings = {
        **REPLAY,
        **RUN,
        "iteration_steps": 10,
        "train_every": 2,
        "lr": 0.02,
        "epsilon": 0.0,
    }
    settings |= {"scale_rewards": False, "offline_steps": 20, "dataset": data, **APART}
    trainer = rlkit.train("dqn", LEVERS, saved_at, **settings)
    if saved_at < 20:
        assert (trainer.env_steps, trainer.policy["agent_0"].gradient_steps) == (0, 0)
    assert resumes_exactly(trainer, 120, env=LEVERS, dataset=data)
    values = [trainer.policy[n].act(number(0), details=True)[2].value for n in trainer.policy]
    assert values == pytest.approx([0, 0.5], abs=0.1)


@pytest.mark.parametrize(
    ("dataset", "keywords", "words"),
    [
        (lambda data: data, APART, "which policy"),
        (lambda data: {"agent_0": data}, APART, "'agent_1' has no dataset"),
        (lambda data: {"shard": data}, {}, "no policy 'shard'"),
        (
            lambda data: {"agent_1": data},
            {"policies": {"agent_0": None, "agent_1": "random"}},
            "be trained",
        ),
    ],
)
def test_a_dataset_must_say_whom_it_trains(dataset, keywords, words):
    with pytest.raises(ValueError, match=words):
        clone(dataset(always(0)), **keywords)


def test_datasets_by_id_need_an_env_with_many_agents():
    for env in (None, Lever):
        with pytest.raises(ValueError, match="PettingZoo env"):
            rlkit.train("bc", env, 0, dataset={"shared": always(0)})
