"""The conformance suite: holds an algorithm to what its `supports` declares."""

import copy
import itertools
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict, Space
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from rlkit.data import Mixture
from rlkit.errors import CaptureWarning, InexactResumeWarning, UnsupportedSpaceError
from rlkit.experiment.loading import load, slots
from rlkit.exporting import export_policy, refusal
from rlkit.offline import DatasetSource
from rlkit.policy import BasePolicy
from rlkit.policy.global_generators import has_users_code
from rlkit.spaces import ActionCodec, Pick
from rlkit.testing import units_check
from rlkit.testing.close import Tolerance, find_mismatch
from rlkit.testing.envs import ConstantRewardEnv, Ending
from rlkit.testing.padded_check import check_order_and_padding
from rlkit.testing.policy_cases import (
    ACTIONS,
    FINITE,
    OBSERVATIONS,
    PADDED,
    AlgorithmUnderTest,
    OwnMemory,
)
from rlkit.testing.random_env import RandomEnv
from rlkit.testing.units_check import UNITS
from rlkit.trainer import Trainer

MakeEnv = Callable[..., RandomEnv]
Settings = dict[str, Any]

VALUE_TOLERANCE = 0.1
VALUE_STEPS = 12_000

_SWITCHES = ["normalize_obs", "normalize_returns", "previous_action", "previous_reward"]
_FEATURES: Settings = {"n_step": 2, "frame_stack": 2, "offline_steps": 3, "prioritized": True}
_FEATURES |= dict.fromkeys(_SWITCHES, True)


def check_policy(
    algorithm: str | type[BasePolicy], *, thorough: bool = False, **settings: Any
) -> list[str]:
    """Run all `policy_checks`, which has the arguments, and return their names.

    Raises:
        AssertionError: If any fail. It lists them all.
    """
    checks, failures = policy_checks(algorithm, thorough=thorough, **settings), []
    for check in checks.values():
        try:
            check()
        except AssertionError as failure:
            failures.append(failure)
    if failures:
        lines = [f"{len(failures)} of {len(checks)} checks failed:", *map(str, failures)]
        raise AssertionError("\n- ".join(lines)) from failures[0]
    return list(checks)


def policy_checks(
    algorithm: str | type[BasePolicy], *, thorough: bool = False, **settings: Any
) -> dict[str, Callable[[], None]]:
    """The checks that apply to an algorithm, by name. Each stands alone and raises AssertionError.

    Args:
        algorithm: A name or a policy class. A preset's workers run synchronously.
        thorough: Try every pair of spaces, and capture everywhere. By default each space is tried
            once, and two runs are captured: a plain one, and one with every feature.
        **settings: Keywords of `rlkit.train` for every run, such as a class's own arguments.
    """
    subject = AlgorithmUnderTest(algorithm, settings)
    if not subject.actions:
        raise ValueError(f"{subject.cls.__name__}.supports declares no action space to check.")
    return {
        name: partial(_run, subject, name, partial(check, subject, *arguments))
        for name, check, *arguments in _plan(subject, thorough)
    }


