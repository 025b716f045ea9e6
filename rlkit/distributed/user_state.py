"""What a user's own policies and modules keep beside their weights, such as tables and configs."""

import pickle
from collections.abc import Iterator
from contextlib import suppress

import gymnasium
import numpy as np
import torch
from torch import nn

from rlkit.checkpoint.classes import opted_out
from rlkit.data import Batch, ReplayBuffer
from rlkit.policy import BasePolicy
from rlkit.process.shipping import Packed
from rlkit.seeding import GENERATORS, derive_seed, reseed
from rlkit.utils import RunningMeanStd

PLAIN = (bool, int, float, str, type(None), np.generic, np.ndarray)
"""A policy's attributes of these types go with its hyperparameters, and need no pickle here."""
_GENERATORS = (*GENERATORS, torch.Generator)
# A worker draws its own numbers, and does not learn.
_STAYING = (*_GENERATORS, gymnasium.Space, torch.optim.Optimizer)
_BUILT_IN = {*vars(nn.Module()), "rng", "acting_noise", "learning_noise", "requested_device"}

Pickles = dict[tuple[str, str], Packed[object]]
"""The value of each attribute, by the path of its module and its name."""


def pack(policy: nn.Module) -> Pickles:
    attributes = [each for each in _attributes(policy) if not _is_left_out(*each[1:])]
    if not attributes:
        return {}
    parts = {id(part): number for number, part in enumerate(_parts(policy))}

    def refer(value: object) -> int | None:
        if isinstance(value, torch.optim.Optimizer | ReplayBuffer):
            raise pickle.PicklingError("It is for learning.")
        return parts.get(id(value))

    pickles = {}
    for path, module, name in attributes:
        # Nor has a worker any use for a handle that the learner has opened since, such as a file.
        with suppress(pickle.PicklingError, TypeError):
            pickles[path, name] = Packed(vars(module)[name], refer)
    return pickles


def unpack(pickles: Pickles, previous: Pickles, policy: nn.Module) -> None:
    """Replace what has changed since `previous`. The rest stays, and so do steps that read it."""
    if changed := {key: packed for key, packed in pickles.items() if packed != previous.get(key)}:
        parts, modules = _parts(policy), dict(policy.named_modules())
        for (path, name), packed in changed.items():
            vars(modules[path])[name] = packed.open(parts)


def seed_generators(policy: nn.Module, prefix: str, seed: int, fragment: int) -> None:
    """Copies of the user's own generators would draw the same numbers in every worker."""
    for path, module, name in _attributes(policy, prefix):
        if isinstance(generator := vars(module)[name], _GENERATORS):
            reseed(generator, derive_seed(seed, "own generator", path, name, fragment))


def is_custom_module(module: nn.Module) -> bool:
    """Whether it may hold more than rlkit knows of. Another library's module may, too."""
    return _package(module) not in ("rlkit", "torch")


def _attributes(policy: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, str]]:
    for path, module in policy.named_modules(prefix=prefix):
        if is_custom_module(module):
            skipped = _BUILT_IN | opted_out(type(module))
            yield from ((path, module, name) for name in vars(module) if name not in skipped)


def _is_left_out(module: nn.Module, name: str) -> bool:
    value = vars(module)[name]
    if _package(value) == "rlkit":
        return not isinstance(value, Batch | RunningMeanStd)
    is_hyperparameter_like = isinstance(module, BasePolicy) and isinstance(value, PLAIN)
    return is_hyperparameter_like or isinstance(value, _STAYING)


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _parts(policy: nn.Module) -> list[object]:
    """What both sides have in the same order, so that references to it stay references."""
    return [*policy.modules(), *policy.parameters(), *policy.buffers()]
