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
_NEGATIVE_ZERO = np.iinfo(np.int32).min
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


def _halves(keys: np.ndarray) -> np.ndarray:
    return keys[..., None].view(np.int32)


def _select(
    by_position: bool, x: np.ndarray, values: np.ndarray, positions: np.ndarray | None = None
) -> None:
    length, k = x.shape[-1], values.shape[-1]
    # By their bits, -0.0 would rank below 0.0, and NaNs by sign and payload.
    plain = x.view(np.int32).min() != _NEGATIVE_ZERO and not np.isnan(x.max())
    canonical = x if plain else np.where(np.isnan(x), np.float32("nan"), np.where(x == 0, np.float32(0), x))
    keys = np.empty(x.shape, np.int64)
    keys[...] = np.arange(length)
    _halves(keys)[..., _HIGH] = ~_flip(canonical.view(np.int32))
    if length > max(_SHORT, 2 * k):
        keys.partition(k - 1)
        keys = keys[..., :k]
    keys.sort()
    ranks, chosen = _halves(keys)[..., :k, _HIGH], _halves(keys)[..., :k, _LOW]
    if by_position:
        keys = np.empty(values.shape, np.int64)
        halves = _halves(keys)
        halves[..., _HIGH], halves[..., _LOW] = chosen, ranks
        keys.sort()
        ranks, chosen = halves[..., _LOW], halves[..., _HIGH]
    if plain:
        bits = values.view(np.int32)
        bits[...] = ranks
        np.copyto(bits, _flip(~bits))
    else:
        values[...] = np.take_along_axis(x, chosen, -1)
    if positions is not None:
        positions[...] = chosen
