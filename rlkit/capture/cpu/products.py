"""Matrix products: the layout that suits each one, and a kernel that keeps a tile in registers.

BLAS spends more time on dispatch and packing than on arithmetic at these sizes, and its results
depend on its thread count.
"""

import math

from rlkit.capture.cpu.emitter import Emitter, Kernel, vector
from rlkit.capture.ir.expr import Buffer, Load
from rlkit.capture.ir.fusion import collapse
from rlkit.capture.ir.graph import Loop, Product, Statement, scratch

VECTOR_BYTES = 32
# Of 16 vector registers, 12 hold the tile.
TILE_VECTORS = 12
# Rows of a larger matrix evict each other from the first-level cache unless packed into panels.
CACHED_BYTES = 32 * 1024


def _lanes(product: Product) -> int:
    return VECTOR_BYTES // product.target.dtype.itemsize


def _tile(product: Product) -> tuple[int, int]:
    """The rows and columns of a tile. Few rows leave registers for more columns."""
    (rows, columns), lanes = product.target.shape, _lanes(product)
    if columns <= lanes:
        return min(rows, 8), lanes
    height = min(rows, TILE_VECTORS // 2)
    return height, lanes * {1: 8, 2: 4}.get(height, 2)


def _transposed(product: Product) -> Product:
    target, right, left = (m.permute(1, 0) for m in (product.target, product.left, product.right))
    return Product(target, left, right, product.addend and product.addend.permute(1, 0))


def _needs_packing(product: Product) -> bool:
    right = product.right
    if right.strides[1] > 1 or right.strides[1] < 0:
        return True
    span = right.shape[0] * right.strides[0] * right.dtype.itemsize
    return span > CACHED_BYTES and product.target.shape[0] >= 32 and right.strides[0] > 32


def _cycles(product: Product) -> float:
    (rows, columns), depth = product.target.shape, product.left.shape[1]
    cycles = rows * depth * math.ceil(columns / _lanes(product)) / 2
    if _needs_packing(product):
        cycles += depth * columns * (1.5 if depth % 8 or columns % 8 else 0.5)
    return cycles + (rows * columns * 1.5 if product.target.strides[1] > 1 else 0)


def _as_dot_products(product: Product) -> list[Statement]:
    shape = (*product.target.shape, product.left.shape[1])
    left, right = product.left.unsqueeze(1), product.right.permute(1, 0)
    total = product.target.unsqueeze(2).expand(shape)
    loops = [Loop(total, left.expand(shape) * right.expand(shape), "add")]
    if product.addend:
        loops.append(Loop(product.target, product.target + product.addend))
    return [collapse(loop) for loop in loops]


def _pack(product: Product) -> tuple[Load, list[Statement]]:
    """The right operand as `[panel, depth, tile columns]`, and the copies that fill it."""
    right, width = product.right, _tile(product)[1]
    depth, columns = right.shape
    whole, rest = divmod(columns, width)
    packed = scratch((whole + bool(rest), depth, width), right.dtype)
    panels = right.strided((whole, depth, width), (width * right.strides[1], *right.strides))
    copies = [Loop(packed.narrow(0, 0, whole), panels)] if whole else []
    if rest:
        last = packed.select(0, whole).narrow(1, 0, rest)
        copies.append(Loop(last, right.narrow(1, whole * width, rest)))
    return packed.strided(right.shape, (width, 1)), [collapse(copy) for copy in copies]


def lay_out(statements: list[Statement]) -> list[Statement]:
    """Turn each product the cheapest way round, and pack an operand once while it is unchanged."""
    result: list[Statement] = []
    packs: dict[Buffer | None, dict[object, Load]] = {}
    for statement in statements:
        result += _laid_out(statement, packs) if isinstance(statement, Product) else [statement]
        for load in statement.writes():
            packs.pop(load.buffer, None)
    return result


def _laid_out(product: Product, packs: dict[Buffer | None, dict[object, Load]]) -> list[Statement]:
    (rows, columns), depth = product.target.shape, product.left.shape[1]
    best = min(product, _transposed(product), key=_cycles)
    dots = product.left.strides[1] == product.right.strides[0] == 1
    if dots and rows * columns * (math.ceil(depth / _lanes(best)) + 4) < _cycles(best):
        return _as_dot_products(product)
    if not _needs_packing(best):
        return [best]
    known, key = packs.setdefault(best.right.buffer, {}), (best.right.place, _tile(best)[1])
    known[key], copies = (known[key], []) if key in known else _pack(best)
    return [*copies, Product(best.target, best.left, known[key], best.addend, panel=depth)]


def product_kernel(product: Product) -> Kernel:
    code = Emitter()
    (rows, columns), (height, width) = product.target.shape, _tile(product)
    for column, tile_width in code.chunks(columns, width):
        for row, tile_height in code.chunks(rows, height):
            _multiply_tile(code, product, [row, column], tile_height, tile_width)
    return code.finish()


def _multiply_tile(code: Emitter, product: Product, at: list[str], height: int, width: int) -> None:
    target, left, right, dtype = product.target, product.left, product.right, product.target.dtype
    # A partial vector is spread over a whole one, so that every total fills its registers.
    full = math.ceil(width / _lanes(product)) * _lanes(product)
    kind, depth = vector(dtype, full), left.shape[1]

    def row_of(matrix: Load, row: int) -> str:
        return code.step(code.address(matrix, at), dtype, row * matrix.strides[0])

    def read(pointer: str, step: int) -> str:
        value = code.read(pointer, dtype, width, step)
        lanes = [min(lane, width) for lane in range(full)]
        if width == full:
            return value
        return code.shuffle(vector(dtype, width), value, "zeroinitializer", lanes)

    totals, addend = [], product.addend
    for row in range(height):
        start = read(row_of(addend, row), addend.strides[1]) if addend else "zeroinitializer"
        totals.append(code.variable(kind, start))
    panels = right.strided(right.shape, (right.strides[0], product.panel or right.strides[1]))
    with code.loop(depth) as k:
        factors = read(code.address(panels, [k, at[1]]), right.strides[1])
        start = code.address(left, [at[0], k])
        for row, total in enumerate(totals):
            factor = code.read(code.step(start, dtype, row * left.strides[0]), dtype, full, 0)
            args = [factor, factors, code.get(total, kind)]
            code.set(total, kind, code.intrinsic("fma", args, dtype, full))
    for row, total in enumerate(totals):
        value = code.shuffle(kind, code.get(total, kind), "poison", range(width))
        if product.epilogue:
            place = [code.let(f"add nsw i64 {at[0]}, {row}"), at[1]]
            result, expression = product.epilogue
            value = code.evaluate(expression, place, 1, width, (result, value))
        code.write(value, row_of(target, row), dtype, width, target.strides[1])
