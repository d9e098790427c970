"""Which table each entry of a lookup's gradient goes to.

An entry is one id's gradient for one table. A sample has one entry per column of `ids`, or, `by_partner`,
one per table and column. The tables that take dense gradients form one route, and the sparse ones another.
A route's tables count as stacked, one after another.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastfm.common.device_cache import index_tables
from fastfm.lookups.layout import NO_ROW, Layout


class RouteTensors(NamedTuple):
    """For each entry on a route."""

    entry: Tensor
    table: Tensor
    start: Tensor


@dataclass(frozen=True, eq=False)
class Route:
    tables: tuple[int, ...]
    counts: tuple[int, ...]  # how many entries each of those tables takes
    entries: tuple[int, ...]  # which, table by table
    in_order: bool  # whether that is every entry, as they stand
    starts: tuple[int, ...]  # of every table's rows in the stack; NO_ROW for those on no route or the other
    lengths: tuple[int, ...]  # of every table's part of the stack
    length: int

    def tensors(self, device: torch.device) -> RouteTensors:
        numbers = (self.entries, self.tables, self.counts, self.starts)
        return RouteTensors(*index_tables(_entry_numbers, numbers, device))

    def pick(self, per_entry: Tensor) -> Tensor:
        """The entries of `[b, entries, ...]` that are on this route, in its order."""
        return per_entry if self.in_order else per_entry.index_select(1, self.tensors(per_entry.device).entry)

    def stacked(self, rows: Tensor) -> Tensor:
        """Picked rows, counted through the stack."""
        return rows + self.tensors(rows.device).start if len(self.tables) > 1 else rows

    def split(self, rows: Tensor) -> tuple[list[Tensor], list[int]]:
        """Ascending rows of the stack as each table's own, and how many each has."""
        if len(self.tables) == 1:
            return [rows], [len(rows)]
        starts = rows.new_tensor([*(self.starts[table] for table in self.tables), self.length])
        counts = torch.searchsorted(rows, starts).diff()
        sizes = counts.tolist()
        return list((rows - starts[:-1].repeat_interleave(counts)).split_with_sizes(sizes)), sizes


def _entry_numbers(entries: tuple, tables: tuple, counts: tuple, starts: tuple) -> list[Sequence[int]]:
    of_entry = [table for table, count in zip(tables, counts, strict=True) for _ in range(count)]
    return [entries, of_entry, [starts[table] for table in of_entry]]


@functools.lru_cache(maxsize=1024)
def routes_of(layout: Layout, wanted: tuple[bool, ...]) -> tuple[Route, Route]:
    """The dense route and the sparse one, over the tables that want a gradient."""
    targets = [field.table for field in layout.fields for _ in range(field.width)]
    if layout.options.by_partner:
        targets = [table for table in range(len(wanted)) for _ in targets]

    def route(sparse: bool) -> Route:
        held = [want and is_sparse == sparse for want, is_sparse in zip(wanted, layout.sparse, strict=True)]
        tables = tuple(itertools.compress(range(len(held)), held))
        entries = sorted((at for at, table in enumerate(targets) if held[table]), key=targets.__getitem__)
        lengths = tuple(rows * hold for rows, hold in zip(layout.table_rows, held, strict=True))
        *starts, length = itertools.accumulate(lengths, initial=0)
        return Route(
            tables,
            tuple(targets.count(table) for table in tables),
            tuple(entries),
            entries == list(range(len(targets))),
            tuple(start if hold else NO_ROW for start, hold in zip(starts, held, strict=True)),
            lengths,
            length,
        )

    return route(False), route(True)


def lies_by_entry(grad: Tensor) -> bool:
    return grad.stride(0) < grad.stride(1)


def flat(per_entry: Tensor, by_entry: bool) -> Tensor:
    """`[b, entries, ...]` as `[n, ...]`, sample by sample or entry by entry."""
    return (per_entry.transpose(0, 1) if by_entry else per_entry).flatten(0, 1)


def with_rows_of(table: Tensor, grad: Tensor) -> Tensor:
    """A `[V]` table's rows travel as `[1]`, and may share a buffer with a `[V, 1]` table's."""
    return grad if grad.ndim == table.ndim else grad.view(grad.shape[0], *table.shape[1:])
