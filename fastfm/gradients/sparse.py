"""A lookup's sparse gradients as COO tensors, one for each table on the sparse route."""

import torch
from torch import Tensor

from fastfm.gradients.groups import Route, flat, lies_by_entry, with_rows_of
from fastfm.gradients.runs import runs_of
from fastfm.lookups.layout import NO_ROW
from fastfm.lookups.lookup import Lookup
from fastfm.lookups.reading import spread


def from_entries(x: Lookup, route: Route, rows: Tensor, live: Tensor | None, grad: Tensor) -> list[Tensor]:
    """From every entry's row, whether it gets a gradient, and that gradient; each `[B, entries, ...]`."""
    several = len(route.tables) > 1
    by_entry = several or lies_by_entry(grad)
    grad = flat(grad, by_entry).contiguous()
    if grad.dtype != x.dtype:
        keys = route.stacked(rows)
        keys = keys if live is None else keys.where(live, NO_ROW)
        grad = _summed_into_first(flat(keys, by_entry), grad).to(x.dtype)
    # Optimizers move every row that a gradient names, even with zeros, so skipped entries are dropped.
    # Off the CPU that would wait for the device: there they add -0.0 to a row that the batch touches
    # anyway. Where it touches none, the gradient is -0.0 throughout, which fastfm.optim reads as empty.
    if live is not None and not _can_drop(rows):
        rows = rows.where(live, _touched(route, rows.where(live, 0)))
        grad, live = grad.where(spread(flat(live, by_entry), grad), -0.0), None
    rows = flat(rows, by_entry)
    if rows.data_ptr() == x.ids.data_ptr():  # which the caller may overwrite before the optimizer's step
        rows = rows.clone()
    counts = [count * x.ids.shape[0] for count in route.counts]
    if live is not None:
        live = flat(live, by_entry)
        counts = [int(each.sum()) for each in live.split_with_sizes(counts)]
        kept = live.nonzero().squeeze(1)
        rows, grad = rows.index_select(0, kept), grad.index_select(0, kept)
    indices = rows[None].split_with_sizes(counts, 1) if several else (rows[None],)
    values = grad.split_with_sizes(counts) if several else (grad,)
    return [
        _coo(x.tables[slot], index, value)
        for slot, index, value in zip(route.tables, indices, values, strict=True)
    ]


def from_totals(x: Lookup, route: Route, totals: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """From lists of distinct, ascending rows of the stack, each with the rows' gradients."""
    if not totals:
        return [_empty_coo(x.tables[slot]) for slot in route.tables]
    rows, sums = totals[0]
    if len(totals) > 1:
        runs = runs_of(torch.cat([each[0] for each in totals]))
        rows, sums = runs.rows, runs.sum(torch.cat([each[1] for each in totals]))
    indices, counts = route.split(rows.clone())  # another lookup may have been given the same rows
    return [
        _coo(x.tables[slot], index[None], values, coalesced=True)
        for slot, index, values in zip(route.tables, indices, sums.to(x.dtype).split(counts), strict=True)
    ]


def _can_drop(rows: Tensor) -> bool:
    return rows.is_cpu


def _touched(route: Route, rows: Tensor) -> Tensor:
    """For each entry of a sample, the largest of `rows` in its table."""
    if len(route.tables) == 1:
        return rows.amax()
    largest = rows.amax(0)
    if len(route.entries) == len(route.tables):
        return largest
    table = route.tensors(rows.device).table
    return rows.new_zeros(len(route.starts)).scatter_reduce_(0, table, largest, "amax")[table]


def _summed_into_first(keys: Tensor, grad: Tensor) -> Tensor:
    """torch sums duplicates in the table's precision, so the first takes their sum and the rest zero."""
    ordered, origin = keys.sort(stable=True)
    return torch.zeros_like(grad).index_add_(0, origin[torch.searchsorted(ordered, keys.contiguous())], grad)


def _coo(table: Tensor, indices: Tensor, values: Tensor, coalesced: bool | None = None) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, with_rows_of(table, values), table.shape, check_invariants=False, is_coalesced=coalesced
    )


def _empty_coo(table: Tensor) -> Tensor:
    return _coo(table, table.new_empty(1, 0, dtype=torch.int64), table.new_empty(0, *table.shape[1:]))
