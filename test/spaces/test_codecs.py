"""Actions, masks and observations between an env's form and a policy's."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from rlkit.errors import UnsupportedSpaceError
from rlkit.nn.mapping import LeafMapping
from rlkit.spaces import ActionCodec, ObservationCodec, stack, unstack
from rlkit.testing import assert_close
from rlkit.testing.policy_cases import ACTIONS, OBSERVATIONS

LARGEST = np.finfo(np.float32).max
BOXES = [
    *(space for space in ACTIONS.values() if isinstance(space, Box)),
    Box(0.1, 0.3, (2,), np.float16),
    Box(0, 255, (2,), np.uint8),
    Box(0, 60_000, (2,), np.uint16),
    Box(0, 1, (2,), np.bool_),
    Box(1, 1, (2,)),
    Box(-LARGEST, LARGEST, (2,)),
    Box(-np.inf, np.inf, (2,), np.int64),
    Box(-np.inf, -5, (2,)),
]


@pytest.mark.parametrize("space", [*ACTIONS.values(), *BOXES], ids=str)
def test_samples_lie_in_the_space_and_map_there_and_back(space):
    codec = ActionCodec(space)
    actions = codec.sample(np.random.default_rng(0), 50)
    assert all(
        space.contains(np.asarray(a) if space.shape == () else a) for a in unstack(actions, space)
    )
    assert_close(codec.to_env(codec.from_env(actions)), actions, atol=1e-6)


@pytest.mark.parametrize("space", BOXES, ids=str)
def test_any_own_action_lands_in_the_box_in_numpy_as_in_torch(space):
    codec = ActionCodec(space)
    own = np.multiply.outer(np.float32([-1e6, -1, -0.3, 0, 0.7, 1, 1e6]), np.ones(space.shape, "f"))
    actions = codec.to_env(own)
    assert all(space.contains(np.asarray(action)) for action in actions)
    assert_close(LeafMapping(codec.leaves[0])(torch.as_tensor(own)), actions, rtol=0, atol=0)


def test_a_box_spans_its_bounds_and_integers_get_equal_shares():
    tiny = ActionCodec(Box(1e-4, 2e-4, ())).to_env(np.array([-1, 0, 1]))
    assert_close(tiny, [1e-4, 1.5e-4, 2e-4], atol=0)
    whole = ActionCodec(Box(0, 3, (), np.int32)).to_env(np.linspace(-0.999, 0.999, 400))
    assert np.bincount(whole).tolist() == [100] * 4


def test_masked_samples_are_uniform_over_the_legal_options():
    codec = ActionCodec(Tuple([Discrete(3, start=-1), Box(0, 1), MultiDiscrete([2, 2])]))
    mask = np.tile(np.array([1, 0, 1, 0, 1, 1, 0], bool), (4000, 1))
    actions = codec.sample(np.random.default_rng(0), 4000, mask)
    assert_close(np.bincount(actions["0"] + 1) / 4000, [0.5, 0, 0.5], atol=0.03)
    assert (actions["2"] == [1, 0]).all()


@pytest.mark.parametrize("key", ["action_mask", "mask"])
@pytest.mark.parametrize(
    "mask",
    [[1, 0, 0, 0, 1], [1.0, 0, 0, 0, 1], ([1, 0], [0, 0, 1]), {"b": [0, 0, 1], "a": [True, False]}],
)
def test_a_mask_is_found_in_each_place_and_form(key, mask):
    codec, columns = ActionCodec(Dict(b=Discrete(3), a=Discrete(2))), stack([{key: mask, "obs": 0}])
    for found in (codec.find_mask(columns), codec.find_mask(np.zeros((1, 2)), columns)):
        assert found.tolist() == [[True, False, False, False, True]]


def test_a_picture_called_mask_is_no_action_mask():
    picture = Box(0, 255, (8, 8), np.uint8)
    assert ActionCodec(Discrete(3)).find_mask({"mask": np.zeros((1, 8, 8))}) is None
    assert ObservationCodec(Dict(mask=picture)).leaves[0].kind == "image"
    assert ObservationCodec(Dict(action_mask=picture)).leaves[0].kind == "plain"


def test_a_row_is_blocked_if_any_choice_has_no_option():
    codec, masks = ActionCodec(MultiDiscrete([2, 2])), np.array([[1, 0, 0, 1], [1, 1, 0, 0]], bool)
    assert (codec.find_blocked(masks[:1]), codec.find_blocked(masks)) == (None, 1)


@pytest.mark.parametrize("space", OBSERVATIONS.values(), ids=OBSERVATIONS)
def test_observations_stack_fit_and_unstack(space):
    values = [space.sample() for _ in range(3)]
    columns = stack(values, space)
    assert ObservationCodec(space).find_fault(columns) is None
    assert_close(unstack(columns, space), values)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"x": [0, np.nan], "n": 0}, "obs.x[1] nan"),
        ({"x": [0.0], "n": 0}, "obs.x of shape (1,) where its space has shape (2,)"),
        ({"x": [0, 0], "n": 2}, "obs.n 2, which is not in Discrete(2)"),
        ({"x": [0, 0], "n": 0.5}, "obs.n 0.5, which is not in Discrete(2)"),
        ({"x": [0, 0], "n": "a"}, "obs.n 'a', which is not numeric"),
        ({"x": [0, 0]}, "an observation without obs.n"),
    ],
)
def test_a_fault_names_its_row_and_leaf(bad, message):
    codec = ObservationCodec(Dict(x=Box(0, 1, (2,)), n=Discrete(2)))
    assert codec.find_fault(stack([{"x": [0, 0], "n": 1}, bad]))[:2] == (1, message)


@pytest.mark.parametrize("codec", [ActionCodec, ObservationCodec])
def test_a_space_that_cannot_be_read_is_refused(codec):
    deep = MultiBinary(1)
    for _ in range(70):
        deep = Tuple([deep])
    for space, message in [(Dict(a=Space()), r"\.a is <"), (Dict(), "holds no"), (deep, "deep")]:
        with pytest.raises(UnsupportedSpaceError, match=message):
            codec(space)


def test_only_a_final_observation_may_count_one_past_its_categories():
    codec, final = ObservationCodec(Discrete(4)), np.array([True, False])
    assert codec.find_fault(np.array([4, 3]), final) is None
    assert codec.find_fault(np.array([4, 4]), final).row == 1
    assert codec.find_fault(np.array([5, 3]), final).row == 0
