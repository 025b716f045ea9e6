"""What a user's own policies and modules keep beside their weights, such as tables and configs."""

import io
import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
import torch
from torch import nn

from rlkit.checkpoint.classes import opted_out
from rlkit.data import Batch, ReplayBuffer
from rlkit.multiagent import MultiAgentPolicy
from rlkit.policy import BasePolicy
from rlkit.seeding import GENERATORS, derive_seed, reseed
from rlkit.utils import RunningMeanStd

PLAIN = (bool, int, float, str, type(None), np.generic, np.ndarray)
"""A policy's attributes of these types go with its hyperparameters, and need no pickle here."""
_GENERATORS = (*GENERATORS, torch.Generator)
# A worker draws its own numbers, and does not learn.
_STAYING = (*_GENERATORS, gymnasium.Space, torch.optim.Optimizer)
_BUILT_IN = frozenset((*vars(nn.Module()), "rng", "acting_noise", "learning_noise"))

Pickles = dict[tuple[str, str], bytes]
"""The value of each attribute, by the path of its module and its name."""


def pack(policy: nn.Module) -> Pickles:
    attributes = [each for each in _attributes(policy) if not _is_left_out(*each[1:])]
    if not attributes:
        return {}
    parts = {id(part): number for number, part in enumerate(_parts(policy))}

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            if isinstance(obj, torch.optim.Optimizer | ReplayBuffer):
                raise pickle.PicklingError("It is for learning.")
            return parts.get(id(obj))

    pickles = {}
    for path, module, name in attributes:
        # Nor has a worker any use for a handle that the learner has opened since, such as a file.
        with suppress(pickle.PicklingError, TypeError):
            Packer(memory := io.BytesIO()).dump(vars(module)[name])
            pickles[path, name] = memory.getvalue()
    return pickles


def unpack(pickles: Pickles, previous: Pickles, policy: nn.Module) -> None:
    """Replace what has changed since `previous`. The rest stays, and so do steps that read it."""
    changed = {key: data for key, data in pickles.items() if data != previous.get(key)}
    if not changed:
        return
    parts, modules = _parts(policy), dict(policy.named_modules())

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, number: Any) -> Any:
            return parts[number]

    for (path, name), data in changed.items():
        vars(modules[path])[name] = Unpacker(io.BytesIO(data)).load()


def seed_generators(policy: nn.Module, seed: int, fragment: int) -> None:
    """Copies of the user's own generators would draw the same numbers in every worker."""
    for path, module, name in _attributes(policy):
        if isinstance(generator := vars(module)[name], _GENERATORS):
            reseed(generator, derive_seed(seed, "own generator", path, name, fragment))


def _attributes(policy: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    for path, module in policy.named_modules():
        if _package(module) not in ("rlkit", "torch") and not isinstance(module, MultiAgentPolicy):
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


def _parts(policy: nn.Module) -> list[Any]:
    """What both sides have in the same order, so that references to it stay references."""
    return [*policy.modules(), *policy.parameters(), *policy.buffers()]
