"""Reads and sets what the wrappers around one env, or one vector env, have learnt."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import wrappers

from rlkit.env.foreign import EnvLike, is_vector_env
from rlkit.env.layers import inner_of, override
from rlkit.env.resuming import kinds
from rlkit.env.resuming.reach import SIMULATORS
from rlkit.env.statistics.attributes import copied, is_assignable, is_unbuilt, with_value
from rlkit.env.statistics.learnt import Affects, Learnt, moments_of
from rlkit.env.statistics.probe import OF_OBSERVATIONS, OF_REWARDS, LearningProbe
from rlkit.utils import RunningMeanStd

_RESHAPING = ("FlattenObservation", "ReshapeObservation", "FrameStackObservation")
_ACROSS_STEPS = ("FrameStackObservation", "MaxAndSkipObservation", "DelayObservation")
_FORMULA = ("step", "reset", "observation", "observations", "_normalize")


class NormalizerFields(NamedTuple):
    """What a normaliser changes, and the attributes that hold its statistics and their switch."""

    changes: Affects
    statistics: str
    switch: str = "_update_running_mean"


NORMALIZERS: dict[type, NormalizerFields] = {
    wrappers.NormalizeObservation: NormalizerFields("observations", "obs_rms"),
    wrappers.vector.NormalizeObservation: NormalizerFields("observations", "obs_rms"),
    wrappers.NormalizeReward: NormalizerFields("rewards", "return_rms"),
    wrappers.vector.NormalizeReward: NormalizerFields("rewards", "return_rms"),
}
"""The wrappers whose formula is known. `VectorEnvNormObs` enters itself."""


class Layer:
    """A wrapper that learns nothing. Subclasses stand for those that do, or may."""

    def __init__(self, wrapper: EnvLike) -> None:
        self.wrapper, self.name = wrapper, type(wrapper).__name__

    def read(self) -> Learnt | None:
        return None

    def takes(self, learnt: Learnt) -> bool:
        return False

    def adopt(self, learnt: Learnt) -> None:
        """Go on from `learnt`, unless the wrapper has statistics of its own."""

    def borrow(self, learnt: Learnt, undo: ExitStack) -> None:
        """Use `learnt`, frozen, until `undo` is closed."""

    def edits_observations(self) -> bool:
        return isinstance(self.wrapper, OF_OBSERVATIONS) or self.name in _ACROSS_STEPS

    def layout(self) -> tuple[int, ...] | None:
        """The shape of its observations, if it only stacks or reshapes those that it gets."""
        wrapper = self.wrapper
        if self.name not in _RESHAPING or getattr(wrapper, "padding_type", "reset") != "reset":
            return None
        return getattr(wrapper, "single_observation_space", wrapper.observation_space).shape

    def scales_rewards(self, learnt: Learnt | None) -> bool:
        """Whether it scales them by statistics, given the `learnt` that it would take."""
        return False

    def bypass(self, undo: ExitStack) -> None:
        """Return the rewards that it gets, until `undo` is closed."""
        override(self.wrapper, "step", inner_of(self.wrapper).step, undo)


class EnclosingEnv(Layer):
    """An env in its own right that is built on another, with observations of its own making."""

    def edits_observations(self) -> bool:
        return True


class Normalizer(Layer):
    """A wrapper with a running mean and variance, whose formula is known."""

    def __init__(self, wrapper: EnvLike, fields: NormalizerFields) -> None:
        super().__init__(wrapper)
        self.changes, self._statistics, self._switch = fields

    @property
    def is_updating(self) -> bool:
        return bool(getattr(self.wrapper, self._switch))

    def read(self) -> Learnt:
        own = getattr(self.wrapper, self._statistics)
        if not isinstance(own, RunningMeanStd):
            own = moments_of(own.mean, own.var, float(own.count), vars(self.wrapper)["epsilon"])
        inner = inner_of(self.wrapper)
        space = getattr(inner, "single_observation_space", inner.observation_space)
        dtype = np.dtype(getattr(space, "dtype", None))
        return Learnt(self.name, self.changes, copy.deepcopy(own), dtype=dtype.name)

    def takes(self, learnt: Learnt) -> bool:
        return learnt.key == (self.changes, None)

    def scales_rewards(self, learnt: Learnt | None) -> bool:
        return self.changes == "rewards"

    def adopt(self, learnt: Learnt) -> None:
        own, moments = getattr(self.wrapper, self._statistics), vars(learnt.moments)
        if own.count < 1 or (self.is_updating and own.count < moments["count"] / 2):
            self._fill(own, moments)  # In place, as another wrapper may share the object.

    def borrow(self, learnt: Learnt, undo: ExitStack) -> None:
        borrowed = copy.copy(getattr(self.wrapper, self._statistics))
        self._fill(borrowed, vars(learnt.moments))
        override(self.wrapper, self._statistics, borrowed, undo)
        override(self.wrapper, self._switch, False, undo)

    def _fill(self, own: object, moments: dict[str, Any]) -> None:
        shapes = np.shape(vars(own)["mean"]), np.shape(moments["mean"])
        if all(shapes) and shapes[0] != shapes[1]:
            raise ValueError(
                f"This env's {self.name} gets observations of shape {shapes[0]}, but the policy's "
                f"statistics are for {shapes[1]}. Wrap the env as in training."
            )
        vars(own).update({key: copy.deepcopy(moments[key]) for key in vars(own).keys() & moments})


class UsersWrapper(Layer):
    """A user's wrapper, which a `LearningProbe` judges."""

    def __init__(self, wrapper: EnvLike) -> None:
        super().__init__(wrapper)
        self._probe = LearningProbe(wrapper)

    def read(self) -> Learnt | None:
        found = self._probe.learnt()
        return found and Learnt(self.name, found[0], attributes=found[1])

    def takes(self, learnt: Learnt) -> bool:
        return learnt.key[1] == self.name

    def adopt(self, learnt: Learnt) -> None:
        if self._probe.changed().keys().isdisjoint(learnt.attributes):
            self._assign(learnt)

    def borrow(self, learnt: Learnt, undo: ExitStack) -> None:
        for name in learnt.attributes:
            override(self.wrapper, name, copied(vars(self.wrapper).get(name)), undo)
        override(self.wrapper, "reset", self._reset_from(learnt), undo)
        self._assign(learnt)

    def edits_observations(self) -> bool:
        return self._probe.edits_observations

    def scales_rewards(self, learnt: Learnt | None) -> bool:
        return learnt is not None and (learnt.changes == "rewards" or self._probe.learns_rewards)

    def bypass(self, undo: ExitStack) -> None:
        """It still runs, since it may also change actions, observations or when episodes end."""
        inner = inner_of(self.wrapper)
        own_step, inner_step, rewards = self.wrapper.step, inner.step, []

        def noting(*args: object, **kwargs: object) -> Any:
            result = inner_step(*args, **kwargs)
            rewards.append(copy.copy(result[1]))
            return result

        def with_inner_rewards(*args: object, **kwargs: object) -> Any:
            rewards.clear()
            obs, reward, *rest = own_step(*args, **kwargs)
            return obs, sum(rewards) if rewards else reward, *rest

        override(inner, "step", noting, undo)
        override(self.wrapper, "step", with_inner_rewards, undo)

    def _reset_from(self, learnt: Learnt) -> Callable[..., Any]:
        """A `reset` that starts from `learnt`. Within an episode it runs as in training."""
        reset, fields, is_first = self.wrapper.reset, vars(self.wrapper), True

        def from_learnt_state(*args: object, **kwargs: object) -> Any:
            nonlocal is_first
            if any(is_unbuilt(fields.get(k), v) for k, v in learnt.attributes.items()):
                reset(*args, **kwargs)  # It makes the objects that are to take the values.
            if is_first or not is_vector_env(self.wrapper):  # Its other envs are in mid-episode.
                self._assign(learnt)
            is_first = False
            return reset(*args, **kwargs)

        return from_learnt_state

    def _assign(self, learnt: Learnt) -> None:
        fields = vars(self.wrapper)
        for name, value in learnt.attributes.items():
            if is_assignable(self.wrapper, name) and not is_unbuilt(fields.get(name), value):
                fields[name] = with_value(fields.get(name), value)


