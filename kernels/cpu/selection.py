"""Exact top-k with a column in each lane, and its reverse.

A sorting network, given as a table of steps, orders the column's values as integer keys. A float32's key
shares a word with its tie, so that one comparison also decides between equal values:

    | 0x433 | key: 32 bits, unsigned | tie: LAST - position, 19 bits, then the value's sign bit |

That word is also a positive float64, and every CPU has a vector maximum for those. A float64's key takes a
whole word, and its tie the next vector. A tall column passes through in chunks, merged into the best so far.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import int64

from fastfm.kernels.cpu.activation import NONE, activate, before_activation
from fastfm.kernels.cpu.compiling import inlined, outlined
from fastfm.kernels.cpu.launch import Packed, pack
from fastfm.kernels.cpu.vectors import (
    LANES,
    address_of,
    any_lane,
    bitcast,
    bytes_in,
    convert,
    load,
    prefetch,
    splat,
    store,
    where,
)
from fastfm.kernels.cpu.workspace import Integers, Positions, Reals, Thread, new_integers
from fastfm.kernels.networks import top_exchanges

MAX_K, MAX_LENGTH = 1024, 2**19
_LAST, _TIE_BITS, _KEY_BITS = MAX_LENGTH - 1, 20, 32
_EXPONENT = 0x433 << 52
_WHOLE = 64  # columns up to this length, or up to 2k, pass through in one go


class Network(NamedTuple):
    steps: Integers  # pairs of wires
    length: int
    outputs: Integers  # the wires of the k results


class Selection(NamedTuple):
    k: int
    length: int
    kept: int  # wires that hold the best so far: k, or none where the column is one chunk
    chunk: int
    by_position: int
    activation: int
    merge: Network
    reorder: Network


def declines_selection(k: int, length: int) -> str | None:
    if k > MAX_K or length > MAX_LENGTH:
        return f"it selects at most {MAX_K:,} of {MAX_LENGTH:,} values, and this is {k:,} of {length:,}"
    return None


@functools.lru_cache(maxsize=256)
def _network(ordered: int, fresh: int, k: int) -> tuple[Network, np.ndarray]:
    steps, outputs = top_exchanges(ordered, fresh, k)
    reached, depths = [0] * (ordered + fresh), []
    for i, j in steps:
        reached[i] = reached[j] = max(reached[i], reached[j]) + 1
        depths.append(reached[i])
    # Layer by layer, so that no step waits for the one before it.
    layered = np.array(steps, np.int64).reshape(-1, 2)[np.argsort(depths, kind="stable")]
    wires = np.concatenate([np.array(outputs, np.int64), layered.ravel()]) * LANES
    return Network(wires[k:].ctypes.data, len(steps), wires.ctypes.data), wires


@functools.lru_cache(maxsize=1024)
def plan_selection(k: int, length: int, by_position: bool, activation: int) -> Packed:
    kept, chunk = (0, length) if length <= max(_WHOLE, 2 * k) else (k, max(k, 16))
    merge, reorder = _network(kept, chunk, k), _network(0, k if by_position else 1, k if by_position else 1)
    return pack((k, length, kept, chunk, by_position, activation, *merge[0], *reorder[0]), (merge, reorder))


@inlined
def new_wires(thread: Thread, plan: Selection) -> Integers:
    """The scratch memory of `select`: a chunk's wires, then k spare ones."""
    return new_integers(thread, (plan.kept + plan.chunk + plan.k) * LANES * bytes_in(thread.zero) // 4)


@inlined
def _key(value: Any) -> Any:
    """An int64 that orders as selection does: the two zeros equal, every NaN largest."""
    largest = -1 - (-1 << (8 * bytes_in(value) - 1))
    key = convert(
        where(value != value, largest, _flip_negatives(bitcast(value + 0.0))), int64
    )  # -0.0 + 0.0 is 0.0
    return key if bytes_in(value) == 8 else key + 2**31


@inlined
def _value(key: Any, tie: Any, like: Reals) -> Any:
    kind = bitcast(convert(key, like))
    bits = _flip_negatives(convert(key if bytes_in(like) == 8 else key - 2**31, kind))
    return bitcast(bits | (convert(tie, kind) << (8 * bytes_in(like) - 1)))


@inlined
def _flip_negatives(bits: Any) -> Any:
    sign = 8 * bytes_in(bits) - 1
    return bits ^ ((bits >> sign) & (-1 - (-1 << sign)))


@inlined
def _put(wires: Integers, at: int, major: Any, minor: Any, minor_bits: int, is_double: bool) -> None:
    """`at` counts lanes."""
    if is_double:
        store(wires + 2 * at, major)
        store(wires + 2 * at + LANES, minor)
    else:
        store(wires + at, (major << minor_bits) | minor | _EXPONENT)


@inlined
def _get(wires: Integers, at: int, minor_bits: int, is_double: bool) -> tuple:
    if is_double:
        return load(wires + 2 * at), load(wires + 2 * at + LANES)
    word = load(wires + at) ^ _EXPONENT
    return word >> minor_bits, word & ((1 << minor_bits) - 1)


@inlined
def _run(wires: Integers, network: Network, is_double: bool) -> None:
    for step in range(network.length):
        i, j = network.steps[2 * step], network.steps[2 * step + 1]
        if is_double:
            (a, a_minor), (b, b_minor) = _get(wires, i, 0, True), _get(wires, j, 0, True)
            swap = (b > a) | ((b == a) & (b_minor > a_minor))
            _put(wires, i, where(swap, b, a), where(swap, b_minor, a_minor), 0, True)
            _put(wires, j, where(swap, a, b), where(swap, a_minor, b_minor), 0, True)
        else:
            x, y = bitcast(load(wires + i)), bitcast(load(wires + j))
            store(wires + i, bitcast(where(x > y, x, y)))
            store(wires + j, bitcast(where(x < y, x, y)))


@inlined
def _offer(wires: Integers, wire: int, value: Any, position: int) -> Any:
    key, tie = _key(value), convert(bitcast(value) >> (8 * bytes_in(value) - 1), int64) & 1
    _put(wires, wire * LANES, key, tie | (2 * (_LAST - position)), _TIE_BITS, bytes_in(value) == 8)
    return key


@outlined
def _merge_chunks(plan: Selection, wires: Integers, column: Reals, step: int, lanes: int) -> None:
    """Leaves the k best on `plan.merge.outputs`. Only values that beat the kth so far take a wire."""
    is_double, k, wire_count = bytes_in(column) == 8, plan.k, plan.k + plan.chunk
    least = splat(-(2**63) if is_double else 0)
    kth, position = least, 0
    for turn in range(plan.length + 1):
        for slot in range(k):
            key, tie = (
                _get(wires, plan.merge.outputs[slot], _TIE_BITS, is_double) if turn else (least, splat(0) * 0)
            )
            _put(wires, (wire_count + slot) * LANES, key, tie, _TIE_BITS, is_double)
        for slot in range(k):
            kth, tie = _get(wires, (wire_count + slot) * LANES, _TIE_BITS, is_double)
            _put(wires, slot * LANES, kth, tie, _TIE_BITS, is_double)
        wire = k
        while wire < wire_count and position < plan.length:
            wire += any_lane(_offer(wires, wire, load(column + position * step, lanes), position) > kth)
            position += 1
        for empty in range(wire, wire_count):
            _put(wires, empty * LANES, least, least * 0, _TIE_BITS, is_double)
        _run(wires, plan.merge, is_double)
        if position == plan.length:
            break


@outlined
def select(
    plan: Selection,
    wires: Integers,
    column: Reals,
    step: int,
    lanes: int,
    out: Reals,
    positions: Positions,
    out_step: int,
) -> None:
    """From `lanes` columns side by side, whose values lie `step` apart. `positions` may be absent."""
    is_double, outputs = bytes_in(column) == 8, plan.merge.outputs
    if plan.kept:
        _merge_chunks(plan, wires, column, step, lanes)
    else:
        for position in range(plan.length):
            prefetch(address_of(column + (plan.length + position) * step))  # the columns that follow these
            _offer(wires, position, load(column + position * step, lanes), position)
        _run(wires, plan.merge, is_double)
    if plan.by_position:
        spare = wires + (plan.kept + plan.chunk) * LANES * (1 + is_double)
        for slot in range(plan.k):
            key, tie = _get(wires, outputs[slot], _TIE_BITS, is_double)
            _put(spare, slot * LANES, tie, key, _KEY_BITS, is_double)
        _run(spare, plan.reorder, is_double)
        wires, outputs = spare, plan.reorder.outputs
    for slot in range(plan.k):
        if plan.by_position:
            tie, key = _get(wires, outputs[slot], _KEY_BITS, is_double)
        else:
            key, tie = _get(wires, outputs[slot], _TIE_BITS, is_double)
        prefetch(address_of(out + (plan.k + slot) * out_step))
        prefetch(address_of(positions + (plan.k + slot) * out_step))
        store(out + slot * out_step, activate(_value(key, tie, out), plan.activation), lanes)
        if address_of(positions):
            store(positions + slot * out_step, _LAST - (tie >> 1), lanes)


@inlined
def unselect(
    column: Reals,
    step: int,
    lanes: int,
    grad: Reals,
    result: Reals,
    positions: Positions,
    grad_step: int,
    k: int,
    activation: int,
    spare: Reals,
) -> None:
    """Put each selected value's gradient at its position in a `column` of zeros. `spare` is k vectors."""
    slopes, slope_step = grad, grad_step
    if activation != NONE:
        slopes, slope_step = spare, LANES
        for slot in range(k):
            at = slot * grad_step
            store(
                spare + slot * LANES,
                before_activation(load(grad + at, lanes), load(result + at, lanes), activation),
            )
    for slot in range(k):
        later = (k + slot) * grad_step
        prefetch(address_of(grad + later))
        prefetch(address_of(positions + later))
        prefetch(address_of(result + later))
        for lane in range(lanes):
            column[positions[slot * grad_step + lane] * step + lane] = slopes[slot * slope_step + lane]
