"""The tiny runs that are kept from each release, and the command that writes them.

    python -m test.stored.runs test/stored/version_2.1.zip

An archive is written once, by the release that it stands for. It holds each run's folder, and in
`expected.json` what the run's policies give when it is saved and after it has trained on.
"""

import json
import shutil
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pettingzoo
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import rlkit
from rlkit.multiagent import MultiAgentPolicy, SelfPlay
from rlkit.policy import algorithms
from rlkit.testing import BitFlipEnv, BumpyRoadEnv, RandomEnv

STEPS = 48
DISCRETE, BOX = "CartPole-v1", "Pendulum-v1"
SMALL = {
    **{"hidden": (4,), "critic_hidden": (4,), "batch_size": 8, "rollout_steps": 8, "epochs": 2},
    **{"buffer_size": 128, "learning_starts": 16, "train_every": 4, "updates": 1, "lr": 0.01},
    **{"population_size": 4, "num_cosines": 4, "num_quantiles": 5, "num_atoms": 5},
}
VARIANTS = {
    **{"a3c": "a2c", "apex-dqn": "dqn", "apex-ddpg": "ddpg", "rainbow": "c51", "mappo": "ppo"},
    **dict.fromkeys(("redq", "droq", "simba"), "sac"),
}


def tictactoe():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


def spread():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(N=2, max_cycles=5)


def nested():
    obs = Dict(level=Box(-1, 1, (2,)), kind=Discrete(3))
    return RandomEnv(obs, MultiDiscrete([2, 3]), mask="obs")


def images():
    return RandomEnv(Box(0, 255, (1, 36, 36), np.uint8), Discrete(2))


def each(env, *names, **keywords):
    return {name: (name, env, keywords) for name in names}


# name: (algorithm, env, keywords)
RUNS = {
    **each(DISCRETE, "pg", "a2c", "ppo", "trpo", "impala", "pqn", "dqn", "c51", "qrdqn", "iqn"),
    **each(DISCRETE, "rainbow", "fqf"),
    **each("FrozenLake-v1", "psrl"),
    **each(BOX, "npg", "sac", "tqc", "crossq", "td3", "ddpg", "droq", "simba"),
    **each(BOX, "redq", num_critics=3),
    **each(BOX, "simbav2"),
    **each(BOX, "td7", embedding_size=4, target_every=3),
    **each(BOX, "es", "ars", horizon=6),
    **each(BOX, "bc", "td3bc", "cql", "iql", "awac", "bcq", "crr", "gail", dataset=True),
    **each(DISCRETE, "a3c", batch_size=None),
    **each(DISCRETE, "apex-dqn"),
    **each(BOX, "apex-ddpg"),
    "mappo": ("mappo", spread, {}),
    "workers": ("ppo", DISCRETE, {"num_workers": 2}),
    "learners": ("dqn", DISCRETE, {"num_learners": 2, "prioritized": True}),
    "self-play": ("ppo", tictactoe, {"policy_mapping": SelfPlay(every=16, pool_size=2)}),
    "ppo-beside-dqn": (
        "ppo",
        tictactoe,
        {
            "policies": {
                "player_1": None,
                "player_2": ("dqn", {"hidden": (4,), "buffer_size": 128, "learning_starts": 8}),
            }
        },
    ),
    "lstm-masks": ("ppo", nested, {"memory": "lstm", "memory_size": 4, "sequence_length": 4}),
    "gru-replay": ("dqn", nested, {"memory": "gru", "memory_size": 4, "sequence_length": 2}),
    "images": ("pg", images, {"cnn": "small"}),
    "frames": ("dqn", DISCRETE, {"frame_stack": 2, "previous_action": True}),
    "normalised": ("ppo", BOX, {"normalize_obs": True, "normalize_returns": True}),
    "icm": ("ppo", DISCRETE, {"curiosity": "icm", "curiosity_hidden": (4,)}),
    "rnd": ("sac", DISCRETE, {"curiosity": "rnd", "curiosity_hidden": (4,)}),
    "ou-noise": ("ddpg", BOX, {"ou_noise": True}),
    "ppo-cost-limit": ("ppo", BumpyRoadEnv, {"cost_limit": 1}),
    "sac-cost-limit": ("sac", BumpyRoadEnv, {"cost_limit": {"cost": 1}}),
    "hindsight": ("dqn", partial(BitFlipEnv, bits=4), {"hindsight": "future"}),
    "offline-priorities": (
        "td7",
        BOX,
        {"dataset": True, "offline_steps": 999, "embedding_size": 4},
    ),
    "offline-to-online": ("awac", BOX, {"dataset": True, "offline_steps": 8}),
}


