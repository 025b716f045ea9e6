"""What a memory must do, how one is run over sequences, and the LSTM and GRU."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from rlkit.capture.settings import in_mode
from rlkit.checks import check_count

PROTOCOL = (
    "A memory has a whole number `state_size`, and `forward(x, state)` takes one step: from "
    "[rows, features] and [rows, state_size] to the pair (output, next state). Each row is an env "
    "of its own, whose state is zeros at an episode's start."
)
_TRIED_ROWS = 3


class Memory(Protocol):
    """What `memory=` takes besides a name: a `torch.nn.Module` with these two members.

    It keeps nothing between calls. rlkit carries the state, stores it, makes it zeros at an
    episode's start, and runs the module over sequences.
    """

    state_size: int
    """The number of floats in one env's state."""

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step of each row.

        Args:
            x: The step's features, `[rows, features]`.
            state: `[rows, state_size]`, from the step before.

        Returns:
            The output, `[rows, any size]`, and the next state.
        """
        ...


def checked_size(memory: nn.Module, in_features: int) -> int:
    """The size of a memory's output, once a few steps have shown that it follows `Memory`."""
    try:
        size = check_count("state_size", getattr(memory, "state_size", None))
        with torch.no_grad(), in_mode(memory, False):
            return _try_steps(memory, in_features, size)
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise ValueError(
            f"The memory {type(memory).__name__} cannot be used on {in_features} features: "
            f"{str(error).rstrip('.')}. {PROTOCOL}"
        ) from error


def _try_steps(memory: nn.Module, in_features: int, size: int) -> int:
    def step(x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        given = x.clone(), state.clone()
        result = memory(*given)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (is_pair and all(isinstance(part, Tensor) for part in result)):
            raise TypeError("it does not return a pair of tensors")
        output, after = result
        if output.ndim != 2 or len(output) != len(x) or after.shape != state.shape:
            raise ValueError(
                f"for a state of {list(state.shape)} it returns an output of "
                f"{list(output.shape)} and a state of {list(after.shape)}"
            )
        if not all(part.dtype == torch.float32 and part.isfinite().all() for part in result):
            raise ValueError("it returns numbers that are not finite float32")
        if not (given[0].equal(x) and given[1].equal(state)):
            raise ValueError("it changes its arguments in place")
        return output.clone(), after.clone()

    def agree(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
        return all(a.allclose(b, 1e-3, 1e-4) for a, b in zip(first, second, strict=True))

    noise = torch.Generator().manual_seed(0)
    state = torch.zeros(_TRIED_ROWS, size)
    for x in torch.randn(3, _TRIED_ROWS, in_features, generator=noise):
        output, after = result = step(x, state)
        if not agree(result, step(x, state)):
            raise ValueError("the same call gives another result, so it keeps state of its own")
        if not agree((output[-1:], after[-1:]), step(x[-1:], state[-1:])):
            raise ValueError("one row's result depends on the other rows")
        state = after
    return output.shape[1]


def unroll(
    step: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    x: Tensor,
    first: Tensor,
    stored: Tensor,
    restart: Tensor,
) -> tuple[Tensor, Tensor]:
    """The outputs and the states after each step, for rows `[time * sequence, feature]`.

    `first` is the state before the first step. Where `restart[time, sequence]` is true, the
    row's `stored` state takes the place of the running one.
    """
    state, results = first, []
    rows = (each.unflatten(0, restart.shape).unbind() for each in (x, stored))
    for features, fresh, restarts in zip(*rows, restart.unbind(), strict=True):
        output, state = step(features, torch.where(restarts[:, None], fresh, state))
        results.append((output, state))
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs), torch.cat(states)


class Recurrent(nn.Module):
    """An LSTM or GRU as a `Memory`. Its state is the output, then an LSTM's cell."""

    _stored_as = "Memory"

    def __init__(self, kind: str, in_features: int, size: int) -> None:
        super().__init__()
        self.is_lstm, self.size = kind == "lstm", size
        self.state_size = 2 * size if self.is_lstm else size
        gates = 4 if self.is_lstm else 3
        self.input = nn.Linear(in_features, gates * size)
        self.recurrent = nn.Linear(size, gates * size, bias=not self.is_lstm)
        with torch.no_grad():
            for block in self.recurrent.weight.chunk(gates):
                nn.init.orthogonal_(block)
            # The second gate keeps the old state. Starting it open lets early inputs persist.
            self.input.bias.zero_()[size : 2 * size] = 1

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        parts = self._cell(self.input(x), state.split(self.size, dim=1))
        return parts[0], torch.cat(parts, dim=1)

    def unroll(
        self, x: Tensor, first: Tensor, stored: Tensor, restart: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As the function `unroll`, but with one product for the inputs of all steps."""
        state, history = first.split(self.size, dim=1), []
        for step, gates in enumerate(self.input(x).unflatten(0, restart.shape).unbind()):
            fresh = stored.unflatten(0, restart.shape)[step].split(self.size, dim=1)
            pairs = zip(fresh, state, strict=True)
            state = self._cell(gates, [torch.where(restart[step, :, None], *p) for p in pairs])
            history.append(state)
        parts = [torch.cat(part) for part in zip(*history, strict=True)]
        return parts[0], torch.cat(parts, dim=1)

    def _cell(self, gates: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        return self._lstm(gates, *state) if self.is_lstm else self._gru(gates, *state)

    def _lstm(self, gates: Tensor, output: Tensor, cell: Tensor) -> list[Tensor]:
        write, keep, new, show = (gates + self.recurrent(output)).chunk(4, dim=1)
        cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
        return [show.sigmoid() * cell.tanh(), cell]

    def _gru(self, gates: Tensor, output: Tensor) -> list[Tensor]:
        reset, keep, new = gates.chunk(3, dim=1)
        old_reset, old_keep, old_new = self.recurrent(output).chunk(3, dim=1)
        candidate = (new + (reset + old_reset).sigmoid() * old_new).tanh()
        return [candidate + (keep + old_keep).sigmoid() * (output - candidate)]
