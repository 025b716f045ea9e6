"""The statistics that one wrapper has learnt, as data that can go to another wrapper."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from rlkit.utils import RunningMeanStd

Affects = Literal["observations", "rewards"]


@dataclass
class Learnt:
    """The `moments` of a normaliser whose formula is known, or another wrapper's `attributes`."""

    wrapper: str
    changes: Affects
    moments: RunningMeanStd | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    dtype: str = "float32"
    """Of the observations that it is given."""
    layouts: list[tuple[int, ...]] = field(default_factory=list)
    """The shapes into which later wrappers stack or reshape its observations."""
    followed_by: str | None = None
    """A later wrapper that changes them in another way."""

    @property
    def key(self) -> tuple[Affects, str | None]:
        """Equal for wrappers that can take each other's state."""
        return self.changes, self.wrapper if self.moments is None else None

    def obstacle(self) -> str | None:
        """Why rlkit cannot normalise observations in this wrapper's place, if it cannot."""
        if self.moments is None:
            return f"{self.wrapper} changes them by statistics that it learns"
        if self.followed_by is not None:
            return f"{self.wrapper} normalises them and then {self.followed_by} changes them"
        return None

    def final_moments(self) -> RunningMeanStd:
        """The moments, in the shape of the observations that the policy sees."""
        moments: Any = copy.copy(self.moments)
        for shape in self.layouts:
            moments.mean, moments.var = (
                np.reshape(x, shape) if np.size(x) == np.prod(shape) else np.broadcast_to(x, shape)
                for x in (moments.mean, moments.var)
            )
        return moments

    def describe(self) -> dict[str, Any]:
        """As plain values, for `from_description`."""
        return {**vars(self), "moments": self.moments and dict(vars(self.moments))}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Learnt":
        moments = description["moments"]
        return cls(**{**description, "moments": moments and moments_of(**moments)})


def moments_of(
    mean: np.ndarray, var: np.ndarray, count: float, eps: float, clip_max: float | None = None
) -> RunningMeanStd:
    moments = RunningMeanStd(mean, clip_max=clip_max, epsilon=float(eps))
    vars(moments).update(var=np.array(var, np.float64), count=count)
    return moments


def pooled(of_each_env: list[list[Learnt]]) -> list[Learnt]:
    """One state for envs that each learnt their own.

    Moments are merged, and weigh as those of one env. Other attributes have no known way to be
    merged, so they are the first env's.
    """
    fullest = max(of_each_env, key=len)
    keys = [each.key for each in fullest]
    alike = [found for found in of_each_env if [each.key for each in found] == keys]
    return [_merged(group) for group in zip(*alike, strict=True)]


def _merged(group: tuple[Learnt, ...]) -> Learnt:
    first, *others = [each.moments for each in group]
    if first is None or not others:
        return group[0]
    moments = copy.copy(first)
    for other in filter(None, others):
        moments.merge(other)
    vars(moments)["count"] /= len(group)
    return replace(group[0], moments=moments)