def slots(name, folder):
    """What loading a run needs back: its code, and where its dataset now is."""
    _, env, keywords = RUNS[name]
    given = {} if isinstance(env, str) else {"env": env}
    return given | ({"dataset": folder / "dataset.rlkit"} if "dataset" in keywords else {})


def members(policy):
    is_set = isinstance(policy, MultiAgentPolicy)
    return {name: policy[name] for name in policy.ids} if is_set else {"": policy}


def outputs(policy, observations):
    """For each member and observation: the action, and its value where there is one."""
    rows = []
    for member in members(policy).values():
        for obs in observations:
            action, _, details = member.act(obs, details=True)
            rows.append([*np.ravel(action), *np.ravel(details.get("value", []))])
    return [[float(number) for number in row] for row in rows]


def observe(name):
    """A few observations of the run's env, as JSON can hold them."""
    env = RUNS[name][1]
    env = gymnasium.make(env) if isinstance(env, str) else env()
    found = []
    for seed in range(4):
        first = env.reset(seed=seed)
        if isinstance(env, pettingzoo.AECEnv):
            env.step(seed)
            found.append(env.last()[0])
        else:
            is_parallel = isinstance(env, pettingzoo.ParallelEnv)
            found.append(first[0][env.agents[0]] if is_parallel else first[0])
    return json.loads(json.dumps(found, default=lambda array: array.tolist()))


def as_observations(policy, listed):
    space = next(iter(members(policy).values())).observation_space

    def convert(space, value):
        if isinstance(space, Dict):
            return {key: convert(space[key], item) for key, item in value.items()}
        return np.array(value, space.dtype)

    return [convert(space, obs) for obs in listed]


def write_run(name, folder):
    algorithm, env, keywords = RUNS[name]
    cls = algorithms()[VARIANTS.get(algorithm, algorithm)]
    small = {key: value for key, value in SMALL.items() if key in cls.hyperparameters}
    if not cls.on_policy and not cls.evolves:
        small["iteration_steps"] = 16
    if not cls.needs_dataset or cls.on_policy or "offline_steps" in keywords:
        small["num_envs"] = 2
    else:
        small = {k: v for k, v in small.items() if k not in ("learning_starts", "train_every")}
        small.pop("buffer_size", None)
    given = {"env": env, **small, **keywords, **slots(name, folder)}
    given |= {"eval_every": STEPS, "eval_episodes": 1, "eval_horizon": 5, "seed": 0}
    given = {key: value for key, value in given.items() if value is not None}
    run_dir = folder / name
    with rlkit.train(
        algorithm, steps=STEPS, schedule_steps=4 * STEPS, run_dir=run_dir, progress=False, **given
    ) as trainer:
        listed = observe(name)
        observations = as_observations(trainer.policy, listed)
        expected = {"observations": listed, "steps": trainer.steps}
        expected["saved"] = outputs(trainer.policy, observations)
        expected["settings"] = {key: m.settings() for key, m in members(trainer.policy).items()}
    with rlkit.load(run_dir, run_dir=None, capture=False, **slots(name, folder)) as trainer:
        trainer.run(expected["steps"] + STEPS)
        if not trainer.config.get("background"):
            expected["trained_on"] = outputs(trainer.policy, observations)
    for path in run_dir.rglob("events.out.*"):  # their names hold the machine's
        path.unlink()
    for path in run_dir.rglob("best.*") if name != "ppo" else ():  # one is enough
        path.unlink()
    return expected


def write(archive):
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        player = rlkit.train("sac", BOX, steps=0, seed=0, hidden=(4,)).policy
        short = partial(gymnasium.make, BOX, max_episode_steps=10)
        rlkit.offline.record(player, short, folder / "dataset.rlkit", episodes=4)
        expected = {name: write_run(name, folder) for name in RUNS}
        (folder / "expected.json").write_text(json.dumps(expected, default=repr))
        shutil.make_archive(str(Path(archive).with_suffix("")), "zip", folder)


if __name__ == "__main__":
    write(sys.argv[1])
