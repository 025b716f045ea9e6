"""Each preset suits the envs that it names, and Atari's store one frame per transition."""

from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import FrameStackObservation

import rlkit
from rlkit.experiment.preset import named_tables, preset, variants
from rlkit.experiment.training import find_algorithm
from rlkit.policy import algorithms
from rlkit.testing import RandomEnv

QUIET = {"seed": 0, "capture": False, "progress": False, "eval_every": None, "num_envs": 1}
CLASSES = {name: find_algorithm(name) for name in sorted({*algorithms(), *variants()} - {"mappo"})}
CLASSES = {
    name: cls
    for name, cls in CLASSES.items()
    if cls.__module__.startswith("rlkit.") and not (cls.needs_dataset or cls.evolves)
}
# SAC takes Discrete actions too, but these variants of it were made for continuous control.
ON_ATARI = [
    name
    for name, cls in CLASSES.items()
    if "Discrete" in cls.supports.actions and name not in ("redq", "droq", "simba")
    if not cls.supports.table_size
]


def stacked(frames=4):
    return FrameStackObservation(RandomEnv(Box(0, 255, (36, 36), np.uint8), Discrete(3)), frames)


def stand_in(table):
    if table in ("atari", "Pong-v5"):
        return stacked
    if "ConnectFour" in table:
        return partial(RandomEnv, Box(0, 1, (2, 6, 7)), Discrete(7))
    continuous = table in ("mujoco", "Pendulum-v1") or "Continuous" in table
    return partial(RandomEnv, Box(-1, 1, (3,)), Box(-1, 1, (2,)) if continuous else Discrete(3))


@pytest.mark.parametrize("name", CLASSES)
def test_every_table_builds_a_run_that_has_its_settings(name):
    cls = CLASSES[name]
    tables = named_tables(cls, name)
    assert "mujoco" in tables or "Box" not in cls.supports.actions
    for table in tables:
        values = preset(cls, "any id", {"preset": table}, name)
        with rlkit.train(name, stand_in(table), 0, preset=table, num_workers=0, **QUIET) as trainer:
            found = trainer.policy.settings()
        plain = {key for key in values.keys() & found.keys() if type(values[key]) is not str}
        assert {key: found[key] for key in plain} == {key: values[key] for key in plain}


@pytest.mark.parametrize("name", ON_ATARI)
def test_atari_is_learnt_from_lives_and_clipped_rewards_and_judged_by_whole_games(name):
    values = preset(CLASSES[name], "any id", {"preset": "atari"}, name)
    assert values["env_kwargs"] == {"episodic_life": True, "reward_clip": True}
    assert values["eval_env_kwargs"] == {"episodic_life": False, "reward_clip": False}
    assert CLASSES[name].on_policy or values["single_frames"]


def collected(env, **settings):
    settings = {"preset": "atari", "buffer_size": 50, "cnn": "small", **settings}
    trainer = rlkit.train("dqn", env, 0, **settings, **QUIET)
    trainer.restore(trainer.save())
    trainer.collector.collect(20, random=True)
    return trainer.collector.buffer


@pytest.mark.parametrize("frames", [1, 4])
def test_single_frames_replay_as_the_env_stacked_them(frames):
    single, whole = (collected(partial(stacked, frames), single_frames=on) for on in (True, False))
    slots = whole.sample_indices(0)
    np.testing.assert_array_equal(single.gather(slots, "obs"), whole.gather(slots, "obs"))
    np.testing.assert_array_equal(single.gather_next_obs(slots), whole.gather_next_obs(slots))
    assert single.obs[0].size == 36 * 36 and not single.has("obs_next")


@pytest.mark.parametrize(("shape", "prioritized"), [((3, 36, 36), False), ((36, 36, 3), True)])
def test_single_frames_refuse_a_first_axis_that_is_not_time(shape, prioritized):
    env = partial(RandomEnv, Box(0, 255, shape, np.uint8), Discrete(3))
    with pytest.raises(ValueError, match="Set single_frames=False"):
        collected(env, prioritized=prioritized)
