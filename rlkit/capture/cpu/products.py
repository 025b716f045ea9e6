"""Matrix products: the layout that suits each one, and a kernel that keeps a tile in registers.

BLAS spends more time on dispatch and packing than on arithmetic at these sizes, and its results
depend on its thread count. Operands may have a leading batch axis.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from rlkit.capture.cpu.emitter import Emitter, Span, vector
from rlkit.capture.cpu.processor import Processor
from rlkit.capture.ir.expr import Buffer, Expr, Load
from rlkit.capture.ir.fusion import collapse
from rlkit.capture.ir.graph import Loop, Product, Statement, scratch

# Rows of a larger matrix evict each other from the first-level cache unless packed into panels.
CACHED_BYTES = 32 * 1024
# So much of the left operand stays in the second-level cache while the panels go by.
BLOCK_BYTES = 128 * 1024
# An operand that is spread over so much memory does not stay there, if it is read across its rows.
SPREAD_BYTES = 256 * 1024
# A batch of this many products is shared out among threads product by product.
SHARED_BATCH = 8


def _sizes(product: Product) -> tuple[int, int, int]:
    """Rows, columns and depth."""
    return product.target.shape[-2], product.target.shape[-1], product.left.shape[-1]


def tile(product: Product, processor: Processor) -> tuple[int, int]:
    """The rows and columns of a tile, which fills three quarters of the vector registers.

    It is two vectors wide, or four narrow ones if registers allow. Few rows leave room for more.
    """
    (rows, columns, _), lanes = _sizes(product), processor.lanes(product.target.dtype)
    if columns <= lanes:
        return min(rows, 8), lanes
    vectors = 4 if processor.vector_bytes == 16 and processor.registers == 32 else 2
    height = min(rows, processor.registers * 3 // 4 // vectors)
    return height, lanes * {1: 8, 2: 4}.get(height, vectors)


def product_cycles(product: Product, lanes: int = 8) -> float:
    """A rough count, at two vectors of multiply-adds in a cycle."""
    *others, columns = product.target.shape
    return math.prod(others) * math.ceil(columns / lanes) * (product.left.shape[-1] / 2 + 3)


def _flipped(matrix: Load) -> Load:
    return matrix.permute(*range(matrix.rank - 2), -1, -2)


def _transposed(product: Product) -> Product:
    target, right, left = map(_flipped, (product.target, product.left, product.right))
    return Product(target, left, right, product.addend and _flipped(product.addend))


def _needs_packing(product: Product) -> bool:
    (rows, _, depth), (down, across) = _sizes(product), product.right.strides[-2:]
    if across > 1 or across < 0:
        return True
    return depth * down * product.right.dtype.itemsize > CACHED_BYTES and rows >= 32 and down > 32


def _summed(product: Product, total: Load, terms: Expr) -> list[Statement]:
    """Loops that add `terms` up in `total`, a view of the product's target, and then its addend."""
    loops = [Loop(total, terms, "add")]
    if product.addend:
        loops.append(Loop(product.target, product.target + product.addend))
    return [collapse(loop) for loop in loops]


def _as_dot_products(product: Product) -> list[Statement]:
    shape = (*product.target.shape, product.left.shape[-1])
    left, right = product.left.unsqueeze(-2), _flipped(product.right).unsqueeze(-3)
    total = product.target.unsqueeze(-1).expand(shape)
    return _summed(product, total, left.expand(shape) * right.expand(shape))


def _depth_block(product: Product) -> int | None:
    """For a small result of a great depth, as a weight's gradient over a large batch is."""
    rows, columns, depth = _sizes(product)
    block = 64 if columns <= 64 else 256
    deep = depth >= 4 * block and rows * columns <= block * (rows + columns)
    plain = product.target.rank == 2 and product.left.strides[1] > 1 == product.right.strides[1]
    return block if deep and plain and _needs_packing(product) else None


def _in_depth_blocks(product: Product, block: int) -> tuple[list[Product], list[Statement]]:
    """Products over stretches of the depth, which fit the caches, and loops that add them up."""
    (rows, columns, depth), left, right = _sizes(product), product.left, product.right
    count, rest = divmod(depth, block)
    parts = scratch((count + bool(rest), rows, columns), product.target.dtype)
    lefts = left.strided((count, rows, block), (block * left.strides[1], *left.strides))
    rights = right.strided((count, block, columns), (block * right.strides[0], *right.strides))
    products = [Product(parts.narrow(0, 0, count), lefts, rights)]
    if rest:
        ends = left.narrow(1, depth - rest, rest), right.narrow(0, depth - rest, rest)
        products.append(Product(parts.select(0, count), *ends))
    return products, _summed(product, product.target.expand(parts.shape), parts)


