"""Play an env at random, and report what would break training or make it unrepeatable."""

import contextlib
import copy
import dataclasses
import importlib
import reprlib
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlkit.checks import check_count
from rlkit.env import atari, atari_ids, masks, tensor_ids
from rlkit.env.foreign import is_live
from rlkit.env.layers import wrapper_chain
from rlkit.env.numeric import reader_for
from rlkit.env.rows import stack_infos
from rlkit.errors import UnsupportedSpaceError
from rlkit.seeding import derive_seed, stream
from rlkit.spaces import ActionCodec, ObservationCodec, ObservationError, Padder, stack, unstack
from rlkit.spaces.masks import AUTO, UnclearMaskError
from rlkit.testing.close import Tolerance, find_mismatch
from rlkit.testing.env_faults import Fault, observation_faults, reward_faults
from rlkit.testing.env_report import EnvReport, Finding, Severity

if TYPE_CHECKING:
    from rlkit.env import TensorEnv

_REPLAYED_CALLS = 300
_OLD_STEP = (
    "`step` returns four values, as in the old Gym API. Return `obs, reward, terminated, "
    "truncated, info`, with `truncated` for time limits."
)
_OLD_RESET = (
    "`reset` follows the old Gym API. Define `reset(self, *, seed=None, options=None)`, call "
    "`super().reset(seed=seed)` in it, and return `obs, info`."
)


class _CannotGoOnError(Exception):
    """A fault has been reported after which nothing more can be tried."""


def check_env(
    env: "str | gymnasium.Env | TensorEnv | Callable[[], object]", steps: int = 1000, seed: int = 0
) -> EnvReport:
    """Take `steps` random legal actions in an env, and replay the first from the same seed.

    A tensor env is also played in many rows at once, to find a row that depends on another.

    Args:
        env: One env, an id or a function that makes an env. One made here is closed.

    Returns:
        A printable report: `ok` says that it has no errors, and `findings` has the warnings too.
    """
    steps, seed = check_count("steps", steps), check_count("seed", seed, 0)
    with contextlib.ExitStack() as cleanup:
        made = _make(env)
        if tensor_ids.is_tensor_env(made):
            name = env if isinstance(env, str) else type(made).__name__
            return _check_tensor_env(made, name, steps, seed)
        if made is not env and hasattr(made, "close"):
            cleanup.callback(made.close)
        if hasattr(made, "num_envs") or hasattr(made, "env_num"):
            raise TypeError("check_env takes one env, not a vector env. Pass one of its envs.")
        if not (hasattr(made, "reset") and hasattr(made, "step")):
            wanted = "an env, its id or a function that makes it"
            raise TypeError(f"check_env takes {wanted}, not {made!r}.")
        name = env if isinstance(env, str) else type(getattr(made, "unwrapped", made)).__name__
        return _EnvChecker(made, seed).run(name, steps)


def _check_tensor_env(env: "TensorEnv", name: str, steps: int, seed: int) -> EnvReport:
    making, rows = tensor_ids.making(), importlib.import_module("rlkit.testing.tensor_check")
    try:
        findings = list(rows.row_findings(making.tensor_env(env), steps, seed))
        single = making.to_gymnasium(env, capture=False)
    except Exception as error:
        message = " ".join([f"It raised {_cause(error)}", *getattr(error, "__notes__", ())])
        return EnvReport(name, 0, 0, (Finding("error", "exception", message),))
    report = _EnvChecker(single, seed).run(name, steps)
    findings = sorted([*findings, *report.findings], key=lambda finding: finding.severity)
    return dataclasses.replace(report, findings=tuple(findings))


