"""Traces a policy, tries the result, and only then puts the file in place."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from rlkit._version import __version__
from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.settings import drawing_from
from rlkit.capture.trace.source import line_of, located
from rlkit.checks import check_flag, check_optional_flag
from rlkit.data.transforms import InputTransforms, Transforms
from rlkit.errors import NonFiniteError
from rlkit.exporting.copying import frozen_copy
from rlkit.exporting.formats import CFormat, format_of
from rlkit.exporting.signature import Signature, named_state
from rlkit.exporting.step import ChooseStep, ForwardStep
from rlkit.exporting.trial import example_state, find_difference
from rlkit.nn import Actor
from rlkit.policy import BasePolicy

VERSION = 1
_EXAMPLE_ROWS = 7  # unlike any usual number of layers, which an LSTM's state has on its first axis
_ADVICE = (
    "must use only tensor operations that the format has, with no `if` on a tensor's value, and "
    "`x.shape[0]` in place of `len(x)`"
)


def refusal(policy: BasePolicy) -> str | None:
    """Why a file of this policy's `choose` would not act as the policy does; None if it would."""
    name = type(policy).__name__
    if not policy.has_actor or not isinstance(getattr(policy, "actor", None), Actor):
        return f"{name} has no Actor. Define `build` with `make_actor`, or define `forward`."
    if not policy.acts_natively(False):
        return (
            f"{name} has its own map_action or a forward hook, which the file would leave out. "
            "Put that change in `choose` or in the `network`, as tensor operations."
        )
    return None


def export_policy(
    policy: BasePolicy,
    path: str | os.PathLike[str],
    deterministic: bool = True,
    mask: bool | None = None,
    raw: bool = True,
    width: int | Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """Write the file, and return the description that it holds. See `rlkit.export`."""
    file_format, name = format_of(path), type(policy).__name__
    deterministic = check_flag("deterministic", deterministic)
    mask = check_optional_flag("mask", mask)
    by_forward = getattr(policy.forward, "__func__", None) is not BasePolicy.forward
    if reason := _forward_refusal(policy, deterministic) if by_forward else refusal(policy):
        raise TypeError(reason)
    transforms = policy.input_transforms.present(again=True)
    if not check_flag("raw", raw):
        transforms = Transforms()
    if obstacle := transforms.obstacle(not by_forward and policy.actor.trunk.previous_reward):
        raise ValueError(
            f"{name} cannot be exported for raw inputs, since in training {obstacle}. Train with "
            "normalize_obs=True or an `encoder`, which are exported. Or pass raw=False (--no-raw), "
            "and do the same to the file's inputs yourself. Nothing was written."
        )
    weights = policy.named_parameters() if by_forward else policy.actor.named_parameters("actor")
    for weight, values in weights:
        if not values.isfinite().all():
            raise NonFiniteError(f"{weight} holds NaN or infinity. Export an earlier checkpoint.")
    policy = frozen_copy(policy)
    if policy.has_actor and policy.actor.trunk.has_critic_only:
        policy.actor.trunk.drop_critic_only()
    policy.input_transforms = InputTransforms(transforms)
    signature = Signature(policy, mask, not deterministic, by_forward)
    if isinstance(file_format, CFormat):
        signature.fix_widths(width)
    elif width is not None:
        raise ValueError(f"width is for C. {os.fspath(path)} takes sets and texts of any size.")
    with _quietly(), drawing_from(torch.Generator().manual_seed(0)):
        try:
            step = _forward_step(policy, signature) if by_forward else ChooseStep(policy, signature)
            about = {
                "version": VERSION,
                "rlkit": __version__,
                "algorithm": name,
                "deterministic": deterministic,
            }
            converted = file_format.convert(step.eval(), about, Path(os.path.expanduser(path)))
            difference = find_difference(converted.run, policy, signature)
        except Unsupported as error:
            raise ValueError(
                f"{name} cannot be exported to C, since {located(error, line_of(error))}. Use "
                "other operations there, or export to .pt2 or .onnx. Nothing was written."
            ) from error
        except Exception as error:
            code = "Its `forward` gets tensors here, and" if by_forward else "A module of your own"
            raise ValueError(
                f"{name} cannot be exported to {os.fspath(path)}: {_gist(error)} {code} {_ADVICE}. "
                "Nothing was written."
            ) from error
    if difference is not None:
        raise ValueError(
            f"The exported {name} would not act as the policy does: {difference}. Look for a "
            "module or method that keeps state or draws noise of its own, or for a state that does "
            "not start as zeros. Nothing was written."
        )
    try:
        converted.write()
    except OSError as error:
        raise OSError(f"Cannot write {os.fspath(path)}: {error}.") from error
    return converted.description


def _forward_refusal(policy: BasePolicy, deterministic: bool) -> str | None:
    start = f"{type(policy).__name__} has its own forward, which cannot be exported"
    if policy.observation_space is None:
        return f"{start} without an observation_space. Give the policy one."
    if not deterministic:
        return f"{start} with deterministic=False: noise from NumPy would be fixed in the file."
    if policy.reads_previous:
        return f"{start} with previous_action or previous_reward. Override `choose` instead."
    return None


def _forward_step(policy: BasePolicy, signature: Signature) -> ForwardStep:
    """Only a call shows what state a `forward` keeps. That is added to `signature`."""
    state = example_state(policy, signature, _EXAMPLE_ROWS)
    for name, values in named_state(state).items():
        if values.shape[:1] != (_EXAMPLE_ROWS,):
            raise ValueError(f"{name} must have a row for each observation, on its first axis")
        signature.add_state(name, tuple(values.shape[1:]), values.numpy().dtype)
    return ForwardStep(policy, signature, state)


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
