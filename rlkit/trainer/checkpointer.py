"""Saves and restores a run: what its checkpoint holds, and what makes a resume inexact."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlkit import checkpoint
from rlkit.data.transforms import InputTransforms
from rlkit.errors import CheckpointError, LearnerError
from rlkit.policy.protocol import Trainable
from rlkit.trainer.callback_state import CallbackStates
from rlkit.trainer.callbacks import Hooks
from rlkit.trainer.finding import Found
from rlkit.trainer.folder import RunFolder, resume_command
from rlkit.trainer.learners import shares
from rlkit.trainer.learners.leader import Leader
from rlkit.trainer.ledger import numbered_checkpoints
from rlkit.trainer.logging.record import Totals
from rlkit.trainer.resizing import resized
from rlkit.trainer.scheduler import Scheduler
from rlkit.trainer.sources.base import Source, saved_parts


@dataclass(eq=False, repr=False)
class Checkpointer:
    """A checkpoint holds the policy, the buffer, and the attributes of `root`, the trainer.

    Under "learners" it holds a whole checkpoint of each learner but the first.
    """

    root: object
    policy: Trainable
    source: Source
    scheduler: Scheduler
    totals: Totals
    hooks: Hooks
    callback_states: CallbackStates
    recipe: dict[str, Any] | None
    folder: RunFolder | None
    leader: Leader | None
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
        tree = self._tree(has_buffer)
        if self.leader is not None:
            tree["learners"] = [np.frombuffer(x, np.uint8) for x in self.leader.save(has_buffer)]
            meta["num_learners"] = self.leader.count
        return checkpoint.save(tree, path, meta=meta)

    def save_to_folder(self, with_buffer: bool) -> None:
        """Write the checkpoint of this iteration, unless the folder has it."""
        if self.folder is not None and self._saved_iteration != self.totals.iterations:
            path = self.folder.save_step(partial(self.save, with_buffer=with_buffer))
            self._saved_iteration = self.totals.iterations
            self.hooks.call("on_checkpoint", path)

    def rescue(self, error: LearnerError, with_buffer: bool) -> None:
        """After a learner was lost: save what the first one has, and say so in the error."""
        if self.folder is not None and self.leader is not None and self.leader.is_lost:
            # One that is there for this step has all learners, and must not be replaced.
            if self.totals.position not in dict(numbered_checkpoints(self.folder.path)):
                self.save_to_folder(with_buffer)
            error.add_note(f"The run is saved. Go on with: {resume_command(self.folder.path)}")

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
        if self.leader is None and "num_learners" not in meta:
            reasons += self._restore_own(found, with_callbacks, self._has_other_envs(found))
        else:
            reasons += self._restore_learners(found, with_callbacks)
        if self._has_other_envs(found):
            reasons.append(
                f"the run was saved with {meta['num_envs']} envs and goes on with "
                f"{self._num_envs}, so its open episodes are cut and new ones start"
            )
        if not meta["has_buffer"]:
            reasons.append("the checkpoint has no replay buffer, so the run warms up again")
        if meta.get("data") != self.source.data:
            reasons.append("the dataset is not the one that the run was saved with")
        if not self.policy.supports.exact_resume:
            reasons.append(f"{type(self.policy).__name__} declares that it cannot resume exactly")
        self._saved_iteration = None
        if self.folder is not None:
            self.folder.note_restore()
        return reasons

    def _restore_own(
        self, found: Found, with_callbacks: bool, resizes: bool, regroups: bool = True
    ) -> list[str]:
        """Returns what callbacks could not take back."""
        meta = found.meta()
        tree = self._tree(meta["has_buffer"] and not found.was_offline)
        with ExitStack() as around:
            if resizes:
                around.enter_context(resized(self.source, meta["num_envs"], regroups))
            found.checkpoint.restore(tree | ({"learners": []} if "num_learners" in meta else {}))
        if not meta["has_buffer"]:
            self.source.forget_buffer()
        return self.callback_states.write(meta.get("callbacks", {})) if with_callbacks else []

    def _restore_learners(self, found: Found, with_callbacks: bool) -> list[str]:
        """For a run that had several, or has now. Returns the reasons why that is inexact."""
        meta, leader, collector = found.meta(), self.leader, self.source.collector
        had, count = meta.get("num_learners", 1), 1 if leader is None else leader.count
        saved = [*map(bytes, found.checkpoint.build(("learners",)))] if had != 1 else []
        has_new_envs = self._has_other_envs(found) or (found.was_offline and collector is not None)
        if leader is not None and had == count == 1 + len(saved) and not has_new_envs:
            reasons = self._restore_own(found, with_callbacks, resizes=False)
            leader.restore(saved, meta["has_buffer"])
            return reasons
        resizes = collector is not None and not found.was_offline
        deals = resizes and self.source.replays and meta["has_buffer"]
        others = shares.buffers_in(saved, collector.buffer) if deals else []
        least_size = collector.buffer.maxsize if deals else 0
        reasons = self._restore_own(found, with_callbacks, resizes, regroups=not deals)
        parts = None
        if deals:
            parts = shares.deal([collector.buffer, *others], count, collector.env_num, least_size)
        if leader is not None:
            leader.bequeath(parts)
        if 1 + len(saved) < had:
            lost = "open episodes and transitions" if deals else "open episodes"
            reasons.append(f"a learner was lost, so the checkpoint has only the first one's {lost}")
        elif had != count:
            reasons.append(
                f"the run was saved with {had} learner(s) and goes on with {count}, which start "
                "new episodes and draw other numbers"
            )
        return reasons

    @property
    def _num_envs(self) -> int | None:
        """Of all learners."""
        own = getattr(self.source.collector, "env_num", None)
        return own * self.leader.count if own and self.leader is not None else own

    def _has_other_envs(self, found: Found) -> bool:
        saved = found.meta().get("num_envs", self._num_envs)
        return not found.was_offline and saved != self._num_envs

    def _tree(self, with_buffer: bool) -> dict[str, object]:
        return saved_parts(self.policy, self.source, with_buffer) | {"trainer": self.root}
