"""Tensor envs behind `make_envs` and a collector."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit.data import Collector, VectorReplayBuffer
from rlkit.env import TensorEnv, make_envs
from rlkit.errors import UnsupportedSpaceError
from rlkit.policy import PPO
from rlkit.testing import assert_close
from test.env.tensor.toys import Corridor, Counter, changed


def collected(env, capture, *amounts, **options):
    envs = make_envs(env, 3, seed=0, capture=capture)
    spaces = envs.single_observation_space, envs.single_action_space
    policy = PPO(observation_space=spaces[0], action_space=spaces[1], seed=0, capture=False)
    buffer = VectorReplayBuffer(600, 3)
    collector = Collector(policy, envs, buffer, exploration_noise=True, seed=0, **options)
    for amount in amounts:
        collector.collect(**amount)
    return envs, buffer[buffer.sample_indices(0)]


def test_importing_the_package_imports_no_torch():
    code = "import sys, rlkit.env; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_transitions_have_the_true_final_observation_and_the_time_limit():
    _, rows = collected(Counter, True, {"n_step": 150})
    np.testing.assert_array_equal(rows.obs_next[:, 0], rows.obs[:, 0] + rows.act)
    np.testing.assert_array_equal(rows.rew, 10 * rows.obs_next[:, 0])
    np.testing.assert_array_equal(rows.terminated, rows.obs_next[:, 0] == 3)
    assert rows.terminated.any() and (rows.truncated & ~rows.terminated).any()
    for own in np.split(np.arange(150), 3):
        length, count = 0, 0
        for row in own:
            assert rows.obs[row, 0] == count and rows.truncated[row] == (length == 4)
            length, count = (0, 0) if rows.done[row] else (length + 1, rows.obs_next[row, 0])


def test_captured_and_eager_envs_store_the_same_transitions():
    amounts = {"n_step": 90}, {"n_episode": 5}, {"n_step": 30}
    (envs, rows), (eager, expected) = (collected(Corridor, x, *amounts) for x in (True, False))
    assert all(report.startswith("native") for report in envs.capture_report().values())
    assert all(report.startswith("eager") for report in eager.capture_report().values())
    assert_close(rows, expected, atol=1e-6)
    assert rows.mask[np.arange(len(rows)), rows.act].all() and not rows.mask.all()
    assert sum(envs.get_env_attr("wins")) == rows.info.is_success.sum() > 0


def test_envs_that_a_step_leaves_out_stand_still():
    envs = make_envs(Corridor, 3, seed=0, capture=False)
    envs.reset()
    envs.state["at"].copy_(torch.tensor([4, 0, 2]))
    assert envs.step([1], id=[0])[2].tolist() == [True]
    obs, *_ = envs.step([1], id=[2])
    assert obs[0]["at"] == 3 and envs.state["at"].tolist() == [5, 0, 3]
    assert envs.get_env_attr("wins") == [1, 0, 0]
    envs.reset(id=0)
    assert envs.state["at"].tolist()[1:] == [0, 3]


def test_a_seed_fixes_the_episodes_and_spares_the_global_generator():
    before = torch.get_rng_state()
    firsts = [make_envs("tensor:CartPole", 4, seed, capture=False).reset()[0] for seed in (0, 0, 1)]
    assert torch.equal(torch.get_rng_state(), before)
    np.testing.assert_array_equal(firsts[0], firsts[1])
    assert len(np.unique([firsts[0], firsts[2]])) == 32


def test_a_state_may_swap_its_parts():
    def step(self, state, action):
        return {"count": state["other"], "other": state["count"]}, 0.0, False

    swapping = changed(
        reset=lambda _, n: {"count": torch.zeros(n), "other": torch.ones(n)}, step=step
    )
    envs = make_envs(swapping, 1)
    envs.reset()
    assert [envs.step([0])[0].item() for _ in range(6)] == [1, 0, 1, 0, 1, 0]


def test_attributes_change_compiled_envs():
    envs = make_envs(Counter(stride=0.5), 2)
    envs.reset()
    for stride, count in ((None, 0.5), (0.25, 0.75), (1, 1.75)):
        if stride is not None:
            envs.set_env_attr("stride", stride)
        assert envs.step([1, 0])[0].tolist() == [[count], [0]]
    with pytest.raises(ValueError, match="per_env"):
        envs.set_env_attr("stride", 2.0, id=0)


@pytest.mark.parametrize("first", [1.0, torch.tensor(1.0)])
def test_a_curriculum_that_keeps_changing_stays_compiled(first):
    env = changed(stride=first)
    envs = make_envs(env, 1)
    for level in range(1, 13):
        envs.set_env_attr("stride", level / 16)
        envs.reset()
        assert envs.step([1])[0].item() == level / 16
    assert envs.capture_report()["step"].startswith("native") and env.stride == 1


def test_an_env_can_be_or_hold_a_module():
    class Learnt(torch.nn.Module, Counter):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(1, 1, bias=False)
            torch.nn.init.constant_(self.model.weight, 0.5)

        def step(self, state, action):
            return {"count": state["count"] + self.model(action[:, None].float())[:, 0]}, 0, False

    envs = make_envs(Learnt, 2, capture=False)
    envs.reset()
    assert envs.step([1, 0])[0].tolist() == [[0.5], [0]]


def test_each_env_can_have_its_own_value_of_an_attribute():
    envs = make_envs(Counter, 3, env_kwargs={"per_env": ["stride"]}, capture=False)
    envs.reset()
    envs.set_env_attr("stride", [0.25, 0.5, 1.0])
    envs.set_env_attr("stride", 2.0, id=2)
    assert envs.step([1, 1, 1])[0][:, 0].tolist() == envs.get_env_attr("stride") == [0.25, 0.5, 2]
    with pytest.raises(ValueError, match="one for each of the 3 envs"):
        envs.set_env_attr("stride", [1.0, 2.0])
    with pytest.raises(ValueError, match="Write the first value as a float"):
        make_envs(Corridor).set_env_attr("wins", 0.5)


def test_nested_spaces_come_as_dicts_and_tuples():
    class Echo(TensorEnv):
        action_space = observation_space = spaces.Tuple(
            [spaces.Discrete(3, start=1), spaces.Dict(push=spaces.Box(-1, 1, (2,)))]
        )

        def reset(self, num_envs):
            return {"choice": torch.ones(num_envs).long(), "push": torch.zeros(num_envs, 2)}

        def observe(self, state):
            return state["choice"], {"push": state["push"]}

        def step(self, state, action):
            return {"choice": action[0], "push": action[1]["push"]}, 0, False

    envs = make_envs(Echo, 2, capture=False)
    envs.reset()
    actions = [(3, {"push": np.float32([0.5, -1])}), (2, {"push": np.float32([0, 1])})]
    assert_close(list(envs.step(actions)[0]), actions)
    _, rows = collected(Echo, False, {"n_step": 6})
    assert set(rows.obs_next["0"]) <= {1, 2, 3}


def _counts(self, state, action):
    self.steps = 1
    return state, 0.0, False


def _branches(self, state, action):
    return state, 1.0 if action == 1 else 0.0, False


def _stepping(result):
    return {"step": lambda self, s, a: result(s, a)}


MISTAKES = {
    "Return only the state": {"reset": lambda self, n: (torch.zeros(n), {})},
    "one row for each of the 3 envs": {"reset": lambda self, n: {"count": torch.zeros(1)}},
    "as a ndarray. Make it a tensor": {"reset": lambda self, n: {"count": np.zeros(n)}},
    "other results from the same seed": {
        "reset": lambda self, n: {"count": torch.tensor(np.random.default_rng().random(n))}
    },
    "draws from a global generator": _stepping(lambda s, a: (s, 0.0, np.random.rand() < 1e-9)),
    "seeds PyTorch": _stepping(lambda s, a: (s, 0.0, not torch.manual_seed(0))),
    r"obs of shape \[3\], but observation_space asks for \[3, 1\]": {
        "observe": lambda self, state: state["count"]
    },
    "as torch.float32, but observation_space has torch.int64": {
        "observation_space": spaces.MultiDiscrete([4])
    },
    "observation_space is None": {"observation_space": None},
    "tensors have fixed shapes": {"observation_space": spaces.Text(3)},
    "comes from `observe`": _stepping(lambda s, a: (s, a, a > 0, a > 0, {})),
    r"with the keys \[\]": _stepping(lambda s, a: ({}, 0.0, False)),
    r"\['count'\] as torch.int64": _stepping(lambda s, a: ({"count": a}, 0.0, False)),
    "needs a `dim`": _stepping(lambda s, a: (s, a.sum(), False)),
    "broadcast to": _stepping(lambda s, a: (s, a + a[:, None], False)),
    "terminated as torch.int64": _stepping(lambda s, a: (s, 0.0, a)),
    "method action_masks": _stepping(lambda s, a: (s, 0.0, False, {"action_mask": a})),
    "changes self.steps": {"step": _counts},
    "torch.where": {"step": _branches},
    "its state needs 'turn'": {"agents": ("a", "b")},
    "device is cuda, but rlkit sets that": {"device": "cuda"},
    "Give it a first value": {"per_env": ("speed",)},
    "max_episode_steps": {"max_episode_steps": 0},
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_in_an_env_is_named(words):
    kinds = TypeError, ValueError, RuntimeError, AttributeError, UnsupportedSpaceError
    with pytest.raises(kinds, match=words):
        envs = make_envs(changed(**MISTAKES[words]), 3)
        envs.reset()
        envs.step([1, 1, 0])


@pytest.mark.parametrize(
    ("kept", "use", "words"),
    [
        (torch.zeros(2), lambda kept: kept.add_(1), "changes"),
        (np.zeros(2), lambda kept: kept.fill(1), "changes"),
        ({"steps": [0]}, lambda kept: kept["steps"].__setitem__(0, 1), "changes"),
        (torch.Generator(), lambda kept: torch.rand(1, generator=kept), "draws from"),
        (np.random.default_rng(0), lambda kept: kept.random(), "draws from"),
    ],
)
def test_a_change_in_place_is_refused_before_it_shows_in_the_results(kept, use, words):
    def step(self, state, action):
        use(self.kept)
        return state, 0.0, False

    envs = make_envs(changed(kept=kept, step=step), 3, capture=False)
    envs.reset()
    with pytest.raises(ValueError, match=f"step {words} self.kept"):
        envs.step([1, 1, 0])


def test_a_whole_number_for_a_float_attribute_stays_a_float():
    env = changed(speed=0.5, per_env=("speed",), device="cpu")
    envs = make_envs(env, 2, env_kwargs={"speed": 1}, capture=False)
    envs.set_env_attr("speed", 0.25, id=1)
    assert envs.get_env_attr("speed") == [1, 0.25]


def test_frames_that_a_video_would_garble_are_refused():
    envs = make_envs(changed(render=lambda self, state: torch.rand(2, 8, 8, 3)), 2, capture=False)
    with pytest.raises(ValueError, match=r"render returned float32 of shape \[2, 8, 8, 3\]"):
        envs.render()


def test_bad_input_is_refused():
    envs = make_envs(Counter, 2, capture=False)
    envs.reset()
    for actions, words in (([0, 2], "action 2"), ([0.5, 0], "action 0.5"), ([0], "1 actions")):
        with pytest.raises(ValueError, match=words):
            envs.step(actions)
    with pytest.raises(ValueError, match="Did you mean 'tensor:CartPole-v1'"):
        make_envs("tensor:Cartpole-v1")
    with pytest.raises(TypeError, match="Did you mean 'stride'"):
        make_envs(Counter, env_kwargs={"strid": 2})
    with pytest.raises(ValueError, match="takes no wait_num"):
        make_envs(Counter, wait_num=1)
