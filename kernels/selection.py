"""Exact top-k with one column per thread, held in registers, and its reverse.

A column passes through in chunks; a sorting network merges each into the k best so far. A tuple of
tensors is a thread's array of registers. Values compare as integer keys, and a key of 32 bits shares a
word with its position, so that one comparison also breaks ties:

    | key: 32 bits, signed | position ^ LAST: 32 bits |

A 64-bit key keeps `position ^ LAST` in a second tuple, `ties`, which is otherwise empty.
"""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl

from fastfm.kernels.activation import activation_backward
from fastfm.kernels.launch import cdiv
from fastfm.kernels.networks import Network, top_network

MAX_K = 48  # above this, registers and compile time run out
_CHUNK = 13
_LAST = tl.constexpr(2**31 - 1)


@dataclass(frozen=True, eq=False)
class Selection:
    k: int
    chunk: int
    wide: bool  # 64-bit keys
    merge: Network
    reorder: Network | None  # into the order of position


@dataclass(frozen=True, eq=False)
class Unpooling:
    k: int
    rows: tuple[int, ...]
    activation: str | None
    total: tl.dtype


plan_unpooling = functools.cache(Unpooling)
_selection = functools.cache(Selection)


@functools.lru_cache(maxsize=1024)
def plan_selection(k: int, length: int, by_position: bool, wide: bool) -> Selection:
    chunk = cdiv(length, cdiv(length, _CHUNK))
    return _selection(k, chunk, wide, top_network(k, chunk, k), top_network(0, k, k) if by_position else None)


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
def to_float(key: tl.tensor) -> tl.tensor:
    return _flip_negatives(key).to(tl.float64 if key.dtype == tl.int64 else tl.float32, bitcast=True)


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    SIGN: tl.constexpr = bits.dtype.primitive_bitwidth - 1
    return bits ^ ((bits >> SIGN) & (2**SIGN - 1))


@triton.jit
def nothing_selected(BLOCK: tl.constexpr, T: tl.constexpr) -> tuple:
    keys, ties = (), ()
    for _ in tl.static_range(T.k):
        keys += (tl.full((BLOCK,), -(2**63), tl.int64),)
        if T.wide:
            ties += (tl.zeros((BLOCK,), tl.int32),)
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
            ties += (tie,)
        else:
            key = _pack(key, tie)
        keys += (tl.where(first + r < length, key, -(2**63)),)
    return _run(keys, ties, T.merge)


@triton.jit
def selected(keys: tl.tuple, ties: tl.tuple, T: tl.constexpr) -> tuple:
    """The k keys and their positions, in the order asked for."""
    if T.reorder is not None:
        if T.wide:
            ties, keys = _run(ties, keys, T.reorder)
        else:
            keys = _swap_halves(_run(_swap_halves(keys), (), T.reorder)[0])
    plain, positions = (), ()
    for slot in tl.static_range(T.k):
        plain += (keys[slot] if T.wide else (keys[slot] >> 32).to(tl.int32),)
        positions += ((ties[slot] if T.wide else keys[slot].to(tl.int32)) ^ _LAST,)
    return plain, positions


@triton.jit
def _pack(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return (high.to(tl.int64) << 32) | low.to(tl.uint32).to(tl.int64)


@triton.jit
def _swap_halves(words: tl.tuple) -> tuple:
    swapped = ()
    for slot in tl.static_range(len(words)):
        swapped += (_pack(words[slot].to(tl.int32), (words[slot] >> 32).to(tl.int32)),)
    return swapped


@triton.jit
def _run(keys: tl.tuple, ties: tl.tuple, N: tl.constexpr) -> tuple:
    for step in tl.static_range(len(N.steps)):
        a, b = keys[N.steps[step][0]], keys[N.steps[step][1]]
        swap = b > a
        if len(ties) > 0:
            tie_a, tie_b = ties[N.steps[step][0]], ties[N.steps[step][1]]
            swap |= (b == a) & (tie_b > tie_a)
            ties += (tl.where(swap, tie_b, tie_a), tl.where(swap, tie_a, tie_b))
        keys += (tl.where(swap, b, a), tl.where(swap, a, b))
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
    """The gradient at positions `first + U.rows[i]` of a column whose k entries lie `step` apart from `at`.

    Also returns the column's whole sum. Comparing in registers beats a scatter, whose stores diverge.
    """
    total = tl.zeros(at.shape, U.total)
    rows = ()
    for _ in tl.static_range(len(U.rows)):
        rows += (total,)
    for _ in tl.range(U.k, loop_unroll_factor=2):
        slope = activation_backward(tl.load(grad + at, live, 0.0).to(U.total), result, at, live, U.activation)
        row = tl.load(positions + at, live, 0).to(tl.int32) - first
        updated = ()
        for i in tl.static_range(len(U.rows)):
            updated += (tl.where(row == U.rows[i], slope, rows[i]),)
        rows = updated
        total += slope
        at += step
    return rows, total
