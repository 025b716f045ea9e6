"""Columns of sets and graphs are packed into a few arrays, and come back as they were."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Graph, OneOf, Sequence, Text, Tuple

from rlkit.offline.formats.ragged import pack, unpack

POINT = Box(0, 1, (2,))
SPACES = [
    Sequence(POINT, stack=True),
    Sequence(Dict(at=POINT, kind=Discrete(3), name=Text(3))),
    Graph(Dict(at=POINT), Discrete(2)),
    OneOf([Discrete(2), Tuple([POINT, Sequence(Box(0, 1, ()))])]),
]


def count_arrays(packed):
    parts = packed.values() if isinstance(packed, dict) else packed
    return sum(count_arrays(x) if isinstance(x, list | dict) else 1 for x in parts)


@pytest.mark.parametrize("space", SPACES)
def test_samples_come_back_with_their_types_from_a_few_arrays(space):
    space.seed(0)
    values = [space.sample() for _ in range(30)]
    assert repr(unpack(pack(values))) == repr(values)
    assert count_arrays(pack(values)) < 30


def test_odd_values_come_back_too():
    values = [(), [], [1, 2.5, True, None, 2**70], {}, np.zeros((0, 2)), np.float32(1), {1: "a"}]
    assert repr(unpack(pack(values))) == repr(values)


@pytest.mark.parametrize(
    "packed",
    [
        ["arrays", np.array([2, 2]), np.zeros(3)],
        ["tuple", np.array([2**40]), ["numbers", np.zeros(1)]],
        ["mixed", np.array([0, 1]), ["numbers", np.zeros(2)]],
        ["code", "os.system"],
    ],
)
def test_a_damaged_column_is_refused(packed):
    with pytest.raises(ValueError, match="packed column"):
        unpack(packed)
