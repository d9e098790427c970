"""Reading a lookup's rows with PyTorch: bounds, offsets, padding, values and bags.

Tensors are indexed `[b, C, ...]`, by sample and then by column of `ids`, however they lie in memory.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.device_cache import index_tables
from fastfm.lookups.layout import NO_PADDING, Layout
from fastfm.lookups.lookup import Embeddings, Lookup

Samples: TypeAlias = slice | Tensor  # or their indices
EVERY_SAMPLE = slice(None)
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Columns(NamedTuple):
    """What each column of `ids` inherits from its field; each `[C]`."""

    field: Tensor
    offset: Tensor
    lowest: Tensor  # id
    highest: Tensor
    padding: Tensor
    frozen: Tensor
    mean: Tensor


class Entries(NamedTuple):
    """Resolved ids; each `[b, C]`."""

    rows: Tensor  # table rows, in bounds even where absent; may be the lookup's own `ids`
    present: Tensor | None  # False for padding
    share: Tensor | None  # 1 / count in a mean bag, else 1
    weight: Tensor | None  # values * share, 0 for padding


def _column_numbers(layout: Layout) -> list[list[int]]:
    columns = [
        (f, field.offset, 0, field.size - 1, field.padding, field.frozen, int(field.mean))
        for f, field in enumerate(layout.fields)
        for _ in range(field.width)
    ]
    return [[column[i] for column in columns] for i in range(len(Columns._fields))]


def columns_of(x: Lookup) -> Columns:
    return Columns(*index_tables(_column_numbers, (x.layout,), x.ids.device))


def sample_size(x: Embeddings) -> int:
    """How many elements `read` handles for one sample, before bags are pooled."""
    if isinstance(x, Tensor):
        return math.prod(x.shape[1:])
    return x.ids.shape[1] * math.prod(x.layout.shape[1:])


def part(tensor: Tensor, samples: Samples) -> Tensor:
    """`tensor[samples]`. Small batches come in one piece, and there even a view's cost shows."""
    if isinstance(samples, Tensor):
        return tensor.index_select(0, samples)
    whole = samples is EVERY_SAMPLE or (samples.start == 0 and samples.stop == tensor.shape[0])
    return tensor if whole else tensor[samples]


def check_ids(x: Lookup) -> None:
    """Raise on an id outside its field: at once on the CPU, from the device elsewhere."""
    columns, ids = columns_of(x), x.ids.long()
    nearest = ids.clamp(columns.lowest, columns.highest)
    if x.layout.has_padding:
        nearest = torch.where((ids == columns.padding) & (columns.padding != NO_PADDING), ids, nearest)
    if not ids.is_cpu:
        torch._assert_async((nearest == ids).all(), "fastfm: an id is outside its field")
    elif not nearest.equal(ids):
        sample, column = (nearest != ids).nonzero()[0].tolist()
        raise IndexError(
            f"id {x.ids[sample, column].item()} is outside field {int(columns.field[column])}, which has "
            f"ids 0 to {int(columns.highest[column])} (at ids[{sample}, {column}])"
        )


