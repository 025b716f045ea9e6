"""Small datasets with known content, and exact comparison."""

import numpy as np
from gymnasium import spaces

from rlkit.data import VectorReplayBuffer
from rlkit.data.buffers.dataset_columns import buffer_around
from rlkit.offline import Dataset
from rlkit.spaces import leaves_with_paths, stack, take

FILES = {
    "rlkit": "a.rlkit",
    "jsonl": "a.jsonl",
    "gzip": "a.jsonl.gz",
    "minari": "a-v0",
    "hdf5": "a.hdf5",
    "npz": "a.npz",
    "csv": "a.csv",
}
PLAIN = spaces.Box(-9, 9, (2,)), spaces.Box(-2, 2, (1,))
NESTED = (
    spaces.Dict(
        {
            "Image": spaces.Box(0, 255, (3, 2, 1), np.uint8),
            "joint_1": spaces.Discrete(4, start=-2),
            "pair": spaces.Tuple([spaces.Box(-1, 1, (2,), np.float64), spaces.MultiBinary(3)]),
        }
    ),
    spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 5])]),
)


def make(both=PLAIN, lengths=(3, 1, 4), seed=0, **extra):
    """Episodes that end terminated, truncated, and both, in turn."""
    observation_space, action_space = both
    observation_space.seed(seed)
    action_space.seed(seed)
    count, stops = sum(lengths), np.cumsum(lengths) - 1
    seen = [observation_space.sample() for _ in range(count + len(lengths))]
    seen = stack(seen, observation_space)
    rows = np.arange(count) + np.repeat(np.arange(len(lengths)), lengths)
    kinds = np.arange(len(lengths)) % 3
    columns = {
        "obs": take(seen, rows),
        "obs_next": take(seen, rows + 1),
        "act": stack([action_space.sample() for _ in range(count)], action_space),
        "rew": np.random.default_rng(seed).normal(size=count),
        "terminated": np.isin(np.arange(count), stops[kinds != 1]),
        "truncated": np.isin(np.arange(count), stops[kinds != 0]),
    }
    return Dataset(buffer_around(columns | extra), *both, scaled_actions=False)


def two_rings(**options):
    """Ring 0 has wrapped, and both hold an open episode."""
    buffer = VectorReplayBuffer(8, 2, seed=0, **options)
    for step, ring in enumerate([0, 0, 0, 0, 0, 1, 1]):
        row = {"obs": [[step]], "act": [[0.5]], "rew": [step], "obs_next": [[step + 1]]}
        buffer.add(row | {"terminated": [step == 2], "truncated": [False]}, [ring])
    return buffer


def content(dataset, without=()):
    """Every value with its type, for `==`."""
    return {
        path: (values.dtype, values.shape, repr(values.tolist()))
        for path, values in leaves_with_paths(dataset._columns())
        if path[0] not in without
    }


def spaces_of(dataset):
    return {"observation_space": dataset.observation_space, "action_space": dataset.action_space}
