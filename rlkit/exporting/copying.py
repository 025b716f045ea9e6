"""A copy of a policy that export may trace and try out without changing the original."""

import copy

import torch
from torch import Tensor, nn

from rlkit.policy import BasePolicy


def frozen_copy(policy: BasePolicy) -> BasePolicy:
    """It has its own modules and weights, on the CPU and in evaluation mode, and shares the rest.

    A deep copy would fail on a lock or an open file that acting never uses.
    """
    twin = copy.copy(policy)
    _copy_parts(twin, {id(policy): twin})
    vars(twin).update(capture=False, requested_device=torch.device("cpu"))
    return twin.eval()


def _copy_parts(module: nn.Module, copies: dict[int, object]) -> None:
    for table in ("_parameters", "_buffers", "_modules"):
        parts = vars(module)[table].items()
        vars(module)[table] = {name: _copied(part, copies) for name, part in parts}


def _copied(part: nn.Module | Tensor | None, copies: dict[int, object]) -> object:
    if (
        part is None
        or isinstance(part, nn.UninitializedParameter | nn.UninitializedBuffer)
        or id(part) in copies
    ):
        return copies.get(id(part), part)
    if isinstance(part, Tensor):
        values = part.detach().to("cpu", copy=True)
        copies[id(part)] = nn.Parameter(values, False) if isinstance(part, nn.Parameter) else values
    elif isinstance(part, torch.jit.ScriptModule):  # which keeps its parts elsewhere
        copies[id(part)] = copy.deepcopy(part).cpu()
    else:
        twin = copies[id(part)] = object.__new__(type(part))
        vars(twin).update(vars(part))
        _copy_parts(twin, copies)
    return copies[id(part)]
