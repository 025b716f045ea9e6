import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers

from rlkit.env.adapting import as_columnar
from test.env.toys import Clocks, Counter, Scripted, episode, transitions

BOTH, ZEROS = np.arange(2), np.zeros(2, int)
KINDS = {
    "sync": SyncVectorEnv,
    "wrapped": lambda fns, **kwargs: VectorWrapper(SyncVectorEnv(fns, copy=False, **kwargs)),
    "listed": lambda fns, **kwargs: wrappers.DictInfoToList(SyncVectorEnv(fns, **kwargs)),
    "async": AsyncVectorEnv,
    "piped": lambda fns, **kwargs: AsyncVectorEnv(fns, shared_memory=False, **kwargs),
}


@pytest.fixture(params=[(k, m) for k in KINDS for m in AutoresetMode], ids=str)
def vector(request):
    kind, mode = request.param
    made = []

    def make(env_fns):
        made.append(KINDS[kind](env_fns, autoreset_mode=mode))
        return as_columnar(made[-1])

    yield make
    made[0].close()


def test_no_transition_leads_from_a_final_to_a_first_observation(vector):
    seen = transitions(vector([Counter, lambda: Counter(2)]), 8)
    assert [each[:6] for each in seen] == [episode(3) * 2, episode(2) * 3]


def test_reset_of_finished_envs_loses_no_transition(vector):
    envs = vector([Counter, Counter])
    transitions(envs, 2)
    assert envs.step(ZEROS, BOTH).terminated.all()
    assert [each[:3] for each in transitions(envs, 4)] == [episode(3)] * 2


def test_reset_of_one_env_leaves_the_other_running(vector):
    envs, options = vector([Counter, Counter]), {"start": 0}
    transitions(envs, 1)
    assert envs.reset(BOTH[1:], options=options)[0].tolist() == [[0]] and options == {"start": 0}
    assert envs.step(ZEROS, BOTH).obs.tolist() == [[2], [1]]


def test_envs_that_are_left_out_do_not_disturb_the_others(vector):
    envs = vector([lambda: Counter(1), lambda: Counter(5)])
    envs.reset(BOTH)
    assert [envs.step(ZEROS[:1], BOTH[1:]).obs.item() for _ in range(5)] == [1, 2, 3, 4, 5]


def test_info_and_nested_observations_belong_to_the_final_step(vector):
    space = spaces.Dict(a=spaces.Tuple((spaces.Discrete(9),)))
    infos = [{"first": 1}, {"action_mask": np.int8([0, 1]), "last": 0.5}]
    envs = vector(
        [
            lambda: Scripted(lambda t: {"a": (t,)}, infos.__getitem__, space, length=1),
            lambda: Scripted(lambda t: {"a": (t + 4,)}, None, space),
        ]
    )
    envs.reset(BOTH)
    step = envs.step(ZEROS, BOTH)
    assert step.obs["a"]["0"].tolist() == [1, 5] and step.info["last"].tolist() == [0.5, 0]
    assert step.info["action_mask"].tolist() == [[0, 1], [1, 1]]
    assert not np.any(step.info.get("first")) and not [k for k in step.info if k[0] == "_"]


def test_native_cartpole_gives_unbroken_episodes():
    envs = as_columnar(gym.make_vec("CartPole-v1", 2))
    for seen in transitions(envs, 40, lambda ids: np.ones(2)):
        assert sum(each[3] for each in seen) >= 2 and all(each[1] == 1 for each in seen)
        # The cart moves by its velocity times 0.02 s, which no jump to a new episode would.
        assert all(abs(new[0] - old[0] - 0.02 * old[1]) < 1e-6 for old, _, new, *_ in seen)
    assert envs.max_episode_steps == 500


def test_native_cartpole_resets_one_env_and_leaves_the_other_running():
    cut, whole = (as_columnar(gym.make_vec("CartPole-v1", 2)) for _ in range(2))
    for envs in (cut, whole):
        envs.reset(BOTH, seed=0)
        for _ in range(4):
            envs.step(ZEROS, BOTH)
    assert abs(cut.reset(BOTH[:1])[0]).max() <= 0.05
    assert cut.venv.steps.tolist() == [0, 4]
    assert cut.step(ZEROS, BOTH).obs[1].tolist() == whole.step(ZEROS, BOTH).obs[1].tolist()


def test_other_native_envs_refuse_a_partial_reset():
    envs = as_columnar(Clocks(2))
    envs.reset(BOTH)
    with pytest.raises(ValueError, match="only reset all"):
        envs.reset(BOTH[:1])


def test_normalisers_go_through_a_partial_reset_undisturbed():
    observations = wrappers.NormalizeObservation(SyncVectorEnv([lambda: Counter(9)] * 2))
    rewards = wrappers.NormalizeReward(observations, gamma=1)
    envs = as_columnar(rewards)
    transitions(envs, 2)
    first = envs.reset(BOTH[:1])[0]
    # Both envs have shown 0, 1 and 2.
    assert observations.obs_rms.count == pytest.approx(6, abs=1e-3)
    assert first.item() == pytest.approx(-1 / np.sqrt(2 / 3), abs=1e-3)
    assert rewards.accumulated_reward.tolist() == [0, 30] and observations.update_running_mean
    assert "reset" not in {**vars(observations), **vars(rewards)}
