"""Encoding a few rows cell by cell, since pandas costs tens of microseconds a column before it reads any.

This is only a shorter way to `Encoder.encode`'s result. Whatever is unusual, or an error, is left to that.
"""

from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np

from fastfm.train import spellings
from fastfm.train.cells import canonical
from fastfm.train.encoder import UNSEEN, Column, Encoder
from fastfm.train.hashing import refuse_rounded_id, seed_of, value_key

_FEW_ROWS = 16
_LARGEST_BINNED = float(np.finfo(np.float32).max)


def encode_request(encoder: Encoder, X: Any) -> np.ndarray | None:
    """`[rows, fields]` int32 from a dict of short lists, or a short list of dicts; None for anything else."""
    try:
        if type(X) is dict:
            columns = [X[name] for name in encoder.columns]
        elif type(X) is list and len(X) <= _FEW_ROWS and all(type(row) is dict for row in X):
            columns = [[row[name] for row in X] for name in encoder.columns]
        else:
            return None
        count, rows, known = len(columns[0]), [], False
        for (name, column), cells in zip(encoder.columns.items(), columns, strict=True):
            if type(cells) is not list or not 0 < len(cells) == count <= _FEW_ROWS or column.kind == "bag":
                return None
            for cell in cells:
                value = canonical(cell)
                rows.append(_row_of(column, seed_of(name), cell, value))
                known = known or (value is not None and rows[-1] != UNSEEN)
    except (KeyError, TypeError, ValueError):
        return None
    return np.array(rows, np.int32).reshape(-1, count).T if known else None


def _row_of(column: Column, seed: int, cell: Any, value: Any) -> int:
    if type(value) is str:
        if column.kind == "binned" or (column.kind == "ranked" and spellings.is_quantity(value)):
            raise ValueError
    elif column.kind == "binned":
        return _find(column, value_key(None if value is None else _bin(column, value), seed))
    elif type(value) is int:
        refuse_rounded_id(cell)
    row = _find(column, value_key(value, seed))
    if row == UNSEEN and column.kind == "ranked" and value is not None and type(value) is not str:
        return _find(column, value_key(_bin(column, value), seed) ^ 0xFFFFFFFF)
    return row


def _bin(column: Column, number: float) -> int:
    if not abs(number) < _LARGEST_BINNED:
        raise ValueError
    return bisect_right(column.edges.data, float(np.float32(float(number))))


def _find(column: Column, key: int) -> int:
    keys = column.keys.data
    at = bisect_left(keys, key)
    return column.rows.data[at] if at < len(keys) and keys[at] == key else UNSEEN
