"""Lets a head read an output layer that was trained in a head of the other kind.

A plain head's output is the action, and a squashing head's is the inverse tanh of it. A `link`
between the layer and the head keeps the actions as they were.
"""

from torch import Tensor

_EDGE = 0.99


def atanh(x: Tensor) -> Tensor:
    return 0.5 * (x.log1p() - (-x).log1p())


def linked(output: Tensor, link: str | None) -> Tensor:
    """`output` through "tanh" or "atanh", or as it is."""
    if link is None:
        return output
    if link == "tanh":
        return output.tanh()
    # It goes on in a straight line past the edge, so that there is a gradient everywhere.
    inside = output.clamp(-_EDGE, _EDGE)
    return atanh(inside) + (output - inside)
