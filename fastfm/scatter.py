"""Sending the gradient of a lookup's embeddings back to its tables and values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastfm.checks import sum_dtype
from fastfm.gather import Lookup
from fastfm.layout import NO_ROW, Layout
from fastfm.rows import columns_by_table, columns_of, resolve, spread, stored_rows, take


def dense_starts(layout: Layout, wanted: Sequence[bool]) -> tuple[list[int], int]:
    """Where each table's rows begin in the one dense gradient buffer (or NO_ROW), and its length."""
    starts, total = [], 0
    for rows, sparse, want in zip(layout.table_rows, layout.sparse, wanted, strict=True):
        starts.append(total if want and not sparse else NO_ROW)
        total += rows if want and not sparse else 0
    return starts, total


def split_dense(x: Lookup, wanted: Sequence[bool], buffer: Tensor) -> list[Tensor | None]:
    """Each table's part of the buffer, which autograd adopts without a copy."""
    if buffer.dtype != x.dtype:
        buffer = buffer.to(x.dtype)
    if len(wanted) == 1 and buffer.shape == x.tables[0].shape:
        return [buffer if wanted[0] else None]
    held = [start != NO_ROW for start in dense_starts(x.layout, wanted)[0]]
    parts = buffer.split_with_sizes(
        [rows * hold for rows, hold in zip(x.layout.table_rows, held, strict=True)]
    )
    return [
        None if not hold else part if part.ndim == table.ndim else part.view(table.shape)
        for part, table, hold in zip(parts, x.tables, held, strict=True)
    ]


class RowGradients:
    """The gradients of one lookup while a backward pass fills them, in float32 or wider.

    A backend either calls `add`, or, where `direct` is set, may add into `dense` and `values` itself.
    """

    def __init__(self, x: Lookup, values_wanted: bool, wanted: tuple[bool, ...]) -> None:
        self.x, self.wanted = x, wanted
        table = x.tables[0]
        dtype = sum_dtype(table.dtype)
        self.starts, rows = dense_starts(x.layout, wanted)
        self.dense = table.new_zeros((rows, *table.shape[1:]), dtype=dtype)
        self.values = table.new_zeros(x.ids.shape, dtype=dtype) if values_wanted else None
        # Per sparse table: the (rows, gradients) of each call to `add`.
        self._listed: dict[int, list[tuple[Tensor, Tensor]]] = {
            slot: [] for slot, sparse in enumerate(x.layout.sparse) if sparse and wanted[slot]
        }
        self.direct = not self._listed and not torch.are_deterministic_algorithms_enabled()

    def add(self, samples: slice, grad: Tensor) -> None:
        """Take `[b, F, ...]`, the gradient of some samples' embeddings. It may be kept, so do not reuse it."""
        x, layout, columns = self.x, self.x.layout, columns_of(self.x)
        entries = resolve(x, samples)
        grad = grad.to(self.dense.dtype)
        if layout.has_bags:
            grad = grad.index_select(1, columns.field)
        if self.values is not None:
            dots = (grad * stored_rows(x, entries)).flatten(2).sum(2)
            dots = dots if entries.share is None else dots * entries.share
            self.values[samples] = dots if entries.present is None else torch.where(entries.present, dots, 0)
        if entries.weight is not None:
            grad = grad * spread(entries.weight, grad)
        rows, live = entries.rows, entries.present
        if layout.has_frozen:
            live = rows != columns.frozen if live is None else live & (rows != columns.frozen)
        if live is not None:
            grad = torch.where(spread(live, grad), grad, 0)
        marked = rows if live is None or not self._listed else torch.where(live, rows, NO_ROW)
        if self._listed:
            # Always a copy, as the caller may overwrite `ids` before the optimizer reads these.
            marked = torch.empty_like(grad[(..., *(0,) * (grad.ndim - 2))], dtype=torch.int64).copy_(marked)
        for slot, group in enumerate(columns_by_table(layout)):
            if not self.wanted[slot] or not group:
                continue
            part = grad[:, :, slot] if layout.options.by_partner else take(grad, group)
            if slot in self._listed:
                self._listed[slot].append(_flat(take(marked, group), part))
            else:
                index, part = _flat(take(rows, group), part)
                start = self.starts[slot]
                target = self.dense[start : start + layout.table_rows[slot]]
                target.index_add_(0, index, part.reshape(len(index), *target.shape[1:]))

    def sparse_gradients(self) -> dict[int, Tensor]:
        """The COO gradient of each sparse table, by its index."""
        skips = self.x.layout.has_padding or self.x.layout.has_frozen
        return {slot: _coo(self.x.tables[slot], parts, skips) for slot, parts in self._listed.items()}


def deliver(target: Tensor | RowGradients | None, samples: slice, grad: Tensor) -> None:
    """Hand some samples' gradient to a dense input or a lookup alike."""
    if isinstance(target, RowGradients):
        target.add(samples, grad)
    elif target is not None:
        target[samples] = grad


def _flat(rows: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """`[n]` rows and `[n, ...]` gradients, in the order that the gradients lie in memory."""
    if grad.stride(0) < grad.stride(1):
        rows, grad = rows.t(), grad.transpose(0, 1)
    return rows.flatten(), grad.flatten(0, 1)


def _coo(table: Tensor, parts: list[tuple[Tensor, Tensor]], skips: bool) -> Tensor:
    if not parts or math.prod(table.shape) == 0:
        rows, grad = table.new_empty(0, dtype=torch.int64), table.new_empty(0, *table.shape[1:])
    else:
        rows, grad = parts[0] if len(parts) == 1 else (torch.cat(each) for each in zip(*parts, strict=True))
    grad = grad.reshape(len(rows), *table.shape[1:])
    if grad.dtype != table.dtype:
        # torch sums duplicates in the table's precision, so one of them takes the sum and the rest zero.
        ordered = rows.sort().values
        grad = torch.zeros_like(grad).index_add_(0, torch.searchsorted(ordered, rows), grad).to(table.dtype)
        rows = ordered
    if skips and len(rows):
        rows, grad = _without_skipped(rows, grad)
    return torch.sparse_coo_tensor(rows[None], grad.contiguous(), table.shape, check_invariants=False)


def _without_skipped(rows: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Deal with NO_ROW entries: optimizers move every row that a gradient names, even with zeros."""
    skipped = rows == NO_ROW
    if rows.is_cpu:
        return rows[~skipped], grad[~skipped]
    # Dropping them would wait for the device, so they point at a row that the batch touches anyway.
    # Where it touches none, the gradient is -0.0 throughout, which fastfm.optim reads as empty.
    touched = rows.max()
    return torch.where(skipped, touched.clamp(min=0), rows), torch.where(touched == NO_ROW, -0.0, grad)
