"""One env, in whichever process it lives: checks what it returns and can replay its episode."""

import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import vector, wrappers

from rlkit.env import agents, state
from rlkit.env.rows import RESTARTED, detach

# (obs, reward, terminated, truncated, info)
Transition = tuple[Any, Any, Any, Any, Any]

REPLAY_LIMIT = 100_000

# What these remember of earlier episodes shapes later data, and a replay cannot bring it back.
_REMEMBERING = (wrappers.NormalizeObservation, wrappers.NormalizeReward, wrappers.Autoreset)
# `gymnasium.make` adds these. Their only state that matters is the time limit's count.
_STANDARD = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)
_CHECKED_STEPS = 2  # The checker looks at no later ones.

_OLD_API = (
    "Gymnasium's API is `obs, info = reset(seed=None, options=None)` and `obs, reward, "
    "terminated, truncated, info = step(action)`. Update the env, or wrap one written for the old "
    "Gym with shimmy.GymV21CompatibilityV0."
)


class EnvHost:
    """Owns an env. What it returns shares no arrays or containers with that env.

    Pickling silently loses the state of MuJoCo and Box2D envs, so for snapshots the host keeps how
    the episode began and up to `replay_limit` actions since.
    """

    def __init__(self, make: Callable[[], Any], env_id: int, replay_limit: int) -> None:
        self.env = env = agents.adapt(make())
        if not (hasattr(env, "step") and hasattr(env, "reset")):
            raise TypeError(f"The function for env {env_id} returned {env!r}, which is not an env.")
        self.core = getattr(env, "unwrapped", env)
        if isinstance(self.core, vector.VectorEnv) or hasattr(env, "env_num"):
            raise TypeError(
                f"Env {env_id} is, or wraps, a vector env. Pass that vector env by itself."
            )
        self._id = env_id
        self._limit = replay_limit
        self._pending_seed: int | None = None
        self._assigned: dict[str, Any] = {}
        self._start: tuple[Any, dict[str, Any]] | None = None
        self._actions: list[Any] = []
        self._steps = 0
        self._return: Any = 0.0
        self._last: Any = None
        # Nobody else holds an env that was made from an id, so its wrappers stay as they are.
        self._may_go_bare = getattr(make, "func", None) is gymnasium.make
        self._bare_limit: Any = None
        """The time limit, once `step` counts for it and passes by the idle wrappers within it."""

    def spaces(self) -> tuple[Any, Any]:
        return getattr(self.env, "observation_space", None), getattr(self.env, "action_space", None)

    def seed(self, seed: int | None) -> None:
        """Seed the next reset, which is the only way that Gymnasium offers."""
        self._pending_seed = seed
        space = self.spaces()[1]
        if seed is not None and hasattr(space, "seed"):
            space.seed(seed)

    def reset(self, kwargs: dict[str, Any]) -> tuple[Any, dict[Any, Any]]:
        if self._pending_seed is not None and kwargs.get("seed") is None:
            kwargs = {**kwargs, "seed": self._pending_seed}
        generator = state.generator_state(self.core) if self._limit else None
        try:
            result = self.env.reset(**detach(kwargs)) if kwargs else self.env.reset()
        except TypeError as error:
            if "unexpected keyword argument 'seed'" not in str(error):
                raise
            raise TypeError(f"The reset of env {self._id} takes no seed. {_OLD_API}") from error
        if not (isinstance(result, tuple | list) and len(result) == 2 and _is_info(result[1])):
            raise TypeError(f"The reset of env {self._id} did not return (obs, info). {_OLD_API}")
        if self._may_go_bare and self._steps >= _CHECKED_STEPS:
            self._may_go_bare = False
            *outer, core = self._layers()
            if tuple(map(type, outer)) == _STANDARD and outer[-1].env is core:
                self._bare_limit = self.env
        self._pending_seed = None
        self._start = (generator, detach(kwargs) if kwargs else {})
        self._actions, self._steps, self._return = [], 0, 0.0
        self._last = (result[0], False, False)
        return detach(result[0], objects=True), detach(result[1]) if result[1] else {}

    def step(self, action: Any) -> Transition:
        self._steps += 1
        if self._steps <= self._limit:
            self._actions.append(action if type(action) is int else detach(action))
        limit = self._bare_limit
        result = (self.env if limit is None else self.core).step(action)
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            count = len(result) if isinstance(result, tuple | list) else 1
            old = " (the old four-value step)" if count == 4 else ""
            raise TypeError(
                f"The step of env {self._id} returned {count} values{old}, not 5. {_OLD_API}"
            ) from None
        if limit is not None:
            limit._elapsed_steps += 1
            if limit._elapsed_steps >= limit._max_episode_steps:
                truncated = True
        if type(reward) is not float:
            reward = self._read_reward(reward)
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated, truncated = bool(terminated), bool(truncated)
        self._return = self._return + reward
        self._last = (obs, terminated, truncated)
        if type(obs) is np.ndarray and not obs.dtype.hasobject:
            obs = obs.copy()
        elif type(obs) is not agents.Events:
            obs = detach(obs, objects=True)
        return obs, reward, terminated, truncated, self._read_info(info) if info else None

    def step_afresh(self, action: Any) -> Transition:
        """Answer a step that was meant for an env whose worker died. It earned no reward."""
        obs, info = self.reset({})
        return obs, None, False, True, {**info, RESTARTED: True}

    def _read_reward(self, reward: Any) -> Any:
        if isinstance(reward, int | float | np.number):
            return float(reward)
        array = np.asarray(reward)
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"Env {self._id} returned the reward {reward!r}. Return a number or a vector."
            )
        return array.astype(np.float64)

    def _read_info(self, info: Any) -> dict[Any, Any]:
        if not isinstance(info, dict):
            raise TypeError(f"Env {self._id} returned {info!r} as its info. Return a dict.")
        return detach(info)

    def _layers(self) -> Iterator[Any]:
        """The wrappers from the outside in, then the env itself."""
        layer = self.env
        while layer is not self.core and hasattr(layer, "env"):
            yield layer
            layer = layer.env
        yield self.core

    def _owner(self, key: str) -> Any:
        return next((layer for layer in self._layers() if hasattr(layer, key)), self.core)

    def get_attr(self, key: str) -> Any:
        return getattr(self._owner(key), key)

    def set_attr(self, key: str, value: Any) -> None:
        # The innermost owner, because a wrapper that forwards reads would hide the env's own copy.
        owners = [layer for layer in self._layers() if hasattr(layer, key)]
        setattr(owners[-1] if owners else self.core, key, detach(value))
        self._assigned[key] = detach(value)

    def apply(self, function: Callable[[Any], Any]) -> Any:
        self._may_go_bare, self._bare_limit = False, None  # it may change the wrappers
        return function(self.env.env if isinstance(self.env, agents.AgentEnv) else self.env)

    def render(self, kwargs: dict[str, Any]) -> Any:
        return detach(self.env.render(**kwargs))

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _hooked(self) -> Any:
        """The layer whose own hooks cover the whole env, if there is one."""
        layer = next(layer for layer in self._layers() if type(layer) not in _STANDARD)
        return layer if state.has_hooks(layer) else None

    def _time_limits(self) -> list[Any]:
        return [layer for layer in self._layers() if type(layer) is wrappers.TimeLimit]

    def time_limit(self) -> int | None:
        return min((layer._max_episode_steps for layer in self._time_limits()), default=None)

    def _outcome(self) -> str:
        return state.fingerprint((self._last, self._return, state.generator_state(self.core)))

    def snapshot(self) -> dict[str, Any]:
        tree: dict[str, Any] = {
            "pending_seed": self._pending_seed,
            "generator": state.generator_state(self.core),
            "action_space": state.space_state(self.spaces()[1]),
            "assigned": {k: detach(v) for k, v in self._assigned.items() if state.is_plain(v)},
        }
        hooked = self._hooked()
        if hooked is not None:
            tree["state"] = copy.deepcopy(hooked.state_dict())
            tree["elapsed"] = [layer._elapsed_steps for layer in self._time_limits()]
            tree["started"] = self._start is not None
        elif reason := self._why_no_replay():
            tree["reason"] = reason
        elif self._start is not None:
            tree["start"] = copy.deepcopy(self._start)
            tree["actions"] = _pack(self._actions)
            tree["outcome"] = self._outcome()
        return tree

    def _why_no_replay(self) -> str | None:
        if self._start is None:
            return None
        if not self._limit:
            return "replay is turned off"
        for layer in self._layers():
            if isinstance(layer, _REMEMBERING) or state.has_hooks(layer):
                name = type(layer).__name__
                if not state.has_hooks(layer):
                    return f"its {name} wrapper keeps state across episodes"
                return f"the wrappers around {name} have no state_dict and load_state_dict"
        if self._steps > self._limit:
            return f"its episode is longer than the {self._limit} steps that are kept for replay"
        if not state.is_plain([self._start, self._actions, self._assigned]):
            return "its reset options, actions or assigned attributes are not plain data"
        return None

    def restore(self, tree: dict[str, Any]) -> str | None:
        """Go back to a snapshot, or say why that cannot be done exactly."""
        self._pending_seed = None
        for key, value in tree["assigned"].items():
            self.set_attr(key, value)
        reason = tree.get("reason")
        if reason is None and "state" in tree:
            reason = self._load(tree)
        elif reason is None and "start" in tree:
            reason = self._replay(tree)
        elif reason is None:
            self._start = None
        # Also after a failure, so that the episodes which follow are new, yet repeatable.
        state.set_generator_state(self.core, tree["generator"])
        state.set_space_state(self.spaces()[1], tree["action_space"])
        self._pending_seed = tree["pending_seed"]
        return reason

    def _load(self, tree: dict[str, Any]) -> str | None:
        hooked = self._hooked()
        if hooked is None:
            return "it was saved by its state_dict, but now has no load_state_dict"
        if tree["started"] and self._start is None:
            self.reset({})  # Gymnasium refuses to step an env that was never reset.
        hooked.load_state_dict(copy.deepcopy(tree["state"]))
        for layer, elapsed in zip(self._time_limits(), tree["elapsed"], strict=False):
            layer._elapsed_steps = elapsed
        return None

    def _replay(self, tree: dict[str, Any]) -> str | None:
        if not self._limit:
            return "replay is turned off"
        generator, kwargs = tree["start"]
        actions = tree["actions"]
        actions = actions.tolist() if isinstance(actions, np.ndarray) else actions
        actions = list(actions["rows"]) if isinstance(actions, dict) else actions
        if len(actions) > self._limit:
            return f"its episode is longer than the {self._limit} steps that are kept for replay"
        try:
            state.set_generator_state(self.core, generator)
            self.reset(kwargs)
            for action in actions:
                self.step(detach(action))
        except Exception as error:  # A replay that strays may end early or make an illegal move.
            return f"replaying its episode raised {error!r}"
        if self._outcome() != tree["outcome"]:
            return (
                "replaying its episode gave other results: it has changed, remembers earlier "
                "episodes, or draws random numbers from somewhere other than self.np_random"
            )
        return None


def check_distinct(hosts: Collection[EnvHost]) -> None:
    if len({id(host.core) for host in hosts}) < len(hosts):
        raise ValueError("Two of env_fns returned the same env object. Each must make a new env.")


def _is_info(value: Any) -> bool:
    return value is None or isinstance(value, dict)


def _pack(actions: list[Any]) -> Any:
    """A long log as one array, where that loses neither type nor shape."""
    if actions and all(type(action) is int for action in actions):
        return np.array(actions)
    numeric = all(isinstance(action, np.generic | np.ndarray) for action in actions)
    if numeric and len({(action.dtype, action.shape) for action in actions}) == 1:
        return {"rows": np.array(actions)}
    return detach(actions)
