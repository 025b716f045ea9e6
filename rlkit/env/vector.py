"""The public interface of vector envs."""

import copy
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import numpy as np

from rlkit.env import state
from rlkit.env.columnar import ColumnarEnv
from rlkit.env.public_adapter import PublicAdapter

Ids = int | list[int] | np.ndarray | None
ResetResult = tuple[np.ndarray, np.ndarray]
StepResult = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class BaseVectorEnv(ABC):
    """Several envs that are stepped together and never reset by themselves.

    `id` names some of them: an integer, a sequence of integers, or None for all. `infos` is an
    object array with one dict per env. `observation_space` and `action_space` have one space per
    env, or None where an env declares none.
    """

    env_num: int
    is_async: bool
    observation_space: list[Any]
    action_space: list[Any]
    is_closed: bool = False

    # The attributes of rlkit's own classes, which tells them from those that a subclass adds.
    _own: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def reset(self, id: Ids = None, **kwargs: Any) -> ResetResult:
        """Start new episodes and return `(obs, infos)`. With `seed=s`, env i gets `s + i`."""

    @abstractmethod
    def step(self, action: Any, id: Ids = None) -> StepResult:
        """Give each env its action and return `(obs, rew, terminated, truncated, infos)`.

        If `is_async`, the rows are those of the envs that are ready, named by `info["env_id"]`,
        and `step(None)` only waits.
        """

    @abstractmethod
    def seed(self, seed: int | list[int] | None = None) -> list[int | None]:
        """Seed each env's next reset and its action space: `seed + i`, or one from a list."""

    @abstractmethod
    def get_env_attr(self, key: str, id: Ids = None) -> list[Any]:
        """An attribute of each env, or of one of its wrappers."""

    @abstractmethod
    def set_env_attr(self, key: str, value: Any, id: Ids = None) -> None:
        """Assign an attribute of each env, on the wrapper or env that has it."""

    @abstractmethod
    def render(self, **kwargs: Any) -> list[Any]:
        """What each env's `render` returns."""

    @abstractmethod
    def close(self) -> None:
        """Close the envs and end their processes. Closing twice is harmless."""

    @property
    def num_envs(self) -> int:
        return self.env_num

    @property
    def single_observation_space(self) -> Any:
        return self.observation_space[0]

    @property
    def single_action_space(self) -> Any:
        return self.action_space[0]

    def __len__(self) -> int:
        return self.env_num

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.env_num} envs>"

    def _check_open(self) -> None:
        if self.is_closed:
            raise ValueError(f"This {type(self).__name__} is closed. Make a new one.")

    def _as_columnar(self) -> ColumnarEnv:
        return PublicAdapter(self)

    def _time_limit(self) -> int | None:
        return None

    def _behaves_like(self, cls: type) -> bool:
        """Whether `step` and `reset` are still those of `cls`, so a faster route may skip them."""
        return all(
            getattr(getattr(self, name), "__func__", None) is getattr(cls, name)
            for name in ("step", "reset")
        )

    def _snapshot_envs(self) -> dict[str, Any]:
        return {}

    def _restore_envs(self, tree: dict[str, Any]) -> dict[int, str]:
        if state.has_hooks(self):
            return {}
        return self._all_inexact(f"{type(self).__name__} has no state_dict and load_state_dict")

    def _all_inexact(self, reason: str) -> dict[int, str]:
        return dict.fromkeys(range(self.env_num), reason)

    def _added(self) -> dict[str, Any]:
        """The attributes that a user's subclass added, functions aside."""
        own = {"env_num", "is_async", "observation_space", "action_space", "is_closed"}
        own.update(*(vars(cls).get("_own", ()) for cls in type(self).__mro__))
        return {k: v for k, v in vars(self).items() if k not in own and not callable(v)}

    def _snapshot(self) -> dict[str, Any]:
        self._check_open()
        tree = {
            "num_envs": self.env_num,
            "action_spaces": [state.space_state(space) for space in self.action_space],
            **self._snapshot_envs(),
        }
        if state.has_hooks(self):
            tree["state"] = copy.deepcopy(self.state_dict())  # type: ignore[attr-defined]
        else:
            added = self._added()
            tree["added"] = {k: copy.deepcopy(v) for k, v in added.items() if state.is_plain(v)}
            tree["not_saved"] = sorted(added.keys() - tree["added"].keys())
        return tree

    def _restore(self, tree: dict[str, Any]) -> dict[int, str]:
        self._check_open()
        if tree.get("num_envs") != self.env_num:
            return self._all_inexact(f"{tree.get('num_envs')} envs were saved, not {self.env_num}")
        if "action_spaces" not in tree:
            return self._all_inexact("it was saved from another kind of vector env")
        reasons = self._restore_envs(tree)
        for space, states in zip(self.action_space, tree["action_spaces"], strict=True):
            state.set_space_state(space, states)
        name = type(self).__name__
        if "state" in tree:
            if not state.has_hooks(self):
                return self._all_inexact(f"{name} has no load_state_dict for the saved state")
            self.load_state_dict(copy.deepcopy(tree["state"]))  # type: ignore[attr-defined]
            return reasons
        known = tree["added"].keys() & self._added().keys()
        vars(self).update({key: copy.deepcopy(tree["added"][key]) for key in known})
        if lost := [*tree["not_saved"], *sorted(tree["added"].keys() - known)]:
            return self._all_inexact(
                f"the attributes {lost} of {name} cannot be restored; give it the methods "
                "state_dict and load_state_dict"
            )
        return reasons
