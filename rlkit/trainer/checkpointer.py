"""Saves and restores a run: what its checkpoint holds, and what makes a resume inexact."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rlkit import checkpoint
from rlkit.data.transforms import InputTransforms
from rlkit.errors import CheckpointError
from rlkit.policy.protocol import Trainable
from rlkit.trainer.callback_state import CallbackStates
from rlkit.trainer.callbacks import Hooks
from rlkit.trainer.finding import Found
from rlkit.trainer.folder import RunFolder
from rlkit.trainer.logging.record import Totals
from rlkit.trainer.resizing import resized
from rlkit.trainer.scheduler import Scheduler
from rlkit.trainer.sources.base import Source


@dataclass(eq=False, repr=False)
class Checkpointer:
    """A checkpoint holds the policy, the buffer, and the attributes of `root`, the trainer."""

    root: object
    policy: Trainable
    source: Source
    scheduler: Scheduler
    totals: Totals
    hooks: Hooks
    callback_states: CallbackStates
    recipe: dict[str, Any] | None
    folder: RunFolder | None
    _saved_iteration: int | None = None

    def save(self, path: Path | None, with_buffer: bool) -> bytes | None:
        """Write a checkpoint to `path`, or return it. Only a replay buffer can be left out."""
        has_buffer = with_buffer or not self.source.replays
        self.policy.refresh()
        self.scheduler.end_if_pinned()
        meta = {
            "kind": "trainer",
            "policy": self.policy.recipe(),
            "run": self.recipe,
            "schedules": self.scheduler.describe(),
            "has_buffer": has_buffer,
            "env_steps": self.totals.env_steps,
            "num_envs": self._num_envs,
        }
        optional = {"callbacks": self.callback_states.read(), "data": self.source.data}
        meta |= {name: value for name, value in optional.items() if value}
        return checkpoint.save(self._tree(has_buffer), path, meta=meta)

    def save_to_folder(self, with_buffer: bool) -> None:
        """Write the checkpoint of this iteration, unless the folder has it."""
        if self.folder is not None and self._saved_iteration != self.totals.iterations:
            path = self.folder.save_step(partial(self.save, with_buffer=with_buffer))
            self._saved_iteration = self.totals.iterations
            self.hooks.call("on_checkpoint", path)

    def check_fit(self, found: Found) -> None:
        """Raise `CheckpointError`, before anything is loaded, if this is another kind of run."""
        meta, collector = found.meta("trainer"), self.source.collector
        if self._has_other_envs(found) and not found.may_resize:
            raise CheckpointError(
                f"The run was saved with {meta['num_envs']} envs, but this trainer has "
                f"{self._num_envs}. Nothing was loaded. Build it with as many, or use "
                "rlkit.load(path, num_envs=...)."
            )
        if "input_transforms" in meta["policy"] and hasattr(collector, "inputs"):
            saved = InputTransforms.from_description(meta["policy"]["input_transforms"])
            collector.inputs.check_resume(saved.present())
        self.scheduler.check_functions(meta["schedules"])

    def restore(self, found: Found, with_callbacks: bool) -> list[str]:
        """Load a checkpoint that fits. Returns the reasons why the resume is inexact."""
        meta, reasons = found.meta("trainer"), []
        with ExitStack() as around:
            if self._has_other_envs(found):
                reasons.append(around.enter_context(resized(self.source, meta["num_envs"])))
            found.checkpoint.restore(self._tree(meta["has_buffer"] and not found.was_offline))
        if not meta["has_buffer"]:
            self.source.forget_buffer()
            reasons.append("the checkpoint has no replay buffer, so the run warms up again")
        if meta.get("data") != self.source.data:
            reasons.append("the dataset is not the one that the run was saved with")
        if not self.policy.supports.exact_resume:
            reasons.append(f"{type(self.policy).__name__} declares that it cannot resume exactly")
        if with_callbacks:
            reasons += self.callback_states.write(meta.get("callbacks", {}))
        self._saved_iteration = None
        if self.folder is not None:
            self.folder.note_restore()
        return reasons

    @property
    def _num_envs(self) -> int | None:
        return getattr(self.source.collector, "env_num", None)

    def _has_other_envs(self, found: Found) -> bool:
        saved = found.meta().get("num_envs", self._num_envs)
        return not found.was_offline and saved != self._num_envs

    def _tree(self, with_buffer: bool) -> dict[str, object]:
        collector = self.source.collector
        buffer = {"buffer": collector.buffer} if with_buffer and collector is not None else {}
        return {"policy": self.policy, **buffer, "trainer": self.root}
