import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from rlkit.env import DummyVectorEnv, ShmemVectorEnv, SubprocVectorEnv, make_envs
from rlkit.env.adapting import as_columnar
from rlkit.seeding import derive_seed
from test.env.toys import Counter, Scripted, episode, transitions

BOTH = np.arange(2)


def two_to_a_worker(env_fns, **kwargs):
    return SubprocVectorEnv(env_fns, envs_per_worker=2, **kwargs)


@pytest.fixture(params=[DummyVectorEnv, SubprocVectorEnv, ShmemVectorEnv, two_to_a_worker])
def vector(request):
    made = []

    def make(env_fns, **kwargs):
        made.append(request.param(env_fns, **kwargs))
        return made[-1]

    yield make
    for envs in made:
        envs.close()


def test_rows_follow_the_order_of_ids_and_other_envs_stay_put(vector):
    envs = vector([lambda n=n: Counter(n) for n in (1, 2, 3)])
    obs, infos = envs.reset()
    assert obs.tolist() == [[0], [0], [0]] and list(infos) == [{"t": 0}] * 3
    obs, rew, terminated, truncated, infos = envs.step([0, 0], id=[2, 0])
    assert obs.tolist() == [[1], [1]] and obs.dtype == np.float32
    assert rew.tolist() == [10, 10] and rew.dtype == np.float64
    assert terminated.tolist() == [False, True] and truncated.tolist() == [False, False]
    assert list(infos) == [{"t": 1, "env_id": 2}, {"t": 1, "env_id": 0}]
    assert envs.get_env_attr("t") == [1, 0, 1]
    assert envs.reset(0, options={"start": 5})[0].tolist() == [[5]]
    assert len(envs) == envs.env_num == 3 and envs.single_action_space == spaces.Discrete(2)


def test_two_episodes_are_six_transitions(vector):
    assert transitions(vector([Counter, lambda: Counter(2)]), 6) == [episode(3) * 2, episode(2) * 3]


def test_single_env_is_adapted():
    assert transitions(Counter(), 6) == [episode(3) * 2]


def test_seed_gives_env_i_the_seed_plus_i_and_seeds_its_actions(vector):
    envs = vector([lambda: gym.make("CartPole-v1")] * 2)
    expected = [gym.make("CartPole-v1").reset(seed=seed)[0].tolist() for seed in (5, 6)]
    assert envs.seed(5) == [5, 6]
    assert envs.reset()[0].tolist() == expected
    assert envs.reset()[0].tolist() != expected
    assert envs.reset(seed=5)[0].tolist() == expected
    envs.seed([6, 5])
    assert envs.reset()[0].tolist() == expected[::-1]
    twin = spaces.Discrete(2, seed=derive_seed(6, "action space"))
    assert [envs.action_space[0].sample() for _ in range(30)] == [twin.sample() for _ in range(30)]


@pytest.mark.parametrize("vectorize", ["subprocess", "shmem"])
def test_workers_give_the_same_data_as_one_process(vectorize):
    def run(how):
        with make_envs(
            "Pendulum-v1", 3, 1, vectorize=how, env_kwargs={"max_episode_steps": 7}
        ) as e:
            return transitions(e, 20, lambda ids: np.array([s.sample() for s in e.action_space]))

    assert run(vectorize) == run("dummy")


def test_attributes_reach_the_env_under_its_wrappers(vector):
    envs = vector([lambda: gym.make("CartPole-v1")] * 2)
    envs.set_env_attr("gravity", 0.0, id=1)
    assert envs.get_env_attr("gravity") == [9.8, 0.0]
    assert [env.gravity for env in envs.get_env_attr("unwrapped")] == [9.8, 0.0]
    assert as_columnar(envs).max_episode_steps == 500
    with pytest.raises(AttributeError, match="gravy"):
        envs.get_env_attr("gravy")


def reusing(shared_array):
    obs, info = {"x": shared_array}, {"deep": {"x": shared_array}, "log": []}

    def observe(t):
        shared_array[:] = t
        info["log"][:] = [f"step {t}"]
        return obs

    return lambda: Scripted(observe, lambda t: info, length=9)


@pytest.mark.parametrize("size", [1, 5000])
def test_reused_arrays_and_dicts_keep_the_value_of_each_step(vector, size):
    envs = vector([reusing(np.zeros(size))] * 2)
    envs.reset()
    envs.step([0], 1)
    public = envs.step([0, 0])
    step = as_columnar(envs).step(np.zeros(2, int), BOTH)
    envs.reset()
    assert [obs["x"][-1] for obs in public[0]] == [1, 2]
    assert [(i["deep"]["x"][-1], i["log"]) for i in public[4]] == [(1, ["step 1"]), (2, ["step 2"])]
    assert step.obs["x"][:, -1].tolist() == step.info["deep"]["x"][:, -1].tolist() == [2, 3]
    assert list(step.info["log"]) == [["step 2"], ["step 3"]]


def test_single_env_that_reuses_its_array_keeps_its_final_observation():
    array = np.zeros(1)
    env = Scripted(lambda t: array.__setitem__(0, t) or array)
    assert transitions(env, 6) == [episode(3) * 2]


def test_env_that_changes_its_action_does_not_change_the_callers():
    class Doubling(Counter):
        def step(self, action):
            action *= 2
            return super().step(action)

    env, actions = as_columnar(Doubling()), np.ones((1, 2))
    env.reset(BOTH[:1])
    env.step(actions, BOTH[:1])
    assert actions.tolist() == [[1, 1]]


