"""The envs under `tensor:`, against Gymnasium's and against their rules."""

import itertools
import math

import numpy as np
import pytest
import torch

from rlkit.env import make_envs, tensor_env, tensor_ids
from rlkit.spaces import tree_map
from rlkit.testing import check_env, compare_envs


def _named(*names):
    return lambda env: dict(zip(names, env.state, strict=True))


def _pendulum(env):
    return {"angle": math.remainder(env.state[0], math.tau), "spin": env.state[1]}


# How to read the state, and a controller that reaches the goal, the walls and the top speed.
CLASSIC = {
    "CartPole-v1": (_named("x", "speed", "angle", "spin"), lambda o: int(o[2] + o[3] > 0.1)),
    "Pendulum-v1": (_pendulum, lambda o: np.float32([3 * np.sign(o[2])])),
    "Acrobot-v1": (
        _named("upper", "lower", "upper_spin", "lower_spin"),
        lambda o: 2 * int(o[5] > 0),
    ),
    "MountainCar-v0": (_named("x", "speed"), lambda o: 2 * int(o[1] > 0)),
    "MountainCarContinuous-v0": (_named("x", "speed"), lambda o: np.float32([1.5 * np.sign(o[1])])),
}


@pytest.mark.parametrize("name", CLASSIC)
@pytest.mark.parametrize("is_controlled", [False, True])
def test_classic_env_matches_gymnasiums_to_float32_rounding(name, is_controlled):
    state_of, act = CLASSIC[name]
    options = {"steps": 600, "act": act if is_controlled else None, "rtol": 2e-6, "atol": 4e-6}
    report = compare_envs(name, f"tensor:{name}", state_of, **options)
    assert report.ok, report
    assert report.episodes or not is_controlled


@pytest.mark.parametrize("name", tensor_ids.CLASSES)
def test_env_is_sound_compiles_and_draws(name):
    report = check_env(f"tensor:{name}", steps=30)
    assert not report.findings, report
    envs = make_envs(f"tensor:{name}", 2, seed=0, capture=False)
    envs.reset()
    first, _ = envs.render()
    assert first.dtype == np.uint8 and first.shape[2] == 3 and len(np.unique(first)) > 2


@pytest.mark.parametrize("name", tensor_ids.CLASSES)
def test_env_mixes_no_devices(name):
    env = tensor_env(f"tensor:{name}", device=torch.device("meta"))
    state = tree_map(lambda x: x.to("meta"), env.reset(3))
    action = torch.as_tensor(np.stack([env.action_space.sample()] * 3)).to("meta")
    state = env.step(state, action)[0]
    assert env.observe(state).is_meta and all(part.is_meta for part in state.values())


def _from(name, **state):
    envs = make_envs(name, 1, capture=False)
    envs.reset()
    for key, value in state.items():
        envs.state[key][0] = torch.tensor(value)
    return envs


def test_door_opens_only_with_the_key():
    envs = _from("tensor:KeyDoor", agent=[1, 1], key=[0, 1], door=[1, 2], goal=[1, 3])
    right, up, down = 1, 0, 2
    moves = [(right, [1, 1]), (up, [0, 1]), (up, [0, 1]), (right, [0, 1]), (down, [1, 1])]
    for action, place in [*moves, (right, [1, 2]), (up, [1, 2])]:
        _, rew, terminated, _, _ = envs.step([action])
        assert envs.state["agent"][0].tolist() == place and not (rew[0] or terminated[0])
    _, rew, terminated, _, infos = envs.step([right])
    assert rew[0] == 1 and terminated[0] and infos[0]["is_success"]


@pytest.mark.parametrize("size", [4, 7])
def test_every_room_can_be_solved(size):
    state = tensor_env("tensor:KeyDoor", size=size).reset(5000)
    agent, key, wall, goal = (state[name][:, 1] for name in ("agent", "key", "door", "goal"))
    assert ((agent < wall) & (key < wall) & (wall < goal) & (goal < size)).all()
    assert (state["agent"] != state["key"]).any(dim=1).all()
    assert wall.unique().tolist() == list(range(1, size - 1))


@pytest.mark.parametrize(
    ("before", "after", "reward", "is_over"),
    [  # x, y, dx, dy, paddle
        ((4, 5, 1, 1, 0), (5, 6, 1, 1), 0, False),
        ((9, 5, 1, 1, 0), (8, 6, -1, 1), 0, False),
        ((4, 4, 1, -1, 0), (5, 4, 1, 1), 1, False),
        ((4, 0, 1, -1, 0), (5, 0, 1, -1), 1, False),
        ((4, 8, 1, 1, 5), (5, 8, 1, -1), 0, False),
        ((4, 8, 1, 1, 4), (3, 8, -1, -1), 0, False),
        ((4, 8, 1, 1, 3), (5, 9, 1, 1), 0, True),
    ],
)
def test_breakout_follows_its_rules(before, after, reward, is_over):
    names = ("x", "y", "dx", "dy", "paddle")
    envs = _from("tensor:Breakout", **dict(zip(names, before, strict=True)))
    obs, rew, terminated, _, _ = envs.step([0])
    assert tuple(envs.state[name].item() for name in names[:4]) == after
    assert (rew[0], terminated[0]) == (reward, is_over)
    assert obs[0].sum(axis=(1, 2)).tolist() == [1, 1, 1, 30 - reward]
    assert obs[0, 1, after[1], after[0]] == 1


def test_breakout_rebuilds_a_cleared_wall():
    envs = _from("tensor:Breakout", x=4, y=8, dx=1, dy=1, paddle=4, bricks=False)
    envs.step([2])
    assert envs.state["bricks"].all()


def _has_line(cells):
    return any(
        all((row + n * down, column + n * right) in cells for n in range(4))
        for (row, column), (down, right) in itertools.product(
            cells, [(0, 1), (1, 0), (1, 1), (1, -1)]
        )
    )


def test_connect_four_agrees_with_a_naive_referee():
    count, rng = 60, np.random.default_rng(0)
    envs = make_envs("tensor:ConnectFour", count, capture=False)
    _, infos = envs.reset()
    discs, playing = [(set(), set()) for _ in range(count)], list(range(count))
    turn = 1
    while playing:
        turn = 1 - turn
        actions = [rng.choice(np.flatnonzero(info["action_mask"])) for info in infos]
        obs, rew, terminated, _, infos = envs.step(actions, playing)
        for row, (game, column) in enumerate(zip(playing, actions, strict=True)):
            taken = discs[game][0] | discs[game][1]
            discs[game][turn].add(cell := (5 - sum(c == column for _, c in taken), column))
            wins = _has_line(discs[game][turn])
            assert (rew[row, turn], rew[row, 1 - turn]) == (wins, -wins)
            assert terminated[row] == (wins or len(taken) == 41)
            assert set(zip(*obs[row, 1].nonzero(), strict=True)) == discs[game][turn]
            assert infos[row]["action_mask"][column] == (cell[0] > 0)
        playing, infos = np.array(playing)[~terminated].tolist(), infos[~terminated]
