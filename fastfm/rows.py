"""Reading a lookup's rows with PyTorch: bounds, offsets, padding, values and bags."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fastfm.checks import sum_dtype
from fastfm.constants import in_use, upload
from fastfm.gather import Lookup
from fastfm.layout import NO_PADDING, Layout

EVERY_SAMPLE = slice(None)


class Columns(NamedTuple):
    """What each column of `ids` inherits from its field; each `[C]`."""

    field: Tensor
    table: Tensor
    offset: Tensor
    size: Tensor
    padding: Tensor
    frozen: Tensor
    mean: Tensor


class Entries(NamedTuple):
    """Resolved ids; each `[b, C]`."""

    rows: Tensor  # table rows, in bounds even where absent
    present: Tensor | None  # False for padding
    share: Tensor | None  # 1 / count in a mean bag, else 1
    weight: Tensor | None  # values * share, 0 for padding


def _column_numbers(layout: Layout) -> list[list[int]]:
    columns = [
        (f, field.table, field.offset, field.size, field.padding, field.frozen, int(field.mean))
        for f, field in enumerate(layout.fields)
        for _ in range(field.width)
    ]
    return [[column[i] for column in columns] for i in range(len(Columns._fields))]


@functools.lru_cache(maxsize=256)
def _cached_columns(layout: Layout, device: torch.device) -> Columns:
    with torch.inference_mode(False):
        return Columns(*upload(_column_numbers(layout), device))


def columns_of(x: Lookup) -> Columns:
    if torch.compiler.is_compiling():
        return Columns(*(torch.tensor(row, device=x.device) for row in _column_numbers(x.layout)))
    columns = _cached_columns(x.layout, x.device)
    in_use(columns.field)  # all seven are views of one allocation
    return columns


def columns_by_table(layout: Layout) -> list[list[int]]:
    """The columns of `ids` that read each table."""
    groups: list[list[int]] = [[] for _ in layout.table_rows]
    for field in layout.fields:
        for group in groups if layout.options.by_partner else [groups[field.table]]:
            group.extend(range(field.start, field.start + field.width))
    return groups


def take(tensor: Tensor, columns: list[int]) -> Tensor:
    """`tensor[:, columns]` for ascending columns, with no index to upload; a view if they are adjacent."""
    if columns[-1] - columns[0] + 1 == len(columns):
        return tensor[:, columns[0] : columns[-1] + 1]
    return torch.stack([tensor[:, column] for column in columns], 1)


def check_ids(x: Lookup) -> None:
    """Raise on an id outside its field: at once on the CPU, from the device elsewhere."""
    columns, ids = columns_of(x), x.ids.long()
    bad = (ids < 0) | (ids >= columns.size)
    if x.layout.has_padding:
        bad &= (ids != columns.padding) | (columns.padding == NO_PADDING)
    if not ids.is_cpu:
        torch._assert_async(~bad.any(), "fastfm: an id is outside its field")
    elif bad.any():
        sample, column = bad.nonzero()[0].tolist()
        raise IndexError(
            f"id {x.ids[sample, column].item()} is outside field {int(columns.field[column])}, which has "
            f"ids 0 to {int(columns.size[column]) - 1} (at ids[{sample}, {column}])"
        )


def resolve(x: Lookup, samples: slice = EVERY_SAMPLE) -> Entries:
    """Turn checked ids into table rows and weights."""
    layout, columns, dtype = x.layout, columns_of(x), sum_dtype(x.dtype)
    rows = x.ids[samples].long()
    present = share = None
    weight = None if x.values is None else x.values[samples].to(dtype)
    if layout.has_padding:
        present = rows != columns.padding
        rows = torch.where(present, rows, 0)
        weight = None if weight is None else torch.where(present, weight, 0)
    if layout.options.field_sizes is not None:
        rows = rows + columns.offset
    if layout.has_bags and any(field.mean for field in layout.fields):
        counted = torch.ones_like(rows, dtype=dtype) if present is None else present.to(dtype)
        counts = _pool(counted, layout, columns)[:, columns.field]
        share = torch.where(columns.mean != 0, counts.clamp(min=1).reciprocal(), 1)
        weight = share if weight is None else weight * share
    return Entries(rows, present, share, weight)


def stored_rows(x: Lookup, entries: Entries) -> Tensor:
    """`[b, C, ...]`: each id's row as its table holds it, and zeros for padding."""

    def select(table: Tensor, rows: Tensor) -> Tensor:
        return table.index_select(0, rows.reshape(-1)).reshape(*rows.shape, *(table.shape[1:] or (1,)))

    if x.layout.options.by_partner:
        stored = torch.stack([select(table, entries.rows) for table in x.tables], 2)
    elif len(x.tables) == 1:
        stored = select(x.tables[0], entries.rows)
    else:
        by_column = {}
        for table, group in zip(x.tables, columns_by_table(x.layout), strict=True):
            by_column.update(zip(group, select(table, take(entries.rows, group)).unbind(1), strict=True))
        stored = torch.stack([by_column[column] for column in range(len(by_column))], 1)
    if entries.present is not None:
        stored = torch.where(spread(entries.present, stored), stored, 0)
    return stored.to(sum_dtype(x.dtype))


def read(x: Lookup | Tensor, samples: slice = EVERY_SAMPLE) -> Tensor:
    """`[b, F, ...]`: the embeddings of some samples, in float32 or wider. May be a view of a dense `x`."""
    if isinstance(x, Tensor):
        return x[samples].to(sum_dtype(x.dtype))
    entries = resolve(x, samples)
    rows = stored_rows(x, entries)
    if entries.weight is not None:
        rows = rows * spread(entries.weight, rows)
    return _pool(rows, x.layout, columns_of(x)) if x.layout.has_bags else rows


def spread(per_entry: Tensor, rows: Tensor) -> Tensor:
    """`[b, C]` shaped to broadcast over `rows`."""
    return per_entry.reshape(*per_entry.shape, *(1,) * (rows.ndim - 2))


def _pool(rows: Tensor, layout: Layout, columns: Columns) -> Tensor:
    pooled = rows.new_zeros(rows.shape[0], len(layout.fields), *rows.shape[2:])
    return pooled.index_add(1, columns.field, rows)
