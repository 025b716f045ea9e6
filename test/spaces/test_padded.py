"""Sets, graphs, texts and OneOf become flat arrays, which grow wider where they have to."""

import zlib
from itertools import pairwise

import numpy as np
import pytest
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    GraphInstance,
    OneOf,
    Sequence,
    Text,
    Tuple,
)
from gymnasium.vector.utils import iterate

from rlkit.data import ReplayBuffer
from rlkit.errors import UnsupportedSpaceError
from rlkit.spaces import ObservationCodec, ObservationError, Padder, Pick, concatenate, stack
from rlkit.spaces.padded import width_for, word_ids
from rlkit.testing import assert_close

PAIR = Box(-9, 9, (2,))
NUMBERS = Sequence(Discrete(9))
EDGES = Graph(Discrete(9), Box(0, 1, ()))


def padded(space, *values, widths=None):
    return ObservationCodec(space).pad(stack(values, space), {} if widths is None else widths)


def test_widths_are_few_and_waste_at_most_a_half():
    widths = {count: width_for(count) for count in range(4097)}
    assert sorted(set(widths.values()))[:8] == [4, 8, 12, 16, 24, 32, 48, 64]
    assert len(set(widths.values())) == 20
    assert all(count <= width <= max(8, 1.5 * count) for count, width in widths.items())


def test_a_set_is_filled_up_with_zeros_and_never_gets_narrower():
    widths = {}
    found = padded(NUMBERS, (3, 1), (), widths=widths)
    assert found["value"].tolist() == [[3, 1, 0, 0], [0, 0, 0, 0]]
    assert found["present"].tolist() == [[True, True, False, False], [False] * 4]
    assert padded(NUMBERS, (1,) * 5, widths=widths)["value"].shape == (1, 8)
    assert padded(NUMBERS, (1,), widths=widths)["value"].shape == (1, 8)


@pytest.mark.parametrize("element", [PAIR, Dict({1: PAIR, "b": Discrete(3)}), Tuple([PAIR, PAIR])])
def test_a_stacked_set_gives_the_same_arrays_as_a_tuple_of_elements(element):
    stacked = Sequence(element, stack=True, seed=0)
    values = [stacked.sample((length, None)) for length in (2, 2, 5)]
    apart = [tuple(iterate(stacked.stacked_feature_space, value)) for value in values]
    assert_close(padded(stacked, *values), padded(Sequence(element), *apart))


def test_a_graph_keeps_its_links_and_may_have_none():
    graph = GraphInstance(np.array([5, 6]), np.array([0.5]), np.array([[1, 0]]))
    found = padded(EDGES, graph, GraphInstance(np.array([7]), None, None))
    assert found["nodes"]["value"].tolist() == [[5, 6, 0, 0], [7, 0, 0, 0]]
    assert found["edges"]["links"][0].tolist() == [[1, 0], [0, 0], [0, 0], [0, 0]]
    assert found["edges"]["value"][:, 0].tolist() == [0.5, 0]
    assert found["edges"]["present"].sum(1).tolist() == [1, 0]


def test_parts_nest_in_each_other():
    space = OneOf([Discrete(3), Sequence(Text(9))])
    found = padded(space, (0, 2), (1, ("a b", "c")))
    assert found["present"].tolist() == [[True, False], [False, True]]
    assert found["value"]["0"].tolist() == [2, 0]
    assert found["value"]["1"]["value"]["present"].sum(2).tolist() == [[0, 0, 0, 0], [2, 1, 0, 0]]


def test_a_word_has_the_same_id_in_any_process_and_as_bytes():
    assert word_ids("go left!") == (912_823_129, 979_887_978, 510_394_326)
    assert word_ids("café")[0] == 1 + zlib.crc32("café".encode()) % (2**30 - 1)
    space = Dict(mission=Box(0, 255, (12,), np.uint8))
    obs = {"mission": np.frombuffer(b"go left!\0old", np.uint8)[None]}
    found = ObservationCodec(space, "mission").pad(obs, {})["mission"]
    assert_close(found, padded(Text(9), "go  left !"))


def test_words_are_told_apart_in_any_script():
    assert word_ids("K") != word_ids("k")
    assert word_ids("cafe\u0301") == word_ids("caf\u00e9")
    for text in ("拿起红球", "赤いボール", "หยิบลูกบอล"):
        assert word_ids(text) == word_ids(" ".join(text))
    assert len(word_ids("возьми красный мяч")) == 3
    assert len({word_ids(f"{stem}{n}") for stem in ("", "a", "room_") for n in range(999)}) == 2997


def test_a_set_of_sets_has_a_width_for_each():
    widths = {}
    for _ in range(2):
        found = padded(Sequence(NUMBERS), ((1,) * 20,), widths=widths)
        assert found["value"]["value"].shape == (1, 4, 24)


