"""From a list of every field's gradient to the tables', in PyTorch and without waiting for the device.

The Triton kernels list their gradients where atomic additions will not do: for sparse tables, and for sums in
a fixed order. Tensors here are `[entries, b, ...]`, so that each table's entries lie together.
"""

import torch
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.gradients.groups import TableGroup
from fastfm.gradients.tables import TableGradients
from fastfm.lookups.ids import Entries, field_ranges, first_duplicates, locate, resolve, some_samples, spread
from fastfm.lookups.layout import NO_ROW
from fastfm.lookups.lookup import Lookup
from fastfm.lookups.reading import fields_by_table, joined, stored_rows

# Optimizers move every row that a sparse gradient names, even with zeros, and dropping padding would wait for
# the device. So padding adds this to a row that the batch touches anyway, or else to row 0, where
# `fastfm.optim` tells it from a true zero by its sign.
PADDING_GRADIENT = -0.0


def add_listed(gradients: TableGradients, samples: slice, grad: Tensor) -> None:
    """Take over `[F, b, ...]`, in float32 or wider: the gradient of the next samples' embeddings."""
    x = some_samples(gradients.x, samples)
    grad = _per_entry(gradients, x, samples, grad)
    if gradients.dense_group.tables:
        group, stack = gradients.dense_group, gradients.start_dense(grad.dtype)
        rows, live = _targets(x, group)
        added = _picked(group, grad)
        added = added if live is None else added.where(spread(live, added), 0)
        stack.index_add_(0, _stacked(group, rows).flatten(), added.reshape(rows.numel(), *stack.shape[1:]))
    if gradients.sparse_group.tables:
        listed, batch = _picked(gradients.sparse_group, grad), gradients.x.ids.shape[0]
        if x is not gradients.x:
            if gradients.listed is None:
                gradients.listed = listed.new_empty(len(listed), batch, *listed.shape[2:])
            gradients.listed[:, samples] = listed
            listed = gradients.listed
        if samples.stop == batch:
            _make_sparse(gradients, listed)


def sum_into_first(rows: Tensor, values: Tensor) -> Tensor:
    """The first of equal `[n]` rows takes the sum of their `[n, ...]` values; the others count as padding."""
    return torch.full_like(values, PADDING_GRADIENT).index_add_(0, first_duplicates(rows), values)


def _per_entry(gradients: TableGradients, x: Lookup, samples: slice, grad: Tensor) -> Tensor:
    """From fields to entries."""
    if x.layout.has_bags or x.values is not None:
        entries = resolve(x)
        grad = grad.index_select(0, entries.columns.field) if x.layout.has_bags else grad
        grad = _weighted(gradients, x, entries, samples, grad.transpose(0, 1)).transpose(0, 1)
    return grad.permute(2, 0, 1, 3).flatten(0, 1) if x.layout.options.by_partner else grad


def _weighted(gradients: TableGradients, x: Lookup, entries: Entries, samples: slice, grad: Tensor) -> Tensor:
    """Each id's gradient times its weight, by the ids' own axes. That of the values is found on the way."""
    values = gradients.start_values(grad.dtype)
    if values is not None:
        dots = (grad * stored_rows(x, entries)).flatten(x.ids.ndim).sum(-1)
        dots = dots if entries.share is None else dots * entries.share
        values[samples] = dots if entries.present is None else dots.where(entries.present, 0)
    return grad if entries.weight is None else grad * spread(entries.weight, grad)


def _live(x: Lookup, entries: Entries) -> Tensor | None:
    """False for the ids that get no gradient."""
    if not x.layout.has_frozen:
        return entries.present
    moving = entries.rows != entries.columns.frozen
    return moving if entries.present is None else entries.present & moving


def add_jagged(gradients: TableGradients, grad: Tensor) -> None:
    """Take the `[B, F, ...]` gradient of jagged bags. Padding, or several tables, wait for the device."""
    x, dtype = gradients.x, sum_dtype(gradients.x.dtype)
    entries, by_partner = resolve(x), x.layout.options.by_partner
    grad = _weighted(
        gradients, x, entries, slice(None), grad.transpose(0, 1).flatten(0, 1).to(dtype)[entries.bags]
    )
    live, readers = _live(x, entries), fields_by_table(x.layout)
    ranges = field_ranges(x) if len(readers) > 1 else []
    for slot in (*gradients.dense_group.tables, *gradients.sparse_group.tables):
        own = [ranges[f] for f in readers[slot]] if ranges else [(0, len(x.ids))]
        rows, values = joined(entries.rows, own, 0), joined(grad[:, slot] if by_partner else grad, own, 0)
        if live is not None:
            kept = joined(live, own, 0)
            rows, values = rows[kept], values[kept]
        if (start := gradients.dense_group.starts[slot]) != NO_ROW:
            stack = gradients.start_dense(dtype)
            stack.index_add_(0, rows + start, values.reshape(len(rows), *stack.shape[1:]))
        else:
            values = values.contiguous() if dtype == x.dtype else sum_into_first(rows, values).to(x.dtype)
            gradients.set_sparse(slot, rows[None].clone(), values)


def _picked(group: TableGroup, per_entry: Tensor) -> Tensor:
    return per_entry if group.in_order else per_entry.index_select(0, group.tensors(per_entry.device).entry)


def _stacked(group: TableGroup, rows: Tensor) -> Tensor:
    return rows + group.tensors(rows.device).start[:, None] if len(group.tables) > 1 else rows


def _targets(x: Lookup, group: TableGroup) -> tuple[Tensor, Tensor | None]:
    """The row of each entry in a group, and False for those that get no gradient."""
    entries = locate(x)
    rows, live = entries.rows, _live(x, entries)

    def listed(per_column: Tensor) -> Tensor:
        by_partner = x.layout.options.by_partner
        return _picked(group, per_column.t().repeat(len(x.tables), 1) if by_partner else per_column.t())

    return listed(rows), None if live is None else listed(live)


def _make_sparse(gradients: TableGradients, listed: Tensor) -> None:
    x, group = gradients.x, gradients.sparse_group
    rows, live = _targets(x, group)
    values = listed.flatten(0, 1)
    if values.dtype != x.dtype:  # torch would sum duplicates in the table's precision
        keys = _stacked(group, rows)
        keys = keys if live is None else keys.where(live, NO_ROW)
        values = sum_into_first(keys.flatten(), values).to(x.dtype)
    if live is not None:
        rows = rows.where(live, _largest(group, rows.where(live, 0)))
        values = values.where(spread(live.flatten(), values), PADDING_GRADIENT)
    indices = rows.reshape(1, -1)
    if indices.data_ptr() == x.ids.data_ptr():  # which the caller may overwrite before the optimizer's step
        indices = indices.clone()
    if len(group.tables) == 1:
        return gradients.set_sparse(group.tables[0], indices, values)
    counts = [count * x.ids.shape[0] for count in group.counts]
    for parts in zip(group.tables, indices.split(counts, 1), values.split(counts), strict=True):
        gradients.set_sparse(*parts)


def _largest(group: TableGroup, rows: Tensor) -> Tensor:
    """For each entry, the largest of `rows` in its table."""
    if len(group.tables) == 1:
        return rows.amax()
    largest = rows.amax(1)
    if len(group.entries) > len(group.tables):
        table = group.tensors(rows.device).table
        largest = rows.new_zeros(len(group.starts)).scatter_reduce_(0, table, largest, "amax")[table]
    return largest[:, None]
