"""The user's hooks into a run, and their binding so that unused ones are never called."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

from rlkit.spelling import suggestion

if TYPE_CHECKING:
    from rlkit.data import Batch, CollectStats, Episode
    from rlkit.trainer.logging.record import Result
    from rlkit.trainer.loop import Trainer


class Callback:
    """Override the hooks that you need; the others cost nothing.

    Any hook may call `trainer.add_metric(name, value)` and `trainer.stop()`. The episode hooks see
    training episodes; see `in_evaluation` for the others.

    Attributes that are data are saved with the run, except those named in `_unsaved`. To save
    anything else, define `state_dict()` and `load_state_dict(state)`.
    """

    in_evaluation: ClassVar[bool | None] = None
    """Whether a copy follows evaluation episodes. By default, if it uses `episode.metrics`."""

    def on_episode_start(self, trainer: "Trainer", episode: "Episode") -> None:
        """Before an episode's first step is reported."""

    def on_episode_step(self, trainer: "Trainer", episode: "Episode") -> None:
        """After each env step. `episode.data` is yours to fill."""

    def on_episode_end(self, trainer: "Trainer", episode: "Episode") -> None:
        """After an episode's last step. Numbers in `episode.metrics` reach the result."""

    def on_trajectory(
        self, trainer: "Trainer", episode: "Episode", batch: "Batch"
    ) -> "Batch | None":
        """Edit a finished trajectory before it is learnt from: return the changed batch."""
        return None

    def on_sample_end(self, trainer: "Trainer", stats: "CollectStats") -> None:
        """After each call of `collect`."""

    def on_update_end(self, trainer: "Trainer", losses: Mapping[str, float]) -> None:
        """After each call of `policy.update`."""

    def on_evaluation(self, trainer: "Trainer", stats: "CollectStats") -> None:
        """When the result of a periodic evaluation arrives."""

    def on_result(self, trainer: "Trainer", result: "Result") -> None:
        """After each iteration, before its result is logged."""

    def on_checkpoint(self, trainer: "Trainer", path: Path) -> None:
        """After a checkpoint was written to the run folder."""


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))
COLLECTOR_HOOKS = HOOKS[: HOOKS.index("on_sample_end") + 1]

Hooks = dict[str, list[Callable[..., Any]]]


def as_callbacks(callbacks: Callback | Iterable[Callback]) -> tuple[Callback, ...]:
    given = tuple(callbacks) if isinstance(callbacks, Iterable) else (callbacks,)
    for callback in given:
        if not isinstance(callback, Callback):
            raise TypeError(f"callbacks must be instances of rlkit.Callback, not {callback!r}.")
        for name in dir(callback):
            if name.startswith("on_") and name not in HOOKS and callable(getattr(callback, name)):
                raise ValueError(
                    f"{type(callback).__name__}.{name} would never be called: there is no such "
                    f"hook.{suggestion(name, HOOKS)}"
                )
    return given


def bind(callbacks: Iterable[Callback], trainer: "Trainer") -> Hooks:
    """For each hook, the methods that override it, with the trainer filled in."""
    hooks: Hooks = {name: [] for name in HOOKS}
    for callback in callbacks:
        for name in HOOKS:
            method = getattr(callback, name)
            if getattr(method, "__func__", None) is not getattr(Callback, name):
                hooks[name].append(partial(method, trainer))
    return hooks


def attach(hooks: Hooks, collector: Any) -> None:
    """Have the collector call these hooks after those that it already has."""
    if not any(hooks[name] for name in COLLECTOR_HOOKS):
        return
    joined = {}
    for name in COLLECTOR_HOOKS:
        own = getattr(collector.hooks, name, None)
        if functions := ([] if own is None else [own]) + hooks[name]:
            joined[name] = partial(_edit_in_turn if name == "on_trajectory" else _call, functions)
    collector.hooks = SimpleNamespace(**joined)


def _call(functions: list[Callable[..., Any]], argument: Any) -> None:
    for function in functions:
        function(argument)


def _edit_in_turn(functions: list[Callable[..., Any]], episode: Any, batch: Any) -> Any:
    result = None
    for function in functions:
        if (edited := function(episode, batch)) is not None:
            result = batch = edited
    return result
