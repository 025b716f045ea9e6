"""Gives a new policy the weights and statistics of another, which may be of another algorithm."""

import copy
import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from rlkit import checkpoint
from rlkit.data.transforms import InputTransforms
from rlkit.nn import DeterministicHead, Normalizer, PolicyHead, Target
from rlkit.nn.derived import Derived
from rlkit.policy import BasePolicy
from rlkit.spaces import ObservationCodec, Pick

LOG_STD = -1.5
"""The least spread that a new algorithm explores with. A clone of a controller has next to none."""
TEMPERATURE = 0.02
"""In place of the usual 1, at which entropy would outweigh all that the source knows."""
STATISTICS_COUNT = 100_000
"""Inherited statistics count for at least so many rows: the weights depend on them."""


def is_same_algorithm(cls: type, source: BasePolicy) -> bool:
    return issubclass(cls, type(source)) or isinstance(source, cls)


def transfer(source: BasePolicy, policy: BasePolicy, given: set[str]) -> None:
    """`given` names the hyperparameters that the user chose. `source` is not changed."""
    _check_spaces(source, policy)
    present = source.input_transforms.present(again=True)
    policy.input_transforms = InputTransforms(copy.deepcopy(present))
    if not (source.has_actor and policy.has_actor):
        if not is_same_algorithm(type(policy), source):
            raise ValueError(
                f"A {type(policy).__name__} cannot start from a {type(source).__name__}: only "
                "policies with an Actor have networks in common."
            )
        _copy(source, policy, "networks")
        return
    old, new = source.actor, policy.actor
    if obstacle := _obstacle(source, policy):
        raise ValueError(
            f"{type(policy).__name__} cannot start from {type(source).__name__}, whose network "
            f"has {obstacle}. Record the source with rlkit.offline.record, and pass that as "
            "dataset= or clone it with bc."
        )
    _copy(old.trunk, new.trunk, "encoders")
    _copy(old.body, new.body, "hidden layers")
    flags = ("trained_with_masks", "masks_are_joint")
    vars(new).update({name: True for name in flags if getattr(old, name)})
    with torch.no_grad():
        _copy_head(source, policy, "log_std" in given)
        if is_same_algorithm(type(policy), source):
            _copy_critics(source, policy)
        if hasattr(policy, "log_factor") and "temperature" not in given and policy.temperature:
            alpha = float(source.alpha()) if hasattr(source, "log_factor") else TEMPERATURE
            policy.log_factor.fill_(math.log((alpha or TEMPERATURE) / policy.temperature))
    for _, normalizer in policy.normalizers:
        if normalizer.count:
            normalizer.count.clamp_(min=STATISTICS_COUNT)
    for target in policy.children():
        if isinstance(target, Target):
            target.module = nn.Module()  # so that it is copied anew
    policy.refresh()


def _obstacle(source: BasePolicy, policy: BasePolicy) -> str | None:
    """What the source's Actor has that the policy's has no place for, in words."""
    old, new = source.actor, policy.actor
    if type(old.head) is not type(new.head) and not (_outputs(old.head) and _outputs(new.head)):
        return "outputs of another meaning"
    are_alike = _shapes(old.body).keys() == _shapes(new.body).keys()
    return None if are_alike or type(source) is type(policy) else "hidden layers of another kind"


def _check_spaces(source: BasePolicy, policy: BasePolicy) -> None:
    remedy = "Give it the same env, with the wrappers and env_kwargs that shape its spaces."
    old, new = source.observation_space, policy.observation_space
    if old is not None and source.has_actor and _layout(old) != _layout(new):
        raise ValueError(f"init_from observes {old}, but this run observes {new}. {remedy}")
    old, new = source.action_space, policy.action_space
    if not _outputs_carry_over(old, new):
        raise ValueError(f"init_from acts in {old}, but this run acts in {new}. {remedy}")


