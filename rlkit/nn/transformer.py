"""A causal transformer over the latest steps of an episode, as a memory.

As in Transformer-XL (Dai et al. 2019, arXiv:1901.02860), the state holds each layer's inputs at the
earlier steps, and gradients stop there. Those of the first layer are kept from before their
embedding, which thus learns from the whole window. Positions enter as a learnt bias for each head
and distance, and as the number of steps in the window, so an entry never changes as it ages.

Beyond the paper, a head may also score a step by how unlike the window's mean it is. Without that,
a cue among fifty idle steps starts with a fiftieth of the attention, and a policy gradient often
stops exploring before it has found the cue.
"""

import math

import torch
from torch import Tensor, nn

_HEADS = 4
# At first two heads prefer recent steps, and two prefer unusual ones.
_SLOPES, _NOVELTY = (1.0, 0.125, 0.0, 0.0), (0.0, 0.0, 8.0, 16.0)
# Adam moves a weight by about `lr` in a step, and picking out one distance takes several nats.
_BIAS_GAIN = 8.0
_HIDDEN = -1e9


def _normalized(x: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


class Block(nn.Module):
    """Attention and a feed-forward layer, each normalised before and added to its input."""

    def __init__(self, size: int, window: int) -> None:
        super().__init__()
        self.query, self.output = nn.Linear(size, size), nn.Linear(size, size)
        self.key, self.value = (nn.Linear(size, size, bias=False) for _ in range(2))
        slopes = torch.tensor(_SLOPES) / _BIAS_GAIN
        self.distance_bias = nn.Parameter(-slopes[:, None] * torch.arange(window))
        self.novelty = nn.Parameter(torch.tensor(_NOVELTY)[:, None])
        self.fullness = nn.Parameter(0.5 * torch.randn(size))
        for layer in (self.value, self.output):
            nn.init.orthogonal_(layer.weight)
        self.widen, self.narrow = nn.Linear(size, 2 * size), nn.Linear(2 * size, size)

    def forward(self, x: Tensor, past: Tensor, distance: Tensor, visible: Tensor) -> Tensor:
        """`x` and the output are `[sequence, time, size]`.

        Keys are the normalised inputs: first `past`, `[sequence, slot, size]`, then those of `x`.
        `distance` is `[time, key]`, and `visible` is `[sequence, time, key]`.
        """
        _, steps, size = x.shape
        width, entries = size // _HEADS, _normalized(x)
        keys = torch.cat([past, entries], dim=1)
        # The maps of keys and values are applied to the query and to the weighted sum, which is
        # the same, and spares each acting step from mapping the whole window.
        query = self.query(entries).reshape(-1, _HEADS, width).transpose(0, 1) / math.sqrt(width)
        query = query @ self.key.weight.reshape(_HEADS, width, size)
        count = visible.float().sum(2, keepdim=True)
        mean = (visible / count) @ keys
        query = query.transpose(0, 1) - self.novelty / size * mean.reshape(-1, 1, size)
        scores = query.reshape(-1, steps * _HEADS, size) @ keys.transpose(1, 2)
        bias = _BIAS_GAIN * self.distance_bias[:, distance].transpose(0, 1)
        scores = scores.unflatten(1, (steps, _HEADS)) + bias
        weights = torch.where(visible.unsqueeze(2), scores, _HIDDEN).softmax(-1)
        mixed = (weights.flatten(1, 2) @ keys).reshape(-1, _HEADS, size).transpose(0, 1)
        values = mixed @ self.value.weight.reshape(_HEADS, width, size).transpose(1, 2)
        x = x + self.output(values.transpose(0, 1).reshape(-1, steps, size))
        x = x + count / self.distance_bias.shape[1] * self.fullness
        return x + self.narrow(self.widen(_normalized(x)).relu())


class Transformer(nn.Module):
    """A `Memory` whose layers each attend to the last `window` steps, the present one among them.

    Its state is a queue, oldest first, of one entry for each earlier step: its features (mapped
    to `size` if there are more), each later layer's input, and a 1. Zeros are an empty slot.

    Attributes:
        queue_shape: Its slots, and the size of an entry. A state may have this shape, or be flat.
        reach: How many earlier steps an output can depend on.
    """

    def __init__(self, in_features: int, size: int = 64, window: int = 64, layers: int = 1) -> None:
        super().__init__()
        if size % _HEADS:
            raise ValueError(
                f"A transformer shares memory_size out among {_HEADS} heads, so it must be a "
                f"multiple of {_HEADS}, not {size}."
            )
        self.size, self.window, self.reach = size, window, layers * (window - 1)
        kept = min(in_features, size)
        self.entry_sizes = [kept, *[size] * (layers - 1), 1]
        self.queue_shape = window - 1, sum(self.entry_sizes)
        self.state_size = math.prod(self.queue_shape)
        self.shrink = nn.Linear(in_features, kept) if kept < in_features else nn.Identity()
        self.input = nn.Linear(kept, size)
        self.blocks = nn.ModuleList(Block(size, window) for _ in range(layers))

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        queue = state.reshape(-1, *self.queue_shape)
        output, entry = self._run(x.unsqueeze(1), queue, torch.zeros_like(x[:, :1]))
        return output.squeeze(1), torch.cat([queue[:, 1:], entry], dim=1).reshape(state.shape)

    def unroll(self, x: Tensor, first: Tensor, restart: Tensor) -> Tensor:
        """The outputs for rows `[time * sequence, feature]`, all at once.

        `first` is each sequence's state before its first step. Where `restart[time, sequence]` is
        true, an episode starts.
        """
        x = x.unflatten(0, restart.shape).transpose(0, 1)
        return self._run(x, first, _episodes(restart))[0].transpose(0, 1).flatten(0, 1)

    def states_after(self, x: Tensor, restart: Tensor, rows: Tensor) -> Tensor:
        """The states after those `rows` of sequences like `unroll`'s, which start from nothing."""
        count, slots = restart.shape[1], self.queue_shape[0]
        x, episodes = x.unflatten(0, restart.shape).transpose(0, 1), _episodes(restart)
        if len(self.blocks) == 1:  # its entries need no attention, nor a mask of [time, time]
            entries = _flagged([self.shrink(x)])
        else:
            empty = x.new_zeros(count, 1, self.queue_shape[1])
            entries = self._run(x, empty, episodes, with_output=False)[1]
        entries = entries.transpose(0, 1).flatten(0, 1)
        earlier = rows[:, None] - count * torch.arange(slots - 1, -1, -1, device=rows.device)
        found, episodes = earlier.clamp(min=0), episodes.T.flatten()
        is_filled = (earlier >= 0) & (episodes[found] == episodes[rows][:, None])
        return torch.where(is_filled.unsqueeze(2), entries[found], 0)

    def _run(
        self, x: Tensor, queue: Tensor, episodes: Tensor, with_output: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Outputs and entries for `x`, `[sequence, time, feature]`. The queue is of episode 0."""
        slots, places = queue.shape[1], torch.arange(queue.shape[1] + x.shape[1], device=x.device)
        distance = places[slots:, None] - places
        of_keys = torch.cat([queue[:, :, -1] - 1, episodes], dim=1)  # an empty slot is of none
        visible = of_keys.unsqueeze(1) == episodes.unsqueeze(2)
        visible = visible & (distance >= 0) & (distance < self.window)
        distance = distance.clamp(0, self.window - 1)
        entries, pasts = [self.shrink(x)], queue.split(self.entry_sizes, dim=2)
        x = self.input(entries[0])
        for depth, block in enumerate(self.blocks):
            if depth:
                entries.append(_normalized(x))
            if with_output or block is not self.blocks[-1]:
                past = pasts[depth] if depth else _normalized(self.input(pasts[0]))
                x = block(x, past, distance, visible)
        return _normalized(x), _flagged(entries)


def _flagged(parts: list[Tensor]) -> Tensor:
    """Entries of these parts, and of the 1 that tells them from empty slots."""
    return torch.cat([*parts, torch.ones_like(parts[0][:, :, :1])], dim=2)


def _episodes(restart: Tensor) -> Tensor:
    """`[sequence, time]`: how many episodes have started up to each step."""
    return restart.T.float().cumsum(1)
