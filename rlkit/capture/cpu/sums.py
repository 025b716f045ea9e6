"""Turns a sum of shallow products into one deep product.

The gradient of a recurrent layer's weight is such a sum, with a term for each step in time. Apart,
each term would write and read a whole matrix for a few multiply-adds an element.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rlkit.capture.ir.expr import Buffer, Expr, Load
from rlkit.capture.ir.graph import (
    Loop,
    Product,
    Statement,
    fills_scratch,
    scratch,
)

MIN_TERMS = 3


@dataclass
class _Sum:
    """What `target` holds: the products `left @ right` of some statements, added up by others."""

    target: Load
    terms: list[tuple[int, Load, Load]]
    additions: list[int]

    def seen_as(self, load: Expr) -> "_Sum | None":
        """The same sum, if `load` is its matrix or the transpose of that."""
        if not isinstance(load, Load):
            return None
        if load.place == self.target.place:
            return self
        if load.place != self.target.permute(1, 0).place:
            return None
        terms = [(n, right.permute(1, 0), left.permute(1, 0)) for n, left, right in self.terms]
        return _Sum(load, terms, self.additions)


def _is_shallow(product: Product) -> bool:
    """Whether copying its operands costs less than passing its result through memory."""
    if product.target.rank != 2 or product.addend:
        return False
    rows, columns = product.target.shape
    return product.left.shape[1] * (rows + columns) <= rows * columns


def _find(statements: Sequence[Statement]) -> list[_Sum]:
    uses = Counter(load.buffer for each in statements for load in (*each.reads(), *each.writes()))
    sums: dict[Buffer | None, _Sum] = {}

    def part(value: Expr) -> _Sum | None:
        """A sum that was written once, and is read here alone."""
        buffer = value.buffer if isinstance(value, Load) else None
        return sums[buffer].seen_as(value) if buffer in sums and uses[buffer] == 2 else None

    for number, each in enumerate(statements):
        if not isinstance(each, Loop | Product) or not fills_scratch(each.target):
            continue
        if (buffer := each.target.buffer) in sums:
            continue
        if isinstance(each, Product):
            if _is_shallow(each):
                sums[buffer] = _Sum(each.target, [(number, each.left, each.right)], [])
        elif not (each.reduction or each.accumulate):
            # A plain copy is a sum of one.
            values = each.value.args if each.value.op == "add" else [each.value]
            if len(parts := [found for found in map(part, values) if found]) == len(values):
                terms = [term for found in parts for term in found.terms]
                additions = [other for found in parts for other in found.additions]
                sums[buffer] = _Sum(each.target, terms, [*additions, number])
                for found in parts:
                    sums.pop(found.target.buffer, None)
    return [each for each in sums.values() if len(each.terms) >= MIN_TERMS]


def join_products(statements: Sequence[Statement]) -> list[Statement]:
    """Each term only copies its operands, side by side, and the last addition multiplies them."""
    replaced: dict[int, list[Statement]] = {}
    for total in _find(statements):
        depth, start = sum(left.shape[1] for _, left, _ in total.terms), 0
        lefts, rights = (scratch((depth, size), total.target.dtype) for size in total.target.shape)
        for number, left, right in total.terms:
            replaced[number] = [
                Loop(stack.narrow(0, start, left.shape[1]), operand)
                for stack, operand in ((lefts, left.permute(1, 0)), (rights, right))
            ]
            start += left.shape[1]
        replaced |= {number: [] for number in total.additions}
        replaced[total.additions[-1]] = [Product(total.target, lefts.permute(1, 0), rights)]
    return [new for number, old in enumerate(statements) for new in replaced.get(number, [old])]
