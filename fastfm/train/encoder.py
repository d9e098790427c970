"""Raw columns to rows of the embedding table.

Each value that training sees gets a row of its own until `buckets` rows are taken; later ones share the row
that their hash picks. Any other value reads row 0, which is zero and which training never touches.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch

from fastfm.train import spellings
from fastfm.train.bags import Bags, holds_bags
from fastfm.train.cells import as_numbers, canonical, cell_numbers, distinct, occurring
from fastfm.train.frames import map_columns
from fastfm.train.hashing import cell_keys
from fastfm.train.inputs import Encoded, Inputs
from fastfm.train.kinds import FREQUENT, Sample, check_bags, choose_kind

UNSEEN = 0

# A column is planned anew with each chunk until it has had this many values. A fit has trained its rows for
# much longer than a chunk would, so they are given up less readily.
_SETTLED_BY_CHUNKS, _SETTLED_BY_FIT = 4096, 256


@dataclass(frozen=True)
class Column:
    kind: str  # see `kinds`
    edges: np.ndarray  # float32, ascending; a number's bin is how many of them it reaches
    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint32))  # of the values seen, ascending
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))  # of each key
    sample: Sample | None = None  # all values so far, while they are too few to settle the kind and edges

    def planned(
        self,
        name: str,
        column: pd.Series,
        labels: np.ndarray,
        declared: str | None,
        bins: int,
        complete: bool,
    ) -> "Column":
        """With the kind and edges that suit these values too. `complete` says that they are all the data."""
        if self.kind == "bag":
            return self
        if holds_bags(column):
            if declared == "binned" or self.kind in ("binned", "ranked"):
                raise ValueError("a cell holds several values, but the column is one of quantities")
            if declared is None:
                check_bags(Bags.of(column.iloc[:: len(column) // 1024 + 1]).values)
            return Column("bag", self.edges, self.keys, self.rows)  # a value's key is the same in a bag
        missing = self.keys == cell_keys(name, np.arange(0))
        if self.sample is None and not missing.all():
            return self._revised(column, labels)
        if declared == "text" or (declared is None and isinstance(column.dtype, pd.CategoricalDtype)):
            kind, edges, sample = "text", self.edges[:0], None
        else:
            sample = Sample.of(column, labels, numeric=declared == "binned")
            sample = sample if self.sample is None else self.sample.joined(sample)
            kind = declared or choose_kind(sample, self.kind, complete)
            edges = _edges_for(kind, sample, bins)
            settled = len(sample.numbers) >= (_SETTLED_BY_FIT if complete else _SETTLED_BY_CHUNKS)
            sample = None if settled else sample.in_order()
        # A bin keeps its row as its edges move, since it stays the same quantile. Missing has one key always.
        kept = missing | (kind == self.kind or {kind, self.kind} == {"whole", "text"})
        return Column(kind, edges, self.keys[kept], self.rows[kept], sample)

    def _revised(self, column: pd.Series, labels: np.ndarray) -> "Column":
        """A settled column changes only from pooled numbers to ids, once a chunk shows them to be ids."""
        if self.kind in ("binned", "text"):
            return self
        kind = choose_kind(Sample.of(column, labels, numeric=False), self.kind, complete=False)
        if kind == "binned" and self.kind == "whole":
            raise ValueError(
                "it has fractional values now, but had none in the earlier rows and so was taken for "
                "categories; name it in `numeric` and start again"
            )
        return replace(self, kind=kind, edges=self.edges[:0]) if kind in ("whole", "text") else self

    def keyed(
        self, name: str, column: pd.Series, training: np.ndarray | slice | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """`codes` and `keys` such that `keys[codes]` is each cell's key.

        In a ranked column, numbers that are frequent in the `training` rows get keys of their own.
        """
        if self.kind == "binned":
            numbers = as_numbers(column)
            codes = np.where(np.isnan(numbers), -1, self._bins(numbers))
            return codes, cell_keys(name, np.arange(len(self.edges) + 1))
        codes, cells = distinct(column)
        keys = cell_keys(name, cells)
        if self.kind != "ranked":
            return codes, keys
        numbers, text = cell_numbers(cells, occurring(codes, len(cells)))
        for code in np.flatnonzero(text):
            if spellings.is_quantity(str(canonical(cells[code]))):
                row = column.index[np.argmax(codes == code)]
                raise ValueError(f"{cells[code]!r} (row {row}) is not a number; {spellings.QUANTITY_ADVICE}")
        pooled = ~np.isnan(numbers) & (self.find(keys) == UNSEEN)
        if training is not None:
            same = pd.factorize(keys)[0]  # several cells may spell one value
            pooled &= np.bincount(same[codes[training]], minlength=len(same))[same] < FREQUENT
        if pooled.any():
            keys[pooled] = ~cell_keys(name, self._bins(numbers[pooled]))[:-1]  # apart from the number's own
        return codes, keys

    def _bins(self, numbers: np.ndarray) -> np.ndarray:
        return self.edges.searchsorted(_as_float32(numbers), "right")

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


def _as_float32(numbers: np.ndarray) -> np.ndarray:
    """Bins compare in float32, so that a column falls alike in either precision."""
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32)


def _edges_for(kind: str, sample: Sample, bins: int) -> np.ndarray:
    if kind == "ranked":
        values, rows, _ = sample.rare()
        return _quantile_edges(values.repeat(rows), bins)
    return _quantile_edges(sample.numbers if kind == "binned" else np.empty(0), bins)


def _quantile_edges(numbers: np.ndarray, bins: int) -> np.ndarray:
    ordered = np.sort(_as_float32(numbers))
    if not len(ordered):
        return ordered
    edges = np.unique(ordered[len(ordered) * np.arange(bins) // bins])
    # A value that fills several quantiles, as zero often does, gets a bin of its own.
    after = np.searchsorted(ordered, edges, "right")
    heavy = (after - np.searchsorted(ordered, edges) >= len(ordered) / bins) & (after < len(ordered))
    return np.union1d(edges[1:], ordered[after[heavy]])


def new_rows(keys: np.ndarray, taken: int, buckets: int) -> tuple[np.ndarray, int]:
    """A row for each new key, and how many rows are then taken."""
    rows, free = (keys % buckets + 1).astype(np.int32), min(len(keys), buckets - taken)
    rows[:free] = np.arange(taken + 1, taken + 1 + free)
    return rows, taken + free


@dataclass(frozen=True)
class Encoder:
    """Immutable, so that a failed fit leaves the one before it as it was."""

    columns: dict[str, Column]  # in the order of the model's fields
    buckets: int
    taken: int = 0  # rows 1 to `taken` are in use

    @classmethod
    def empty(cls, names: list[str], buckets: int) -> "Encoder":
        """One that knows no value. Fields go by name, so the frame's order has no effect."""
        return cls(dict.fromkeys(sorted(names), Column("whole", np.empty(0, np.float32))), buckets)

    def planned(
        self, frame: pd.DataFrame, labels: np.ndarray, declared: Mapping[str, str], bins: int, complete: bool
    ) -> "Encoder":
        """Choose which columns to bin, and where. `complete` is false for a chunk."""

        def plan(name: str, column: pd.Series) -> Column:
            return self.columns[name].planned(name, column, labels, declared.get(name), bins, complete)

        planned = map_columns(plan, frame, self.columns, bags=self.columns)
        return replace(self, columns=dict(zip(self.columns, planned, strict=True)))

    def learn(self, frame: pd.DataFrame, training: np.ndarray | slice) -> tuple["Encoder", Encoded]:
        """An encoder that also knows the values in the `training` rows, and its `encode(frame)`."""

        def scan(name: str, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
            column, part = (
                (bags[name].values, bags[name].within(training)) if name in bags else (column, training)
            )
            codes, keys = self.columns[name].keyed(name, column, part)
            targets[name][:] = codes
            seen = keys[occurring(codes[part], len(keys) - 1)]
            fresh = np.sort(seen[self.columns[name].find(seen) == UNSEEN])
            return keys, fresh[np.diff(fresh.astype(np.int64), prepend=-1) > 0]

        ids, targets, bags = self._allocate(frame)
        scans = dict(zip(self.columns, map_columns(scan, frame, self.columns, bags), strict=True))
        columns, taken = dict(self.columns), self.taken
        # Columns with few values choose first, so that it is the long tails that share rows.
        for name in sorted(scans, key=lambda name: len(scans[name][1])):
            fresh = scans[name][1]
            rows, taken = new_rows(fresh, taken, self.buckets)
            columns[name] = columns[name].with_keys(fresh, rows)

        def fill(name: str, column: pd.Series) -> None:
            targets[name][:] = columns[name].find(scans[name][0]).take(targets[name], mode="wrap")

        map_columns(fill, frame, columns)
        return Encoder(columns, self.buckets, taken), _joined(targets, bags) if bags else ids

    def only(self, names: list[str]) -> "Encoder":
        return replace(self, columns={name: self.columns[name] for name in names})

    def encode(self, frame: pd.DataFrame) -> Encoded:
        """`[rows, fields]` int32, column-major: the table row of each cell. Jagged if a column has bags."""

        def fill(name: str, column: pd.Series) -> None:
            codes, keys = self.columns[name].keyed(name, bags[name].values if name in bags else column)
            self.columns[name].find(keys).take(codes, out=targets[name], mode="wrap")

        ids, targets, bags = self._allocate(frame)
        map_columns(fill, frame, self.columns, bags)
        return _joined(targets, bags) if bags else ids

    def _allocate(self, frame: pd.DataFrame) -> tuple[np.ndarray, dict[str, np.ndarray], dict[str, Bags]]:
        """`[rows, fields]` ids, where each field's go, and the columns of bags, whose ids go elsewhere."""
        ids = np.empty((len(self.columns), len(frame)), np.int32)
        names = [name for name, column in self.columns.items() if column.kind == "bag"]
        bags = dict(
            zip(names, map_columns(lambda _, cells: Bags.of(cells), frame, names, names), strict=True)
        )
        targets = dict(zip(self.columns, ids, strict=True))
        return ids.T, targets | {name: np.empty(len(bags[name].values), np.int32) for name in bags}, bags


def _joined(ids: dict[str, np.ndarray], bags: dict[str, Bags]) -> Inputs:
    """Every field as bags, with the values that make each bag's sum its mean."""
    lengths = np.stack(
        [bags[name].lengths if name in bags else np.ones(len(ids[name]), np.int64) for name in ids]
    )
    values = (1 / lengths).astype(np.float32).repeat(lengths.ravel())
    return Inputs.of_bags(*map(torch.from_numpy, (np.concatenate(list(ids.values())), values, lengths)))
