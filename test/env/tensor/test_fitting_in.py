"""Tensor envs as Gymnasium's, under the checks, and Gymnasium's vector envs in tensors."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils import env_checker
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from rlkit.env import make_envs, to_gymnasium, to_gymnasium_vector
from rlkit.env.adapting import as_columnar
from rlkit.spaces import tree_map
from rlkit.testing import assert_close, check_env, compare_envs
from test.env.tensor.toys import Corridor, Counter, changed


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_single_view_passes_gymnasiums_checker():
    env = to_gymnasium("tensor:KeyDoor-v0", capture=False, render_mode="rgb_array")
    env_checker.check_env(env)


def test_a_copy_of_a_view_goes_on_alike_and_apart():
    env = to_gymnasium(Corridor, capture=False)
    env.reset(seed=0)
    twin = copy.deepcopy(env)
    assert_close(twin.step(1), env.step(1), rtol=0, atol=0)
    assert_close(twin.reset(), env.reset(), rtol=0, atol=0)


def test_vector_view_resets_in_the_next_step():
    envs = to_gymnasium_vector(Counter, 2, capture=False, stride=2.0)
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    envs.reset(seed=0)
    steps = [envs.step(np.array([1, 0])) for _ in range(6)]
    assert [step[0][0, 0] for step in steps] == [2, 4, 0, 2, 4, 0]
    assert [step[1][0] for step in steps] == [20, 40, 0, 20, 40, 0]
    assert [step[3][1] for step in steps] == [False] * 4 + [True, False]
    assert steps[1][4]["episode"]["r"][0] == 60


def test_vector_view_marks_infos_and_obeys_a_reset_mask():
    envs = to_gymnasium_vector(Corridor, 3, capture=False)
    first, info = envs.reset(seed=0)
    assert first in envs.observation_space and info["_action_mask"].all()
    obs, _ = envs.reset(options={"reset_mask": np.array([False, True, False])})
    assert (obs["seen"] == first["seen"]).all(axis=1).tolist() == [True, False, True]


def test_wrappers_go_around_each_row():
    wrappers = [{"wrapper": "FrameStackObservation", "stack_size": 2}]
    envs = make_envs(Counter, 1, wrappers=wrappers)
    envs.reset()
    envs.set_env_attr("stride", 0.5)
    envs.step([1])
    assert envs.step([1])[0].tolist() == [[[0.5], [1.0]]]
    assert as_columnar(envs).max_episode_steps == 5


def _leaky_step(self, state, action):
    count = state["count"] + action
    return {"count": count}, 0.0, (count >= 3).any().expand(len(count))


def _reads_values(self, state, action):
    return state, 0.0, state["count"] > len(state["count"][action == 1]) + 100


@pytest.mark.parametrize(
    ("members", "severity", "words"),
    [
        ({"step": _leaky_step}, "error", "leaks into another through `step`"),
        ({"observe": lambda _, s: s["count"].cumsum(0)[:, None]}, "error", "through `observe`"),
        ({"reset": lambda _, n: {"count": torch.rand(1).expand(n)}}, "warning", "once for all"),
        ({"step": lambda _, s, a: (s, 1.0 if a else 0.0, False)}, "error", "torch.where"),
        ({"step": _reads_values}, "warning", "`step` will be slow"),
    ],
)
def test_check_env_finds_what_one_row_would_hide(members, severity, words):
    finding, *_ = check_env(changed(**members), steps=20).findings
    assert finding.severity == severity and words in finding.message


def test_noise_is_no_leak():
    report = check_env(Corridor, steps=30)
    assert not report.findings, report


def test_a_curriculum_that_outlasts_episodes_is_no_fault_of_seeding():
    def step(self, state, action):
        self.stride *= 1.5
        return Counter.step(self, state, action)

    report = check_env(changed(per_env=("stride",), step=step), steps=10)
    assert report.ok, report


class PythonCounter(gymnasium.Env):
    observation_space, action_space = Counter.observation_space, Counter.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self.count, self.steps = self.count + action, self.steps + 1
        return np.float32([self.count]), 10 * self.count, self.count >= 3, self.steps == 5, {}


@pytest.mark.parametrize(
    ("members", "checks"),
    [
        ({}, []),
        ({"stride": 0.99}, ["state", "obs", "reward", "terminated"]),
        ({"max_episode_steps": 6}, ["time limit"]),
        ({"reset": lambda _, n: {"count": (torch.rand(n) < 0.3).float()}}, ["reset"]),
        ({"action_masks": lambda _, s: torch.ones(len(s["count"]), 2)}, ["info"]),
        ({"action_space": gymnasium.spaces.Discrete(3)}, ["spaces"]),
    ],
)
def test_comparison_names_what_differs(members, checks):
    twin = changed(**members)
    report = compare_envs(PythonCounter, twin, lambda env: {"count": env.count}, steps=60)
    assert [finding.check for finding in report.findings] == checks


class InTensors(VectorWrapper):
    def reset(self, **kwargs):
        return tuple(tree_map(torch.tensor, part) for part in self.env.reset(**kwargs))

    def step(self, actions):
        obs, *others = (tree_map(torch.tensor, part) for part in self.env.step(actions.numpy()))
        return obs.requires_grad_(), *others


class SameStep(VectorEnv):
    """As GPU simulators are: it reuses its tensors, and batches the final observations."""

    num_envs, metadata = 2, {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space = gymnasium.spaces.Dict(count=Counter.observation_space)
    single_action_space = Counter.action_space

    def reset(self, *, seed=None, options=None):
        self.count = torch.zeros(2, 1)
        return {"count": self.count}, {}

    def step(self, actions):
        final = self.count.add_(actions.unsqueeze(1)).clone()
        done = final[:, 0] >= 2
        self.count[done] = 0
        return (
            {"count": self.count},
            final[:, 0],
            done,
            done & False,
            {"final_obs": {"count": final}},
        )


def test_a_vector_env_in_tensors_gives_arrays():
    ids, actions = np.arange(2), np.array([1, 0])
    envs = as_columnar(InTensors(to_gymnasium_vector(Counter, 2, capture=False)))
    envs.reset(ids)
    step = envs.step(actions, ids)
    assert step.obs.tolist() == [[1], [0]] and step.rew.tolist() == [10, 0]
    envs = as_columnar(SameStep())
    first, _ = envs.reset(ids)
    steps = [envs.step(actions, ids) for _ in range(3)]
    assert [step.obs["count"][0, 0] for step in steps] == [1, 2, 1] and not first["count"].any()
    assert [step.terminated[0] for step in steps] == [False, True, False]
