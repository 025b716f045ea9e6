"""What an env has changed is read by value, and written into another env in place."""

import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import itertools
import logging
import os
import random
import socket
import threading
import time
import types
from typing import NamedTuple

import networkx as nx
import numpy as np
import pytest
import torch

from rlkit import checkpoint
from rlkit.env import make_envs
from rlkit.env.resuming.changes import ChangeTracker
from rlkit.env.state import is_plain
from test.env.toys import Counter


class Side(enum.Enum):
    BUY, SELL = 1, 2


class Cell(NamedTuple):
    row: int
    column: int


@dataclasses.dataclass
class Order:
    side: Side
    price: float


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    size: int


class Shop:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def by_day(self):
        return self


def through_a_file(tree):
    assert is_plain(tree)
    loaded = {"tree": None}
    checkpoint.read(checkpoint.save({"tree": tree})).restore(loaded)
    return loaded["tree"]


def carried(change, build=Shop):
    """A new object, after it has been given what `change` did to another."""
    old, new = build(), build()
    source, target = ChangeTracker([old]), ChangeTracker([new])
    change(old)
    tree = through_a_file(source.read())
    assert tree["lost"] == [] and target.write(tree) == []
    return new


@pytest.mark.parametrize(
    "value",
    [
        *(2**80, 1j, b"\x00\xff", "night", np.float32(0.1), np.datetime64("2020-01-02")),
        *(
            {(0, 1): [2.5], Side.BUY: None},
            {1, 2},
            frozenset("ab"),
            bytearray(b"ab"),
            range(1, 9, 2),
        ),
        *([0.5] * 40, [1, 2.0] * 20, [2**63] * 20, [True] * 20, Cell(1, 2), Slotted(3)),
        *(
            collections.deque([1, 2], 3),
            collections.OrderedDict(b=1, a=2),
            collections.Counter("aab"),
        ),
        *(
            collections.defaultdict(list, a=[1]),
            types.SimpleNamespace(a=1),
            [Order(Side.SELL, 2.0)],
        ),
        *(datetime.datetime(2020, 1, 2, 3), datetime.timedelta(hours=1), decimal.Decimal("0.10")),
        *(np.array(["ab", "c"]), np.array([{"a": 1}, None]), np.ones((2, 3)).T, torch.ones(2)),
        np.array([(1, 0.5)], [("id", "i4"), ("price", "f8")]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_come_back_as_they_were(value):
    found = carried(lambda shop: setattr(shop, "stock", value)).stock
    assert found == value if isinstance(value, frozenset) else repr(found) == repr(value)
    assert type(found) is type(value)


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, lambda rng: (rng.random(), rng.spawn(1)[0].random())),
        (np.random.RandomState, lambda rng: rng.randn()),
        (random.Random, lambda rng: rng.gauss(0, 1)),
        (torch.Generator, lambda rng: torch.rand((), generator=rng).item()),
    ],
)
def test_generators_go_on_with_their_streams(make, draw, is_new):
    held = []

    def change(shop):
        shop.rng = make() if is_new else shop.rng
        draw(shop.rng)
        held.append(shop.rng)

    found = carried(change, lambda: Shop(rng=make())).rng
    assert [draw(found) for _ in range(3)] == [draw(held[0]) for _ in range(3)]


def test_helpers_are_loaded_in_place_and_shared_parts_stay_shared():
    def build():
        levels, grid = [{"best": 0}, {"best": 0}], np.zeros((2, 2))
        layer = torch.nn.Linear(1, 1).requires_grad_(False)
        shop = Shop(level=levels[0], levels=levels, grid=grid, gone=1, layer=layer)
        built.append((levels, grid, layer.weight))
        return shop

    def change(shop):
        shop.level, shop.row, shop.mode = shop.levels[1], shop.grid[1], shop.by_day
        shop.level["best"] = shop.row[0] = 5
        shop.bag = shop.same_bag = [shop]
        for parameter in shop.layer.parameters():
            parameter.fill_(2)
        del shop.gone

    built = []
    shop = carried(change, build)
    levels, grid, weight = built[1]
    assert shop.levels is levels == [{"best": 0}, {"best": 5}] and shop.level is levels[1]
    shop.row[1] = 6
    assert shop.grid is grid and grid.tolist() == [[0, 0], [5, 6]] and weight.item() == 2
    assert shop.bag is shop.same_bag and shop.bag[0] is shop is shop.mode()
    assert not hasattr(shop, "gone")


