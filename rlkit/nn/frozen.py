"""Switching a network between training and evaluation, while its frozen parts stay as they are."""

from collections.abc import Iterator

from torch import nn

from rlkit.nn.follower import Follower


def frozen_parts(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The names of the parts that the user has put in evaluation mode to stay there.

    Those are a part whose weights are all frozen, and inside a module that is training, a part
    with no weights or a single layer, such as a batch norm that keeps its statistics. A whole
    network that can learn has merely been left in evaluation mode.
    """
    for name, child in module._modules.items():
        if child is None or isinstance(child, Follower):  # a target sees to its own mode
            continue
        if child.training or not _is_frozen(child, module.training):
            yield from frozen_parts(child, f"{prefix}{name}.")
        else:
            yield prefix + name


def _is_frozen(part: nn.Module, parent_is_training: bool) -> bool:
    if parent_is_training and not part._modules:
        return True
    has_weights = False
    for weight in part.parameters():
        if weight.requires_grad:
            return False
        has_weights = True
    return has_weights or parent_is_training


def keep_in_evaluation(module: nn.Module, names: list[str]) -> None:
    """Put those parts back in evaluation mode. One that has been removed is passed over."""
    parts = dict(module.named_modules(remove_duplicate=False)) if names else {}
    for name in names:
        if name in parts:
            parts[name].eval()
