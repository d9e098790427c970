"""`selection.unpool` for a large k: each row looks its gradient up, and is not compared with every entry.

A row needs the number of the entry that chose it, counted from 1, or else 0. Those numbers are built for
all rows at once, as bit planes: bit r of plane b is bit b of row r's number. The planes are then
interleaved, so that each number's bits lie side by side. With 3 bits to a number:

    word 0: | ... | row 6 | row 3 | row 0 |      word 1: | ... | row 7 | row 4 | row 1 |      word 2: ...
"""

# Tuples of registers grow in compile-time loops, where mypy fixes their length.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from fastfm.kernels.gpu.activation import activation_backward
from fastfm.kernels.gpu.registers import halvings, locate_stack, look_up, unstack

_PLANE_ROWS = 56  # so that the last row's number ends within 64 bits


@triton.constexpr_function
def suits_look_up(k: int, rows: tuple[int, ...]) -> bool:
    """Whether the rows fit a plane, and comparing would cost more."""
    return k >= 6 and len(rows) >= 8 and rows[-1] - rows[0] < _PLANE_ROWS


@triton.constexpr_function
def _every(step: int) -> int:
    """A mask of every `step`th row."""
    return sum(1 << bit for bit in range(0, _PLANE_ROWS, step))


@triton.jit
def _numbers(chosen: tl.tuple, first: tl.tensor, BITS: tl.constexpr, U: tl.constexpr) -> tuple:
    """For each row `first + U.rows[i]`, the n from 1 to k for which it is `chosen[n]`, or else 0."""
    empty = tl.zeros(chosen[0].shape, tl.int64)
    planes, words, numbers = (), (), ()
    for _ in tl.static_range(BITS):
        planes += (empty,)
    for n in tl.static_range(1, U.k + 1):
        row = chosen[n].to(tl.int32) - (first + U.rows[0])
        bit, updated = tl.where(row.to(tl.uint32) < 64, (empty + 1) << row, 0), ()
        for b in tl.static_range(BITS):
            updated += (planes[b] | bit if n >> b & 1 else planes[b],)
        planes = updated
    for w in tl.static_range(BITS):
        word = empty
        for b in tl.static_range(BITS):
            word |= (planes[b] >> w & _every(BITS)) << b
        words += (word,)
    for i in tl.static_range(len(U.rows)):
        word = words[(U.rows[i] - U.rows[0]) % BITS] >> (U.rows[i] - U.rows[0]) // BITS * BITS
        numbers += (word.to(tl.int32) & (2**BITS - 1),)
    return numbers


@triton.jit
def unpool_by_look_up(
    grad: tl.tensor,
    result: tl.tensor,
    positions: tl.tensor,
    start: tl.tensor,
    SAMPLE_STRIDE: tl.constexpr,
    batch: tl.tensor,
    block: tl.tensor,
    first: tl.tensor,
    DIM: tl.constexpr,
    U: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple:
    """`unpool`, for one block of the columns of `[batch, k, DIM]` entries that begin at `start`.

    Entry n is row n of a stack, whose row 0 is zero.
    """
    BITS: tl.constexpr = halvings(U.k + 1)
    sample, number, d = locate_stack(block, U.k + 1, DIM, BLOCK)
    at = start + sample * SAMPLE_STRIDE + (number - 1).to(tl.int64) * DIM + d
    live = ((sample < batch) & (number > 0) & (number <= U.k)).broadcast_to(at.shape)
    entries = activation_backward(tl.load(grad + at, live, 0.0).to(U.total), result, at, live, U.activation)
    # Flat, so that the floats above do not take the layout of these far longer vectors.
    chosen = tl.load(positions + at.reshape(at.numel), live.reshape(at.numel), 0)
    numbers = _numbers(unstack(chosen, BLOCK), first, BITS, U)
    thread, places = tl.arange(0, BLOCK), ()  # first of every entry, for their sum
    for n in tl.static_range(1, U.k + 1):
        places += (thread + n * BLOCK,)
    for i in tl.static_range(len(U.rows)):
        places += (numbers[i] * BLOCK + thread,)
    found = look_up(entries.reshape(at.numel), places)
    total = found[0]
    for n in tl.static_range(1, U.k):
        total += found[n]
    return found[U.k :], total