@pytest.mark.parametrize("size", [3, 300])
def test_a_graph_is_a_helper_like_any_other(size):
    def change(shop):
        shop.roads.add_edge(0, 2, toll=1)
        shop.copy = shop.roads.copy()
        assert shop.roads.degree[0] == len(shop.copy.edges(0)) == 2

    shop = carried(change, lambda: Shop(roads=nx.path_graph(size)))
    shop.roads[0][2]["toll"] += 1
    assert shop.roads.edges[2, 0] == {"toll": 2} and shop.copy.edges[2, 0] == {"toll": 1}


def test_a_file_cannot_name_any_class_of_a_library_that_the_env_uses():
    shop = Shop(model=torch.nn.Identity())
    changes = ChangeTracker([shop])
    shop.extra = torch.nn.ReLU()
    (problem,) = ChangeTracker([Shop(model=torch.nn.Identity())]).write(changes.read())
    assert "uses no class ReLU" in problem


def test_state_under_a_name_that_looks_secret_survives_a_checkpoint():
    def change(shop):
        shop.token.cells, shop.secret = [(1, 2)], 7

    shop = carried(change, lambda: Shop(token=Shop(), secret=0))
    assert (shop.token.cells, shop.secret) == ([(1, 2)], 7)


def test_the_words_of_a_game_are_state_and_no_secrets():
    def change(shop):
        shop.secret, shop.token, shop.guesses = "slate", "O", ["crane"]

    shop = carried(change, lambda: Shop(secret="crane", token="X", guesses=[]))
    assert (shop.secret, shop.token, shop.guesses) == ("slate", "O", ["crane"])


def test_an_env_that_saves_itself_keeps_its_own_secret():
    class Saving(Counter):
        api_key = "hunter2-old"

        def state_dict(self):
            return {"t": self.t, "api_key": self.api_key}

        def load_state_dict(self, state):
            vars(self).update(state)

    saved, resumed = make_envs(Saving), make_envs(Saving)
    saved.reset(options={"start": 2})
    resumed.foreach_env(lambda env: setattr(env, "api_key", "hunter2-new"))
    assert resumed._restore(through_a_file(saved._snapshot())) == {}
    assert resumed.foreach_env(Saving.state_dict) == [{"t": 2, "api_key": "hunter2-new"}]


def test_writing_an_earlier_state_undoes_later_changes():
    shop = Shop(level=0, stock={"a": 1, "b": 2}, grid=np.zeros(3), big=np.zeros(10**5))
    changes = ChangeTracker([shop])
    shop.stock["a"] = shop.stock.pop("a")
    earlier = changes.read()
    shop.level, shop.extra, shop.grid[0] = 3, 1, 9
    shop.stock.clear()
    assert changes.write(earlier) == []
    assert (shop.level, list(shop.stock), shop.grid[0]) == (0, ["b", "a"], 0)
    assert not hasattr(shop, "extra")
    shop.big[0] = 1
    assert changes.write(earlier) == ["Shop.big has changed since, and cannot be changed back"]


def test_an_attribute_that_the_class_has_gained_is_kept():
    old, new = Shop(level=0), Shop(level=0, gained=[1])
    source, target = ChangeTracker([old]), ChangeTracker([new])
    old.level = 2
    assert target.write(source.read()) == [] and vars(new) == {"level": 2, "gained": [1]}


def test_names_paths_clocks_and_logs_may_differ_between_builds(tmp_path):
    def build():
        path = tmp_path / f"{len(files)}.log"
        files.append(path.open("a"))
        idle = {"log": logging.getLogger("shop"), "lock": threading.Lock(), "file": files[-1]}
        return Shop(path=str(path), began=time.time(), pid=os.getpid(), **idle)

    files = []
    shop = carried(lambda shop: shop.file.write("sold"), build)
    assert shop.path.endswith("1.log") and shop.file is files[1]
    for file in files:
        file.close()


@pytest.mark.parametrize(
    "draw", [random.random, lambda: np.random.rand(10**5), lambda: [[random.random()]] * 300]
)
def test_constants_that_were_drawn_by_chance_are_noticed(draw):
    tree = ChangeTracker([Shop(maze=draw())]).read()
    assert ChangeTracker([Shop(maze=draw())]).write(tree) == ["it was built with another Shop.maze"]