def _plan(subject: AlgorithmUnderTest, thorough: bool) -> Iterator[tuple[Any, ...]]:
    def pairs(first: list[Any], second: list[Any]) -> list[tuple[Any, Any]]:
        if thorough or not (first and second):
            return list(itertools.product(first, second))
        count = max(len(first), len(second))
        return [(first[i % len(first)], second[i % len(second)]) for i in range(count)]

    supports, actions = subject.cls.supports, subject.actions
    for action in subject.refused:
        yield f"refuses[{action}]", _refuses, action
    unread = {name: OBSERVATIONS[name] for name in subject.unread}
    for name, space in (unread | PADDED if subject.is_tabular else unread).items():
        yield f"refuses[obs-{name}]", _refuses_observations, space
    for obs, action in pairs(subject.observations, actions):
        yield f"spaces[{obs}-{action}]", _trains_and_acts, _env(obs, action), {"capture": thorough}
    places = list(itertools.product(("obs", "info"), ("action_mask", "mask")))
    for (place, key), action in pairs(places, subject.maskable):
        env = _env(subject.plain, action, mask=place, mask_key=key, blank_final_mask=True)
        yield f"masks[{place}-{key}-{action}]", _trains_and_acts, env, {"capture": thorough}
    memories: Settings = {"lstm": "lstm", "gru": "gru"}
    if subject.cls.has_actor:
        memories |= {"transformer": "transformer", "own": OwnMemory}
    for name, kind in memories.items() if supports.memory else ():
        yield f"memory[{name}]", _remembers, {"memory": kind, "capture": thorough}
    # The first Discrete and the first Box action, as they often take different code.
    simple = [action for action in actions if action in ("discrete", "box")] or actions[:1]
    for ending, action in pairs(["terminated", "truncated"] * supports.values, simple):
        yield f"values[{ending}-{action}]", _learns_values, ending, action
    measured = [action for action in simple if action in units_check.ACTIONS]
    for name, action in pairs(list(UNITS) * units_check.claims_any_units(subject.cls), measured):
        yield f"units[{name}-{action}]", units_check.learns_in_units, action, UNITS[name]

    if subject.cls.has_actor and not subject.is_tabular:
        yield from _padded_plan(subject, thorough)

    runs = {"plain": (_env(subject.plain, simple[-1]), dict[str, Any]())}
    for action in actions if thorough else (subject.maskable or actions)[-1:]:
        masked = {"mask": "obs"} if action in subject.maskable else {}
        env = _env(subject.nested, action, **masked)
        memory = {"memory": "lstm"} if supports.memory else {}
        runs[f"combined-{action}"] = env, _FEATURES | memory
    if thorough and subject.cls.has_actor and supports.memory:
        # Those with critics take a step size for them. `supports` does not promise critic_only.
        hides = "critic_lr" in subject.cls.hyperparameters and not has_users_code(subject.cls)
        hidden = {"critic_only": ("task",)} if hides else {}
        for name in ("transformer", "own"):
            runs[name] = env, _FEATURES | hidden | {"memory": memories[name]}
    for name, (env, wanted) in runs.items():
        if subject.cls.has_actor:
            yield f"capture[{name}]", _captures, env, {**wanted, "num_workers": 0}
        if subject.cls.has_actor and (thorough or name != "plain"):
            yield f"export[{name}]", _exports, env, {**wanted, "capture": False}
        if supports.exact_resume:
            captured = thorough or name == "plain"
            yield f"resume[{name}]", _resumes, env, {**wanted, "capture": captured}


def _padded_plan(subject: AlgorithmUnderTest, thorough: bool) -> Iterator[tuple[Any, ...]]:
    """Sets, graphs, texts and OneOf. Where it can, the algorithm picks from them, under a mask."""
    supports, can_pick = subject.cls.supports, "discrete" in subject.actions
    for name in ("all", *PADDED) if thorough else ("all",):
        space = Dict(PADDED if name == "all" else {name: PADDED[name]})
        among = [key for key in ("set", "graph") if key in space.spaces and can_pick]
        picks: Settings = {key: Pick(key, 64) for key in among}
        action = ACTIONS[subject.actions[0]]
        if picks:
            is_nested = len(picks) > 1 and "dict" in subject.actions
            action = Dict(picks) if is_nested else picks[among[0]]
        is_masked = supports.masks and ActionCodec(action).mask_size
        masks: Settings = {"mask": "info", "blank_final_mask": True} if is_masked else {}
        env = partial(RandomEnv, space, action, length=5, **masks)
        small = {"graph_rounds": 1} if "graph" in space.spaces else {}
        eager = {"capture": False, **small}
        yield f"padded[{name}]", _reads_padded, env, eager
        if thorough:
            memory = {"memory": "gru"} if supports.memory else {}
            yield f"capture[padded-{name}]", _captures, env, {"num_workers": 0, **small}
            yield f"export[padded-{name}]", _exports, env, eager | memory
            if supports.exact_resume:
                yield f"resume[padded-{name}]", _resumes, env, eager
                yield f"workers[padded-{name}]", _resumes, env, eager | {"num_workers": 1}


def _reads_padded(subject: AlgorithmUnderTest, env: MakeEnv, wanted: Settings) -> None:
    with _trained(subject, env, wanted) as trainer:
        _play(trainer.policy, env, deterministic=True)
        if trainer.policy.acts_natively(False):
            check_order_and_padding(trainer.policy, env())


def _env(obs: str, action: str, **options: Any) -> MakeEnv:
    return partial(RandomEnv, (OBSERVATIONS | FINITE)[obs], ACTIONS[action], length=5, **options)


