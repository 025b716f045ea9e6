"""What an operation of PyTorch's does to its arguments, as every back end must know."""

from functools import cache

import torch
from torch import Tensor
from torch._ops import OpOverload

from rlkit.capture.trace.operations import Args, Kwargs, tensors_in

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
# Batch normalisation writes to these, though its schemas do not say so.
_STATISTICS = ("running_mean", "running_var")
_METADATA = {"is_same_size", "is_set_to", "_has_same_storage_numel", "_fused_sdp_choice"}


def is_view(func: OpOverload) -> bool:
    """Whether it only looks at memory in another way, in a new tensor or in place."""
    reshapes = torch.Tag.inplace_view in func.tags and not func._opname.startswith("resize")
    return reshapes or func.is_view or func._opname in _UNDECLARED_VIEWS


def is_random(func: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags


@cache
def _written_arguments(func: OpOverload) -> list[tuple[int, str]]:
    return [
        (position, argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if argument.is_write or (argument.name in _STATISTICS and "backward" not in func._opname)
    ]


def changed_tensors(func: OpOverload, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The arguments that an operation may write to."""
    places = _written_arguments(func)
    return tensors_in([args[n] if n < len(args) else kwargs.get(name) for n, name in places])


@cache
def returns_numbers(func: OpOverload) -> bool:
    """Whether an operation hands Python something that it has read from a tensor's values."""
    kinds = [str(result.type) for result in func._schema.returns]
    return any("Tensor" not in kind for kind in kinds) and func._opname not in _METADATA


def shaping_tensors(func: OpOverload, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The arguments whose values decide the shape of an operation's result."""
    name = func._opname
    if name == "index":
        return [index for index in tensors_in(args[1]) if index.dtype in (torch.bool, torch.uint8)]
    if name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return []
    if name == "_pack_padded_sequence":
        return [args[1]]
    varies = torch.Tag.dynamic_output_shape in func.tags
    return tensors_in([*args, *kwargs.values()]) if varies else []
