"""Action masks are obeyed or refused, wherever they are and whatever the action space."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import rlkit
from rlkit.data import Batch
from rlkit.errors import UnsupportedSpaceError
from rlkit.nn.distributions import ActionValues, Categorical, Combinations
from rlkit.policy import DQN, PPO, SAC, BasePolicy
from rlkit.spaces import ActionCodec
from test.policy.support import collector_for, make, train

X = Box(-1, 1, (2,), np.float32)
GRID = Box(np.array([1, -1]), np.array([3, 2]), dtype=np.int32)


def nested(path, value, beside, group=dict):
    for key in reversed(path[1:]):
        value = group({key: value})
    return group({**beside, path[0]: value})


class Masked(gymnasium.Env):
    """Shows a new mask of that shape in that place, and counts the actions that it forbids."""

    def __init__(self, action_space, place, shape, other="x"):
        self.action_space, self.shape, self.other = action_space, shape, other
        self.root, *self.path = place.split(".")
        in_obs = nested(self.path, MultiBinary(shape), {other: X}, Dict)
        self.observation_space = in_obs if self.root == "obs" else X
        self.illegal = self.steps = 0

    def observe(self):
        self.mask = self.np_random.random(self.shape) < 0.2
        rows = self.mask if self.shape == (2, 4) else self.mask.reshape(1, -1)
        rows[np.arange(len(rows)), self.np_random.integers(min(3, rows.shape[1]))] = True
        if self.shape == (2, 4):
            self.mask[0, 3] = False
        x, flags = np.zeros(2, np.float32), self.mask.astype(np.int8)
        if self.root == "obs":
            return nested(self.path, flags, {self.other: x}), {}
        return x, nested(self.path, flags, {})

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action)
        option = np.ravel(action - getattr(self.action_space, "low", 0))
        legal = self.mask[[0, 1], option].all() if self.shape == (2, 4) else self.mask[*option]
        self.illegal += not legal
        self.steps += 1
        obs, info = self.observe()
        return obs, 0.0, self.steps % 5 == 0, False, info


def play(env, cls=PPO, **settings):
    """Warm-up, training, evaluation and `act`. Gives the policy."""
    policy = make(cls, env.observation_space, env.action_space, **settings)
    collector = collector_for(policy, lambda: env, num_envs=1)
    collector.collect(n_step=16, random=True)
    collector.reset_buffer()
    train(policy, 2, collector)
    collector.policy = policy.evaluator()
    collector.collect(n_step=8)
    for _ in range(4):
        obs, info = env.reset()
        env.step(policy.act(obs, info=info, deterministic=False)[0])
    return policy


@pytest.mark.parametrize(
    "place",
    [
        *("info.mask", "info.legal_action_mask", "info.avail_actions", "info.agent.action_mask"),
        *("obs.action_masks", "obs.legal_actions", "obs.board.now.action_mask"),
    ],
)
def test_a_mask_under_a_usual_name_is_obeyed(place):
    play(env := Masked(Discrete(4), place, (4,)))
    assert env.steps == 60 and env.illegal == 0


def test_mask_is_an_action_mask_beside_obs_alone():
    play(env := Masked(Discrete(4), "obs.mask", (4,), other="obs"))
    assert env.illegal == 0


@pytest.mark.parametrize("place", ["obs.mask", "info.agent.mask", "info.invalid_action_mask"])
def test_the_user_is_asked_about_what_only_might_be_a_mask(place):
    with pytest.raises(ValueError, match=f'mask_key="{place}".*mask_key="none"'):
        play(Masked(Discrete(3), place, (3,)))
    play(env := Masked(Discrete(3), place, (3,)), mask_key=place)
    assert env.illegal == 0
    play(env := Masked(Discrete(3), place, (3,)), mask_key="none")
    assert env.illegal > 10


def test_padding_that_cannot_be_an_action_mask_is_only_observed():
    obs = {"x": np.zeros((1, 2)), "mask": np.array([[1, 1, 0]])}
    assert ActionCodec(Discrete(4)).find_mask(obs) is None
    assert ActionCodec(X).find_mask(obs, {"mask": obs["mask"]}) is None


def test_a_place_that_the_env_does_not_fill_is_refused():
    with pytest.raises(ValueError, match=r"gave no info\['maks'\]"):
        play(Masked(Discrete(3), "info.legal", (3,)), mask_key="info.maks")
    with pytest.raises(ValueError, match="mask_key must be"):
        make(PPO, mask_key="legal")


@pytest.mark.parametrize(
    ("space", "info", "message"),
    [
        (Discrete(2), {"legal_actions": [[0, 1]]}, "or the actions themselves"),
        (Discrete(4), {"legal_actions": [[0, 3]]}, "one flag per option"),
        (Discrete(3), {"legal_actions": [[0, 1, 2]]}, "holds 2"),
        (MultiDiscrete([3, 4]), {"action_mask": np.ones((1, 4, 3))}, r"shape \(3, 4\)"),
        (MultiBinary(2), {"action_mask": [[1, 0]]}, "no choice to mask"),
        (X, {"action_mask": [[1, 0]]}, "no choice to mask"),
    ],
)
def test_a_mask_that_cannot_be_obeyed_is_refused(space, info, message):
    with pytest.raises((ValueError, UnsupportedSpaceError), match=message):
        ActionCodec(space).find_mask(None, {key: np.array(value) for key, value in info.items()})


def test_two_masks_side_by_side_are_asked_about():
    mask = {"action_mask": np.ones((1, 3))}
    with pytest.raises(ValueError, match="could each be"):
        ActionCodec(Discrete(3)).find_mask({"mine": mask, "theirs": mask})


@pytest.mark.parametrize("cls", [PPO, DQN])
@pytest.mark.parametrize(
    ("space", "place", "shape"),
    [
        (GRID, "obs.action_mask", (3, 4)),
        (Box(0, 3, (2,), np.int16), "obs.action_mask", (2, 4)),
        (MultiDiscrete([3, 4]), "info.action_mask", (3, 4)),
        (MultiDiscrete([3, 2, 3]), "info.action_mask", (3, 2, 3)),
    ],
)
def test_joint_masks_and_masks_of_an_integer_box_are_obeyed(cls, space, place, shape):
    play(env := Masked(space, place, shape), cls)
    assert env.illegal == 0


def test_an_integer_box_whose_mask_is_in_info_needs_its_place_named():
    with pytest.raises(UnsupportedSpaceError, match=r'mask_key="info\.action_mask"'):
        play(Masked(GRID, "info.action_mask", (3, 4)))
    play(env := Masked(GRID, "info.action_mask", (3, 4)), mask_key="info.action_mask")
    assert env.illegal == 0


def test_a_masked_integer_box_has_no_spread_to_set():
    with pytest.raises(ValueError, match="log_std has no effect"):
        play(Masked(GRID, "obs.action_mask", (3, 4)), log_std=-1.0)


def test_an_algorithm_that_cannot_obey_names_those_that_can():
    with pytest.raises(UnsupportedSpaceError, match=r"mask makes it a MultiDiscrete.*ppo"):
        play(Masked(GRID, "obs.action_mask", (3, 4)), SAC)


def test_a_joint_mask_renormalises_the_product_of_the_choices():
    scores = torch.tensor([[[1.0, 3.0, 0.0], [1.0, 2.0, 4.0]]]).log()
    legal = Combinations(torch.tensor([[1, 0, 1, 1, 0, 0]]).bool(), (2, 3))
    actions = torch.tensor([[[0, 0]], [[0, 2]], [[1, 0]]])
    choices, values = Categorical(scores, legal, (2,)), ActionValues(scores, legal, (2,))
    chances = [float(choices.log_prob(act).exp()) for act in actions]
    assert chances == pytest.approx([1 / 8, 4 / 8, 3 / 8])
    assert choices.mode().tolist() == values.mode().tolist() == [[0, 2]]
    assert values.of(actions[2]).exp().tolist() == [pytest.approx([3, 1])]
    assert float(values.log_prob(actions[0], 0.3).exp()) == pytest.approx(0.1)


@pytest.mark.parametrize("place", ["obs.view.action_mask", "info.action_mask"])
def test_a_joint_mask_is_captured_and_exported(place, tmp_path):
    env = Masked(GRID, place, (3, 4))
    policy = play(env, mask_key=place, capture=place.startswith("obs"))
    if policy.capture:
        assert all(how.startswith("native") for how in policy.capture_report().values())
    rlkit.export(policy, tmp_path / "policy.pt2")
    obs, _ = env.reset()
    inputs = {"obs": obs, "mask": env.mask.ravel()}
    if env.root == "obs":
        inputs = {"obs.view.action_mask": obs["view"]["action_mask"], "obs.x": obs["x"]}
    program = torch.export.load(tmp_path / "policy.pt2").module()
    outputs = program({name: torch.tensor(value)[None] for name, value in inputs.items()})
    env.step(outputs["action"][0].numpy())
    assert env.illegal == 0


@pytest.mark.parametrize("name", ["Minesweeper-v0", "Tetris-v0", "BinPack-v2"])
def test_envpools_puzzles_get_only_legal_moves(name):
    pytest.importorskip("envpool")
    envs = rlkit.env.make_envs(f"envpool:{name}", 2, seed=0)
    policy = make(PPO, envs.single_observation_space, envs.single_action_space)
    collector = rlkit.data.Collector(policy, envs, policy.make_buffer(8), seed=0)
    collector.collect(n_step=8, random=True)
    collector.collect(n_step=8)
    batch = collector.buffer[:]
    assert batch.obs.action_mask[np.arange(len(batch)), *batch.act.T].all()
    assert np.isfinite(list(policy.update(collector.buffer).values())).all()


class Orders(BasePolicy):
    def forward(self, batch, state=None):
        return Batch(act=batch.obs[:, :1] * 10_000)


def test_policies_of_version_1_act_as_they_were_trained(tmp_path):
    def load(name, **objects):
        old = rlkit.load_policy(Path(__file__).parent / "version_1" / f"{name}.ckpt", **objects)
        old.save(tmp_path / "again.ckpt")
        return rlkit.load_policy(tmp_path / "again.ckpt", **objects)

    x = np.array([1.0, 0.0])
    padded = [{"x": x, "mask": mask} for mask in np.eye(3)]
    assert load("padding").act(padded)[0].tolist() == [0, 1, 2]
    assert load("other_name").act(x, info={"legal_action_mask": [1, 0, 0]})[0] == 2
    only_a_corner = {"x": np.zeros(2), "action_mask": np.eye(3, 4, 3)}
    assert load("integer_box").act(only_a_corner)[0].tolist() == [1, 2]
    assert load("scripted", algorithm=Orders).act(x / 2)[0] == 1
