"""Recurrent layers that can restart from a stored state at any step of a sequence."""

import torch
from torch import Tensor, nn


class Memory(nn.Module):
    """An LSTM or GRU. Its state is one vector: the output, then an LSTM's cell."""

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

    def forward(
        self, x: Tensor, first: Tensor, stored: Tensor | None = None, restart: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs and the states after each step, for rows `[time * sequence, feature]`.

        `first` is the state before the first step. Where `restart[time, sequence]` is true, the
        row's `stored` state takes the place of the running one.
        """
        steps = 1 if restart is None else len(restart)
        state = first.split(self.size, dim=1)
        history = []
        for step, gates in enumerate(self.input(x).unflatten(0, (steps, -1)).unbind()):
            if restart is not None and stored is not None:
                fresh = stored.unflatten(0, (steps, -1))[step].split(self.size, dim=1)
                pairs = zip(fresh, state, strict=True)
                state = [torch.where(restart[step, :, None], new, old) for new, old in pairs]
            state = self._lstm(gates, *state) if self.is_lstm else self._gru(gates, *state)
            history.append(state)
        parts = [torch.cat(part) for part in zip(*history, strict=True)]
        return parts[0], torch.cat(parts, dim=1)

    def _lstm(self, gates: Tensor, output: Tensor, cell: Tensor) -> list[Tensor]:
        write, keep, new, show = (gates + self.recurrent(output)).chunk(4, dim=1)
        cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
        return [show.sigmoid() * cell.tanh(), cell]

    def _gru(self, gates: Tensor, output: Tensor) -> list[Tensor]:
        reset, keep, new = gates.chunk(3, dim=1)
        old_reset, old_keep, old_new = self.recurrent(output).chunk(3, dim=1)
        candidate = (new + (reset + old_reset).sigmoid() * old_new).tanh()
        return [candidate + (keep + old_keep).sigmoid() * (output - candidate)]
