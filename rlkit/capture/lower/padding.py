"""ATen's padding, as statements. Circular padding arrives as copies between views."""

from collections.abc import Iterator
from functools import partial

from rlkit.capture.ir.expr import Load, Unsupported
from rlkit.capture.ir.graph import Graph, scratch
from rlkit.capture.lower.rules import RULES, rule


@rule("constant_pad_nd")
def pad(g: Graph, x: Load, widths: list[int], value: float = 0) -> Load:
    shape = list(x.shape)
    for axis in range(len(widths) // 2):
        shape[-1 - axis] += widths[2 * axis] + widths[2 * axis + 1]
    result = inner = g.full(shape, value, x.dtype)
    for axis in range(len(widths) // 2):
        before, after = widths[2 * axis], widths[2 * axis + 1]
        length = x.shape[-1 - axis] + min(before, 0) + min(after, 0)
        x = x.narrow(-1 - axis, max(-before, 0), length)
        inner = inner.narrow(-1 - axis, max(before, 0), length)
    g.assign(inner, x)
    return result


def _sides(widths: list[int]) -> Iterator[tuple[int, int, int]]:
    """Each padded axis, with its widths before and after."""
    if min(widths) < 0:
        raise Unsupported("it crops")
    return ((-1 - n, widths[2 * n], widths[2 * n + 1]) for n in range(len(widths) // 2))


def _pieces(
    reflects: bool, x: Load, padded: Load, axis: int, before: int
) -> list[tuple[Load, Load]]:
    """The middle and the two borders of `padded`, each beside the elements of `x` that fill it."""
    size = x.shape[axis]
    after, step = padded.shape[axis] - size - before, -1 if reflects else 0
    return [
        (padded.narrow(axis, before, size), x),
        (padded.narrow(axis, 0, before), x.narrow(axis, before * reflects, before, step)),
        (padded.narrow(axis, before + size, after), x.narrow(axis, size - 1 + step, after, step)),
    ]


def _grown(x: Load, axis: int, by: int) -> Load:
    shape = list(x.shape)
    shape[axis] += by
    return scratch(shape, x.dtype)


def _extend(reflects: bool, g: Graph, x: Load, widths: list[int]) -> Load:
    for axis, before, after in _sides(widths):
        padded = _grown(x, axis, before + after)
        for piece, source in _pieces(reflects, x, padded, axis, before):
            g.assign(piece, source)
        x = padded
    return x


def _extend_backward(reflects: bool, g: Graph, grad: Load, x: Load, widths: list[int]) -> Load:
    for axis, before, after in _sides(widths):
        total = _grown(grad, axis, -before - after)
        for number, (piece, source) in enumerate(_pieces(reflects, total, grad, axis, before)):
            g.assign(source, piece, accumulate=number > 0)
        grad = total
    return grad


for _mode in ("reflection", "replication"):
    for _name in (f"{_mode}_pad{rank}d" for rank in (1, 2, 3)):
        RULES[_name] = partial(_extend, _mode == "reflection")
        RULES[f"{_name}_backward"] = partial(_extend_backward, _mode == "reflection")
