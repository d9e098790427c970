"""Exact top-k with one column per thread, held in registers, and its reverse.

A column passes through in chunks; a sorting network merges each into the k best so far. A tuple of
tensors is a thread's array of registers. Values compare as integer keys, and a key of 32 bits shares a
word with its position, so that one comparison also breaks ties:

    | 0x4330 | key: 32 bits, unsigned | position ^ LAST: 16 bits |

That word is also an exact float64. Where those are fast, the comparison and half of the exchange then
run on the float64 units, beside the integer ones.

A 64-bit key keeps `position ^ LAST` in a second tuple, `ties`, which is otherwise empty.
"""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl

from fastfm.kernels.gpu.activation import activate, activation_backward
from fastfm.kernels.gpu.launch import INTERPRETED, architecture, even_share
from fastfm.kernels.networks import Network, shift, top_network

_CHUNK = 13
_GROUP = 5
MAX_LENGTH = 2**15
_LAST = tl.constexpr(2**16 - 1)
_EXPONENT = tl.constexpr(0x433 << 52)


@dataclass(frozen=True, eq=False)
class Selection:
    k: int
    chunk: int
    wide: bool  # 64-bit keys
    floating: bool  # words are float64, not int64
    merge: Network
    reorder: Network | None  # into the order of position
    group: int  # of results stored per turn of a loop
    advance: Network  # brings the next group to the front


@dataclass(frozen=True, eq=False)
class Unpooling:
    k: int
    rows: tuple[int, ...]
    activation: str | None
    total: tl.dtype
    spacing: int = 1  # rows from one position to the next
    together: int = 2  # entries whose loads are in flight at once


plan_unpooling = functools.cache(Unpooling)
_selection = functools.cache(Selection)


def max_k(wide: bool) -> int:
    """Above this, registers and compile time run out."""
    return 20 if wide else 48


def _has_fast_doubles() -> bool:
    return INTERPRETED or architecture() in (80, 90, 100, "gfx942")


