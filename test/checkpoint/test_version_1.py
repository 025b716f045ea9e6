"""`version_1.safetensors` was written once from `contents()`. It must never be written again."""

import collections
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces

from rlkit import checkpoint
from test.checkpoint.support import Known, exact, objects

FIXTURE = Path(__file__).with_name("version_1.safetensors")
SPACE = spaces.Dict(b=spaces.Box(-1, 1, (2,)), a=spaces.Discrete(3, start=-1))


def values():
    return Known(
        leaves=(None, True, 2**70, float("inf"), "é", b"\x00", np.float32(0.5), Path("a/b")),
        containers=[{1: {2}}, collections.deque([1], 3), objects(None, "x")],
        arrays=[np.arange(6, dtype=np.int16).reshape(2, 3).T, np.array(["ab"]), torch.ones(1)],
    )


def parts():
    net = torch.nn.Linear(2, 1, bias=False)
    return {"net": net, "optimizer": torch.optim.SGD(net.parameters(), lr=0.5, momentum=0.5)}


def step(run):
    run["net"].weight.grad = torch.tensor([[1.0, 2.0]])
    run["optimizer"].step()


def contents():
    run = parts()
    torch.nn.init.zeros_(run["net"].weight)
    step(run)
    return {**run, "values": values(), "rng": np.random.Generator(np.random.PCG64(7))}


def test_version_1_still_loads():
    run = parts()
    with checkpoint.read(FIXTURE) as saved:
        assert saved.meta == {"space": SPACE} and list(saved.meta["space"]) == ["b", "a"]
        saved.restore(run)
    assert exact(run["values"]) == exact(values())
    assert run["rng"].bit_generator.state == np.random.PCG64(7).state
    step(run)
    assert run["net"].weight.tolist() == [[-1.25, -2.5]]
