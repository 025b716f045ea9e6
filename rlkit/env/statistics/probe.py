"""Finds out whether a user's wrapper learns, by trying a copy of it on made-up episodes.

A wrapper learns if what it returns in one episode depends on what it saw in an earlier one. So a
frame stack, a step counter or a source of noise does not. The copy cannot reach the real env,
and is not run if it could have side effects: then the wrapper is judged by its attributes.
"""

import copy
import functools
import random
import re
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorObservationWrapper, VectorRewardWrapper
from gymnasium.vector.utils import batch_space

from rlkit.env.agents import is_pettingzoo
from rlkit.env.foreign import EnvLike
from rlkit.env.layers import inner_of, layers_of
from rlkit.env.resuming import bytecode
from rlkit.env.state import fingerprint, is_plain
from rlkit.env.statistics import attributes
from rlkit.env.statistics.learnt import Affects
from rlkit.env.statistics.side_effects import has_no_side_effects
from rlkit.methods import names_in
from rlkit.spaces import leaves_with_paths, object_array

OF_OBSERVATIONS = (gymnasium.ObservationWrapper, VectorObservationWrapper)
OF_REWARDS = (gymnasium.RewardWrapper, VectorRewardWrapper)
Finding = tuple[Affects, dict[str, Any]]

_EARLIER_STEPS, _LATER_STEPS = 32, 4
_WIDEST = 1e3
_STATISTIC = re.compile(r"mean|(?<![a-z])var|std|rms|norm|stat(?!e)|moment", re.IGNORECASE)


class _Trial(NamedTuple):
    """Fingerprints of what the copy returned in its last episode, and of its attributes then."""

    observations: str
    rewards: str
    attributes: dict[str, str]


class LearningProbe:
    """Watches one wrapper, from the state in which it is first seen."""

    def __init__(self, layer: EnvLike) -> None:
        self._layer = layer
        self._first = self._copied_attributes()
        self._watch = attributes.DataWatch(attributes.values_of(layer))

    def changed(self) -> dict[str, Any]:
        """The attributes whose values are not the first ones."""
        return self._watch.changed(attributes.values_of(self._layer))

    def learnt(self) -> Finding | None:
        """What the wrapper changes by state that outlasts an episode, and that state."""
        if not _holds_measurements(changed := self.changed()):
            return None
        named = {name for name, _ in _statistics_by_name(changed)}
        # Any other wrapper is not tried: its step may act on the real world.
        if not (named or isinstance(self._layer, OF_REWARDS) or self.edits_observations):
            return None
        if self._trials is None:
            return self._judged_by_attributes(changed, named)
        one, other, alone = self._trials
        if one != other and one[:2] == other[:2]:  # It remembers, and may seldom act on that.
            other = self._try(self._copied_attributes(), 1) or other
        if one[:2] == other[:2]:
            return None
        # What all trials change alike does not depend on earlier episodes.
        common = one.attributes.items() & other.attributes.items() & alone.attributes.items()
        of_an_episode = {name for name, _ in common - self._watch.first.items()}
        changes: Affects = "observations" if one.observations != other.observations else "rewards"
        return changes, {k: v for k, v in changed.items() if k not in of_an_episode}

    def _judged_by_attributes(self, changed: dict[str, Any], named: set[str]) -> Finding | None:
        """Statistics are `named` like them, or are arrays or objects that `reset` leaves alone."""
        cls = type(self._layer)
        cleared = _mentioned(cls, "reset", without=_mentioned(cls, "step", without=set()))
        lasting = {k: v for k, v in changed.items() if k in named or k not in cleared}
        if not (named or any(isinstance(v, np.ndarray | dict) for v in lasting.values())):
            return None
        if self.edits_observations:
            return "observations", lasting
        return ("rewards", lasting) if isinstance(self._layer, OF_REWARDS) else None

    @property
    def learns_rewards(self) -> bool:
        return self._trials is not None and self._trials[0].rewards != self._trials[1].rewards

    @property
    def edits_observations(self) -> bool:
        layer, inner = self._layer, inner_of(self._layer)
        own_space = layer.observation_space
        if is_pettingzoo(layer):  # Its copy cannot be tried, so only its attributes can tell.
            given = list(map(inner.observation_space, inner.possible_agents))
        elif isinstance(layer, OF_OBSERVATIONS) or own_space != inner.observation_space:
            return True
        elif self._resets_to_another is not None:
            return self._resets_to_another
        else:
            given = [getattr(layer, "single_observation_space", own_space)]
        shapes = {getattr(space, "shape", None) for space in given} - {()}
        found = _statistics_by_name(self.changed())
        return any(isinstance(value, np.ndarray) and value.shape in shapes for _, value in found)

    @functools.cached_property
    def _resets_to_another(self) -> bool | None:
        """Whether a reset returns another observation than the env's, if that can be tried."""
        with suppress(Exception), _isolated():
            clone, env = self._copy_on_fake_env(self._first)
            return clone.reset()[0] is not env.obs
        return None

    @functools.cached_property
    def _trials(self) -> tuple[_Trial, _Trial, _Trial] | None:
        """After one earlier episode, after another, and after none. None if they do not repeat."""
        one, again, other, alone = (self._try(self._first, seed) for seed in (1, 1, 2, None))
        if not (one and again and other and alone) or one[:2] != again[:2]:
            return None
        return one, other, alone

    @functools.cached_property
    def _is_safe_to_run(self) -> bool:
        return has_no_side_effects(self._layer, list(attributes.parts_of(self._first)))

    def _try(self, state: dict[str, Any], earlier: int | None) -> _Trial | None:
        with suppress(Exception), _isolated():
            clone, env = self._copy_on_fake_env(state)
            if earlier is not None:
                env.play(clone, earlier, _EARLIER_STEPS)
            observations, rewards = map(fingerprint, env.play(clone, 0, _LATER_STEPS))
            values = attributes.values_of(clone)
            return _Trial(observations, rewards, attributes.fingerprints(values))
        return None

    def _copied_attributes(self) -> dict[str, Any]:
        data = attributes.values_of(self._layer)
        return {
            name: attributes.copied(item)
            for name, item in vars(self._layer).items()
            if name not in ("step", "reset") and (name in data or attributes.is_constant(item))
        }

    def _copy_on_fake_env(self, state: dict[str, Any]) -> tuple[Any, "_FakeEnv"]:
        if not self._is_safe_to_run:
            raise RuntimeError("The wrapper's code may reach outside it.")
        clone, inner = object.__new__(type(self._layer)), inner_of(self._layer)
        env = _FakeEnv(inner, self._layer.action_space)
        links = {name: env for name, item in vars(self._layer).items() if item is inner}
        vars(clone).update(attributes.copied(state), **links)
        return clone, env


