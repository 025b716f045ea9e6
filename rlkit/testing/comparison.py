"""Checks a tensor env against the Python env that it was written from."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from rlkit.checks import check_count
from rlkit.env import DummyVectorEnv, make_envs, masks
from rlkit.env.rows import detach, stack_infos
from rlkit.env.tensor.making import Source, tensor_env
from rlkit.env.tensor.simulator import Simulator
from rlkit.seeding import derive_seed, stream
from rlkit.spaces import (
    ActionCodec,
    Columns,
    leaves_with_paths,
    pick,
    stack,
    take,
    tree_map,
    unstack,
)
from rlkit.spaces.columns import keyed
from rlkit.spaces.masks import show
from rlkit.testing.close import Tolerance, find_mismatch
from rlkit.testing.env_report import EnvReport, Finding
from rlkit.testing.tensor_check import legal_mask

STARTS = 1000
# Two samples of one distribution have a Kolmogorov-Smirnov distance above this once in 10^7 times.
_FAR_APART = math.sqrt(math.log(2e7) / STARTS)


class Move(NamedTuple):
    """One step of the Python env."""

    state: dict[str, Any]
    action: Any
    result: dict[str, Any]
    length: int


def compare_envs(
    env: str | Callable[..., Any],
    tensor: Source,
    state_of: Callable[[Any], dict[str, Any]],
    *,
    steps: int = 2000,
    seed: int = 0,
    act: Callable[[Any], Any] | None = None,
    rtol: float = 1e-5,
    atol: float = 1e-5,
) -> EnvReport:
    """Play a Python env, and make each of its steps in a tensor env, from the same state.

    Next states, observations, rewards, `terminated`, masks and the infos that both give must agree,
    as must the spaces and the time limit. First states are random, so each of their numbers need
    only have the same distribution. Steps must not be random: turn any noise off in both envs.

    Args:
        env: The id of the Python env, or a function that makes it.
        tensor: The tensor env: its id, its class or an instance.
        state_of: Gives the state of the unwrapped Python env, as one row of the tensor env's.
        act: Gives an action for an observation, to reach states that random actions do not.
        rtol: With `atol`, as for `assert_close`.

    Returns:
        A printable report, whose `ok` says that no difference was found.

    Raises:
        ValueError: If `state_of` gives other keys or shapes than the tensor env's `reset`.
    """
    steps, seed, made = (
        check_count("steps", steps),
        check_count("seed", seed, 0),
        tensor_env(tensor),
    )
    with make_envs(env, 1, seed) as envs:
        if not isinstance(envs, DummyVectorEnv) or made.agents:
            raise TypeError("compare_envs takes a single Python env with one agent, then its twin.")
        name, moves = type(made).__name__, []
        findings = list(_other_spaces(envs, made))
        if not findings:

            def read() -> dict[str, Any]:
                return detach(envs.foreach_env(lambda each: state_of(each.unwrapped))[0])

            moves = list(_play(envs, read, act, steps, seed))
            starts = [read() for _ in range(STARTS) if envs.reset()]
            findings += _other_steps(tensor_env(made), moves, Tolerance(rtol, atol))
            findings += _other_limit(made.max_episode_steps, envs._time_limit(), moves)
            findings += _other_starts(made, starts, seed, Tolerance(rtol, atol))
    episodes = sum(move.result["terminated"] or move.result["truncated"] for move in moves)
    return EnvReport(name, len(moves), episodes, tuple(findings))


def _other_spaces(envs: DummyVectorEnv, made: Any) -> Iterator[Finding]:
    for name in ("observation_space", "action_space"):
        if (ours := getattr(made, name)) != (theirs := getattr(envs, name)[0]):
            yield Finding("error", "spaces", f"`{name}` is {ours}, but the Python env's {theirs}.")


def _play(
    envs: DummyVectorEnv,
    read: Callable[[], dict[str, Any]],
    act: Callable[[Any], Any] | None,
    steps: int,
    seed: int,
) -> Iterator[Move]:
    space, rng = envs.single_action_space, stream(seed, "comparison")
    codec, length = ActionCodec(space, integers_as_choices=True), 0
    for _ in range(steps):
        if not length:
            obs, infos = envs.reset()
        seen = {
            "obs": stack([obs[0]], envs.single_observation_space),
            "info": stack_infos([*infos]),
        }
        drawn = unstack(codec.sample(rng, 1, legal_mask(codec, seen)), space)[0]
        state, action, length = read(), drawn if act is None else act(obs[0]), length + 1
        obs, rew, terminated, truncated, infos = envs.step([action])
        result = {
            "state": read(),
            "obs": keyed(obs[0], envs.single_observation_space),
            "rew": rew[0],
            "terminated": bool(terminated[0]),
            "truncated": bool(truncated[0]),
            "info": infos[0],
        }
        yield Move(state, action, result, length)
        length *= not (terminated[0] or truncated[0])


def _loaded(simulator: Simulator, states: list[dict[str, Any]]) -> None:
    given = dict(leaves_with_paths(stack(states)))
    wanted = dict(leaves_with_paths(simulator.state))
    ours, theirs = (
        {show(("state", *k)): [*v.shape[1:]] for k, v in x.items()} for x in (given, wanted)
    )
    if ours != theirs:
        raise ValueError(f"state_of gives the shapes {ours}, but one row of `reset` has {theirs}.")
    for path, target in wanted.items():
        target.copy_(torch.from_numpy(given[path]))


def _eager(env: Any, count: int) -> Simulator:
    simulator = Simulator(env, count)
    simulator.place(simulator.device, capture=False)
    return simulator


def _other_steps(env: Any, moves: list[Move], tolerance: Tolerance) -> Iterator[Finding]:
    """All moves at once, each in a row of its own."""
    simulator, space = _eager(env, len(moves)), env.action_space
    _loaded(simulator, [move.state for move in moves])
    actions = stack([keyed(move.action, space) for move in moves], space)
    outputs = simulator.advance(actions, np.arange(len(moves)))
    outputs = {"state": tree_map(torch.Tensor.numpy, simulator.state), **outputs}
    for key in ("state", "obs", "rew", "terminated", "info"):
        name, wrong = "reward" if key == "rew" else key, []
        for row, move in enumerate(moves):
            ours, theirs = take(outputs[key], row), move.result[key]
            if key == "info":
                shared = ours.keys() & theirs.keys()
                if not move.result["terminated"]:
                    shared |= {masks.KEY} & {*ours, *theirs}
                ours, theirs = ({k: x[k] for k in shared if k in x} for x in (ours, theirs))
            if mismatch := find_mismatch(ours, theirs, name, tolerance):
                wrong.append((move, mismatch))
        if wrong:
            move, mismatch = wrong[0]
            message = (
                f"{name} differs in {len(wrong)} of {len(moves)} steps. From the state "
                f"{tree_map(_plain, move.state)!r:.300} with the action {_plain(move.action)}, the "
                f"tensor env's {mismatch}."
            )
            yield Finding("error", name, message)


def _plain(value: Any) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _other_limit(limit: int | None, declared: int | None, moves: list[Move]) -> Iterator[Finding]:
    going_on = [move for move in moves if not move.result["terminated"]]
    odd = [each for each in going_on if each.result["truncated"] != (each.length == limit)]
    if odd or declared not in (None, limit):
        does = f"has a limit of {declared}"
        if odd:
            does = f"{'truncates' if odd[0].result['truncated'] else 'goes on'} at {odd[0].length}"
        message = f"`max_episode_steps` is {limit}, but the Python env {does} steps."
        yield Finding("error", "time limit", message)


def _other_starts(
    env: Any, starts: list[dict[str, Any]], seed: int, tolerance: Tolerance
) -> Iterator[Finding]:
    simulator = _eager(env, STARTS)
    simulator.generator.manual_seed(derive_seed(seed, "comparison"))
    simulator.restart(np.arange(STARTS))
    given: Columns = stack(starts)
    for path, drawn in leaves_with_paths(simulator.state):
        pair = (
            np.reshape(x, (STARTS, -1)).T.astype(float) for x in (drawn.numpy(), pick(given, path))
        )
        for index, (ours, theirs) in enumerate(zip(*pair, strict=True)):
            if max(_lead(ours, theirs, tolerance), _lead(theirs, ours, tolerance)) > _FAR_APART:
                at = list(map(int, np.unravel_index(index, drawn.shape[1:]))) or ""
                message = (
                    f"`reset` draws {show(('state', *path))}{at} {_spread(ours)}, but the Python "
                    f"env {_spread(theirs)}."
                )
                yield Finding("error", "reset", message)
                break


def _lead(low: np.ndarray, high: np.ndarray, tolerance: Tolerance) -> float:
    """By how much the share of `low` up to some value exceeds that of `high`, beyond rounding."""
    low = np.sort(low)
    below = np.searchsorted(
        np.sort(high), low + tolerance.atol + tolerance.rtol * abs(low), "right"
    )
    return float((np.arange(1, len(low) + 1) - below).max() / len(low))


def _spread(values: np.ndarray) -> str:
    return f"from {values.min():.3g} to {values.max():.3g} with a mean of {values.mean():.3g}"
