"""A vector type for Numba. A kernel reads like scalar code, but each value is a whole block.

A block is eight pixels of eight images, with the images innermost. Arrays of blocks end in an axis
of `BLOCK` numbers, and arrays with a number per image end in one of `LANES`. A plane has a row of
`LANES` for each pixel. LLVM maps a block onto whichever vector registers the CPU has. Nothing here
may be reordered or approximated, so a result does not depend on how the compiler arranged the code.

The functions emit LLVM code through `builder`, an argument that kernels leave out. An `index` omits
the array's last axis, and is not checked.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from fednas.models.levels.fused.memory import CACHE_LINE

LANES = 8  # images in a tile
PIXELS = 8  # pixels in a block
BLOCK = PIXELS * LANES
WIDEST = 16  # numbers in any CPU's register
# How much the registers hold at once. These change the speed, and no result.
PAIRED = bool(binding.get_host_cpu_features().get("avx512f"))  # two blocks
PRODUCTS = (4, 4) if PAIRED else (2, 3)  # the sums of `add_products`, as rows and columns

Value = Any  # an LLVM value, or inside a kernel a block


class Block(types.Type):
    """Numba's type for a block of `BLOCK` floats."""

    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(f"Block({dtype})")


@register_model(Block)
class _BlockModel(models.PrimitiveModel):
    """The model that tells Numba to represent a block as one LLVM vector."""

    def __init__(self, manager: Any, block: Block) -> None:
        number = manager.lookup(block.dtype).get_value_type()
        super().__init__(manager, block, ir.VectorType(number, BLOCK))


class _Array:
    """An array argument, as the code generator sees it."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Value) -> None:
        """Unpack the LLVM `value` of an array whose Numba type is `kind`."""
        self.context, self.builder, self.kind = context, builder, kind
        self.struct = context.make_array(kind)(context, builder, value)

    def address(self, index: list[Value]) -> Value:
        """Emit the address of the element at `index`, in which missing last axes count as 0."""
        index = index + [cgutils.intp_t(0)] * (self.kind.ndim - len(index))
        return cgutils.get_item_pointer(self.context, self.builder, self.kind, self.struct, index)

    def vector(self, index: list[Value], width: int) -> Value:
        """Emit the address at `index`, as a pointer to a vector of `width` numbers."""
        number = self.context.get_value_type(self.kind.dtype)
        return self.builder.bitcast(self.address(index), ir.VectorType(number, width).as_pointer())


def _operation(result: Callable[[Any], Any]) -> Callable[[Callable[..., Value]], Any]:
    """Return a decorator that makes `emit(builder, *arguments)` callable in Numba kernels.

    Args:
        result: Gives the Numba type of the result, from the first argument's dtype.
    """

    def wrap(emit: Callable[..., Value]) -> Any:
        """Turn the code generator `emit` into a Numba intrinsic of the same name."""

        def unpacked(context: Any, builder: Any, kind: Any, value: Value) -> Any:
            """Convert an argument of Numba type `kind` to an `_Array`, a list or an LLVM value."""
            if isinstance(kind, types.Array):
                return _Array(context, builder, kind, value)
            if isinstance(kind, types.Tuple | types.UniTuple | types.StarArgTuple):
                items = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
                return [unpacked(context, builder, *item) for item in items]
            if isinstance(kind, types.Integer):
                return context.cast(builder, value, kind, types.intp)
            return value

        def generate(context: Any, builder: Any, signature: Any, values: list[Value]) -> Value:
            """Call `emit` with the unpacked arguments, as Numba generates a kernel's code."""
            value = emit(builder, *unpacked(context, builder, signature.args[0], values[0]))
            return context.get_dummy_value() if value is None else value

        def typed(_: Any, *kinds: Any) -> Any:
            """Return the signature for arguments of the Numba types `kinds`, and the generator."""
            return result(kinds[0].dtype)(types.StarArgTuple.from_types(kinds)), generate

        typed.__name__, typed.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(typed)

    return wrap


_gives_block = _operation(Block)
_gives_nothing = _operation(lambda _: types.none)
_gives_places = _operation(lambda _: types.UniTuple(types.intp, PIXELS))


