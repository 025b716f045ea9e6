"""What lies between an env and a policy in training, and so has to travel with the policy."""

import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from rlkit.data.collect.options import reward_clipper
from rlkit.env.adapting import as_vector_env
from rlkit.env.statistics.access import EnvStatistics
from rlkit.env.statistics.learnt import Learnt
from rlkit.errors import CheckpointError
from rlkit.spaces import Columns

_USUAL, _FAR_OUT = 4, 6  # In standard deviations.
_FEWEST = 30  # Statistics of fewer observations say little about what is far out.


@dataclass
class Transforms:
    """Those of one moment."""

    learnt: list[Learnt] = field(default_factory=list)
    """Of the env's wrappers, from the inside out."""
    preprocessed: list[str] = field(default_factory=list)
    """Which of "observations" and "rewards" a `preprocess_fn` has changed."""
    clip_rewards: Any = None
    preprocess_state: dict[str, Any] = field(default_factory=dict)
    """What that function keeps, such as statistics."""

    @property
    def of_observations(self) -> list[Learnt]:
        return [each for each in self.learnt if each.changes == "observations"]

    def obstacle(self, reads_rewards: bool) -> str | None:
        """Why the policy's inputs cannot be made from raw ones without the user's code."""
        for each in self.of_observations:
            if reason := each.obstacle():
                return f"its observations go through a wrapper that cannot be copied: {reason}"
        if "observations" in self.preprocessed:
            return "its observations go through a preprocess_fn that changes them"
        scalers = [each.wrapper for each in self.learnt if each.changes == "rewards"]
        scalers += ["preprocess_fn"] * ("rewards" in self.preprocessed)
        if reads_rewards and scalers:
            return f"the previous reward that it reads goes through {' and '.join(scalers)}"
        return None

    def clip(self, rewards: np.ndarray) -> np.ndarray:
        return reward_clipper(self.clip_rewards)(rewards)


def normalized(obs: Columns, normalizers: list[Learnt]) -> Columns:
    """`obs` as these wrappers would return it. NaN and infinity stay, to be found by a check."""
    for each in normalizers:
        result = each.final_moments().norm(obs)
        obs = np.where(np.isfinite(obs), result, obs).astype(result.dtype)
    return obs


def warn_if_normalized(obs: np.ndarray, normalizers: list[Learnt], remedy: str) -> None:
    """Only a warning: nothing marks an array as normalised, and raw ones may lie this far out."""
    if normalizers[0].final_moments().count < _FEWEST:
        return
    if np.mean((abs(obs) < _USUAL) & (abs(normalized(obs, normalizers)) > _FAR_OUT)) >= 0.5:
        warnings.warn(
            "This policy normalises raw observations itself, but these lie near 0 and far from "
            f"those of training. If they have been through {normalizers[0].wrapper} or the like, "
            f"give it the raw ones, or {remedy}.",
            stacklevel=4,
        )


class TransformSource(Protocol):
    """The envs that a policy is trained on."""

    def read(self, again: bool) -> Transforms:
        """As of the last `collect`, or as of now if `again`."""


class InputTransforms:
    """What a policy's inputs went through in training: `policy.input_transforms`.

    While the policy is trained this follows its envs. A copy or a file keeps what it was then.
    """

    __slots__ = ("_kept", "source")

    def __init__(self, kept: Transforms | None = None) -> None:
        self._kept = kept or Transforms()
        self.source: TransformSource | None = None

    def present(self, again: bool = False) -> Transforms:
        return self._kept if self.source is None else self.source.read(again)

    def lend(self, env: object) -> AbstractContextManager[None]:
        """Within this context, the wrappers of `env` use what was learnt, and learn no more."""
        statistics, present = EnvStatistics(as_vector_env(env)), self.present(again=True)
        if lacking := statistics.lacking(present.of_observations):
            raise ValueError(f"This env has no {lacking[0].wrapper}. Wrap it as in training.")
        return statistics.borrowing(present.learnt, own_rewards=False)

    def clear(self) -> None:
        """Forget it all, so that the policy takes whatever it is given as it is."""
        self._kept, self.source = Transforms(), None

    def describe(self) -> dict[str, Any]:
        """As plain values, for `from_description`."""
        present = self.present(again=True)
        return {**vars(present), "learnt": [each.describe() for each in present.learnt]}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "InputTransforms":
        try:
            learnt = [Learnt.from_description(each) for each in description["learnt"]]
            reward_clipper(description["clip_rewards"])
            return cls(Transforms(**{**description, "learnt": learnt}))
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                "The checkpoint's description of its policy's inputs is damaged."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.present(again=True),)

    def __repr__(self) -> str:
        present = self.present()
        names = [each.wrapper for each in present.learnt]
        names += ["preprocess_fn"] * bool(present.preprocessed)
        names += ["clip_rewards"] * (present.clip_rewards is not None)
        return f"<InputTransforms: {', '.join(names) or 'none'}>"
