"""Which table each entry of a lookup's gradient goes to.

An entry is one id's gradient for one table. A sample has one entry per column of `ids`, or, `by_partner`,
one per table and column. The tables that take dense gradients form one group, and the sparse ones another.
A group's tables count as stacked, one after another.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastfm.common.device_cache import index_tables
from fastfm.lookups.layout import NO_ROW, Layout


class GroupTensors(NamedTuple):
    """For each of a sample's entries in a group."""

    entry: Tensor
    table: Tensor
    start: Tensor


@dataclass(frozen=True, eq=False)
class TableGroup:
    tables: tuple[int, ...]
    counts: tuple[int, ...]  # how many entries each of those tables takes
    entries: tuple[int, ...]  # which, table by table
    in_order: bool  # whether that is every entry, as they stand
    starts: tuple[int, ...]  # of every table's rows in the stack; NO_ROW for those outside the group
    lengths: tuple[int, ...]  # of every table's part of the stack
    length: int

    def tensors(self, device: torch.device) -> GroupTensors:
        return GroupTensors(*index_tables(_entry_numbers, (self,), device))


def _entry_numbers(group: TableGroup) -> list[Sequence[int]]:
    tables = [table for table, count in zip(group.tables, group.counts, strict=True) for _ in range(count)]
    return [group.entries, tables, [group.starts[table] for table in tables]]


@functools.lru_cache(maxsize=1024)
def table_groups(layout: Layout, wanted: tuple[bool, ...]) -> tuple[TableGroup, TableGroup]:
    """The dense group and the sparse one, of the tables that want a gradient."""
    targets = [field.table for field in layout.fields for _ in range(field.width)]
    if layout.options.by_partner:
        targets = [table for table in range(len(wanted)) for _ in targets]
    counts = Counter(targets)

    def group(sparse: bool) -> TableGroup:
        held = [want and is_sparse == sparse for want, is_sparse in zip(wanted, layout.sparse, strict=True)]
        tables = tuple(itertools.compress(range(len(held)), held))
        entries = sorted((at for at, table in enumerate(targets) if held[table]), key=targets.__getitem__)
        lengths = tuple(rows * hold for rows, hold in zip(layout.table_rows, held, strict=True))
        *starts, length = itertools.accumulate(lengths, initial=0)
        return TableGroup(
            tables,
            tuple(counts[table] for table in tables),
            tuple(entries),
            entries == list(range(len(targets))),
            tuple(start if hold else NO_ROW for start, hold in zip(starts, held, strict=True)),
            lengths,
            length,
        )

    return group(False), group(True)
