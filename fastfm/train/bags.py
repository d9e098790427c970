"""Cells that hold several values: lists, tuples, sets and arrays."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

_SETS = (set, frozenset)
_SEVERAL = (list, tuple, np.ndarray, pd.api.extensions.ExtensionArray, *_SETS)


def holds_bags(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.cat.categories
    if column.dtype.kind != "O" or not pd.api.types.infer_dtype(column).startswith(("mixed", "unknown")):
        return False
    # A dict is no bag, but `Bags.of` is where it is refused.
    return any(issubclass(kind, (dict, *_SEVERAL)) for kind in set(map(type, column)))


class Bags(NamedTuple):
    values: pd.Series  # of all the cells, one after another
    lengths: np.ndarray  # [N], each at least 1

    @classmethod
    def of(cls, column: pd.Series) -> "Bags":
        """A lone value is a bag of one, and an empty bag holds one missing value."""
        bags = list(map(_as_bag, column.tolist()))
        lengths = np.fromiter(map(len, bags), np.int64, len(bags))
        values = np.fromiter((value for bag in bags for value in bag), object, lengths.sum())
        for kind in set(map(type, values)):
            if issubclass(kind, (dict, *_SEVERAL)):
                raise TypeError(f"a cell holds a {kind.__name__} where a string or a number must stand")
        return cls(pd.Series(values, column.index.repeat(lengths), object), lengths)

    def within(self, rows: np.ndarray | slice) -> np.ndarray:
        """Whether each of `values` belongs to one of these rows."""
        chosen = np.zeros(len(self.lengths), bool)
        chosen[rows] = True
        return chosen.repeat(self.lengths)


def _as_bag(cell: Any) -> Any:
    if not isinstance(cell, _SEVERAL):
        return (cell,)
    if isinstance(cell, _SETS):  # whose order, and so the rounding of their sum, would differ by process
        cell = sorted(cell, key=str)
    return cell if len(cell) else (None,)
