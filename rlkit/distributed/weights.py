"""What goes out to workers: a copy of the policy once, and then its changing state."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.nn import Adam, Target
from rlkit.policy import BasePolicy

_PLAIN = (bool, int, float, str, type(None), np.generic)
_OWN = ("seed", "capture")


class Weights(NamedTuple):
    tensors: np.ndarray
    """The bytes of the parameters and buffers, end to end, normaliser statistics among them."""
    attributes: list[dict[str, Any]]
    """Of each policy in the tree: hyperparameters, counters, and other numbers and arrays."""
    training: bool


def policies_in(policy: nn.Module) -> list[BasePolicy]:
    """The policy itself, and any members."""
    return [module for module in policy.modules() if isinstance(module, BasePolicy)]


def normalizers_in(policy: nn.Module) -> list[Any]:
    """Each observation normaliser once, even if members share it."""
    found = (normalizer for each in policies_in(policy) for _, normalizer in each.normalizers)
    return list({id(normalizer): normalizer for normalizer in found}.values())


def on_cpu(policy: BasePolicy) -> BasePolicy:
    if policy.device.type == "cpu":
        return policy
    policy = copy.deepcopy(policy)
    policy.device = "cpu"  # type: ignore[misc]
    return policy


def pack(policy: BasePolicy, with_targets: bool) -> Weights:
    flat = [_bytes_of(tensor) for tensor in _tensors(policy, with_targets)]
    attributes = [
        {
            name: value.copy() if isinstance(value, np.ndarray) else value
            for name, value in vars(each).items()
            if isinstance(value, (*_PLAIN, np.ndarray)) and name not in (*_OWN, *each._unsaved)
        }
        for each in policies_in(policy)
    ]
    tensors = np.concatenate(flat) if flat else np.zeros(0, np.uint8)
    return Weights(tensors, attributes, policy.training)


def unpack(weights: Weights, policy: BasePolicy, with_targets: bool) -> None:
    """Write in place, so that captured steps stay valid."""
    start = 0
    for tensor in _tensors(policy, with_targets):
        part = weights.tensors[start : start + tensor.nbytes]
        if tensor.is_contiguous():
            _bytes_of(tensor)[:] = part
        else:
            tensor.data.copy_(torch.from_numpy(part.copy()).view(tensor.dtype).view(tensor.shape))
        start += len(part)
    if policy.training != weights.training:
        policy.train(weights.training)
    for each, attributes in zip(policies_in(policy), weights.attributes, strict=True):
        vars(each).update(attributes)


def layout(policy: BasePolicy) -> list[Any]:
    """Differs when a part has been replaced, so that workers need a new copy of the policy."""
    return [*policy.modules(), *(tensor.shape for tensor in _tensors(policy, True))]


def _tensors(module: nn.Module, with_targets: bool) -> Iterator[Tensor]:
    if isinstance(module, Adam) or (isinstance(module, Target) and not with_targets):
        return
    for table in (module._parameters, module._buffers):
        yield from (tensor for tensor in table.values() if tensor is not None)
    for child in module._modules.values():
        if child is not None:
            yield from _tensors(child, with_targets)


def _bytes_of(tensor: Tensor) -> np.ndarray:
    try:
        return tensor.numpy(force=True).reshape(-1).view(np.uint8)
    except TypeError:  # a type that NumPy lacks, such as bfloat16
        return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy()
