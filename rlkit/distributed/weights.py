"""A policy's changing state, as it goes out to the workers before each fragment.

It is only what acting needs, in one flat array, since it is sent far more often than a checkpoint.
"""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.distributed import user_state
from rlkit.nn import Target
from rlkit.nn.normalizer import Normalizer
from rlkit.policy import BasePolicy
from rlkit.utils import RunningMeanStd

_OWN = ("seed", "capture")

Kinds = tuple[type, ...]
"""Classes of modules, such as optimisers, whose tensors a worker has no use for."""


class Weights(NamedTuple):
    tensors: np.ndarray
    """The bytes of the parameters and buffers, end to end, normaliser statistics among them."""
    attributes: list[dict[str, object]]
    """Of each policy in the tree: hyperparameters, counters, and other numbers and arrays."""
    objects: user_state.Pickles
    """All else that the user's own policies and modules hold."""
    training: bool
    digest: bytes | None = None
    """In place of the tensors, for a worker that should have them already."""


SetWeights = tuple[bool, dict[str, Weights]]
"""Whether a set is in training mode, and the weights of its members that are in memory."""


def named_policies(policy: nn.Module, prefix: str = "") -> dict[str, BasePolicy]:
    """The policy itself, and any within it, by their paths."""
    modules = policy.named_modules(prefix=prefix)
    return {name: each for name, each in modules if isinstance(each, BasePolicy)}


def normalizers_in(policy: nn.Module) -> list[Normalizer]:
    """Each observation normaliser once, even if policies share it."""
    found = (one for each in named_policies(policy).values() for _, one in each.normalizers)
    return list({id(normalizer): normalizer for normalizer in found}.values())


def add_pending(policy: nn.Module, statistics: list[RunningMeanStd]) -> None:
    """Count another's observations, from the policy's next merge on."""
    if statistics:
        for normalizer, each in zip(normalizers_in(policy), statistics, strict=True):
            normalizer.pending.merge(each)


def pack(policy: nn.Module, unneeded: Kinds) -> Weights:
    flat = np.concatenate([np.zeros(0, np.uint8), *map(_bytes_of, _tensors(policy, unneeded))])
    attributes: list[dict[str, object]] = [
        {
            name: value.copy() if isinstance(value, np.ndarray) else value
            for name, value in vars(each).items()
            if isinstance(value, user_state.PLAIN) and name not in (*_OWN, *each._unsaved)
        }
        for each in named_policies(policy).values()
    ]
    return Weights(flat, attributes, user_state.pack(policy), policy.training)


def without_tensors(weights: Weights) -> Weights:
    digest = hashlib.sha256(weights.tensors.data).digest()
    return weights._replace(tensors=weights.tensors[:0], digest=digest)


def unpack(weights: Weights, policy: nn.Module, unneeded: Kinds) -> bool:
    """Write in place, so that captured steps stay valid. False if the digest does not match."""
    has_tensors, rest = weights.digest is None, weights.tensors
    if not has_tensors and without_tensors(pack(policy, unneeded)).digest != weights.digest:
        return False
    tensors = list(_tensors(policy, unneeded)) if has_tensors else []
    if sum(tensor.nbytes for tensor in tensors) != len(weights.tensors):
        raise RuntimeError(
            "A worker's copy of the policy no longer has the shape of the learner's. Add and "
            "replace networks and members in the learner only, such as in on_result."
        )
    for tensor in tensors:
        part, rest = rest[: tensor.nbytes], rest[tensor.nbytes :]
        if tensor.is_cpu and tensor.is_contiguous():  # or else its bytes would be a copy
            _bytes_of(tensor)[:] = part
        else:
            tensor.data.copy_(torch.from_numpy(part.copy()).view(tensor.dtype).view(tensor.shape))
    if policy.training != weights.training:
        policy.train(weights.training)
    for each, attributes in zip(named_policies(policy).values(), weights.attributes, strict=True):
        vars(each).update(attributes)
    return True


def layout(policy: nn.Module) -> list[object]:
    """Differs when a part has been replaced or frozen, so that workers need a new copy."""
    return [*policy.modules(), *((each.shape, each.requires_grad) for each in _tensors(policy, ()))]


def _tensors(module: nn.Module, unneeded: Kinds) -> Iterator[Tensor]:
    if isinstance(module, unneeded):
        return
    if user_state.is_custom_module(module):  # it may act with a target, as no built-in one does
        unneeded = tuple(kind for kind in unneeded if kind is not Target)
    own = *module._parameters.values(), *module._buffers.values()
    yield from (tensor for tensor in own if tensor is not None)
    for child in module._modules.values():
        if child is not None:
            yield from _tensors(child, unneeded)


def _bytes_of(tensor: Tensor) -> np.ndarray:
    try:
        return tensor.numpy(force=True).reshape(-1).view(np.uint8)
    except TypeError:  # a type that NumPy lacks, such as bfloat16
        return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy()
