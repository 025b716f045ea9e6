"""What must be the same in every learner: named, compared by digests, and copied."""

import math
import sys
import zlib
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.checkpoint.classes import opted_out
from rlkit.data import ReplayBuffer
from rlkit.distributed.weights import normalizers_in
from rlkit.env.state import fingerprint, is_plain
from rlkit.policy import BasePolicy
from rlkit.process.shipping import Packed

Name = tuple[str, str]
"""The dotted path of an object in the policy, or what stands for another object; an attribute."""

_TABLES = ("_modules", "_parameters", "_buffers")
_OF_TORCH = frozenset(vars(nn.Module())) - {"training"}
_LIBRARIES = {"torch", "numpy", "gymnasium", *sys.stdlib_module_names} - {"types", "argparse"}
_SCALARS = (bool, int, float, str, type(None))
_MOST_NESTING = 3
_ROUNDING = 1e-4
"""Relative. Learners on different kinds of processor may round differently."""


class SharedState:
    """A policy's tensors and plain attributes, but for those named `per_learner`; and `counters`.

    Args:
        counters: By a name for it, an object and those of its attributes that are shared.
    """

    def __init__(
        self, policy: BasePolicy, counters: Mapping[str, tuple[object, tuple[str, ...]]]
    ) -> None:
        self._policy, self._counters = policy, counters

    def read(self) -> dict[Name, object]:
        values = {
            (path, name): value
            for path, holder in self._holders().items()
            for name, value in _shared_in(holder)
            if type(value) in _SCALARS or isinstance(value, Tensor) or is_plain(value)
        }
        for path, (holder, names) in self._counters.items():
            values |= {(path, n): getattr(holder, n) for n in names if hasattr(holder, n)}
        return values | self.read_settings()

    def read_settings(self) -> dict[Name, object]:
        """Only the hyperparameters that may change."""
        policy = self._policy
        names = [name for name, each in policy.hyperparameters.items() if not each.fixed]
        values = {("", name): vars(policy).get(name) for name in (*names, "capture")}
        return {name: value for name, value in values.items() if is_plain(value)}

    @torch.no_grad()
    def write(self, values: Mapping[Name, Any]) -> None:
        """In place, so that captured steps stay valid."""
        holders = self._holders() | {path: each[0] for path, each in self._counters.items()}
        for (path, name), value in values.items():
            if (holder := holders.get(path)) is None:
                continue
            old = getattr(holder, name, None)
            if isinstance(old, Tensor) and isinstance(value, Tensor) and old.shape == value.shape:
                old.copy_(value)
            else:
                vars(holder)[name] = value

    def layout(self) -> str:
        """Differs when a part has been replaced or frozen."""
        policy = self._policy
        modules = [(path, type(module).__qualname__) for path, module in policy.named_modules()]
        tensors = [(x.shape, x.requires_grad) for x in (*policy.parameters(), *policy.buffers())]
        return repr((modules, tensors))

    def pack_networks(self) -> Packed[list[object]]:
        policy = self._policy
        return Packed(
            [vars(policy)[name] for name in _TABLES], lambda x: 0 if x is policy else None
        )

    def replace_networks(self, packed: Packed[list[object]]) -> None:
        policy, device = self._policy, self._policy.device
        vars(policy).update(zip(_TABLES, packed.open([policy]), strict=True))
        policy.to(device)._after_load()
        for normalizer in normalizers_in(policy):
            normalizer.take_pending()  # those are the first learner's to count

    def extra_states(self) -> dict[str, object]:
        """What modules keep apart from their tensors, such as the state of `torch.optim`."""
        return {
            path: module.get_extra_state()
            for path, module in self._policy.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

    def write_extra_states(self, states: Mapping[str, object]) -> None:
        for path, state in states.items():
            self._policy.get_submodule(path).set_extra_state(state)

    def _holders(self) -> dict[str, object]:
        """Each module, and each object that one keeps."""
        holders: dict[str, object] = {}
        pending: list[tuple[str, object, int]] = [("", self._policy, 0)]
        seen = {id(self._policy)}
        for path, holder, depth in pending:  # It grows meanwhile.
            holders[path] = holder
            for name, value in _shared_in(holder):
                kind: type = type(value)
                is_module = issubclass(kind, nn.Module)
                counts = is_module or (depth < _MOST_NESTING and _may_hold_state(kind))
                if counts and id(value) not in seen and hasattr(value, "__dict__"):
                    seen.add(id(value))
                    pending.append((dotted((path, name)), value, depth + (not is_module)))
        return holders


def dotted(name: Name) -> str:
    return ".".join(filter(None, name))


def digests(values: Mapping[Name, object]) -> dict[Name, object]:
    return {name: _digest(value) for name, value in values.items()}


def is_near(first: Any, second: Any) -> bool:
    """Whether rounding can explain their difference."""
    if not all(isinstance(x, Tensor | np.ndarray | float) for x in (first, second)):
        return _digest(first) == _digest(second)
    a, b = (torch.as_tensor(x).detach().cpu() for x in (first, second))
    if a.shape != b.shape or not a.is_floating_point():
        return torch.equal(a, b)
    a, b = (x.double().nan_to_num(0, 0, 0) for x in (a, b))
    return math.isclose((a - b).norm(), 0, abs_tol=_ROUNDING * float(a.norm()))


def _digest(value: object) -> object:
    if not isinstance(value, Tensor):
        return repr(value) if type(value) in _SCALARS else fingerprint(value)
    return zlib.crc32(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def _shared_in(holder: object) -> Iterator[tuple[str, object]]:
    kind: type = type(holder)
    skipped, attributes = _skipped(kind), vars(holder)
    tables = [attributes[name] for name in _TABLES] if isinstance(holder, nn.Module) else []
    for table in (attributes, *tables):
        yield from ((name, value) for name, value in table.items() if name not in skipped)


@cache
def _skipped(cls: type) -> frozenset[str]:
    own = (name for base in cls.__mro__ for name in vars(base).get("per_learner", ()))
    return _OF_TORCH.union(own, opted_out(cls))


@cache
def _may_hold_state(cls: type) -> bool:
    is_libraries = cls.__module__.partition(".")[0] in _LIBRARIES
    return not (is_libraries or issubclass(cls, ReplayBuffer | type))
