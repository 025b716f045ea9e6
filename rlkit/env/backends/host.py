"""One env, in whichever process it lives: checks what it returns, saves it and restores it."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from gymnasium import wrappers

from rlkit.env import agents, masks, numeric, sharing, state
from rlkit.env.atari import AtariGame
from rlkit.env.copies import AgentCopies
from rlkit.env.foreign import is_vector_env
from rlkit.env.layers import layers_of, wrapper_chain
from rlkit.env.resuming.env_state import EnvState, lost, summary
from rlkit.env.resuming.replay import Record, Replay
from rlkit.env.rows import RESTARTED, Transition, detach
from rlkit.env.statistics.learning_wrappers import LearningWrappers
from rlkit.env.tensor_ids import as_single, is_tensor_view
from rlkit.redaction import find_secrets, hide, holds_secret
from rlkit.seeding import derive_seed

# What these return depends on earlier episodes, so it cannot tell whether a replay went right.
_REMEMBERING = (wrappers.NormalizeObservation, wrappers.NormalizeReward)
_SNAPSHOT_VERSION = 2

_OLD_API = (
    "Gymnasium's API is `obs, info = reset(seed=None, options=None)` and `obs, reward, "
    "terminated, truncated, info = step(action)`. Update the env, or wrap one written for the old "
    "Gym with shimmy.GymV21CompatibilityV0."
)


class EnvHost:
    """Owns an env. What it returns shares no arrays or containers with that env.

    A snapshot holds the env's changed state by value. Some state cannot be read, such as Box2D's,
    so the host also keeps how the episode began and the actions since, as far as `replay` allows.
    """

    def __init__(self, make: Callable[[], Any], env_id: int, replay: Replay) -> None:
        self.env = env = agents.adapt(as_single(make()))
        if not (hasattr(env, "step") and hasattr(env, "reset")):
            raise TypeError(f"The function for env {env_id} returned {env!r}, which is not an env.")
        self.core = getattr(env, "unwrapped", env)
        if is_vector_env(env):
            raise TypeError(
                f"Env {env_id} is, or wraps, a vector env. Pass that vector env, or the function "
                "that makes it, by itself and without vectorize."
            )
        self._id = env_id
        self._wrappers: list[LearningWrappers] | None = None
        copies = [wrapper_chain(each) for each in self.parts() if each is not env]
        self._state = EnvState(self._layers(), parts=copies)
        self._state.secrets |= find_secrets(getattr(make, "keywords", None))
        self.set_replay(replay)
        self._read_obs = numeric.reader_for(self.spaces()[0])
        method = None if isinstance(env, agents.AgentEnv) else masks.find_method(self._layers())
        masked = env if method is None else masks.MaskInInfo(env, method)
        self._driver = self._state.with_own_generators(masked)
        """What is stepped and reset: as a rule the env itself."""
        self._pending_seed: int | None = None
        self._assigned: dict[str, Any] = {}
        self._is_started = False
        self._record: Record | None = None
        self._actions: list[Any] = []
        self._steps = 0
        self._return: Any = 0.0
        self._last: Transition = (None, 0.0, False, False, None)

    def set_replay(self, replay: Replay) -> None:
        self._replay, self._limit = replay, replay.limit
        # Any other env may keep state where it cannot be seen, so it is replayed in any case.
        is_known = self._state.is_simulator or self._state.hooked
        self._always_replays = replay.is_asked_for and not is_known

    def spaces(self) -> tuple[Any, Any]:
        return getattr(self.env, "observation_space", None), getattr(self.env, "action_space", None)

    def seed(self, seed: int | None) -> None:
        """Seed the next reset, which is the only way that Gymnasium offers."""
        self._pending_seed = seed
        space = self.spaces()[1]
        if seed is not None and hasattr(space, "seed"):
            space.seed(derive_seed(seed, "action space"))

    def reset(self, kwargs: dict[str, Any]) -> tuple[Any, dict[Any, Any]]:
        if self._pending_seed is not None and kwargs.get("seed") is None:
            kwargs = {**kwargs, "seed": self._pending_seed}
        generator = state.generator_state(self.core) if self._limit else None
        first = self._state.read() if self._always_replays else None
        try:
            result = self._driver.reset(**detach(kwargs)) if kwargs else self._driver.reset()
        except TypeError as error:
            if "unexpected keyword argument 'seed'" not in str(error):
                raise
            raise TypeError(f"The reset of env {self._id} takes no seed. {_OLD_API}") from error
        if not masks.is_sound(result, 2):
            raise TypeError(f"The reset of env {self._id} did not return (obs, info). {_OLD_API}")
        self._pending_seed = None
        self._record = Record(generator, detach(kwargs) if kwargs else {}, first)
        self._actions, self._steps, self._return = self._record.actions, 0, 0.0
        self._is_started = True
        self._last = (result[0], 0.0, False, False, None)
        return self._copy_obs(result[0]), detach(result[1]) if result[1] else {}

    def step(self, action: object) -> Transition:
        return self.copied(self.advance(action))

    def advance(self, action: object) -> Transition:
        """Step the env. The observation and info are its own, which it may change later."""
        self._steps += 1
        if self._steps <= self._limit:
            self._actions.append(action if type(action) is int else detach(action))
        result = self._driver.step(action)
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            count = len(result) if isinstance(result, tuple | list) else 1
            old = " (the old four-value step)" if count == 4 else ""
            raise TypeError(
                f"The step of env {self._id} returned {count} values{old}, not 5. {_OLD_API}"
            ) from None
        if type(reward) is not float:
            reward = self._read_reward(reward)
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated, truncated = bool(terminated), bool(truncated)
        self._return = self._return + reward
        self._last = last = (obs, reward, terminated, truncated, info)
        return last

    def copied(self, transition: Transition) -> Transition:
        """What `advance` gave, with copies of the observation and the info; None for no info."""
        obs, reward, terminated, truncated, info = transition
        if info and not isinstance(info, dict):
            raise TypeError(f"Env {self._id} returned {info!r} as its info. Return a dict.")
        return self._copy_obs(obs), reward, terminated, truncated, detach(info) if info else None

    def _copy_obs(self, obs: object) -> object:
        if type(obs) is np.ndarray and obs.ndim and not obs.dtype.hasobject:
            return obs.copy()
        return obs if type(obs) is agents.Events else self._read_obs(obs)

    def step_afresh(self, action: object) -> Transition:
        """Answer a step that was meant for an env whose worker died. It earned no reward."""
        obs, info = self.reset({})
        return obs, None, False, True, {**info, RESTARTED: True}

    def _read_reward(self, reward: object) -> Any:
        if isinstance(reward, int | float | np.number):
            return float(reward)
        if (array := numeric.as_numbers(reward)) is None:
            raise TypeError(
                f"Env {self._id} returned the reward {reward!r}. Return a number or a vector."
            )
        return array.astype(np.float64) if array.ndim else float(array)

    def _layers(self) -> list[Any]:
        return wrapper_chain(self.env)

    def parts(self) -> list[Any]:
        """The env or, if its agents each have a copy of one, those."""
        return [*self.core.envs.values()] if isinstance(self.core, AgentCopies) else [self.env]

    def get_attr(self, key: str) -> Any:
        layers = wrapper_chain(self.parts()[0])
        return getattr(next((x for x in layers if hasattr(x, key)), layers[-1]), key)

    def set_attr(self, key: str, value: object) -> None:
        # The innermost owner, because a wrapper that forwards reads would hide the env's own copy.
        for layers in map(wrapper_chain, self.parts()):
            owners = [layer for layer in layers if hasattr(layer, key)]
            setattr((owners or layers)[-1], key, detach(value))
        self._assigned[key] = detach(value)

    def apply(self, function: Callable[[Any], Any]) -> Any:
        return function(self.env.env if isinstance(self.env, agents.AgentEnv) else self.env)

    def ask_wrappers(self, method: str, *arguments: object) -> list[Any]:
        """Call a method of the `LearningWrappers` of each of the `parts`."""
        if self._wrappers is None:
            self._wrappers = [LearningWrappers(layers_of(env)[:-1]) for env in self.parts()]
        return [getattr(each, method)(*arguments) for each in self._wrappers]

    def render(self, kwargs: dict[str, Any]) -> Any:
        return detach(self.env.render(**kwargs))

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _time_limits(self) -> list[Any]:
        return [layer for layer in self._layers() if type(layer) is wrappers.TimeLimit]

    def time_limit(self) -> int | None:
        limits: list[Any] = [_time_limit_of(part) for part in self.parts()]
        return None if None in limits else max(limits)

    def _outcome(self) -> str:
        """A digest of where the episode has got to."""
        obs, _, terminated, truncated, _ = self._last
        seen: tuple[object, ...] = (obs, terminated, truncated), self._return
        chains = [wrapper_chain(part) for part in self.parts()]
        if any(isinstance(layer, _REMEMBERING) for layers in chains for layer in layers):
            seen = (terminated, truncated), *(layers[-1] for layers in chains)
        return state.fingerprint((*seen, state.generator_state(self.core)), opens_deques=False)

    def snapshot(self) -> dict[str, Any]:
        secrets = self._state.secrets
        assigned = {k: v for k, v in self._assigned.items() if not holds_secret(v, k, secrets)}
        tree: dict[str, Any] = {
            "version": _SNAPSHOT_VERSION,
            "pending_seed": self._pending_seed,
            "generator": state.generator_state(self.core),
            "action_space": state.space_state(self.spaces()[1]),
            "assigned": {k: detach(v) for k, v in assigned.items() if state.is_plain(v)},
            "started": self._is_started,
            "values": self._state.read(),
        }
        if self._is_started and (lost(tree["values"]) or self._always_replays):
            record = self._record
            if record is None:
                tree["no_replay"] = "its episode began before the last resume"
            elif self._steps > len(record.actions) or not self._limit:
                tree["no_replay"] = self._replay.why_not(True, self._limit + 1)
            elif (packed := record.pack()) is None:
                tree["no_replay"] = "its reset options or actions are secret or not plain data"
            else:
                tree.update(packed, outcome=self._outcome())
        return tree

    def restore(self, tree: dict[str, Any]) -> str | None:
        """Go back to a snapshot, or say why that cannot be done exactly."""
        if tree.get("version", 1) > _SNAPSHOT_VERSION:
            return "it was saved by a newer rlkit"
        self._pending_seed, self._assigned = None, {}
        for key, value in tree["assigned"].items():
            self.set_attr(key, value)
        if tree.get("started") and not self._is_started:
            # It makes the parts that are loaded in place, or cannot be loaded. An env with many
            # agents gets a seed at every reset, and may count on one.
            self.reset({"seed": 0} if isinstance(self.env, agents.AgentEnv) else {})
        state.set_space_state(self.spaces()[1], tree["action_space"])
        reason = self._load(tree) if "values" in tree else self._load_version_1(tree)
        # Also after a failure, so that the episodes which follow are new, yet repeatable.
        state.set_generator_state(self.core, tree["generator"])
        self._pending_seed = tree["pending_seed"]
        return tree.get("reason", reason)

    def _load(self, tree: dict[str, Any]) -> str | None:
        values, self._record, self._is_started = tree["values"], None, tree["started"]
        if problems := self._state.write(values):
            return summary(problems)
        missing = lost(values)
        if not tree["started"] or "reason" in tree:
            return None
        if not missing and not (self._always_replays and tree.keys() & {"start", "no_replay"}):
            return None
        if refusal := tree.get("no_replay") or self._why_no_replay(tree):
            return ", and ".join(filter(None, (summary(missing), refusal)))
        reason = self._play_again(tree)
        if state.fingerprint(self._state.read()) != state.fingerprint(values):
            self._state.write(values)  # What outlasts episodes has counted this one twice.
        return reason

    def _load_version_1(self, tree: dict[str, Any]) -> str | None:
        """It has what the env's hooks gave, or else only the record of its episode."""
        self._record = None
        if "state" in tree:
            if self._state.hooked is None:
                return "it was saved by its state_dict, but now has no load_state_dict"
            self._state.hooked.load_state_dict(copy.deepcopy(tree["state"]))
            for layer, elapsed in zip(self._time_limits(), tree["elapsed"], strict=False):
                layer._elapsed_steps = elapsed
        elif "start" in tree and "reason" not in tree:
            if refusal := self._why_no_replay(tree):
                return f"this older checkpoint holds only its actions, and {refusal}"
            return self._play_again(tree)
        return None

    def _why_no_replay(self, tree: dict[str, Any]) -> str | None:
        return self._replay.why_not(self._state.is_simulator, len(Record.unpack(tree).actions))

    def _play_again(self, tree: dict[str, Any]) -> str | None:
        record = Record.unpack(tree)
        if record.first is not None:
            self._state.write(record.first)
        try:
            state.set_generator_state(self.core, record.generator)
            self.reset(record.kwargs)
            for action in record.actions:
                self.step(detach(action))
        except Exception as error:  # A replay that strays may end early or make an illegal move.
            return f"replaying its episode raised {hide(repr(error))}"
        if self._outcome() != tree["outcome"]:
            return (
                "replaying its episode gave other results: it has changed, remembers earlier "
                "episodes, or draws random numbers from somewhere other than self.np_random"
            )
        return None


def _time_limit_of(env: object) -> int | None:
    layers = wrapper_chain(env)
    limits = [x._max_episode_steps for x in layers if type(x) is wrappers.TimeLimit]
    limits += [x.settings.max_episode_steps for x in layers if type(x) is AtariGame]
    own = layers[-1].max_episode_steps if is_tensor_view(layers[-1]) else None
    return min(filter(None, [*limits, own]), default=None)


def check_distinct(hosts: Collection[EnvHost]) -> None:
    cores = [layers_of(wrapper_chain(env)[-1])[-1] for host in hosts for env in host.parts()]
    if len(set(map(id, cores))) < len(cores):
        raise sharing.SharedEnvError(
            "Two of env_fns returned the same env object, or wrappers around it. Each must make a "
            "new env. If there can be only one, use num_envs=1."
        )
