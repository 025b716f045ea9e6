"""What only many rows of a tensor env can show: a row that depends on another."""

import warnings
from collections.abc import Iterator
from operator import setitem
from typing import Any

import numpy as np
import torch

from rlkit.env.tensor.base import TensorEnv
from rlkit.env.tensor.simulator import Simulator
from rlkit.errors import CaptureWarning
from rlkit.seeding import derive_seed, stream
from rlkit.spaces import ActionCodec, Columns, leaves_with_paths, take, tree_map
from rlkit.spaces.masks import show
from rlkit.testing.close import Tolerance, find_mismatch
from rlkit.testing.env_report import Finding

ROWS = 13
"""Few envs have an axis of this length, along which a row's value could broadcast unnoticed."""
MOST_STEPS = 100
_ROUNDING = Tolerance(1e-5, 1e-6)
_ALL = np.arange(ROWS)


def row_findings(env: TensorEnv, steps: int, seed: int) -> Iterator[Finding]:
    """Plays `ROWS` envs, and makes each step again with one row among other neighbours."""
    simulator, rng = Simulator(env, ROWS), stream(seed, "row check")
    simulator.place(simulator.device, capture=False)
    simulator.generator.manual_seed(derive_seed(seed, "row check"))
    yield from _shared_draws(simulator)
    codec = ActionCodec(env.action_space, integers_as_choices=True)
    seen = take(simulator.restart(_ALL), _ALL)
    earlier: list[tuple[Columns, Columns]] = []
    for step in range(min(steps, MOST_STEPS)):
        action = codec.sample(rng, ROWS, legal_mask(codec, seen))
        earlier.append((tree_map(torch.clone, simulator.state), action))
        if finding := _leak(simulator, earlier[-1], earlier[rng.integers(step + 1)], rng):
            yield finding
            return
        seen = take(simulator.advance(action, _ALL), _ALL)
        if len(done := (seen["terminated"] | seen["truncated"]).nonzero()[0]):
            first = simulator.restart(done)
            for key in first.keys() & {"obs", "info"}:
                _put(seen[key], first[key], done)
    yield from _slow_steps(simulator, codec.sample(rng, ROWS, legal_mask(codec, seen)))


def legal_mask(codec: ActionCodec, seen: dict[str, Columns]) -> np.ndarray | None:
    """A mask that is unclear or at fault is for the check of a single row to explain."""
    try:
        return codec.find_mask(seen["obs"], seen["info"])
    except (TypeError, ValueError):
        return None


def _put(target: Columns, source: Columns, rows: np.ndarray) -> None:
    tree_map(lambda new, old: setitem(old, rows, new[rows]), source, target)


def _shared_draws(simulator: Simulator) -> Iterator[Finding]:
    firsts = []
    for _ in range(10):
        simulator.restart(_ALL)
        firsts.append(tree_map(torch.clone, simulator.state))
    for path, values in leaves_with_paths(tree_map(lambda *each: torch.stack(each), *firsts)):
        is_common = (values == values[:, :1]).all(dim=1).all(dim=0)
        if (is_common & (values != values[:1]).any(dim=0).all(dim=0)).any():
            message = (
                f"`reset` draws {show(('state', *path))} once for all envs, so those that start "
                "together start alike. Draw a number for each, as in `torch.rand(num_envs)`."
            )
            yield Finding("warning", "rows", message)


def _leak(
    simulator: Simulator,
    present: tuple[Columns, Columns],
    other: tuple[Columns, Columns],
    rng: np.random.Generator,
) -> Finding | None:
    """Leaves the simulator as it was."""
    row, order, before = int(rng.integers(ROWS)), rng.integers(ROWS, size=ROWS), simulator.saved()
    mixed = take(other, order)
    for target, source in zip(mixed, present, strict=True):
        _put(target, source, np.array([row]))
    results: list[Any] = []
    for state, action in (present, mixed):
        tree_map(torch.Tensor.copy_, simulator.state, state)
        outputs = simulator.advance(action, _ALL)
        result = {"state": tree_map(torch.Tensor.numpy, simulator.state), **outputs}
        results.append((take(take(result, _ALL), row), simulator.generator.get_state()))
        simulator.load(before)
    (ours, drawn), (theirs, others_drawn) = results
    if not torch.equal(drawn, others_drawn):  # The row may have got other random numbers.
        return None
    for key in ours:
        name = "reward" if key == "rew" else key
        if mismatch := find_mismatch(theirs[key], ours[key], name, _ROUNDING):
            method = "`observe`" if key == "obs" else "`step`"
            return Finding(
                "error",
                "rows",
                f"One env leaks into another through {method}: with the same state and action in "
                f"row {row}, but others in the other rows, {mismatch}. Look for a reduction with "
                "no `dim`, such as `x.sum()` or `done.any()`, or one along axis 0.",
            )
    return None


def _slow_steps(simulator: Simulator, action: Columns) -> Iterator[Finding]:
    simulator.place(simulator.device, capture=True)
    with warnings.catch_warnings(action="ignore", category=CaptureWarning):
        simulator.advance(action, _ALL)
        simulator.restart(_ALL)
    for method, report in simulator.report().items():
        if report.startswith("eager"):
            yield Finding("warning", "speed", f"`{method}` will be slow. It runs {report}.")
