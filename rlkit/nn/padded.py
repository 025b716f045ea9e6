"""Networks for sets, graphs and texts. Padding changes none of their outputs.

Each takes a dict with `value` and `present`, or for a graph one of those for `nodes` and `edges`.
Time and memory grow in proportion to the members, as none compares all pairs.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.nn.mlp import MLP, orthogonal
from rlkit.nn.readers import only
from rlkit.spaces import Columns, leaves
from rlkit.spaces.rows import LINKS, PRESENT, VALUE

SIZE = 32
"""The features of one member, by default and as heads read them."""
ROUNDS = 4

_HEADS = 4
_ABSENT = -1e30  # Finite, so that an empty set gives no NaN.
_WORD_ROWS = 1024
_SHARPNESS = 4.0


def members_of(padded: Columns) -> Columns:
    """The `value` and `present` of a set or a text, or of a graph's nodes."""
    return padded.get("nodes", padded)


def _features(members: Columns) -> Tensor:
    """`[rows, width, features]`, of a tensor or of nested ones."""
    parts = [part.flatten(2) for part in leaves(members[VALUE])]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)


class AttentionPool(nn.Module):
    """`[rows, width, size]` to `[rows, self.size]`: weighted means, and how many there are.

    Each of a few learnt queries weighs the members, as in Lee et al. 2019, arXiv:1810.00825.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.queries = nn.Linear(size, _HEADS, bias=False)
        self.size = _HEADS * size + 1

    def forward(self, members: Tensor, present: Tensor) -> Tensor:
        """`members` are zero where they are not `present`."""
        scores = self.queries(members).transpose(1, 2).masked_fill(~present.unsqueeze(1), _ABSENT)
        count = present.float().sum(1, keepdim=True)
        return torch.cat([(scores.softmax(2) @ members).flatten(1), 0.25 * count.log1p()], dim=1)


class SetEncoder(nn.Module):
    """The same two layers for each element: `[rows, width, size]`.

    Args:
        in_features: Of one element, with categories one-hot.
        size: The features that it gives for each.
        gain: Of orthogonal initial weights. None keeps PyTorch's own scheme.
    """

    def __init__(self, in_features: int, size: int = SIZE, gain: float | None = None) -> None:
        super().__init__()
        self.layers = MLP(in_features, (size, size), "relu", gain)

    def forward(self, padded: Columns) -> Tensor:
        return self.layers(_features(padded))


class _Round(nn.Module):
    def __init__(self, size: int, edge_features: int, gain: float | None) -> None:
        super().__init__()
        small = gain and 0.5
        self.send = orthogonal(nn.Linear(size, size), small)
        self.edge = orthogonal(nn.Linear(edge_features, size), small) if edge_features else None
        self.update = orthogonal(nn.Linear(2 * size, size), small)

    def forward(self, nodes: Tensor, edges: Tensor | None, start: Tensor, end: Tensor) -> Tensor:
        """`nodes` and `edges` have the rows of all graphs. `start` and `end` number half rows."""
        half = nodes.shape[1] // 2
        messages = self.send(nodes).reshape(-1, half).index_select(0, start)
        if self.edge is not None:
            messages = messages + self.edge(edges).reshape(-1, half)
        # A smooth maximum: it can find the best neighbour, and still count them.
        weights = (_SHARPNESS * messages).clamp(-60, 60).exp()
        totals = nodes.new_zeros(2 * nodes.shape[0] + 1, half).index_add(0, end, weights)[1:]
        received = totals.log1p().reshape(nodes.shape) / _SHARPNESS
        return nodes + self.update(torch.cat([nodes, received], dim=1)).relu()


class GraphEncoder(nn.Module):
    """Message passing (Gilmer et al. 2017, arXiv:1704.01212): `[rows, nodes, size]`.

    Half of each message goes along its edge and half against it, so a node hears of all that are
    within `rounds` edges, and can tell the directions apart.

    Args:
        node_features: Of one node, with categories one-hot.
        edge_features: Of one edge; 0 if edges have no space.
        size: The features that it gives for each node, an even number.
        rounds: How often messages are passed.
        gain: Of orthogonal initial weights. None keeps PyTorch's own scheme.

    Raises:
        ValueError: If `size` is odd.
    """

    def __init__(
        self,
        node_features: int,
        edge_features: int = 0,
        size: int = SIZE,
        rounds: int = ROUNDS,
        gain: float | None = None,
    ) -> None:
        super().__init__()
        if size % 2:
            raise ValueError(f"size must be even, as half goes each way along an edge, not {size}.")
        self.input = MLP(node_features, (size,), "relu", gain)
        self.rounds = nn.ModuleList(_Round(size, edge_features, gain) for _ in range(rounds))

    def forward(self, graph: Columns) -> Tensor:
        nodes, edges = _features(graph["nodes"]), graph["edges"]
        rows, width = nodes.shape[:2]
        first = width * torch.arange(rows, device=nodes.device)
        links, halves = edges[LINKS] + first[:, None, None], torch.arange(2, device=nodes.device)
        start = (2 * links + halves).flatten()
        # What padding sends goes to a row 0, which is dropped.
        end = only(2 * links.flip(2) + halves + 1, edges[PRESENT]).flatten()
        features = _features(edges).flatten(0, 1) if VALUE in edges else None
        nodes = self.input(nodes.flatten(0, 1))
        for each in self.rounds:
            nodes = each(nodes, features, start, end)
        return nodes.unflatten(0, (rows, width))


class TextEncoder(nn.Module):
    """Each word, with its position and the word before it: `[rows, words, size]`.

    A word's embedding is the sum of three rows of a table, which parts of its id name (Svenstrup
    et al. 2017, arXiv:1709.03933). So it needs no vocabulary, and words hardly ever coincide.

    Args:
        size: The features that it gives for each word.
        gain: Of orthogonal initial weights. None keeps PyTorch's own scheme.
    """

    frequencies: Tensor

    def __init__(self, size: int = SIZE, gain: float | None = None) -> None:
        super().__init__()
        self.table = nn.Embedding(_WORD_ROWS, size)
        self.mix = orthogonal(nn.Linear(2 * size, size), gain)
        self.register_buffer("frequencies", torch.logspace(0, -3, size), persistent=False)

    def forward(self, text: Columns) -> Tensor:
        ids = text[VALUE]
        words: Any = sum(self.table(ids // _WORD_ROWS**n % _WORD_ROWS) for n in range(3))
        words = words / math.sqrt(3)
        before = nn.functional.pad(words, (0, 0, 1, -1))
        position = torch.arange(ids.shape[1], device=ids.device).unsqueeze(1) * self.frequencies
        return (self.mix(torch.cat([words, before], dim=2)) + 0.5 * position.sin()).relu()


class OneOfEncoder(nn.Module):
    """Which option it is, and the features of every option, of which the others' are zero."""

    def forward(self, padded: Columns) -> Tensor:
        return torch.cat([padded[PRESENT].float(), *padded[VALUE].values()], dim=1)
