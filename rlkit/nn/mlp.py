"""Fully connected networks, ours or the user's."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rlkit.capture.settings import in_mode
from rlkit.nn.settings import KeepsSettings
from rlkit.nn.sphere import Sphere

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU, "gelu": nn.GELU}

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def orthogonal(layer: Layer, gain: float | None) -> Layer:
    """Initialise a linear or convolutional layer. A gain of None keeps PyTorch's own scheme."""
    if gain is not None:
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.get_parameter("bias"))
    return layer


class MLP(KeepsSettings, nn.Sequential):
    """Hidden layers, each with its activation. It has no output layer; heads add their own.

    Any dropout, and then any layer normalisation, come before each activation.
    """

    def __init__(
        self,
        in_features: int,
        hidden: Sequence[int],
        activation: str = "relu",
        gain: float | None = None,
        dropout: float = 0.0,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        for before, after in zip((in_features, *hidden), hidden, strict=False):
            self.append(orthogonal(nn.Linear(before, after), gain))
            self.extend(nn.Sequential(*_after_linear(after, activation, dropout, layer_norm)))


def _after_linear(width: int, activation: str, dropout: float, layer_norm: bool) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Dropout(dropout)] if dropout else []
    return [*layers, *([nn.LayerNorm(width)] if layer_norm else []), ACTIVATIONS[activation]()]


def _block_width(hidden: Sequence[int]) -> int:
    if len(set(hidden)) != 1:
        raise ValueError(
            "SimBa has one residual block for each hidden size, so they must all be equal, as "
            f"in (128, 128), and not {tuple(hidden)}."
        )
    return hidden[0]


class Residual(nn.Sequential):
    """Adds its layers' output to their input."""

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class Simba(nn.Sequential):
    """SimBa (Lee et al. 2025, arXiv:2410.09754): a linear layer, residual blocks, a layer norm.

    There is one block for each entry of `hidden`. It normalises, widens fourfold and narrows again.
    `wide` are further keywords of `MLP`, for the wide layer.
    """

    def __init__(
        self, in_features: int, hidden: Sequence[int], gain: float | None = None, **wide: Any
    ) -> None:
        super().__init__()
        width = _block_width(hidden)
        self.append(orthogonal(nn.Linear(in_features, width), 1.0))
        for _ in hidden:
            widen = MLP(width, (4 * width,), gain=gain, **wide)
            narrow = orthogonal(nn.Linear(4 * width, width), gain)
            self.append(Residual(nn.LayerNorm(width), widen, narrow))
        self.append(nn.LayerNorm(width))


def _sphere(in_features: int, hidden: Sequence[int], gain: float | None, **wide: Any) -> Sphere:
    """Its weights are always orthogonal and of length 1, so it has no use for a gain."""
    return Sphere(in_features, _block_width(hidden), len(hidden), partial(_after_linear, **wide))


ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {"mlp": MLP, "simba": Simba, "sphere": _sphere}


def output_size(module: nn.Module, example: Tensor | dict[str, Any], what: str, advice: str) -> int:
    """How many features `module` gives for each row of `example`, which has two rows."""
    try:
        with torch.no_grad(), in_mode(module, False):
            output = module(example)
    except (RuntimeError, TypeError, KeyError, ValueError) as error:
        shape = tuple(example.shape[1:]) if isinstance(example, torch.Tensor) else list(example)
        raise ValueError(f"{what} failed on rows of {shape}: {error}. {advice}") from error
    if not isinstance(output, torch.Tensor) or output.ndim < 2 or len(output) != 2:
        found = tuple(output.shape) if isinstance(output, torch.Tensor) else type(output).__name__
        raise ValueError(f"{what} must return one tensor [rows, features]; 2 rows gave {found}.")
    return math.prod(output.shape[1:])


class Bodies:
    """Makes hidden layers as a policy's hyperparameters ask. `make_actor` returns one."""

    features_have_tail = False
    """Whether the trunk's features go on past its `size`; see `rlkit.nn.picking`."""

    def __init__(
        self,
        hidden: Sequence[int],
        activation: str,
        network: nn.Module | Callable[[int], nn.Module] | None = None,
        gain: float | None = None,
        architecture: str = "mlp",
    ) -> None:
        self.architecture, self.dropout, self.layer_norm = architecture, 0.0, False
        self.hidden, self.activation, self.network, self.gain = hidden, activation, network, gain
        self._template = copy.deepcopy(network) if isinstance(network, nn.Module) else None
        self._made = 0

    def varied(self, hidden: Sequence[int] | None, dropout: float, layer_norm: bool) -> "Bodies":
        """A maker of other layers of the same architecture. None keeps the sizes."""
        other = copy.copy(self)
        other.hidden = self.hidden if hidden is None else hidden
        other.dropout, other.layer_norm = dropout, layer_norm
        return other

    def make(self, in_features: int) -> tuple[nn.Module, int]:
        """A new body, and the number of features that it gives."""
        self._made += 1
        if self.network is None:
            options = {n: getattr(self, n) for n in ("activation", "gain", "dropout", "layer_norm")}
            body = ARCHITECTURES[self.architecture](in_features, self.hidden, **options)
            return body, (in_features, *self.hidden)[-1]
        module: Any = self.network
        if self._template is None:
            module = self.network(in_features)
        elif self._made > 1:
            module = copy.deepcopy(self._template)
            for part in module.modules():
                # What is frozen could never learn again, so it keeps the user's values.
                if any(weight.requires_grad for weight in part.parameters()):
                    getattr(part, "reset_parameters", lambda: None)()
        if not isinstance(module, nn.Module):
            raise TypeError(f"`network` must give a torch.nn.Module, not {type(module).__name__}.")
        advice = "Actor and critics may differ in input size: pass network=lambda in_features: ..."
        return module, output_size(module, torch.zeros(2, in_features), "`network`", advice)
