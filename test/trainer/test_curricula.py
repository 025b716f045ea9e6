import dataclasses
from collections import Counter

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlkit
from rlkit.errors import InexactResumeWarning

SMALL = {"seed": 0, "num_envs": 2, "rollout_steps": 8, "batch_size": 16, "epochs": 1}
SMALL |= {"progress": False, "capture": False}


class Levels(gymnasium.Env):
    """Each episode is one step, and pays the level."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.level = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(self.level), True, False, {}


class Curriculum(rlkit.Callback):
    def __init__(self, stride=1):
        self.stride, self.level = stride, 1

    def on_result(self, trainer, result):
        self.level += self.stride
        trainer.set_env_attr("level", self.level)


def start(steps=0, env=Levels, **keywords):
    return rlkit.train("ppo", env, steps, **SMALL, **keywords)


def level_of(trainer):
    (level,) = set(trainer.step()["recent_returns"][-16:])
    return level


@pytest.mark.parametrize("where", [{}, {"vectorize": "subprocess"}, {"num_workers": 2}])
def test_a_curriculum_reaches_every_env_and_resumes(where):
    with start(32, callbacks=[Curriculum()], **where) as trainer:
        saved = trainer.save()
        assert [level_of(trainer), level_of(trainer)] == [3, 4]
        assert trainer.evaluate(2).returns.mean() == 1
    with rlkit.load(saved, env=Levels, callbacks=[Curriculum()]) as resumed:
        assert [level_of(resumed), level_of(resumed)] == [3, 4]


def test_an_episode_hook_in_a_worker_changes_the_envs():
    class Jump(rlkit.Callback):
        def on_episode_end(self, trainer, episode):
            trainer.set_env_attr("level", 7)

    with start(16, callbacks=[Jump()], num_workers=1) as trainer:
        assert level_of(trainer) == 7


def test_gymnasiums_vector_env_takes_a_level():
    trainer = start(env=gymnasium.vector.SyncVectorEnv([Levels] * 2))
    trainer.set_env_attr("level", 5)
    assert level_of(trainer) == 5


def test_restoring_takes_back_a_later_level():
    trainer = start(callbacks=[Curriculum()])
    saved = trainer.save()
    trainer.run(32)
    trainer.restore(saved)
    assert [level_of(trainer), level_of(trainer)] == [1, 2]


def test_a_wrong_name_or_a_value_that_cannot_be_saved_changes_nothing():
    trainer = start()
    with pytest.raises(AttributeError, match="no attribute 'levle'"):
        trainer.set_env_attr("levle", 2)
    with pytest.raises(TypeError, match="saved with the run"):
        trainer.set_env_attr("level", object())
    assert level_of(trainer) == 1


def test_a_resumed_callback_keeps_its_new_settings():
    saved = start(32, callbacks=[Curriculum()]).save()
    rlkit.load(saved, env=Levels, callbacks=[callback := Curriculum(stride=10)])
    assert (callback.level, callback.stride) == (3, 10)


def test_a_checkpoint_without_the_callback_leaves_it_as_it_is():
    rlkit.load(start(16).save(), env=Levels, callbacks=[callback := Curriculum()])
    assert callback.level == 1


def test_containers_and_generators_are_restored_in_place():
    class Memory(rlkit.Callback):
        _unsaved = ("calls",)

        def __init__(self, log):
            self.log, self.seen, self.counts, self.calls = log, set(), Counter(), 0
            self.rng = np.random.default_rng(0)

        def on_result(self, trainer, result):
            self.log.append(self.rng.random())
            self.seen.add(result["iteration"])
            self.counts["results"] += 1
            self.calls += 1

    trainer = start(32, callbacks=[Memory(unbroken := [])])
    resumed = rlkit.load(trainer.save(), env=Levels, callbacks=[memory := Memory(log := [])])
    trainer.step(), resumed.step()
    assert log == unbroken
    assert (memory.seen, memory.counts, memory.calls) == ({1, 2, 3}, {"results": 3}, 1)


class Keeper(rlkit.Callback):
    def __init__(self):
        self.spaces = []

    def on_result(self, trainer, result):
        self.spaces.append(spaces.Discrete(result["iteration"]))


def test_state_that_is_not_data_is_reported():
    saved = start(16, callbacks=[Keeper()]).save()
    with pytest.warns(InexactResumeWarning, match=r"Keeper\.spaces"):
        rlkit.load(saved, env=Levels, callbacks=[Keeper()])


def test_a_callback_may_save_itself():
    class Saver(Keeper):
        def state_dict(self):
            return {"sizes": [int(each.n) for each in self.spaces]}

        def load_state_dict(self, state):
            self.spaces = [spaces.Discrete(n) for n in state["sizes"]]

    rlkit.load(start(32, callbacks=[Saver()]).save(), env=Levels, callbacks=[saver := Saver()])
    assert saver.spaces == [spaces.Discrete(1), spaces.Discrete(2)]


def test_slots_class_attributes_generators_and_networks_resume():
    def learner():
        @dataclasses.dataclass(slots=True)
        class Counts(rlkit.Callback):
            calls: int = 0

        class Learns(Counts):
            seen = []  # noqa: RUF012

            def __init__(self):
                super().__init__()
                self.old, self.new = np.random.RandomState(0), torch.Generator().manual_seed(0)
                self.net = torch.nn.Linear(1, 1)
                self.optimizer = torch.optim.Adam(self.net.parameters(), 0.1)

            def on_result(self, trainer, result):
                self.calls += 1
                self.optimizer.zero_grad()
                self.net(self.old.rand() + torch.rand(1, generator=self.new)).square().backward()
                self.optimizer.step()
                self.seen.append((self.calls, self.net.weight.item()))

        return Learns()

    trainer = start(32, callbacks=[unbroken := learner()])
    resumed = rlkit.load(trainer.save(), env=Levels, callbacks=[restored := learner()])
    trainer.step(), resumed.step()
    assert restored.seen == unbroken.seen and len(restored.seen) == 3


def test_an_object_that_a_hook_makes_is_reported():
    class Late(rlkit.Callback):
        def on_result(self, trainer, result):
            self.visited = {result["iteration"]}

    with pytest.warns(InexactResumeWarning, match=r"Late\.visited"):
        rlkit.load(start(16, callbacks=[Late()]).save(), env=Levels, callbacks=[Late()])
