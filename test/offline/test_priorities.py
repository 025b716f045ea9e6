"""Offline steps follow priorities, which checkpoints keep."""

from functools import partial

import numpy as np
import pytest

import rlkit
from rlkit.offline import DatasetSource
from rlkit.policy import DQN
from test.multiagent.test_combinations import LEVERS, always
from test.offline.test_training import CARTPOLE, changed, played, start
from test.policy.support import weights


@pytest.fixture(scope="module")
def data():
    logged = played(CARTPOLE)
    return changed(logged, rew=100.0 * (np.arange(len(logged)) == 7))


class Watched(DQN):
    def learn(self, batch):
        return {**super().learn(batch), "share": np.mean(batch.rew == 100)}


def share_of_the_surprising_row(trainer):
    trainer.run(steps=40)
    return trainer.step()["losses"]["share"]


watched = partial(start, Watched, lr=0.0, n_step=1, scale_rewards=False)
RANKED = {"prioritized": True, "priority_alpha": 1.0}


def test_a_row_with_a_large_error_is_drawn_more_often(data):
    assert share_of_the_surprising_row(watched(dataset=data)) < 0.1
    assert share_of_the_surprising_row(watched(dataset=data, **RANKED)) > 0.5


def test_a_run_from_before_datasets_had_priorities_goes_on_without(data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(DatasetSource, "_version", 1)
        old = watched(dataset=data, **RANKED)
        del old.source.priorities
        saved = old.save()
    once = rlkit.load(saved, algorithm=Watched, dataset=data)
    twice = rlkit.load(once.save(), algorithm=Watched, dataset=data)
    assert max(map(share_of_the_surprising_row, (once, twice))) < 0.1


@pytest.mark.parametrize("settings", [{}, {"memory": "gru", "sequence_length": 2}])
def test_td7_clones_and_resumes_exactly(settings):
    data = played("Pendulum-v1")
    unbroken = start("td7", None, 10, dataset=data, embedding_size=4, **settings)
    assert unbroken.policy.cloning_weight == 0.1
    assert unbroken.source.priorities.trees[""][1][:].max() > 1
    saved = unbroken.save()
    resumed = rlkit.load(saved, dataset=data)
    for trainer in (unbroken, resumed):
        trainer.run(steps=20)
    assert weights(resumed.policy).equal(weights(unbroken.policy))
    resumed.restore(saved)
    resumed.run(steps=20)
    assert weights(resumed.policy).equal(weights(unbroken.policy))


@pytest.mark.parametrize(("offline_steps", "weight"), [(0, 0), (5, 0.1), (None, 0.1)])
def test_td7_clones_only_if_it_starts_offline(offline_steps, weight):
    keywords = {"dataset": played("Pendulum-v1"), "offline_steps": offline_steps}
    assert start("td7", "Pendulum-v1", **keywords).policy.cloning_weight == weight


@pytest.mark.filterwarnings("ignore::rlkit.errors.InexactResumeWarning")
def test_other_data_does_not_inherit_the_priorities(data):
    saved = watched(None, 40, dataset=data, **RANKED).save()
    shorter = played(CARTPOLE, 20)
    resumed = rlkit.load(saved, algorithm=Watched, dataset=shorter)
    resumed.step()
    tree = resumed.source.priorities.trees[""][1]
    assert len(tree) == len(shorter) and tree[:].max() < 10


def test_each_member_of_a_set_has_its_own():
    datasets = {"agent_0": always(0, 0.0), "agent_1": always(1, 100.0)}
    keywords = {"policies": list(datasets), "scale_rewards": False, **RANKED}
    trees = start("iql", LEVERS, 10, dataset=datasets, **keywords).source.priorities.trees
    assert trees["agent_0"][1][:].max() < 10 < trees["agent_1"][1][:].max()