def _outputs_carry_over(old: spaces.Space, new: spaces.Space) -> bool:
    """Whether weights for `old` mean the same for `new`, which need not take the same actions.

    envpool and Gymnasium give the same task different dtypes.
    """
    if isinstance(old, spaces.Box) and isinstance(new, spaces.Box):
        return old.shape == new.shape and np.allclose([old.low, old.high], [new.low, new.high])
    if isinstance(old, spaces.Discrete) and isinstance(new, spaces.Discrete):
        if isinstance(old, Pick) or isinstance(new, Pick):  # no weight depends on its `n`
            return getattr(old, "among", None) == getattr(new, "among", None)
        return bool(old.n == new.n and old.start == new.start)
    if isinstance(old, spaces.MultiDiscrete) and isinstance(new, spaces.MultiDiscrete):
        return np.array_equal([old.nvec, old.start], [new.nvec, new.start])
    return old == new


def _layout(space: spaces.Space) -> list[Any]:
    """Bounds may differ, as between the levels of a task."""
    return [(leaf.path, leaf.kind, leaf.shape) for leaf in ObservationCodec(space).leaves]


def _shapes(module: nn.Module) -> dict[str, Any]:
    """By the keys of the state dict, which name the module's settings too."""
    return {name: getattr(each, "shape", None) for name, each in module.state_dict().items()}


def _copy(old: nn.Module, new: nn.Module, what: str) -> None:
    try:
        new.load_state_dict(old.state_dict())
    except RuntimeError as error:
        raise ValueError(f"The {what} of init_from do not fit this run's: {error}") from None
    for theirs, ours in zip(old.modules(), new.modules(), strict=False):
        if isinstance(theirs, Normalizer):  # it has more than tensors
            with checkpoint.read(checkpoint.save(theirs)) as saved:
                saved.restore(ours)


def _copy_critics(source: BasePolicy, policy: BasePolicy) -> None:
    """Copy every network but the actor. One that the user has reshaped starts afresh.

    The policy's own buffers come too, since they may say what the critics' outputs mean.
    """
    buffers = dict(source.named_buffers(recurse=False))
    for name, buffer in policy.named_buffers(recurse=False):
        if name in buffers and buffers[name].shape == buffer.shape:
            buffer.copy_(buffers[name])
    theirs, old, new = dict(source.named_children()), source.settings(), policy.settings()
    if any(old.get(name) != new.get(name) for name in ("normalize_returns", "center_returns")):
        theirs.pop("critic", None)  # its outputs would be in other units
    for name, part in policy.named_children():
        is_derived = name == "actor" or isinstance(part, Derived)
        if not is_derived and name in theirs and _shapes(part) == _shapes(theirs[name]):
            _copy(theirs[name], part, name)


def _copy_head(source: BasePolicy, policy: BasePolicy, keeps_spread: bool) -> None:
    old, new = _outputs(source.actor.head), _outputs(policy.actor.head)
    if old is None or new is None:
        _copy(source.actor.head, policy.actor.head, "output layers")
        return
    for theirs, ours in zip(old, new, strict=True):
        _copy(theirs.output, ours.output, "output layers")
        if hasattr(ours, "layout"):
            _copy(theirs.layout, ours.layout, "output layers")
        if getattr(ours, "kind", "box") != "box":
            continue
        is_action = theirs.link == "atanh" if _squashes(theirs) else theirs.link is None
        if is_action == _squashes(ours):
            ours.link = "atanh" if is_action else "tanh"
        if hasattr(ours, "spread") and hasattr(theirs, "spread"):
            _copy(theirs.spread, ours.spread, "output layers")
        elif hasattr(ours, "spread"):
            ours.spread.weight.zero_()
            ours.spread.bias.copy_(_log_std(source, theirs, policy))
        elif hasattr(ours, "log_std") and not keeps_spread:
            ours.log_std.copy_(_log_std(source, theirs, policy))


def _outputs(head: nn.Module) -> list[Any] | None:
    """The parts of a head that gives actions, each with its `output` layer."""
    if type(head) is PolicyHead:
        return list(head.leaves)
    return [head] if type(head) is DeterministicHead else None


def _squashes(part: nn.Module) -> bool:
    return isinstance(part, DeterministicHead) or bool(part.squash)


def _log_std(source: BasePolicy, part: Any, policy: BasePolicy) -> torch.Tensor:
    if not hasattr(part, "log_std") or source.evolves:
        return torch.tensor(LOG_STD)
    goes_on = is_same_algorithm(type(policy), source)
    return part.log_std if goes_on else part.log_std.clamp(min=LOG_STD)
