"""Exported files act as `policy.act` does, in a process that cannot import rlkit."""

import functools
import importlib.util
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import rlkit
from rlkit.spaces import ActionCodec

STEPS, ROWS = 6, 5
SENSORS = {"pos": Box(-50, 150, (3,)), "cell": Discrete(4, start=-1)}
REPLAY = {"learning_starts": 16, "batch_size": 8, "buffer_size": 64, "train_every": 16}
MEMORY = {"normalize_obs": True, "memory_size": 8, "sequence_length": 2}
PREVIOUS = {"previous_action": True, "previous_reward": True}
# Algorithm, observation space, action space, the key of a mask in `info`, hyperparameters.
CASES = {
    "ppo": (
        "ppo",
        Dict({**SENSORS, "action_mask": MultiBinary(4)}),
        Discrete(4, start=2),
        None,
        {**MEMORY, "memory": "lstm"},
    ),
    "dqn": (
        "dqn",
        Dict(SENSORS),
        MultiDiscrete([2, 4]),
        "action_mask",
        {**MEMORY, **REPLAY, "memory": "gru", "dueling": True, "previous_action": True},
    ),
    "discrete sac": (
        "sac",
        Dict({**SENSORS, "mask": Box(0, 1, (3,))}),
        Discrete(3),
        None,
        {**MEMORY, **REPLAY, "memory": "gru", "mask_key": "obs.mask"},
    ),
    "sac": (
        "sac",
        Dict({**SENSORS, "speed": Box(-9, 3, (), np.float64)}),
        Box(np.float32([1, -4]), np.float32([3, 0])),
        None,
        {**MEMORY, **REPLAY, **PREVIOUS, "memory": "lstm"},
    ),
    "nested": (
        "ppo",
        Tuple((Box(0, 255, (8, 8, 3), np.uint8), Dict(grid=MultiDiscrete([2, 3], np.uint16)))),
        Dict(
            arm=Tuple((Box(-2, 5, (2, 2)), MultiDiscrete([3, 2], start=[1, -1]))),
            gear=Box(3, 9, (2,), np.uint16),
            lights=MultiBinary(3),
            turn=Box(-7, 7, (), np.int32),
        ),
        "mask",
        {**PREVIOUS, "frame_stack": 3},
    ),
}


class Noise(gymnasium.Env):
    """Random observations, rewards and masks. The last option of each choice is always legal."""

    def __init__(self, case):
        _, self.observation_space, self.action_space, self.info_key, _ = CASES[case]
        leaves = ActionCodec(self.action_space).leaves
        self.counts = [count for leaf in leaves if leaf.mask_size for count in leaf.counts]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observe()

    def observe(self):
        obs, mask = self.observation_space.sample(), self.np_random.random(sum(self.counts)) < 0.5
        mask[np.cumsum(self.counts, dtype=int) - 1] = True
        for key in ("mask", "action_mask"):
            if isinstance(obs, dict) and key in obs:
                obs[key] = mask.astype(obs[key].dtype)
        return obs, {self.info_key: mask} if self.info_key else {}

    def step(self, action):
        obs, info = self.observe()
        return obs, float(np.float32(self.np_random.normal())), False, False, info


def named(root, value):
    if not isinstance(value, dict | tuple):
        return {root: np.asarray(value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: x for key, part in items for name, x in named(f"{root}.{key}", part).items()}


@functools.cache
def recording(case):
    """A trained policy, and what `act` read and returned for one row at a time, time first."""
    algorithm, *_, settings = CASES[case]
    settings = {"rollout_steps": 32, "epochs": 1, **settings} if algorithm == "ppo" else settings
    policy = rlkit.train(
        algorithm,
        lambda: Noise(case),
        steps=32,
        seed=0,
        num_envs=1,
        hidden=(16,),
        capture=False,
        progress=False,
        **settings,
    ).policy
    # New heads are so flat that they would act the same whatever they saw.
    generator = torch.Generator().manual_seed(0)
    for weight in policy.actor.head.parameters():
        weight.data.normal_(std=0.5, generator=generator)
    rows = []
    for row in range(ROWS):
        env, steps = Noise(case), []
        (obs, info), reward = env.reset(seed=row), 5.0
        env.action_space.seed(row)
        action = env.action_space.sample()
        for step in range(STEPS):
            restart = step in (0, 2 + row)
            given = {**named("obs", obs), **named("prev_act", action), "restart": restart}
            given |= {"prev_rew": np.float32(reward), "mask": info.get(env.info_key, False)}
            if restart:
                action, state = policy.act(obs, info=info)
            else:
                action, state = policy.act(obs, state, info=info, prev_act=action, prev_rew=reward)
            steps.append({**given, **named("action", action), **named("next_state", state)})
            obs, reward, _, _, info = env.step(action)
        rows.append(steps)
    columns = {
        name: np.array([[steps[step][name] for steps in rows] for step in range(STEPS)])
        for name in rows[0][0]
    }
    return policy, columns


@pytest.fixture(scope="module", params=[".pt2", ".onnx"])
def played(request, tmp_path_factory):
    if request.param == ".onnx" and importlib.util.find_spec("onnxruntime") is None:
        pytest.skip("needs the onnx extra")
    folder = tmp_path_factory.mktemp("exported")
    paths = {case: folder / f"{case}{request.param}" for case in CASES}
    for case, path in paths.items():
        policy, columns = recording(case)
        rlkit.export(policy, path)
        np.savez(f"{path}.in.npz", **columns)
    assert len(list(folder.iterdir())) == 2 * len(CASES)
    script = Path(__file__).with_name("standalone.py")
    done = subprocess.run(
        [sys.executable, script, *paths.values()], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return {case: (path, dict(np.load(f"{path}.out.npz"))) for case, path in paths.items()}


@pytest.mark.parametrize("rows", [1, None])
@pytest.mark.parametrize("case", CASES)
def test_file_matches_act_through_recurrent_steps_and_restarts(played, case, rows):
    columns, outputs = recording(case)[1], played[case][1]
    for name, expected in columns.items():
        if name.startswith(("action", "next_state")):
            found = outputs[f"{rows}:{name}"]
            assert found.dtype == expected.dtype, name
            np.testing.assert_allclose(found, expected[:, :rows], rtol=0, atol=1e-5, err_msg=name)
            assert name == "next_state.started" or len(np.unique(expected)) > 1, name


@pytest.mark.parametrize(
    ("case", "mask", "action", "offset"),
    [
        ("ppo", "obs.action_mask", "action", -2),
        ("discrete sac", "obs.mask", "action", 0),
        ("dqn", "mask", "action", [0, 2]),
        ("nested", "mask", "action.arm.1", [-1, 4]),
    ],
)
def test_no_action_is_illegal_wherever_the_mask_came_from(played, case, mask, action, offset):
    options = played[case][1][f"None:{action}"].reshape(STEPS, ROWS, -1) + offset
    assert np.take_along_axis(recording(case)[1][mask], options, axis=2).all()


@pytest.mark.parametrize("case", CASES)
def test_file_holds_no_critic_target_optimiser_or_local_path(played, case):
    data = played[case][0].read_bytes()
    assert b"actor.body" in data
    for word in (
        "critic",
        "optimizer",
        "target_",
        "target.module",
        str(Path(rlkit.__file__).parent),
    ):
        assert word.encode() not in data, word