def _pack(right: Load, width: int) -> tuple[Load, list[Statement]]:
    """`right` as `[..., panel, depth, tile columns]`, and the copies that fill it."""
    *batch, depth, columns = right.shape
    *apart, down, across = right.strides
    distinct = [size if step else 1 for size, step in zip(batch, apart, strict=True)]
    whole, rest = divmod(columns, width)
    packed = scratch((*distinct, whole + bool(rest), depth, width), right.dtype)
    panels = right.strided(packed.shape, (*apart, width * across, down, across))
    copies = [Loop(packed.narrow(-3, 0, whole), panels.narrow(-3, 0, whole))] if whole else []
    if rest:
        target, source = (each.select(-3, whole).narrow(-1, 0, rest) for each in (packed, panels))
        copies.append(Loop(target, source))
    view = packed.strided(right.shape, (*packed.strides[:-3], width, 1))
    copies = [collapse(copy) for copy in copies]
    if (
        across == 1
        and whole
        and not depth % 8
        and down * depth * right.dtype.itemsize > 4 * SPREAD_BYTES
    ):
        # Eight rows at a time go into all panels, so that reads run along the rows.
        shape, first = (*distinct, depth // 8, whole, 8, width), packed.strides[:-3]
        target = packed.strided(shape, (*first, 8 * width, depth * width, width, 1))
        copies[0] = Loop(target, right.strided(shape, (*apart, 8 * down, width, down, 1)))
    return view, [*copies]


class _Layout:
    def __init__(self, processor: Processor, statements: list[Statement]) -> None:
        self.processor = processor
        products = (each for each in statements if isinstance(each, Product))
        self.uses = Counter(product.right.place for product in products)
        """A weight of a recurrent layer is packed once for all steps in time."""
        self.packs: dict[Buffer | None, dict[object, Load]] = {}

    def cycles(self, product: Product) -> float:
        """Of one matrix of the batch, with its packing and any strided stores."""
        (rows, columns, depth), lanes = _sizes(product), self.processor.lanes(product.target.dtype)
        cycles = rows * depth * math.ceil(columns / lanes) / 2
        if _needs_packing(product):
            packing = depth * columns * (1.5 if min(depth, columns) < 8 else 0.5)
            cycles += packing / max(self.uses[product.right.place], 1)
        return cycles + (rows * columns * 1.5 if product.target.strides[-1] > 1 else 0)

    def laid_out(self, product: Product) -> list[Statement]:
        (rows, columns, depth), lanes = _sizes(product), self.processor.lanes(product.target.dtype)
        best = min(product, _transposed(product), key=self.cycles)
        dots = product.left.strides[-1] == product.right.strides[-2] == 1
        if dots and rows * columns * (math.ceil(depth / lanes) + 4) < self.cycles(best):
            return _as_dot_products(product)
        if block := _depth_block(best):
            products, sums = _in_depth_blocks(best, block)
            return [*(each for part in products for each in self.laid_out(part)), *sums]
        before: list[Statement] = []
        step = best.left.strides[-1] * best.left.dtype.itemsize
        if step * depth >= SPREAD_BYTES and step > 64 and best.target.shape[-1] >= 128:
            left = scratch(best.left.shape, best.left.dtype)
            before, best = [collapse(Loop(left, best.left))], replace(best, left=left)
        if not _needs_packing(best):
            return [*before, best]
        width = tile(best, self.processor)[1]
        known, key = self.packs.setdefault(best.right.buffer, {}), (best.right.place, width)
        known[key], copies = (known[key], []) if key in known else _pack(best.right, width)
        return [*before, *copies, replace(best, right=known[key], panel=depth)]


def lay_out(statements: list[Statement], processor: Processor) -> list[Statement]:
    """Turn each product the cheapest way round, and pack an operand once while it is unchanged."""
    result: list[Statement] = []
    layout = _Layout(processor, statements)
    for statement in statements:
        result += layout.laid_out(statement) if isinstance(statement, Product) else [statement]
        for load in statement.writes():
            layout.packs.pop(load.buffer, None)
    return result


def _right_is_cached(product: Product) -> bool:
    _, columns, depth = _sizes(product)
    return depth * columns * product.target.dtype.itemsize <= CACHED_BYTES // 2


def write_product(code: Emitter, product: Product, shared: bool) -> None:
    """With `shared`, in parts that threads can take. Each is whole tiles, over the whole depth."""
    (rows, columns, _), (height, width) = _sizes(product), tile(product, code.processor)
    # A part has enough rows to pay for fetching a right operand that is not in the first cache.
    tiles = 1 if _right_is_cached(product) else 8
    count = math.prod(product.target.shape[:-2])
    matrices = down = across = None
    if shared and count >= min(SHARED_BATCH, max(rows / height, columns / width)) and count > 1:
        matrices = code.share(count, 1)
    elif shared and rows / (tiles * height) >= columns / width:
        if span := code.share(rows, tiles * height):
            first, stop = (code.position([part], [tiles]) for part in span)
            down = first, code.least(stop, math.ceil(rows / height))
    elif shared:
        across = code.share(columns, width)
    for matrix, _ in code.chunks(count, 1, matrices):
        for (row, tile_height), (column, tile_width) in _tiles(code, product, down, across):
            at = [matrix, row, column][-product.target.rank :]
            _multiply_tile(code, product, at, tile_height, tile_width)


def _tiles(
    code: Emitter, product: Product, down: Span | None, across: Span | None
) -> Iterator[tuple[tuple[str, int], tuple[str, int]]]:
    """The start and size of tiles in each direction, in the order that suits the caches."""
    (rows, columns, depth), (height, width) = _sizes(product), tile(product, code.processor)
    line = depth * product.target.dtype.itemsize
    if _right_is_cached(product):
        for row in code.chunks(rows, height, down):
            yield from ((row, column) for column in code.chunks(columns, width, across))
        return
    length, count = max(BLOCK_BYTES // (line * height), 4), math.ceil(rows / height)
    blocks = code.blocks(down or ("0", str(count)), length) if count > 2 * length else [down]
    for block in blocks:
        for column in code.chunks(columns, width, across):
            yield from ((row, column) for row in code.chunks(rows, height, block))


def _multiply_tile(code: Emitter, product: Product, at: list[str], height: int, width: int) -> None:
    target, left, right, dtype = product.target, product.left, product.right, product.target.dtype
    # A partial vector is spread over a whole one, so that every total fills its registers.
    full = math.ceil(width / code.processor.lanes(dtype)) * code.processor.lanes(dtype)
    kind, (*batch, top, column) = vector(dtype, full), at

    def row_of(matrix: Load, row: int) -> str:
        return code.step(code.address(matrix, at), dtype, row * matrix.strides[-2])

    def read(pointer: str, step: int) -> str:
        value = code.read(pointer, dtype, width, step)
        lanes = [min(lane, width) for lane in range(full)]
        if width == full:
            return value
        return code.shuffle(vector(dtype, width), value, "zeroinitializer", lanes)

    totals, addend = [], product.addend
    for row in range(height):
        start = read(row_of(addend, row), addend.strides[-1]) if addend else "zeroinitializer"
        totals.append(code.variable(kind, start))
    panels = right.strided(right.shape, (*right.strides[:-1], product.panel or right.strides[-1]))
    with code.loop(left.shape[-1]) as k:
        factors = read(code.address(panels, [*batch, k, column]), right.strides[-1])
        start = code.address(left, [*batch, top, k])
        for row, total in enumerate(totals):
            factor = code.read(code.step(start, dtype, row * left.strides[-2]), dtype, full, 0)
            args = [factor, factors, code.get(total, kind)]
            code.set(total, kind, code.intrinsic("fma", args, dtype, full))
    for row, total in enumerate(totals):
        value = code.shuffle(kind, code.get(total, kind), "poison", range(width))
        if product.epilogue:
            place = [code.let(f"add nsw i64 {top}, {row}"), column]
            result, expression = product.epilogue
            value = code.evaluate(expression, place, 1, width, (result, value))
        code.write(value, row_of(target, row), dtype, width, target.strides[-1])
