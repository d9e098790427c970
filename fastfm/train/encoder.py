"""Raw columns to rows of the embedding table.

Each value that training sees gets a row of its own until `buckets` rows are taken; later ones share the row
that their hash picks. Any other value reads row 0, which is zero and which training never touches.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from fastfm.train.cells import as_numbers, distinct, kind_of, occurring
from fastfm.train.frames import map_columns
from fastfm.train.hashing import cell_keys

UNSEEN = 0


@dataclass(frozen=True)
class Column:
    kind: str  # "binned"; or, for categories, "whole" or "text"
    edges: np.ndarray  # float32, ascending; a number's bin is how many of them it reaches
    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint32))  # of the values seen, ascending
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))  # of each key

    @classmethod
    def plan(cls, column: pd.Series, declared: str | None, bins: int) -> "Column":
        kind = declared or kind_of(column)
        if kind == "fractional":
            return cls("binned", _quantile_edges(_as_float32(column), bins))
        return cls(kind, np.empty(0, np.float32))

    def is_blank(self, name: str) -> bool:
        """Whether all it has seen is missing, which has one key whatever the kind."""
        return len(self.keys) <= 1 and bool((self.keys == cell_keys(name, np.arange(0))).all())

    def keyed(self, name: str, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """`codes` and `keys` such that `keys[codes]` is each cell's key."""
        if self.kind == "binned":
            numbers = _as_float32(column)
            codes = np.where(np.isnan(numbers), -1, np.searchsorted(self.edges, numbers, "right"))
            cells = np.arange(len(self.edges) + 1)
        else:
            codes, cells = distinct(column)
        return codes, cell_keys(name, cells)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's row."""
        found = np.full(len(keys), UNSEEN, np.int32)
        if len(self.keys):
            order = keys.argsort()  # searching in order stays in the cache
            at = self.keys[:-1].searchsorted(keys[order])
            found[order] = np.where(self.keys[at] == keys[order], self.rows[at], UNSEEN)
        return found

    def with_keys(self, keys: np.ndarray, rows: np.ndarray) -> "Column":
        at = np.searchsorted(self.keys, keys)
        return replace(self, keys=np.insert(self.keys, at, keys), rows=np.insert(self.rows, at, rows))


def _as_float32(column: pd.Series) -> np.ndarray:
    """Bins compare in float32, so that a column falls alike in either precision."""
    with np.errstate(over="ignore"):
        return as_numbers(column).astype(np.float32)


def _quantile_edges(numbers: np.ndarray, bins: int) -> np.ndarray:
    ordered = np.sort(numbers[~np.isnan(numbers)])
    if not len(ordered):
        return ordered
    edges = np.unique(ordered[len(ordered) * np.arange(bins) // bins])
    # A value that fills several quantiles, as zero often does, gets a bin of its own.
    after = np.searchsorted(ordered, edges, "right")
    heavy = (after - np.searchsorted(ordered, edges) >= len(ordered) / bins) & (after < len(ordered))
    return np.union1d(edges[1:], ordered[after[heavy]])


@dataclass(frozen=True)
class Encoder:
    """Immutable, so that a failed fit leaves the one before it as it was."""

    columns: dict[str, Column]  # in the order of the model's fields
    buckets: int
    taken: int = 0  # rows 1 to `taken` are in use

    @classmethod
    def plan(cls, frame: pd.DataFrame, kinds: Mapping[str, str], bins: int, buckets: int) -> "Encoder":
        """Choose which columns to bin, and where. Fields go by name, so the frame's order has no effect."""
        names = sorted(frame.columns)
        columns = map_columns(lambda name, column: Column.plan(column, kinds.get(name), bins), frame, names)
        return cls(dict(zip(names, columns, strict=True)), buckets)

    def checked_for(self, chunk: pd.DataFrame, kinds: Mapping[str, str], bins: int) -> "Encoder":
        """Check that a later chunk fits the plan, and plan the columns that have had no values yet."""

        def check(name: str, column: pd.Series) -> Column:
            known = self.columns[name]
            if known.is_blank(name):
                return replace(Column.plan(column, kinds.get(name), bins), keys=known.keys, rows=known.rows)
            kind = kind_of(column) if known.kind == "whole" else known.kind
            if kind == "fractional":
                raise ValueError(
                    "it has fractional values now, but had none in the first chunk and so was taken for "
                    "categories; name it in `numeric` and start again"
                )
            return replace(known, kind=kind)

        checked = map_columns(check, chunk, self.columns)
        return replace(self, columns=dict(zip(self.columns, checked, strict=True)))

    def learn(self, frame: pd.DataFrame, training: np.ndarray | slice) -> tuple["Encoder", np.ndarray]:
        """An encoder that also knows the values in the `training` rows, and its `encode(frame)`."""

        def scan(name: str, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
            codes, keys = self.columns[name].keyed(name, column)
            targets[name][:] = codes
            seen = keys[occurring(codes[training], len(keys) - 1)]
            fresh = np.sort(seen[self.columns[name].find(seen) == UNSEEN])
            return keys, fresh[np.diff(fresh.astype(np.int64), prepend=-1) > 0]

        ids, targets = self._allocate(frame)
        scans = dict(zip(self.columns, map_columns(scan, frame, self.columns), strict=True))
        columns, taken = dict(self.columns), self.taken
        # Columns with few values choose first, so that it is the long tails that share rows.
        for name in sorted(scans, key=lambda name: len(scans[name][1])):
            fresh = scans[name][1]
            rows = (fresh % self.buckets + 1).astype(np.int32)
            free = min(len(fresh), self.buckets - taken)
            rows[:free] = np.arange(taken + 1, taken + 1 + free)
            columns[name], taken = columns[name].with_keys(fresh, rows), taken + free

        def fill(name: str, column: pd.Series) -> None:
            targets[name][:] = columns[name].find(scans[name][0]).take(targets[name], mode="wrap")

        map_columns(fill, frame, columns)
        return Encoder(columns, self.buckets, taken), ids

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        """`[rows, fields]` int32, column-major: the table row of each cell."""

        def fill(name: str, column: pd.Series) -> None:
            codes, keys = self.columns[name].keyed(name, column)
            self.columns[name].find(keys).take(codes, out=targets[name], mode="wrap")

        ids, targets = self._allocate(frame)
        map_columns(fill, frame, self.columns)
        return ids

    def _allocate(self, frame: pd.DataFrame) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        ids = np.empty((len(self.columns), len(frame)), np.int32)
        return ids.T, dict(zip(self.columns, ids, strict=True))