class _FakeEnv:
    """Stands in for `real`: it returns random numbers, and copies of `real`'s plain attributes."""

    def __init__(self, real: Any, action_space: Any) -> None:
        self._layers = layers_of(real)
        self._is_ours = hasattr(real, "env_num")
        is_vector = self._is_ours or isinstance(real, VectorEnv)
        self._rows = (real.env_num if self._is_ours else real.num_envs) if is_vector else None
        self.observation_space = copy.deepcopy(real.observation_space)
        self.action_space = copy.deepcopy(real.action_space)
        self._observations, self._actions = (
            _narrowed(batch_space(space[0], len(space)) if self._is_ours else space)
            for space in (self.observation_space, copy.deepcopy(action_space))
        )
        self.unwrapped = self
        self.np_random, self._rng = np.random.default_rng(0), np.random.default_rng(0)

    def __getattr__(self, name: str) -> Any:
        for layer in self._layers:
            item = vars(layer).get(name, getattr(type(layer), name, layer))
            if is_plain(item) or isinstance(item, spaces.Space):
                return copy.deepcopy(item)
        raise AttributeError(name)

    def close(self, **kwargs: object) -> None:
        """Gymnasium's vector wrappers call this when they are garbage-collected."""

    def play(self, wrapper: EnvLike, seed: int, steps: int) -> tuple[list[Any], list[Any]]:
        """The observations and rewards that `wrapper` returns in an episode that never ends."""
        self._rng = np.random.default_rng(seed)
        self._observations.seed(seed)
        self._actions.seed(steps)
        first = copy.deepcopy(wrapper.reset()[0])
        seen = [copy.deepcopy(wrapper.step(self._actions.sample())[:2]) for _ in range(steps)]
        return [first, *(obs for obs, _ in seen)], [reward for _, reward in seen]

    def reset(self, *args: object, **kwargs: object) -> tuple[Any, Any]:
        self.obs = self._observations.sample()
        if not self._is_ours:
            return self.obs, defaultdict(float)
        return self.obs, object_array([defaultdict(float, env_id=i) for i in range(self.env_num)])

    def step(self, *args: object, **kwargs: object) -> tuple[Any, ...]:
        obs, info = self.reset()
        goes_on = False if self._rows is None else np.zeros(self._rows, bool)
        return obs, self._rng.normal(size=self._rows), goes_on, copy.copy(goes_on), info


def _narrowed(space: spaces.Space) -> Any:
    """A space whose samples can be squared and summed."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _narrowed(part) for key, part in space.items()})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_narrowed, space))
    if not isinstance(space, spaces.Box) or not np.issubdtype(space.dtype, np.floating):
        return space
    low = np.clip(-_WIDEST, space.low, space.high)
    return spaces.Box(low, np.minimum(space.high, low + 2 * _WIDEST), dtype=space.dtype.type)


def _mentioned(cls: type, method: str, without: set[str]) -> set[str]:
    """The names in a method, and in those that it calls apart from the ones `without`."""
    found = bytecode.reachable(lambda name: [getattr(cls, name, None)], [method], without)
    return {name for code in found for name in names_in(code)}


def _statistics_by_name(values: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Each value that is named like a statistic, with the attribute that it is in."""
    leaves = leaves_with_paths(values)
    return ((path[0], x) for path, x in leaves if _STATISTIC.search(".".join(map(str, path))))


def _holds_measurements(value: object) -> bool:
    """Whether there is more in it than counters and flags."""
    if isinstance(value, dict | list | tuple | deque):
        return any(map(_holds_measurements, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float | np.number | np.ndarray)


@contextmanager
def _isolated() -> Iterator[None]:
    """The same global random numbers for each trial, and no trace of it afterwards."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
