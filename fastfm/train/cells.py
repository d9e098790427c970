"""What a cell means, however pandas typed its column.

Saved models and stored buckets depend on `canonical`: what it returns for a value must never change.
"""

import math
import re
from contextlib import suppress
from decimal import Decimal
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

Value: TypeAlias = int | float | str | None  # a float is never a whole number; None is missing

BLANKS = " \t\r\n\0\xa0"  # spelled out, since what `str.strip` takes for a space follows Unicode's version
_FEW_ROWS = 128  # up to here, finding the distinct values costs more than it saves
_NUMERALS = b"0123456789+-.eE"
_NUMBER = re.compile(
    r"([+-]?[0-9]{1,300})(?:\.0*)?|[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
)
_MISSING = (
    *("", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN"),
    *("<NA>", "N/A", "NA", "NULL", "NaN", "NaT", "None", "n/a", "nan", "null"),
)
_INFINITE = ("inf", "Inf", "INF", "infinity", "Infinity")
_WORDS: dict[str, Value] = {
    **dict.fromkeys(_MISSING),
    **dict.fromkeys(("True", "true", "TRUE"), 1),
    **dict.fromkeys(("False", "false", "FALSE"), 0),
    **{sign + word: float(sign + word) for sign in ("", "+", "-") for word in _INFINITE},
}


def canonical(cell: Any) -> Value:
    """One form for all the spellings of a value: 7, 7.0 and "7" are all 7."""
    if isinstance(cell, str):
        text = cell.strip(BLANKS)
        match = _NUMBER.fullmatch(text)
        if match is None:
            return _WORDS.get(text, text)
        if match[1] is not None:
            return int(match[1])
        number = float(text)
        return canonical(number) if math.isfinite(number) else text  # "1234e567" is an id
    if isinstance(cell, (int, np.integer, np.bool_)) and not isinstance(cell, np.timedelta64):
        return int(cell)
    if isinstance(cell, (float, np.floating)):
        if float(cell).is_integer():
            return int(cell)
        # Through its shortest digits, so that float32's 0.1 is 0.1.
        return None if math.isnan(cell) else float(np.format_float_scientific(cell))
    if isinstance(cell, Decimal):
        return canonical(format(cell, "f"))
    if cell is None or cell is pd.NA or cell is pd.NaT:
        return None
    raise TypeError(
        f"{cell!r} is a {type(cell).__name__}, not a string or a number; "
        "convert it, as with .astype(str), or from a date derive columns such as the hour and the weekday"
    )


def canonical_all(cells: np.ndarray) -> tuple[list[Any], list[int]]:
    """`canonical` of each cell, and positions that include all whose result is not text."""
    try:
        values: list[Any] = list(map(str.strip, cells, repeat(BLANKS)))
    except TypeError:  # not all are strings
        return list(map(canonical, cells)), list(range(len(cells)))
    others = [0] if len(values) == 1 else _perhaps_not_text(values)  # sifting one cell only costs time
    for at in others:
        values[at] = canonical(values[at])
    return values, others


def _perhaps_not_text(texts: list[str]) -> list[int]:
    """The positions of the special words, and of texts that vanish when their numerals are deleted."""
    rest = "\0".join(texts).encode(errors="replace").translate(None, _NUMERALS)
    ends = np.flatnonzero(np.frombuffer(b"\0" + rest + b"\0", np.uint8) == 0)
    if len(ends) != len(texts) + 1:  # a text has a NUL of its own
        return list(range(len(texts)))
    words = np.fromiter(map(_WORDS.__contains__, texts), bool, len(texts))
    return np.flatnonzero((ends[1:] - ends[:-1] == 1) | words).tolist()


def distinct(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """`codes` and `cells` such that `cells[codes]` is the column, where code -1 stands for missing.

    Work per value is then done once per entry of `cells`, which may repeat or hold values that no row has.
    """
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return column.array.codes, _as_array(dtype.categories)
    if isinstance(dtype, pd.StringDtype) and len(column) <= _FEW_ROWS:
        return np.arange(len(column)), column.array.to_numpy(object, na_value="")
    if dtype.kind in "iu" and isinstance(dtype, np.dtype):
        numbers = column.to_numpy()
        if len(numbers) <= _FEW_ROWS:
            return np.arange(len(numbers)), numbers
        low, high = int(numbers.min()), int(numbers.max())
        if high - low < len(numbers) // 4 and high < 2**62:  # counts and small ids need no hash table
            return numbers.astype(np.int64, copy=False) - low, np.arange(low, high + 1)
    if pd.api.types.is_object_dtype(dtype) or getattr(dtype, "storage", None) == "python":
        return _factorize_objects(np.asarray(column.array, dtype=object))
    if isinstance(dtype, np.dtype):  # pandas hashes no big-endian numbers
        codes, cells = pd.factorize(column.to_numpy(dtype.newbyteorder("=")), size_hint=1024)
    else:
        codes, cells = column.array.factorize()
    return codes, _as_array(cells)


def _as_array(cells: Any) -> np.ndarray:
    if isinstance(cells.dtype, pd.StringDtype):
        return cells.to_numpy(object)
    return np.asarray(cells) if cells.dtype.kind in "iufb" else pd.Series(cells).to_numpy(object)


def _factorize_objects(objects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # pandas compares pure text as C strings, which is faster but stops at a NUL; adding a None prevents that.
    with suppress(TypeError):  # not pure text
        if "\0" in "".join(objects.tolist()):
            codes, cells = pd.factorize(np.append(objects, np.array([None])), size_hint=1024)
            return codes[:-1], cells
    return pd.factorize(objects, size_hint=1024)


def read_numbers(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each cell as float64, with NaN for missing and for text, and whether it is text."""
    if column.dtype.kind in "iufb":
        return column.to_numpy(np.float64, na_value=np.nan), np.zeros(len(column), bool)
    codes, cells = distinct(column)
    numbers, text = cell_numbers(cells, occurring(codes, len(cells)))
    return numbers[codes], text[codes]


def cell_numbers(cells: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`read_numbers` for the `wanted` ones of what `distinct` returned, with a last entry for missing."""
    numbers, text = np.full(len(cells) + 1, np.nan), np.zeros(len(cells) + 1, bool)
    if cells.dtype.kind != "O":
        numbers[:-1] = cells
        return numbers, text
    for code in np.flatnonzero(wanted[:-1]):
        value = canonical(cells[code])
        if isinstance(value, str):
            text[code] = True
        else:
            numbers[code] = Decimal(value) if isinstance(value, int) else value  # past float64, an infinity
    return numbers, text


def as_numbers(column: pd.Series) -> np.ndarray:
    """float64 with NaN for missing. A cell that is no number is a ValueError."""
    numbers, text = read_numbers(column)
    if text.any():
        at = text.argmax()
        raise ValueError(f"{column.iloc[at]!r} (row {column.index[at]}) is not a number")
    return numbers


def occurring(codes: np.ndarray, count: int) -> np.ndarray:
    """Which of `count` cells the codes name; one more entry says whether any is missing."""
    found = np.zeros(count + 1, bool)
    found[codes] = True
    return found
