"""What a kernel's body has to work with: typed pointers, its thread's share, and scratch memory."""

from typing import Annotated, Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types

from fastfm.kernels.cpu.compiling import inlined, outlined
from fastfm.kernels.cpu.vectors import Code, bytes_in, never_inline, pointer_to, primitive

# Pointers. A call passes a tensor for each, or None for address 0. A real is float32, or float64 for float64.
Reals: TypeAlias = Annotated[Any, "reals"]  # the tensor is made contiguous and real, if it is not
Output: TypeAlias = Annotated[Any, "output"]  # likewise, and then copied back
Integers: TypeAlias = Annotated[Any, "integers"]  # int64
Positions: TypeAlias = Annotated[Any, "positions"]  # integers of the tensor's own dtype


class Thread(NamedTuple):
    """Every kernel's first argument."""

    part: int
    parts: int
    zero: Any  # a real
    zeros: Any  # a vector of them, with the `lanes` of the call
    blocks: Integers  # holds the address of the latest scratch block, each of which holds the one before


@primitive(lambda size: types.int64)
def _calloc(code: Code, size: ir.Value) -> ir.Value:
    pointer = code.call_function("calloc", ir.IntType(8).as_pointer(), size.type(1), size)
    return code.ptrtoint(pointer, size.type)


@primitive(lambda address: types.none)
def _free(code: Code, address: ir.Value) -> None:
    code.call_function("free", ir.VoidType(), code.inttoptr(address, ir.IntType(8).as_pointer()))


@outlined
def _new_block(blocks: Integers, size: int) -> int:
    never_inline()
    block = _calloc(size + 72)
    if block == 0:
        raise MemoryError
    pointer_to(block, blocks)[0], blocks[0] = blocks[0], block
    return (block + 71) & -64


@inlined
def new_reals(thread: Thread, count: int) -> Reals:
    """Zeros that start on a cache line, and last until the kernel returns."""
    return pointer_to(_new_block(thread.blocks, count * bytes_in(thread.zero)), thread.zero)


@inlined
def new_integers(thread: Thread, count: int) -> Integers:
    return pointer_to(_new_block(thread.blocks, count * 8), thread.blocks)


@inlined
def own_share(thread: Thread, first: int, stop: int) -> tuple[int, int]:
    """This thread's part of a range."""
    count = stop - first
    return first + count * thread.part // thread.parts, first + count * (thread.part + 1) // thread.parts


@inlined
def round_up(count: int, unit: int) -> int:
    return (count + unit - 1) // unit * unit


@inlined
def free_blocks(blocks: Integers) -> None:
    while blocks[0] != 0:
        block = blocks[0]
        blocks[0] = pointer_to(block, blocks)[0]
        _free(block)
