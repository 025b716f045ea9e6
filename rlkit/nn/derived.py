"""The base of optimisers and targets, whose state is derived from other parts of a policy."""

from operator import attrgetter
from typing import ClassVar

from torch import Tensor, nn


class Derived(nn.Module):
    """Finds its sources by name each time, so it follows a part that the user has replaced."""

    _unsaved: ClassVar[tuple[str, ...]] = ("_owner",)
    _owner: nn.Module

    def __init__(self, owner: nn.Module, *names: str) -> None:
        super().__init__()
        vars(self)["_owner"] = owner  # past `__setattr__`, which would make it a child
        self.names = names

    def refresh(self) -> None:
        """Fit the derived state to the sources' present structure. Never part of a trace."""
        raise NotImplementedError

    def restart(self, weights: set[Tensor]) -> None:
        """Forget what was derived from these weights, which have been initialised anew."""
        raise NotImplementedError


def named_weights(owner: nn.Module, name: str) -> list[tuple[str, Tensor]]:
    """The parameters of the module at this dotted path, or the one parameter that is there."""
    part = attrgetter(name)(owner)
    return list(part.named_parameters(name)) if isinstance(part, nn.Module) else [(name, part)]
