"""Top-k of float32 columns on the CPU, by numpy's vectorised sort.

Each value and its position become one int64, so that an unstable sort is exact:

    63                              32 31                               0
    [ rank: falls as the value rises  | position in the column           ]
"""

import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

_HIGH, _LOW = (1, 0) if sys.byteorder == "little" else (0, 1)
_INFINITY = 0x7F800000  # its bits, and the rank of -inf; -0.0 has rank 0, 0.0 has -1, and inf -_INFINITY - 1
_CHUNK = 2**17  # values that one thread takes at a time
_SHORT = 128  # up to this length numpy's partition is a full sort


@functools.cache
def _threads(count: int, process: int) -> ThreadPoolExecutor:
    """Keyed by process, because threads do not survive a fork."""
    return ThreadPoolExecutor(count, "fastfm")


def select_packed(x: Tensor, values: Tensor, positions: Tensor | None, by_position: bool) -> None:
    """`selection.select` for float32 on the CPU, along the last axis."""
    # Unlike Tensor.numpy, DLPack leaves the caller's tensor resizable.
    arrays = [
        np.from_dlpack(x.detach()),
        values.numpy(),
        *(() if positions is None else (positions.numpy(),)),
    ]
    chunks = _chunks(arrays)
    threads = torch.get_num_threads()
    run = _threads(threads, os.getpid()).map if threads > 1 and len(chunks) > 1 else map
    list(run(lambda chunk: _select(by_position, *chunk), chunks))


def _chunks(arrays: list[np.ndarray]) -> list[list[np.ndarray]]:
    """The arrays, cut alike into parts that fit a core's cache, with columns left whole."""
    x = arrays[0]
    if x.size <= _CHUNK or x.ndim == 1:
        return [arrays]
    step = _CHUNK * len(x) // x.size
    if step:
        return [[array[start : start + step] for array in arrays] for start in range(0, len(x), step)]
    return [chunk for i in range(len(x)) for chunk in _chunks([array[i] for array in arrays])]


def _flip(bits: np.ndarray) -> np.ndarray:
    """From a float32's bits to an int32 of the same order, and back."""
    flipped = bits >> 31
    flipped &= 0x7FFFFFFF
    flipped ^= bits
    return flipped


def _unpacked(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Views of the high and the low halves."""
    halves = keys[..., None].view(np.int32)
    return halves[..., _HIGH], halves[..., _LOW]


def _packed(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """Keys with each column contiguous."""
    keys = np.empty(high.shape, np.int64)
    keys[...] = low
    _unpacked(keys)[0][...] = high
    return keys


def _best_by_sorting(ranks: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The k lowest ranks of each column, in order, and their positions."""
    keys = _packed(ranks, np.arange(ranks.shape[-1]))
    if keys.shape[-1] > max(_SHORT, 2 * k):
        keys.partition(k - 1)
        keys = keys[..., :k]
    keys.sort()
    return _unpacked(keys[..., :k])


def _best_by_minima(ranks: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The same for a small k where columns lie side by side, so that one vector spans several."""
    keys = ranks.astype(np.int64)
    keys <<= 32
    keys |= np.arange(ranks.shape[-1])
    top, lowest = np.iinfo(np.int64).max, keys.min(-1, keepdims=True)
    best = [lowest]
    for _ in range(1, k):
        # This wraps the lowest key round to the top, and keeps the others in order.
        keys -= lowest - top
        lowest = keys.min(-1, keepdims=True)
        best.append(best[-1] + (lowest - top))
    return _unpacked(np.concatenate(best, -1))


def _best_by_scanning(ranks: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The same for a small k of long columns. argmin finds the first of equals."""
    columns = np.ascontiguousarray(ranks).reshape(-1, ranks.shape[-1])
    each = np.arange(len(columns))
    best, positions = np.empty((2, len(columns), k), np.int32)
    for place in range(k):
        positions[:, place] = lowest = columns.argmin(1)
        best[:, place] = columns[each, lowest]
        columns[each, lowest] = np.iinfo(np.int32).max
    return best.reshape(*ranks.shape[:-1], k), positions.reshape(*ranks.shape[:-1], k)


def _select_by_threshold(x: np.ndarray, values: np.ndarray, positions: np.ndarray | None) -> bool:
    """In order of position: all that reaches the kth largest. False if a tie or a NaN leaves that unclear."""
    length, k = x.shape[-1], values.shape[-1]
    columns = np.ascontiguousarray(x)
    ordered = np.sort(columns)
    threshold = ordered[..., length - k, None]
    if np.isnan(ordered[..., -1]).any() or (k < length and (ordered[..., -k - 1, None] == threshold).any()):
        return False
    chosen = np.flatnonzero(columns >= threshold).reshape(values.shape)
    values[...] = columns.take(chosen)
    if positions is not None:
        positions[...] = chosen - np.arange(0, x.size, length).reshape(threshold.shape)
    return True


def _select(
    by_position: bool, x: np.ndarray, values: np.ndarray, positions: np.ndarray | None = None
) -> None:
    length, k = x.shape[-1], values.shape[-1]
    if by_position and 16 < length < _SHORT and _select_by_threshold(x, values, positions):
        return
    ranks = ~_flip(x.view(np.int32).copy(order="K"))
    # By their bits, -0.0 would rank after 0.0, and NaNs by sign and payload.
    plain = (
        ranks.min() >= -_INFINITY - 1 and ranks.max() <= _INFINITY and np.count_nonzero(ranks) == ranks.size
    )
    if not plain:
        ranks[ranks == 0] = -1
        ranks[np.isnan(x)] = -_INFINITY - 2
    if length >= _SHORT and k <= min(length // 32, 24):
        ranks, chosen = _best_by_scanning(ranks, k)
    elif (k <= min(length // 4, 5) or k * length <= 32) and ranks.strides[-1] >= 1024:
        ranks, chosen = _best_by_minima(ranks, k)
    else:
        ranks, chosen = _best_by_sorting(ranks, k)
    if by_position:
        keys = _packed(chosen, ranks)
        keys.sort()
        chosen, ranks = _unpacked(keys)
    if plain:  # decoding is several times faster than gathering
        bits = values.view(np.int32)
        bits[...] = ranks
        bits[...] = _flip(~bits)
    else:
        values[...] = np.take_along_axis(x, chosen, -1)
    if positions is not None:
        positions[...] = chosen
