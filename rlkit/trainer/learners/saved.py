"""What a run's checkpoint holds of its learners but the first, whose state is the run's own."""

from typing import Any, NamedTuple

import numpy as np

from rlkit.checkpoint import Checkpoint
from rlkit.errors import CheckpointError

KEY = "learners"
"""In the checkpoint's `meta`, and in its state."""
VERSION = 1


class SavedLearners(NamedTuple):
    """By default, those of a run with one learner."""

    total: int = 1
    """The first included."""
    is_whole: bool = True
    """False if the others had ended. Then `parts` are from an earlier checkpoint, or missing."""
    position: int = 0
    """The step of the run at which `parts` were saved."""
    parts: tuple[bytes, ...] = ()
    """A checkpoint of each other learner."""

    def add_to(self, meta: dict[str, Any], tree: dict[str, object]) -> None:
        described = {"total": self.total, "is_whole": self.is_whole, "position": self.position}
        meta[KEY] = {"version": VERSION, **described}
        tree[KEY] = [np.frombuffer(part, np.uint8) for part in self.parts]

    def loss(self, of_replay: bool) -> str:
        """What a checkpoint that is not whole lacks, in words."""
        if not of_replay:
            return "the other learners' open episodes"
        since = f" since step {self.position:,}" if self.parts else ""
        return f"the other learners' open episodes, and all their transitions{since}"


def learners_in(saved: Checkpoint) -> SavedLearners:
    """Raises `CheckpointError` if they are malformed, or of a later version."""
    if (described := saved.meta.get(KEY)) is None:
        return SavedLearners()
    match described, saved.build((KEY,)):
        case {"version": int(version)}, _ if version > VERSION:
            raise CheckpointError(
                f"The checkpoint's learners have version {version}, and this rlkit reads "
                f"{VERSION}. Upgrade it."
            )
        case {"total": int(total), "is_whole": bool(is_whole), "position": int(position)}, [*parts]:
            has_all = len(parts) == total - 1 or not (is_whole or parts)
            if has_all and all(isinstance(part, np.ndarray) for part in parts):
                return SavedLearners(total, is_whole, position, tuple(map(bytes, parts)))
    raise CheckpointError("The checkpoint's description of its learners is malformed.")