def layer_for(wrapper: EnvLike) -> Layer:
    for cls, fields in NORMALIZERS.items():
        kept = [getattr(type(wrapper), x, None) is getattr(cls, x, None) for x in _FORMULA]
        if isinstance(wrapper, cls) and all(kept):
            return Normalizer(wrapper, fields)
    takes_function = type(wrapper).__name__ in ("TransformObservation", "TransformReward")
    if kinds.comes_from(type(wrapper), SIMULATORS) and not takes_function:
        return Layer(wrapper)
    is_env = isinstance(wrapper, gymnasium.Env) and not isinstance(wrapper, gymnasium.Wrapper)
    has_spaces = all(hasattr(each, "observation_space") for each in (wrapper, inner_of(wrapper)))
    return UsersWrapper(wrapper) if has_spaces and not is_env else EnclosingEnv(wrapper)


class LearningWrappers:
    """The statistics in a chain of wrappers, given outermost first. Lists go innermost first."""

    def __init__(self, chain: Sequence[Any]) -> None:
        self._layers = [layer_for(wrapper) for wrapper in reversed(chain)]
        self._undo = ExitStack()

    def may_learn(self) -> bool:
        return any(isinstance(layer, Normalizer | UsersWrapper) for layer in self._layers)

    def is_frozen(self) -> bool:
        """Whether a normaliser of observations is set not to update, as for evaluation."""
        return any(isinstance(x, Normalizer) and not x.is_updating for x in self._layers)

    def read(self, within: Sequence[Learnt] = ()) -> list[Learnt]:
        """What has been learnt `within` this chain, and then in it."""
        found = list(within)
        for layer in self._layers:
            if not isinstance(layer, Normalizer):
                found = [_passed_through(each, layer) for each in found]
            if (learnt := layer.read()) is not None:
                found.append(learnt)
        return found

    def lacking(self, offered: Sequence[Learnt]) -> list[Learnt]:
        """What has no wrapper here."""
        return self._match(offered)[1]

    def adopt(self, offered: Sequence[Learnt]) -> list[Learnt]:
        """Let fresh wrappers go on from what is offered. Returns what has no wrapper here."""
        pairs, left = self._match(offered)
        for layer, learnt in pairs.items():
            layer.adopt(learnt)
        return left

    def borrow(self, offered: Sequence[Learnt], own_rewards: bool) -> list[Learnt]:
        """Use what is offered, frozen, until `give_back`. Returns what has no wrapper here.

        With `own_rewards`, rewards pass by their normaliser and whatever edits them after it.
        """
        (pairs, left), is_bypassed = self._match(offered), False
        for layer in self._layers:
            if learnt := pairs.get(layer):
                layer.borrow(learnt, self._undo)
            follows = is_bypassed and isinstance(layer.wrapper, OF_REWARDS)
            if own_rewards and (follows or layer.scales_rewards(learnt)):
                layer.bypass(self._undo)
                is_bypassed = True
        return left

    def give_back(self) -> None:
        self._undo.close()

    def _match(self, offered: Sequence[Learnt]) -> tuple[dict[Layer, Learnt], list[Learnt]]:
        """The first of `offered` that each layer takes, and what is left over."""
        pairs, left = {}, list(offered)
        for layer in self._layers:
            if fitting := [i for i, learnt in enumerate(left) if layer.takes(learnt)]:
                pairs[layer] = left.pop(fitting[0])
        return pairs, left


def _passed_through(learnt: Learnt, layer: Layer) -> Learnt:
    if learnt.changes == "rewards" or learnt.obstacle() or not layer.edits_observations():
        return learnt
    if (shape := layer.layout()) is None:
        return replace(learnt, followed_by=layer.name)
    return replace(learnt, layouts=[*learnt.layouts, shape])