@functools.lru_cache(maxsize=1024)
def plan_selection(
    k: int, length: int, by_position: bool, wide: bool, load_cost: int = 1, chunk: int | None = None
) -> Selection:
    """Compile time grows with the loads times the network, so costly ones of either get a shorter chunk."""
    chunk = chunk or even_share(length, _CHUNK // load_cost // (2 if k > 24 or wide else 1) or 1)
    group = even_share(k, _GROUP)
    reorder = top_network(0, k, k) if by_position else None
    return _selection(
        k, chunk, wide, _has_fast_doubles(), top_network(k, chunk, k), reorder, group, shift(k, group)
    )


@triton.jit
def to_key(value: tl.tensor) -> tl.tensor:
    """An int32 or int64 that orders as selection does: the two zeros equal, every NaN largest."""
    WIDE: tl.constexpr = value.dtype.primitive_bitwidth == 64
    if value.dtype.is_floating():
        number = value.to(tl.float64 if WIDE else tl.float32) + 0.0  # -0.0 + 0.0 is 0.0
        key = _flip_negatives(number.to(tl.int64 if WIDE else tl.int32, bitcast=True))
        key = tl.where(number != number, 2**63 - 1 if WIDE else 2**31 - 1, key)
    else:
        key = value.to(tl.int64 if WIDE else tl.int32)
    return key


@triton.jit
def _to_float(key: tl.tensor) -> tl.tensor:
    return _flip_negatives(key).to(tl.float64 if key.dtype == tl.int64 else tl.float32, bitcast=True)


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    SIGN: tl.constexpr = bits.dtype.primitive_bitwidth - 1
    return bits ^ ((bits >> SIGN) & (2**SIGN - 1))


@triton.jit
def nothing_selected(BLOCK: tl.constexpr, T: tl.constexpr) -> tuple:
    keys, ties = (), ()
    for _ in tl.static_range(T.k):
        if T.wide:
            keys += (tl.full((BLOCK,), -(2**63), tl.int64),)
            ties += (tl.zeros((BLOCK,), tl.int32),)
        else:
            keys += (_word(tl.zeros((BLOCK,), tl.int64), T),)
    return keys, ties


@triton.jit
def offer(
    keys: tl.tuple, ties: tl.tuple, values: tl.tuple, first: tl.tensor, length: tl.tensor, T: tl.constexpr
) -> tuple:
    """Merge in the chunk of `values` that starts at position `first`; those past `length` lose."""
    for r in tl.static_range(T.chunk):
        key = to_key(values[r])
        tie = tl.full(key.shape, first + r, tl.int32) ^ _LAST
        if T.wide:
            keys += (tl.where(first + r < length, key, -(2**63)),)
            ties += (tie,)
        else:
            unsigned = (tl.where(first + r < length, key, -(2**31)) ^ -(2**31)).to(tl.uint32).to(tl.int64)
            keys += (_word((unsigned << 16) | tie.to(tl.uint32).to(tl.int64), T),)
    return _run(keys, ties, T.merge)


@triton.jit
def store_selected(
    out: tl.tensor,
    positions: tl.tensor,
    at: tl.tensor,
    step: tl.tensor,
    live: tl.tensor,
    keys: tl.tuple,
    ties: tl.tuple,
    column: tl.tensor,
    ACTIVATION: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Write the k values and their positions, `step` apart from `at`, in the order asked for.

    Given `column`, values are read from it again, which keeps what a key does not: a zero's sign, an integer.
    """
    if T.reorder is not None:
        if T.wide:
            ties, keys = _run(ties, keys, T.reorder)
        else:
            keys = _run(_rotated(keys, 16, T), (), T.reorder)[0]
    # Compile time grows with each store in the text, so a loop takes a group at a time off the front.
    for first in range(0, T.k, T.group):
        for slot in tl.static_range(T.group):
            if T.wide:
                key, position = keys[slot], ties[slot] ^ _LAST
            else:
                bits = keys[slot].to(tl.int64, bitcast=True)
                key = (bits >> 16 if T.reorder is None else bits).to(tl.int32) ^ -(2**31)
                position = ((bits if T.reorder is None else bits >> 32).to(tl.int32) & _LAST) ^ _LAST
            wanted = live & (first + slot < T.k)
            if column is None:
                value = _to_float(key)
            else:
                value = tl.load(column + position.to(tl.int64) * step, wanted, 0)
            tl.store(out + at, activate(value, ACTIVATION), wanted)
            if positions is not None:
                tl.store(positions + at, position, wanted)
            at += step
        keys, ties = _run(keys, ties, T.advance)


@triton.jit
def _word(bits: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return (bits | _EXPONENT).to(tl.float64 if T.floating else tl.int64, bitcast=True)


@triton.jit
def _rotated(words: tl.tuple, BY: tl.constexpr, T: tl.constexpr) -> tuple:
    """Move the lowest `BY` of each word's 48 bits to the top."""
    rotated = ()
    for slot in tl.static_range(len(words)):
        bits = words[slot].to(tl.int64, bitcast=True)
        rotated += (_word(((bits & (2**BY - 1)) << (48 - BY)) | ((bits & (2**48 - 1)) >> BY), T),)
    return rotated


@triton.jit
def _run(keys: tl.tuple, ties: tl.tuple, N: tl.constexpr) -> tuple:
    for step in tl.static_range(len(N.steps)):
        a, b = keys[N.steps[step][0]], keys[N.steps[step][1]]
        swap = b > a
        if len(ties) > 0:
            tie_a, tie_b = ties[N.steps[step][0]], ties[N.steps[step][1]]
            swap |= (b == a) & (tie_b > tie_a)
            ties += (tl.where(swap, tie_b, tie_a), tl.where(swap, tie_a, tie_b))
        larger = tl.where(swap, b, a)
        keys += (larger, a - larger + b if a.dtype == tl.float64 else tl.where(swap, a, b))
    top_keys, top_ties = (), ()
    for slot in tl.static_range(len(N.outputs)):
        top_keys += (keys[N.outputs[slot]],)
        if len(ties) > 0:
            top_ties += (ties[N.outputs[slot]],)
    return top_keys, top_ties


@triton.jit
def unpool(
    grad: tl.tensor,
    result: tl.tensor,
    positions: tl.tensor,
    at: tl.tensor,
    step: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    U: tl.constexpr,
) -> tuple:
    """The gradient at rows `first + U.rows[i]` of a column whose k entries lie `step` apart from `at`.

    Also returns the column's whole sum. Comparing in registers beats a scatter, whose stores diverge.
    """
    total = tl.zeros(at.shape, U.total)
    rows = ()
    for _ in tl.static_range(len(U.rows)):
        rows += (total,)
    for _ in tl.range(U.k, loop_unroll_factor=U.together):
        slope = activation_backward(tl.load(grad + at, live, 0.0).to(U.total), result, at, live, U.activation)
        row = tl.load(positions + at, live, 0).to(tl.int32) * U.spacing - first
        updated = ()
        for i in tl.static_range(len(U.rows)):
            updated += (tl.where(row == U.rows[i], slope, rows[i]),)
        rows = updated
        total += slope
        at += step
    return rows, total
