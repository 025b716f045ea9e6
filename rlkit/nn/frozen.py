"""Finds the frozen parts of a network, which a switch to training mode must leave as they are."""

from collections.abc import Iterator

from torch import nn

from rlkit.nn.derived import Derived


def frozen_parts(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The names of the parts that the user has put in evaluation mode to stay there.

    Those are a part whose weights are all frozen, and inside a module that is training, a part
    with no weights or a single layer, such as a batch norm that keeps its statistics. A whole
    network that can learn has merely been left in evaluation mode.
    """
    for name, child in module._modules.items():
        if child is None or isinstance(child, Derived):  # a target sees to its own mode
            continue
        if child.training or not _is_frozen(child, module.training):
            yield from frozen_parts(child, f"{prefix}{name}.")
        else:
            yield prefix + name


def still_frozen(module: nn.Module, names: list[str]) -> list[str]:
    """Those of these frozen parts that have been neither thawed nor removed since."""
    parts = dict(module.named_modules(remove_duplicate=False)) if names else {}
    return [n for n in names if n in parts and not parts[n].training and _is_frozen(parts[n], True)]


def _is_frozen(part: nn.Module, parent_is_training: bool) -> bool:
    if parent_is_training and not part._modules:
        return True
    learns = _learns(part)
    return parent_is_training if learns is None else not learns


def _learns(part: nn.Module) -> bool | None:
    """Whether any weight does; None if it has none. `parameters()` is too slow for each step."""
    learns = None
    for weight in part._parameters.values():
        if weight is not None and (learns := weight.requires_grad):
            return True
    for child in part._modules.values():
        if child is not None and (below := _learns(child)) is not None and (learns := below):
            return True
    return learns
