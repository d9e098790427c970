"""A lookup's ids in PyTorch: their bounds, and the table row and weight of each.

Tensors are `[B, C]`: by sample, and then by column of `ids`.
"""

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
    """What each column of `ids` inherits from its field; each `[C]`."""

    field: Tensor
    offset: Tensor
    lowest: Tensor  # id
    highest: Tensor
    padding: Tensor
    frozen: Tensor
    mean: Tensor


class Entries(NamedTuple):
    """Resolved ids."""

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
    return [[column[i] for column in columns] for i in range(len(Columns.__annotations__))]


def columns_of(layout: Layout, device: torch.device) -> Columns:
    return Columns(*index_tables(_column_numbers, (layout,), device))


def some_samples(x: _Input, samples: slice) -> _Input:
    """`x[samples]`. Most batches come in one piece, and there even a view's cost shows."""
    if samples.start == 0 and samples.stop == x.shape[0]:
        return x
    if isinstance(x, Lookup):
        return Lookup(x.ids[samples], None if x.values is None else x.values[samples], x.tables, x.layout)
    return x[samples]


def _are_bad(ids: Tensor, layout: Layout) -> Tensor:
    columns, ids = columns_of(layout, ids.device), ids.long()
    bad = ids.clamp(columns.lowest, columns.highest) != ids
    return bad & ((ids != columns.padding) | (columns.padding == NO_PADDING)) if layout.has_padding else bad


def check_ids(ids: Tensor, layout: Layout) -> None:
    """Raise on an id outside its field: from the device under CUDA, so as not to wait for it."""
    bad = _are_bad(ids, layout)
    if ids.is_cuda:
        assert_on_device(~bad.any(), "fastfm: an id is outside its field")
    elif bad.any():
        sample, column = bad.nonzero()[0].tolist()
        field = int(columns_of(layout, ids.device).field[column])
        raise IndexError(
            f"id {ids[sample, column].item()} is outside field {field}, which has "
            f"ids 0 to {layout.fields[field].size - 1} (at ids[{sample}, {column}])"
        )


def spoil_bad_ids(ids: Tensor, layout: Layout) -> Tensor:
    """For graphs that cannot raise: an id outside its field leaves its table too, and the gather fails."""
    return torch.where(_are_bad(ids, layout), _BEYOND_ANY_TABLE, ids.long())


def locate(x: Lookup) -> tuple[Tensor, Tensor | None]:
    """The `rows` and `present` of `resolve`."""
    rows, present, columns = x.ids.long(), None, columns_of(x.layout, x.ids.device)
    if x.layout.has_padding:
        present = rows != columns.padding
        rows = torch.where(present, rows, 0)
    return rows if x.layout.options.field_sizes is None else rows + columns.offset, present


def resolve(x: Lookup) -> Entries:
    """Turn checked ids into table rows and weights."""
    rows, present = locate(x)
    share, weight, dtype = None, None, sum_dtype(x.dtype)
    if x.values is not None:
        weight = x.values.to(dtype) if present is None else torch.where(present, x.values.to(dtype), 0)
    if x.layout.has_bags and any(field.mean for field in x.layout.fields):
        columns = columns_of(x.layout, rows.device)
        counted = torch.ones_like(rows, dtype=dtype) if present is None else present.to(dtype)
        counts = pool(x.layout, counted).index_select(1, columns.field)
        share = torch.where(columns.mean != 0, counts.clamp(min=1).reciprocal(), 1)
        weight = share if weight is None else weight * share
    return Entries(rows, present, share, weight)


def pool(layout: Layout, per_column: Tensor) -> Tensor:
    """`[B, C, ...]` to `[B, F, ...]`: each bag's sum."""
    bags = per_column.split_with_sizes([field.width for field in layout.fields], 1)
    return torch.cat([bag if bag.shape[1] == 1 else bag.sum(1, keepdim=True) for bag in bags], 1)


def spread(per_entry: Tensor, rows: Tensor) -> Tensor:
    """`per_entry` with trailing axes, to broadcast over `rows`."""
    return per_entry[(..., *(None,) * (rows.ndim - per_entry.ndim))]


def first_duplicates(rows: Tensor) -> Tensor:
    """For each of `[n]` rows, the position of the first that equals it. No shape depends on the data.

    Adding into those positions is how PyTorch code here sums duplicates.
    """
    ordered, origin = rows.sort(stable=True)
    return origin[torch.searchsorted(ordered, rows.contiguous())]