def test_state_that_cannot_be_read_is_named():
    near, far = socket.socketpair()
    with near, far:
        shop = Shop(ids=itertools.count(), idle=itertools.count(), line=near, deep=Shop(at=None))
        changes = ChangeTracker([shop])
        next(shop.ids)
        shop.deep.at = [iter([1])]
        assert set(dict(changes.read()["lost"])) == {"Shop.ids", "Shop.line", "Shop.deep.at"}


EPISODES = 0


class Tallied(Counter):
    steps = 0

    def step(self, action):
        global EPISODES
        EPISODES += 1
        type(self).steps += 1
        return super().step(action)


def test_state_outside_the_env_is_noticed():
    envs = make_envs(Tallied)
    envs.reset()
    envs.step([0])
    tree = envs._snapshot()
    envs.step([0])
    reason = make_envs(Tallied)._restore(tree)[0]
    assert "variable EPISODES" in reason and "variable Tallied.steps" in reason


def test_code_that_talks_to_another_process_is_noticed():
    class Remote(Counter):
        def observe(self):
            return super().observe() if self.length else socket.socketpair()

    assert ChangeTracker([Remote()]).read()["lost"] == [("code socket", "its code calls socket")]


def test_secrets_are_never_read():
    def build(key):
        url = f"postgres://me:{key}@db/prices"
        return Shop(api_key=key, url=url, config={"password": key, "level": 0}, auth=Shop(code=key))

    old, new = build("hunter2-old"), build("hunter2-new")
    source, target = ChangeTracker([old]), ChangeTracker([new])
    old.config["level"] = 1
    tree = source.read()
    assert "hunter2" not in repr(tree) and tree["lost"] == [] and target.write(tree) == []
    assert new.config == {"password": "hunter2-new", "level": 1} and new.api_key == "hunter2-new"
    old.request, old.auth.code, old.token = [f"GET /{old.api_key}"], "hunter2-next", "hunter2-3"
    tree = source.read()
    assert "hunter2" not in repr(tree)
    assert set(dict(tree["lost"])) == {"Shop.request", "Shop.auth.code", "Shop.token"}


def test_a_secret_that_was_assigned_or_is_a_reset_option_is_not_saved():
    envs = make_envs(Counter, replay=True)
    envs.set_env_attr("api_key", "hunter2-set")
    envs.reset(options={"password": "hunter2-given"})
    assert "hunter2" not in repr(envs._snapshot())


@pytest.mark.parametrize("vectorize", ["dummy", "subprocess"])
def test_a_secret_keyword_is_known_under_any_name(vectorize):
    class Client(Counter):
        def __init__(self, api_key):
            super().__init__()
            self.k = api_key

        def observe(self):
            self.session = f"session-{self.k}"
            return super().observe()

    with make_envs(Client, 2, vectorize=vectorize, env_kwargs={"api_key": "hunter2-k"}) as envs:
        envs.reset()
        assert "hunter2" not in repr(envs._snapshot())


class Market(Counter):
    def __init__(self):
        super().__init__()
        self.prices, self.rows = np.arange(10.0**5), [[float(i)] for i in range(10**4)]

    def observe(self):
        self.window, self.signal = self.prices[self.t :], np.sqrt(self.prices[:10_000])
        return super().observe()


def test_constant_tables_are_not_stored_and_equal_ones_only_once():
    envs = make_envs(Market, 8)
    envs.reset()
    assert 80_000 < len(checkpoint.save(envs._snapshot())) < 2 * 80_000


def test_a_copy_of_a_vector_env_follows_its_own_envs():
    envs = copy.deepcopy(make_envs(Market, 1))
    envs.reset()
    assert len(checkpoint.save(envs._snapshot())) < 2 * 80_000


@pytest.mark.parametrize(
    ("new", "name"),
    [
        (("object", ("subprocess", "Popen"), None, []), "stock"),
        (("object", ("builtins", "list"), None, []), "by_day"),
        (("object", ("builtins", "list"), None, []), "__class__"),
    ],
)
def test_a_file_can_name_no_foreign_class_and_replace_no_method(new, name):
    shop = Shop(level=0)
    changes = ChangeTracker([shop])
    shop.level = 2
    tree = changes.read()
    shop.level = 0
    tree["new"], dict(tree["edits"])["Shop"]["set"] = [new], [("level", 1), (name, ("new", 0))]
    assert "does not fit" in changes.write(tree)[0] and vars(shop) == {"level": 0}
