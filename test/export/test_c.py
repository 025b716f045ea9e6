"""Exported C compiles without a warning, and acts as `policy.act` does."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, OneOf, Sequence, Text
from torch import nn

import rlkit
from rlkit.cli import main
from rlkit.exporting.c.functions import literal
from rlkit.policy import DQN, PPO, SAC
from rlkit.spaces import Pick
from test.export.test_standalone import CASES, ROWS, STEPS, named, recording

pytestmark = pytest.mark.skipif(shutil.which("gcc") is None, reason="needs gcc")
GCC = ["gcc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
VECTOR = Box(-9, 9, (3,))


def shell(*words, folder):
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[:3000]
    return done.stdout


class Compiled:
    """An exported policy in a shared library, with its structs as NumPy records."""

    def __init__(self, policy, folder, optimise="-O0", **options):
        self.about = about = rlkit.export(policy, folder / "policy.c", **options)
        (folder / "size.c").write_text('#include "policy.h"\nlong size = sizeof(policy_memory);\n')
        files = ["policy.c", "size.c", "-o", "policy.so", "-lm"]
        shell(*GCC, optimise, "-shared", "-fPIC", *files, folder=folder)
        self.library = ctypes.CDLL(str(folder / "policy.so"))
        # Nothing may depend on what the memory held before `reset`.
        self.memory = np.full(ctypes.c_long.in_dll(self.library, "size").value, 255, np.uint8)
        self.inputs = np.zeros((), self.layout(about["inputs"], False))
        self.outputs = np.zeros((), self.layout(about["outputs"], False))
        layout = self.layout(about["inputs"], True)
        self.state = self.memory[: layout.itemsize].view(layout) if layout.names else {}
        self.reset()

    def layout(self, ports, of_state):
        names = [name for name in ports if bool(re.match("(next_)?state", name)) == of_state]
        return np.dtype([(n, ports[n]["dtype"], tuple(ports[n]["shape"])) for n in names], True)

    def reset(self):
        self.library.policy_reset(self.memory.ctypes)

    def act(self, values):
        for name in self.inputs.dtype.names:
            self.inputs[name] = values[name]
        return self.library.policy_act(self.memory.ctypes, self.inputs.ctypes, self.outputs.ctypes)


def make(cls=PPO, observations=VECTOR, actions=None, **settings):
    actions = Box(-2, 3, (2,)) if actions is None else actions
    settings |= {} if "network" in settings else {"hidden": (12,)}
    policy = cls(actions, observations, seed=0, capture=False, **settings)
    generator = torch.Generator().manual_seed(0)
    for weight in policy.actor.head.parameters():  # A new head acts the same whatever it sees.
        weight.data.normal_(std=0.2, generator=generator)
    return policy


def assert_acts_alike(policy, compiled, steps=8):
    space, state, actions = policy.observation_space, None, []
    space.seed(0)
    for _ in range(steps):
        obs = space.sample()
        action, state = policy.act(obs, state)
        values = {}
        for name, array in policy.pad(obs).items():
            values[name] = np.zeros_like(compiled.inputs[name])
            values[name][tuple(map(slice, array.shape[1:]))] = array[0]
        assert compiled.act(values) == 0
        np.testing.assert_allclose(compiled.outputs["action"], action, rtol=0, atol=1e-5)
        actions.append(action)
    assert len(np.unique(actions, axis=0)) > 1


@pytest.mark.parametrize("case", CASES)
def test_trained_policy_matches_act_through_recurrent_steps_and_restarts(case, tmp_path):
    policy, columns = recording(case)
    compiled = Compiled(policy, tmp_path, "-O2")
    for row, step in np.ndindex(ROWS, STEPS):
        values = {name: column[step, row] for name, column in columns.items()}
        if values["restart"]:
            compiled.reset()
        assert compiled.act(values) == 0
        for name in compiled.about["outputs"].keys() & values.keys():
            found = compiled.outputs[name] if name[0] == "a" else compiled.state[name[5:]][0]
            np.testing.assert_allclose(found, values[name], rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("cls", [PPO, DQN, SAC])
def test_dict_mask_and_gru_match_act(cls, tmp_path):
    space = Dict(pos=VECTOR, cell=Discrete(4, start=-1), action_mask=MultiBinary(5))
    policy = make(cls, space, Discrete(5, start=2), memory="gru", memory_size=20)
    compiled, state = Compiled(policy, tmp_path), None
    space.seed(0)
    for step in range(30):
        obs = space.sample()
        obs["action_mask"][step % 5] = 1
        action, state = policy.act(obs, state)
        assert compiled.act(named("obs", obs)) == 0
        assert compiled.outputs["action"] == action and obs["action_mask"][action - 2]
        np.testing.assert_allclose(compiled.state["state.memory"][0], state["memory"], atol=1e-5)


class Odd(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(size, 19), nn.LayerNorm(19), nn.GELU(), nn.Mish())

    def forward(self, x):
        x = self.layers(x.mul_(0.5))
        whole = (x * 3).long()
        parts = [x.sin(), x.sort().values, x.softmax(1).cumsum(1), x.flip(1), x.erf() * (x == x)]
        return torch.cat([*parts, (whole % 3 + (whole >> 1)) * 0.1, x.amin(1, True)], 1) * 0.3


KINDS = {
    "transformer": ({"memory": "transformer", "memory_size": 8, "memory_window": 3}, None),
    "critic_only": ({"observations": Dict(a=VECTOR, b=VECTOR), "critic_only": ["b"]}, None),
    "images": ({"observations": Box(0, 255, (12, 12, 1), np.uint8), "frame_stack": 2}, None),
    "own network": ({"network": Odd}, None),
    "pick": ({"observations": Sequence(VECTOR), "actions": Pick()}, 24),
    "graph": ({"observations": Graph(VECTOR, Discrete(3))}, {"obs.nodes": 12, "obs.edges": 96}),
    "text": ({"observations": Dict(a=Text(9, charset="ab "), b=OneOf([VECTOR, Discrete(2)]))}, 8),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_observations_and_networks_match_act(kind, tmp_path):
    settings, width = KINDS[kind]
    policy = make(**settings)
    compiled = Compiled(policy, tmp_path, width=width)
    assert_acts_alike(policy, compiled)
    assert kind != "critic_only" or list(compiled.about["inputs"]) == ["obs.a"]


def test_sampling_takes_its_noise_as_an_input(tmp_path):
    policy = make(DQN, actions=Discrete(3), epsilon=1.0)
    compiled, rng = Compiled(policy, tmp_path, deterministic=False), np.random.default_rng(0)
    counts = np.zeros(3)
    for _ in range(600):
        compiled.act(
            {"obs": 0, "noise.uniform": rng.random(compiled.inputs["noise.uniform"].shape)}
        )
        counts[compiled.outputs["action"]] += 1
    np.testing.assert_allclose(counts, 200, atol=45)


@pytest.mark.parametrize("bad", [{"obs.pos": np.nan}, {"obs.cell": 4}, {"obs.cell": -(2**63)}])
def test_bad_observation_returns_one_and_keeps_the_state(bad, tmp_path):
    policy = make(PPO, Dict(pos=VECTOR, cell=Discrete(4)), memory="gru", memory_size=4)
    compiled, good = Compiled(policy, tmp_path), {"obs.pos": 1, "obs.cell": 3}
    assert compiled.act(good) == 0
    before = compiled.state.copy()
    assert compiled.act(good | bad) == 1 and compiled.state == before


def test_hostile_names_compile_and_link_into_one_cpp_program(tmp_path):
    keys = ["int", "a b", "a-b", "a_b", "a_b_2", "*/ x /*", "??/", "größe\n", "温度", "\\", "{x}"]
    keys += ["y" * 99 + end for end in "ab"]
    policy = make(PPO, Dict(dict.fromkeys(keys, Box(0, 1, ()))), Dict({"class": Discrete(2)}))
    stems = ["int", '7 "*??', "策略", "模型"]
    program = []
    for number, stem in enumerate(stems):
        about = rlkit.export(policy, tmp_path / f"{stem}.c")
        assert (tmp_path / f"{stem}.c").read_text().isascii()
        shell(*GCC, "-c", f"{stem}.c", "-o", f"{number}.o", folder=tmp_path)
        shutil.copy(tmp_path / f"{stem}.h", tmp_path / f"{number}.h")
        p = about["prefix"]
        program += [
            f'#include "{number}.h"',
            f"static {p}_memory m{number}; static {p}_inputs i{number}; {p}_outputs o{number};",
            f"int r{number} = {p}_act(&m{number}, &i{number}, &o{number});",
        ]
    members = {name: port["member"] for name, port in about["inputs"].items()}
    assert len(set(members.values())) == len(keys)
    assert (members["obs.a_b"], members["obs.a_b_2"]) == ("obs_a_b", "obs_a_b_2")
    (tmp_path / "main.cpp").write_text("\n".join([*program, "int main() { return r0 + r3; }\n"]))
    objects = [f"{number}.o" for number in range(len(stems))]
    shell("g++", "-Wall", "-pedantic", "-Werror", "main.cpp", *objects, folder=tmp_path)
    shell("./a.out", folder=tmp_path)
    # No data that can be written to, and nothing from another library but math.h's.
    symbols = [line.split()[-2:] for line in shell("nm", "0.o", folder=tmp_path).splitlines()]
    assert {name for kind, name in symbols if kind not in "rtT"} <= {"sqrt", "sqrtf"}


def test_same_policy_gives_same_files_and_a_stale_header_does_not_compile(tmp_path):
    policy, path = make(memory="gru", memory_size=4), tmp_path / "policy.c"
    rlkit.export(policy, path)
    source, header = path.read_text(), path.with_suffix(".h").read_text()
    rlkit.export(policy, path)
    assert (path.read_text(), path.with_suffix(".h").read_text()) == (source, header)
    with pytest.raises(AssertionError, match="-fno-fast-math"):
        shell(*GCC, "-ffast-math", "-c", "policy.c", folder=tmp_path)
    rlkit.export(make(), path)
    path.with_suffix(".h").write_text(header)
    with pytest.raises(AssertionError, match="another export"):
        shell(*GCC, "-c", "policy.c", folder=tmp_path)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.count = function, nn.Buffer(torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda _, x: torch.special.i0(x), "calls `i0`"),
        (lambda _, x: x if x.sum() > 0 else -x, r"branches on data.*test_c\.py, line"),
        (lambda _, x: x + torch.randn_like(x), "draws noise"),
        (lambda self, x: x + self.count.add_(1), "changes a tensor"),
    ],
)
def test_what_c_cannot_express_is_refused_by_name(function, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        rlkit.export(make(network=lambda _: Lambda(function)), tmp_path / "policy.c")
    assert not list(tmp_path.iterdir())


def test_a_set_needs_a_width(tmp_path, capsys):
    policy, path = make(PPO, Dict(jobs=Sequence(VECTOR))), tmp_path / "policy.c"
    for width in (None, {"jobs": 3}, 0, 5000):
        with pytest.raises(ValueError, match=r"obs\.jobs\.elements"):
            rlkit.export(policy, path, width=width)
    with pytest.raises(ValueError, match="width is for C"):
        rlkit.export(policy, tmp_path / "policy.pt2", width=3)
    policy.save(tmp_path / "saved.rlkit")
    main(["export", str(tmp_path / "saved.rlkit"), str(path), "--width", "obs.jobs.elements=5"])
    assert "float32[5, 3]" in capsys.readouterr().out


def test_a_failed_write_and_a_foreign_header_lose_nothing(tmp_path):
    policy, header = make(), tmp_path / "policy.h"
    header.write_text("mine")
    with pytest.raises(FileExistsError, match="not from an earlier export"):
        rlkit.export(policy, tmp_path / "policy.c")
    header.write_text("/* Written by rlkit, earlier */")
    (tmp_path / "policy.c").mkdir()
    with pytest.raises(OSError, match="folder"):
        rlkit.export(policy, tmp_path / "policy.c")
    assert header.read_text().endswith("earlier */") and len(list(tmp_path.iterdir())) == 2


def test_float_literals_are_exact():
    values = np.random.default_rng(0).integers(2**32, size=2000).astype(np.uint32).view(np.float32)
    for value in values[np.isfinite(values)]:
        assert np.float32(literal(value, torch.float32).removesuffix("f")) == value


def test_the_example_of_the_docs_runs(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text()
    (tmp_path / "main.c").write_text(re.search("```c\n(.*?)```", page, re.S)[1])
    policy = make(PPO, Box(-9, 9, (4,)), Discrete(2), memory="gru", memory_size=4)
    rlkit.export(policy, tmp_path / "policy.c")
    sanitised = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    shell(*GCC, *sanitised, "main.c", "policy.c", "-lm", folder=tmp_path)
    action, _ = policy.act(np.float32([0.01, -0.2, 0.03, 0.3]))
    assert shell("./a.out", folder=tmp_path) == f"action {action}\n"


def test_what_act_would_refuse_returns_one_and_padding_is_not_checked(tmp_path):
    kind = Discrete(3, start=1)
    space = Dict(g=Graph(kind, None), t=Text(9), o=OneOf([VECTOR, kind]))
    actions = Dict(node=Pick("g", 4), speed=Discrete(2))
    policy = make(PPO, space, actions, previous_reward=True)
    compiled = Compiled(policy, tmp_path, width=3, mask=True)
    good = {
        "obs.g.nodes.value": [1, 3, 99],
        "obs.g.nodes.present": [1, 1, 0],
        "obs.g.edges.links": [[0, 1], [9, -9], [0, 0]],
        "obs.g.edges.present": [1, 0, 0],
        "obs.t.value": [5, -1, 0],
        "obs.t.present": [1, 0, 0],
        "obs.o.value.0": 0.5,
        "obs.o.value.1": 0,
        "obs.o.present": [1, 0],
        "mask": 1,
        "prev_rew": 0,
    }
    assert compiled.act(good | {"prev_rew": np.nan}) == 0  # none yet
    for name, value in [
        ("obs.g.nodes.value", [0, 3, 0]),
        ("obs.g.edges.links", [0, 2]),
        ("obs.g.edges.links", [-1, 0]),
        ("obs.g.edges.links", [0, 3]),
        ("obs.t.value", -1),
        ("obs.o.present", 0),
        ("obs.o.present", [0, 1]),
        ("mask", [0, 0, 1, 1, 1, 1]),
        ("mask", [1, 1, 1, 1, 0, 0]),
        ("prev_rew", np.nan),
    ]:
        assert (compiled.act(good | {name: value}), compiled.act(good)) == (1, 0), (name, value)


def test_an_overflow_and_an_impossible_previous_action_return_one(tmp_path):
    settings = {"network": lambda _: Lambda(lambda _, x: x.exp() - x.exp()), "normalize_obs": False}
    policy = make(actions=Dict(a=Discrete(2), b=VECTOR), previous_action=True, **settings)
    compiled, good = Compiled(policy, tmp_path), {"obs": 1, "prev_act.a": 1, "prev_act.b": 0}
    changes = [{"prev_act.a": 2}, {}, {"obs": 1e30}, {"prev_act.a": 2}, {"prev_act.b": np.inf}]
    assert [compiled.act(good | change) for change in changes] == [0, 0, 1, 1, 1]
