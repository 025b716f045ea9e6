"""Traces a policy, tries the result, and only then puts the file in place."""

import io
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import torch

from rlkit._version import __version__
from rlkit.atomic import replace_file
from rlkit.capture.settings import drawing_from
from rlkit.checks import check_flag, check_optional_flag
from rlkit.data.transforms import InputTransforms, Transforms
from rlkit.errors import NonFiniteError
from rlkit.exporting.formats import format_of
from rlkit.exporting.signature import Signature
from rlkit.exporting.step import Step, refusal, stand_in
from rlkit.exporting.trial import find_difference
from rlkit.policy import BasePolicy

VERSION = 1


def export_policy(
    policy: BasePolicy,
    path: str | os.PathLike[str],
    deterministic: bool = True,
    mask: bool | None = None,
    raw: bool = True,
) -> dict[str, Any]:
    """Write the file, and return the description that it holds. See `rlkit.export`."""
    file_format, name = format_of(path), type(policy).__name__
    deterministic = check_flag("deterministic", deterministic)
    mask = check_optional_flag("mask", mask)
    if (reason := refusal(policy)) is not None:
        raise TypeError(reason)
    transforms = policy.input_transforms.present(again=True)
    if not check_flag("raw", raw):
        transforms = Transforms()
    if obstacle := transforms.obstacle(policy.actor.trunk.previous_reward):
        raise ValueError(
            f"{name} cannot be exported for raw inputs, since in training {obstacle}. Train with "
            "normalize_obs=True or an `encoder`, which are exported. Or pass raw=False (--no-raw), "
            "and do the same to the file's inputs yourself. Nothing was written."
        )
    for weight, values in policy.actor.named_parameters("actor"):
        if not values.isfinite().all():
            raise NonFiniteError(f"{weight} holds NaN or infinity. Export an earlier checkpoint.")
    policy = stand_in(policy)
    policy.input_transforms = InputTransforms(transforms)
    signature = Signature(policy, mask, not deterministic)
    description = {
        "version": VERSION,
        "rlkit": __version__,
        "algorithm": name,
        "deterministic": deterministic,
        **signature.describe(),
    }
    with _quietly(), drawing_from(torch.Generator().manual_seed(0)):
        try:
            program = _trace(Step(policy, signature, not deterministic).eval(), signature)
            data = file_format.encode(program, signature, json.dumps(description))
            difference = find_difference(file_format.load(data), policy, signature, deterministic)
        except Exception as error:
            raise ValueError(
                f"{name} cannot be exported to {os.fspath(path)}: {_gist(error)} A module of your "
                "own must use only tensor operations that the format has, with no `if` on a "
                "tensor's value, and `x.shape[0]` in place of `len(x)`. Nothing was written."
            ) from error
    if difference is not None:
        raise ValueError(
            f"The exported {name} would not act as the policy does: {difference}. Look for a "
            "module or method that keeps state or draws noise of its own. Nothing was written."
        )

    def write(file: Any) -> None:
        file.write(data)

    try:
        replace_file(Path(os.path.expanduser(path)), write)
    except OSError as error:
        raise OSError(f"Cannot write {os.fspath(path)}: {error}.") from error
    return description


def _trace(step: Step, signature: Signature) -> Any:
    # With one row, PyTorch would take the batch size for a constant.
    example = {name: torch.from_numpy(port.zeros(2)) for name, port in signature.inputs.items()}
    batch = torch.export.Dim("batch")
    # A trace that fails prints its graph so far.
    with torch.no_grad(), redirect_stderr(io.StringIO()):
        return torch.export.export(
            step, (example,), dynamic_shapes=({name: {0: batch} for name in example},)
        )


def _gist(error: BaseException) -> str:
    """The first line of the first cause. PyTorch wraps that in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line:.300}".rstrip(". :") + "."


@contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch's exporters warn about their own code, and log as they go."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
