"""A lookup's ids in PyTorch: their bounds, and the table row and weight of each.

Tensors here are shaped like the ids: `[B, C]`, by sample and then by column, or `[n]` for jagged bags.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.device_cache import index_tables
from fastfm.common.torch_internals import assert_on_device
from fastfm.lookups.layout import NO_PADDING, Layout
from fastfm.lookups.lookup import Lookup

_Input = TypeVar("_Input", Tensor, Lookup, Tensor | Lookup)
_BEYOND_ANY_TABLE = 2**48


class Columns(NamedTuple):
    """What each column of `ids`, or each jagged id, inherits from its field."""

    field: Tensor
    table: Tensor
    offset: Tensor
    lowest: Tensor  # id
    highest: Tensor
    padding: Tensor
    frozen: Tensor
    mean: Tensor


class Entries(NamedTuple):
    """Resolved ids."""

    columns: Columns
    bags: Tensor | None  # of jagged ids, counted field by field
    rows: Tensor  # table rows, in bounds even where absent; may be the lookup's own `ids`
    present: Tensor | None  # False for padding
    share: Tensor | None = None  # 1 / count in a mean bag, else 1
    weight: Tensor | None = None  # values * share, 0 for padding


def _column_numbers(layout: Layout) -> list[list[int]]:
    columns = [
        (f, field.table, field.offset, 0, field.size - 1, field.padding, field.frozen, int(field.mean))
        for f, field in enumerate(layout.fields)
        for _ in range(field.width)
    ]
    return [[column[i] for column in columns] for i in range(len(Columns.__annotations__))]


def _columns_and_bags(x: Lookup) -> tuple[Columns, Tensor | None]:
    """Offsets that are out of order give wrong bags, but none that does not exist."""
    columns = Columns(*index_tables(_column_numbers, (x.layout,), x.ids.device))
    if x.offsets is None:
        return columns, None
    count, starts = x.ids.shape[0], x.offsets[1:-1].long()
    begun = starts.new_zeros(count + 1).scatter_add(0, starts.clamp(0, count), torch.ones_like(starts))
    bags = begun.cumsum(0)[:count]
    fields = bags // torch.sym_max(x.shape[0], 1)
    return Columns(*(each.index_select(0, fields) for each in columns)), bags


def some_samples(x: _Input, samples: slice) -> _Input:
    """`x[samples]`, but not of jagged bags. Most batches are one piece, where even a view's cost shows."""
    if samples.start == 0 and samples.stop == x.shape[0]:
        return x
    if isinstance(x, Lookup):
        return Lookup(x.ids[samples], None if x.values is None else x.values[samples], x.tables, x.layout)
    return x[samples]


def _bad_ids(x: Lookup, columns: Columns) -> Tensor:
    ids = x.ids.long()
    bad = ids.clamp(columns.lowest, columns.highest) != ids
    return bad & ((ids != columns.padding) | (columns.padding == NO_PADDING)) if x.layout.has_padding else bad


def _bad_offsets(offsets: Tensor, count: int) -> Tensor:
    return torch.cat([offsets[:1] != 0, offsets[1:] < offsets[:-1], offsets[-1:] != count])


def check_ids(x: Lookup) -> Lookup:
    """Raise on an id outside its field, or bad offsets: under CUDA from the device, so as not to wait."""
    if x.offsets is not None:
        bad = _bad_offsets(x.offsets, len(x.ids))
        if bad.is_cuda:
            assert_on_device(~bad.any(), "fastfm: offsets must rise from 0 to the number of ids")
        elif bad.any():
            at = min(int(bad.nonzero()[0]), len(x.offsets) - 1)
            raise IndexError(
                f"offsets must rise from 0 to the number of ids, {len(x.ids)}, "
                f"but offsets[{at}] is {int(x.offsets[at])}"
            )
    columns = _columns_and_bags(x)[0]
    bad = _bad_ids(x, columns)
    if bad.is_cuda:
        assert_on_device(~bad.any(), "fastfm: an id is outside its field")
    elif bad.any():
        place = bad.nonzero()[0].tolist()
        field = int(columns.field[place[-1]])
        raise IndexError(
            f"id {x.ids[*place].item()} is outside field {field}, which has "
            f"ids 0 to {x.layout.fields[field].size - 1} (at ids{place})"
        )
    return x


def spoil_bad_ids(x: Lookup) -> Lookup:
    """For graphs that cannot raise: an id outside its field leaves its table too, and the gather fails."""
    bad = _bad_ids(x, _columns_and_bags(x)[0])
    if x.offsets is not None:
        bad = bad | _bad_offsets(x.offsets, x.ids.shape[0]).any()
    return replace(x, ids=torch.where(bad, _BEYOND_ANY_TABLE, x.ids.long()))


def locate(x: Lookup) -> Entries:
    """Turn checked ids into table rows."""
    (columns, bags), rows, present = _columns_and_bags(x), x.ids.long(), None
    if x.layout.has_padding:
        present = rows != columns.padding
        rows = torch.where(present, rows, 0)
    return Entries(
        columns, bags, rows if x.layout.options.field_sizes is None else rows + columns.offset, present
    )


def resolve(x: Lookup) -> Entries:
    """`locate`, and each entry's weight."""
    columns, bags, rows, present, share, weight = locate(x)
    dtype = sum_dtype(x.dtype)
    if x.values is not None:
        weight = x.values.to(dtype) if present is None else torch.where(present, x.values.to(dtype), 0)
    if x.layout.has_bags and any(field.mean for field in x.layout.fields):
        counts = pool(x, bags, torch.ones_like(rows, dtype=dtype) if present is None else present.to(dtype))
        counts = counts.index_select(1, columns.field) if bags is None else counts.t().flatten()[bags]
        share = torch.where(columns.mean != 0, counts.clamp(min=1).reciprocal(), 1)
        weight = share if weight is None else weight * share
    return Entries(columns, bags, rows, present, share, weight)


def pool(x: Lookup, bags: Tensor | None, per_entry: Tensor) -> Tensor:
    """`[B, F, ...]`: each bag's sum."""
    if bags is None:
        parts = per_entry.split_with_sizes([field.width for field in x.layout.fields], 1)
        return torch.cat([bag if bag.shape[1] == 1 else bag.sum(1, keepdim=True) for bag in parts], 1)
    (batch, fields), row = x.shape[:2], per_entry.shape[1:]
    places = spread(bags, per_entry).expand(per_entry.shape)
    sums = per_entry.new_zeros(fields * batch, *row).scatter_add(0, places, per_entry)
    return sums.view(fields, batch, *row).transpose(0, 1).contiguous()


def field_ranges(x: Lookup) -> list[tuple[int, int]]:
    """Where each field lies along the last axis of the ids. For jagged bags this waits for the device."""
    if x.offsets is None:
        return [(field.start, field.start + field.width) for field in x.layout.fields]
    bounds = x.offsets[:: x.shape[0]].tolist() if x.shape[0] else [0] * (x.shape[1] + 1)
    return list(itertools.pairwise(bounds))


def spread(per_entry: Tensor, rows: Tensor) -> Tensor:
    """`per_entry` with trailing axes, to broadcast over `rows`."""
    return per_entry[(..., *(None,) * (rows.ndim - per_entry.ndim))]


def first_duplicates(rows: Tensor) -> Tensor:
    """For each of `[n]` rows, the position of the first that equals it. No shape depends on the data.

    Adding into those positions is how PyTorch code here sums duplicates.
    """
    ordered, origin = rows.sort(stable=True)
    return origin[torch.searchsorted(ordered, rows.contiguous())]
