"""Lets callbacks measure evaluation episodes, without those episodes changing the run."""

import copy
import inspect
import warnings
from collections.abc import Iterable
from types import CodeType

from rlkit.methods import names_in
from rlkit.trainer.callbacks import EPISODE_HOOKS, HOOKS, Callback, Hooks, TrainerLike

_READABLE = ("env_steps", "steps", "iteration", "schedule_steps", "result", "config", "run_dir")
_IGNORED = ("add_metric", "stop", "schedule", "set_env_attr", "save")


class TrainerView:
    """The `trainer` of a hook in evaluation: the run's counters, and no way to steer it."""

    policy: object

    def __init__(self, trainer: TrainerLike) -> None:
        vars(self).update({name: getattr(trainer, name) for name in _READABLE})

    def __getattr__(self, name: str) -> object:
        if name in _IGNORED:
            return lambda *arguments, **keywords: None
        raise AttributeError(
            f"In an evaluation episode, a callback's trainer has no {name!r}. To keep the callback "
            "to training episodes, give its class `in_evaluation = False`."
        )


class EvaluationCallbacks:
    """Copies, as they are now, of the callbacks that give episodes metrics."""

    def __init__(self, callbacks: Iterable[Callback], trainer: TrainerLike) -> None:
        self._view = TrainerView(trainer)
        self._copies = []
        for callback in filter(_measures_episodes, callbacks):
            shared = {id(trainer): self._view, id(trainer.policy): trainer.policy}
            try:
                self._copies.append(copy.deepcopy(callback, shared))
            except (TypeError, RuntimeError, copy.Error) as error:
                warnings.warn(
                    f"Evaluations lack the metrics of {type(callback).__name__}, which cannot be "
                    f"copied ({error}). Measure episodes in a callback that holds only data, or "
                    "give this one `in_evaluation = False`.",
                    stacklevel=2,
                )

    def after(self, hooks: object, policy: object) -> object:
        """A collector's hooks that call `hooks`, and then the copies."""
        self._view.policy = policy
        return Hooks(self._copies, self._view).after(hooks, EPISODE_HOOKS)


def _measures_episodes(callback: Callback) -> bool:
    """Unless it says so itself: whether its episode hooks or their helpers use `.metrics`.

    The others are left alone, since they may print, write files or count in a global.
    """
    if callback.in_evaluation is not None:
        return bool(callback.in_evaluation)
    names = [name for name in dir(callback) if name in EPISODE_HOOKS or name not in HOOKS]
    members = (inspect.getattr_static(callback, name) for name in names)
    functions = (inspect.unwrap(each) for each in members if callable(each))
    codes = (getattr(function, "__code__", None) for function in functions)
    return any("metrics" in names_in(code) for code in codes if isinstance(code, CodeType))