def test_observation_of_a_new_shape_or_dtype_comes_through_as_it_is(vector):
    values = [np.zeros(9000, np.uint8), np.full(1, 7, np.uint8), np.full(9000, 300.5)]
    space = spaces.Box(0, 255, (9000,), np.uint8)
    envs = vector([lambda: Scripted(values.__getitem__, space=space)] * 2)
    envs.reset()
    assert envs.step([0], 0)[0].tolist() == [[7]]
    ragged = as_columnar(envs).step(np.zeros(2, int), BOTH).obs
    assert ragged.dtype == object and ragged[1].tolist() == [7]
    assert ragged[0].dtype == np.float64 and (ragged[0] == values[2]).all()


def test_info_gaps_are_zero_or_none_but_never_forbid_anything(vector):
    full = {"n": 2, "x": 1, "s": "a", "action_mask": np.int8([0, 1]), "training_enabled": False}
    envs = vector(
        [lambda: Scripted(info=lambda t: full), lambda: Scripted(info=lambda t: {"x": 2.5})]
    )
    _, info = as_columnar(envs).reset(BOTH)
    assert {key: value.tolist() for key, value in info.items()} == {
        "n": [2, 0],
        "x": [1, 2.5],
        "s": ["a", None],
        "action_mask": [[0, 1], [1, 1]],
        "training_enabled": [False, True],
        "env_id": [0, 1],
    }


class Graph:
    def __init__(self):
        self.nodes = []


class Sloppy:
    """No base class, no spaces, a graph that it changes, a vector reward and itself in info."""

    def reset(self):
        self.graph = Graph()
        return self.graph, {}

    def step(self, action):
        self.graph.nodes.append(action)
        return self.graph, [1, 2], 0, np.False_, {"env": self}


def test_sloppy_env_runs(vector):
    envs = as_columnar(vector([Sloppy] * 2))
    assert envs.observation_space is envs.action_space is envs.max_episode_steps is None
    first, _ = envs.reset(BOTH)
    step = envs.step(np.array([0.5, 1.5]), BOTH)
    envs.step(np.array([0.5, 1.5]), BOTH)
    assert [g.nodes for g in first] == [[], []] and [g.nodes for g in step.obs] == [[0.5], [1.5]]
    assert step.rew.tolist() == [[1, 2], [1, 2]] and step.terminated.dtype == bool
    assert all(isinstance(env, Sloppy) for env in step.info["env"])


@pytest.mark.parametrize("overridden", [False, True])
def test_nested_actions_and_observations_keep_structure_and_dtype(overridden):
    class Echo(gym.Env):
        observation_space = action_space = spaces.Tuple((spaces.Discrete(3), spaces.Box(0, 1, ())))

        def reset(self):
            return (0, np.float32(0)), {}

        def step(self, action):
            return action, 0.0, False, False, {"tuple": type(action) is tuple}

    class Subclass(DummyVectorEnv):
        def step(self, action, id=None):
            return super().step(action, id)

    envs = as_columnar((Subclass if overridden else DummyVectorEnv)([Echo] * 2))
    envs.reset(BOTH)
    step = envs.step({"0": np.array([2, 1]), "1": np.float32([0.5, 0.25])}, BOTH)
    assert step.obs["0"].tolist() == [2, 1] and step.obs["0"].dtype == np.int64
    assert step.obs["1"].tolist() == [0.5, 0.25] and step.obs["1"].dtype == np.float32
    assert step.info["tuple"].all()


def test_old_api_is_named_with_its_remedy(vector):
    class OldStep(Counter):
        def step(self, action):
            return self.observe(), 0.0, False, {}

    class OldReset(Counter):
        def reset(self):
            return np.zeros(2)

    envs = vector([OldStep, OldReset])
    envs.reset(0)
    with pytest.raises(TypeError, match=r"env 0 .*old four-value step.*terminated, truncated"):
        envs.step([0], 0)
    with pytest.raises(TypeError, match=r"env 1 did not return \(obs, info\)"):
        envs.reset(1)
    with pytest.raises(TypeError, match="env 1 takes no seed"):
        envs.reset(1, seed=0)


def test_bad_calls_are_refused_before_any_env_moves(vector):
    envs = vector([Counter] * 2)
    envs.reset()
    for action, ids, error in [
        ([0], None, ValueError),
        ([0], 2, IndexError),
        ([0], -1, IndexError),
        ([0, 0], [1, 1], ValueError),
        ([0, 0], [True, False], TypeError),
        (None, None, TypeError),
        (0, 0, TypeError),
    ]:
        with pytest.raises(error):
            envs.step(action, ids)
    with pytest.raises(ValueError, match="3 seeds for 2 envs"):
        envs.seed([1, 2, 3])
    assert envs.get_env_attr("t") == [0, 0]
    envs.close()
    with pytest.raises(ValueError, match="closed"):
        envs.step([0, 0])


def test_bad_constructor_arguments_are_refused():
    env = Counter()
    for make, error, message in [
        (lambda: DummyVectorEnv([]), ValueError, "empty"),
        (lambda: DummyVectorEnv([env]), TypeError, "functions"),
        (lambda: DummyVectorEnv([lambda: None]), TypeError, "not an env"),
        (lambda: DummyVectorEnv([lambda: env] * 2), ValueError, "same env object"),
        (lambda: DummyVectorEnv([Counter], wait_num=2), ValueError, "wait_num"),
        (lambda: SubprocVectorEnv([lambda: env] * 2, envs_per_worker=2), ValueError, "same env"),
        (lambda: SubprocVectorEnv([Counter], step_timeout=0), ValueError, "step_timeout"),
        (lambda: SubprocVectorEnv([Counter], context="thread"), ValueError, "context"),
        (lambda: as_columnar(Counter), TypeError, "make_envs"),
    ]:
        with pytest.raises(error, match=message):
            make()


def test_importing_envs_imports_no_heavy_library():
    code = "import sys, rlkit.env; print({'torch', 'numba', 'envpool'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