def _run(subject: AlgorithmUnderTest, name: str, check: Callable[[], None]) -> None:
    __tracebackhide__ = True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", CaptureWarning)
            warnings.simplefilter("error", InexactResumeWarning)
            check()
    except Exception as error:
        kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
        raise AssertionError(f"{subject.cls.__name__} fails {name}: {kind}{error}") from error


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def _require_close(actual: object, expected: object, what: str, rtol: float, atol: float) -> None:
    mismatch = find_mismatch(actual, expected, what, Tolerance(rtol, atol, equal_nan=False))
    _require(mismatch is None, f"{mismatch}.")


def _weights(policy: BasePolicy) -> np.ndarray:
    parts = [parameter.detach().double().cpu().numpy().ravel() for parameter in policy.parameters()]
    return np.concatenate([np.zeros(0), *parts])


@contextmanager
def _trained(subject: AlgorithmUnderTest, env: MakeEnv, wanted: Settings) -> Iterator[Trainer]:
    with subject.start(env, **wanted) as trainer:
        before = _weights(trainer.policy)
        while trainer.iteration < 2 or not trainer.policy.gradient_steps:
            _require(trainer.iteration < 100, "it took no gradient step in 100 iterations.")
            trainer.step()
        after = _weights(trainer.policy)
        _require(np.isfinite(after).all(), "training left weights that are NaN or infinite.")
        _require(not after.size or (after != before).any(), "training changed no weight.")
        yield trainer


def _refuses(subject: AlgorithmUnderTest, action: str) -> None:
    try:
        subject.start(_env(subject.plain, action)).close()
    except UnsupportedSpaceError as error:
        _require("action" in str(error), f"its refusal does not name the action: {error}")
    else:
        raise AssertionError(f"it takes {ACTIONS[action]}, which `supports.actions` leaves out.")


def _refuses_observations(subject: AlgorithmUnderTest, space: Space) -> None:
    try:
        subject.start(partial(RandomEnv, space, ACTIONS[subject.actions[0]])).close()
    except UnsupportedSpaceError as error:
        _require("obs" in str(error), f"its refusal does not name the observation: {error}")
    else:
        raise AssertionError(f"it takes {space}, which no table of `supports.table_size` holds.")


def _trains_and_acts(subject: AlgorithmUnderTest, env: MakeEnv, wanted: Settings) -> None:
    """The env itself raises on an action outside its space or its mask."""
    with _trained(subject, env, wanted) as trainer:
        for deterministic in (True, False):
            _play(trainer.policy, env, deterministic)


def _play(policy: BasePolicy, make_env: MakeEnv, deterministic: bool, rows: int = 3) -> None:
    """Two steps of `act` in a few envs, batched and one by one."""
    envs = [make_env(termination_probability=0) for _ in range(rows)]
    space, actions = envs[0].observation_space, batch_space(envs[0].action_space, rows)
    obs, info = zip(*(env.reset(seed=seed) for seed, env in enumerate(envs)), strict=True)
    state, states = None, [None] * rows
    previous: dict[str, Any] = {}
    each_previous: list[dict[str, Any]] = [{}] * rows
    for _ in range(2):
        empty: Any = create_empty_array(space, rows)
        batch = concatenate(space, obs, empty)
        batched, state = policy.act(batch, state, deterministic, info=list(info), **previous)
        steps = []
        for row, action in enumerate(iterate(actions, batched)):
            alone, states[row] = policy.act(
                obs[row], states[row], deterministic, info=info[row], **each_previous[row]
            )
            if deterministic:
                _require_close(alone, action, "a single action, against a batch's,", 1e-4, 1e-5)
            copy.deepcopy(envs[row]).step(alone)
            steps.append(envs[row].step(action))
            each_previous[row] = {"prev_act": action, "prev_rew": steps[-1][1]}
        obs, rewards, _, _, info = zip(*steps, strict=True)
        previous = {"prev_act": batched, "prev_rew": rewards}


def _remembers(subject: AlgorithmUnderTest, wanted: Settings) -> None:
    env = _env(subject.plain, subject.actions[0])
    with _trained(subject, env, wanted) as trainer:
        policy = trainer.policy
        _play(policy, env, deterministic=True)
        first, other, last = (env().reset(seed=seed)[0] for seed in range(3))
        previous = {"prev_act": policy.act(first)[0], "prev_rew": 0.0}
        states = [policy.act(last, policy.act(obs)[1], **previous)[1] for obs in (first, other)]
        differs = find_mismatch(states[0], states[1], "state", Tolerance())
        _require(differs, "its state does not depend on earlier observations.")
        if policy.has_actor:
            with subject.start(env, **wanted) as fresh:
                ours, start = (each.actor.trunk.memory for each in (policy, fresh.policy))
            # A module that the user gave is shared by both runs, so it shows no difference.
            weights = zip(ours.named_parameters(), start.parameters(), strict=True)
            for (name, weight), before in weights if ours is not start else ():
                has_learnt = not (weight.requires_grad and torch.equal(weight, before))
                _require(has_learnt, f"training does not reach the memory's weights {name}.")


