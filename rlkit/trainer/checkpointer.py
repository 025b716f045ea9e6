"""Saves and restores a run: what its checkpoint holds, and what makes a resume inexact."""

import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rlkit import checkpoint
from rlkit.data.transforms import InputTransforms
from rlkit.errors import CheckpointError, InexactResumeWarning, LearnerError
from rlkit.policy.protocol import Trainable
from rlkit.trainer.callback_state import CallbackStates
from rlkit.trainer.callbacks import Hooks
from rlkit.trainer.finding import Found
from rlkit.trainer.folder import RunFolder, resume_command
from rlkit.trainer.learners import shares
from rlkit.trainer.learners.leader import Leader
from rlkit.trainer.learners.saved import KEY, SavedLearners, learners_in
from rlkit.trainer.ledger import numbered_checkpoints
from rlkit.trainer.logging.record import Totals
from rlkit.trainer.resizing import keeping_room, resized
from rlkit.trainer.scheduler import Scheduler
from rlkit.trainer.sources.base import Source, saved_parts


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
    leader: Leader | None
    _saved_iteration: int | None = None
    _whole_position: int | None = None
    """Of the folder's latest checkpoint in which the present learners have their own buffers."""

    def save(self, path: Path | None, with_buffer: bool) -> bytes | None:
        """Write a checkpoint to `path`, or return it. Only a replay buffer can be left out."""
        learners = self._gather_learners(with_buffer)
        saved = self._write(path, with_buffer, learners)
        if not learners.is_whole:
            lacks = learners.loss(self.source.replays and with_buffer)
            said = f"The run had failed, so this checkpoint lacks {lacks}."
            warnings.warn(said, InexactResumeWarning, stacklevel=3)
        return saved

    def save_to_folder(self, with_buffer: bool) -> None:
        """Write the checkpoint of this iteration, unless the folder has it."""
        if self.folder is not None and self._saved_iteration != self.totals.iterations:
            learners = self._gather_learners(with_buffer)
            write = partial(self._write, with_buffer=with_buffer, learners=learners)
            path = self.folder.save_step(write, prunes=learners.is_whole)
            self._saved_iteration = self.totals.iterations
            if learners.is_whole and with_buffer:
                self._whole_position = self.totals.position
            self.hooks.call("on_checkpoint", path)

    def rescue(self, error: LearnerError, with_buffer: bool) -> None:
        """After a learner was lost: save what is left, and say so in the error."""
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
        if self.leader is None and KEY not in meta:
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

    def _gather_learners(self, with_buffer: bool) -> SavedLearners:
        """Once the others have failed, their replay is what the folder last had of it."""
        if (leader := self.leader) is None:
            return SavedLearners()
        if not leader.has_failed:
            parts = leader.save(with_buffer or not self.source.replays)
            return SavedLearners(leader.count, True, self.totals.position, parts)
        if self.folder is not None and self.source.replays and with_buffer:
            files = dict(numbered_checkpoints(self.folder.path))
            if self._whole_position is not None and self._whole_position in files:
                with suppress(CheckpointError), checkpoint.read(files[self._whole_position]) as old:
                    kept = learners_in(old)
                    if kept.total == leader.count and old.meta["has_buffer"]:
                        return kept._replace(is_whole=False)
        return SavedLearners(leader.count, is_whole=False)

    def _write(self, path: Path | None, with_buffer: bool, learners: SavedLearners) -> bytes | None:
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
        if learners.total > 1:
            learners.add_to(meta, tree)
        return checkpoint.save(tree, path, meta=meta)

    def _restore_own(
        self, found: Found, with_callbacks: bool, resizes: bool, regroups: bool = True
    ) -> list[str]:
        """Returns what callbacks could not take back."""
        meta = found.meta()
        tree = self._tree(meta["has_buffer"] and not found.was_offline)
        with keeping_room(self.source), ExitStack() as around:
            if resizes:
                around.enter_context(resized(self.source, meta["num_envs"], regroups))
            found.checkpoint.restore(tree | ({KEY: []} if KEY in meta else {}))
        if not meta["has_buffer"]:
            self.source.forget_buffer()
        return self.callback_states.write(meta.get("callbacks", {})) if with_callbacks else []

    def _restore_learners(self, found: Found, with_callbacks: bool) -> list[str]:
        """For a run that had several, or has now. Returns the reasons why that is inexact."""
        meta, leader, collector = found.meta(), self.leader, self.source.collector
        saved, count = learners_in(found.checkpoint), 1 if leader is None else leader.count
        has_new_envs = self._has_other_envs(found) or (found.was_offline and collector is not None)
        if leader is not None and saved.is_whole and saved.total == count and not has_new_envs:
            reasons = self._restore_own(found, with_callbacks, resizes=False)
            leader.restore(saved.parts, meta["has_buffer"], with_callbacks)
            self._whole_position = self.totals.position
            return reasons
        resizes = collector is not None and not found.was_offline
        deals = resizes and self.source.replays and meta["has_buffer"]
        others = shares.buffers_in(saved.parts, collector.buffer) if deals else []
        least_size = collector.buffer.maxsize if deals else 0
        reasons = self._restore_own(found, with_callbacks, resizes, regroups=not deals)
        parts = self._whole_position = None
        if deals:
            parts = shares.deal([collector.buffer, *others], count, collector.env_num, least_size)
        if leader is not None:
            leader.bequeath(parts)
        if not saved.is_whole:
            reasons.append(f"a learner was lost, so the checkpoint lacks {saved.loss(deals)}")
        elif saved.total != count:
            reasons.append(
                f"the run was saved with {saved.total} learner(s) and goes on with {count}, which "
                "start new episodes and draw other numbers"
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