def _pick(builder: Any, first: Value, second: Value, positions: list[int]) -> Value:
    """Emit a vector of the elements at `positions` of the two vectors laid end to end."""
    mask = ir.Constant(ir.VectorType(cgutils.int32_t, len(positions)), positions)
    return builder.shuffle_vector(first, second, mask)


def _split(builder: Any, value: Value, width: int = LANES) -> list[Value]:
    """Cut the vector `value` into consecutive vectors of `width` numbers."""
    starts = range(0, value.type.count, width)
    return [_pick(builder, value, value, list(range(start, start + width))) for start in starts]


def _add_folded(builder: Any, address: Value, value: Value) -> None:
    """Add the vector `value` to the narrower one at `address`, folding it in halves to fit."""
    before = builder.load(address, align=4)
    while value.type.count > before.type.count:
        value = builder.fadd(*_split(builder, value, value.type.count // 2))
    builder.store(builder.fadd(before, value), address, align=4)


def _join(builder: Any, pixels: list[Value]) -> Value:
    """Concatenate equally long vectors, whose number is a power of two, into one."""
    while len(pixels) > 1:
        both = list(range(2 * pixels[0].type.count))
        pairs = zip(pixels[::2], pixels[1::2], strict=True)
        pixels = [_pick(builder, first, second, both) for first, second in pairs]
    return pixels[0]


def _fma(builder: Any, a: Value, b: Value, c: Value) -> Value:
    """Emit a·b + c for three vectors, as a fused multiply-add where the CPU has one."""
    name = f"llvm.fmuladd.v{a.type.count}{a.type.element.intrinsic_name}"
    kind = ir.FunctionType(a.type, [a.type] * 3)
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [a, b, c])


def _pixels(builder: Any, plane: _Array, places: list[Value], offset: Value) -> list[Value]:
    """Emit the addresses of the plane's pixels at each of `places`, plus `offset`."""
    return [builder.gep(plane.vector([place], LANES), [offset]) for place in places]


# Memory.


@_gives_block
def load(builder: Any, blocks: _Array, index: list[Value]) -> Value:
    """Read the block at `index` of the array `blocks`."""
    return builder.load(blocks.vector(index, BLOCK), align=4)


@_gives_block
def load_from(builder: Any, plane: _Array, place: Value) -> Value:
    """Read a block of consecutive pixels of the plane, starting at row `place`."""
    return builder.load(plane.vector([place], BLOCK), align=4)


@_gives_nothing
def store(builder: Any, blocks: _Array, index: list[Value], block: Value) -> None:
    """Write `block` to the array `blocks` at `index`."""
    builder.store(block, blocks.vector(index, BLOCK), align=4)


@_gives_nothing
def prefetch(builder: Any, blocks: _Array, index: list[Value]) -> None:
    """Start to bring the block at `index` into the cache. It changes nothing but the time."""
    start = builder.bitcast(blocks.address(index), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] + [cgutils.int32_t] * 3)
    hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    how = [cgutils.int32_t(flag) for flag in (0, 2, 1)]  # to read, into an outer cache, as data
    for line in range(0, BLOCK * blocks.kind.dtype.bitwidth // 8, CACHE_LINE):
        builder.call(hint, [builder.gep(start, [cgutils.intp_t(line)]), *how])


@_gives_block
def per_image(builder: Any, lanes: _Array, index: list[Value]) -> Value:
    """Make a block from `lanes[index]`: a number for each image, the same at every pixel."""
    return _join(builder, [builder.load(lanes.vector(index, LANES), align=4)] * PIXELS)


@_gives_block
def splat(builder: Any, numbers: _Array, index: list[Value]) -> Value:
    """Make a block with `numbers[index]` everywhere. This index includes the last axis."""
    number = builder.load(numbers.address(index))
    empty = ir.Constant(ir.VectorType(number.type, 1), None)
    single = builder.insert_element(empty, number, cgutils.int32_t(0))
    return _pick(builder, single, single, [0] * BLOCK)


@_gives_places
def places(builder: Any, table: _Array, block: Value) -> Value:
    """Read row `block` of `table`, which says where that block's pixels lie in a plane."""
    row = [builder.load(table.address([block, cgutils.intp_t(pixel)])) for pixel in range(PIXELS)]
    return cgutils.pack_array(builder, row)


@_gives_block
def gather(builder: Any, plane: _Array, places: list[Value], offset: Value) -> Value:
    """Read a block from the plane's pixels at `places + offset`."""
    addresses = _pixels(builder, plane, places, offset)
    return _join(builder, [builder.load(address, align=4) for address in addresses])


@_gives_nothing
def scatter(builder: Any, plane: _Array, places: list[Value], offset: Value, block: Value) -> None:
    """Write the block's pixels to the plane at `places + offset`."""
    addresses = _pixels(builder, plane, places, offset)
    for address, pixel in zip(addresses, _split(builder, block), strict=True):
        builder.store(pixel, address, align=4)


@_gives_nothing
def add_sum(builder: Any, lanes: _Array, index: list[Value], block: Value) -> None:
    """Add each image's sum over the block's pixels to `lanes[index]`."""
    _add_folded(builder, lanes.vector(index, LANES), block)


@_gives_nothing
def add_dot(builder: Any, lanes: _Array, index: list[Value], a: Value, b: Value) -> None:
    """Add each image's sum of a·b over the block's pixels to `lanes[index]`."""
    first, *rest = zip(_split(builder, a, WIDEST), _split(builder, b, WIDEST), strict=True)
    total = builder.fmul(*first)
    for pair in rest:
        total = _fma(builder, *pair, total)
    _add_folded(builder, lanes.vector(index, LANES), total)


@_gives_nothing
def add_products(
    builder: Any, totals: _Array, corner: list[Value], a: _Array, b: _Array, blocks: Value
) -> None:
    """Add dot products of channels to `totals`: totals[i, j] += a[i] · b[j].

    All three arrays must have room for the pairs that lie beyond their last channel.

    Args:
        corner: The first (i, j). `PRODUCTS` says how many rows and columns follow from there.
        a, b: Arrays of channels × blocks.
        blocks: How many of each channel's first blocks the product covers.
    """
    rows, columns = (
        [builder.add(start, start.type(step)) for step in range(count)]
        for start, count in zip(corner, PRODUCTS, strict=True)
    )
    zero = ir.Constant(
        ir.VectorType(totals.context.get_value_type(totals.kind.dtype), WIDEST), None
    )
    sums = [[cgutils.alloca_once_value(builder, zero) for _ in columns] for _ in rows]
    with cgutils.for_range(builder, builder.mul(blocks, blocks.type(BLOCK // WIDEST))) as loop:

        def piece(array: _Array, row: Value) -> Value:
            """Load the loop's current `WIDEST` numbers from channel `row` of the array."""
            return builder.load(builder.gep(array.vector([row], WIDEST), [loop.index]), align=4)

        rights = [piece(b, column) for column in columns]
        for row, its_sums in zip(rows, sums, strict=True):
            left = piece(a, row)
            for right, total in zip(rights, its_sums, strict=True):
                builder.store(_fma(builder, left, right, builder.load(total)), total)
    for row, its_sums in zip(rows, sums, strict=True):
        for column, total in zip(columns, its_sums, strict=True):
            _add_folded(builder, totals.vector([row, column], 1), builder.load(total))


# Arithmetic.


@_gives_block
def zeros(builder: Any, like: _Array) -> Value:
    """Make a block of zeros, in the dtype of the array `like`."""
    return ir.Constant(ir.VectorType(like.context.get_value_type(like.kind.dtype), BLOCK), None)


@_gives_block
def add(builder: Any, a: Value, b: Value) -> Value:
    """Return a + b, element by element."""
    return builder.fadd(a, b)


@_gives_block
def multiply(builder: Any, a: Value, b: Value) -> Value:
    """Return a·b, element by element."""
    return builder.fmul(a, b)


@_gives_block
def fma(builder: Any, a: Value, b: Value, c: Value) -> Value:
    """Return a·b + c, element by element."""
    return _fma(builder, a, b, c)


@_gives_block
def if_less(builder: Any, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    """Return `then` where a < b, and `otherwise` elsewhere, including where either is NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)
