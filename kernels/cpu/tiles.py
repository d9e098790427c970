"""Small matrix products in registers. A tile is a tuple of `TILE` vectors of sums."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastfm.kernels.cpu.vectors import LANES, Code, Pointer, Vector, primitive

TILE = 8  # enough independent sums to keep two multiply-add units busy, and few enough for 16 registers


def _strided(code: Code, pointer: ir.Value, stride: ir.Value, count: int = TILE) -> list[ir.Value]:
    return [code.gep(pointer, [code.mul(stride, stride.type(at))]) for at in range(count)]


@primitive(lambda scalar: types.UniTuple(Vector(scalar), TILE))
def new_tile(code: Code, scalar: ir.Value) -> ir.Value:
    return cgutils.pack_array(code.builder, [code.as_vector(scalar, code.types[0], code.result.dtype)] * TILE)


@primitive(lambda tile, *_: tile)
def add_products(
    code: Code,
    tile: ir.Value,
    factors: ir.Value,
    factor_stride: Any,
    vectors: ir.Value,
    stride: Any,
    count: Any = None,
) -> ir.Value:
    """`tile[r] + factors[r * factor_stride] * load(vectors + r * stride, count)` for each r.

    `factors` may instead be one vector. A constant stride of 0 loads once.
    """
    vector, sums = code.result.dtype, []
    for at, place in enumerate(_strided(code, vectors, stride)):
        factor = factors
        if isinstance(code.types[1], Pointer):
            scalar = code.load(_strided(code, factors, factor_stride)[at])
            factor = code.as_vector(scalar, vector.dtype, vector)
        loaded = code.access(place, code.llvm(vector), count)
        sums.append(code.math("fmuladd", factor, loaded, code.extract_value(tile, at)))
    return cgutils.pack_array(code.builder, sums)


@primitive(lambda pointer, *_: types.UniTuple(Vector(pointer.dtype), TILE))
def load_tile(code: Code, pointer: ir.Value, stride: ir.Value, count: Any = None) -> ir.Value:
    vector = code.llvm(code.result.dtype)
    return cgutils.pack_array(
        code.builder, [code.access(at, vector, count) for at in _strided(code, pointer, stride)]
    )


@primitive(lambda *_: types.none)
def store_tile(code: Code, pointer: ir.Value, stride: ir.Value, tile: ir.Value, count: Any = None) -> None:
    for at, place in enumerate(_strided(code, pointer, stride)):
        vector = code.extract_value(tile, at)
        code.access(place, vector.type, count, vector)


@primitive(lambda *_: types.none)
def transpose(
    code: Code,
    out: ir.Value,
    stride: ir.Value,
    rows: ir.Value,
    first: ir.Value,
    count: ir.Value,
    like: Any = None,
) -> None:
    """`out[d * stride + r] = rows[r][first + d]` for a square of `LANES`, and zero from d = `count` on.

    `rows` holds addresses. With a shorter vector `like`, so many numbers move as one, in a smaller square.
    """
    vector = code.llvm(Vector(code.types[0].dtype))
    group = 1 if like is None else like.type.count
    side = LANES // group
    starts = [code.load(each) for each in _strided(code, rows, first.type(1), side)]
    square = [
        code.access(code.gep(code.inttoptr(start, out.type), [first]), vector, count) for start in starts
    ]
    half = side // 2
    interleaved = [
        start + lane for at in range(0, LANES, group) for start in (at, at + LANES) for lane in range(group)
    ]
    for _ in range(side.bit_length() - 1):  # each round rotates the bits of (row, lane) by one
        square = [
            code.shuffle(square[at], square[at + half], lanes)
            for at in range(half)
            for lanes in (interleaved[:LANES], interleaved[LANES:])
        ]
    for place, column in zip(_strided(code, out, stride, side), square, strict=True):
        code.access(place, vector, None, column)
