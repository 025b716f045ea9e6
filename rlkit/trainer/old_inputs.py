"""The input transforms of a run whose checkpoint is from before policies carried them."""

from typing import Any

from rlkit.data.transforms import InputTransforms, Transforms
from rlkit.env.statistics.learnt import Learnt, moments_of
from rlkit.errors import CheckpointError
from rlkit.trainer.finding import Found

_DEEPEST = 64


def transforms_of_old_run(found: Found) -> InputTransforms:
    """From the snapshot of its envs, which holds the statistics of each `VectorEnvNormObs`."""
    learnt: list[Learnt] = []
    at: tuple[str, ...] = ("trainer", "source", "collector", "env")
    while len(at) < _DEEPEST and _part(found, (*at, "num_envs")) is not None:
        if (moments := _part(found, (*at, "obs_rms"))) is not None:
            learnt.insert(0, Learnt("VectorEnvNormObs", "observations", moments_of(**moments)))
        at = (*at, "inner")
    run = found.checkpoint.meta.get("run") or {}
    # The file does not say what the function changed.
    preprocessed = ["observations"] if "preprocess_fn" in run.get("slots", ()) else []
    return InputTransforms(Transforms(learnt, preprocessed, run.get("clip_rewards")))


def _part(found: Found, at: tuple[str, ...]) -> Any:
    try:
        return found.checkpoint.build(at)
    except CheckpointError:
        return None
