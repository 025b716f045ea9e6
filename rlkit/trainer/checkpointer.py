"""What a run's checkpoint holds, and what it says of itself."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlkit import checkpoint
from rlkit.data.transforms import InputTransforms
from rlkit.errors import CheckpointError
from rlkit.trainer.finding import Found
from rlkit.trainer.resizing import resized

if TYPE_CHECKING:
    from rlkit.trainer.loop import Trainer


def write(
    trainer: "Trainer", path: Path | None, replay_buffer: bool, callbacks: Mapping[str, Any]
) -> bytes | None:
    """`replay_buffer` says whether one goes in. Any other kind of buffer always does."""
    has_buffer = replay_buffer or not trainer.source.replays
    trainer.policy.refresh()
    meta = {
        "kind": "trainer",
        "policy": trainer.policy.recipe(),
        "run": trainer.recipe,
        "schedules": trainer.scheduler.describe(),
        "has_buffer": has_buffer,
        "env_steps": trainer.env_steps,
        "num_envs": _num_envs(trainer),
    }
    if callbacks:
        meta["callbacks"] = dict(callbacks)
    if trainer.source.data is not None:
        meta["data"] = trainer.source.data
    return checkpoint.save(_parts(trainer, has_buffer), path, meta=meta)


def read_meta(found: Found, *kinds: str) -> dict[str, Any]:
    """The checkpoint's description of itself, which must be one of these kinds."""
    meta = found.checkpoint.meta
    kind = meta.get("kind") if isinstance(meta, dict) else None
    if not isinstance(kind, str) or kind not in kinds:
        held = (
            "a policy alone; rlkit.load_policy reads it" if kind == "policy" else "something else"
        )
        raise CheckpointError(f"This checkpoint holds no {' or '.join(kinds)}, but {held}.")
    policy = meta.get("policy")
    is_sound = isinstance(policy, dict) and isinstance(policy.get("slots"), list)
    if kind == "trainer":
        is_sound &= isinstance(meta.get("schedules"), dict) and "has_buffer" in meta
    if not is_sound:
        raise CheckpointError(f"The checkpoint's description of its {kind} is malformed.")
    return meta


def was_offline(meta: Mapping[str, Any]) -> bool:
    """Whether the run had no envs to train on, so that it may go on with any."""
    return "data" in meta and meta.get("num_envs") is None


def check_fit(trainer: "Trainer", found: Found) -> None:
    meta, num_envs = read_meta(found, "trainer"), _num_envs(trainer)
    if _has_other_envs(trainer, meta) and not found.may_resize:
        raise CheckpointError(
            f"The run was saved with {meta['num_envs']} envs, but this trainer has {num_envs}. "
            "Nothing was loaded. Build it with as many, or use rlkit.load(path, num_envs=...)."
        )
    if "input_transforms" in meta["policy"] and hasattr(trainer.collector, "inputs"):
        saved = InputTransforms.from_description(meta["policy"]["input_transforms"])
        trainer.collector.inputs.check_resume(saved.present())
    trainer.scheduler.check_functions(meta["schedules"])


def restore(trainer: "Trainer", found: Found) -> list[str]:
    """Load a checkpoint that fits. Returns the reasons why the resume is inexact."""
    meta, policy, reasons = found.checkpoint.meta, trainer.policy, []
    with ExitStack() as around:
        if _has_other_envs(trainer, meta):
            reasons.append(around.enter_context(resized(trainer.source, meta["num_envs"])))
        found.checkpoint.restore(_parts(trainer, meta["has_buffer"] and not was_offline(meta)))
    if not meta["has_buffer"]:
        trainer.source.forget_buffer()
        reasons.append("the checkpoint has no replay buffer, so the run warms up again")
    if meta.get("data") != trainer.source.data:
        reasons.append("the dataset is not the one that the run was saved with")
    if not policy.supports.exact_resume:
        reasons.append(f"{type(policy).__name__} declares that it cannot resume exactly")
    return reasons


def _has_other_envs(trainer: "Trainer", meta: Mapping[str, Any]) -> bool:
    num_envs = _num_envs(trainer)
    return not was_offline(meta) and meta.get("num_envs", num_envs) != num_envs


def _num_envs(trainer: "Trainer") -> int | None:
    return getattr(trainer.collector, "env_num", None)


def _parts(trainer: "Trainer", with_buffer: bool) -> dict[str, Any]:
    collector = trainer.collector
    buffer = {"buffer": collector.buffer} if with_buffer and collector is not None else {}
    return {"policy": trainer.policy, **buffer, "trainer": trainer}