@pytest.mark.parametrize(
    ("space", "good", "bad", "message"),
    [
        (NUMBERS, (1,), (1,) * 4097, "4,097 elements, where the limit is 4,096"),
        (Text(9), "a", "a " * 1025, "1,025 words, where the limit is 1,024"),
        (NUMBERS, (1,), (1, 9), "not in Discrete"),
        (NUMBERS, (1,), 3, "not a value of Sequence"),
        (Sequence(PAIR), ([0, 0],), ([0, 0], [0, 0, 0]), r"shape \(3,\)"),
        (Sequence(PAIR), ([0, 0],), ([0, np.nan],), "nan"),
        (Text(9), "a", 3, "not a value of Text"),
        (OneOf([PAIR]), (0, [0, 0]), (1, [0, 0]), "not a value of OneOf"),
        (EDGES, ([1], None, None), ([1], [0.5], [[0, 1]]), r"1 nodes and the link \[0 1\]"),
        (EDGES, ([1], None, None), ([1], None, [[0, 0]]), "not a value of Graph"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_with_its_row(space, good, bad, message):
    with pytest.raises(ObservationError, match=f"Row 1 .*{message}"):
        padded(space, good, bad)


def test_rows_of_different_widths_join():
    joined = concatenate([padded(NUMBERS, (1,)), padded(NUMBERS, (2,) * 5)])
    assert_close(joined, padded(NUMBERS, (1,), (2,) * 5))


@pytest.mark.parametrize("options", [{}, {"ignore_obs_next": True}, {"stack_num": 2}])
def test_a_buffer_widens_and_keeps_what_it_has(options):
    sets, buffer = [(1,), (2,) * 5, (3,), (4,) * 9], ReplayBuffer(4, **options)
    for now, following in pairwise(sets):
        flags = {"terminated": np.zeros(1, bool), "truncated": np.zeros(1, bool)}
        seen = {"obs": padded(NUMBERS, now), "obs_next": padded(NUMBERS, following)}
        buffer.write({**seen, **flags, "act": np.zeros(1), "rew": np.zeros(1)}, np.zeros(1, int))
    slots, newest = np.arange(3), np.s_[:, -1] if "stack_num" in options else ...
    assert_close(buffer.gather(slots, "obs")["value"][newest], padded(NUMBERS, *sets[:3])["value"])
    assert_close(
        buffer.gather_next_obs(slots)["value"][newest], padded(NUMBERS, *sets[1:])["value"]
    )


def mask_of(space, obs, info=None, action=None, mask_key="auto"):
    padder = Padder(ObservationCodec(space), action or Pick("jobs", 5), mask_key)
    columns = {key: stack([value]) for key, value in (info or {}).items()}
    info = padder(stack([obs], space), columns)[1]
    key = "action_mask" if "action_mask" in info else "pickable"
    return key, info[key][0].astype(int).tolist()


def test_a_pick_may_take_what_is_there_and_what_the_envs_mask_allows():
    jobs, three, expected = Dict(jobs=NUMBERS), (7, 7, 7), ("action_mask", [1, 0, 1, 0, 0])
    assert mask_of(jobs, {"jobs": three}) == ("pickable", [1, 1, 1, 0, 0])
    for flags in ([1, 0, 1], [1, 0, 1, 1, 1]):
        assert mask_of(jobs, {"jobs": three}, {"action_mask": flags}) == expected
    assert mask_of(jobs, {"jobs": three}, {"ok": [1, 0, 1]}, mask_key="info.ok") == expected
    beside = Dict(jobs=NUMBERS, action_mask=Sequence(Discrete(2)))
    assert mask_of(beside, {"jobs": three, "action_mask": (1, 0, 1)}) == expected
    for key, mask_key in (("action_mask", "auto"), ("free", "obs.jobs.free")):
        inside = Dict(jobs=Sequence(Dict({key: Discrete(2)})))
        obs = {"jobs": tuple({key: flag} for flag in (1, 0, 1))}
        assert mask_of(inside, obs, mask_key=mask_key) == expected
    action, info = Dict(job=Pick("jobs", 4), speed=Discrete(2)), {"action_mask": {"speed": [0, 1]}}
    assert mask_of(jobs, {"jobs": three}, info, action)[1] == [1, 1, 1, 0, 0, 1]


def test_a_pick_refuses_what_it_could_not_obey():
    jobs = Dict(jobs=NUMBERS)
    with pytest.raises(ObservationError, match="2 flags for 3 things"):
        mask_of(jobs, {"jobs": (7, 7, 7)}, {"action_mask": [1, 0]})
    with pytest.raises(ObservationError, match="6 things to pick from, more than the `n`"):
        mask_of(jobs, {"jobs": (7,) * 6})
    with pytest.raises(ValueError, match="could be an action mask"):
        mask_of(jobs, {"jobs": (7, 7, 7)}, {"invalid_actions": [1, 0, 0]})
    with pytest.raises(UnsupportedSpaceError, match=r"picks among 'job'.*'jobs'"):
        mask_of(jobs, {"jobs": (7,)}, action=Pick("job"))
