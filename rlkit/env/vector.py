"""The public interface of vector envs."""

import copy
import inspect
import types
from abc import ABCMeta, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from rlkit.env import rows, state
from rlkit.env.backends.public_adapter import PublicAdapter
from rlkit.env.protocol import ColumnarEnv
from rlkit.env.resuming import bytecode, kinds
from rlkit.env.resuming.changes import ChangeTracker, unsaved
from rlkit.env.resuming.env_state import load_by_hook, summary
from rlkit.env.resuming.reach import is_users
from rlkit.env.resuming.replay import Replay
from rlkit.redaction import holds_secret
from rlkit.seeding import derive_seed

Ids = int | list[int] | np.ndarray | None
Actions = np.ndarray | Sequence[Any] | Mapping[str, Any] | None
Seeds = int | list[int] | None
ResetResult = tuple[np.ndarray, np.ndarray]
StepResult = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class _TracksChanges(ABCMeta):
    """Notes what a user's subclass holds once it is built, so that only later changes are saved."""

    def __call__(cls, *args: object, **kwargs: object) -> Any:
        envs = super().__call__(*args, **kwargs)
        if is_users(cls) and not state.has_hooks(envs):
            inner = [envs.venv] if "venv" in envs._own_names() and hasattr(envs, "venv") else []
            envs._changes = ChangeTracker([envs], inner, envs._own_names())
        return envs

    @property
    def __signature__(cls) -> inspect.Signature:
        """That of the constructor, which `inspect` would otherwise take from `__call__`."""
        return inspect.signature(types.MethodType(cls.__init__, cls))  # type: ignore[misc]


class BaseVectorEnv(metaclass=_TracksChanges):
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
    _changes: ChangeTracker | None = None

    @abstractmethod
    def reset(self, id: Ids = None, **kwargs: object) -> ResetResult:
        """Start new episodes and return `(obs, infos)`. With `seed=s`, env i gets `s + i`."""

    @abstractmethod
    def step(self, action: Actions, id: Ids = None) -> StepResult:
        """Give each env its action and return `(obs, rew, terminated, truncated, infos)`.

        If `is_async`, the rows are those of the envs that are ready, named by `info["env_id"]`,
        and `step(None)` only waits.
        """

    @abstractmethod
    def seed(self, seed: Seeds = None) -> list[int | None]:
        """Seed each env's next reset and its action space: `seed + i`, or one from a list."""

    @abstractmethod
    def get_env_attr(self, key: str, id: Ids = None) -> list[Any]:
        """An attribute of each env, or of one of its wrappers."""

    @abstractmethod
    def set_env_attr(self, key: str, value: object, id: Ids = None) -> None:
        """Assign an attribute of each env, on the wrapper or env that has it."""

    @abstractmethod
    def render(self, **kwargs: object) -> list[Any]:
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

    def _seed_spaces(self, seed: Seeds) -> list[int | None]:
        """Seeds the action spaces, and returns each env's seed."""
        seeds = rows.spread_seed(seed, range(self.env_num))
        for space, each in zip(self.action_space, seeds, strict=True):
            if each is not None and hasattr(space, "seed"):
                space.seed(derive_seed(each, "action space"))
        return seeds

    def _as_columnar(self) -> ColumnarEnv:
        return PublicAdapter(self)

    def _time_limit(self) -> int | None:
        return None

    def _behaves_like(self, cls: Any) -> bool:
        """Whether `step` and `reset` are still those of `cls`, so a faster route may skip them."""
        methods = [getattr(method, "__func__", None) for method in (self.step, self.reset)]
        return methods == [cls.step, cls.reset] and not hasattr(self, "action_masks")

    def _follow(self, device: Any, capture: bool) -> None:
        """Run where and as a policy does. Only tensor envs have a choice."""

    def _set_replay(self, replay: bool | int) -> None:
        """As `replay` of `make_envs`. Only single envs are ever replayed, by their hosts."""
        Replay.read(replay)

    def _snapshot_envs(self) -> dict[str, Any]:
        return {}

    def _restore_envs(self, tree: dict[str, Any]) -> dict[int, str]:
        return {}

    def _all_inexact(self, reason: str) -> dict[int, str]:
        return dict.fromkeys(range(self.env_num), reason)

    def _own_names(self) -> set[str]:
        """The attributes of rlkit's own classes, as against those that a subclass adds."""
        own = {"env_num", "is_async", "observation_space", "action_space", "is_closed", "_changes"}
        classes = [cls for cls in type(self).__mro__ if kinds.comes_from(cls, ("rlkit",))]
        methods = [x for cls in classes for x in vars(cls).values() if inspect.isfunction(x)]
        return own.union(*(bytecode.assigned_by(method.__code__) for method in methods))

    def _snapshot(self) -> dict[str, Any]:
        self._check_open()
        tree: dict[str, Any] = {"version": 2, "num_envs": self.env_num}
        tree["action_spaces"] = [state.space_state(space) for space in self.action_space]
        tree |= self._snapshot_envs()
        if state.has_hooks(self):
            tree["state"] = copy.deepcopy(self.state_dict())
        elif self._changes is not None:
            tree["values"] = self._changes.read()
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
            load_by_hook(self, tree["state"])
            return reasons
        if "added" in tree:
            problems = self._load_version_1(tree)
        elif self._changes is not None and "values" in tree:
            problems = self._changes.write(tree["values"]) + unsaved(tree["values"])
        else:
            is_alike = self._changes is None and "values" not in tree and not state.has_hooks(self)
            problems = [] if is_alike else [f"it was saved as another class than {name}"]
        advice = f"give {name} the methods state_dict and load_state_dict"
        return self._all_inexact(f"{summary(problems)}; {advice}") if problems else reasons

    def _load_version_1(self, tree: dict[str, Any]) -> list[str]:
        """Version 1 saved every plain attribute of a user's subclass, changed or not."""
        saved = {k: v for k, v in tree["added"].items() if not holds_secret(v, k)}
        added = {key for key, value in vars(self).items() if not callable(value)}
        known = saved.keys() & added - self._own_names()
        vars(self).update({key: copy.deepcopy(saved[key]) for key in known})
        lost = [*tree["not_saved"], *sorted(saved.keys() - known)]
        return [f"its attribute {key} cannot be restored" for key in lost]