def _cause(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


def _make(env: object) -> Any:
    if tensor_ids.is_id(env):
        return tensor_ids.making().tensor_env(env)
    if atari_ids.is_id(env):
        return atari.make(atari_ids.spec(env))
    if isinstance(env, str):
        atari_ids.register(env)
        try:
            # Gymnasium's own checker would raise at the first fault, and hide the others.
            return gymnasium.make(env, disable_env_checker=True)
        except (gymnasium.error.Error, ImportError) as error:
            raise ValueError(f"Cannot make the env {env!r}: {error}") from error
    return env() if callable(env) and not is_live(env) else env


class _EnvChecker:
    def __init__(self, env: gymnasium.Env, seed: int) -> None:
        self.env, self.seed = env, seed
        self.rng = stream(seed, "env check")
        self.findings: dict[tuple[str, str], Finding] = {}
        self.codec: ActionCodec | None = None
        self.steps = self.episodes = 0
        self.call = ""  # the latest call to the env, in words
        self.mask: np.ndarray | None = None
        self.has_masks = False
        self.handed_out: dict[str, tuple[Any, Any]] = {}  # name: (the env's object, a copy)
        # For the replay: (the call in words, its method, a copy of its result)
        self.log: list[tuple[str, Callable[[], Any], Any]] = []

    def run(self, name: str, steps: int) -> EnvReport:
        with contextlib.suppress(_CannotGoOnError):
            self.check_spaces()
            # A tensor env's `per_env` attributes rightly outlast episodes.
            view: Any = self.env if tensor_ids.is_tensor_view(self.env) else None
            first = view and view.state_dict()
            self.play(steps)
            if view:
                view.load_state_dict(first)
            self.replay()
        findings = sorted(self.findings.values(), key=lambda finding: finding.severity)
        return EnvReport(name, self.steps, self.episodes, tuple(findings))

    def report(self, severity: Severity, check: str, kind: str, message: str) -> None:
        self.findings.setdefault((check, kind), Finding(severity, check, message))

    def stop(self, check: str, message: str) -> _CannotGoOnError:
        self.report("error", check, message, message)
        return _CannotGoOnError()

    def check_spaces(self) -> None:
        for name in ("observation_space", "action_space"):
            space = getattr(self.env, name, None)
            if not isinstance(space, spaces.Space):
                found = "not set" if space is None else f"a {type(space).__module__} object"
                self.stop("spaces", f"`{name}` is {found}. Make it one of `gymnasium.spaces`.")
        if self.findings:
            raise _CannotGoOnError
        self.sampler = copy.deepcopy(self.env.action_space)
        self.sampler.seed(derive_seed(self.seed, "action space"))
        self.padder = None
        try:
            observations = ObservationCodec(self.env.observation_space)
        except UnsupportedSpaceError as error:
            self.report("warning", "spaces", "obs", str(error))
        else:
            try:
                self.padder = Padder.if_needed(observations, None, self.env.action_space, AUTO)
            except UnsupportedSpaceError as error:
                raise self.stop("spaces", str(error)) from None
        try:
            self.codec = ActionCodec(self.env.action_space, integers_as_choices=True)
        except UnsupportedSpaceError as error:
            self.report("warning", "spaces", "action", str(error))
            return
        for leaf in self.codec.leaves:
            if leaf.kind == "box" and not leaf.bounded.all():
                message = f"{leaf.name} is unbounded, which rules out algorithms such as SAC."
                self.report("warning", "spaces", leaf.name, message)

    def play(self, steps: int) -> None:
        self.reset(self.seed)
        length = 0
        while self.steps < steps:
            length += 1
            if self.step(self.choose_action(), length):
                self.episodes, length = self.episodes + 1, 0
                self.reset(None)
        is_view = tensor_ids.is_tensor_view(self.env)
        declares = self.env if is_view else getattr(self.env, "spec", None)
        limit = getattr(declares, "max_episode_steps", None)
        if not self.episodes and limit is None:
            wrap = "wrap the env in `gymnasium.wrappers.TimeLimit`"
            remedy = "set `max_episode_steps`" if is_view else wrap
            message = (
                f"No episode ended in {steps} steps, and evaluation waits for whole episodes. "
                f"If they can be endless, {remedy}."
            )
            self.report("warning", "episodes", "", message)

    def choose_action(self) -> Any:
        if self.codec is None:
            return self.sampler.sample()
        parts = self.codec.flatten(self.codec.sample(self.rng, 1, self.mask))
        # Policies saturate and start near zero, and that is where envs divide by zero.
        if self.rng.random() < 0.2:
            for leaf, part in zip(self.codec.leaves, parts, strict=True):
                if leaf.kind == "box":
                    extreme = (leaf.low, leaf.high, np.clip(0, leaf.low, leaf.high))
                    choice = self.rng.integers(3, size=leaf.shape if self.steps % 2 else ())
                    part[0] = np.where(leaf.bounded, np.choose(choice, extreme), part[0])
        return unstack(self.codec.nest(parts), self.env.action_space)[0]

    def reset(self, seed: int | None) -> None:
        def call() -> Any:
            return self.env.reset() if seed is None else self.env.reset(seed=seed)

        self.call = f"The reset before episode {self.episodes + 1}"
        result = self.attempt(call)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise self.stop("api", _OLD_RESET)
        self.record(call, result)
        self.inspect(*result, done=False)

    def step(self, action: object, length: int) -> bool:
        self.call = f"Step {length} of episode {self.episodes + 1}, with action {_show(action)},"
        given = copy.deepcopy(action)
        result = self.attempt(lambda: self.env.step(given))
        count = len(result) if isinstance(result, tuple | list) else None
        if count != 5:
            wrong = f"`step` returned {reprlib.repr(result)}, not Gymnasium's five values."
            raise self.stop("api", _OLD_STEP if count == 4 else wrong)
        obs, reward, terminated, truncated, info = result
        self.steps += 1
        if not isinstance(info, dict):
            message = f"{self.call} returned a {type(info).__name__} as info, not a dict."
            raise self.stop("api", message)
        for name, flag in (("terminated", terminated), ("truncated", truncated)):
            if not isinstance(flag, bool | np.bool_):
                message = f"{self.call} returned {name} = {reprlib.repr(flag)}, not a bool."
                if isinstance(flag, dict | list | tuple | str) or np.ndim(flag):
                    raise self.stop("api", message)
                self.report("warning", "api", name, message)
        if find_mismatch(_snapshot(given), _snapshot(action), "action", Tolerance()):
            message = f"{self.call} changed the action in place. Copy it first."
            self.report("warning", "aliasing", "action", message)
        self.record(lambda: self.env.step(copy.deepcopy(action)), result)
        done = bool(terminated or truncated)
        self.inspect(obs, info, done, *reward_faults(reward))
        return done

    def attempt(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:
            # Under a Gymnasium wrapper, the old API shows only as a failure to unpack or call.
            if "expected 5, got 4" in str(error):
                raise self.stop("api", _OLD_STEP) from None
            if isinstance(error, TypeError) and "reset() got an unexpected keyword" in str(error):
                raise self.stop("api", _OLD_RESET) from None
            raise self.stop("exception", f"{self.call} raised {_cause(error)}") from None

    def record(self, call: Callable[[], Any], result: Sequence[object]) -> None:
        if len(self.log) < _REPLAYED_CALLS:
            self.log.append((self.call, call, _outcome(result)))

    def inspect(self, obs: object, info: dict[str, Any], done: bool, *faults: Fault) -> None:
        faults += tuple(observation_faults(self.env.observation_space, obs))
        for severity, check, kind, message in faults:
            self.report(severity, check, kind, f"{self.call} returned {message}")
        for name, (value, before) in self.handed_out.items():
            if find_mismatch(_snapshot(value), before, name, Tolerance()):
                message = (
                    f"{self.call} changed the {name} that the call before it had returned. Code "
                    "that keeps it, such as a wrapper, sees it change. Return a new copy each time."
                )
                self.report("warning", "aliasing", name, message)
        self.handed_out = {"obs": (obs, _snapshot(obs)), "info": (info, _snapshot(info))}
        if self.codec is not None and not done:
            method = self.attempt(lambda: masks.find_method(wrapper_chain(self.env)))
            if method is not None:
                info = {**info, masks.KEY: self.attempt(lambda: masks.read(method))}
            self.mask = self.read_mask(self.codec, obs, info)

    def read_mask(self, codec: ActionCodec, obs: object, info: dict[str, Any]) -> np.ndarray | None:
        given = {key: value for key, value in info.items() if value is not None}
        space = self.env.observation_space
        try:
            seen = stack([reader_for(space)(obs)], space), stack_infos([given])
            mask = codec.find_mask(*(seen if self.padder is None else self.padder(*seen)))
        except ObservationError as error:
            raise self.stop("observation", f"{self.call} returned {error.fault.message}.") from None
        except UnclearMaskError as error:
            self.report("warning", "mask", "unclear", f"Training will ask about this: {error}")
            return None
        except (TypeError, ValueError) as error:
            raise self.stop("mask", f"{self.call} returned a bad mask: {error}") from None
        if mask is not None and codec.find_blocked(mask) is not None:
            message = f"{self.call} returned a mask that leaves no legal action, in a live episode."
            raise self.stop("mask", message)
        if not self.steps:
            self.has_masks = mask is not None
        elif self.has_masks != (mask is not None):
            message = (
                f"{self.call} returned {'no' if mask is None else 'an'} action mask, unlike the "
                "first reset. Return one from every reset and step."
            )
            self.report("warning", "mask", "gaps", message)
        return mask

    def replay(self) -> None:
        for words, call, expected in self.log:
            self.call = f"When replayed, {words[0].lower()}{words[1:]}"
            actual = _outcome(self.attempt(call))
            if mismatch := find_mismatch(actual, expected, "result", Tolerance()):
                message = (
                    f"{self.call} differed, though the seed and actions were the same: {mismatch}. "
                    "Runs will not repeat or resume exactly. Call `super().reset(seed=seed)`, draw "
                    "only from `self.np_random`, and keep no state between episodes."
                )
                raise self.stop("seeding", message)


def _outcome(result: Sequence[object]) -> Any:
    """What a seed must decide. That leaves out `info`, which may well hold timings."""
    names = ("obs", "reward", "terminated", "truncated")
    return _snapshot(dict(zip(names, result[:-1], strict=False)))


def _snapshot(value: object, inside: tuple[int, ...] = ()) -> Any:
    """A copy of the plain data in `value`, with None for live objects and for cycles."""
    if id(value) in inside or len(inside) > 20:
        return None
    inside = (*inside, id(value))
    if isinstance(value, dict):
        return {key: _snapshot(item, inside) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return _snapshot(value.tolist(), inside) if value.dtype == object else value.copy()
    if isinstance(value, list | tuple):
        return [_snapshot(item, inside) for item in value]
    return value if isinstance(value, int | float | str | bytes | np.generic) else None


def _show(action: object) -> str:
    if isinstance(action, dict):
        return "{" + ", ".join(f"{key!r}: {_show(part)}" for key, part in action.items()) + "}"
    if isinstance(action, tuple):
        return "(" + ", ".join(map(_show, action)) + ")"
    return " ".join(str(action).split())
