"""A copy of a policy that export may trace and try out without changing the original."""

import copy
from collections import OrderedDict, defaultdict, deque
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.policy import BasePolicy


def frozen_copy(policy: BasePolicy) -> BasePolicy:
    """It has its own modules, tensors and containers, on the CPU and in evaluation mode.

    It shares the rest: a deep copy would fail on a lock or an open file that acting never uses.
    """
    twin = copy.copy(policy)
    vars(twin).update(_copied(vars(twin), {id(policy): twin}))
    vars(twin).update(capture=False, requested_device=torch.device("cpu"))
    return twin.eval()


def _copied(part: Any, copies: dict[int, Any]) -> Any:
    """`copies` holds those made so far, by the id of their originals."""
    if id(part) in copies:
        return copies[id(part)]
    if isinstance(part, Tensor) and not nn.parameter.is_lazy(part):
        values = part.detach().to("cpu", copy=True)
        copies[id(part)] = nn.Parameter(values, False) if isinstance(part, nn.Parameter) else values
    elif isinstance(part, torch.jit.ScriptModule):  # which keeps its parts elsewhere
        copies[id(part)] = copy.deepcopy(part).cpu()
    elif isinstance(part, nn.Module):
        twin = copies[id(part)] = object.__new__(type(part))
        vars(twin).update(_copied(vars(part), copies))
    elif type(part) in (dict, OrderedDict, defaultdict, list, deque):
        twin = copies[id(part)] = copy.copy(part)
        for key, item in part.items() if isinstance(part, dict) else enumerate(part):
            twin[key] = _copied(item, copies)
    elif type(part) is tuple:
        return tuple(_copied(item, copies) for item in part)
    elif type(part) is MethodType:
        return MethodType(part.__func__, _copied(part.__self__, copies))
    return copies.get(id(part), part)
