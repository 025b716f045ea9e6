"""`rlkit.export`: from a policy, a trainer or a saved run to one file that runs without rlkit."""

import os
from collections.abc import Mapping
from typing import Any

from rlkit.exporting import export_policy, format_of
from rlkit.multiagent import MultiAgentPolicy
from rlkit.policy import BasePolicy
from rlkit.trainer import Trainer
from rlkit.trainer.finding import Found, Saved
from rlkit.trainer.saved_policy import load_policy


def export(
    source: BasePolicy | MultiAgentPolicy | Trainer | Saved,
    path: str | os.PathLike[str],
    *,
    deterministic: bool = True,
    mask: bool | None = None,
    raw: bool = True,
    width: int | Mapping[str, int] | None = None,
    **objects: object,
) -> dict[str, Any]:
    """Write a file that maps raw batched observations to env actions, and return its description.

    The file is tried against `policy.act` before it takes the place of `path`.

    Args:
        source: A policy, a trainer, or whatever `load_policy` reads. It is not changed.
        path: Ends in ".onnx", for onnxruntime, ".pt2", for `torch.export.load`, or ".c", for C99
            that acts on one observation at a time. Its header is written beside it.
        deterministic: False makes a file that samples as the policy does in training.
        mask: Whether the action mask is an input of its own. By default it is if the policy was
            trained with masks that are not in its observations.
        raw: False leaves the policy's `input_transforms` out, for the caller to apply.
        width: For C, the most elements of a set, nodes and edges of a graph, or words of a text:
            one number for all, or one for each by its name, such as "obs.jobs.elements".
        **objects: Refill the slots of a saved policy, such as `encoder` or `algorithm`.

    Raises:
        TypeError: If the policy acts in a way that no file can, or an argument is of a wrong type.
        ValueError: If its acting cannot be traced, or the file would act differently.
        FileExistsError: If a C header would replace one that no export wrote.
        NonFiniteError: If a weight is NaN or infinite.
    """
    format_of(path)
    if isinstance(source, BasePolicy | MultiAgentPolicy | Trainer):
        if objects:
            raise TypeError(
                f"export has no option {next(iter(objects))!r}. It has deterministic, mask, raw "
                "and width; other keywords refill the slots of a saved policy."
            )
        policy = source.policy if isinstance(source, Trainer) else source
    elif isinstance(source, str | os.PathLike | bytes | Found):
        policy = load_policy(source, **objects)
    else:
        raise TypeError(
            "export needs a policy, a trainer, or the path or bytes of a saved one, "
            f"not a {type(source).__name__}."
        )
    if isinstance(policy, MultiAgentPolicy):
        policy = policy.only()
    return export_policy(policy, path, deterministic, mask, raw, width)
