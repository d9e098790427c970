"""(column, value) to a 32-bit key, by MurmurHash3_x86_32. docs/formats.md defines it; it never changes."""

import functools
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import murmurhash3_32

from fastfm.common.checks import as_int
from fastfm.train.cells import Value, canonical_all, distinct
from fastfm.train.frames import as_frame, map_columns

MAX_BUCKETS = 2**31 - 2


def hash_features(frame: Any, buckets: int) -> np.ndarray:
    """Hash each cell of a table to a bucket, from its column's name and its value.

    The result is the same in every process and release, and however pandas typed the column.

    Args:
        frame: N rows and F columns of raw values: a DataFrame, a dict of columns, a list of rows or an array.
        buckets: how many buckets all the columns share, at most 2^31 - 2.

    Returns:
        An `[N, F]` int64 array of ids from 0 to `buckets - 1`, for a model with `num_embeddings=buckets`.

    Example:
        >>> frame = {"site": ["news", "shop", "news"], "hour": [7, "007", 7.0]}
        >>> fastfm.train.hash_features(frame, 1000).tolist()
        [[274, 140], [776, 140], [274, 140]]
    """
    buckets, frame = check_buckets(buckets), as_frame(frame, "frame")
    result = np.empty(frame.shape[::-1], np.int64)
    targets = dict(zip(frame.columns, result, strict=True))

    def fill(name: str, column: pd.Series) -> None:
        codes, cells = distinct(column)
        found = cell_keys(name, cells) % np.uint32(buckets)
        found.astype(np.int64).take(codes, out=targets[name], mode="wrap")

    map_columns(fill, frame, frame.columns)
    return result.T


def check_buckets(buckets: Any) -> int:
    if as_int("buckets", buckets, 1) > MAX_BUCKETS:
        raise ValueError(f"buckets must be at most {MAX_BUCKETS}, got {buckets}")
    return int(buckets)


@functools.lru_cache(maxsize=4096)
def seed_of(name: str) -> int:
    return murmurhash3_32(name, positive=True)


def value_key(value: Value, seed: int) -> int:
    """The key of one canonical value. `cell_keys` finds many at once."""
    if type(value) is int and -(2**63) <= value < 2**63:
        low = (value + 2**31) % 2**32 - 2**31
        return murmurhash3_32(murmurhash3_32(low, seed) ^ (value >> 32), seed, True)
    return murmurhash3_32(
        value if isinstance(value, str) else "" if value is None else repr(value), seed, True
    )


def cell_keys(name: str, cells: np.ndarray) -> np.ndarray:
    """uint32: the key of each cell of the column `name`, and last the key of a missing value."""
    seed = seed_of(name)
    keys = np.full(len(cells) + 1, value_key(None, seed), np.uint32)
    if cells.dtype.kind == "O":
        keys[:-1] = _object_keys(cells, seed)
        return keys
    if cells.dtype.kind == "f":
        easy = (np.floor(cells) == cells) & (np.abs(cells) < _exact_below(cells.dtype))
    else:
        easy = cells < 2**63 if cells.dtype.kind == "u" else np.ones(len(cells), bool)
    keys[:-1][easy] = _integer_keys(cells[easy].astype(np.int64), seed)
    if not easy.all():
        keys[:-1][~easy] = _object_keys(cells[~easy], seed)
    return keys


def _integer_keys(integers: np.ndarray, seed: int) -> np.ndarray:
    """In two rounds of four bytes, the width that scikit-learn hashes a whole array of."""
    low, high = integers.astype(np.int32), (integers >> 32).astype(np.int32)
    return murmurhash3_32(murmurhash3_32(low, seed) ^ high, seed, True)


def _object_keys(cells: np.ndarray, seed: int) -> np.ndarray:
    values, others = canonical_all(cells)
    integers = {}
    for at in others:
        value = values[at]
        if isinstance(value, str):
            continue
        refuse_rounded_id(cells[at])
        if isinstance(value, int) and -(2**63) <= value < 2**63:
            integers[at], value = value, None
        values[at] = "" if value is None else repr(value)
    keys = np.fromiter(map(murmurhash3_32, values, repeat(seed), repeat(True)), np.uint32, len(values))
    if integers:
        keys[list(integers)] = _integer_keys(np.fromiter(integers.values(), np.int64), seed)
    return keys


def _exact_below(dtype: Any) -> float:
    return 2.0 ** min(np.finfo(dtype).nmant + 1, 63)


def refuse_rounded_id(cell: Any) -> None:
    if isinstance(cell, (float, np.floating)) and _exact_below(type(cell)) <= abs(float(cell)) <= 2.0**64:
        raise ValueError(
            f"{cell!r} is a float too large to hold an id exactly, so digits are already lost; "
            'read the column as "Int64", "UInt64" or str, or if it is a quantity name it in `numeric`'
        )
