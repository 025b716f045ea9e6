"""`rlkit.export`: from a policy, a trainer or a saved run to one file that runs without rlkit."""

import os
import warnings
from typing import Any

from rlkit.env import VectorEnvNormObs, VectorEnvWrapper
from rlkit.experiment import recipe
from rlkit.experiment.loading import load_policy
from rlkit.exporting import export_policy, format_of
from rlkit.multiagent import MultiAgentPolicy
from rlkit.policy import BasePolicy
from rlkit.trainer import Trainer
from rlkit.trainer.finding import Found, Saved, find


def export(
    source: BasePolicy | Trainer | Saved,
    path: str | os.PathLike[str],
    *,
    deterministic: bool = True,
    mask: bool | None = None,
    **objects: Any,
) -> dict[str, Any]:
    """Write a file that maps raw batched observations to env actions, and return its description.

    The file is tried against `policy.act` before it takes the place of `path`.

    Args:
        source: A policy, a trainer, or whatever `load_policy` reads. It is not changed.
        path: Ends in ".onnx", for onnxruntime, or ".pt2", for `torch.export.load`.
        deterministic: False makes a file that samples as the policy does in training.
        mask: Whether the action mask is an input of its own. By default it is if the policy was
            trained with masks that are not in its observations.
        **objects: Refill the slots of a saved policy, such as `encoder` or `algorithm`.
    """
    format_of(path)
    if isinstance(source, BasePolicy | Trainer):
        if objects:
            raise TypeError(
                f"export has no option {next(iter(objects))!r}. It has deterministic and mask; "
                "other keywords refill the slots of a saved policy."
            )
        policy = source.policy if isinstance(source, Trainer) else source
        outside = _steps_before_policy(source.collector) if isinstance(source, Trainer) else []
    elif isinstance(source, str | os.PathLike | bytes | Found):
        found = find(source)
        policy = load_policy(found, **objects)
        run = found.checkpoint.meta.get("run")
        outside = ["preprocess_fn"] if run and "preprocess_fn" in recipe.slots(run) else []
    else:
        raise TypeError(
            "export needs a policy, a trainer, or the path or bytes of a saved one, "
            f"not a {type(source).__name__}."
        )
    if isinstance(policy, MultiAgentPolicy):
        policy = policy.only()
    description = export_policy(policy, path, deterministic, mask)
    if outside:
        warnings.warn(
            f"The run passes observations through {' and '.join(outside)}, which is no part of "
            f"the policy or of {os.fspath(path)}. Do the same to the file's inputs, or train with "
            "normalize_obs=True or an `encoder`, which are exported.",
            stacklevel=2,
        )
    return description


def _steps_before_policy(collector: Any) -> list[str]:
    steps = [] if getattr(collector, "preprocess_fn", None) is None else ["preprocess_fn"]
    env = getattr(collector, "env", None)
    while isinstance(env, VectorEnvWrapper):
        if isinstance(env, VectorEnvNormObs):
            steps.append("VectorEnvNormObs")
        env = env.venv
    return steps