def locate(
    x: Lookup, samples: Samples = EVERY_SAMPLE, by_field: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The `rows` and `present` of `resolve`. `by_field` is as in `read`, where that comes free."""
    rows, present = part(x.ids, samples).long(), None
    if x.layout.has_padding:
        present = rows != columns_of(x).padding
        rows = torch.where(present, rows, 0)
    if x.layout.options.field_sizes is None:
        return rows, present
    out = rows.new_empty_strided(rows.shape, (1, len(rows))) if by_field else None
    return torch.add(rows, columns_of(x).offset, out=out), present


def resolve(x: Lookup, samples: Samples = EVERY_SAMPLE) -> Entries:
    """Turn checked ids into table rows and weights."""
    rows, present = locate(x, samples)
    share = weight = None
    if x.values is not None:
        weight = part(x.values, samples).to(sum_dtype(x.dtype))
        weight = weight if present is None else torch.where(present, weight, 0)
    if x.layout.has_bags and any(field.mean for field in x.layout.fields):
        columns, dtype = columns_of(x), sum_dtype(x.dtype)
        counted = torch.ones_like(rows, dtype=dtype) if present is None else present.to(dtype)
        counts = _pool(x, counted).index_select(1, columns.field)
        share = torch.where(columns.mean != 0, counts.clamp(min=1).reciprocal(), 1)
        weight = share if weight is None else weight * share
    return Entries(rows, present, share, weight)


def select_rows(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, with rows of one number kept as `[1]`."""
    if table.ndim == 2 and table.shape[1] != 1:
        return torch.embedding(table, rows)
    # Single numbers are picked several times faster from a vector.
    picked = (table.squeeze(1) if table.ndim == 2 else table).index_select(0, rows.flatten())
    return picked.view(*rows.shape, *(table.shape[1:] or (1,)))


def _gather_partners(tables: Sequence[Tensor], rows: Tensor, out: Tensor | None) -> Tensor:
    if not rows.is_cpu or torch.compiler.is_compiling():
        rows = rows.contiguous()
        return torch.stack([select_rows(table, rows) for table in tables], 2, out=out)
    # Each short row costs as much as a long one, so those of the distinct ids are joined first.
    distinct, places = rows.unique(return_inverse=True)
    joined = torch.stack([select_rows(table, distinct) for table in tables], 1)
    stored = select_rows(joined, places)
    return stored if out is None else out.copy_(stored)


def _gather(x: Lookup, rows: Tensor, by_field: bool, out: Tensor | None = None) -> Tensor:
    layout, tables = x.layout, x.tables
    axis = 0 if by_field else 1  # of the columns
    rows = rows.t() if by_field else rows
    if layout.options.by_partner:
        stored = _gather_partners(tables, rows, out)
    elif len(tables) > 1:
        runs = rows.split_with_sizes([field.width for field in layout.fields], axis)
        parts = [
            select_rows(tables[field.table], run) for field, run in zip(layout.fields, runs, strict=True)
        ]
        stored = torch.cat(parts, axis, out=out)
    elif out is None:
        stored = select_rows(tables[0], rows)
    else:
        torch.index_select(tables[0], 0, rows.flatten(), out=out.view(rows.numel(), *tables[0].shape[1:]))
        stored = out
    return stored.transpose(0, 1) if by_field else stored


def stored_rows(x: Lookup, entries: Entries, by_field: bool = False) -> Tensor:
    """`[b, C, ...]`, newly made: each id's row as its table holds it, and zeros for padding."""
    stored = _gather(x, entries.rows, by_field)
    if x.layout.has_frozen and stored.requires_grad:  # under export, where autograd does the backward
        stored = torch.where(spread(entries.rows == columns_of(x).frozen, stored), stored.detach(), stored)
    if entries.present is not None:
        stored = masked(stored, entries.present)
    return _widened(stored)


def read(x: Embeddings, samples: Samples = EVERY_SAMPLE, by_field: bool = False) -> Tensor:
    """`[b, F, ...]`: the embeddings of some samples, in float32 or wider.

    This may be a dense `x` itself, so never write to it. `by_field` asks a lookup to lay its fields
    one after another in memory, for callers that go on to transpose.
    """
    if isinstance(x, Tensor):
        return _widened(part(x, samples))
    entries = resolve(x, samples)
    rows = stored_rows(x, entries, by_field)
    if entries.weight is not None:
        rows = rows * spread(entries.weight, rows)
    return _pool(x, rows) if x.layout.has_bags else rows


def read_into(out: Tensor, x: Lookup, samples: slice) -> None:
    """`out.copy_(read(x, samples))` for a contiguous `out`; a plain gather goes there directly."""
    if x.values is None and not x.layout.has_padding and not x.layout.has_bags:
        _gather(x, locate(x, samples)[0], False, out)
    else:
        out.copy_(read(x, samples))


def _widened(rows: Tensor) -> Tensor:
    return rows if rows.dtype in (torch.float32, torch.float64) else rows.float()


def masked(rows: Tensor, keep: Tensor) -> Tensor:
    """`rows` with zeros, even in place of NaN, for the entries that `keep` leaves out."""
    if not rows.is_cpu or torch.compiler.is_compiling():
        return torch.where(spread(keep, rows), rows, 0)
    bits = rows.view(_INTEGERS[rows.itemsize])  # the CPU's `where` is not vectorised
    return (bits & spread(keep.to(bits.dtype).neg_(), rows)).view(rows.dtype)


def spread(per_entry: Tensor, rows: Tensor) -> Tensor:
    """`per_entry` with trailing axes, to broadcast over `rows`."""
    return per_entry[(..., *(None,) * (rows.ndim - per_entry.ndim))]


def _pool(x: Lookup, rows: Tensor) -> Tensor:
    bags = rows.split_with_sizes([field.width for field in x.layout.fields], 1)
    return torch.cat([bag if bag.shape[1] == 1 else bag.sum(1, keepdim=True) for bag in bags], 1)
