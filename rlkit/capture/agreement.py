"""Whether a native run of a step and an eager one differ by more than rounding can explain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from rlkit.capture.arrays import Arrays
from rlkit.capture.trace.operations import Args, Kwargs, tensors_in
from rlkit.capture.trace.schemas import is_view
from rlkit.spaces import leaves

# How many times further from eager PyTorch than a run with other rounding a native run may be.
_MARGIN = 4


class Memory(NamedTuple):
    """What a step may write to, in groups whose changes are of different sizes."""

    weights: list[Tensor]
    """The tensors whose `grad` it uses."""
    gradients: list[Tensor]
    other: list[Tensor]


class Outcome(NamedTuple):
    """What a run has returned, and copies of the memory that it may have written to."""

    outputs: Arrays
    memory: Memory
    random_state: Tensor


class OtherRounding(TorchDispatchMode):
    """Within it, each new float is off by a few units in its last place, unless it is whole.

    That shows which results are mere rounding noise. Adam, for one, turns the noise of a gradient
    that is truly zero into a full step.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_new = not (is_view(func) or func._schema.is_mutable)
        for tensor in tensors_in(result) if is_new else ():
            if tensor.is_floating_point() and torch._debug_has_internal_overlap(tensor) != 1:
                size = torch.finfo(tensor.dtype).eps * (4 if tensor.element_size() > 2 else 0.5)
                noise = torch.randn(tensor.shape, generator=self._generator).to(tensor.device)
                is_rounded = tensor != tensor.round()
                tensor.copy_(torch.where(is_rounded, tensor + tensor * (noise * size), tensor))
        return result


def nearby(arrays: Sequence[np.ndarray], seed: int) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [a * rng.uniform(0.99, 1.01, a.shape) if a.dtype.kind == "f" else a for a in arrays]


def agree(before: Outcome, native: Outcome, eager: Outcome, others: Sequence[Outcome] = ()) -> bool:
    """`others` are eager runs with `OtherRounding`. All runs started from `before`."""
    if native.outputs.keys() != eager.outputs.keys():
        return False
    runs = [native, eager, *(run for run in others if run.outputs.keys() == eager.outputs.keys())]
    start = before.memory._replace(gradients=list(map(torch.zeros_like, eager.memory.gradients)))
    return (
        torch.equal(native.random_state, eager.random_state)
        and all(map(_outputs_agree, *(leaves(run.outputs) for run in runs)))
        and all(map(_changes_agree, start, *(run.memory for run in runs)))
    )


def _outputs_agree(got: np.ndarray, want: np.ndarray, *others: np.ndarray) -> bool:
    def finite(array: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.asarray(array, float), posinf=0, neginf=0)

    if np.array_equal(got, want):
        return True
    if np.shape(got) != np.shape(want):
        return False
    noises = (np.abs(finite(x) - finite(want)).max() for x in others if want.dtype.kind == "f")
    slack = 1e-4 * (1 + np.median(np.abs(finite(want)))) + _MARGIN * max(noises, default=0)
    return np.allclose(got, want, 1e-3, slack, equal_nan=True)


def _changes_agree(*states: list[Tensor]) -> bool:
    """A group is compared as a whole, against the size of the update."""
    error = update = size = 0.0
    for tensors in zip(*states, strict=True):
        if not tensors[0].is_floating_point():
            if not torch.equal(tensors[1], tensors[2]):
                return False
            continue
        old, got, want, *others = (t.cpu().double().nan_to_num(0, 1e30, -1e30) for t in tensors)
        noise = max((float((other - want).norm()) for other in others), default=0)
        error += max(float((got - want).norm()) - _MARGIN * noise, 0) ** 2
        # A count of steps, which `torch.optim` keeps as a float, would dwarf the update.
        if want.numel() > 1 or not torch.equal(want, want.round()):
            update += float((want - old).norm()) ** 2
            size += float(want.norm()) ** 2
    return error**0.5 <= 0.02 * update**0.5 + 1e-6 * size**0.5