def _learns_values(subject: AlgorithmUnderTest, ending: Ending, action: str) -> None:
    make_env = partial(ConstantRewardEnv, ACTIONS[action], ending=ending)
    env, gamma = make_env(), subject.settings.get("gamma", 0.5)
    obs = np.stack([env.observation(step) for step in range(env.length)])
    expected = np.array([env.value(gamma, step) for step in range(env.length)])
    wanted = {"gamma": gamma, "lr": 5e-3, "tau": 0.2, "train_every": 2}
    settings = dict(subject.cls.supports.value_settings)
    make_readable, obs = subject.readable(make_env, obs)
    with subject.start(make_readable, **(wanted | settings)) as trainer:
        in_a_row = 0
        # Several times in a row, so that a value on its way to a wrong one does not pass.
        while in_a_row < 3:
            trainer.run(steps=trainer.steps + 64)
            found = trainer.policy.act(obs, details=True)[2].value
            in_a_row = in_a_row + 1 if np.abs(found - expected).max() < VALUE_TOLERANCE else 0
            _require(
                in_a_row or trainer.steps < VALUE_STEPS,
                f"after {trainer.steps} steps of {ending} episodes with a reward of 1 and "
                f"gamma={gamma}, its values are {found.round(2)} and not {expected}. Bootstrap "
                "after a truncation, and not after a termination. If it needs other "
                "hyperparameters to learn plain returns, give them as `supports.value_settings`.",
            )


def _captures(subject: AlgorithmUnderTest, env: MakeEnv, wanted: Settings) -> None:
    with _trained(subject, env, wanted) as trainer:
        policy, collector = trainer.policy, trainer.collector
        for step, report in policy.capture_report().items():
            _require(report.startswith("native"), f"its step {step} runs {report}.")
        data = None
        if collector is not None:
            collector.collect(n_step=16)
            data = collector.buffer
        if isinstance(source := trainer.source, DatasetSource):
            data = Mixture(data, source.buffer, source.share)
        eager, start = copy.deepcopy(policy), _weights(policy)
        eager.capture = False
        _play(eager, env, deterministic=True)
        expected = eager.update(copy.deepcopy(data))
        _require_close(policy.update(data), expected, "captured metrics", 1e-2, 1e-3)
        # As a whole, since Adam turns the rounding noise of a zero gradient into a full step.
        error, change = (np.linalg.norm(w - _weights(eager)) for w in (_weights(policy), start))
        _require(
            error <= 0.05 * change,
            f"an update moves the weights by {change:.2g}, and a captured one ends {error:.2g} "
            "away from an eager one.",
        )


def _exports(subject: AlgorithmUnderTest, env: MakeEnv, wanted: Settings) -> None:
    """Export itself holds the file to `policy.act`. A policy's own `forward` rules it out."""
    with _trained(subject, env, wanted) as trainer, tempfile.TemporaryDirectory() as folder:
        if refusal(trainer.policy) is None:
            export_policy(trainer.policy, f"{folder}/policy.pt2")


def _resumes(subject: AlgorithmUnderTest, env: MakeEnv, wanted: Settings) -> None:
    with _trained(subject, env, wanted) as unbroken:
        saved = unbroken.save()
        code = {"dataset": subject.datasets.get(env), "memory": OwnMemory, **subject.settings}
        code |= {"env": env, "algorithm": subject.cls}
        with load(saved, **{name: code[name] for name in slots(saved)}) as resumed:
            for _ in range(3):
                unbroken.step()
                resumed.step()
            ours, theirs = (
                {"gradient_steps": run.policy.gradient_steps, **run.policy.state_dict()}
                for run in (resumed, unbroken)
            )
            if mismatch := find_mismatch(ours, theirs, "resumed", Tolerance()):
                raise AssertionError(
                    f"{mismatch}. Keep all state in attributes, and draw noise only from PyTorch's "
                    "generator or `self.rng`."
                )
