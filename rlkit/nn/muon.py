"""Muon for the matrices of hidden layers, and AdamW for all other weights."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlkit.nn.optimizer import LEAST_FIRST, AdamW, Group, with_decay

# By `adjust_lr_fn`, the factor on `lr` for a matrix of so many rows and columns.
LR_FACTORS = {
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
}
_HIDDEN_PARTS = ("trunk", "body", "encoder")
_NOT_MAPS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def orthogonalized(matrix: Tensor, steps: int, coefficients: Sequence[float]) -> Tensor:
    """`matrix` with its singular values near 1, by a quintic Newton-Schulz iteration."""
    is_tall, (a, b, c) = matrix.shape[0] > matrix.shape[1], coefficients
    x = matrix.T if is_tall else matrix
    x = x / torch.linalg.vector_norm(x).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x.T if is_tall else x


class Muon(AdamW):
    """The rule of `torch.optim.Muon`, in float32. A convolution is a matrix with a row per filter.

    Output layers, embeddings, biases and gains follow AdamW. By default Muon's step is scaled to
    the size of AdamW's, so that one `lr` suits both.

    Args:
        owner: The policy.
        *names: The dotted paths in it of the modules or parameters to train.
        betas: Of AdamW, as is `eps`. The other options are those of `torch.optim.Muon`.
    """

    _unsaved = ("matrices",)
    matrices: tuple[str, ...]
    """The paths of the weights that Muon takes."""

    def __init__(
        self,
        owner: nn.Module,
        *names: str,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        adjust_lr_fn: str = "match_rms_adamw",
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(owner, *names, betas=betas, eps=eps)
        self.momentum, self.nesterov, self.adjust_lr_fn = momentum, nesterov, adjust_lr_fn
        self.ns_steps, self.ns_coefficients = ns_steps, ns_coefficients

    def refresh(self) -> None:
        super().refresh()
        maps = [path for path, x in self._named_parameters().items() if self._is_map(path, x)]
        last = {self._part_of(path): path for path in maps}.values()
        matrices = tuple(path for path in maps if _is_hidden(path.split("."), path in last))
        if matrices != vars(self).get("matrices"):
            self.matrices = matrices

    def _is_map(self, path: str, weight: Tensor) -> bool:
        """Whether a layer multiplies its input by it. One of a single row or column is a vector."""
        layer, _, name = path.rpartition(".")
        if weight.ndim < 2 or min(len(weight), weight[0].numel()) < 2 or name.endswith("_std"):
            return False
        # A parametrised weight's tensors are under `parametrizations.weight`.
        is_weight = "weight" in name or layer.endswith(".weight")
        return is_weight and not isinstance(self._owner.get_submodule(layer), _NOT_MAPS)

    def _family(self, path: str) -> str | None:
        return path if path in self.matrices else None

    def _usual_decay(self, path: str) -> float | None:
        return 0.1 if path in self.matrices else super()._usual_decay(path)

    def _change(self, group: Group, gradient: Tensor) -> Tensor:
        path, weight = next(iter(group.weights.items()))
        if path not in self.matrices:
            return super()._change(group, gradient)
        mean, momentum = self.first[group.span], self.momentum
        moved = momentum * mean + (1 - momentum) * gradient
        mean.copy_(moved.masked_fill_(moved.abs() < LEAST_FIRST, 0))
        update = momentum * mean + (1 - momentum) * gradient if self.nesterov else mean
        matrix = orthogonalized(update.view(len(weight), -1), self.ns_steps, self.ns_coefficients)
        factor = LR_FACTORS[self.adjust_lr_fn](*matrix.shape)
        return with_decay((group.lr * factor * matrix).reshape(-1), group)


def _is_hidden(steps: list[str], is_last_of_its_part: bool) -> bool:
    """By its path. In a network that rlkit did not lay out, the last layer is the output."""
    if any(step in _HIDDEN_PARTS for step in steps):
        return True
    return not (is_last_of_its_part or any(step.endswith(("head", "output")) for step in steps))
