"""The algorithms that have a name, and what each declares that it supports."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gymnasium import spaces

from rlkit.checkpoint.classes import is_ours
from rlkit.errors import UnsupportedSpaceError
from rlkit.spaces import ActionCodec, ActionLeaf

C = TypeVar("C", bound=type)

ANY_ACTION = ("Discrete", "MultiDiscrete", "MultiBinary", "Box", "unbounded Box", "nested")

_ALGORITHMS: dict[str, Any] = {}


@dataclass(frozen=True)
class Supports:
    """What an algorithm promises, and so what `rlkit.testing.check_policy` holds it to.

    Attributes:
        actions: Any of "Discrete", "MultiDiscrete", "MultiBinary", "Box", "unbounded Box", and
            "nested" for Dicts and Tuples of those.
        masks: It never takes an action that a mask forbids.
        memory: It takes `memory=`.
        values: It estimates the discounted return, given the hyperparameters `value_settings`.
        exact_resume: A saved and loaded run goes on bit for bit.
        table_size: If given, it keeps a table of at most so many entries, one for each observation
            and action, and refuses other observations. See `rlkit.nn.table_actor`.
    """

    actions: tuple[str, ...] = ANY_ACTION
    masks: bool = True
    memory: bool = True
    values: bool = True
    exact_resume: bool = True
    value_settings: Mapping[str, Any] = field(default_factory=dict)
    table_size: int | None = None

    def refusal(self, codec: ActionCodec) -> str | None:
        """What is wrong with the first leaf that it cannot act in."""
        for leaf in codec.leaves:
            if leaf.label not in self.actions:
                return f"{leaf.name} is {leaf.space}{_explained(leaf)}"
        nested = codec.leaves[0].path and "nested" not in self.actions
        return f"{codec.leaves[0].name} is part of a Dict or Tuple" if nested else None


def _explained(leaf: ActionLeaf) -> str:
    if leaf.label == "unbounded Box":
        return (
            ", which has no finite bounds. Gymnasium's wrapper ClipAction declares such a space: "
            "if the env has it, leave it out, as rlkit clips actions itself"
        )
    is_masked_box = leaf.kind == "choice" and isinstance(leaf.space, spaces.Box)
    return f", whose action mask makes it a {leaf.label}" if is_masked_box else ""


def register(name: str) -> Callable[[C], C]:
    """A class decorator that lets `rlkit.train`, the command line and checkpoints name a policy.

    Raises:
        ValueError: The name is not lower case, or another class has it.
    """

    def add(cls: C) -> C:
        if not isinstance(name, str) or not name or name != name.lower():
            raise ValueError(f"An algorithm's name must be a lower-case string, not {name!r}.")
        old = _ALGORITHMS.get(name, cls)
        # Running a notebook cell again makes a new class of the same name.
        if (old.__module__, old.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"{name!r} already names {old.__qualname__}. Choose another name.")
        _ALGORITHMS[name] = cls
        return cls

    return add


def algorithms() -> dict[str, Any]:
    """Every registered policy class, by name."""
    return dict(_ALGORITHMS)


def is_built_in(cls: type) -> bool:
    """Whether it is one of rlkit's algorithms, or a subclass of one."""
    return any(issubclass(cls, each) for each in _ALGORITHMS.values() if is_ours(each))


def check_actions(name: str, supports: Supports, codec: ActionCodec) -> None:
    if refusal := supports.refusal(codec):
        able = [each for each, cls in _ALGORITHMS.items() if not cls.supports.refusal(codec)]
        able = [each + " (tabular)" * bool(_ALGORITHMS[each].supports.table_size) for each in able]
        raise UnsupportedSpaceError(
            f"{name} acts in {' or '.join(supports.actions)} spaces, but {refusal}. "
            f"Algorithms that take this space: {', '.join(sorted(able)) or 'none'}."
        )
