"""The user's hooks into a run, and their binding so that unused ones are never called."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol

from rlkit.checks import check_instances
from rlkit.data import Batch, CollectStats, Episode
from rlkit.spelling import suggestion
from rlkit.trainer.logging.record import Result


class TrainerLike(Protocol):
    """What a hook gets: the `Trainer` or, in a worker or an evaluation episode, a stand-in."""

    policy: Any

    @property
    def env_steps(self) -> int: ...
    def add_metric(self, name: str, value: float) -> None: ...
    def set_env_attr(self, name: str, value: object) -> None: ...
    def stop(self) -> None: ...


class Callback:
    """Override the hooks that you need; the others cost nothing.

    Any hook may call `trainer.add_metric(name, value)` and `trainer.stop()`. The episode hooks see
    training episodes; see `in_evaluation` for the others.

    Attributes that are data are saved with the run, except those named in `_unsaved`. To save
    anything else, define `state_dict()` and `load_state_dict(state)`.
    """

    in_evaluation: ClassVar[bool | None] = None
    """Whether a copy follows evaluation episodes. By default, if it uses `episode.metrics`."""

    def on_episode_start(self, trainer: TrainerLike, episode: Episode) -> None:
        """Before an episode's first step is reported."""

    def on_episode_step(self, trainer: TrainerLike, episode: Episode) -> None:
        """After each env step. `episode.data` is yours to fill."""

    def on_episode_end(self, trainer: TrainerLike, episode: Episode) -> None:
        """After an episode's last step. Numbers in `episode.metrics` reach the result."""

    def on_trajectory(self, trainer: TrainerLike, episode: Episode, batch: Batch) -> Batch | None:
        """Edit a finished trajectory before it is learnt from: return the changed batch."""
        return None

    def on_sample_end(self, trainer: TrainerLike, stats: CollectStats) -> None:
        """After each call of `collect`."""

    def on_update_end(self, trainer: TrainerLike, losses: Mapping[str, float]) -> None:
        """After each call of `policy.update`."""

    def on_evaluation(self, trainer: TrainerLike, stats: CollectStats) -> None:
        """When the result of a periodic evaluation arrives."""

    def on_result(self, trainer: TrainerLike, result: Result) -> None:
        """After each iteration, before its result is logged."""

    def on_checkpoint(self, trainer: TrainerLike, path: Path) -> None:
        """After a checkpoint was written to the run folder."""


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))
COLLECTOR_HOOKS = HOOKS[: HOOKS.index("on_sample_end") + 1]
EPISODE_HOOKS = HOOKS[: HOOKS.index("on_episode_end") + 1]


def as_callbacks(callbacks: Callback | Iterable[Callback]) -> tuple[Callback, ...]:
    for callback in (given := check_instances("callbacks", callbacks, Callback)):
        for name in dir(callback):
            if name.startswith("on_") and name not in HOOKS and callable(getattr(callback, name)):
                raise ValueError(
                    f"{type(callback).__name__}.{name} would never be called: there is no such "
                    f"hook.{suggestion(name, HOOKS)}"
                )
    return given


class Hooks:
    """For each hook, the callbacks' methods that override it, with the trainer filled in."""

    def __init__(self, callbacks: Sequence[Callback], trainer: object) -> None:
        self.methods: dict[str, list[Callable[..., Any]]] = {name: [] for name in HOOKS}
        for callback in callbacks:
            for name in HOOKS:
                method = getattr(callback, name)
                if getattr(method, "__func__", None) is not getattr(Callback, name):
                    self.methods[name].append(partial(method, trainer))

    def call(self, name: str, argument: object) -> None:
        _call(self.methods[name], argument)

    def after(self, own: object, names: Sequence[str] = COLLECTOR_HOOKS) -> object:
        """Hooks for a collector, which call its `own` and then those of these `names`."""
        if not any(self.methods[name] for name in names):
            return own
        joined = {}
        for name in COLLECTOR_HOOKS:
            functions = [getattr(own, name, None), *(self.methods[name] if name in names else ())]
            if functions := [each for each in functions if each is not None]:
                joined[name] = partial(_edit if name == "on_trajectory" else _call, functions)
        return SimpleNamespace(**joined)


def _call(functions: list[Any], argument: object) -> None:
    for function in functions:
        function(argument)


def _edit(functions: list[Any], episode: Episode, batch: Batch) -> Batch | None:
    result = None
    for function in functions:
        if (edited := function(episode, batch)) is not None:
            result = batch = edited
    return result
